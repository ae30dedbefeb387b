"""PrRoIPool's Triton kernels. One program handles one RoI, one block of channels and one block of bins.

Pooling an RoI is a matrix product: weights (bins x cells under the RoI) times features (cells x channels). The weights
are those of ``taps.py``, and are computed in registers. Each cell is read once in the forward pass and receives one
atomic addition in the backward pass, however many bins it belongs to.

``maps``, ``heights``, ``widths`` and ``scales`` are tuples with one element for each level. The sizes are floats,
because Triton would compile again for every combination of integers that are divisible by 16.
"""

import triton
import triton.language as tl

# Three TF32 products on the tensor cores are as accurate as one float32 product.
PRECISION = tl.constexpr("tf32x3")
ROI_COLUMNS = tl.constexpr(5)
FORWARD_CONFIG = {"BLOCK_CHANNELS": 64, "BLOCK_BINS": 64, "BLOCK_CELLS": 32, "num_warps": 4, "num_stages": 2}
BACKWARD_CONFIG = {"BLOCK_CHANNELS": 64, "BLOCK_BINS": 64, "BLOCK_CELLS": 64, "num_warps": 4, "num_stages": 1}


@triton.jit(do_not_specialize=["image_count"])
def forward_kernel(
    maps,
    heights,
    widths,
    scales,
    rois,
    levels,
    output,
    image_count,
    shift,
    CHANNELS: tl.constexpr,
    ROW_BINS: tl.constexpr,
    COLUMN_BINS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
    BLOCK_CELLS: tl.constexpr,
):
    level, image, is_valid = _load_indices(rois, levels, image_count, len(maps))
    height = _select_level(heights, level)
    width = _select_level(widths, level)
    x1, y1, x2, y2 = _load_box(rois, _select_level(scales, level), shift)
    top, row_count = _compute_span(y1, y2, height)
    left, column_count = _compute_span(x1, x2, width)
    column_count += column_count % 2
    cell_count = tl.where(is_valid, row_count * column_count, 0)
    channel = _get_block_indices(1, BLOCK_CHANNELS)[None, :]
    bin_index = _get_block_indices(2, BLOCK_BINS)[:, None]
    features = _select_level(maps, level)

    pooled = tl.zeros((BLOCK_BINS, BLOCK_CHANNELS), tl.float32)
    for start in range(0, cell_count, BLOCK_CELLS):
        y, x, is_inside = _compute_cells(start, top, left, row_count, column_count, width, BLOCK_CELLS)
        offsets = _compute_offsets(image, channel, y, x, height, width, CHANNELS, CHANNELS_LAST)
        values = tl.load(features + offsets, (channel < CHANNELS) & is_inside[:, None], other=0)
        row_weight, _, _ = _compute_weights(y1, y2, bin_index // COLUMN_BINS, ROW_BINS, y[None, :])
        column_weight, _, _ = _compute_weights(x1, x2, bin_index % COLUMN_BINS, COLUMN_BINS, x[None, :])
        pooled = tl.dot(row_weight * column_weight, values.to(tl.float32), pooled, input_precision=PRECISION)

    output_offsets, output_mask = _locate_output(channel, bin_index, CHANNELS, ROW_BINS * COLUMN_BINS)
    tl.store(output + output_offsets, tl.where(is_valid, pooled, float("nan")), output_mask)


@triton.jit(do_not_specialize=["image_count"])
def backward_kernel(
    maps,
    heights,
    widths,
    scales,
    rois,
    levels,
    grad_output,
    image_count,
    shift,
    grad_maps,
    grad_rois,
    CHANNELS: tl.constexpr,
    ROW_BINS: tl.constexpr,
    COLUMN_BINS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
    BLOCK_CELLS: tl.constexpr,
):
    """Add the gradients to the float32 buffers ``grad_maps`` and ``grad_rois``. Either may be ``None``."""
    level, image, is_valid = _load_indices(rois, levels, image_count, len(maps))
    height = _select_level(heights, level)
    width = _select_level(widths, level)
    scale = _select_level(scales, level)
    x1, y1, x2, y2 = _load_box(rois, scale, shift)
    top, row_count = _compute_span(y1, y2, height)
    left, column_count = _compute_span(x1, x2, width)
    column_count += column_count % 2
    cell_count = tl.where(is_valid, row_count * column_count, 0)
    channel = _get_block_indices(1, BLOCK_CHANNELS)[None, :]
    bin_index = _get_block_indices(2, BLOCK_BINS)
    output_offsets, output_mask = _locate_output(channel, bin_index[:, None], CHANNELS, ROW_BINS * COLUMN_BINS)
    grad = tl.load(grad_output + output_offsets, output_mask, other=0).to(tl.float32)

    grad_x1 = tl.zeros((BLOCK_CELLS,), tl.float32)
    grad_y1 = tl.zeros((BLOCK_CELLS,), tl.float32)
    grad_x2 = tl.zeros((BLOCK_CELLS,), tl.float32)
    grad_y2 = tl.zeros((BLOCK_CELLS,), tl.float32)
    for start in range(0, cell_count, BLOCK_CELLS):
        y, x, is_inside = _compute_cells(start, top, left, row_count, column_count, width, BLOCK_CELLS)
        offsets = _compute_offsets(image, channel, y, x, height, width, CHANNELS, CHANNELS_LAST)
        mask = (channel < CHANNELS) & is_inside[:, None]
        row_weight, d_y1, d_y2 = _compute_weights(y1, y2, bin_index // COLUMN_BINS, ROW_BINS, y[:, None])
        column_weight, d_x1, d_x2 = _compute_weights(x1, x2, bin_index % COLUMN_BINS, COLUMN_BINS, x[:, None])
        if grad_maps is not None:
            grad_values = tl.dot(row_weight * column_weight, grad, input_precision=PRECISION)
            tl.atomic_add(_select_level(grad_maps, level) + offsets, grad_values, mask, sem="relaxed")
        if grad_rois is not None:
            values = tl.load(_select_level(maps, level) + offsets, mask, other=0).to(tl.float32)
            grad_weight = tl.dot(values, tl.trans(grad), input_precision=PRECISION)
            grad_x1 += tl.sum(grad_weight * row_weight * d_x1, 1)
            grad_y1 += tl.sum(grad_weight * column_weight * d_y1, 1)
            grad_x2 += tl.sum(grad_weight * row_weight * d_x2, 1)
            grad_y2 += tl.sum(grad_weight * column_weight * d_y2, 1)

    if grad_rois is not None:
        grad_box = grad_rois + tl.program_id(0) * ROI_COLUMNS + 1
        grad_coordinates = grad_x1, grad_y1, grad_x2, grad_y2
        for index in tl.static_range(4):
            tl.atomic_add(grad_box + index, scale * tl.sum(grad_coordinates[index]), sem="relaxed")


@triton.jit
def _get_block_indices(AXIS: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    return tl.program_id(AXIS) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)


@triton.jit
def _select_level(values, level):
    """Return ``values[level]``. Triton indexes a tuple only with a constant."""
    selected = values[0]
    for index in tl.static_range(len(values)):
        selected = tl.where(level == index, values[index], selected)
    return selected


@triton.jit
def _load_indices(rois, levels, image_count, LEVEL_COUNT: tl.constexpr):
    """Return the level and image of this program's RoI, and whether both are in range."""
    level = tl.load(levels + tl.program_id(0))
    image = tl.load(rois + tl.program_id(0) * ROI_COLUMNS)
    return level, image.to(tl.int64), (level >= 0) & (level < LEVEL_COUNT) & (image >= 0) & (image < image_count)


@triton.jit
def _load_box(rois, scale, shift):
    """Return x1, y1, x2 and y2 of this program's RoI, in cells."""
    box = rois + tl.program_id(0) * ROI_COLUMNS + 1
    x1 = tl.load(box) * scale - shift
    y1 = tl.load(box + 1) * scale - shift
    x2 = tl.load(box + 2) * scale - shift
    y2 = tl.load(box + 3) * scale - shift
    return x1, y1, x2, y2


@triton.jit
def _compute_span(start, end, size):
    """Return the first cell and the number of cells that ``start..end`` touches: 0 if it is empty or not finite."""
    first = tl.minimum(tl.maximum(tl.floor(start), 0), size)
    stop = tl.minimum(tl.maximum(tl.ceil(end) + 1, 0), size)
    has_length = (end > start) & (end - start < float("inf"))
    return tl.where(has_length, first, 0).to(tl.int32), tl.where(has_length, stop - first, 0).to(tl.int32)


@triton.jit
def _compute_cells(start, top, left, row_count, column_count, width, BLOCK_CELLS: tl.constexpr):
    """Return the row, column and validity of an RoI's cells from index ``start`` on, in row-major order."""
    cell = start + tl.arange(0, BLOCK_CELLS)
    row = cell // column_count
    x = left + cell % column_count
    return top + row, x, (row < row_count) & (x < width.to(tl.int32))


@triton.jit
def _compute_offsets(image, channel, y, x, height, width, CHANNELS: tl.constexpr, CHANNELS_LAST: tl.constexpr):
    """Return the element offsets of cells in a contiguous or channels-last feature map."""
    area = height.to(tl.int64) * width.to(tl.int64)
    # `column_count` is even, so cells are adjacent in pairs. The hint makes a warp run along rows, which coalesces.
    cell = tl.max_contiguous(y * width.to(tl.int32) + x, 2)[:, None]
    return (image * area + cell) * CHANNELS + channel if CHANNELS_LAST else (image * CHANNELS + channel) * area + cell


@triton.jit
def _locate_output(channel, bin_index, CHANNELS: tl.constexpr, BIN_COUNT: tl.constexpr):
    """Return the element offsets and the mask of this program's block in the contiguous output."""
    offsets = (tl.program_id(0).to(tl.int64) * CHANNELS + channel) * BIN_COUNT + bin_index
    return offsets, (channel < CHANNELS) & (bin_index < BIN_COUNT)


@triton.jit
def _compute_weights(start, end, bin_index, BIN_COUNT: tl.constexpr, cell):
    """Return each cell's weight in each bin along one axis, and its derivatives by ``start`` and by ``end``."""
    bin_size = (end - start) / BIN_COUNT
    low = start + bin_size * bin_index
    high = start + bin_size * (bin_index + 1)
    inverse_length = tl.where(high > low, 1 / (high - low), 0)
    low_integral, low_value = _integrate_hat(low - cell)
    high_integral, high_value = _integrate_hat(high - cell)
    weight = (high_integral - low_integral) * inverse_length
    d_low = (weight - low_value) * inverse_length
    d_high = (high_value - weight) * inverse_length
    d_end = d_low * (bin_index / BIN_COUNT) + d_high * ((bin_index + 1) / BIN_COUNT)
    return weight, d_low + d_high - d_end, d_end


@triton.jit
def _integrate_hat(t):
    """Return the integral of ``max(0, 1 - |u|)`` from 0 to ``t``, and the integrand at ``t``."""
    t = tl.minimum(tl.maximum(t, -1), 1)
    return t - 0.5 * t * tl.abs(t), 1 - tl.abs(t)
