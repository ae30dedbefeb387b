"""The inputs of the proposal network: whole images, or square regions of a finer pyramid level.

Shapes: N boxes; P tiles of H x W cells with D channels.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....features.backbone import pad_maps
from ....features.layout import Tile
from ....features.pyramid import Pyramid
from ...box_ops import compute_border_distances, compute_box_sizes, compute_edge_scales, compute_iof
from ...structures import Boxes
from .config import FeatureConfig


class TileBoxes(NamedTuple):
    """N boxes in their tiles' cells. ``is_clipped`` is ``(N, 4)``, true for an edge on its tile's border."""

    tile: Tensor
    boxes: Tensor
    labels: Tensor
    is_clipped: Tensor

    @classmethod
    def build(cls, tile: Tensor, boxes: Tensor, labels: Tensor, tile_sizes: Tensor, tolerance: float) -> "TileBoxes":
        """Mark the edges within ``tolerance`` of the border. ``tile_sizes`` is ``(P, 2)`` widths and heights."""
        return cls(tile, boxes, labels, compute_border_distances(boxes, tile_sizes[tile]) < tolerance)

    def compute_log_volume(self) -> Tensor:
        """Return the term that makes a box's log density comparable across sizes and numbers of clipped edges."""
        return (compute_edge_scales(self.boxes).log() * ~self.is_clipped).sum(1)


class ImageTiles:
    """The tiles of the images at ``indices``, at each image's base level.

    Attributes:
        image: ``(P,)`` ascending.
        regions: ``(P, 4)`` in the cells of the tile's level.
        sizes: ``(P, 2)`` widths and heights in cells.
        scale: ``(P, 4)`` cells per pixel, for x, y, x and y.
    """

    def __init__(self, pyramid: Pyramid, indices: Sequence[int], config: FeatureConfig) -> None:
        self.pyramid = pyramid
        self.config = config
        self._pyramid_tiles: list[list[list[Tile]]] = []
        image = []
        regions = []
        scale = []
        for index in indices:
            level = pyramid.base_levels[index]
            width, height = pyramid.get_extent(index, level)
            pixel_width, pixel_height = pyramid.images[index].size
            step = config.proposal.tiles_per_side * pyramid.tile_cells if level else math.ceil(max(width, height))
            for top in range(0, math.ceil(height), step):
                for left in range(0, math.ceil(width), step):
                    right = min(left + step, width)
                    bottom = min(top + step, height)
                    spans = range(top, math.ceil(bottom)), range(left, math.ceil(right))
                    self._pyramid_tiles.append(pyramid.list_tiles(index, level, *spans))
                    image.append(index)
                    regions.append([left, top, right, bottom])
                    scale.append([width / pixel_width, height / pixel_height] * 2)
        self.image = torch.tensor(image, device=pyramid.device)
        self.regions = torch.tensor(regions).float().to(pyramid.device)
        self.scale = torch.tensor(scale).float().to(pyramid.device)
        self.sizes = compute_box_sizes(self.regions)

    def __len__(self) -> int:
        return len(self._pyramid_tiles)

    def load_features(self, tiles: Iterable[int]) -> Tensor:
        """Return the zero-padded ``(B, H, W, D)`` features of B ``tiles``."""
        return pad_maps([self.pyramid.stitch_tiles(self._pyramid_tiles[tile]) for tile in tiles], self.pyramid.device)

    def assign_boxes(self, boxes: Boxes) -> tuple[TileBoxes, Tensor]:
        """Put each box into the tile that contains most of it. Return them sorted by tile, and their input rows.

        A box that is too small to be visible, or that no tile contains, is left out.
        """
        first_tile = torch.searchsorted(self.image, boxes.image)
        last_tile = torch.searchsorted(self.image, boxes.image, right=True) - 1
        # Only the tile under a box's centre can contain most of it.
        centres = (boxes.boxes[:, :2] + boxes.boxes[:, 2:]) / 2 * self.scale[first_tile, :2]
        last_corners = self.regions[last_tile, :2]
        column, row = (centres.relu().minimum(last_corners) / self.sizes[first_tile]).long().unbind(1)
        column_count = (last_corners / self.sizes[first_tile]).long()[:, 0] + 1
        tile = first_tile + row * column_count + column
        iof = compute_iof(boxes.boxes, self.regions[tile] / self.scale[tile])
        cell_boxes = boxes.boxes * self.scale[tile] - self.regions[tile, :2].tile(2)
        cell_boxes = torch.minimum(cell_boxes.relu(), self.sizes[tile].tile(2))
        is_visible = compute_box_sizes(cell_boxes).prod(1) > self.config.proposal.min_cells**2
        rows = (is_visible & (iof > self.config.overlap.contained_iof)).nonzero()[:, 0]
        rows = rows[tile[rows].argsort(stable=True)]
        tolerance = self.config.noise.cell_error
        return TileBoxes.build(tile[rows], cell_boxes[rows], boxes.labels[rows], self.sizes, tolerance), rows

    def convert_to_pixels(self, tile: Tensor, boxes: Tensor) -> Tensor:
        return (boxes + self.regions[tile, :2].tile(2)) / self.scale[tile]
