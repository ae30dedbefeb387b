"""Resolve edits that would put two annotations of one class on one object.

Shapes: N annotations; C classes.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..box_ops import compute_paired_iou, find_intersecting_pairs
from ..structures import Boxes, select_rows
from .networks.config import OverlapConfig


class Edits(NamedTuple):
    """The possible edits of N annotations.

    Attributes:
        boxes: ``(N, 4)`` the proposed boxes.
        loose: ``(N,)`` the probability that the given box is loose.
        better_box: ``(N,)`` the probability that it is loose, and that the proposed box is better.
        spurious: ``(N,)`` the probability that the annotation has no object of its own.
        class_posterior: ``(N, C)``.
    """

    boxes: Tensor
    loose: Tensor
    better_box: Tensor
    spurious: Tensor
    class_posterior: Tensor

    def apply(self, given: Boxes) -> Boxes:
        """Return the likeliest box and class of each annotation."""
        boxes = torch.where(self.loose[:, None] > 0.5, self.boxes, given.boxes)
        return Boxes(given.image, boxes, self.class_posterior.argmax(1))


def resolve_conflicts(given: Boxes, edits: Edits, config: OverlapConfig) -> tuple[Edits, Tensor]:
    """Take the edits in order of confidence, and skip one that duplicates an unedited or earlier annotation.

    A new class that would duplicate a box shows that the annotation is redundant, so it becomes a deletion. A move onto
    another box may mean that the networks missed the annotation's own object, so it is only suggested.

    Returns:
        The resolved edits, and ``(N,)`` marks on the annotations whose edits are review-only.
    """
    edited = edits.apply(given)
    is_moved = edits.loose > 0.5
    is_relabeled = edited.labels != given.labels
    class_confidence = edits.class_posterior.amax(1)
    confidence = torch.where(is_moved, edits.better_box, 1.0) * torch.where(is_relabeled, class_confidence, 1.0)
    is_edited = is_moved | is_relabeled
    order = (confidence + ~is_edited).argsort(descending=True, stable=True)
    order = order[edits.spurious[order] < 0.5]
    is_skipped = torch.zeros_like(is_edited)
    is_skipped[order] = _find_later_duplicates(select_rows(edited, order), config.correct_iou) & is_edited[order]

    is_redundant = is_skipped & ~is_moved
    spurious = torch.where(is_redundant, 1 - (1 - edits.spurious) * (1 - class_confidence), edits.spurious)
    given_classes = one_hot(given.labels, edits.class_posterior.shape[1]).float()
    class_posterior = torch.where(is_redundant[:, None], given_classes, edits.class_posterior)
    return edits._replace(spurious=spurious, class_posterior=class_posterior), is_skipped & is_moved


def keep_likelier_label(given: Boxes, edits: Edits, same_box_iou: float) -> Edits:
    """Where one of two equal boxes is to be deleted, delete the one whose label is the less probable.

    The networks see the same window for both, so only the class model can tell them apart.
    """
    label_probability = edits.class_posterior.gather(1, given.labels[:, None])[:, 0]
    spurious = edits.spurious.clone()
    for rows, other_rows in find_intersecting_pairs(given, given):
        is_swapped = compute_paired_iou(given.boxes[rows], given.boxes[other_rows]) > same_box_iou
        is_swapped &= (edits.spurious[rows] > 0.5) & (edits.spurious[other_rows] < 0.5)
        is_swapped &= (given.labels[rows] != given.labels[other_rows]) & (
            label_probability[rows] > label_probability[other_rows]
        )
        spurious[rows[is_swapped]] = edits.spurious[other_rows[is_swapped]]
        spurious[other_rows[is_swapped]] = edits.spurious[rows[is_swapped]]
    return edits._replace(spurious=spurious)


def _find_later_duplicates(boxes: Boxes, min_iou: float) -> Tensor:
    is_duplicate = torch.zeros_like(boxes.labels, dtype=torch.bool)
    for rows, other_rows in find_intersecting_pairs(boxes, boxes):
        overlaps = compute_paired_iou(boxes.boxes[rows], boxes.boxes[other_rows]) > min_iou
        is_duplicate[rows[overlaps & (other_rows < rows) & (boxes.labels[rows] == boxes.labels[other_rows])]] = True
    return is_duplicate
