"""Apply pooling taps on a CPU with loops that Numba compiles on first use.

Shapes: N images of H x W cells and C channels; K boxes of P x Q bins.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from .taps import Taps

Array = NDArray[Any]
ArrayTaps = tuple[Array, Array, Array]
Boxes = tuple[Array, Array, ArrayTaps, ArrayTaps]  # One level's rows, and the images and taps of all boxes.

# Sums may be reordered, which lets them vectorise; NaN and infinity keep their meaning.
_kernel = numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract"})
# With fewer output values per thread, starting the thread costs more than it saves.
_MIN_VALUES_PER_THREAD = 500_000
_TILE_SIZE = 16


def pool(maps: Sequence[Tensor], level: Tensor, image: Tensor, rows: Taps, columns: Taps) -> Tensor:
    """Pool K boxes from ``maps``, each ``(N, H, W, C)``, into ``(K, C, P, Q)``."""
    return _Pool.apply(level, image, *rows, *columns, *maps)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        image, rows, columns, boxes_by_level = _unpack_inputs(inputs)
        by_level = [(boxes, image, rows, columns) for boxes in boxes_by_level]
        maps = list(map(_to_channels_last, inputs[8:], by_level))
        ctx.save_for_backward(*inputs)
        out = np.empty((len(image), maps[0].shape[3], rows[0].shape[1], columns[0].shape[1]), maps[0].dtype)

        def gather(thread_index: int, thread_count: int) -> None:
            for features, boxes in zip(maps, boxes_by_level, strict=True):
                _gather(features, boxes[thread_index::thread_count].copy(), image, rows, columns, out)

        _run_in_threads(gather, out.size)
        return torch.from_numpy(out)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        grad = grad_out.contiguous().numpy()
        image, rows, columns, boxes_by_level = _unpack_inputs(inputs)
        needs_weight_grad = ctx.needs_input_grad[4]
        needs_map_grad = any(ctx.needs_input_grad[8:])
        grad_rows = np.zeros_like(rows[2])
        grad_columns = np.zeros_like(columns[2])
        by_level = [(boxes, image, rows, columns) for boxes in boxes_by_level]
        maps = list(map(_to_channels_last, inputs[8:], by_level)) if needs_weight_grad else []
        grad_maps = [np.empty(features.shape, grad.dtype) for features in inputs[8:] if needs_map_grad]

        def backpropagate(thread_index: int, thread_count: int) -> None:
            for level, boxes in enumerate(boxes_by_level):
                # One thread writes each image's map, which avoids races and keeps the result deterministic.
                thread_boxes = boxes[(image[boxes] + level) % thread_count == thread_index]
                if needs_map_grad:
                    # Not np.zeros: its pages are copied on first write, which stalls every other thread.
                    grad_maps[level][(thread_index - level) % thread_count :: thread_count].fill(0)
                    _scatter(grad, thread_boxes, image, rows, columns, grad_maps[level])
                if needs_weight_grad:
                    _add_weight_gradient(grad, maps[level], thread_boxes, image, rows, columns, grad_rows, grad_columns)

        _run_in_threads(backpropagate, grad.size)
        map_grads = map(_match_layout, grad_maps, inputs[8:], by_level) if needs_map_grad else [None] * len(by_level)
        return (
            None,
            None,
            None,
            None,
            torch.from_numpy(grad_rows),
            None,
            None,
            torch.from_numpy(grad_columns),
            *map_grads,
        )


def _unpack_inputs(inputs: Sequence[Tensor]) -> tuple[Array, ArrayTaps, ArrayTaps, list[Array]]:
    """Return the boxes' images, their row and column taps, and the boxes of each level."""
    level, image, *taps = (tensor.detach().contiguous().numpy() for tensor in inputs[:8])
    boxes_by_level = [np.flatnonzero(level == index) for index in range(len(inputs) - 8)]
    return image, (taps[0], taps[1], taps[2]), (taps[3], taps[4], taps[5]), boxes_by_level


