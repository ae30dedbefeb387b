"""A convolution whose backward pass visits only the cells that have a gradient.

An RPN's loss reads a few hundred anchors out of a hundred thousand, yet the usual backward pass costs twice the dense
forward one. Shapes: N images of H x W cells; C input and D output channels; P cells with a gradient; K kernel cells.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import conv2d

MAX_SPARSE_FRACTION = 0.1  # If more of the cells have a gradient, the dense backward pass is faster.


class SparseGradientConv2d(nn.Conv2d):
    """Equivalent to ``nn.Conv2d``. The sparse path is CPU only, because counting the cells would synchronise a GPU."""

    @classmethod
    def replace_in(cls, module: nn.Module) -> None:
        """Replace each ``nn.Conv2d`` in ``module`` that preserves the spatial size, keeping its parameters."""
        for name, child in module.named_children():
            if type(child) is nn.Conv2d and _preserves_size(child):
                side = child.kernel_size[0]
                replacement = cls(child.in_channels, child.out_channels, side, padding=side // 2, device="meta")
                replacement.weight = child.weight
                replacement.bias = child.bias
                setattr(module, name, replacement)
            else:
                cls.replace_in(child)

    def forward(self, features: Tensor) -> Tensor:
        if self.training and torch.is_grad_enabled() and features.device.type == "cpu":
            return _Convolve.apply(features, self.weight, self.bias)
        return super().forward(features)


def _preserves_size(conv: nn.Conv2d) -> bool:
    side = 2 * conv.padding[0] + 1 if isinstance(conv.padding, tuple) else 0
    settings = conv.kernel_size, conv.padding[1:], conv.stride, conv.dilation, conv.groups, conv.padding_mode
    return settings == ((side, side), (side // 2,), (1, 1), (1, 1), 1, "zeros")


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(features, weight)
        return conv2d(features, weight, bias, padding=weight.shape[2] // 2)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        features, weight = (tensor.to(grad.dtype) for tensor in ctx.saved_tensors)  # The autocast dtype, if enabled.
        batch_size, channels, height, width = features.shape
        radius = weight.shape[2] // 2
        image, y, x = ((grad.amax(1) != 0) | (grad.amin(1) != 0)).nonzero(as_tuple=True)
        if len(image) > MAX_SPARSE_FRACTION * batch_size * height * width:
            settings = [len(weight)], [1, 1], [radius] * 2, [1, 1], False, [0, 0], 1, ctx.needs_input_grad
            return torch.ops.aten.convolution_backward(grad, features, weight, *settings)

        steps = torch.arange(-radius, radius + 1)
        dy, dx = torch.cartesian_prod(steps, steps).T
        ys = y[:, None] + dy
        xs = x[:, None] + dx
        inside = ((ys >= 0) & (ys < height) & (xs >= 0) & (xs < width))[..., None]
        ys = ys.clamp(0, height - 1)
        xs = xs.clamp(0, width - 1)
        upstream = grad[image, :, y, x]
        kernel = weight.permute(0, 2, 3, 1)
        patches = features[image[:, None], :, ys, xs] * inside
        grad_weight = (upstream.T @ patches.flatten(1)).view(kernel.shape).permute(0, 3, 1, 2)
        grad_patches = (upstream @ kernel.flatten(1)).view(patches.shape) * inside
        grad_features = features.new_zeros(batch_size, height, width, channels)
        cells = ((image[:, None] * height + ys) * width + xs).flatten()
        grad_features.view(-1, channels).index_add_(0, cells, grad_patches.flatten(0, 1))
        return grad_features.permute(0, 3, 1, 2), grad_weight, upstream.sum(0) if ctx.needs_input_grad[2] else None
