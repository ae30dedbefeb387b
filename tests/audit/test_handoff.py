import json
import shutil
import zipfile
from xml.etree import ElementTree

import pytest
from reviews import (
    CAT,
    DOG,
    FREE,
    LEFT,
    RIGHT,
    TIGHT,
    TRUCK,
    ZEBRA,
    build_class_directories,
    build_yolo_dataset,
    make_decision,
    read_annotations,
    read_files,
    read_table,
    save_decisions,
    write_audit,
)

from noisy_det.audit.findings import Finding
from noisy_det.audit.review.apply import apply
from noisy_det.cli import main

PROPOSED = [[(CAT, LEFT)], [(TRUCK, TIGHT), (DOG, RIGHT), (DOG, FREE)], [(TRUCK, LEFT), (DOG, RIGHT)]]


def hand_off(out, tool, *flags):
    main(["handoff", str(out), "--to", tool, "--out", str(out.parent / "task"), *flags])
    return out.parent / "task"


def submit_tasks(task, name, change=lambda results: None, reviewer=1, day=1):
    """Submit Label Studio's tasks, after a change to the first one's results."""
    tasks = json.loads((task / "tasks.json").read_text())
    for entry in tasks:
        work = dict(completed_by=reviewer, updated_at=f"2027-02-0{day}T10:00:00.123456Z", was_cancelled=False)
        entry["annotations"] = [work | dict(result=entry.pop("predictions")[0]["result"])]
    change(tasks[0]["annotations"][0]["result"])
    (task / name).write_text(json.dumps(tasks))
    return task / name


def test_submitted_task_accepts_proposals(audit, out):
    apply(out, submit_tasks(hand_off(out, "label-studio"), "export.json"))
    assert read_annotations(out / "dataset") == PROPOSED
    assert {row["by"] for row in read_table(out / "findings.csv")} == {"Label Studio user 1"}


def test_later_export_replaces_earlier_one(audit, out):
    def change(results):
        results[0]["value"] |= dict(x=50, y=0, width=25, height=50, rectanglelabels=["zebra"])
        results[1:] = [dict(id="new", value=dict(x=0, y=50, width=25, height=50, rectanglelabels=["cat"]))]

    task = hand_off(out, "label-studio", "--most", "1")
    apply(out, first := submit_tasks(task, "first.json", change))
    assert read_annotations(out / "dataset")[1] == [(ZEBRA, (60, 0, 90, 45)), (CAT, (0, 45, 30, 90))]
    apply(out, [submit_tasks(task, "second.json", day=2), first])
    assert read_annotations(out / "dataset") == PROPOSED
    assert apply(out, submit_tasks(task, "third.json", change, reviewer=2))["review"]["conflict"] == 2


def test_unchanged_cvat_images_require_finished(audit, out, caplog):
    task = hand_off(out, "cvat")
    assert read_annotations(task) == [PROPOSED[1], PROPOSED[0]]
    tree = ElementTree.parse(task / "annotations.xml")
    corners = dict(xtl="71", ytl="10", xbr="110", ybr="50")
    ElementTree.SubElement(tree.findall("image")[1], "box", corners, label="dog")
    with zipfile.ZipFile(task / "export.zip", "w") as archive:
        archive.writestr("annotations.xml", ElementTree.tostring(tree.getroot()))
    apply(out, task / "export.zip")
    assert read_annotations(out / "dataset")[:2] == [[(CAT, LEFT), (DOG, (71, 10, 110, 50))], PROPOSED[2]]
    assert "1 images" in caplog.text and "--finished" in caplog.text
    main(["apply", str(out), str(task / "export.zip"), "--finished"])
    assert read_annotations(out / "dataset")[1] == PROPOSED[1]


def test_export_overrides_sent_decision(audit, out, tmp_path):
    apply(out, save_decisions(tmp_path / "decisions.json", make_decision(audit, 1, 1, "change", "zebra")))
    task = hand_off(out, "label-studio")
    assert json.loads((task / "tasks.json").read_text())[0]["predictions"][0]["result"][1]["value"][
        "rectanglelabels"
    ] == ["zebra"]
    apply(out, submit_tasks(task, "export.json", lambda results: results[1]["value"].update(rectanglelabels=["cat"])))
    assert read_annotations(out / "dataset")[1][1] == (CAT, RIGHT)


@pytest.mark.parametrize("tool", ["cvat", "label-studio"])
def test_class_change_round_trips(tmp_path, out, tool):
    write_audit(
        build_class_directories(tmp_path / "in"), out, [Finding("wrong class", 0, 0, 0.6, (0, 0, 1, 1), DOG, False)]
    )
    task = hand_off(out, tool)
    path = task / "annotations.xml" if tool == "cvat" else submit_tasks(task, "export.json")
    path.write_text(path.read_text().replace('"dog"', '"zebra"'))
    apply(out, path)
    assert read_files(out / "dataset")["zebra/cat_0.png"] == read_files(tmp_path / "in")["cat/0.png"]


@pytest.mark.parametrize(("class_name", "label"), [("dog", "dog"), ("d" * 70, "d" * 64)])
def test_cvat_labels_are_valid(tmp_path, out, class_name, label):
    data = build_yolo_dataset(tmp_path / "in")
    (data / "classes.txt").write_text(f"cat\n{class_name}\ntruck\nzebra")
    write_audit(data, out)
    task = hand_off(out, "cvat")
    labels = json.loads((task / "labels.json").read_text())
    assert [(entry["name"], entry["type"]) for entry in labels] == [
        (name, "any") for name in ("cat", label, "truck", "zebra")
    ]
    assert all(attribute["values"] for entry in labels for attribute in entry["attributes"])
    apply(out, task / "annotations.xml", finished=True)
    assert read_annotations(out / "dataset") == PROPOSED


def test_invalid_export_is_refused(audit, out, tmp_path):
    other = shutil.copytree(out, tmp_path / "other")
    task = hand_off(out, "label-studio")
    (task / "cut.zip").write_bytes(b"PK\3\4")
    (task / "foreign.json").write_text('[{"data": {"image": "a.jpg"}, "annotations": [{"result": []}]}]')
    for directory, path, message in [
        (other, submit_tasks(task, "export.json"), "another directory"),
        (out, submit_tasks(task, "turned.json", lambda results: results[0]["value"].update(rotation=9)), "rotated"),
        (out, task / "tasks.json", "no annotations"),
        (out, task / "foreign.json", "not written by"),
        (out, task / "cut.zip", "Cannot read"),
    ]:
        with pytest.raises(SystemExit, match=message):
            main(["apply", str(directory), str(path)])
