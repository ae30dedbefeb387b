import json
import logging
import random
import shutil

import layouts
import numpy as np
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
    save_format_1_decisions,
    write_audit,
)

import noisy_det
from noisy_det.audit.audit import Audit, load_audit
from noisy_det.audit.findings import Finding
from noisy_det.audit.review.apply import apply
from noisy_det.audit.review.decisions import Ledger
from noisy_det.audit.review.outcomes import Review
from noisy_det.audit.storage.state import read_ledger
from noisy_det.cli import main
from noisy_det.data import Dataset, load
from noisy_det.data.results.estimates import Estimates
from noisy_det.data.results.image_issues import ImageIssue
from noisy_det.data.results.scores import Score, Validation
from noisy_det.utils.errors import UsageError


@pytest.fixture
def apply_decisions(audit, out, tmp_path):
    def apply_decisions(*decisions, **options):
        apply(out, save_decisions(tmp_path / "decisions.json", *decisions, **options))
        return read_annotations(out / "dataset")

    return apply_decisions


def test_answers_reach_copy_and_tables(audit, out, apply_decisions, caplog):
    caplog.set_level(logging.INFO, "noisy_det")
    assert read_annotations(out / "dataset")[0] == [(CAT, LEFT)]
    after = apply_decisions(
        make_decision(audit, 0, 0, "change", "zebra"),
        make_decision(audit, 0, 1, "keep"),
        make_decision(audit, 1, 0, "change", box=TIGHT),
        make_decision(audit, 1, FREE, "keep"),
        make_decision(audit, 2, 1, "delete"),
        make_decision(audit, 2, FREE, "add", "cat"),
    )
    assert after == [[(ZEBRA, LEFT), (DOG, RIGHT)], [(TRUCK, TIGHT), (DOG, RIGHT)], [(TRUCK, LEFT), (CAT, FREE)]]
    rows = read_table(out / "findings.csv")
    assert [row["decision"] for row in rows] == [*["rejected"] * 2, "accepted", *["rejected"] * 2, *["corrected"] * 3]
    assert [row["applied"] for row in rows] == ["no", "no", "yes", "no", "no", "yes", "yes", "yes"]
    assert [rows[2][key] for key in ("by", "given_class", "given_x1", "new_x1")] == ["Ann", "truck", "10.0", "14.0"]
    counts = json.loads((out / "summary.json").read_text())["review"]
    assert [counts[key] for key in ("accepted", "rejected", "corrected", "undecided", "errors_left")] == [1, 4, 3, 0, 0]
    assert "6 by Ann" in caplog.text and "boxes moved: 1, boxes deleted: 1, boxes added: 1" in caplog.text


def test_later_files_keep_earlier_decisions(audit, apply_decisions):
    first = make_decision(audit, 0, 0, "keep")
    apply_decisions(first)
    apply_decisions(make_decision(audit, 0, 0, "change", "dog"))
    apply_decisions(make_decision(audit, 0, 1, "keep", reviewer="Bob"))
    apply_decisions(first)
    assert apply_decisions()[0] == [(DOG, LEFT), (DOG, RIGHT)]


def test_conflict_stays_as_given_until_resolved(audit, out, apply_decisions, caplog):
    ann = make_decision(audit, 0, 0, "change", "cat")
    bob = make_decision(audit, 0, 0, "change", "dog", reviewer="Bob")
    apply_decisions(ann)
    assert apply_decisions(bob)[0][0] == (TRUCK, LEFT)
    assert "Conflict, left as given: 0.png #1 (Ann: change to cat; Bob: change to dog)" in caplog.text
    assert read_table(out / "findings.csv")[0]["decision"] == "conflict"
    resolving = make_decision(audit, 0, 0, "change", "dog", reviewer="Cy", replaces=(ann.id, bob.id))
    assert apply_decisions(resolving)[0][0] == (DOG, LEFT)
    assert apply_decisions(withdrawn=[resolving.id, bob.id])[0][0] == (CAT, LEFT)


def test_same_object_is_added_once(audit, apply_decisions):
    after = apply_decisions(
        make_decision(audit, 2, FREE, "add", "cat"),
        make_decision(audit, 2, (21, 60, 51, 85), "add", "cat", reviewer="Bob"),
    )
    assert after[2][2:] == [(CAT, (21, 60, 51, 85))]


def test_class_change_overrides_model_deletion(audit, out, tmp_path):
    apply(out, save_format_1_decisions(tmp_path / "old.json", (True, "wrong class", "0.png", RIGHT, RIGHT, "cat")))
    assert read_annotations(out / "dataset")[0] == [(CAT, LEFT), (CAT, RIGHT)]
    assert [row["applied"] for row in read_table(out / "findings.csv") if row["annotation"] == "2"] == ["no", "yes"]


