"""Reopening an audit, and showing and deciding the rows of ``to_pandas()``."""

import base64
import io
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas
import pytest
from mask_fixtures import write_layout, write_mask_audit
from PIL import Image
from reviews import (
    CAT,
    DOG,
    FINDINGS,
    FREE,
    LEFT,
    RIGHT,
    TIGHT,
    TRUCK,
    ZEBRA,
    build_class_directories,
    build_yolo_dataset,
    fill_table,
    make_completion,
    make_decision,
    read_annotations,
    read_files,
    read_table,
    save_decisions,
    write_audit,
    write_habit_audit,
    write_image,
)

from noisy_det import Audit, Dataset, apply, open_audit, sample
from noisy_det.audit.findings import Finding
from noisy_det.audit.notebook.drawing import FRAME_GAP, FRAME_SIZE
from noisy_det.audit.notebook.overview import render_overview
from noisy_det.audit.review.calibration import Calibration
from noisy_det.data.results.estimates import Estimates

STORED = Path(__file__).parents[1] / "stored"
WRONG_CLASS_ID, SPURIOUS_ID, LOOSE_ID, MISSING_ID, DELETED_CLASS_ID = range(len(FINDINGS))


class ParsedHtml(HTMLParser):
    def __init__(self, displayed):
        super().__init__()
        self.tags = set()
        self.text = ""
        self.images = []
        self.feed(displayed._repr_html_().encode().decode())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            content = base64.b64decode(dict(attributes)["src"].partition(",")[2])
            self.images.append(np.array(Image.open(io.BytesIO(content)), int))

    def handle_data(self, data):
        self.text += data


def list_shown_ids(audit, rows):
    return [int(line.split()[0]) for line in repr(audit.show(rows)).splitlines() if line[0].isdigit()]


def list_statuses(audit):
    return audit.to_pandas().decision.tolist()


def create_memory_audit(images, labels, boxes, findings, classes=None):
    dataset = Dataset.from_arrays(images, labels, boxes, classes=classes)
    return Audit(dataset, Estimates.unjudged(dataset.images), findings)


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        (lambda frame: frame.query("confidence < 0.8").sort_values("confidence"), [4, 3, 2]),
        (lambda frame: frame.sort_values("confidence").reset_index(drop=True).head(2), [4, 3]),
        (lambda frame: frame.merge(pandas.DataFrame({"kind": ["missing"], "cost": [3]})), [3]),
        (lambda frame: frame.set_index("confidence").tail(1), [4]),
        (lambda frame: frame[["image", "kind"]].iloc[[4, 0]], [4, 0]),
        (lambda frame: frame.convert_dtypes().round(1).iloc[2:4], [2, 3]),
        (lambda frame: pandas.concat([frame.tail(1), frame.tail(2)]), [4, 3]),
        (lambda frame: frame.iloc[3], [3]),
        (lambda frame: list(frame.itertuples())[2], [2]),
        (lambda frame: frame.kind == "wrong class", [0, 4]),
        (lambda frame: frame.tail(3).confidence > 0.5, [2, 3]),
        (lambda frame: frame.given_x1.astype("Float64") < 20, [0, 2]),
        (lambda frame: frame.applied.to_numpy(), [0, 1]),
        (lambda frame: frame.index[::-2], [4, 2, 0]),
        (lambda frame: frame.confidence.idxmin(), [4]),
        (lambda frame: [1, 0], [1, 0]),
        (lambda frame: slice(1, 3), [1, 2]),
        (lambda frame: frame[frame.confidence > 1], []),
        (lambda frame: [], []),
    ],
)
def test_show_selects_rows(audit, select, expected):
    assert list_shown_ids(audit, select(audit.to_pandas())) == expected


@pytest.mark.parametrize(
    ("select", "message"),
    [
        (lambda frame: [0, 5], "ids from 0 to 4, but it has 5"),
        (lambda frame: -1, "it has -1"),
        (lambda frame: frame.confidence, "it has 0.95"),
        (lambda frame: "missing", "it has 'missing'"),
        (lambda frame: None, "it has None"),
        (lambda frame: [True, False], "2 values, but the audit has 5 rows"),
        (lambda frame: frame[["kind"]], "no column 'image'"),
        (lambda frame: frame.assign(image="other.png"), "matches 0 findings"),
        (lambda frame: frame.loc[[4], ["image", "kind"]].set_axis([9]), "matches 2 findings"),
        (lambda frame: frame.assign(new_class="unicorn"), "no class 'unicorn'"),
    ],
)
def test_invalid_rows_record_nothing(audit, select, message):
    with pytest.raises(ValueError, match=message):
        audit.accept(select(audit.to_pandas()))
    assert not audit.ledger.decisions


