"""Habits, complete images and measured rates, in the files and in reruns."""

import pytest
from reviews import (
    DOG,
    FREE,
    HABITS,
    LEFT,
    MEASURED_REPORT,
    RIGHT,
    TIGHT,
    TRUCK,
    build_yolo_dataset,
    make_completion,
    make_decision,
    read_annotations,
    read_table,
    save_decisions,
    write_habit_audit,
)

from noisy_det.audit.audit import load_audit
from noisy_det.audit.review.apply import apply
from noisy_det.audit.review.feedback import ReviewFeedback
from noisy_det.audit.review.verified import read_verified
from noisy_det.data import load

GROUP_FIELDS = {"bulk": True, "only_kind": "loose box", "habit": HABITS[0].description}


@pytest.fixture
def data(tmp_path):
    return build_yolo_dataset(tmp_path / "in")


def create_feedback(data, out):
    dataset = load(data)
    return ReviewFeedback(dataset, read_verified(out, dataset))


def test_habits_are_listed_and_not_applied(data, out):
    lines = str(write_habit_audit(data, out)).splitlines()
    assert read_annotations(out / "dataset") == [*[[(TRUCK, LEFT), (DOG, RIGHT)]] * 2, [(TRUCK, LEFT)]]
    assert "  truck: boxes are 25% wider than the object, 3 cases" in lines
    assert "Sources of evidence: detector (dog); segmenter (not used)." in lines
    assert lines[-1] == "1 correction applied; 1 finding and 2 habits are worth reviewing."
    habits_by_kind = {row["kind"]: row["habit"] for row in read_table(out / "findings.csv")}
    assert habits_by_kind == {"spurious": "", "wrong class": ""} | {habit.kind: habit.description for habit in HABITS}


def test_rates_without_reference_are_lower_bounds(data, out):
    audit = write_habit_audit(data, out)
    summary = audit.summary()
    assert summary["is_lower_bound"] and not summary["noise_intervals"]
    assert str(audit).count("at least ") == 4 and "At least 5 errors left." in str(audit)


def test_errors_left_follow_from_reference(tmp_path, data, out):
    audit = write_habit_audit(data, out, **MEASURED_REPORT)
    assert "25.0% (20.0% to 31.0%)" in str(audit) and "rest on 10 random images" in str(audit)
    assert "About 9 errors left (90% interval: 1 to 14)" in str(audit)
    decisions = make_decision(audit, 0, 0, "change", "cat", TIGHT), make_decision(audit, 0, FREE, "add")
    counts = apply(out, save_decisions(tmp_path / "decisions.json", *decisions))["review"]
    assert (counts["errors_left"], counts["errors_left_interval"]) == (7, [0, 12])


@pytest.mark.parametrize("reviewer", ["Ann", "Bob"])
def test_member_decision_overrides_later_group_decision(tmp_path, data, out, reviewer):
    audit = write_habit_audit(data, out)
    individual = make_decision(audit, 1, 0, "keep", reviewer=reviewer)
    group = [make_decision(audit, image, 0, "change", box=TIGHT, **GROUP_FIELDS) for image in range(3)]
    summary = apply(out, save_decisions(tmp_path / "decisions.json", individual, *group))
    assert [image[0][1] for image in read_annotations(out / "dataset")] == [TIGHT, LEFT, TIGHT]
    assert summary["review"]["conflict"] == 0


def test_rejected_habit_stays_rejected_and_is_not_calibrated_on(tmp_path, data, out):
    audit = write_habit_audit(data, out, member_images=(0, 1))
    group = [make_decision(audit, image, 0, "keep", **GROUP_FIELDS) for image in range(2)]
    apply(out, save_decisions(tmp_path / "decisions.json", *group))
    habits = HABITS[0]._replace(description="boxes are 24% wider than the object"), HABITS[1]
    rerun = write_habit_audit(data, tmp_path / "rerun", out, habits=habits)
    counts = {habit["kind"]: (habit["rejected"], habit["undecided"]) for habit in rerun.summary()["habits"]}
    assert counts == {"loose box": (2, 0), "missing": (0, 2)} and not rerun.calibration.shifts


def test_complete_image_is_reference_with_given_annotations_untrusted(tmp_path, data, out):
    audit = write_habit_audit(data, out)
    edits = make_decision(audit, 0, 0, "change", box=TIGHT), make_decision(audit, 0, 1, "delete")
    group = make_decision(audit, 0, FREE, "add", reviewer="Bob", bulk=True, habit=HABITS[1].description)
    apply(out, save_decisions(tmp_path / "decisions.json", *edits, *make_completion(audit, 0), group))
    feedback = create_feedback(data, out)
    assert list(feedback.complete_images) == [0] and feedback.complete_images[0].boxes.tolist() == [list(TIGHT)]
    assert feedback.images[0] is feedback.dataset.images[0] and not feedback.trusted.any()
    assert list(create_feedback(out / "dataset", out).complete_images) == [0]
    assert all(finding.image for finding in write_habit_audit(data, tmp_path / "rerun", out).findings)


@pytest.mark.parametrize("change", ["added", "lost"])
def test_changed_image_is_no_longer_complete(tmp_path, data, out, change):
    audit = write_habit_audit(data, out)
    apply(out, save_decisions(tmp_path / "decisions.json", *make_completion(audit, 0)))
    assert load_audit(out).summary()["complete_images"] == 1
    lines = (data / "labels/0.txt").read_text().splitlines()
    (data / "labels/0.txt").write_text("\n".join([*lines, "0 0.5 0.8 0.1 0.1"] if change == "added" else lines[:1]))
    assert not create_feedback(data, out).complete_images
