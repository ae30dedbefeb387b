"""Decisions outlive their run, and inform the next one."""

import shutil

import layouts
import numpy as np
import pytest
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
    make_decision,
    read_annotations,
    read_files,
    run_again,
    save_decisions,
    save_format_1_decisions,
    write_audit,
    write_image,
)

from noisy_det.audit.findings import Finding
from noisy_det.audit.review.apply import apply
from noisy_det.audit.review.calibration import Calibration, shift_logit
from noisy_det.audit.review.decisions import Decision, Given, Proposal
from noisy_det.audit.review.feedback import ReviewFeedback
from noisy_det.audit.review.verified import read_verified
from noisy_det.data import load
from noisy_det.data.results.estimates import Estimates
from noisy_det.utils.errors import UsageError

UNIT = (0, 0, 1, 1)


def make_all_answers(audit):
    return [
        make_decision(audit, 0, 0, "change", "zebra"),
        make_decision(audit, 0, 1, "keep"),
        make_decision(audit, 1, 0, "change", box=TIGHT),
        make_decision(audit, 1, FREE, "add"),
        make_decision(audit, 2, 1, "delete"),
    ]


DECIDED = [[(ZEBRA, LEFT), (DOG, RIGHT)], [(TRUCK, TIGHT), (DOG, RIGHT), (DOG, FREE)], [(TRUCK, LEFT)]]


@pytest.mark.parametrize("on", ["the original", "the model's copy", "the reviewed copy"])
def test_rerun_keeps_decisions(tmp_path, on):
    audit = write_audit(build_yolo_dataset(tmp_path / "in"), tmp_path / "out")
    files = [save_decisions(tmp_path / "decisions.json", *make_all_answers(audit))]
    if on == "the reviewed copy":
        apply(tmp_path / "out", files.pop())
    again = run_again(
        tmp_path / ("in" if on == "the original" else "out/dataset"), tmp_path / "again", *files, spurious=[0]
    )
    assert read_annotations(tmp_path / "again/dataset") == DECIDED
    assert again.findings == [] and again.review.unmatched_decisions == []
    run_again(tmp_path / "in", tmp_path / "third", tmp_path / "again")
    assert read_annotations(tmp_path / "third/dataset") == DECIDED


def test_decision_on_copy_applies_to_original(tmp_path):
    first = make_all_answers(write_audit(build_yolo_dataset(tmp_path / "in"), tmp_path / "out"))
    apply(tmp_path / "out", save_decisions(tmp_path / "first.json", *first))
    again = run_again(tmp_path / "out/dataset", tmp_path / "again")
    second = [
        make_decision(again, 0, 0, "change", "cat", reviewer="Bob", replaces=(first[0].id,)),
        make_decision(again, 1, 2, "change", "zebra", reviewer="Bob", replaces=(first[3].id,)),
    ]
    apply(tmp_path / "again", save_decisions(tmp_path / "second.json", *second))
    assert run_again(tmp_path / "in", tmp_path / "third", tmp_path / "again").review.unmatched_decisions == []
    assert read_annotations(tmp_path / "third/dataset") == read_annotations(tmp_path / "again/dataset") != DECIDED


@pytest.mark.parametrize("name", [layout.__name__ for layout in layouts.BOXES])
def test_decisions_match_copy_in_every_format(tmp_path, name):
    audit = write_audit(layouts.build_layout(name, tmp_path / "in")[0], tmp_path / "out", [])
    decisions = [
        make_decision(audit, 0, 0, "change", "cat", (100.37, 20.52, 150.49, 60.91)),
        make_decision(audit, 1, 0, "delete"),
        make_decision(audit, 1, (170.45, 70.55, 190.5, 95.25), "add", "cat"),
    ]
    apply(tmp_path / "out", save_decisions(tmp_path / "decisions.json", *decisions))
    main = audit.dataset.write(tmp_path / "probe", audit.edits()).path.relative_to(tmp_path / "probe")
    again = run_again(tmp_path / "out/dataset" / main, tmp_path / "again")
    assert again.review.unmatched_decisions == [] and len(again.review.merged_decisions) == 3
    assert read_files(tmp_path / "again/dataset") == read_files(tmp_path / "out/dataset")


