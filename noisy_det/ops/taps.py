"""The integral behind PrRoIPool, along one axis.

Bilinear interpolation puts a unit hat function on each cell, so a bin's mean is a weighted sum of cells whose
weights factor into one for the row and one for the column. Box gradients flow through these weights alone.

Shapes: K boxes, P bins along the axis, T cells that a bin may touch.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Taps(NamedTuple):
    """Bin ``p`` of box ``k`` gives ``weight[k, p, t]`` to cell ``first[k, p] + t``, for ``t < tap_count[k, p]``."""

    first: Tensor
    tap_count: Tensor
    weight: Tensor


def compute_axis_taps(start: Tensor, end: Tensor, size: Tensor, bins: int) -> Taps:
    """Split each span ``start..end`` (K, in cells) into equal bins over an axis of ``size`` (K) cells."""
    width = ((end - start) / bins)[:, None]
    edges = start[:, None] + width * torch.arange(bins + 1, device=start.device)
    low = edges[:, :-1]
    high = edges[:, 1:]

    size = size[:, None]
    first = low.floor().long().clamp(min=0).minimum(size - 1)
    stop = (high.ceil().long() + 1).minimum(size)
    tap_count = (stop - first).clamp(min=0) * (high > low)
    offset = torch.arange(max(int(tap_count.max()), 1) if len(tap_count) else 1, device=start.device)

    cell = first[..., None] + offset
    area = _integrate_hat(high[..., None] - cell) - _integrate_hat(low[..., None] - cell)
    length = torch.where(high > low, high - low, 1)
    return Taps(first, tap_count, area / length[..., None] * (offset < tap_count[..., None]))


def _integrate_hat(t: Tensor) -> Tensor:
    """Integrate ``max(0, 1 - |u|)`` from 0 to t, in a form whose autograd derivative is also right at -1, 0 and 1."""
    t = t.clamp(-1, 1)
    return t - t * t.abs() / 2
