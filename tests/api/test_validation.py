import json
import shutil

import numpy as np
import pytest
from mmdet.evaluation import eval_map

from noisy_det import Dataset, clean, find, load, train
from noisy_det.api.scoring import score_accuracy, score_mean_average_precision
from noisy_det.data.records import ImageBoxes
from noisy_det.demo.review import PixelPatches
from noisy_det.utils.errors import UsageError

CLASS_COUNT = 6
TRUE_LABELS = np.arange(420) % CLASS_COUNT
SPLITS = ["train"] * 300 + ["val"] * 90 + ["test"] * 30
EMBEDDINGS = np.eye(60)[TRUE_LABELS] + 0.2 * np.random.default_rng(0).standard_normal((420, 60))
GIVEN_LABELS = np.where(
    (np.random.default_rng(1).random(420) < 0.3) & (np.arange(420) < 300), (TRUE_LABELS + 1) % CLASS_COUNT, TRUE_LABELS
)
GIVEN_LABELS[300] = 1


def make_dataset(labels=GIVEN_LABELS, embeddings=EMBEDDINGS, split=None):
    return Dataset.from_arrays(None, labels, embeddings=embeddings, splits=SPLITS, split=split)


def test_other_splits_get_suggestions_only():
    (suggested,) = (finding for finding in find(make_dataset()).findings if finding.image == 300)
    assert suggested.confidence > 0.85 and suggested.label == 0 and not suggested.applied
    assert find(make_dataset(split="all")).edits()[300].labels[0] == 0


@pytest.mark.parametrize("split", [None, "all"])
def test_held_out_images_do_not_affect_model(split, tmp_path):
    changed = make_dataset(
        np.r_[GIVEN_LABELS[:300], GIVEN_LABELS[:299:-1]], np.r_[EMBEDDINGS[:300], EMBEDDINGS[300:] + 1], split
    )
    heads = [
        train(find(data), tmp_path / str(index)) for index, data in enumerate([make_dataset(split=split), changed])
    ]
    assert (heads[0] / "head.safetensors").read_bytes() == (heads[1] / "head.safetensors").read_bytes()


def test_validation_duplicates_are_excluded_from_training(tmp_path):
    embeddings = np.r_[EMBEDDINGS[300:306], EMBEDDINGS[6:]]
    audits = [
        find(make_dataset(np.r_[first, GIVEN_LABELS[6:]], embeddings), threshold=1)
        for first in (TRUE_LABELS[:6], [2] * 6)
    ]
    heads = [train(audit, tmp_path / str(index), compare=True) / "uncorrected" for index, audit in enumerate(audits)]
    assert audits[0].validation.left_out == 6
    assert (heads[0] / "head.safetensors").read_bytes() == (heads[1] / "head.safetensors").read_bytes()


def test_compare_reports_gain_over_baseline(tmp_path):
    summary = clean(make_dataset(split="all"), tmp_path / "out", compare=True)
    assert summary == json.loads((tmp_path / "out/summary.json").read_text())
    scores = summary["validation"]
    overall = summary["validation"]["overall"]
    assert (scores["split"], scores["images"], len(scores["classes"])) == ("val", 90, CLASS_COUNT)
    assert 0 < overall["low"] < overall["corrected"] - overall["uncorrected"] < overall["high"]
    assert overall["corrected"] < 1  # The wrong validation label counts as it was given.


def test_validation_only_input_trains_no_model(tmp_path, caplog):
    clean(make_dataset(split="val"), tmp_path / "out")
    assert "No model was trained" in caplog.text and not (tmp_path / "out/model").exists()


def test_invalid_compare_is_rejected_before_writing(tmp_path):
    with pytest.raises(UsageError, match="validation split"):
        clean(Dataset.from_arrays(None, GIVEN_LABELS, embeddings=EMBEDDINGS), tmp_path / "out", compare=True)
    with pytest.raises(UsageError, match="no-model"):
        clean(make_dataset(), tmp_path / "out", compare=True, model=False)
    assert not (tmp_path / "out").exists()


def test_compare_trains_detectors_without_validation_images(scenes, tmp_path):
    data = load(shutil.copytree(scenes, tmp_path / "in"), split="all")
    settings = dict(config="demo/uncorrected", cfg_options=["train_cfg.max_epochs=1"], backbone=PixelPatches())
    scores = clean(data, tmp_path / "out", compare=True, **settings)["validation"]
    assert (scores["metric"], scores["images"]) == ("mAP50", 4) and scores["overall"]["uncorrected"] is not None
    for directory in ("model", "model/uncorrected"):
        images = json.loads((tmp_path / "out" / directory / "train.json").read_text())["images"]
        assert len(images) == 8 and not any("val0" in image["file_name"] for image in images)


def test_difference_interval_has_nominal_coverage():
    draws = np.random.default_rng(0).random((300, 2, 80)) < [[0.8], [0.7]]
    rows = [score_accuracy(np.ones(80, int), predictions, "ab")[0] for predictions in draws]
    assert np.mean([row.low < 0.1 < row.high for row in rows]) == pytest.approx(0.95, abs=0.035)


def test_average_precision_matches_mmdet():
    generator = np.random.default_rng(0)
    corners = generator.random((30, 6, 2)) * 300
    labels = generator.integers(3, size=(30, 6))
    boxes = np.concatenate([corners, corners + 30], -1)
    is_ignored = generator.random((30, 6)) < 0.2
    images = [ImageBoxes("", (330, 330), *columns) for columns in zip(boxes, labels, is_ignored, strict=True)]
    predicted_boxes = np.tile(boxes, (1, 2, 1)) + generator.normal(0, 4, (30, 12, 4))
    scores = generator.random((30, 12))
    predicted_labels = np.tile(labels, 2)
    model = [
        (ImageBoxes("", (330, 330), predicted_boxes[index], predicted_labels[index], is_ignored[index]), scores[index])
        for index in range(30)
    ]
    results = [
        [np.c_[predicted_boxes[index], scores[index]][predicted_labels[index] == label] for label in range(3)]
        for index in range(30)
    ]
    annotations = [
        dict(
            bboxes=image_boxes[~ignored],
            labels=image_labels[~ignored],
            bboxes_ignore=image_boxes[ignored],
            labels_ignore=image_labels[ignored],
        )
        for image_boxes, image_labels, ignored in zip(boxes, labels, is_ignored, strict=True)
    ]
    overall = score_mean_average_precision(images, [model], "abc")[0]
    assert overall.corrected == pytest.approx(eval_map(results, annotations, nproc=1, logger="silent")[0], abs=1e-3)
    assert overall.corrected - 0.15 < overall.low < overall.corrected < overall.high
    assert score_mean_average_precision(images, [model, model], "abc")[0][4:] == (0, 0)