def test_decisions_survive_added_renamed_and_resized_images(tmp_path, caplog):
    data = build_yolo_dataset(tmp_path / "in")
    path = save_decisions(tmp_path / "decisions.json", *make_all_answers(write_audit(data, tmp_path / "out")))
    for kind, suffix in (("images", "png"), ("labels", "txt")):
        (data / f"{kind}/0.{suffix}").rename(data / f"{kind}/3.{suffix}")
    write_image(data / "images/0.png", seed=9)
    shutil.copy(data / "labels/3.txt", data / "labels/0.txt")
    Image.open(data / "images/1.png").resize((240, 180)).save(data / "images/1.png")
    (data / "labels/2.txt").write_text((data / "labels/2.txt").read_text().replace("1 0.75", "1 0.78"))
    again = run_again(data, tmp_path / "again", path)
    doubled = [(label, tuple(2 * edge for edge in box)) for label, box in DECIDED[1]]
    given = read_annotations(data)
    assert read_annotations(tmp_path / "again/dataset") == [given[0], doubled, given[2], DECIDED[0]]
    assert "Set aside, since the annotation has changed: 2.png dog [70 10 110 50] (Ann: delete)" in caplog.text
    assert len(again.review.unmatched_decisions) == 1 and len(again.ledger.decisions) == 5


@pytest.mark.parametrize("on", ["in", "out/dataset", "copy"])
@pytest.mark.parametrize("row", [0, 1, None])
def test_one_duplicate_box_remains(tmp_path, on, row):
    finding = Finding("spurious", 0, 1, 1.0, LEFT, DOG, True)
    audit = write_audit(build_yolo_dataset(tmp_path / "in", [[(DOG, LEFT), (DOG, LEFT)]]), tmp_path / "out", [finding])
    if row is None:
        path = save_format_1_decisions(tmp_path / "old.json", (True, "spurious", "0.png", LEFT, LEFT, "dog"))
    else:
        path = save_decisions(tmp_path / "decisions.json", make_decision(audit, 0, row, "delete"))
    apply(tmp_path / "out", path)
    shutil.copytree(tmp_path / "out/dataset", tmp_path / "copy")
    run_again(tmp_path / on, tmp_path / "again", path, spurious=[1] * (on == "in"))
    assert read_annotations(tmp_path / "again/dataset") == [[(DOG, LEFT)]]


@pytest.mark.parametrize("version", [1, 2])
def test_class_directories_with_repeated_file_names(tmp_path, version):
    findings = [
        Finding("wrong class", 0, 0, 0.9, UNIT, DOG, True),
        Finding("wrong class", 1, 0, 0.9, UNIT, TRUCK, True),
    ]
    audit = write_audit(build_class_directories(tmp_path / "in"), tmp_path / "out", findings)
    path = save_decisions(
        tmp_path / "decisions.json", make_decision(audit, 0, 0, "change", "dog"), make_decision(audit, 1, 0, "keep")
    )
    if version == 1:
        save_format_1_decisions(
            path,
            *[(index == 0, "wrong class", f"cat/{index}.png", UNIT, UNIT, ["dog", "truck"][index]) for index in (0, 1)],
        )
    write_image(tmp_path / "out/dataset/cat/2.png", seed=99)
    again = run_again(shutil.copytree(tmp_path / "out/dataset", tmp_path / "copy"), tmp_path / "again", path)
    given = read_files(tmp_path / "in")
    after = read_files(tmp_path / "again/dataset")
    assert (after["dog/cat_0.png"], after["cat/cat_1.png"]) == (given["cat/0.png"], given["cat/1.png"])
    assert len(after) == 9 and again.review.unmatched_decisions == []


