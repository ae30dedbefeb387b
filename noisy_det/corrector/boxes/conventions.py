"""Separate a data set's conventions from its errors. Errors are spread over the classes, and a convention is not.

Shapes: N annotations; C classes; D features.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..box_ops import compute_paired_iou, find_intersecting_pairs
from ..statistics.linear import CrossFittedRidge
from ..structures import Boxes
from .config import GuardConfig
from .conflicts import Edits


class ClassGuard(NamedTuple):
    """The classes and class pairs whose apparent errors follow a pattern, so that their edits are review-only.

    Attributes:
        loose: ``(C,)`` marks the classes whose rate of loose boxes is far above the other classes'.
        spurious: ``(C,)`` likewise for spurious boxes.
        swapped: ``(C, C)`` marks the pairs whose suspect labels are predictable from their images.
    """

    loose: Tensor
    spurious: Tensor
    swapped: Tensor

    @classmethod
    def fit(cls, labels: Tensor, edits: Edits, context: Tensor, folds: Tensor, config: GuardConfig) -> "ClassGuard":
        """``context`` is ``(N, D)`` features of each annotation and its image, and ``folds`` is ``(N,)``."""
        return cls(
            loose=_find_outlier_classes(labels, edits.loose > 0.5, config),
            spurious=_find_outlier_classes(labels, edits.spurious > 0.5, config),
            swapped=_find_swapped_pairs(labels, edits.class_posterior, context, folds, config),
        )

    def predict(self, labels: Tensor, edits: Edits) -> Tensor:
        """Mark the annotations whose edits are review-only."""
        is_loose = self.loose[labels] & (edits.loose > 0.5)
        is_spurious = self.spurious[labels] & (edits.spurious > 0.5)
        return is_loose | is_spurious | self.swapped[labels, edits.class_posterior.argmax(1)]


def find_secondary_classes(annotations: Boxes, config: GuardConfig) -> Tensor:
    """Return the indices of the classes that are usually a second label on a box, such as "damaged"."""
    counts = annotations.labels.bincount()
    rows = _find_multi_label_pairs(annotations, config)[:, 0].unique()
    shared_counts = annotations.labels[rows].bincount(minlength=len(counts))
    return ((shared_counts >= config.multi_label_fraction * counts) & (counts > 0)).nonzero()[:, 0]


def find_multi_label_boxes(annotations: Boxes, secondary_classes: Tensor, config: GuardConfig) -> Tensor:
    """Mark both annotations of each box that has two labels, one of which is in ``secondary_classes``."""
    pairs = _find_multi_label_pairs(annotations, config)
    is_multi_label = torch.zeros_like(annotations.labels, dtype=torch.bool)
    is_multi_label[pairs[torch.isin(annotations.labels[pairs], secondary_classes).any(1), 0]] = True
    return is_multi_label


def _find_multi_label_pairs(annotations: Boxes, config: GuardConfig) -> Tensor:
    """Return ``(pairs, 2)`` rows, in both orders, of the annotations with one box and different labels."""
    _, boxes, labels = annotations
    pairs = [labels.new_zeros(0, 2)]
    for rows, other_rows in find_intersecting_pairs(annotations, annotations):
        is_identical = compute_paired_iou(boxes[rows], boxes[other_rows]) > config.identical_iou
        pairs.append(torch.stack([rows, other_rows], 1)[is_identical & (labels[rows] != labels[other_rows])])
    return torch.cat(pairs)


def _find_outlier_classes(labels: Tensor, is_suspect: Tensor, config: GuardConfig) -> Tensor:
    counts = labels.bincount()
    suspect_counts = labels[is_suspect].bincount(minlength=len(counts))
    is_rare_elsewhere = suspect_counts.sum() - suspect_counts < config.max_other_error_rate * (len(labels) - counts)
    return (suspect_counts > config.min_class_error_rate * counts) & is_rare_elsewhere


def _find_swapped_pairs(
    labels: Tensor, class_posterior: Tensor, context: Tensor, folds: Tensor, config: GuardConfig
) -> Tensor:
    """Unlike a random error, a left hand that looks like a right one is predictable from the rest of the figure."""
    class_count = class_posterior.shape[1]
    predicted = class_posterior.argmax(1)
    is_suspect = labels != predicted
    pair_ids = torch.minimum(labels, predicted) * class_count + torch.maximum(labels, predicted)
    is_swapped = is_suspect.new_zeros(class_count, class_count)
    for pair_id in (pair_ids[is_suspect].bincount() >= config.min_swap_count).nonzero()[:, 0].tolist():
        in_pair = pair_ids == pair_id
        rows = (in_pair | (~is_suspect & torch.isin(labels, predicted[in_pair]))).nonzero()[:, 0]
        targets = in_pair[rows]
        ridge = CrossFittedRidge.fit(context[rows], targets.float()[:, None], torch.ones_like(targets), folds[rows])
        scores = ridge.predict(context[rows], folds[rows])[:, 0]
        ranks = torch.searchsorted(scores[~targets].sort().values, scores[targets])
        is_swapped[divmod(pair_id, class_count)] = ranks.float().mean() > config.min_swap_auc * (~targets).sum()
    return is_swapped | is_swapped.T
