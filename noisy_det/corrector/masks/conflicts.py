"""Resolve conflicts between new masks, and between a new mask and a given one.

Objects seldom share pixels, but the segmenter often predicts the front object for an occluded one. New masks are
accepted in order of confidence, and one that overlaps a given or an accepted mask loses confidence.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...data.masks.encoding import Region, Runs
from ...data.records import ImageBoxes, concatenate_annotations
from ...data.results.estimates import Estimates
from .config import MaskConfig

CONFLICT_FACTOR = 0.5  # A conflicting edit is then at most as likely to be right as wrong.


class _NewMask(NamedTuple):
    """A new mask: of the annotation at ``row`` of its image, or of a missing object if ``row`` is ``None``."""

    confidence: float
    estimate_index: int
    row: int | None
    mask: Runs


def resolve_conflicts(images: Sequence[ImageBoxes], estimates: Estimates, config: MaskConfig) -> None:
    """Lower ``better_mask`` and ``found_fit`` of the conflicting masks, in place."""
    for image, new_masks in _group_new_masks(images, estimates).items():
        for new_mask, factor in _find_conflicts(images[image], new_masks, config):
            confidences = estimates.found_fit if new_mask.row is None else estimates.better_mask
            confidences[new_mask.estimate_index] *= factor


def _group_new_masks(images: Sequence[ImageBoxes], estimates: Estimates) -> dict[int, list[_NewMask]]:
    """Return, by image, the probable replacements and the masks of all missing objects."""
    groups = defaultdict(list)
    annotation_images = concatenate_annotations(images)[0]
    for index in np.flatnonzero(estimates.better_mask > CONFLICT_FACTOR).tolist():
        image = int(annotation_images[index])
        row = index - int(np.searchsorted(annotation_images, image))
        groups[image].append(_NewMask(estimates.better_mask[index], index, row, estimates.masks[index]))
    for index, mask in enumerate(estimates.found_masks):
        if mask:
            confidence = estimates.found_probability[index] * estimates.found_fit[index]
            groups[int(estimates.found_image[index])].append(_NewMask(confidence, index, None, mask))
    return groups


def _find_conflicts(
    image: ImageBoxes, new_masks: Sequence[_NewMask], config: MaskConfig
) -> Iterator[tuple[_NewMask, float]]:
    """Yield each conflicting mask of one image, with the factor for its confidence."""
    given = image.decode_masks()
    replaced_rows = {new_mask.row for new_mask in new_masks}
    accepted = [region for row, region in given.items() if row not in replaced_rows and not image.is_ignored[row]]
    # A missing object must differ from these too.
    other_objects = [region for row, region in given.items() if image.is_ignored[row]]
    for new_mask in sorted(new_masks, key=lambda new_mask: -new_mask.confidence):
        region = new_mask.mask.decode_region()
        previous = None if new_mask.row is None else given[new_mask.row]
        previous_overlap = _compute_overlap(previous, accepted) if previous else 0
        if not previous and any(
            region.compute_iou(other) >= config.same_object_iou for other in accepted + other_objects
        ):
            yield new_mask, 0.0
        elif _compute_overlap(region, accepted) <= previous_overlap + config.max_overlap_increase:
            accepted.append(region)
        else:
            yield new_mask, CONFLICT_FACTOR
            if previous:
                accepted.append(previous)
            else:
                other_objects.append(region)


def _compute_overlap(region: Region, others: Collection[Region]) -> float:
    """Return the largest fraction of ``region`` that lies in one of ``others``."""
    return max((region.count_intersection(other) for other in others), default=0) / region.area