def test_show_draws_given_and_proposed_box():
    pixels = np.zeros((3000, 4000, 3), np.uint8)
    pixels[1010:1030, 2010:2030] = 0, 0, 255
    finding = Finding("loose box", 0, 0, 0.9, (2010, 1010, 2030, 1030), 0, True)
    audit = create_memory_audit([pixels], [["car"]], [[[2000, 1000, 2040, 1040]]], [finding])
    (pair,) = ParsedHtml(audit.show()).images

    def measure_width(frame, channel):
        others = np.delete(frame, channel, axis=2).max(2)
        return np.ptp(np.flatnonzero((frame[..., channel] > others + 60).any(0)))

    before = pair[:, :FRAME_SIZE]
    after = pair[:, FRAME_SIZE + FRAME_GAP :]
    object_width = measure_width(before, channel=2)
    assert measure_width(before, channel=0) == pytest.approx(2 * object_width, abs=6)
    assert measure_width(after, channel=1) == pytest.approx(object_width, abs=6)


def test_class_error_rate_counts_an_annotation_once(audit):
    classes = [{"name": "truck", "noise": {"wrong class": 0.6, "loose box": 0.5, "missing": None}}]
    assert ">80%<" in render_overview(audit.summary() | {"classes": classes}, audit.review)


def test_show_limits_cards(audit):
    parsed = ParsedHtml(audit.show(limit=2))
    assert len(parsed.images) == 2 and "first 2 of 5 rows" in parsed.text


def test_show_reuses_thumbnails(audit, out):
    for path in (out / "pictures").iterdir():
        Image.new("RGB", (120, 90), "blue").save(path)
    (pair,) = ParsedHtml(open_audit(out).show(0)).images
    assert np.median(pair, axis=(0, 1)) == pytest.approx([0, 0, 255], abs=5)


def test_names_stay_text(tmp_path):
    name = '<script>alert("$x$")</script>&amp;'
    finding = Finding("wrong class", 0, 0, 0.9, LEFT, 1, True, habit=name)
    path = tmp_path / "<i>\udce9.png"
    write_image(path, 0)
    audit = create_memory_audit([path], [["cat"]], [[LEFT]], [finding], classes=["cat", name])
    assert audit.to_pandas().image[0] == r"<i>\xe9.png"
    for parsed in map(ParsedHtml, (audit, audit.show(audit.to_pandas()))):
        assert name in parsed.text and not parsed.tags & {"script", "i"}


def test_write_follows_decisions(audit, out, tmp_path):
    reopened = open_audit(out)
    frame = reopened.to_pandas()
    reopened.accept(frame[frame.kind.isin(["loose box", "missing"])], by="Ann")
    reopened.reject(frame.iloc[SPURIOUS_ID])
    expected = [[(CAT, LEFT), (DOG, RIGHT)], [(TRUCK, TIGHT), (DOG, RIGHT), (DOG, FREE)]]
    for directory in (reopened.write(tmp_path / "copy"), reopened.write()):
        assert read_annotations(directory / "dataset")[:2] == expected
        rows = [(row["decision"], row["by"]) for row in read_table(directory / "findings.csv")]
        assert rows == [("", ""), ("rejected", "notebook"), ("accepted", "Ann"), ("accepted", "Ann"), ("", "")]
        assert open_audit(directory).ledger == reopened.ledger


def test_later_answer_replaces_only_its_field(audit):
    audit.reject(SPURIOUS_ID, by="Ann")
    audit.accept(DELETED_CLASS_ID, by="Bob")
    audit.reject(DELETED_CLASS_ID)
    audit.accept(MISSING_ID)
    audit.reject(MISSING_ID)
    assert list_statuses(audit) == ["", "rejected", "", "rejected", "rejected"]
    assert [edit.labels.tolist() for edit in audit.edits()[:2]] == [[CAT, DOG], [TRUCK, DOG]]


def test_overwritten_class_and_box_are_used(audit):
    frame = audit.to_pandas().loc[[WRONG_CLASS_ID, LOOSE_ID]]
    frame.loc[WRONG_CLASS_ID, "new_class"] = "zebra"
    frame.loc[LOOSE_ID, "new_x1"] = 20
    audit.accept(frame)
    assert audit.edits()[0].labels.tolist() == [ZEBRA] and audit.edits()[1].boxes[0].tolist() == [20, *TIGHT[1:]]


def test_bulk_accept_restores_no_deleted_box(audit, caplog):
    audit.accept(audit.to_pandas().kind == "wrong class")
    assert audit.edits()[0].labels.tolist() == [CAT] and "exclude each other: 1" in caplog.text
    audit.accept(DELETED_CLASS_ID)
    assert audit.edits()[0].labels.tolist() == [CAT, CAT]


def test_only_single_decisions_recalibrate(audit):
    audit.reject([LOOSE_ID, MISSING_ID])
    audit.reject(WRONG_CLASS_ID)
    assert list(Calibration.fit(audit.ledger.get_active_decisions()).shifts) == ["wrong class"]


def test_rejected_habit_is_not_proposed_again(out, tmp_path):
    data = build_yolo_dataset(tmp_path / "in")
    audit = write_habit_audit(data, out, member_images=(0, 1))
    audit.reject(audit.to_pandas().kind == "loose box")
    audit.write()
    assert "loose box" not in {finding.kind for finding in write_habit_audit(data, tmp_path / "rerun", out).findings}


