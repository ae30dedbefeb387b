"""A small convolutional network that predicts, for a window, its object's edges and whether it has an object.

Shapes: N windows of G x G cells; B positions of an edge, in sides of the window's box from its low corner.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, gelu, normalize, pad

from ....features.pyramid import get_compute_dtype
from ....features.windows import CONTEXT_SCALE, GRID_SIZE, PIXELS_PER_CELL, Windows
from ...box_ops import compute_edge_scales
from ...statistics.cross_validation import FOLD_COUNT
from .config import TrainingConfig
from .layers import FoldConvolution, FoldLinear

POSITION_COUNT = GRID_SIZE * PIXELS_PER_CELL
PATCH_SIZE = PIXELS_PER_CELL + 2
KERNEL_STD = CONTEXT_SCALE / POSITION_COUNT / 2


class EdgeDistribution(NamedTuple):
    """``(N, 4, B)`` log probabilities of the edges' positions, and an ``(N,)`` objectness logit."""

    log_probabilities: Tensor
    objectness: Tensor

    @property
    def positions(self) -> Tensor:
        steps = torch.arange(POSITION_COUNT, device=self.objectness.device) + 0.5
        return 0.5 + CONTEXT_SCALE * (steps / POSITION_COUNT - 0.5)

    def flip_horizontally(self) -> "EdgeDistribution":
        left, top, right, bottom = self.log_probabilities.unbind(1)
        return EdgeDistribution(torch.stack([right.flip(1), top, left.flip(1), bottom], 1), self.objectness)

    def compute_moments(self) -> tuple[Tensor, Tensor]:
        """Return each edge's ``(N, 4)`` mean and variance."""
        probabilities = self.log_probabilities.exp()
        mean = probabilities @ self.positions
        return mean, (probabilities @ self.positions**2 - mean**2).relu() + KERNEL_STD**2

    def compute_log_likelihood(self, edges: Tensor, outlier_fraction: float) -> Tensor:
        """Return the ``(N, 4)`` log density of ``edges``, of which ``outlier_fraction`` are uniform in the window."""
        kernel = (-(((edges[..., None] - self.positions) / KERNEL_STD) ** 2) / 2).exp()
        density = (self.log_probabilities.exp() * (kernel / (KERNEL_STD * math.sqrt(2 * math.pi)))).sum(-1)
        return ((1 - outlier_fraction) * density + outlier_fraction / CONTEXT_SCALE).log()


