"""Count errors in annotations, and the effect of edits on them.

An error is an annotation with no true box of its class at IoU 0.7, or a true box with no such annotation, matched one
to one. Ignored objects are not counted, and neither is a box on one.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from error_sets import Trial
from scipy.optimize import linear_sum_assignment
from torchvision.ops import box_iou

from noisy_det.audit.findings import KINDS, LOOSE_BOX, MISSING, SPURIOUS, WRONG_CLASS
from noisy_det.data.records import Array, ImageBoxes

CORRECT_IOU = 0.7
MATCH_IOU = 0.5
CONFIDENCE_BINS = 0.1, 0.3, 0.5, 0.65, 0.8, 0.95, 1.0001

Rows = dict[Any, tuple[Array, int]]
"""An image's boxes and labels, by row."""


class Edit(NamedTuple):
    kind: str
    image: int
    row: int
    confidence: float
    box: Sequence[float]
    label: int
    applied: bool


def compute_iou_matrix(first: Any, second: Any) -> Array:
    """Return the ``(N, M)`` IoU of two lists of xyxy boxes. That of two empty boxes is 0."""
    tensors = (torch.tensor(np.array(boxes, float)).reshape(-1, 4) for boxes in (first, second))
    return box_iou(*tensors).nan_to_num().numpy()


def get_rows(image: ImageBoxes) -> Rows:
    return {row: (image.boxes[row], image.labels[row]) for row in np.flatnonzero(~image.is_ignored).tolist()}


def match_rows(rows: Rows, truth: ImageBoxes) -> tuple[int, set[Any]]:
    """Return the number of errors, and the keys of the correct rows."""
    labels = np.reshape([label for _, label in rows.values()], (-1, 1))
    iou = compute_iou_matrix([box for box, _ in rows.values()], truth.boxes) * (labels == truth.labels)
    eligible_iou = (iou * (iou >= CORRECT_IOU))[:, ~truth.is_ignored]
    pairs = zip(*linear_sum_assignment(-eligible_iou), strict=True)
    correct = {index for index, match in pairs if eligible_iou[index, match]}
    ignored = set(np.flatnonzero((iou[:, truth.is_ignored] >= MATCH_IOU).any(1))) - correct
    keys = list(rows)
    return len(rows) + eligible_iou.shape[1] - 2 * len(correct) - len(ignored), {keys[index] for index in correct}


def count_errors(images: Sequence[Rows], truth: Sequence[ImageBoxes]) -> int:
    return sum(match_rows(*pair)[0] for pair in zip(images, truth, strict=True))


def apply_edit(rows: Rows, edit: Edit) -> Rows:
    if edit.kind == MISSING:
        return rows | {tuple(edit.box): (np.array(edit.box), edit.label)}
    if edit.kind == SPURIOUS or edit.row not in rows:
        return {row: value for row, value in rows.items() if row != edit.row}
    box, label = rows[edit.row]
    return rows | {edit.row: (box, edit.label) if edit.kind == WRONG_CLASS else (np.array(edit.box), label)}


def classify_edit(trial: Trial, edit: Edit) -> tuple[bool, bool]:
    """Return whether one edit alone is an improvement, and whether it is harmful."""
    truth = trial.truth[edit.image]
    rows = get_rows(trial.given[edit.image])
    errors_before, correct_rows = match_rows(rows, truth)
    errors_after, _ = match_rows(apply_edit(rows, edit), truth)
    if errors_after > errors_before or (edit.kind == LOOSE_BOX and edit.row in correct_rows):
        return False, True
    if edit.kind == LOOSE_BOX and len(truth.boxes):
        old_iou, new_iou = compute_iou_matrix([rows[edit.row][0], edit.box], truth.boxes)
        return errors_after < errors_before or bool(new_iou[old_iou.argmax()] > old_iou.max() >= 0.2), False
    return errors_after < errors_before, False


def score_run(trial: Trial, written: Sequence[Rows], edits: Sequence[Edit]) -> dict[str, Any]:
    """Score the annotations that were ``written``, and the findings, which are sorted by descending confidence."""
    outcomes = [
        (edit, *classify_edit(trial, edit)) for edit in edits if edit.applied or edit.confidence >= CONFIDENCE_BINS[0]
    ]
    applied = Counter(edit.kind for edit in edits if edit.applied)
    harmful = Counter(edit.kind for edit, _, is_harmful in outcomes if edit.applied and is_harmful)
    return {
        "images": len(trial.given),
        "annotations": sum(int((~image.is_ignored).sum()) for image in trial.given),
        "errors": {
            "before": count_errors(list(map(get_rows, trial.given)), trial.truth),
            "after": count_errors(written, trial.truth),
            "reviewed": count_errors(_simulate_review(trial, edits), trial.truth),
        },
        "applied": {kind: applied[kind] for kind in KINDS},
        "harmful": {kind: harmful[kind] for kind in KINDS},
        "bands": _bin_by_confidence([(edit.confidence, is_improvement) for edit, is_improvement, _ in outcomes]),
    }


def score_ranking(trial: Trial, edits: Sequence[Edit]) -> float:
    """Return the fraction of errors that a review removes when no edit was applied before it."""
    reviewed = _simulate_review(trial, [edit._replace(applied=False) for edit in edits])
    return round(
        1 - count_errors(reviewed, trial.truth) / count_errors(list(map(get_rows, trial.given)), trial.truth), 3
    )


def _simulate_review(trial: Trial, edits: Sequence[Edit]) -> list[Rows]:
    """Make the applied edits. Then read as many suggestions as there were faults, and accept those that help."""
    images = list(map(get_rows, trial.given))
    suggestions = [edit for edit in edits if not edit.applied][: trial.faults]
    for edit in [edit for edit in edits if edit.applied] + suggestions:
        truth = trial.truth[edit.image]
        new_rows = apply_edit(images[edit.image], edit)
        if edit.applied or match_rows(new_rows, truth)[0] < match_rows(images[edit.image], truth)[0]:
            images[edit.image] = new_rows
    return images


def _bin_by_confidence(outcomes: Sequence[tuple[float, bool]]) -> dict[str, dict[str, float]]:
    bins = defaultdict(list)
    for outcome in outcomes:
        bins[CONFIDENCE_BINS[np.searchsorted(CONFIDENCE_BINS, outcome[0], "right") - 1]].append(outcome)
    return {
        str(lower_edge): {"findings": len(members), "stated": round(stated, 3), "improvements": round(observed, 3)}
        for lower_edge, members in sorted(bins.items())
        for stated, observed in [np.mean(members, 0).tolist()]
    }


def compute_fractions(scores: dict[str, Any]) -> dict[str, float]:
    """Turn the counts of :func:`score_run` into the published fractions."""
    errors = scores["errors"]
    applied_count = sum(scores["applied"].values())
    return {
        "removed": 1 - errors["after"] / max(errors["before"], 1),
        "reviewed": 1 - errors["reviewed"] / max(errors["before"], 1),
        "harmful": sum(scores["harmful"].values()) / max(applied_count, 1),
        "edited": applied_count / scores["annotations"],
    }
