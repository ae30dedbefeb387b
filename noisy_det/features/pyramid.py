"""A feature pyramid over a data set, reduced by PCA and computed on demand.

Shapes: N boxes, from any images; P points a box; D channels.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from ..data.records import Array, ImageBoxes
from ..utils.batching import copy_to_device, map_threaded, prefetch_results, split_by_cost
from ..utils.devices import compute_principal_axes
from ..utils.distributed import SINGLE_PROCESS, ProcessGroup
from ..utils.progress import ProgressTracker
from .backbone import Backbone
from .cache import get_cache_budget
from .cell_table import CellTable
from .layout import PyramidConfig, PyramidLayout, Tile
from .maps import MAX_DECODED_PIXELS, read_pixels
from .precision import get_half_dtype

# The cells of the base levels in one batch of images.
CPU_BATCH_CELLS = 36_000
ACCELERATOR_BATCH_CELLS = 72_000
TILE_BATCH_SIZE = 128
PCA_BATCH_SIZE = 20
MAX_TABLE_CELLS = 200_000
MAX_CACHE_FRACTION = 0.8
DEFAULT_CONFIG = PyramidConfig()


class PCAProjection(NamedTuple):
    """The mean of a backbone's features, and their half-whitened principal axes as columns."""

    mean: Tensor
    axes: Tensor


