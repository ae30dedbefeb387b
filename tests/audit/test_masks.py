"""Decisions on masks, from the page's file and from annotation tools."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from mask_fixtures import HEIGHT, WIDTH, ColourSegmenter, create_ring_region, write_layout, write_mask_audit
from reviews import make_decision, read_table, save_decisions

from noisy_det import apply
from noisy_det.audit.audit import load_audit
from noisy_det.audit.review.feedback import ReviewFeedback
from noisy_det.audit.review.verified import read_verified
from noisy_det.cli import main
from noisy_det.data import load
from noisy_det.utils.errors import UsageError

SIZE = WIDTH, HEIGHT
NEW = create_ring_region(5, 5)
FOUND = create_ring_region(108, 38)


@pytest.fixture
def audit(tmp_path, out):
    return write_mask_audit(write_layout("coco polygons", tmp_path / "in"), out)


def load_copy(out):
    return load(out / "dataset/set.json", images=out.parent / "in")


def accept_finding(audit, index, **options):
    kind, _, row, _, box, _, _, mask, _ = audit.findings[index]
    subject, answer = (tuple(box), "add") if kind == "missing" else (row, "change")
    return make_decision(audit, 0, subject, answer, box=box, mask=mask, **options)


def test_accepted_masks_survive_rerun(audit, out, tmp_path):
    summary = apply(
        out, save_decisions(tmp_path / "d.json", accept_finding(audit, 0), accept_finding(audit, 1)), segmenter="none"
    )
    assert summary["applied"]["loose mask"] == summary["applied"]["missing"] == 1 and summary["review"]["accepted"] == 2
    regions = load_copy(out).images[0].decode_masks()
    assert regions[0].compute_iou(NEW) > 0.95 and regions[2].compute_iou(FOUND) > 0.95
    for dataset, masks in ((audit.dataset, 2), (load_copy(out), 0)):
        feedback = ReviewFeedback(dataset, read_verified(out, dataset))
        again = feedback.create_audit(type(audit.estimates).unjudged(feedback.images), 0.85)
        assert (
            len(again.edits()[0].masks) == masks
            and not again.review.unmatched_decisions
            and feedback.trusted.sum() == 2
        )
        assert feedback.images[0].decode_masks()[2].compute_iou(FOUND) > 0.95


def test_mask_conflict_with_equal_boxes(tmp_path, out):
    hollow = create_ring_region(0, 0).crop_to((10, 10, 50, 40))
    audit = write_mask_audit(write_layout("coco polygons", tmp_path / "in"), out, hollow)
    answers = make_decision(audit, 0, 0, "keep", reviewer="Ben"), accept_finding(audit, 0)
    assert apply(out, save_decisions(tmp_path / "d.json", *answers))["review"]["conflict"] == 1
    assert load_copy(out).images[0].decode_masks()[0].area == 1200


def test_drawn_box_is_segmented_once(audit, out, tmp_path, caplog):
    answers = (
        make_decision(audit, 0, 0, "change", box=(10, 10, 30, 40)),
        make_decision(audit, 0, (60, 50, 90, 90), "add", "cat"),
    )
    apply(out, file := save_decisions(tmp_path / "d.json", *answers), segmenter="none")
    assert caplog.text.count("Not made") == 2 and len(load_copy(out).images[0].labels) == 2
    for segmenter in (ColourSegmenter(), "none"):
        apply(out, file, segmenter=segmenter)
        image = load_copy(out).images[0]
        assert [image.decode_masks()[row].box for row in (0, 2)] == [(10, 10, 30, 40), (60, 50, 90, 90)]
        assert image.boxes[[0, 2]].tolist() == [[10, 10, 30, 40], [60, 50, 90, 90]]


def test_keypoint_box_is_not_moved(tmp_path, out):
    document = json.loads((path := write_layout("coco polygons", tmp_path / "in")).read_text())
    for annotation in document["annotations"]:
        annotation["keypoints"] = [20, 20, 2]
    path.write_text(json.dumps(document))
    audit = write_mask_audit(path, out)
    answers = accept_finding(audit, 0), make_decision(audit, 0, (60, 50, 90, 90), "add", "cat")
    apply(out, save_decisions(tmp_path / "d.json", *answers), segmenter=ColourSegmenter())
    assert (out / "dataset/set.json").read_bytes() == path.read_bytes()


def test_changed_input_mask_is_refused(audit, out, tmp_path):
    (path := tmp_path / "in/set.json").write_text(path.read_text().replace("50, 40, 10, 40", "50, 40, 20, 30"))
    with pytest.raises(UsageError, match="annotations"):
        apply(out, save_decisions(tmp_path / "d.json", accept_finding(audit, 0)))


def test_cvat_polygon_round_trips(audit, out, tmp_path):
    main(["handoff", str(out), "--to", "cvat", "--out", str(tmp_path / "task")])
    sent = (tmp_path / "task/annotations.xml").read_text()
    assert sent.count("<polygon") == 3 and "<box" not in sent
    (tmp_path / "export.xml").write_text(sent.replace("130.00,80.00", "130.00,50.00"))
    apply(out, tmp_path / "export.xml", segmenter="none")
    assert [row["decision"] for row in read_table(out / "findings.csv")] == ["accepted", "accepted", "corrected"]
    image = load_copy(out).images[0]
    assert image.decode_masks()[0].compute_iou(NEW) > 0.95 and image.decode_masks()[1].area == pytest.approx(
        900, rel=0.05
    )
    assert image.boxes[1] == pytest.approx((100, 20, 160, 50), abs=1)


def test_label_studio_polygon_is_added(audit, out, tmp_path):
    main(["handoff", str(out), "--to", "label-studio", "--out", str(tmp_path / "task")])
    (task,) = json.loads((tmp_path / "task/tasks.json").read_text())
    results = task["predictions"][0]["result"]
    assert results[0]["from_name"] in re.search("<PolygonLabels.*", (tmp_path / "task/config.xml").read_text())[0]
    drawn = dict(id="x", value=dict(points=[[5, 70], [15, 70], [15, 90], [5, 90]], polygonlabels=["cat"]))
    task["annotations"] = [dict(result=[*results[:2], drawn], completed_by=1)]
    (tmp_path / "export.json").write_text(json.dumps([task]))
    apply(out, tmp_path / "export.json", segmenter="none")
    assert [row["decision"] for row in read_table(out / "findings.csv")] == ["accepted", "rejected", "corrected"]
    assert [region.box for region in load_copy(out).images[0].decode_masks().values()][::2] == [
        NEW.box,
        (10, 70, 30, 90),
    ]


def test_format_3_files_apply(tmp_path):
    root = shutil.copytree(Path(__file__).parents[1] / "stored/audit_v3", tmp_path / "stored")
    apply(root / "out", [root / "decisions.json", root / "export.xml"], root / "in/set.json", finished=True)
    assert [region.box for region in load_copy(root / "out").images[0].decode_masks().values()][::2] == [
        NEW.box,
        FOUND.box,
    ]
    estimates = load_audit(root / "out", load(root / "in/set.json")).estimates
    assert estimates.masks[0] == NEW.encode_rle(SIZE) and np.isnan(estimates.loose_mask).tolist() == [False, True]
