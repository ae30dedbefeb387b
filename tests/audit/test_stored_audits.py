"""Audits and decisions that earlier releases wrote. Their pages are cut down to the data."""

import shutil
from pathlib import Path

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
    fill_table,
    read_annotations,
    read_files,
    read_table,
    write_image,
)

from noisy_det.audit.audit import load_audit
from noisy_det.audit.review.apply import apply
from noisy_det.audit.review.feedback import ReviewFeedback
from noisy_det.audit.review.verified import read_verified
from noisy_det.data import load
from noisy_det.data.results.estimates import Estimates

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def stored(tmp_path):
    return lambda name: shutil.copytree(STORED / name, tmp_path / name)


def test_format_1_audit_keeps_original_files(stored):
    root = stored("audit_v1")
    write_image(root / "a.png", 0)
    before = read_files(root / "audit/state")
    for _ in range(2):
        summary = apply(root / "audit", root / "decisions.json", data=root / "given.json")
        assert list(summary["applied"].values()) == [0, 1, 1, 1] and summary["noise"]["wrong class"] > 0
    assert read_files(root / "audit/state/format-1") == before


def test_format_1_audit_migrates_to_new_splits(stored, caplog):
    root = stored("audit_v1_untidy")
    summary = apply(root / "audit", root / "decisions.json", data=root / "given")
    assert summary["noise"]["wrong class"] == 0.25 and summary == load_audit(root / "audit").summary()
    rows = [(row["image"][-5:], row["applied"], row["decision"]) for row in read_table(root / "audit/findings.csv")]
    assert rows == [
        ("b.png", "no", "rejected"),
        ("c.png", "no", ""),
        ("c.png", "yes", "accepted"),
        ("b.png", "yes", "accepted"),
    ]
    assert read_annotations(root / "audit/dataset") == [[(CAT, (20, 20, 40, 40))]] and "Set aside" not in caplog.text


def test_format_1_decisions_reach_rerun(stored):
    root = stored("audit_v1_untidy")
    dataset = load(root / "given", "all")
    audit = ReviewFeedback(dataset, read_verified(root / "audit", dataset)).create_audit(
        Estimates.unjudged(dataset.images), 0.85
    )
    assert len(audit.review.merged_decisions) == 2 and audit.edits()[1].boxes[0].tolist() == [22, 22, 40, 40]


def test_format_2_files_apply(stored):
    root = stored("audit_v2")
    apply(root / "audit", [root / "decisions.json", root / "export.xml"], data=root / "given", finished=True)
    assert read_annotations(root / "audit/dataset") == [
        [(ZEBRA, LEFT), (DOG, RIGHT)],
        [(TRUCK, TIGHT), (DOG, RIGHT), (DOG, FREE)],
    ]


def test_format_3_audit_migrates_to_rotated_boxes(stored, caplog):
    """Its release read a rotated box and an ellipse as upright boxes. One was relabelled, and the other moved."""
    root = stored("audit_v3_rotated")
    (root / "out/state/audit.json").touch()  # A checkout does not preserve modification times.
    for _ in range(2):
        summary = apply(root / "out", root / "decisions.json", data=root / "in")
        assert [summary["review"][key] for key in ("accepted", "rejected", "set_aside")] == [2, 1, 0]
    text = (root / "out/dataset/annotations.xml").read_text()
    assert '<box label="cat" xtl="70" ytl="10" xbr="110" ybr="50" occluded="0" rotation="30"/>' in text
    assert '<ellipse label="cat" cx="100" cy="75" rx="10" ry="8" occluded="0"/>' in text
    assert "cannot be edited that way: 1.png #1 (loose box)" in caplog.text
    assert "by hand" not in caplog.text and "Read the decisions in" not in caplog.text
    assert not list((root / "out").glob("earlier/edited-*"))


def test_answer_in_migrated_table_is_read(stored, caplog):
    root = stored("audit_v3_rotated")
    index = next(index for index, row in enumerate(read_table(root / "out/findings.csv")) if row["image"] == "0.png")
    fill_table(root / "out/findings.csv", {index: {"decision": "rejected", "by": "Bob"}})
    apply(root / "out", data=root / "in")
    assert "Read the decisions in findings.csv" in caplog.text and (root / "out/earlier/edited-1/findings.csv").exists()


def test_format_4_audit_keeps_habits_sample_and_completion(stored):
    root = stored("audit_v4")
    summary = apply(root / "out", root / "decisions.json", data=root / "in")
    assert [(habit["count"], habit["accepted"]) for habit in summary["habits"]] == [(3, 2), (2, 0)]
    assert (summary["complete_images"], summary["random_images"], summary["is_lower_bound"]) == (1, 10, False)
    assert len(load_audit(root / "out", load(root / "in")).sample_indices) == 2
