"""In a set with masks, a box that a reviewer draws or moves needs one too. It is computed once, and stored."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ...data import Dataset
from ...data.masks.encoding import Runs, has_masks_extra
from ...data.records import ImageBoxes, find_classes_with_masks
from ..findings import LOOSE_BOX, MISSING
from .decisions import Decision, Ledger
from .outcomes import Review

BoxSegmenter = Callable[[ImageBoxes, int, Sequence[float]], Runs | None]
"""Takes an image, an annotation's row or -1, and a box, and returns a mask."""


def add_missing_masks(ledger: Ledger, dataset: Dataset, segment_box: BoxSegmenter) -> Ledger:
    """Fill in the masks of the decisions that cannot be applied without one."""
    if not (ledger.decisions and has_masks_extra() and any(image.masks for image in dataset.images)):
        return ledger
    masks = {_get_key(decision): mask for decision, mask in _compute_masks(ledger, dataset, segment_box)}
    filled = (decision._replace(mask=decision.mask or masks.get(_get_key(decision))) for decision in ledger.decisions)
    return replace(ledger, decisions=tuple(filled))


def _get_key(decision: Decision) -> tuple[str, str, str]:
    return decision.id, decision.timestamp, decision.image


def _compute_masks(
    ledger: Ledger, dataset: Dataset, segment_box: BoxSegmenter
) -> Iterator[tuple[Decision, Runs | None]]:
    masked_labels = find_classes_with_masks(dataset.images)
    review = Review(dataset, [], ledger)
    for edit, _, merged in review.outcomes:
        image = dataset.images[edit.image]
        if edit.kind == MISSING:
            needs_mask = edit.label in masked_labels
        else:
            needs_mask = edit.kind == LOOSE_BOX and edit.row in image.masks
        if merged and needs_mask and not (edit.applied or image.locked or edit.image in review.removed):
            mask = segment_box(image, edit.row, edit.box)
            yield from ((decision, mask) for decision in merged.decisions if decision.box == merged.box)