def test_coincident_boxes_are_distinguished_by_class(tmp_path, out, caplog):
    audit = write_audit(build_yolo_dataset(tmp_path / "in", [[(TRUCK, LEFT), (DOG, LEFT)]]), out, [])
    apply(out, save_format_1_decisions(tmp_path / "old.json", (True, "wrong class", "0.png", LEFT, LEFT, "zebra")))
    assert read_annotations(out / "dataset") == [[(TRUCK, LEFT), (DOG, LEFT)]] and "does not say which" in caplog.text
    apply(out, save_decisions(tmp_path / "new.json", make_decision(audit, 0, 1, "change", "cat")))
    assert read_annotations(out / "dataset") == [[(TRUCK, LEFT), (CAT, LEFT)]]


@pytest.mark.parametrize("seed", range(10))
def test_apply_is_idempotent_and_order_independent(audit, out, tmp_path, seed):
    rng = random.Random(seed)
    files = []
    last = {}
    for reviewer in rng.choices(["Ann", "Bob", "Cy"], k=5):
        decisions = []
        for image, row in rng.sample([(image, row) for image in range(3) for row in range(2)], rng.randrange(4)):
            answer = rng.choice([("keep", None), ("delete", None), ("change", "cat"), ("change", "zebra")])
            decisions.append(make_decision(audit, image, row, *answer, reviewer=reviewer))
            last.setdefault((image, row), {})[reviewer] = answer
        files.append(save_decisions(tmp_path / f"{len(files)}.json", *decisions))
    order = rng.sample([*files, *rng.choices(files, k=3)], 8)
    for start in range(0, 8, 4 if seed else 1):
        apply(out, order[start : start + (4 if seed else 1)])

    every = Ledger.merge(Ledger.from_json(json.loads(path.read_text())) for path in files)
    assert read_ledger(out) == every
    expected = [[(CAT, LEFT), None], *([(TRUCK, LEFT), (DOG, RIGHT)] for _ in range(2))]
    for (image, row), answers in last.items():
        answer, label = next(iter(answers.values()))
        given = [(TRUCK, LEFT), (DOG, RIGHT)][row]
        agreed = dict(keep=given, delete=None, change=(CAT if label == "cat" else ZEBRA, given[1]))[answer]
        expected[image][row] = agreed if len(set(answers.values())) == 1 else given
    assert read_annotations(out / "dataset") == [list(filter(None, rows)) for rows in expected]
    assert len(Review(audit.dataset, [], every).conflicts) == sum(
        len({*answers.values()}) > 1 for answers in last.values()
    )


def test_manual_edits_are_kept_or_backed_up(audit, out, apply_decisions, caplog):
    labels = out / "dataset/labels"
    image = (out / "dataset/images/0.png").stat()
    for name in ("1.txt", "2.txt", "notes.md"):
        (labels / name).write_text("3 0.5 0.5 0.5 0.5\n")
    (out / "dataset/images/2.png").unlink()
    after = apply_decisions(make_decision(audit, 1, 1, "delete"))
    assert after[1] == [(TRUCK, LEFT)] and after[2][0][0] == ZEBRA and (labels / "notes.md").exists()
    assert read_files(out / "earlier/edited-1") == {"labels/1.txt": b"3 0.5 0.5 0.5 0.5\n"}
    for text in ("and kept: labels/2.txt, labels/notes.md", "edited-1: labels/1.txt", "restored: images/2.png"):
        assert text in caplog.text
    assert (out / "dataset/images/0.png").stat().st_ino == image.st_ino


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"keep"', '"maybe"', "is malformed"),
        ('"version": 3', '"version": 4', "newer noisy-det"),
        ("[10.0, 10.0, 50.0, 50.0]", "[10, 10, NaN, 50]", "is not a box"),
        ('"0.png"', '"other.png"', "about another data set"),
        ("]}", "", "as review decisions"),
    ],
)
def test_invalid_file_changes_nothing(audit, out, tmp_path, old, new, message):
    good, bad = (
        save_decisions(tmp_path / name, make_decision(audit, 0, 0, "keep")._replace(digest=""))
        for name in ("a.json", "b.json")
    )
    bad.write_text(bad.read_text().replace(old, new))
    before = read_files(out)
    with pytest.raises(SystemExit, match=message):
        main(["apply", str(out), str(good), str(bad)])
    assert {name: content for name, content in read_files(out).items() if "lock" not in name} == before


