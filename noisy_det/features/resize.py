"""Resampling filters that neither Pillow nor torch has."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from ..data.records import Array

FIXED_POINT_ONE = 1 << 11  # As in OpenCV.
LANCZOS_LOBES = 5


def compute_resized_size(size: Sequence[float], long_side: int) -> tuple[int, int]:
    """Scale a width and height so that the longer is ``long_side``, rounding as mmcv does."""
    width, height = (max(int(side * (long_side / max(size)) + 0.5), 1) for side in size)
    return width, height


def resize_image(pixels: Array, size: Sequence[int]) -> Array:
    """Resize ``(H, W, C)`` bytes bilinearly to the width and height ``size``, with exactly OpenCV's result.

    Features are cached by their pixels, and mmdet's pipelines resize with OpenCV. Equal bytes give equal cache keys.
    """
    height, width, channels = pixels.shape
    rows, row_weights = _compute_taps(height, size[1], clamp_weights=False)
    columns, column_weights = _compute_taps(width, size[0], clamp_weights=True)
    # Whole rows with interleaved channels keep NumPy's inner loops long.
    columns = (columns[..., None] * channels + np.arange(channels)).reshape(2, -1)
    left, right = column_weights.repeat(channels, 1)
    total = np.int32(2)
    for row, weight in zip(rows, row_weights, strict=True):
        lines = pixels[row].reshape(len(row), -1)
        horizontal = (lines.take(columns[0], 1) * left + lines.take(columns[1], 1) * right) >> 4
        total = total + (horizontal * weight[:, None] >> 16)
    return np.asarray(total >> 2, np.uint8).reshape(size[1], size[0], channels)


def _compute_taps(input_size: int, output_size: int, clamp_weights: bool) -> tuple[Array, Array]:
    """Return the ``(2, output_size)`` neighbours of each output pixel along one axis, and their weights."""
    position = ((np.arange(output_size) + 0.5) * (1 / (output_size / input_size)) - 0.5).astype(np.float32)
    first = np.floor(position)
    fraction = position - first
    if clamp_weights:
        fraction[(first < 0) | (first >= input_size - 1)] = 0
    neighbours = np.stack([first, first + 1]).clip(0, input_size - 1).astype(int)
    return neighbours, np.rint(np.stack([1 - fraction, fraction]) * FIXED_POINT_ONE).astype(np.int32)


def enlarge_image(pixels: Array, side: int) -> Array:
    """Enlarge ``(H, W, C)`` bytes to ``(C, side, side)`` with a Lanczos filter that is sharper than Pillow's."""
    vertical, horizontal = (_compute_lanczos_weights(length, side) for length in pixels.shape[:2])
    enlarged = vertical @ np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32) @ horizontal.T
    return enlarged.round().clip(0, 255).astype(np.uint8)


@cache
def _compute_lanczos_weights(input_size: int, output_size: int) -> Array:
    positions = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    distances = positions[:, None] - np.arange(input_size)
    weights = np.sinc(distances) * np.sinc(distances / LANCZOS_LOBES) * (np.abs(distances) < LANCZOS_LOBES)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)
