"""Read an image, and measure how large its boxes will be in a feature map."""

from collections.abc import Sequence

import numpy as np

from ..data.records import Array, ImageBoxes
from ..utils.errors import UsageError

RESOLUTIONS = (448, 672, 896)
MAX_DECODED_PIXELS = 64_000_000  # In one batch of images.


def choose_resolution(images: Sequence[ImageBoxes], stride: int) -> int:
    """Return the shortest long side at which three boxes in four span two cells, or that needs no downscaling."""
    scales = np.concatenate([compute_box_sides(image) / max(image.size) for image in images])
    required_side = 2 * stride / max(np.quantile(scales, 0.25), 1e-6) if len(scales) else 0
    required_side = min(required_side, np.median([max(image.size) for image in images]))
    return next((side for side in RESOLUTIONS if side >= required_side), RESOLUTIONS[-1])


def compute_box_sides(image: ImageBoxes) -> Array:
    """Return the square root of the area that each box has inside the image."""
    boxes = image.boxes.clip(0, image.size * 2)
    return np.sqrt((boxes[:, 2:] - boxes[:, :2]).clip(0).prod(1))


def read_pixels(image: ImageBoxes) -> Array:
    """Read an image as RGB, provided that it has the size that its boxes were drawn on."""
    pixels = image.read_pixels()
    if pixels.shape[1::-1] != tuple(image.size):
        sizes = (*pixels.shape[1::-1], *image.size)
        raise UsageError("{} is {} x {} pixels, but is annotated as {:g} x {:g}.".format(image.file, *sizes))
    return pixels