def test_removal_spares_duplicate_image(tmp_path):
    data = build_class_directories(tmp_path / "in")
    shutil.copy(data / "cat/0.png", data / "dog/0.png")
    apply(
        tmp_path / "out",
        save_decisions(
            tmp_path / "decisions.json", make_decision(write_audit(data, tmp_path / "out", []), 2, None, "delete")
        ),
    )
    run_again(tmp_path / "out/dataset", tmp_path / "again")
    assert read_files(data).keys() - read_files(tmp_path / "again/dataset").keys() == {"dog/0.png"}
    write_image(data / "dog/0.png", seed=99)
    third = run_again(data, tmp_path / "third", tmp_path / "out")
    assert third.removed == [] and "no longer the same" in third.review.unmatched_decisions[0].reason


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("image,annotation\n'-a.png,1\n", [1, 2, 3]),
        ("\ufeffChecked by Ann\r\n\r\nImage;Annotation\r\n -a.png ;2.0\r\n;\r\n", [0, 2, 3]),
        ("image\nimages\\1\n", [0, 1]),
        ("image,annotation,kind\n1.png,,missing\n", [0, 1, 2, 3]),
    ],
)
def test_checked_list_suppresses_findings(tmp_path, text, left):
    data = build_yolo_dataset(tmp_path / "in", [[(TRUCK, LEFT), (DOG, RIGHT)]] * 2)
    (data / "images/0.png").rename(data / "images/-a.png")
    (data / "labels/0.txt").rename(data / "labels/-a.txt")
    (tmp_path / "checked.csv").write_bytes(text.encode())
    again = run_again(data, tmp_path / "again", tmp_path / "checked.csv", spurious=range(4))
    assert [2 * finding.image + finding.row for finding in again.findings] == left


@pytest.mark.parametrize(("cells", "message"), [("9.png,", "row 2 of .*'9.png'"), ("0.png,7", "no annotation 7")])
def test_checked_list_names_invalid_row(tmp_path, cells, message):
    (tmp_path / "checked.csv").write_text(f"image,annotation\n{cells}\n")
    with pytest.raises(UsageError, match=message):
        read_verified(tmp_path / "checked.csv", load(build_yolo_dataset(tmp_path / "in")))


def test_feedback_applies_decisions(tmp_path):
    audit = write_audit(build_yolo_dataset(tmp_path / "in"), tmp_path / "out")
    feedback = ReviewFeedback(
        audit.dataset,
        read_verified(save_decisions(tmp_path / "decisions.json", *make_all_answers(audit)), audit.dataset),
    )
    assert [image.labels.tolist() for image in feedback.images] == [[ZEBRA, DOG], [TRUCK, DOG, DOG], [TRUCK, DOG]]
    assert feedback.images[1].boxes[[0, 2]].tolist() == [[*TIGHT], [*FREE]] and feedback.images[2].is_ignored[1]
    assert feedback.trusted.tolist() == [True, True, True, False, True, False, False]


def test_rerun_marks_new_findings_and_limits_edits(tmp_path):
    dataset = write_audit(build_yolo_dataset(tmp_path / "in"), tmp_path / "out", FINDINGS[:2]).dataset
    estimates = Estimates.unjudged(dataset.images)
    estimates.spurious[[1, 5]] = 0.99, 0.9
    again = ReviewFeedback(dataset, read_verified(tmp_path / "out", dataset)).create_audit(estimates, 0.85, edited=2)
    assert again.new == [1] and [finding.applied for finding in again.findings] == [True, False]


def test_rejections_lower_confidence(tmp_path):
    findings = [Finding("spurious", index, 0, 0.9, LEFT, CAT, True) for index in range(9)]
    audit = write_audit(build_yolo_dataset(tmp_path / "in", [[(CAT, LEFT)]] * 9), tmp_path / "out", findings)
    for bulk in (False, True):
        path = save_decisions(
            tmp_path / "decisions.json", *(make_decision(audit, index, 0, "keep", bulk=bulk) for index in range(8))
        )
        again = run_again(tmp_path / "in", tmp_path / f"again-{bulk}", path, spurious=[8], probability=0.9)
        assert again.findings[0].applied == bulk == (again.findings[0].confidence > 0.5)
        assert again.calibration.get_raw_confidence(again.findings[0], again.dataset.classes) == pytest.approx(
            0.9, abs=1e-3
        )


def test_calibration_recovers_shifts():
    rng = np.random.default_rng(0)
    errors = {"cat": -1.5, "dog": 1.0}
    decisions = []
    for label, confidence in zip(rng.choice(list(errors), 3000), rng.uniform(0.05, 0.95, 3000), strict=True):
        answer = "delete" if rng.random() < shift_logit(confidence, errors[label]) else "keep"
        proposals = (Proposal("spurious", confidence, label, LEFT, False),)
        decisions.append(Decision("", "", "", "annotation", answer, "", Given(label, LEFT), proposals=proposals))
    fitted = Calibration.fit(decisions)
    assert {label: fitted.get_shift("spurious", label) for label in errors} == pytest.approx(errors, abs=0.2)
    assert fitted.get_shift("missing", "cat") == 0