def test_moved_data_is_accepted_and_changed_data_refused(tmp_path, out):
    data = layouts.build_layout("voc", tmp_path / "v")[0]
    dataset = load(data, images=(data / "JPEGImages").rename(data / "pics"))
    Audit(dataset, Estimates.unjudged(dataset.images), []).write(out)
    command = ["apply", str(out), str(save_decisions(tmp_path / "none.json"))]
    before = read_files(out / "dataset")
    data = data.rename(tmp_path / "w")
    with pytest.raises(SystemExit, match="--data"):
        main(command)
    main([*command, "--data", str(data)])
    (data / "pics").rename(tmp_path / "pics")
    (data / "pics").mkdir()
    with pytest.raises(SystemExit, match="--images"):
        main(command)
    assert read_files(out / "dataset") == before
    main([*command, "--images", str(tmp_path / "pics")])
    path = data / "Annotations/train_0.xml"
    path.write_text(path.read_text("utf-8").replace("<difficult>0", "<difficult>1"), "utf-8")
    with pytest.raises(SystemExit, match="other annotations"):
        main(command)


def test_box_edit_without_mask_is_blocked(tmp_path, out, caplog):
    data = build_yolo_dataset(tmp_path / "in")
    (data / "labels/0.txt").write_text("2 0.1 0.1 0.4 0.1 0.4 0.5\n")
    audit = write_audit(data, out, [])
    before = read_annotations(data)
    decisions = make_decision(audit, 0, 0, "change", "cat", TIGHT), make_decision(audit, 1, FREE, "add", "cat")
    apply(out, save_decisions(tmp_path / "decisions.json", *decisions))
    assert read_annotations(out / "dataset") == [[(CAT, before[0][0][1])], *before[1:]]
    assert caplog.text.count("Not made") == 2


def test_image_removal_requires_decision(tmp_path, out):
    image_issues = [ImageIssue("duplicate", 1, 0, 1.0), ImageIssue("no class", 2, -1, 0.9)]
    audit = write_audit(build_class_directories(tmp_path / "in"), out, [], image_faults=image_issues)
    assert len(read_files(out / "dataset")) == 8
    decisions = [
        make_decision(audit, 1, None, "delete"),
        make_decision(audit, 2, None, "keep"),
        make_decision(audit, 4, 0, "delete"),
    ]
    apply(out, save_decisions(tmp_path / "decisions.json", *decisions))
    assert read_files(tmp_path / "in").keys() - read_files(out / "dataset").keys() == {"cat/1.png", "truck/0.png"}
    rows = [
        [row[key] for key in ("image", "other image", "removed", "decision")] for row in read_table(out / "images.csv")
    ]
    assert rows == [
        ["cat/1.png", "cat/0.png", "yes", "accepted"],
        ["dog/0.png", "", "no", "rejected"],
        ["truck/0.png", "", "yes", "corrected"],
    ]
    apply(out, save_decisions(tmp_path / "decisions.json", withdrawn=[entry.id for entry in decisions]))
    assert read_files(out / "dataset") == read_files(tmp_path / "in")


@pytest.mark.parametrize("with_pixels", [True, False])
def test_in_memory_audit_accepts_decisions(tmp_path, out, with_pixels):
    images = [np.full((8, 8, 3), shade, np.uint8) for shade in range(3)] if with_pixels else None
    dataset = Dataset.from_arrays(images, ["=a", "b", "b"], embeddings=None if with_pixels else np.eye(3))
    audit = Audit(
        dataset, Estimates.unjudged(dataset.images), [Finding("wrong class", 0, 0, 0.6, (0, 0, 1, 1), 1, False)]
    )
    audit.write(out)
    assert read_table(out / "findings.csv")[0]["given_class"] == "'=a"
    path = save_decisions(tmp_path / "decisions.json", make_decision(audit, 0, 0, "change", "b"))
    with pytest.raises(UsageError, match="in memory"):
        apply(out, path)
    assert noisy_det.apply(out, path, data=dataset)["applied"] == {"wrong class": 1}
    assert [edit.labels[0] for edit in load_audit(out, dataset).edits()] == [1, 1, 1]


def test_audit_round_trips(audit, out, apply_decisions):
    apply_decisions(make_decision(audit, 0, 0, "keep"))
    score = Score("", 9, 0.75, 0.5, 0.1, 0.4)
    audit.settings = {"seed": 3}
    audit.validation = Validation("mAP50", "val", 4, 0, score, [score._replace(name="cat")])
    audit.update(out)
    again = load_audit(out)
    assert (again.settings, again.validation, again.summary()) == (audit.settings, audit.validation, audit.summary())
    assert "1 rejected, 4 undecided" in str(again) and "+25.0" in str(again)
    pytest.importorskip("pandas")
    frame = again.to_pandas()
    assert frame.applied.tolist() == [False, True, False, False, False] and frame.new_x1[2] == 14


def test_write_refuses_input_directory_and_apply_restores_thumbnails(audit, out, apply_decisions, tmp_path):
    with pytest.raises(UsageError, match="inside"):
        audit.write(tmp_path / "in/out")
    before = read_files(out / "pictures")
    shutil.rmtree(out / "pictures")
    apply_decisions()
    assert read_files(out / "pictures") == before != {}
