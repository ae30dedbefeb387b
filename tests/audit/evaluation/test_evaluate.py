import json
from dataclasses import replace

import numpy as np
import pandas
import pytest
from reviews import (
    CAT,
    CLASSES,
    DOG,
    FREE,
    LEFT,
    RIGHT,
    TRUCK,
    ZEBRA,
    build_class_directories,
    make_decision,
    write_image,
)

from noisy_det.api.evaluating import evaluate
from noisy_det.audit.review.decisions import Ledger
from noisy_det.audit.review.feedback import ReviewFeedback
from noisy_det.cli import main
from noisy_det.data import load
from noisy_det.data.results.estimates import Estimates
from noisy_det.utils.errors import UsageError

SPLIT_SIZE = 8
CATEGORY_IDS = 3, 7, 20, 21
SHIFTED = (10, 45, 50, 85)


def make_estimates(dataset, cat_indices):
    """The annotations at ``cat_indices`` are cats."""
    estimates = Estimates.unjudged(dataset.images)
    estimates.judged[:] = True
    estimates.wrong_class[cat_indices] = 0.95
    estimates.top_classes[cat_indices, 0] = CAT
    estimates.top_probabilities[cat_indices, :2] = 0.95, 0.05
    return estimates


def make_audit(dataset, estimates, decisions=(), **settings):
    feedback = ReviewFeedback(dataset, Ledger(tuple(decisions)))
    settings = {"split": SPLIT_SIZE, "threshold": 0.8, **settings}
    return feedback.create_audit(estimates, 0.8, settings=settings, edited=SPLIT_SIZE)


def encode_box(image_id, box, category_id, **fields):
    x1, y1, x2, y2 = box
    return dict(image_id=image_id, category_id=category_id, bbox=[x1, y1, x2 - x1, y2 - y1], **fields)


@pytest.fixture(scope="module")
def detection_set(tmp_path_factory):
    """Both splits use the same ids and names. In val, each image has a truck at ``LEFT`` and a dog at ``RIGHT``."""
    root = tmp_path_factory.mktemp("detection")
    for split, objects in (("train", [(SHIFTED, CAT), (FREE, ZEBRA)]), ("val", [(LEFT, TRUCK), (RIGHT, DOG)])):
        images = [dict(id=index, file_name=f"i{index}.png", width=120, height=90) for index in range(SPLIT_SIZE)]
        boxes = [encode_box(image["id"], box, CATEGORY_IDS[label]) for image in images for box, label in objects]
        for image in images:
            write_image(root / split / image["file_name"], image["id"])
        content = dict(
            images=images,
            annotations=[box | {"id": index} for index, box in enumerate(boxes)],
            categories=[dict(id=key, name=name) for key, name in zip(CATEGORY_IDS, CLASSES, strict=True)],
        )
        (root / split / "annotations.json").write_text(json.dumps(content))
    return load(root).with_others()


FIRST_DOG = 2 * SPLIT_SIZE + 1
"""The index of the first validation dog among all annotations."""


def write_detections(path, keys=CATEGORY_IDS, cat_images=(0,), extra=()):
    """The model calls the dogs of ``cat_images`` cats, and agrees with all other validation annotations."""
    results = [
        encode_box(index, box, keys[label], score=0.9)
        for index in range(SPLIT_SIZE)
        for box, label in ((LEFT, TRUCK), (RIGHT, CAT if index in cat_images else DOG))
    ]
    path.write_text(json.dumps([*results, *extra]))
    return path


def get_values(split, metric):
    return [split["scores"][metric][side]["value"] for side in ("given", "corrected")]


