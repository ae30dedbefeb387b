import json
import shutil

import numpy as np
import pytest
from layouts import CLASSES, LAYOUTS, Scene, make_coco_json, write_image, write_table, write_text
from PIL import Image
from reviews import fill_table, read_files, read_table

from noisy_det import Dataset, apply, check, load, merge, open_audit
from noisy_det.cli import main
from noisy_det.utils.errors import UsageError

BOXES = [10, 10, 50, 50, 0], [70, 10, 110, 50, 1], [130, 10, 170, 50, 2]
TRUTH = [Scene("train" if index < 10 else "val", f"im{index:02}", list(BOXES)) for index in range(12)]
SPURIOUS_BOX = [72, 12, 112, 52, 1]


def replace_boxes(scenes, changes):
    return [scene._replace(boxes=changes.get(scene.name, scene.boxes)) for scene in scenes]


# One error of each kind: a wrong class, a loose box, a duplicate and a missing box.
FAULTY = replace_boxes(
    TRUTH,
    {
        "im00": [[10, 10, 50, 50, 1], *BOXES[1:]],
        "im01": [[10, 10, 50, 90, 0], *BOXES[1:]],
        "im02": [*BOXES, SPURIOUS_BOX],
        "im11": BOXES[1:],
    },
)


def write_labellings(root, *labellings):
    """Write each pair of a layout's name and scenes to its own directory."""
    return [LAYOUTS[layout](root / f"input{index}", scenes) for index, (layout, scenes) in enumerate(labellings)]


def read_boxes(path):
    dataset = load(path, "all")
    return {
        image.file.stem: sorted(
            [*np.round(box).astype(int).tolist(), CLASSES.index(dataset.classes[label])]
            for box, label in zip(image.boxes, image.labels, strict=True)
        )
        for image in dataset.images
    }


def assert_equals_truth(path):
    assert read_boxes(path) == {scene.name: scene.boxes for scene in TRUTH}


def make_export(root, *annotators):
    """Return one Label Studio export with an annotation of each annotator, a pair of a user and scenes."""
    tasks = {}
    for user, scenes in annotators:
        LAYOUTS["label_studio"](root, [scene._replace(split="train") for scene in scenes])
        for task in json.loads((root / "train/export.json").read_text()):
            annotations = tasks.setdefault(task["data"]["image"], task | dict(annotations=[]))["annotations"]
            annotations.append(task["annotations"][0] | dict(completed_by=user))
    return write_text(root / "train/export.json", json.dumps(list(tasks.values())))


def write_labels(path, labels, header=("path", "label")):
    for name, *_ in labels:
        write_image(path.parent / name)
    return write_table(path, [header, *labels])


@pytest.mark.parametrize("layout", ["coco_directory", "ultralytics", "label_studio", "cvat", "roboflow_voc"])
def test_majority_corrects_first_input_in_its_format(layout, tmp_path):
    inputs = write_labellings(tmp_path, (layout, FAULTY), ("box_csv", TRUTH), ("labelme", TRUTH))
    before = read_files(tmp_path)
    audit = merge(inputs, tmp_path / "out", backbone="none")
    assert_equals_truth(tmp_path / "out/dataset")
    assert load(tmp_path / "out/dataset").reader.name == load(inputs[0]).reader.name
    assert audit.summary()["applied"] == {"wrong class": 1, "loose box": 1, "spurious": 1, "missing": 1}
    assert before.items() <= read_files(tmp_path).items()


def test_outvoted_answers_have_cards_and_no_edits(tmp_path):
    inputs = write_labellings(tmp_path, ("cvat", TRUTH), ("cvat", TRUTH), ("ultralytics", FAULTY))
    audit = merge(inputs, backbone="none")
    assert not any(finding.applied for finding in audit.findings)
    assert {audit.dataset.images[item.image].name for item in audit.review.items} == {"im00", "im01", "im02", "im11"}
    consensus = audit.summary()["consensus"]
    assert consensus["classes"][0] == dict(
        name=CLASSES[0], objects=12, agreement=0.75, disputed={"class": 1, "box": 1, "presence": 1}
    )
    first, _, faulty = (labelling["noise"] for labelling in consensus["labellings"])
    assert all(faulty[kind] > first[kind] for kind in first)


def test_command_writes_audit_that_reopens_applies_and_hands_off(tmp_path, capsys):
    inputs = write_labellings(tmp_path, ("ultralytics", FAULTY), ("cvat", TRUTH), ("cvat", TRUTH))
    out = tmp_path / "out"
    main(["merge", *map(str, inputs), "--out", str(out), "--backbone", "none"])
    assert "input0/data.yaml" in capsys.readouterr().out
    assert len(open_audit(out).estimates.consensus.disputes) == 4
    main(["handoff", str(out), "--to", "cvat", "--out", str(tmp_path / "task")])
    row = next(index for index, row in enumerate(read_table(out / "findings.csv")) if row["kind"] == "spurious")
    fill_table(out / "findings.csv", {row: "reject"})
    assert apply(out)["consensus"]["disagreements"] == 4
    assert SPURIOUS_BOX in read_boxes(out / "dataset")["im02"]


