"""PrRoIPool on a GPU: one Triton launch for all levels in each direction, and no host synchronisation."""

from collections.abc import Sequence
from math import ceil
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .triton_kernels import BACKWARD_CONFIG, FORWARD_CONFIG, backward_kernel, forward_kernel

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class _Settings(NamedTuple):
    size: tuple[int, int]
    scales: tuple[float, ...]
    shift: float
    channels_last: bool


def pool(
    pyramid: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor,
    size: tuple[int, int],
    scales: Sequence[float],
    shift: float,
) -> Tensor:
    """Pool ``rois`` into ``(K, C, *size)``. A coordinate in cells is ``pixels * scales[level] - shift``."""
    dtype = pyramid[0].dtype
    if dtype not in DTYPES:
        raise ValueError(f"The triton back end takes features of dtype {DTYPES}, got {dtype}.")
    channels_last = pyramid[0].is_contiguous(memory_format=torch.channels_last)
    memory_format = torch.channels_last if channels_last else torch.contiguous_format
    maps = [features.to(dtype).contiguous(memory_format=memory_format) for features in pyramid]
    settings = _Settings(size, tuple(map(float, scales)), shift, channels_last)
    return _Pool.apply(settings, rois.float().contiguous(), levels.contiguous(), *maps)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: _Settings, rois: Tensor, levels: Tensor, *maps: Tensor) -> Tensor:
        ctx.settings = settings
        ctx.save_for_backward(rois, levels, *maps)
        output = maps[0].new_empty(len(rois), maps[0].shape[1], *settings.size)
        _launch_kernel(forward_kernel, FORWARD_CONFIG, settings, (rois, levels, *maps), output)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        rois, _, *maps = inputs = ctx.saved_tensors
        _, needs_roi_grad, _, *needs_map_grads = ctx.needs_input_grad
        grad_rois = torch.zeros_like(rois) if needs_roi_grad else None
        # Gradients accumulate in float32. Autograd casts them to the dtype of the features.
        grad_maps = None
        if any(needs_map_grads):
            grad_maps = tuple(torch.zeros_like(features, dtype=torch.float32) for features in maps)
        grad_output = grad_output.contiguous()
        _launch_kernel(backward_kernel, BACKWARD_CONFIG, ctx.settings, inputs, grad_output, grad_maps, grad_rois)
        return None, grad_rois, None, *(grad_maps or [None] * len(maps))


def _launch_kernel(
    kernel: Any, config: dict[str, int], settings: _Settings, inputs: Sequence[Tensor], pooled: Tensor, *grads: Any
) -> None:
    """Launch ``kernel`` over ``pooled``, which is the output or its gradient."""
    rois, levels, *maps = inputs
    roi_count, channels, row_bins, column_bins = pooled.shape
    if not roi_count:
        return
    heights = tuple(float(features.shape[2]) for features in maps)
    widths = tuple(float(features.shape[3]) for features in maps)
    grid = roi_count, ceil(channels / config["BLOCK_CHANNELS"]), ceil(row_bins * column_bins / config["BLOCK_BINS"])
    pyramid = tuple(maps), heights, widths, settings.scales
    constants = channels, row_bins, column_bins, settings.channels_last
    with torch.cuda.device_of(rois):
        kernel[grid](*pyramid, rois, levels, pooled, len(maps[0]), settings.shift, *grads, *constants, **config)