def _to_channels_last(features: Tensor, boxes: Boxes) -> Array:
    """Return ``(N, H, W, C)`` features as a contiguous array, initialised at least under the boxes."""
    features = features.detach()
    if features.is_contiguous():
        return features.numpy()
    cells = np.empty(features.shape, boxes[2][2].dtype)
    _copy_layout(features.permute(0, 3, 1, 2).contiguous().numpy(), cells, boxes, to_planes=False)
    return cells


def _match_layout(grad: Array, features: Tensor, boxes: Boxes) -> Tensor:
    if features.is_contiguous():
        return torch.from_numpy(grad)
    planes = np.empty((len(grad), grad.shape[3], *grad.shape[1:3]), grad.dtype)
    _copy_layout(planes, grad, boxes, to_planes=True)
    return torch.from_numpy(planes).permute(0, 2, 3, 1)


def _copy_layout(planes: Array, cells: Array, boxes: Boxes, to_planes: bool) -> None:
    """Copy the cells under the boxes between ``(N, C, H, W)`` and ``(N, H, W, C)``."""
    covered = np.zeros(cells.shape[:3], bool)
    _mark_covered(*boxes, covered)

    def copy(thread_index: int, thread_count: int) -> None:
        for index in range(thread_index, len(cells), thread_count):
            pair = planes[index].reshape(planes.shape[1], -1), cells[index].reshape(-1, planes.shape[1])
            if to_planes:
                planes[index].fill(0)
            _copy_in_tiles(*pair, covered[index].ravel(), to_planes)

    _run_in_threads(copy, cells.size)


