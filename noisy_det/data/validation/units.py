"""Detect boxes whose coordinates are not in the unit that their format prescribes."""

from collections.abc import Sequence

import numpy as np

from ..records import Array, ImageBoxes, concatenate_annotations
from .defects import IMPLAUSIBLE_UNITS, Defect

MAX_NORMALIZED_COORDINATE = 1.5
MIN_IMAGE_SIDE = 8
MAX_COORDINATE_PER_SIDE = 4
MIN_VISIBLE_FRACTION = 0.5
MAX_OUTSIDE_RATE = 0.25
MAX_PERCENTAGE = 100.5
MIN_BOX_COUNT = 20  # For conclusions about the whole data set.


def find_unit_defects(images: Sequence[ImageBoxes]) -> list[Defect]:
    """List the images that have a box in an implausible unit. Such boxes must not be treated as pixels."""
    image_indices, boxes, _ = concatenate_annotations(images)
    sizes = np.array([image.size for image in images], float)[image_indices]
    corners = np.sort(boxes.reshape(-1, 2, 2), 1)
    areas = np.ptp(corners, axis=1).prod(1)
    is_measurable = (sizes >= MIN_IMAGE_SIDE).all(1) & (areas > 0)
    image_indices, corners, sizes, areas = (column[is_measurable] for column in (image_indices, corners, sizes, areas))
    is_outside = np.ptp(corners.clip(0, sizes[:, None]), axis=1).prod(1) < MIN_VISIBLE_FRACTION * areas
    is_widespread = is_outside.sum() >= MAX_OUTSIDE_RATE * max(len(corners), MIN_BOX_COUNT)
    causes = {
        "its coordinates look like fractions of the image's size, not pixels": (
            (np.abs(corners) <= MAX_NORMALIZED_COORDINATE).all((1, 2))
        ),
        f"a box reaches beyond {MAX_COORDINATE_PER_SIDE} times the image's size": (
            (corners > MAX_COORDINATE_PER_SIDE * sizes[:, None]).any((1, 2))
        ),
        f"{is_outside.sum()} of the data set's {len(corners)} boxes lie mostly outside their images": is_widespread,
        "the data set's coordinates look like percentages, not pixels": _are_percentages(corners, sizes),
    }
    defects: dict[int, Defect] = {}
    for cause, is_affected in causes.items():
        for index in np.unique(image_indices[np.broadcast_to(is_affected, len(corners))]).tolist():
            defects.setdefault(index, Defect(IMPLAUSIBLE_UNITS, index, where=cause))
    return [defects[index] for index in sorted(defects)]


def _are_percentages(corners: Array, sizes: Array) -> bool:
    """Return whether many distinct boxes come close to 100 but never exceed it, in images at least twice that size."""
    if not len(corners) or corners.max() > MAX_PERCENTAGE or np.median(sizes, 0).min() < 2 * MAX_PERCENTAGE:
        return False
    return len(np.unique(corners, axis=0)) >= MIN_BOX_COUNT and corners.max((0, 1)).min() > 0.8 * MAX_PERCENTAGE
