"""Compare a data set's annotations with the reference's, on the reference images.

Shapes: N annotations of the whole set; T objects of the reference.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.records import ImageBoxes, concatenate_annotations
from ..box_ops import compute_paired_iou, match_boxes
from ..evidence.matching import CORRECT_IOU, MIN_MATCH_IOU, match_one_to_one
from ..structures import Boxes, select_rows


class Reference(NamedTuple):
    """The correct annotations of some images by their index, and those of the indices that were drawn at random."""

    images: Mapping[int, ImageBoxes]
    random_indices: Sequence[int]


class Comparison(NamedTuple):
    """The errors that the reference shows.

    Attributes:
        is_known: ``(N,)`` marks the annotations on a reference image, unless they are on an ignored object.
        is_matched: ``(N,)`` marks those that have a true object. The other known ones are spurious.
        is_loose: ``(N,)``.
        is_wrong_class: ``(N,)``.
        truth: Each annotation's true object, or else the annotation.
        missing: The true objects that have no annotation.
        ignored: The reference's ignored objects.
    """

    is_known: Tensor
    is_matched: Tensor
    is_loose: Tensor
    is_wrong_class: Tensor
    truth: Boxes
    missing: Boxes
    ignored: Boxes

    @property
    def is_spurious(self) -> Tensor:
        return self.is_known & ~self.is_matched


def compare_with_reference(given: Boxes, given_ignored: Boxes, reference: Reference) -> Comparison:
    """``given`` has the annotated classes. An object on one of ``given_ignored`` is not missing."""
    indices = torch.tensor(list(reference.images))
    records = list(reference.images.values())
    positions, boxes, labels = map(torch.as_tensor, concatenate_annotations(records))
    table = Boxes(indices[positions], boxes.float(), labels)
    is_ignored = torch.as_tensor(np.concatenate([record.is_ignored for record in records]))
    objects = select_rows(table, ~is_ignored)
    ignored = select_rows(table, is_ignored)

    rows = match_one_to_one(given, objects)
    is_matched = rows >= 0
    matched = select_rows(objects, rows[is_matched])
    truth = Boxes._make(column.index_put((is_matched,), true) for column, true in zip(given, matched, strict=True))
    is_on_ignored = match_boxes(given, ignored)[0] >= MIN_MATCH_IOU
    is_missing = ~torch.isin(torch.arange(len(objects.image)), rows)
    is_missing &= match_boxes(objects, given_ignored)[0] < MIN_MATCH_IOU
    return Comparison(
        is_known=torch.isin(given.image, indices) & (is_matched | ~is_on_ignored),
        is_matched=is_matched,
        is_loose=compute_paired_iou(given.boxes, truth.boxes) < CORRECT_IOU,
        is_wrong_class=given.labels != truth.labels,
        truth=truth,
        missing=select_rows(objects, is_missing),
        ignored=ignored,
    )