class RefinementNetwork(nn.Module):
    """One network for each fold. They share no parameter."""

    def __init__(self, channels: int, config: TrainingConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        stem_size = hidden_size // 2
        self.dropout = config.dropout
        self.projection = FoldLinear(channels, hidden_size)
        self.stem = FoldLinear(3 * PATCH_SIZE**2, stem_size)
        self.input_layer = FoldLinear(2 * hidden_size + stem_size + 2, hidden_size)
        self.position_embedding = nn.Parameter(torch.zeros(FOLD_COUNT, 1, GRID_SIZE, GRID_SIZE, hidden_size))
        self.convolutions = nn.ModuleList(FoldConvolution(hidden_size, dilation) for dilation in (1, 2, 1))
        self.edge_head = FoldLinear(hidden_size, 4 * PIXELS_PER_CELL)
        self.objectness_head = FoldLinear(2 * hidden_size, 1)
        box_edges = torch.tensor([[0.25], [0.25], [0.75], [0.75]])
        prior = -(((torch.linspace(0, 1, POSITION_COUNT) - box_edges) / 0.2) ** 2)
        self.edge_prior = nn.Parameter(prior.repeat(FOLD_COUNT, 1, 1, 1))

    def list_hidden_weights(self) -> list[Tensor]:
        return [layer.weight for layer in (self.projection, self.stem, self.input_layer, *self.convolutions)]

    def forward(self, windows: Windows, folds: slice, flip: bool = False) -> EdgeDistribution:
        """Run each of the ``folds`` on an equal, contiguous part of the ``windows``.

        With ``flip``, run on the mirror images and flip the result back.
        """
        dtype = get_compute_dtype(windows.features.device)
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            inputs = self._embed_cells(windows, folds, flip, dtype)
            # A grouped convolution takes the folds side by side in the channels.
            hidden = inputs.movedim(0, 3).flatten(3).permute(0, 3, 1, 2)
            for convolution in self.convolutions:
                hidden = hidden + convolution(gelu(hidden), folds)
            hidden = gelu(hidden).permute(0, 2, 3, 1).unflatten(3, (len(inputs), -1)).movedim(3, 0).contiguous()
            cell_logits = self.edge_head(hidden, folds).float().unflatten(-1, (2, 2, PIXELS_PER_CELL))
            pooled = torch.cat([hidden.mean((2, 3)), _pool_centre(hidden).flatten(2)], -1)
            objectness = self.objectness_head(pooled, folds).float().flatten()
        # Columns of cells are pooled for the left and right edges, and rows for the top and bottom.
        logits = torch.stack([part.logsumexp(2 + axis) for axis, part in enumerate(cell_logits.unbind(-2))], -2)
        logits = logits.movedim(2, -2).flatten(-2).flatten(2, 3) + self.edge_prior[folds]
        output = EdgeDistribution(logits.flatten(0, 1).log_softmax(-1), objectness)
        return output.flip_horizontally() if flip else output

    def _embed_cells(self, windows: Windows, folds: slice, flip: bool, dtype: torch.dtype) -> Tensor:
        """Combine each cell's features, its pixels and its similarity to the centre into ``(folds, N, G, G, C)``."""
        weight = self.projection.weight[folds, None]
        features, pixels, is_inside = (column.unflatten(0, (len(weight), -1)) for column in windows)
        features = features.to(dtype)
        centre = normalize(_pool_centre(features)[:, :, 0], dim=-1)
        # Dropout on the weights equals dropout on the features, which are larger.
        weight = torch.cat([weight.expand(-1, centre.shape[1], -1, -1).to(dtype), centre], 2)
        weight = weight * dropout(torch.ones_like(centre), self.dropout, self.training)
        projected = (features.flatten(2, 3) @ weight.mT).unflatten(2, (GRID_SIZE, GRID_SIZE))
        if flip:
            projected, pixels, is_inside = (tensor.flip(3) for tensor in (projected, pixels, is_inside))
        projected, similarity = projected.tensor_split([-1], -1)
        projected = projected + self.projection.bias[folds, None, None, None].to(dtype)
        similarity = similarity.detach()
        inputs = (
            projected,
            projected * _pool_centre(projected),
            self.stem(_extract_patches(pixels.to(dtype) / 48), folds).abs(),
            3 * similarity / similarity.amax((2, 3), keepdim=True).clamp(min=1),
            is_inside[..., None],
        )
        hidden = self.input_layer(torch.cat([tensor.to(dtype) for tensor in inputs], -1), folds)
        return hidden + self.position_embedding[folds].to(dtype)


def encode_edges(boxes: Tensor, anchors: Tensor) -> Tensor:
    """Express ``boxes`` as positions in the windows around ``anchors``."""
    return (boxes - anchors[:, :2].tile(2)) / compute_edge_scales(anchors)


def _extract_patches(pixels: Tensor) -> Tensor:
    """Return each cell's pixels and a margin of one, as their contrast with the window's centre."""
    contrast = pad(pixels - _pool_centre(pixels), (0, 0, 1, 1, 1, 1)).flatten(-2)
    rows = contrast.unfold(3, 3 * PATCH_SIZE, 3 * PIXELS_PER_CELL)
    return rows.unfold(2, PATCH_SIZE, PIXELS_PER_CELL).mT.flatten(-2)


def _pool_centre(cells: Tensor) -> Tensor:
    """Average the central third of ``(..., G, G, C)`` cells."""
    low, high = (thirds * cells.shape[-2] // 3 for thirds in (1, 2))
    return cells[..., low:high, low:high, :].mean((-3, -2), keepdim=True)
