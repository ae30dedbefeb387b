"""The levels and tiles of a feature pyramid.

Level 0 is the whole image in one pass. Each further level doubles the resolution and is split into tiles. The tile grid
does not depend on the annotations, so the features cannot leak a box, and all runs share their cache entries.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..data.records import Array, ImageBoxes
from ..utils.batching import copy_to_device
from .backbone import Backbone
from .maps import compute_box_sides
from .resize import compute_resized_size, resize_image


@dataclass(frozen=True)
class PyramidConfig:
    """The levels and channels of a feature pyramid.

    Attributes:
        channels: The number of principal components that are kept.
        variance: The mean variance of a channel after the projection.
        tile_pixels: The side of a tile.
        max_zoom: The largest upscaling of an image.
        base_cells: An image's base level is the first at which three boxes in four span this many cells.
        min_cells: A box that spans fewer cells there is read at a finer level.
        max_cells: A box that spans more is read at a coarser level.
        pca_tiles: The number of tiles that PCA is fitted on.
        pca_cells: The number of cells from each of them.
    """

    channels: int = 256
    variance: float = 1.37
    tile_pixels: int = 224
    max_zoom: float = 3.0
    base_cells: float = 1.3
    min_cells: float = 0.8
    max_cells: float = 8.0
    pca_tiles: int = 300
    pca_cells: int = 150


class Tile(NamedTuple):
    image: int
    level: int
    row: int
    column: int


class PyramidLayout:
    """The geometry of a pyramid over a data set, and the pixels of its tiles. It runs no network.

    Args:
        images: The data set.
        backbone: On the device to compute on.
        resolution: The long side of level 0.
        small_box_scale: The lower quartile of the boxes' sides over their images' long sides, for image sizes with
            too few boxes to measure it. By default that of all ``images``.
        config: The levels and channels.

    Attributes:
        base_levels: For each image, the level at which objects are detected.
        finest_levels: For each image, the level that its smallest annotation needs.
        cell_counts: For each image, the number of cells at its base level.
        image_sizes: ``(image_count, 2)`` widths and heights in pixels, on the device.
    """

    def __init__(
        self,
        images: Sequence[ImageBoxes],
        backbone: Backbone,
        resolution: int,
        small_box_scale: float | None,
        config: PyramidConfig,
    ) -> None:
        self.images = images
        self.backbone = backbone
        self.resolution = resolution
        self.config = config
        self.device = backbone.device
        self.tile_cells = math.ceil(config.tile_pixels / backbone.stride)
        self.image_sizes = torch.tensor([image.size for image in images], dtype=torch.float).to(self.device)
        box_scales = [compute_box_sides(image)[~image.is_ignored] / max(image.size) for image in images]
        self.small_box_scale = small_box_scale or _compute_lower_quartile(box_scales, default=1.0, min_count=1)
        self.base_levels = self._choose_base_levels(box_scales)
        self.finest_levels = [
            int(self._find_level(max(image.size), scales.min(initial=1) * max(image.size), config.min_cells))
            for image, scales in zip(images, box_scales, strict=True)
        ]
        self.cell_counts = [math.prod(self.get_extent(index, level)) for index, level in enumerate(self.base_levels)]

    def get_extent(self, index: int, level: int) -> tuple[float, float]:
        """Return an image's width and height in cells."""
        width, height = compute_resized_size(self.images[index].size, self.resolution << level)
        return width / self.backbone.stride, height / self.backbone.stride

    def choose_levels(self, images: Tensor, sides: Tensor) -> Tensor:
        """Return the level to read each box at: its image's base level, unless the box is too small or large there.

        Args:
            images: ``(N,)`` image indices.
            sides: ``(N,)`` the square roots of the boxes' areas in pixels.
        """
        base, finest, limit = self._level_bounds[images].unbind(1)
        cells = sides.clamp(min=1e-3) * self.resolution / self.image_sizes[images].amax(1) / self.backbone.stride
        lowest = (self.config.min_cells / cells).log2().ceil().long().clamp(min=0).minimum(finest)
        highest = (self.config.max_cells / cells).log2().ceil().long().clamp(min=0).minimum(limit)
        return base.maximum(lowest).minimum(highest)

    def list_tiles(self, index: int, level: int, rows: range, columns: range) -> list[list[Tile]]:
        """List, row by row, the tiles that hold the cells in ``rows`` and ``columns``."""
        side = self._get_tile_side(index, level)
        tile_rows, tile_columns = (range(cells[0] // side, cells[-1] // side + 1) for cells in (rows, columns))
        return [[Tile(index, level, row, column) for column in tile_columns] for row in tile_rows]

    @cached_property
    def _level_bounds(self) -> Tensor:
        """``(image_count, 3)`` the base level, the finest annotated level and the finest within ``max_zoom``."""
        limits = [self._get_max_level(max(image.size)) for image in self.images]
        return self._create_indices([self.base_levels, self.finest_levels, limits]).T

    @cached_property
    def _extents(self) -> Tensor:
        """``(image_count, level_count, 2)`` values of :meth:`get_extent`."""
        levels = range(self._get_max_level(max(max(image.size) for image in self.images)) + 1)
        extents = [[self.get_extent(index, level) for level in levels] for index in range(len(self.images))]
        return torch.tensor(extents).to(self.device)

    def _create_indices(self, values: Sequence[Any]) -> Tensor:
        return copy_to_device(torch.tensor(values, dtype=torch.long), self.device)

    def _get_max_level(self, long_side: float) -> int:
        return max(math.floor(math.log2(self.config.max_zoom / (self.resolution / long_side))), 0)

    def _find_level(self, long_side: float, lengths: Any, cells: float) -> Array:
        """Return the first level at which each of ``lengths`` in pixels spans ``cells``, within ``max_zoom``."""
        zoom = self.resolution / long_side
        levels = np.ceil(np.log2(cells * self.backbone.stride / zoom / np.maximum(lengths, 1e-3)))
        return levels.clip(0, self._get_max_level(long_side)).astype(int)

    def _choose_base_levels(self, box_scales: Sequence[Array]) -> list[int]:
        """Choose each image's level from the boxes of all images whose size is in the same half octave."""
        long_sides = [max(image.size) for image in self.images]
        buckets = [round(2 * math.log2(long_side)) for long_side in long_sides]
        bucket_scales: dict[int, list[Array]] = {}
        for bucket, scales in zip(buckets, box_scales, strict=True):
            bucket_scales.setdefault(bucket, []).append(scales)
        quartiles = {
            bucket: _compute_lower_quartile(scales, self.small_box_scale, min_count=20)
            for bucket, scales in bucket_scales.items()
        }
        return [
            int(self._find_level(long_side, quartiles[bucket] * long_side, self.config.base_cells))
            for long_side, bucket in zip(long_sides, buckets, strict=True)
        ]

    def _get_tile_side(self, index: int, level: int) -> int:
        return self.tile_cells if level else math.ceil(max(self.get_extent(index, 0)))

    def _list_base_tiles(self, index: int) -> list[Tile]:
        level = self.base_levels[index]
        columns, rows = (range(math.ceil(side)) for side in self.get_extent(index, level))
        return [tile for row in self.list_tiles(index, level, rows, columns) for tile in row]

    def _render_tile(self, tile: Tile, pixels: Array) -> Tensor:
        size = self.images[tile.image].size
        level_size = compute_resized_size(size, self.resolution << tile.level)
        if tile.level:
            corners = np.array([tile.column, tile.row, tile.column + 1, tile.row + 1])
            corners = np.minimum(corners * self.tile_cells * self.backbone.stride, level_size * 2)
            pixels = _crop_resized(pixels, corners, np.divide(size, level_size))
        else:  # The frozen-backbone detectors resize in the same way, so they share these cache entries.
            pixels = resize_image(pixels, level_size)
        return torch.from_numpy(pixels).permute(2, 0, 1)


def _compute_lower_quartile(arrays: Sequence[Array], default: float, min_count: int) -> float:
    values = np.concatenate(arrays)
    return float(np.quantile(values, 0.25)) if len(values) >= min_count else default


def _crop_resized(pixels: Array, corners: Array, step: Array) -> Array:
    """Return the box ``corners`` of ``pixels`` downscaled by the factors ``step``, without resizing the rest."""
    box = np.minimum(corners * np.tile(step, 2), pixels.shape[1::-1] * 2)
    low = np.floor(box[:2]).astype(int)
    high = np.ceil(box[2:]).astype(int)
    crop = Image.fromarray(pixels[low[1] : high[1], low[0] : high[0]])
    size = tuple((corners[2:] - corners[:2]).tolist())
    return np.array(crop.resize(size, Image.Resampling.BICUBIC, tuple((box - np.tile(low, 2)).tolist())))
