"""Filled-in tables as reviews, and the statuses that the tables report."""

import json
import os
import re
import shutil
import sys

import pytest
from mask_fixtures import write_layout, write_mask_audit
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
    make_decision,
    read_annotations,
    read_files,
    read_table,
    run_again,
    save_decisions,
    write_audit,
    write_image,
)

from noisy_det.audit.audit import Audit
from noisy_det.audit.findings import Finding
from noisy_det.audit.review.apply import apply
from noisy_det.cli import main
from noisy_det.data import load
from noisy_det.data.results.estimates import Estimates
from noisy_det.data.results.image_issues import ImageIssue
from noisy_det.utils.errors import UsageError

ANSWERS = {0: "accepted", 1: "rejected", 2: "accepted", 3: "accepted"}
STATUSES = ["accepted", "rejected", "accepted", "accepted", ""]
REVIEWED = [[(CAT, LEFT), (DOG, RIGHT)], [(TRUCK, TIGHT), (DOG, RIGHT), (DOG, FREE)], [(TRUCK, LEFT), (DOG, RIGHT)]]
UNIT_BOX = (0, 0, 1, 1)


def read_statuses(out, name="findings.csv"):
    return [row["decision"] for row in read_table(out / name)]


def use_decimal_comma(cell):
    return cell.replace(".", ",") if re.fullmatch(r"[\d.]+", cell) else cell


def abbreviate_answer(cell):
    return {"accepted": " Y", "rejected": "FALSE"}.get(cell, cell)


@pytest.mark.parametrize(
    "options", [{}, dict(delimiter=";", convert=use_decimal_comma), dict(convert=abbreviate_answer)]
)
@pytest.mark.parametrize("name", ["out/findings.csv", "copy.csv"])
def test_filled_table_is_a_review(tmp_path, out, audit, name, options):
    path = fill_table(out / "findings.csv", ANSWERS, tmp_path / name, **options)
    for _ in range(2):
        main(["apply", str(out), str(path)])
        assert read_statuses(out) == STATUSES
        assert read_annotations(out / "dataset") == REVIEWED
    assert len(json.loads((out / "state/ledger.json").read_text())["decisions"]) == len(ANSWERS)


def test_renamed_decision_column_is_read(tmp_path, out, audit):
    path = fill_table(out / "findings.csv", ANSWERS, tmp_path / "copy.csv")
    path.write_text(path.read_text().replace("decision", "Decision (Ann)"))
    apply(out, path)
    assert read_statuses(out) == STATUSES


def test_in_place_edit_is_read_and_saved_when_another_file_is_applied(tmp_path, out, audit):
    edited = fill_table(out / "findings.csv", ANSWERS | {4: {"notes": "ask Bob"}}).read_bytes()
    audit.update(out)
    assert (out / "findings.csv").read_bytes() == edited
    apply(out, save_decisions(tmp_path / "decisions.json", make_decision(audit, 2, 1, "delete")))
    assert read_statuses(out) == [*STATUSES, "corrected"]
    assert (out / "earlier/edited-1/findings.csv").read_bytes() == edited


@pytest.mark.parametrize("data", ["in", "out/dataset"])
@pytest.mark.parametrize("verified", ["out", "copy.csv"])
def test_rerun_reads_table_that_was_never_applied(tmp_path, out, audit, data, verified):
    fill_table(out / "findings.csv", ANSWERS | {1: ""}, None if verified == "out" else tmp_path / verified)
    run_again(tmp_path / data, tmp_path / "again", tmp_path / verified)
    assert read_statuses(tmp_path / "again") == ["accepted"] * 3
    assert read_annotations(tmp_path / "again/dataset")[1] == REVIEWED[1]


def test_changed_answer_overrides_only_its_field(tmp_path, out, audit):
    apply(out, save_decisions(tmp_path / "decisions.json", make_decision(audit, 0, 0, "change", "cat", TIGHT)))
    for answer, label in [("rejected", TRUCK), ("accepted", CAT), ("rejected", TRUCK)]:
        fill_table(out / "findings.csv", {0: answer})
        assert apply(out)["review"]["conflict"] == 0
        assert read_annotations(out / "dataset")[0] == [(label, TIGHT)]


