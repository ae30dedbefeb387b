"""Draw one finding on its image, in the colours and with the framing of the review page's cards."""

import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from ...data.io.images import DECODE_ERRORS, decode_image
from ...data.masks.encoding import Mask, has_masks_extra, try_decode_mask
from ...data.records import DETECTION, Array, ImageBoxes
from ..findings import GEOMETRY_KINDS, MISSING, SPURIOUS
from ..report import thumbnails
from ..review.outcomes import Review
from ..review.rows import FindingRow

FRAME_SIZE = 260
FRAME_GAP = 4
BACKGROUND_COLOUR = "#202124"
BEFORE_COLOUR = "#ff5d52"
AFTER_COLOUR = "#2fe38a"
NEIGHBOR_COLOUR = "#c8c8c8"
OUTLINE_WIDTH = 4
MASK_OPACITY = 90
VIEW_SCALE_RANGE = (1.6, 4.0)
"""The limits of the view's side, in multiples of the extent of the finding's boxes."""
VIEW_IMAGE_FRACTION = 0.06
MIN_VIEW_SIZE = 24


def draw_finding(review: Review, finding: FindingRow, directory: Path | None) -> Image.Image | None:
    """Return the views before and after the edit side by side, or ``None`` if the image cannot be read."""
    image = review.dataset.images[finding.image]
    given_box = finding.given.box if finding.given else None
    new_box = finding.proposal.box if finding.proposal.kind in (*GEOMETRY_KINDS, MISSING) else given_box
    boxes = [box for box in (given_box, new_box) if box]
    try:
        pixels = Image.fromarray(_read_pixels(review, finding.image, boxes, directory))
    except DECODE_ERRORS:
        return None
    if review.dataset.task != DETECTION:
        return _pad_frame(ImageOps.contain(pixels, (FRAME_SIZE, FRAME_SIZE)))

    before = _Frame(pixels, image, _compute_view(image.size, boxes))
    for row, box in enumerate(image.boxes):
        if row != finding.row:
            before.draw_box(box, NEIGHBOR_COLOUR, width=1)
    after = before.copy()
    given_mask = image.masks.get(finding.row)
    if given_box:
        before.draw_annotation(given_box, given_mask, BEFORE_COLOUR)
    if new_box and finding.proposal.kind != SPURIOUS:
        after.draw_annotation(new_box, finding.mask or given_mask, AFTER_COLOUR)
    pair = Image.new("RGB", (2 * FRAME_SIZE + FRAME_GAP, FRAME_SIZE), "white")
    pair.paste(_pad_frame(before.canvas))
    pair.paste(_pad_frame(after.canvas), (FRAME_SIZE + FRAME_GAP, 0))
    return pair


class _Frame:
    """The part ``view`` of an image, enlarged to ``FRAME_SIZE``. All boxes are in the pixels of the annotations."""

    def __init__(self, pixels: Image.Image, image: ImageBoxes, view: Array) -> None:
        self.image = image
        self.view = view
        self.origin, end = view.reshape(2, 2)
        self.scale = FRAME_SIZE / (end - self.origin).max()
        size = ((end - self.origin) * self.scale).round().clip(1).astype(int)
        pixel_view = view * np.tile(np.divide(pixels.size, image.size), 2)
        self.canvas = pixels.resize(tuple(size), box=tuple(pixel_view.clip(0, pixels.size * 2)))

    def copy(self) -> "_Frame":
        frame = copy.copy(self)
        frame.canvas = self.canvas.copy()
        return frame

    def draw_annotation(self, box: Sequence[float], mask: Mask | None, colour: str) -> None:
        region = try_decode_mask(mask, self.image.size) if mask and has_masks_extra() else None
        if region:
            window = Image.fromarray(region.read_window(self.view.tolist()).astype(np.uint8) * MASK_OPACITY)
            self.canvas.paste(colour, mask=window.resize(self.canvas.size))
        self.draw_box(box, "black", OUTLINE_WIDTH + 2)  # This border keeps the outline visible on any background.
        self.draw_box(box, colour, OUTLINE_WIDTH)

    def draw_box(self, box: Sequence[float], colour: str, width: int) -> None:
        start, end = (np.sort(np.reshape(box, (2, 2)), axis=0) - self.origin) * self.scale
        corners = np.clip([*(start - width // 2), *(end + width // 2)], -FRAME_SIZE, 2 * FRAME_SIZE)
        ImageDraw.Draw(self.canvas).rectangle(corners.round().tolist(), outline=colour, width=width)


def _read_pixels(review: Review, image_index: int, boxes: Sequence[Sequence[float]], directory: Path | None) -> Array:
    """Prefer the review page's thumbnail, which decodes faster, unless it shrinks ``boxes`` too much."""
    image = review.dataset.images[image_index]
    if directory and not thumbnails.compute_tile_boxes(image.size, boxes):
        path = directory / thumbnails.DIRECTORY_NAME / thumbnails.format_file_name(review.index, image_index)
        if path.is_file():
            return decode_image(path)
    return image.read_pixels()


def _compute_view(image_size: Sequence[float], boxes: Sequence[Sequence[float]]) -> Array:
    """Return a box of whole pixels around ``boxes``, which is square unless the image is too small for that."""
    corners = np.reshape(boxes, (-1, 2))
    extent = np.ptp(corners, axis=0).max()
    side = np.clip(VIEW_IMAGE_FRACTION * max(image_size), *np.multiply(VIEW_SCALE_RANGE, extent))
    limits = np.floor(image_size).clip(1)
    size = np.minimum(np.ceil(max(side, MIN_VIEW_SIZE)), limits)
    origin = ((corners.min(0) + corners.max(0) - size) / 2).clip(0, limits - size).round()
    return np.concatenate([origin, origin + size]).astype(int)


def _pad_frame(image: Image.Image) -> Image.Image:
    return ImageOps.pad(image, (FRAME_SIZE, FRAME_SIZE), color=BACKGROUND_COLOUR)