def test_command_corrects_split_that_clean_left_unchanged(detection_set, out, tmp_path, capsys):
    audit = make_audit(detection_set, make_estimates(detection_set, [FIRST_DOG]))
    audit.write(out)
    assert not audit.summary()["edits"]
    predictions = write_detections(tmp_path / "results.json")
    main(["evaluate", str(out), "--predictions", str(predictions), "--out", str(tmp_path / "scores.json")])
    (split,) = json.loads((tmp_path / "scores.json").read_text())["splits"]
    dog_ap = 88 / 101  # A recall of 7 / 8 reaches 88 of the 101 thresholds.
    assert split["name"] == "val"
    assert get_values(split, "mAP") == pytest.approx([(1 + dog_ap) / 2, 1], abs=1e-4)
    assert split["noise"]["wrong class"] == pytest.approx(0.95 / 16, abs=1e-4)
    assert [(error["path"], error["new_class"]) for error in split["costly_errors"]] == [("val/i0.png", "cat")]
    difference = split["scores"]["mAP"]["difference"]
    assert difference["low"] == 0 < difference["value"] < difference["high"]
    assert "val/i0.png #1: wrong class, dog -> cat" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("keys", "classes"), [(range(4), None), (range(1, 5), None), (CLASSES, None), ((3, 2, 1, 0), CLASSES[::-1])]
)
def test_class_numberings_give_same_scores(detection_set, tmp_path, keys, classes):
    audit = make_audit(detection_set, make_estimates(detection_set, [FIRST_DOG]))
    expected = evaluate(audit, write_detections(tmp_path / "ids.json"), split="val")
    assert evaluate(audit, write_detections(tmp_path / "other.json", keys), classes=classes) == expected


@pytest.mark.parametrize(
    ("keys", "options", "message"),
    [
        ((0, 40, 9, 1), {}, "number their classes differently"),
        ("abcd", {}, "None of the predicted classes"),
        (CATEGORY_IDS, {"split": "test"}, "no split 'test'"),
    ],
)
def test_bad_detections_name_cause(detection_set, tmp_path, keys, options, message):
    audit = make_audit(detection_set, make_estimates(detection_set, []))
    with pytest.raises(UsageError, match=message):
        evaluate(audit, write_detections(tmp_path / "results.json", keys), **options)


@pytest.mark.parametrize("is_reviewed", [False, True])
def test_edits_that_relied_on_predictions_do_not_raise_score(detection_set, tmp_path, is_reviewed):
    predictions = write_detections(tmp_path / "results.json", cat_images=(0, 1, 2))
    independent = make_estimates(detection_set, [FIRST_DOG])
    influenced = make_estimates(detection_set, [FIRST_DOG, FIRST_DOG + 2, FIRST_DOG + 4])
    audit = make_audit(detection_set, influenced, predictions="digest")
    audit.independent_estimates = independent
    if is_reviewed:
        audit.ledger = Ledger(tuple(make_decision(audit, SPLIT_SIZE + index, 1, "change", "cat") for index in range(3)))
    evaluation = evaluate(audit, predictions)
    (expected,) = evaluate(make_audit(detection_set, independent), predictions)["splits"]
    assert evaluation["excluded_edits"] == 2
    assert evaluation["splits"][0]["scores"] == expected["scores"]

    audit.independent_estimates = None
    (split,) = evaluate(audit, predictions)["splits"]
    assert split["scores"]["mAP"]["difference"] == {"value": 0, "low": 0, "high": 0}


def test_predicted_box_accepted_in_earlier_run_is_excluded(detection_set, tmp_path):
    estimates = make_estimates(detection_set, [])
    found = dict(found_image=[SPLIT_SIZE], found_boxes=[FREE], found_labels=[DOG], found_probability=[0.5])
    columns = {name: np.array(column) for name, column in found.items()}
    first_run = make_audit(detection_set, replace(estimates, found_similarity=np.zeros(1), **columns))
    rerun = replace(first_run, findings=[], ledger=Ledger((make_decision(first_run, SPLIT_SIZE, FREE, "add"),)))
    for box, edit_count in ((FREE, 0), (np.add(FREE, 1).tolist(), 1)):
        extra = [encode_box(0, box, CATEGORY_IDS[DOG], score=0.5)]
        (split,) = evaluate(rerun, write_detections(tmp_path / "results.json", extra=extra))["splits"]
        assert split["edits"] == edit_count


