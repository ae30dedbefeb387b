"""cleanlab's suspects, from the out-of-sample predictions of detectors that are trained on a trial's given labels."""

import itertools
import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from error_scores import Edit, compute_iou_matrix
from error_sets import Trial

from noisy_det.audit.findings import LOOSE_BOX, MISSING, WRONG_CLASS
from noisy_det.data.records import Array, EditedBoxes

FOLD_COUNT = 3
MIN_SCORE = 0.05
ALPHAS = 0.1, 0.9
THRESHOLDS = 0.05, 0.2, 0.5, 0.95
UNSEEN = "unseen.json"
SEEN = "seen.json"
BOX_AND_SCORE = slice(5)
SCORE = 4
LABEL = 5


def write_predictions(trial: Trial, directory: Path, names: tuple[str, ...] = (UNSEEN, SEEN)) -> None:
    """Write COCO results for every image: from a model that did not train on it, and from one that did."""
    if all((directory / name).exists() for name in names):
        return
    results: dict[str, list[Any]] = {name: [] for name in names}
    for fold in range(FOLD_COUNT):
        detector = _train_detector(trial, fold, directory / f"fold{fold}")
        for name in names:
            first_index = fold if name == UNSEEN else (fold + 1) % FOLD_COUNT
            results[name] += _predict(detector, trial, range(first_index, len(trial.given), FOLD_COUNT))
    for name, rows in results.items():
        (directory / name).write_text(json.dumps(rows))


def _train_detector(trial: Trial, fold: int, directory: Path) -> Any:
    from noisy_det.features.maps import choose_resolution
    from noisy_det.features.networks import load_backbone
    from noisy_det.plugins.detection.inference import load_detector
    from noisy_det.plugins.detection.retraining import DetectorRecipe
    from noisy_det.plugins.engine.config_files import load_config

    images = [image for index, image in enumerate(trial.given) if index % FOLD_COUNT != fold]
    pairs = [(image, EditedBoxes(image.boxes, image.labels, np.arange(len(image.labels)))) for image in images]
    backbone = load_backbone()
    directory.mkdir(parents=True, exist_ok=True)
    recipe = DetectorRecipe(None, (), len(images), choose_resolution(images, backbone.stride), backbone, 0)
    recipe.run(directory, trial.classes, pairs)
    return load_detector(load_config(str(directory / "config.py")), str(directory / "model.pth")).to(backbone.device)


def _predict(detector: Any, trial: Trial, indices: range) -> list[dict[str, Any]]:
    from noisy_det.plugins.detection.inference import detect_in_files

    results = detect_in_files(detector, [trial.given[index].file for index in indices], MIN_SCORE)
    return [
        {"image_id": index, "category_id": int(label), "bbox": [*box[:2], *(box[2:] - box[:2])], "score": score}
        for index, (image, scores) in zip(indices, results, strict=True)
        for box, label, score in zip(image.boxes, image.labels, scores, strict=True)
    ]


def read_inputs(trial: Trial, path: Path) -> tuple[list[Array], list[dict[str, Array]], list[Any]]:
    """Return each image's predictions as one table, and the annotations and predictions as cleanlab takes them."""
    rows: list[list[Any]] = [[] for _ in trial.given]
    for result in sorted(json.loads(path.read_text()), key=lambda result: result["category_id"]):
        x, y, width, height = result["bbox"]
        rows[result["image_id"]].append([x, y, x + width, y + height, result["score"], result["category_id"]])
    tables: list[Array] = [np.array(image_rows, np.float32).reshape(-1, 6) for image_rows in rows]
    labels = range(len(trial.classes))
    predictions = [[table[table[:, LABEL] == label, BOX_AND_SCORE] for label in labels] for table in tables]
    annotations = [{"bboxes": image.boxes.astype(np.float32), "labels": image.labels} for image in trial.given]
    return tables, annotations, predictions


def list_rankings(trial: Trial, path: Path) -> dict[str, list[list[Edit]]]:
    """Return, for each kind of error that cleanlab scores, its ranking under each of several settings."""
    from cleanlab.object_detection import rank

    tables, annotations, predictions = read_inputs(trial, path)
    inputs = {alpha: rank._get_valid_inputs_for_compute_scores(alpha, annotations, predictions) for alpha in ALPHAS}
    scorers = {
        WRONG_CLASS: (partial(rank.compute_swap_box_scores, overlapping_label_check=False), "high"),
        LOOSE_BOX: (rank.compute_badloc_box_scores, "low"),
        MISSING: (rank.compute_overlooked_box_scores, "high"),
    }
    rankings: dict[str, list[list[Edit]]] = {kind: [] for kind in scorers}
    for (kind, (scorer, side)), alpha, threshold in itertools.product(scorers.items(), ALPHAS, THRESHOLDS):
        quality = scorer(auxiliary_inputs=inputs[alpha], alpha=alpha, **{f"{side}_probability_threshold": threshold})
        rankings[kind].append(_build_edits(trial, tables, kind, quality))
    return rankings


def _build_edits(trial: Trial, tables: list[Array], kind: str, quality: list[Array]) -> list[Edit]:
    """cleanlab proposes nothing, so each suspect gets the box or the class of the prediction that fits it best."""
    edits = []
    for index, (image, table, scores) in enumerate(zip(trial.given, tables, quality, strict=True)):
        for row in np.flatnonzero(scores < 1).tolist() if len(table) else ():
            if kind == MISSING:
                best = table[row]
            else:
                is_eligible = (table[:, LABEL] == image.labels[row]) == (kind == LOOSE_BOX)
                iou = compute_iou_matrix(image.boxes[row], table[:, :SCORE])[0]
                best = table[(iou * table[:, SCORE] * is_eligible).argmax()]
            box = best[:SCORE].tolist()
            edits.append(
                Edit(kind, index, -1 if kind == MISSING else row, 1 - scores[row], box, int(best[LABEL]), False)
            )
    return sorted(edits, key=lambda edit: -edit.confidence)
