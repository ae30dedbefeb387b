"""Synthetic mask errors, whose correction is known. The family is wide, since real errors have no single shape."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.random import Generator
from PIL import Image

from ...data.masks.encoding import Array, Region, Size
from .config import SyntheticErrorConfig
from .mask_ops import compute_signed_distance

FIELD_SHAPE = (5, 5)


def synthesize_mask_error(
    region: Region, others: Sequence[Region], image_size: Size, rng: Generator, config: SyntheticErrorConfig
) -> Region | None:
    """Return a clearly worse mask, or ``None`` if the object is too small to have one."""
    merge = partial(_merge_neighbour, others=others)
    operations: list[Callable[..., Region]] = [*[_shift_mask] * 2, _scale_mask, *[_deform_mask] * 5, merge]
    for _ in range(config.max_attempts):
        operation = operations[rng.integers(len(operations))]
        damaged = operation(region, rng, config).crop_to((0, 0, *image_size))
        if damaged.area and damaged.compute_iou(region) <= config.max_iou:
            return damaged
    return None


def draw_hint(source: Region, damaged: Region, rng: Generator, config: SyntheticErrorConfig) -> Array | None:
    """Return the source's box, exact or jittered, to stand for a box that did not follow the damaged mask."""
    hint = source.box + rng.normal(0, rng.choice([0, config.hint_std]), 4) * np.tile(source.pixels.shape[::-1], 2)
    return hint if rng.random() < config.hint_probability and not damaged.matches_box(hint) else None


def _shift_mask(region: Region, rng: Generator, config: SyntheticErrorConfig) -> Region:
    lengths = rng.choice([region.pixels.shape[::-1], [region.area**0.5] * 2])
    shift_x, shift_y = (rng.normal(0, config.affine_std, 2) * lengths).round().astype(int).tolist()
    return Region(region.pixels, region.left + shift_x, region.top + shift_y)


def _scale_mask(region: Region, rng: Generator, config: SyntheticErrorConfig) -> Region:
    """Scale each axis of the mask about a random point of its box."""
    sides = np.array(region.pixels.shape[::-1])
    new_sides = (sides * np.exp(rng.normal(0, config.affine_std, 2))).round().clip(1).astype(int)
    resized = Image.fromarray(region.pixels).resize(new_sides.tolist())
    origin = region.box[:2] + (sides - new_sides) * rng.random(2)
    return Region.from_pixels(np.asarray(resized), *origin.round().astype(int).tolist())


def _deform_mask(region: Region, rng: Generator, config: SyntheticErrorConfig) -> Region:
    """Shrink or grow the mask to a level set of its signed distance plus a random field.

    A weak field erodes or dilates the whole contour, and a strong one removes or adds a part.
    """
    margin = int(0.7 * region.area**0.5) + 2
    pixels = np.pad(region.pixels, margin)
    shape = (np.array(pixels.shape) * min(config.grid_size / max(pixels.shape), 1)).round().clip(2).astype(int)
    coverage = _resize_plane(pixels, shape)
    inside = coverage > coverage.max() / 2
    field = _draw_log_uniform(config.field_amplitude, rng) * _draw_random_field(shape, rng)
    level = compute_signed_distance(inside) / inside.sum() ** 0.5 + field
    area_ratio = _draw_log_uniform(config.area_ratio, rng)
    if area_ratio < 1:
        pixels &= _resize_plane(level, pixels.shape) < np.quantile(level[inside], area_ratio)
    else:
        fraction = min((area_ratio - 1) * inside.sum() / (~inside).sum(), 1)
        pixels |= _resize_plane(level, pixels.shape) < np.quantile(level[~inside], fraction)
    return Region.from_pixels(pixels, region.left - margin, region.top - margin)


def _merge_neighbour(region: Region, rng: Generator, config: SyntheticErrorConfig, others: Sequence[Region]) -> Region:
    """Merge the mask with another that reaches into its box, or with that box."""
    neighbours = [other for other in others if other.area < 2 * region.area and other.read_window(region.box).any()]
    neighbours.append(region._replace(pixels=np.ones_like(region.pixels)))
    other = neighbours[rng.integers(len(neighbours))]
    window = [*np.minimum(other.box, region.box)[:2].tolist(), *np.maximum(other.box, region.box)[2:].tolist()]
    return Region(region.read_window(window) | other.read_window(window), *window[:2])


def _draw_log_uniform(bounds: tuple[float, float], rng: Generator) -> float:
    return float(np.exp(rng.uniform(*np.log(bounds))))


def _draw_random_field(shape: Array, rng: Generator) -> Array:
    """Return a random mixture of a linear ramp and low-frequency noise, with unit variance."""
    ramp = np.tensordot(rng.normal(size=2), np.indices(FIELD_SHAPE), 1)
    field = ramp + rng.exponential() * rng.normal(size=FIELD_SHAPE)
    return _resize_plane((field - field.mean()) / field.std(), shape)


def _resize_plane(values: Array, shape: Sequence[int] | Array) -> Array:
    height, width = map(int, shape)
    return np.asarray(Image.fromarray(values.astype(np.float32)).resize((width, height), Image.Resampling.BILINEAR))