@pytest.fixture(scope="module")
def classification_audit(tmp_path_factory):
    """The last validation zebra is a cat."""
    root = tmp_path_factory.mktemp("classification")
    for split in ("train", "val"):
        build_class_directories(root / split)
    dataset = load(root).with_others()
    return make_audit(dataset, make_estimates(dataset, [-1]))


PATHS = [f"val/{name}/{index}.png" for name in CLASSES for index in range(2)]
PREDICTED = [CAT, DOG, DOG, DOG, TRUCK, TRUCK, ZEBRA, CAT]
NAMES = [CLASSES[label] for label in PREDICTED]
SCORES = np.eye(4)[PREDICTED]


@pytest.mark.parametrize(
    "content",
    [
        pandas.DataFrame({"path": PATHS, "label": "cat", "Prediction": NAMES}),
        pandas.DataFrame({"file": ["D:\\data\\" + path.replace("/", "\\") for path in PATHS], "class": PREDICTED}),
        pandas.DataFrame({"image": PATHS, "label": "cat", **dict(zip(CLASSES, SCORES.T, strict=True))})[::-1],
        dict(zip(PATHS, map(str.upper, NAMES), strict=True)),
        dict(zip(PATHS, SCORES.tolist(), strict=True)),
        SCORES,
        np.array(PREDICTED, float),
    ],
)
def test_classifier_formats_give_same_accuracy(classification_audit, tmp_path, content):
    if isinstance(content, pandas.DataFrame):
        content.to_csv(tmp_path / "predictions.csv", sep=";", encoding="utf-8-sig")
    elif isinstance(content, dict):
        (tmp_path / "predictions.json").write_text(json.dumps(content))
    else:
        np.save(tmp_path / "predictions.npy", content)
    for source in (content, next(tmp_path.iterdir())):
        (split,) = evaluate(classification_audit, source, split="val" if isinstance(content, np.ndarray) else None)[
            "splits"
        ]
        assert get_values(split, "accuracy") == [6 / 8, 7 / 8]
        assert get_values(split["classes"][ZEBRA], "accuracy") == [1 / 2, 1]
        assert split["classes"][ZEBRA]["scores"]["accuracy"]["corrected"]["low"] is None
        assert [(error["path"], error["cost"]) for error in split["costly_errors"]] == [(PATHS[-1], 1 / 8)]


def test_reviewers_override_model(classification_audit):
    decisions = (
        make_decision(classification_audit, 15, 0, "keep"),
        make_decision(classification_audit, 9, None, "delete"),
    )
    audit = replace(classification_audit, ledger=Ledger(decisions))
    (split,) = evaluate(audit, dict(zip(PATHS, NAMES, strict=True)))["splits"]
    assert get_values(split, "accuracy") == pytest.approx([6 / 8, 6 / 7], abs=1e-4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"cat/0.png": "cat"}, "may mean .* --split"),
        ({"other.png": "cat"}, "none is on an image"),
        ({PATHS[0]: "lion"}, "None of the predicted classes"),
        ({PATHS[0]: None}, "is blank"),
        ({PATHS[0]: [0.1, float("nan")]}, "not a number"),
        ([{"path": PATHS[0], "pred": "cat"}, {"path": PATHS[0], "pred": "dog"}], "two predictions"),
        ([{"image_id": 1, "bbox": [0, 0, 1, 1]}], "need path and prediction"),
        (PREDICTED, "8 in train, 8 in val"),
        ([], "there are none"),
        ("absent.csv", "does not exist"),
    ],
)
def test_bad_class_predictions_name_cause(classification_audit, content, message):
    with pytest.raises(UsageError, match=message):
        evaluate(classification_audit, content)
