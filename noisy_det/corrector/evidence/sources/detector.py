"""A pretrained detector, run on tiles where the objects are small."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ....data.records import ImageBoxes
from ....features.detector import Detector, ScaledImage
from ....features.maps import compute_box_sides
from ..config import TilingConfig
from .base import DecodedQuery, Detections, NetworkSource

Window = tuple[int, int, int, int]

BORDER_PIXELS = 4
ZOOM_STEP = 0.25  # Editing a few annotations then keeps the zoom, and with it the cached detections.


class DetectorSource(NetworkSource):
    name = "detector"

    def __init__(
        self, detector: Detector, images: Sequence[ImageBoxes], config: TilingConfig, zoom: float | None = None
    ) -> None:
        self.detector = detector
        self.config = config
        self.zoom = zoom or choose_zoom(images, config)
        super().__init__(detector.device, detector.identity, config, self.zoom)

    def compute_rows(self, batch: Sequence[DecodedQuery]) -> list[Tensor]:
        images = [torch.tensor(decoded.pixels).permute(2, 0, 1) for decoded in batch]
        tiles = [self._list_scaled_tiles(pixels) for pixels in images]
        crops = [
            ScaledImage(pixels[:, top:bottom, left:right], scale)
            for pixels, image_tiles in zip(images, tiles, strict=True)
            for (left, top, right, bottom), scale in image_tiles
        ]
        tables = iter(self.detector.detect_all(crops, self.config.min_score))
        return [
            torch.cat([_select_uncut_rows(next(tables), tile, scale, pixels) for tile, scale in image_tiles])
            for pixels, image_tiles in zip(images, tiles, strict=True)
        ]

    def convert_rows(self, decoded: DecodedQuery, rows: Tensor) -> Detections:
        detections = Detections.from_rows(decoded.query.image_index, rows)
        to_annotation_pixels = torch.tensor(decoded.query.image.size) / torch.tensor(decoded.pixels.shape[1::-1])
        return detections._replace(boxes=detections.boxes * to_annotation_pixels.repeat(2).float())

    def _list_scaled_tiles(self, pixels: Tensor) -> list[tuple[Window, float]]:
        size = pixels.shape[2], pixels.shape[1]
        base_scale = compute_base_scale(size, self.config)
        scale = base_scale * self.zoom
        tiles = [(tile, scale) for tile in list_tiles(size, scale, self.config)]
        if len(tiles) > 2:  # A large object is cut in every tile of a grid.
            tiles.append(((0, 0, *size), base_scale))
        return tiles


def _select_uncut_rows(rows: Tensor, tile: Window, scale: float, pixels: Tensor) -> Tensor:
    """Move a tile's detections into its image. Drop those that an inner border cuts: another tile shows them whole."""
    left, top, _, _ = tile
    rows = rows + pad(torch.tensor([left, top, left, top]), (0, 2))
    is_inner_border = torch.tensor(tile) != torch.tensor([0, 0, pixels.shape[2], pixels.shape[1]])
    is_cut = ((rows[:, :4] - torch.tensor(tile)).abs() * scale < BORDER_PIXELS) & is_inner_border
    return rows[~is_cut.any(1)]


def compute_base_scale(size: Sequence[float], config: TilingConfig) -> float:
    return math.sqrt(config.base_area / math.prod(size))


def choose_zoom(images: Sequence[ImageBoxes], config: TilingConfig) -> float:
    """Return the factor by which the images are enlarged, so that most annotated objects are large enough."""
    sides = [compute_box_sides(image)[~image.is_ignored] * compute_base_scale(image.size, config) for image in images]
    if not sum(map(len, sides)):
        return 1.0
    zoom = config.min_object_side / max(float(np.quantile(np.concatenate(sides), 0.25)), 1)
    return min(max(round(zoom / ZOOM_STEP) * ZOOM_STEP, 1.0), config.max_zoom)


def list_tiles(size: Sequence[int], scale: float, config: TilingConfig) -> list[Window]:
    """Return the fewest overlapping xyxy tiles of equal size that cover an image, in its pixels."""
    overlap = config.overlap / scale

    def split_axis(length: int) -> list[tuple[int, int]]:
        count = max(math.ceil((length - overlap) / (config.max_tile_side / scale - overlap)), 1)
        side = min(math.ceil((length + (count - 1) * overlap) / count), length)
        return [(start, start + side) for start in np.linspace(0, length - side, count).round().astype(int).tolist()]

    spans = itertools.product(*map(split_axis, size))
    return [(left, top, right, bottom) for (left, right), (top, bottom) in spans]