@pytest.mark.parametrize("layout", ["roboflow_coco", "ultralytics", "label_studio", "cvat", "roboflow_voc", "box_csv"])
def test_output_has_images_that_first_input_lacks(layout, tmp_path):
    inputs = write_labellings(tmp_path, (layout, TRUTH[3:11]), ("labelme", TRUTH[:8]), ("cvat", TRUTH[6:]))
    merge(inputs, tmp_path / "out", backbone="none")
    assert_equals_truth(tmp_path / "out/dataset")
    assert not check(tmp_path / "out/dataset").defects
    assert len(load(tmp_path / "out/dataset", "val")) == 2
    before = read_files(tmp_path / "out/dataset")
    apply(tmp_path / "out")
    assert read_files(tmp_path / "out/dataset") == before


@pytest.mark.parametrize("layout", ["darknet", "labelme"])
def test_layout_that_cannot_gain_images_is_rejected(layout, tmp_path):
    inputs = write_labellings(tmp_path, (layout, TRUTH[1:]), ("cvat", TRUTH))
    with pytest.raises(UsageError, match=r"first input lacks .*im00\.jpg"):
        merge(inputs, backbone="none")


def test_absent_label_file_is_no_vote(tmp_path):
    inputs = write_labellings(tmp_path, ("cvat", TRUTH), ("ultralytics", TRUTH), ("ultralytics", TRUTH))
    for path in tmp_path.rglob("im00.txt"):
        path.unlink()
    assert not merge(inputs, backbone="none").findings


def test_export_with_several_annotations(tmp_path):
    export = make_export(tmp_path / "in", (1, TRUTH), (dict(email="b@example.com"), TRUTH), (3, FAULTY))
    assert "`noisy-det merge`" in " ".join(load(export).reader.notes)
    summary = merge(export, tmp_path / "out", backbone="none").summary()
    assert [row["name"] for row in summary["consensus"]["labellings"]] == ["1", "3", "b@example.com"]
    assert_equals_truth(tmp_path / "out/dataset")
    assert not check(tmp_path / "out/dataset").defects
    assert apply(tmp_path / "out")["edits"] == 4


def test_ground_truth_annotation_is_kept(tmp_path):
    export = make_export(tmp_path / "in", (1, FAULTY), (2, TRUTH), (3, TRUTH))
    export.write_text(export.read_text().replace('"completed_by": 1', '"completed_by": 1, "ground_truth": true'))
    assert not merge(export, backbone="none").findings


def test_boxes_with_annotator_field(tmp_path):
    content = make_coco_json([scene._replace(boxes=3 * scene.boxes) for scene in TRUTH])
    for index, annotation in enumerate(content["annotations"]):
        annotation["annotator"] = f"user {index // 3 % 3}"
    merge(write_text(tmp_path / "in/all.json", json.dumps(content)), tmp_path / "out", backbone="none")
    assert_equals_truth(tmp_path / "out/dataset/all.json")


def test_table_with_annotator_column(tmp_path):
    answers = {"ann": "bab", "bob": "aab", "eve": "aab"}
    rows = [(f"{index}.jpg", label, name) for name, labels in answers.items() for index, label in enumerate(labels)]
    table = write_labels(tmp_path / "in/labels.csv", rows, ("path", "label", "worker_id"))
    merge(table, tmp_path / "out", backbone="none")
    assert [row["label"] for row in read_table(tmp_path / "out/dataset/labels.csv")] == list("aab")


def test_label_tables_with_partial_coverage(tmp_path):
    first = write_labels(tmp_path / "in/a.csv", [("0.jpg", "cat"), ("1.jpg", "dog"), ("2.jpg", "")])
    second = write_labels(tmp_path / "in/b.csv", [("1.jpg", "dog"), ("2.jpg", "cat"), ("3.jpg", "dog")])
    merge([first, second], tmp_path / "out", backbone="none")
    assert [row["label"] for row in read_table(tmp_path / "out/dataset/a.csv")] == ["cat", "dog", "cat", "dog"]


def test_class_directories_match_by_content(tmp_path):
    for index, name in enumerate(["cat/0", "cat/1", "dog/0", "dog/1"]):
        write_image(tmp_path / f"a/{name}.png", (10 + index, 10))
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    (tmp_path / "b/dog/1.png").rename(tmp_path / "moved.png")
    (tmp_path / "b/cat/1.png").rename(tmp_path / "b/dog/1.png")
    (tmp_path / "moved.png").rename(tmp_path / "b/cat/1.png")
    assert merge([tmp_path / "a", tmp_path / "b"], backbone="none").summary()["consensus"]["agreement"] == 0.5