def test_accept_keeps_image_complete(audit, out, tmp_path):
    apply(out, save_decisions(tmp_path / "d.json", *make_completion(audit, 1)))
    reopened = open_audit(out)
    reopened.accept([LOOSE_ID, MISSING_ID])
    assert list_statuses(reopened)[2:4] == ["accepted"] * 2 and reopened.summary()["complete_images"] == 1


def test_write_back_keeps_concurrent_changes(audit, out, tmp_path):
    reopened = open_audit(out)
    apply(out, save_decisions(tmp_path / "d.json", make_decision(audit, 0, 0, "keep")))
    sampled_names = sample(out, 2)
    fill_table(out / "findings.csv", {MISSING_ID: "accepted"})
    manual_files = {"dataset/labels/2.txt": b"0 0.5 0.5 0.2 0.2\n", "model/model.pth": b"weights"}
    (out / "model").mkdir()
    for name, content in manual_files.items():
        (out / name).write_bytes(content)

    reopened.accept([WRONG_CLASS_ID, LOOSE_ID])
    reopened.write(out)
    assert list_statuses(reopened) == list_statuses(open_audit(out)) == ["conflict", "", "accepted", "accepted", ""]
    assert manual_files.items() <= read_files(out).items() and (out / "earlier/edited-1/findings.csv").exists()
    assert len(open_audit(out).sample_indices) == len(sampled_names)

    reopened.accept(WRONG_CLASS_ID)
    assert list_statuses(open_audit(reopened.write()))[WRONG_CLASS_ID] == "accepted"


def test_write_refuses_other_runs(audit, out, tmp_path):
    write_audit(tmp_path / "in", tmp_path / "other")
    with pytest.raises(ValueError, match="already exists"):
        audit.write(tmp_path / "other")
    shutil.rmtree(out)
    write_audit(tmp_path / "in", out, FINDINGS[:1])
    with pytest.raises(ValueError, match="another run"):
        audit.write()


def test_classification_decision_moves_file(out, tmp_path):
    write_audit(
        build_class_directories(tmp_path / "in"), out, [Finding("wrong class", 0, 0, 0.5, (0, 0, 1, 1), DOG, False)]
    )
    audit = open_audit(out)
    assert len(ParsedHtml(audit.show(audit.to_pandas())).images) == 1
    audit.accept(audit.to_pandas())
    assert len(list((audit.write() / "dataset/dog").iterdir())) == 3


def test_memory_audit_reopens_with_its_data(out):
    audit = create_memory_audit(
        [np.zeros((90, 120), np.uint8)], [[0]], [[LEFT]], [FINDINGS[LOOSE_ID]._replace(image=0, label=0)]
    )
    with pytest.raises(ValueError, match="no directory yet"):
        audit.write()
    reopened = open_audit(audit.write(out), data=audit.dataset)
    reopened.accept(0)
    assert list_statuses(open_audit(reopened.write(), data=audit.dataset)) == ["accepted"]


@pytest.mark.parametrize(
    ("name", "directory", "data"),
    [
        ("audit_v1", "audit", "given.json"),
        ("audit_v1_untidy", "audit", "given"),
        ("audit_v2", "audit", "given"),
        ("audit_v3", "out", "in/set.json"),
        ("audit_v3_rotated", "out", "in"),
        ("audit_v4", "out", "in"),
    ],
)
def test_stored_audit_opens_and_takes_decisions(tmp_path, name, directory, data):
    root = shutil.copytree(STORED / name, tmp_path / name)
    audit = open_audit(root / directory, data=root / data)
    frame = audit.to_pandas()
    assert frame.kind[0] in ParsedHtml(audit).text and frame.kind[0] in ParsedHtml(audit.show(frame)).text
    if name == "audit_v1":
        write_image(root / "a.png", 0)
    audit = open_audit(root / directory, data=root / data)
    audit.reject(frame)
    for out in (audit.write(), audit.write(tmp_path / "copy")):
        assert not open_audit(out).to_pandas().applied.any()
        assert read_annotations(out / "dataset") == read_annotations(root / data)


def test_open_audit_imports_no_torch(audit, out):
    # The name of the command skips the registration with OpenMMLab, which imports torch where that is installed.
    script = (
        "import sys; sys.argv[0] = 'noisy-det'; import noisy_det; audit = noisy_det.open_audit(sys.argv[1]); "
        "audit._repr_html_(); audit.show(); audit.accept(0); audit.write(); sys.exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, out], check=True)


def test_mask_is_drawn_and_accepted(out, tmp_path):
    pytest.importorskip("pycocotools")
    audit = write_mask_audit(write_layout("coco polygons", tmp_path / "in"), out)
    with_mask, without_mask = (
        ParsedHtml(replace(audit, findings=[audit.findings[1]._replace(mask=mask)]).show()).images[0]
        for mask in (audit.findings[1].mask, None)
    )
    assert (with_mask - without_mask)[..., 1].max() > 30
    audit.accept([0, 1])
    assert list(audit.edits()[0].masks.values()) == [finding.mask for finding in audit.findings]