def test_outdated_copy_does_not_revert_later_decision(tmp_path, out, audit):
    apply(out, save_decisions(tmp_path / "first.json", make_decision(audit, 0, 0, "change", "cat")))
    outdated = shutil.copy(out / "findings.csv", tmp_path / "outdated.csv")
    apply(out, save_decisions(tmp_path / "second.json", make_decision(audit, 0, 0, "keep")))
    apply(out, outdated)
    assert read_statuses(out)[0] == "rejected"


def test_independent_tables_conflict_until_resolved(tmp_path, out, audit):
    paths = [
        fill_table(out / "findings.csv", {0: dict(decision=answer, by=reviewer)}, tmp_path / f"{reviewer}.csv")
        for reviewer, answer in [("Ann", "accepted"), ("Bob", "rejected")]
    ]
    apply(out, paths)
    paths[0].touch()
    assert apply(out, paths[0])["review"]["conflict"] == 1
    fill_table(out / "findings.csv", {0: "accepted"})
    assert apply(out)["review"]["conflict"] == 0
    assert read_annotations(out / "dataset")[0] == [(CAT, LEFT)]


def test_overwritten_class_and_corner_are_applied(out, audit):
    answers = {0: dict(decision="accepted", new_class="Zebra"), 3: dict(decision="accepted", new_x2="55")}
    fill_table(out / "findings.csv", answers)
    apply(out)
    result = read_annotations(out / "dataset")
    assert result[0] == [(ZEBRA, LEFT)]
    assert result[1][2:] == [(DOG, (20, 60, 55, 85))]


def test_class_names_survive_conversion_to_numbers(tmp_path, out):
    for seed, name in enumerate(["007", "010"]):
        write_image(tmp_path / f"in/{name}/{seed}.png", seed)
    write_audit(tmp_path / "in", out, [Finding("wrong class", 0, 0, 0.5, UNIT_BOX, 1, False)])
    fill_table(out / "findings.csv", {0: "yes"}, convert=lambda cell: str(int(cell)) if cell.isdigit() else cell)
    assert apply(out)["review"]["accepted"] == 1
    assert (out / "dataset/010/0.png").exists()


def test_accepted_row_applies_proposed_mask(tmp_path, out):
    write_mask_audit(write_layout("coco polygons", tmp_path / "in"), out)
    fill_table(out / "findings.csv", {0: "accepted", 1: "accepted"})
    summary = apply(out)
    assert (summary["applied"]["loose mask"], summary["applied"]["missing"]) == (1, 1)
    assert read_statuses(out) == ["accepted", "accepted"]


def test_images_table_removes_and_restores_image(tmp_path, out):
    issues = [ImageIssue("duplicate", 1, 0, 1.0), ImageIssue("no class", 2, -1, 0.9)]
    write_audit(build_class_directories(tmp_path / "in"), out, [], image_faults=issues)
    fill_table(out / "images.csv", {0: "accepted", 1: "rejected"})
    apply(out)
    assert read_files(tmp_path / "in").keys() - read_files(out / "dataset").keys() == {"cat/1.png"}
    fill_table(out / "images.csv", {0: "rejected"})
    apply(out)
    assert read_files(out / "dataset") == read_files(tmp_path / "in")
    assert read_statuses(out, "images.csv") == ["rejected", "rejected"]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (dict(decision="maybe"), "row 2 of .*'maybe'"),
        (dict(decision="accepted", new_class="lion"), "no class 'lion'"),
        (dict(decision="accepted", image="../../9.png"), "matches 0 images"),
        (dict(decision=""), "decision column .* is empty"),
    ],
)
def test_invalid_table_is_refused(tmp_path, out, audit, cells, message):
    expected = read_files(out / "dataset")
    with pytest.raises(UsageError, match=message):
        apply(out, fill_table(out / "findings.csv", {0: cells}, tmp_path / "copy.csv"))
    assert read_files(out / "dataset") == expected


