"""Damage masks. The ranges are part of the documented noise model, so a seed gives the same noise in every release."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator
from scipy.ndimage import distance_transform_edt

from ..data.masks.encoding import Region, Size
from ..data.records import Array, EditedBoxes, ImageBoxes

DILATION_RADIUS = (0.1, 0.25)  # As a fraction of the square root of the area.
LOBE_RADIUS = (0.4, 0.75)  # Likewise.
TRUNCATED_AREA = (0.25, 0.55)  # As a fraction of the area.
SHIFT_LENGTH = (0.15, 0.4)  # As a fraction of the side.
MAX_ATTEMPTS = 8


def add_mask_noise(
    image: ImageBoxes, edit: EditedBoxes, is_selected: Array, is_template: Array, rng: Generator
) -> EditedBoxes:
    """Damage the selected rows' masks, and give each spurious box of ``edit`` the mask of its template row."""
    regions = image.decode_masks() if is_selected.any() or is_template.any() else {}
    template_rows = iter(np.flatnonzero(is_template).tolist())
    boxes = edit.boxes.copy()
    masks = {}
    for index, row in enumerate(edit.source.tolist()):
        if row < 0 and (template := regions.get(next(template_rows))):
            region = Region(template.pixels, *boxes[index, :2].astype(int).tolist()).crop_to((0, 0, *image.size))
            box_follows = True
        elif row in regions and is_selected[row]:
            others = [regions[other] for other in regions if other != row and not image.is_ignored[other]]
            region, box_follows = _damage_mask(regions[row], others, image.size, rng)
        else:
            continue
        if region.area:
            masks[index] = region.encode_rle(image.size)
            boxes[index] = region.box if box_follows else boxes[index]
    return edit._replace(boxes=boxes, masks=masks)


def _damage_mask(region: Region, others: Sequence[Region], image_size: Size, rng: Generator) -> tuple[Region, bool]:
    """Return a damaged mask, and whether the box follows it. It does not if the mask is the nearest object's."""
    operations = (_enlarge_mask, _truncate_mask, _shift_mask)
    for _ in range(MAX_ATTEMPTS):
        choice = rng.integers(len(operations) + bool(others))
        if choice == len(operations):
            return min(others, key=lambda other: np.abs(np.subtract(other.box, region.box)).sum()), False
        damaged = operations[choice](region, rng).crop_to((0, 0, *image_size))
        if damaged.area and damaged.compute_iou(region) < 1:
            return damaged, True
    return region, True


def _enlarge_mask(region: Region, rng: Generator) -> Region:
    """Dilate the mask, or add a disc that is centred on its contour."""
    is_dilation = rng.random() < 0.5
    radius = max(rng.uniform(*(DILATION_RADIUS if is_dilation else LOBE_RADIUS)) * region.area**0.5, 1)
    margin = int(radius) + 1
    centres = pixels = np.pad(region.pixels, margin)
    if not is_dilation:
        coordinates = np.argwhere(pixels)
        centres = np.zeros_like(pixels)
        centres[tuple(coordinates[(coordinates @ _draw_direction(rng)).argmax()])] = True
    return Region.from_pixels(
        pixels | (distance_transform_edt(~centres) <= radius), region.left - margin, region.top - margin
    )


def _truncate_mask(region: Region, rng: Generator) -> Region:
    projection = np.tensordot(_draw_direction(rng), np.indices(region.pixels.shape), 1)
    is_kept = projection >= np.quantile(projection[region.pixels], rng.uniform(*TRUNCATED_AREA))
    return Region.from_pixels(region.pixels & is_kept, region.left, region.top)


def _shift_mask(region: Region, rng: Generator) -> Region:
    shift = rng.uniform(*SHIFT_LENGTH) * _draw_direction(rng) * region.pixels.shape
    shift_y, shift_x = shift.round().astype(int).tolist()
    return Region(region.pixels, region.left + shift_x, region.top + shift_y)


def _draw_direction(rng: Generator) -> Array:
    angle = rng.uniform(0, 2 * np.pi)
    return np.array([np.sin(angle), np.cos(angle)])