def test_tie_without_evidence_keeps_first_input():
    datasets = [Dataset.from_arrays(["a.jpg", "b.jpg"], labels) for labels in ([0, 1], [1, 0])]
    assert [finding.applied for finding in merge(datasets, backbone="none").findings] == [False, False]


def test_embeddings_decide_ties_and_fill_gaps():
    generator = np.random.default_rng(0)
    truth = np.arange(300) % 3
    embeddings = 3 * np.eye(3, 32)[truth] + generator.normal(0, 0.5, (300, 32))
    first, second = (np.where(generator.random(300) < 0.2, (truth + shift) % 3, truth) for shift in (1, 2))
    datasets = [Dataset.from_arrays(None, labels, embeddings=embeddings) for labels in ([None, *first[1:]], second)]
    assert np.mean(np.concatenate([edit.labels for edit in merge(datasets).edits()]) == truth) > 0.98


def test_class_that_only_another_labelling_uses(tmp_path):
    first = write_labels(tmp_path / "in/a.csv", [(f"{index}.jpg", "cat") for index in range(30)])
    rows = [(f"{index}.jpg", "cat" if index else "lynx") for index in range(30)]
    others = [write_labels(tmp_path / f"in/{name}.csv", rows) for name in "bcde"]
    merge([first, *others], tmp_path / "out", backbone="none")
    apply(tmp_path / "out")
    assert read_table(tmp_path / "out/dataset/a.csv")[0]["label"] == "lynx"


def test_single_labelling_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="one annotation of each image"):
        merge(write_labellings(tmp_path, ("cvat", TRUTH)))


def test_export_with_one_annotator_per_image_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="one annotation of each image"):
        merge(make_export(tmp_path, (1, TRUTH[:6]), (2, TRUTH[6:])))


def test_permuted_class_indices_are_rejected(tmp_path):
    permuted = [scene._replace(boxes=[[*box[:4], (box[4] + 1) % 3] for box in BOXES]) for scene in TRUTH]
    with pytest.raises(UsageError, match="what input1 calls 'größe', the other labellings call 'cat'"):
        merge(write_labellings(tmp_path, ("ultralytics", TRUTH), ("ultralytics", permuted)))


def test_repeated_input_is_rejected(tmp_path):
    with pytest.raises(UsageError, match="named twice"):
        merge(2 * write_labellings(tmp_path, ("cvat", TRUTH)))


def test_boxes_with_classes_are_rejected(tmp_path):
    with pytest.raises(UsageError, match=r"annotations\.xml has boxes, and input1/labels\.csv has one class"):
        merge(write_labellings(tmp_path, ("cvat", TRUTH), ("label_csv", TRUTH)))


def test_other_file_names_are_rejected(tmp_path):
    renamed = [scene._replace(name=f"other {scene.name}") for scene in TRUTH]
    with pytest.raises(UsageError, match=r"shares no image .* 'im00\.jpg', and .* 'other im00\.jpg'"):
        merge(write_labellings(tmp_path, ("cvat", TRUTH), ("cvat", renamed)))


def test_other_images_under_same_names_are_rejected(tmp_path):
    inputs = write_labellings(tmp_path, ("cvat", TRUTH), ("cvat", TRUTH))
    for seed, path in enumerate(sorted(tmp_path.rglob("*.jpg"))):
        pixels = np.random.default_rng(seed).integers(256, size=(8, 8), dtype=np.uint8)
        Image.fromarray(pixels).resize((200, 100)).save(path)
    with pytest.raises(UsageError, match="one name but different content"):
        merge(inputs)


def test_unrelated_boxes_are_rejected(tmp_path):
    shifted = [scene._replace(boxes=[[x, 60, u, 95, label] for x, _, u, _, label in BOXES]) for scene in TRUTH]
    with pytest.raises(UsageError, match="Only 0 of 36 boxes of input1"):
        merge(write_labellings(tmp_path, ("cvat", TRUTH), ("cvat", shifted)))


@pytest.mark.parametrize("layout", ["cvat", "box_csv"])
def test_other_class_names_are_rejected(layout, tmp_path):
    inputs = write_labellings(tmp_path, (layout, TRUTH), (layout, TRUTH))
    inputs[1].write_bytes(inputs[1].read_bytes().replace(b"cat", b"kitten"))
    with pytest.raises(UsageError, match=r"class lists disagree: input0 has 12 annotations of 'cat', .*kitten"):
        merge(inputs)