class _DecodedBatch(NamedTuple):
    """The ``(H, W, 3)`` pixels by image, the same as ``(M, 3)`` rows, and the backbone's input for some tiles."""

    pixels: dict[int, Array]
    pixel_rows: Array
    crops: dict[Tile, Tensor]


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return the type for the models on these features. They are small, so 16 bits are faster only on a CPU."""
    return (get_half_dtype(device) if device.type == "cpu" else None) or torch.float32


class Pyramid(PyramidLayout):
    """The backbone's features under :attr:`projection`, which must be set first. Tiles stay until they are evicted.

    Attributes:
        feature_bytes: The size of the backbone's features at the base levels.
        uses_cache: Whether these go through the backbone's cache.
    """

    projection: PCAProjection

    def __init__(
        self,
        images: Sequence[ImageBoxes],
        backbone: Backbone,
        resolution: int,
        small_box_scale: float | None = None,
        config: PyramidConfig = DEFAULT_CONFIG,
    ) -> None:
        super().__init__(images, backbone, resolution, small_box_scale, config)
        self.dtype = get_compute_dtype(self.device)
        self._tiles: dict[int, dict[Tile, Tensor]] = {}
        self._table = CellTable(self.device, self.dtype)
        self._pixels: dict[int, Array] = {}
        self._device_pixels = torch.empty(0, 3, dtype=torch.uint8, device=self.device)
        self._pixel_offsets = torch.zeros(len(images), dtype=torch.long, device=self.device)
        self.feature_bytes = 2 * sum(self.cell_counts) * backbone.width
        # A cache that cannot hold a whole pass would save little time, and leave no space for the pass's results.
        self.uses_cache = bool(backbone.cache) and self.feature_bytes <= MAX_CACHE_FRACTION * get_cache_budget()

    def split_batches(self, indices: Iterable[int]) -> list[list[int]]:
        """Split image indices, in order, into the batches that :meth:`iterate_batches` takes."""
        max_cells = CPU_BATCH_CELLS if self.device.type == "cpu" else ACCELERATOR_BATCH_CELLS

        def get_batch_fraction(index: int) -> float:
            return max(self.cell_counts[index] / max_cells, math.prod(self.images[index].size) / MAX_DECODED_PIXELS)

        return split_by_cost(indices, get_batch_fraction, max_cost=1)

    def iterate_batches(self, batches: Iterable[Sequence[int]]) -> Iterator[list[int]]:
        """Yield each batch of image indices with its pixels and base levels on the device.

        Worker threads decode and resize the next batch meanwhile. The pixels stay until that batch is yielded.
        """
        for pixels, pixel_rows, crops in prefetch_results(self._decode_batch, batches, lookahead=1):
            indices = list(pixels)
            offsets = [0, *accumulate(image.size // 3 for image in pixels.values())]
            self._pixels = pixels
            self._device_pixels = copy_to_device(torch.from_numpy(pixel_rows), self.device)
            self._pixel_offsets[self._create_indices(indices)] = self._create_indices(offsets[:-1])
            self._table.clear()
            self._compute_tiles([tile for index in indices for tile in self._list_base_tiles(index)], crops)
            yield indices

    def preload_images(
        self, indices: Sequence[int], track: ProgressTracker, process_group: ProcessGroup = SINGLE_PROCESS
    ) -> None:
        """Compute the base level of each image in one process, and keep it in all of ``process_group``."""

        def load_shard(shard: Sequence[list[int]]) -> Iterator[dict[Tile, Tensor]]:
            for _, batch in zip(track(shard, "Extracting image features"), self.iterate_batches(shard), strict=True):
                # Pickling a view would send all the storage behind it.
                sent = batch if process_group.size > 1 else []
                yield {tile: cells.to("cpu", copy=True) for index in sent for tile, cells in self._tiles[index].items()}

        for tiles in process_group.map_sharded(load_shard, self.split_batches(indices)):
            for tile, features in tiles.items():
                self._tiles.setdefault(tile.image, {})[tile] = features.to(self.device)

    def evict_image(self, index: int) -> None:
        self._tiles.pop(index, None)

    def stitch_tiles(self, tiles: list[list[Tile]]) -> Tensor:
        self._compute_tiles([tile for row in tiles for tile in row])
        return torch.cat([torch.cat([self._get_features(tile) for tile in row], 1) for row in tiles]).to(self.dtype)

    def sample_features(self, images: Tensor, levels: Tensor, points: Tensor) -> Tensor:
        """Interpolate ``(N, P, D)`` features bilinearly, with border padding. This synchronises with the device once.

        Args:
            images: ``(N,)`` image indices.
            levels: ``(N,)`` from :meth:`choose_levels`.
            points: ``(N, P, 2)`` x and y in pixels.
        """
        if not len(points):
            return points.new_zeros(*points.shape[:2], self.projection.axes.shape[1], dtype=self.dtype)
        extents = self._extents[images, levels][:, None]
        points = points * extents / self.image_sizes[images][:, None] - 0.5
        low = points.floor()
        fractions = points - low
        # These are (N, P, 2, 2): the lower and the upper neighbour, along x and y.
        weights = torch.stack([1 - fractions, fractions], 2)
        neighbours = torch.stack([low, low + 1], 2).relu().minimum(extents.ceil()[:, None] - 1)
        tile_sides = torch.where(levels > 0, self.tile_cells, extents.ceil().amax((1, 2)))
        rows = self._locate_cells(images, levels, neighbours, tile_sides)
        weight_x, weight_y = weights.to(self.dtype).unbind(3)
        corner_weights = (weight_y[..., None] * weight_x[..., None, :]).reshape(-1, 4)
        features = embedding_bag(rows.reshape(-1, 4), self._table.rows, per_sample_weights=corner_weights, mode="sum")
        return features.unflatten(0, points.shape[:2])

    def sample_pixels(self, images: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Return the ``(N, H, W, 3)`` nearest pixels on a grid, which costs the same for an image of any size.

        Args:
            images: ``(N,)`` indices of images in the current batch of :meth:`iterate_batches`.
            x: ``(N, W)`` coordinates in pixels, which are clamped to the image.
            y: ``(N, H)`` likewise.
        """
        width, height = self.image_sizes[images].long().split(1, 1)
        columns = x.long().clamp(min=0).minimum(width - 1)
        row_starts = y.long().clamp(min=0).minimum(height - 1) * width + self._pixel_offsets[images][:, None]
        indices = row_starts[:, :, None] + columns[:, None]
        return self._device_pixels.index_select(0, indices.flatten()).view(*indices.shape, 3)

    def fit_projection(self, indices: Sequence[int], track: ProgressTracker) -> PCAProjection:
        """Fit PCA on a random subset of these images' tiles, and set :attr:`projection`."""
        config = self.config
        tiles = [tile for index in indices for tile in self._list_base_tiles(index)]
        subset = sorted(tiles[index] for index in torch.randperm(len(tiles))[: config.pca_tiles].tolist())
        batches = split_by_cost(subset, lambda _: 1, PCA_BATCH_SIZE)
        rendered = prefetch_results(self._render_tiles, batches, lookahead=1)
        maps = [self._run_backbone(crops) for _, crops in zip(track(batches, "Fitting PCA"), rendered, strict=True)]
        cells = (features.flatten(0, 1) for batch in maps for features in batch.values())
        sample = torch.cat([rows[torch.randperm(len(rows))[: config.pca_cells]] for rows in cells])
        variances, axes = compute_principal_axes(sample.float().T.cov())
        variances = variances.flip(0)[: config.channels].clamp(min=1e-6 * variances[-1] + 1e-12)
        scale = (config.variance / variances.sqrt().mean()).sqrt()
        axes = axes.flip(1)[:, : config.channels] / variances**0.25 * scale
        self.projection = PCAProjection(sample.float().mean(0).cpu(), axes.float().contiguous())
        self._table.clear()
        while maps:
            self._store_tiles(maps.pop())
        return self.projection

    def _locate_cells(self, images: Tensor, levels: Tensor, neighbours: Tensor, tile_sides: Tensor) -> Tensor:
        """Return the ``(N, P, 2, 2)`` table rows of all pairs of ``neighbours``, after adding their tiles to it."""
        sides = tile_sides[:, None, None, None]
        tile_positions = ((neighbours + 0.5) / sides).floor()
        first = tile_positions.amin((1, 2), keepdim=True)
        last = tile_positions.amax((1, 2), keepdim=True)
        spans = torch.column_stack([images, levels, first.flatten(1).long(), last.flatten(1).long()])
        span_starts, span_widths, tile_starts, tile_widths = self._load_spans([*map(tuple, spans.tolist())])
        tile_x, tile_y = (tile_positions - first).long().unbind(3)
        cell_x, cell_y = (neighbours - tile_positions * sides).long().unbind(3)
        tiles = (span_starts[:, None, None] + tile_y * span_widths[:, None, None])[..., None] + tile_x[..., None, :]
        return tile_starts[tiles] + cell_y[..., None] * tile_widths[tiles] + cell_x[..., None, :]

    def _load_spans(self, spans: Sequence[tuple[int, ...]]) -> tuple[Tensor, ...]:
        """Add to the table the tiles of each span, which is an image, a level and an inclusive xyxy range of tiles.

        Returns:
            For each span, the index of its first tile and its width in tiles. Then, for the tiles of all spans in
            row-major order, their first row in the table and their width in cells.
        """
        tiles: list[Tile] = []
        span_locations = {}
        for span in dict.fromkeys(spans):
            image, level, left, top, right, bottom = span
            columns = range(left, right + 1)
            span_locations[span] = len(tiles), len(columns)
            tiles += [Tile(image, level, row, column) for row in range(top, bottom + 1) for column in columns]
        if self._table.row_count > MAX_TABLE_CELLS:
            self._table.clear()
        missing = sorted(set(tiles) - self._table.locations.keys())
        self._compute_tiles(missing)
        self._table.append_maps({tile: self._get_features(tile) for tile in missing})
        return (
            *self._create_indices([span_locations[span] for span in spans]).unbind(1),
            *self._create_indices([self._table.locations[tile] for tile in tiles]).unbind(1),
        )

    def _get_features(self, tile: Tile) -> Tensor:
        return self._tiles[tile.image][tile]

    def _list_missing_tiles(self, tiles: Iterable[Tile]) -> list[Tile]:
        return [tile for tile in tiles if tile not in self._tiles.get(tile.image, ())]

    def _decode_batch(self, indices: Sequence[int]) -> _DecodedBatch:
        pixels = dict(zip(indices, map_threaded(read_pixels, [self.images[index] for index in indices]), strict=True))
        tiles = self._list_missing_tiles(tile for index in indices for tile in self._list_base_tiles(index))
        crops = map_threaded(lambda tile: self._render_tile(tile, pixels[tile.image]), tiles)
        pixel_rows = np.concatenate([image.reshape(-1, 3) for image in pixels.values()])
        return _DecodedBatch(pixels, pixel_rows, dict(zip(tiles, crops, strict=True)))

    def _compute_tiles(self, tiles: Sequence[Tile], crops: dict[Tile, Tensor] | None = None) -> None:
        """Compute those of ``tiles`` that are missing. ``crops`` has the inputs that are rendered already."""
        for batch in split_by_cost(self._list_missing_tiles(tiles), lambda _: 1, TILE_BATCH_SIZE):
            rendered = {tile: crops[tile] for tile in batch if crops and tile in crops}
            rendered |= self._render_tiles([tile for tile in batch if tile not in rendered])
            self._store_tiles(self._run_backbone(rendered))

    def _store_tiles(self, maps: dict[Tile, Tensor]) -> None:
        mean, axes = (copy_to_device(tensor, self.device) for tensor in self.projection)
        cells = torch.cat([features.flatten(0, 1) for features in maps.values()])
        projected = ((cells - mean).to(self.dtype) @ axes.to(self.dtype)).bfloat16()
        shapes = [features.shape[:2] for features in maps.values()]
        for tile, shape, rows in zip(maps, shapes, projected.split([shape.numel() for shape in shapes]), strict=True):
            self._tiles.setdefault(tile.image, {})[tile] = rows.view(*shape, -1)

    def _run_backbone(self, crops: dict[Tile, Tensor]) -> dict[Tile, Tensor]:
        get_maps = self.backbone.load_maps if self.uses_cache else self.backbone.extract_maps
        maps = get_maps(list(crops.values()))
        return {tile: copy_to_device(features, self.device) for tile, features in zip(crops, maps, strict=True)}

    def _render_tiles(self, tiles: Sequence[Tile]) -> dict[Tile, Tensor]:
        """Return the backbone's inputs. An image that is not in the current batch is decoded again."""

        def render_image_tiles(image_tiles: list[Tile]) -> list[Tensor]:
            index = image_tiles[0].image
            pixels = self._pixels.get(index)
            pixels = read_pixels(self.images[index]) if pixels is None else pixels
            return [self._render_tile(tile, pixels) for tile in image_tiles]

        groups = [list(image_tiles) for _, image_tiles in groupby(tiles, lambda tile: tile.image)]
        return dict(zip(tiles, chain.from_iterable(map_threaded(render_image_tiles, groups)), strict=True))
