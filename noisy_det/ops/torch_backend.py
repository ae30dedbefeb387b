"""Apply pooling taps on any device: all levels and boxes in one ``embedding_bag``."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .taps import Taps


def pool(maps: Sequence[Tensor], level: Tensor, image: Tensor, rows: Taps, columns: Taps) -> Tensor:
    """Pool K boxes from ``maps``, each ``(N, H, W, C)``, into ``(K, C, P, Q)``."""
    tables = [features.contiguous().flatten(0, 2) for features in maps]
    table = torch.cat(tables) if len(tables) > 1 else tables[0]
    layout = level.new_tensor(
        [[len(cells), *features.shape[1:3]] for cells, features in zip(tables, maps, strict=True)]
    )
    level_start = (layout[:, 0].cumsum(0) - layout[:, 0])[level]
    height, width = layout[level, 1:].unbind(1)

    # List only the taps in use: padding every bin to the largest would make all boxes as slow as the longest.
    taps = (rows.tap_count[:, :, None] * columns.tap_count[:, None, :]).flatten()
    offsets = taps.cumsum(0) - taps
    bag = torch.repeat_interleave(taps)
    row_bins = rows.tap_count.shape[1]
    column_bins = columns.tap_count.shape[1]
    box = bag // (row_bins * column_bins)
    p = bag // column_bins % row_bins
    q = bag % column_bins
    tap = torch.arange(len(bag), device=bag.device) - offsets[bag]
    column_taps = columns.tap_count[box, q]
    t = tap // column_taps
    u = tap % column_taps

    image_start = level_start + image * height * width
    cell = image_start[box] + (rows.first[box, p] + t) * width[box] + columns.first[box, q] + u
    weight = rows.weight[box, p, t] * columns.weight[box, q, u]
    if weight.requires_grad and not table.requires_grad:
        table = table.detach().requires_grad_()  # torch 2.1 cannot differentiate the weights otherwise.
    pooled = torch.nn.functional.embedding_bag(cell, table, offsets, mode="sum", per_sample_weights=weight)
    return pooled.view(len(level), row_bins, column_bins, table.shape[1]).permute(0, 3, 1, 2).contiguous()