def test_removing_image_closes_its_findings(tmp_path, out, audit, caplog):
    removal = make_decision(audit, 0, None, "delete")
    summary = apply(
        out, save_decisions(tmp_path / "decisions.json", removal, make_decision(audit, 0, 0, "change", "cat"))
    )
    rows = [(row["decision"], row["applied"]) for row in read_table(out / "findings.csv") if row["image"] == "0.png"]
    assert rows == [("accepted", "no"), ("image removed", "no"), ("image removed", "no")]
    assert (summary["review"]["undecided"], sum(summary["applied"].values())) == (2, 0)
    assert "Not made" not in caplog.text
    assert apply(out, save_decisions(tmp_path / "undo.json", withdrawn=[removal.id]))["review"]["undecided"] == 4


@pytest.mark.parametrize("data", ["in", "out/dataset"])
@pytest.mark.parametrize("has_proposals", [True, False])
def test_rerun_keeps_answered_rows(tmp_path, out, audit, data, has_proposals):
    decisions = [
        make_decision(audit, 0, 0, "keep"),
        make_decision(audit, 0, 1, "delete"),
        make_decision(audit, 1, 0, "change", box=TIGHT),
        make_decision(audit, 1, FREE, "add"),
    ]
    decisions = decisions if has_proposals else [entry._replace(proposals=()) for entry in decisions]
    expected = apply(out, save_decisions(tmp_path / "decisions.json", *decisions))["review"]
    assert (expected["accepted"], expected["rejected"]) == (3, 2)
    counts = run_again(tmp_path / data, tmp_path / "again", out).summary()["review"]
    assert counts | {"errors_left": 0} == expected

    def read_rows(directory):
        columns = "image", "kind", "before", "after", "applied", "decision", "by"
        return sorted([row[column] for column in columns] for row in read_table(directory / "findings.csv"))

    assert read_rows(tmp_path / "again") == read_rows(out)


def test_conflict_counts_agree(tmp_path, out, audit, caplog):
    decisions = [
        *(make_decision(audit, 0, 1, "keep"), make_decision(audit, 0, 1, "delete", reviewer="Bob")),  # Two findings.
        *(
            make_decision(audit, 2, 0, "change", "cat"),
            make_decision(audit, 2, 0, "change", "dog", reviewer="Bob"),
        ),  # No finding.
        *(
            make_decision(audit, 1, None, "keep"),
            make_decision(audit, 1, None, "delete", reviewer="Bob"),
        ),  # A whole image.
    ]
    summary = apply(out, save_decisions(tmp_path / "decisions.json", *decisions))
    row_count = (read_statuses(out) + read_statuses(out, "images.csv")).count("conflict")
    assert summary["review"]["conflict"] == caplog.text.count("Conflict, left") == row_count == 3


@pytest.mark.parametrize("has_plain_defect", [False, True])
def test_unjudged_audit_reports_unknown_errors_and_no_edits(tmp_path, has_plain_defect):
    dataset = load(build_yolo_dataset(tmp_path / "in"))
    estimates = Estimates.unjudged(dataset.images)
    if has_plain_defect:
        estimates.judged[0] = True
        estimates.bounds[:] = 0, 1
    audit = Audit(dataset, estimates, [])
    assert (audit.summary()["review"]["errors_left"], audit.summary()["edits"]) == (None, 0)
    assert "errors left is unknown" in str(audit)
    assert "No annotation was changed." in str(audit)


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_non_utf8_file_name_round_trips(tmp_path, out):
    data = build_yolo_dataset(tmp_path / "in")
    stem = os.fsdecode(b"0caf\xe9")
    (data / "images/0.png").rename(data / f"images/{stem}.png")
    (data / "labels/0.txt").rename(data / f"labels/{stem}.txt")
    write_audit(data, out, FINDINGS)
    assert read_table(out / "findings.csv")[0]["image"] == r"0caf\xe9.png"
    main(["handoff", str(out), "--to", "label-studio", "--out", str(tmp_path / "task")])
    assert r"\udc" not in (tmp_path / "task/tasks.json").read_text()
    fill_table(out / "findings.csv", ANSWERS)
    apply(out)
    assert read_annotations(out / "dataset") == REVIEWED
