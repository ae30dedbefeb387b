"""Layers with separate parameters for each fold, so that one pass trains all folds.

A layer's ``folds`` argument selects F of them.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from ...statistics.cross_validation import FOLD_COUNT


class _FoldLayer(nn.Module):
    def __init__(self, input_size: int, output_size: int) -> None:
        super().__init__()
        bound = input_size**-0.5
        self.weight = nn.Parameter(torch.empty(FOLD_COUNT, output_size, input_size).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(FOLD_COUNT, output_size))


class FoldLinear(_FoldLayer):
    def forward(self, inputs: Tensor, folds: slice | Tensor) -> Tensor:
        """Map ``(F, ..., input_size)`` to ``(F, ..., output_size)``."""
        outputs = torch.baddbmm(self.bias[folds][:, None], inputs.flatten(1, -2), self.weight[folds].mT)
        return outputs.unflatten(1, inputs.shape[1:-1])


class FoldConvolution(_FoldLayer):
    """A 3 x 3 convolution that keeps the shape of ``(N, F * channels, H, W)`` maps."""

    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__(9 * channels, channels)
        self.dilation = dilation

    def forward(self, maps: Tensor, folds: slice) -> Tensor:
        weight = self.weight[folds]
        kernels = weight.flatten(0, 1).unflatten(1, (3, 3, -1)).permute(0, 3, 1, 2)
        bias = self.bias[folds].flatten()
        return conv2d(maps, kernels, bias, padding=self.dilation, dilation=self.dilation, groups=len(weight))
