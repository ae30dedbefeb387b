"""Average precision of a ranking of findings, against a second labelling of the same images.

A given box is loose if its best match in the key has an IoU from 0.3 to 0.7, and spurious below that. A box of the key
that no given box overlaps by 0.3 is missing. Boxes whose best match is an ignored region are not counted.
"""

from collections.abc import Sequence

import numpy as np
from error_scores import CORRECT_IOU, MATCH_IOU, Edit, compute_iou_matrix
from error_sets import Trial

from noisy_det.audit.findings import LOOSE_BOX, MISSING, SPURIOUS
from noisy_det.data.records import Array, ImageBoxes

MIN_OVERLAP_IOU = 0.3
SHUFFLE_COUNT = 100


def match_given_boxes(trial: Trial) -> dict[tuple[int, int], float]:
    """Return the best IoU with the key of each counted annotation, by image and row."""
    best_iou = {}
    for index, (given, truth) in enumerate(zip(trial.given, trial.truth, strict=True)):
        for row, iou in enumerate(compute_iou_matrix(given.boxes, truth.boxes)):
            best = iou.max(initial=0)
            if not (given.is_ignored[row] or (best >= MIN_OVERLAP_IOU and truth.is_ignored[iou.argmax()])):
                best_iou[index, row] = float(best)
    return best_iou


def is_loose(iou: Array) -> Array:
    return (iou >= MIN_OVERLAP_IOU) & (iou < CORRECT_IOU)


def find_missing_boxes(given: ImageBoxes, truth: ImageBoxes) -> Array:
    is_unmatched = compute_iou_matrix(truth.boxes, given.boxes).max(1, initial=0) < MIN_OVERLAP_IOU
    return truth.boxes[is_unmatched & ~truth.is_ignored]


def compute_average_precision(is_hit: Array, positive_count: int) -> float:
    """``is_hit`` is in rank order."""
    precision = is_hit.cumsum() / np.arange(1, len(is_hit) + 1)
    return float(precision @ is_hit) / max(positive_count, 1)


def score_kinds(trial: Trial, edits: Sequence[Edit]) -> dict[str, dict[str, float]]:
    """Return the count, base rate and average precision of loose, spurious and missing boxes."""
    best_iou = match_given_boxes(trial)
    iou = np.array(list(best_iou.values()))
    scores = {}
    for kind, is_error in {LOOSE_BOX: is_loose(iou), SPURIOUS: iou < MIN_OVERLAP_IOU}.items():
        confidences = {(edit.image, edit.row): edit.confidence for edit in edits if edit.kind == kind}
        scores[kind] = _score_annotations(np.array([confidences.get(key, -1) for key in best_iou]), is_error)
    return scores | {MISSING: _score_missing(trial, edits, int((iou >= MIN_OVERLAP_IOU).sum()))}


def _score_annotations(confidences: Array, is_error: Array) -> dict[str, float]:
    """Ties, such as the unlisted annotations, are ranked at random."""
    rng = np.random.default_rng(0)
    orders = (np.lexsort((rng.random(len(confidences)), -confidences)) for _ in range(SHUFFLE_COUNT))
    precision = np.mean([compute_average_precision(is_error[order], is_error.sum()) for order in orders])
    return {
        "count": int(is_error.sum()),
        "base_rate": round(float(is_error.mean()), 3),
        "average_precision": round(float(precision), 3),
    }


def _score_missing(trial: Trial, edits: Sequence[Edit], annotated_count: int) -> dict[str, float]:
    """A proposal is a hit if it is the first to overlap a missing box by 0.5."""
    missing = [find_missing_boxes(*pair) for pair in zip(trial.given, trial.truth, strict=True)]
    matched = set()
    is_hit = []
    for edit in sorted((edit for edit in edits if edit.kind == MISSING), key=lambda edit: -edit.confidence):
        truth = trial.truth[edit.image]
        iou = compute_iou_matrix(edit.box, missing[edit.image])[0]
        if iou.max(initial=0) >= MATCH_IOU and (edit.image, iou.argmax()) not in matched:
            matched.add((edit.image, iou.argmax()))
            is_hit.append(True)
        elif compute_iou_matrix(edit.box, truth.boxes[truth.is_ignored]).max(initial=0) < MATCH_IOU:
            is_hit.append(False)
    count = sum(map(len, missing))
    return {
        "count": count,
        "base_rate": round(count / (count + annotated_count), 3),
        "average_precision": round(compute_average_precision(np.array(is_hit, bool), count), 3),
    }