def _run_in_threads(work: Callable[[int, int], None], value_count: int) -> None:
    thread_count = min(torch.get_num_threads(), value_count // _MIN_VALUES_PER_THREAD)
    if thread_count <= 1:
        work(0, 1)
        return
    with ThreadPoolExecutor(thread_count - 1) as threads:
        workers = threads.map(work, range(1, thread_count), [thread_count] * (thread_count - 1))
        work(0, thread_count)
        list(workers)


@_kernel
def _gather(features: Array, boxes: Array, image: Array, rows: ArrayTaps, columns: ArrayTaps, out: Array) -> None:
    """For each row of bins, sum its rows of cells into one strip, and then the strip's cells into the bins."""
    top, row_count, row_weight = rows
    left, column_count, column_weight = columns
    _, height, width, channels = features.shape
    _, _, row_bins, column_bins = out.shape
    cells = features.reshape(-1)
    strip = np.empty(width * channels, out.dtype)
    bins = np.empty(row_bins * column_bins * channels, out.dtype)
    for k in boxes:
        bins[:] = 0
        start, stop = _get_span(left, column_count, k)
        for p in range(row_bins):
            strip[: (stop - start) * channels] = 0
            for t in range(row_count[k, p]):
                line = (image[k] * height + top[k, p] + t) * width
                _add_scaled(strip, 0, cells, line + start, stop - start, channels, row_weight[k, p, t])
            for q in range(column_bins):
                for u in range(column_count[k, q]):
                    strip_index = left[k, q] + u - start
                    _add_scaled(bins, p * column_bins + q, strip, strip_index, 1, channels, column_weight[k, q, u])
        _transpose(bins.reshape(-1, channels), out[k].reshape(channels, -1))


@_kernel
def _scatter(grad: Array, boxes: Array, image: Array, rows: ArrayTaps, columns: ArrayTaps, out: Array) -> None:
    """The transpose of :func:`_gather`."""
    top, row_count, row_weight = rows
    left, column_count, column_weight = columns
    _, height, width, channels = out.shape
    _, _, row_bins, column_bins = grad.shape
    cells = out.reshape(-1)
    strip = np.empty(width * channels, out.dtype)
    bins = np.empty(row_bins * column_bins * channels, out.dtype)
    for k in boxes:
        _transpose(grad[k].reshape(channels, -1), bins.reshape(-1, channels))
        start, stop = _get_span(left, column_count, k)
        for p in range(row_bins):
            strip[: (stop - start) * channels] = 0
            for q in range(column_bins):
                for u in range(column_count[k, q]):
                    strip_index = left[k, q] + u - start
                    _add_scaled(strip, strip_index, bins, p * column_bins + q, 1, channels, column_weight[k, q, u])
            for t in range(row_count[k, p]):
                line = (image[k] * height + top[k, p] + t) * width
                _add_scaled(cells, line + start, strip, 0, stop - start, channels, row_weight[k, p, t])


@_kernel
def _add_weight_gradient(
    grad: Array,
    features: Array,
    boxes: Array,
    image: Array,
    rows: ArrayTaps,
    columns: ArrayTaps,
    grad_rows: Array,
    grad_columns: Array,
) -> None:
    top, row_count, row_weight = rows
    left, column_count, column_weight = columns
    _, channels, row_bins, column_bins = grad.shape
    bins = np.empty((row_bins * column_bins, channels), grad.dtype)
    for k in boxes:
        _transpose(grad[k].reshape(channels, -1), bins)
        for p in range(row_bins):
            for t in range(row_count[k, p]):
                line = features[image[k], top[k, p] + t]
                for q in range(column_bins):
                    for u in range(column_count[k, q]):
                        product = _dot(bins[p * column_bins + q], line[left[k, q] + u])
                        grad_rows[k, p, t] += product * column_weight[k, q, u]
                        grad_columns[k, q, u] += product * row_weight[k, p, t]


@numba.njit(inline="always")
def _get_span(first: Array, tap_count: Array, k: int) -> tuple[int, int]:
    """Return the range of cells that a box's bins touch along one axis."""
    start = first[k, 0]
    stop = start
    for index in range(first.shape[1]):
        if tap_count[k, index]:
            start = min(start, first[k, index])
            stop = max(stop, first[k, index] + tap_count[k, index])
    return start, stop


@numba.njit(inline="always")
def _add_scaled(
    total: Array, target_start: int, values: Array, start: int, cells: int, channels: int, weight: float
) -> None:
    """Add ``weight`` times a range of cells to ``total``. Unsigned indices avoid Numba's negative-index check."""
    target = np.uint64(target_start * channels)
    source = np.uint64(start * channels)
    for c in range(np.uint64(cells * channels)):
        total[target + c] += weight * values[source + c]


@numba.njit(inline="always")
def _dot(a: Array, b: Array) -> Any:
    total = a.dtype.type(0)
    for c in range(len(a)):
        total += a[c] * b[c]
    return total


@numba.njit(inline="always")
def _transpose(source: Array, target: Array) -> None:
    for i in range(target.shape[0]):
        for j in range(target.shape[1]):
            target[i, j] = source[j, i]


@_kernel
def _mark_covered(boxes: Array, image: Array, rows: ArrayTaps, columns: ArrayTaps, covered: Array) -> None:
    for k in boxes:
        top, bottom = _get_span(rows[0], rows[1], k)
        left, right = _get_span(columns[0], columns[1], k)
        covered[image[k], top:bottom, left:right] = True


@_kernel
def _copy_in_tiles(planes: Array, cells: Array, covered: Array, to_planes: bool) -> None:
    count, channels = cells.shape
    for start in range(0, count, _TILE_SIZE):
        first = np.uint64(start)
        last = np.uint64(min(start + _TILE_SIZE, count))
        if not covered[first:last].any():
            continue
        if to_planes:  # Both branches write sequentially.
            for c in range(np.uint64(channels)):
                for i in range(first, last):
                    planes[c, i] = cells[i, c]
        else:
            for i in range(first, last):
                for c in range(np.uint64(channels)):
                    cells[i, c] = planes[c, i]
