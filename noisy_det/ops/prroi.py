"""Precise RoI pooling: the exact mean of the bilinearly interpolated features over each bin of a box.

Shapes: N images of C channels and H x W cells; K boxes; P x Q bins.
"""

import os
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from ..utils.devices import disable_autocast
from . import torch_backend
from .taps import compute_axis_taps

Backend = Literal["auto", "torch", "numba", "triton", "mmcv"]
Size = int | Sequence[int]
KERNELS: dict[str, Callable[[Tensor, Tensor, tuple[int, int]], Tensor]] = {}
"""External kernels, which pool one level with ``aligned=False``. ``plugins`` registers mmcv's if it is installed."""


def prroi_pool(
    features: Tensor,
    rois: Tensor,
    output_size: Size,
    spatial_scale: float = 1.0,
    aligned: bool = True,
    backend: Backend = "auto",
) -> Tensor:
    """Pool boxes from a feature map, with gradients for both the features and the boxes.

    Features outside the map count as zero, and a box without area pools to zero.

    Args:
        features: ``(N, C, H, W)``. Channels-last memory saves a copy.
        rois: ``(K, 5)`` rows of image index, x1, y1, x2, y2, in image pixels.
        output_size: Bins as ``(P, Q)``, or one number for both.
        spatial_scale: Cells per image pixel.
        aligned: Put cell ``i`` at the centre of the area that it covers, as RoIAlign does: with a stride of 16,
            cell 0 lies at pixel 8. ``False`` puts it at pixel 0, as the original PrRoIPool and mmcv's do.
        backend: ``"torch"`` runs anywhere, ``"numba"`` on a CPU, ``"triton"`` on an NVIDIA GPU, and ``"mmcv"`` is
            mmcv's compiled CUDA kernel. ``"auto"`` takes Numba on a CPU where it is installed, and torch otherwise.
            ``"triton"`` never waits for the GPU, so an index out of range gives NaN in place of a ``ValueError``.

    Returns:
        ``(K, C, P, Q)`` in the dtype of ``features``. The arithmetic is in float32 or wider, also under autocast.
    """
    levels = torch.zeros(rois.shape[:1], dtype=torch.long, device=rois.device)
    return multi_level_prroi_pool([features], rois, levels, output_size, [spatial_scale], aligned, backend)


def multi_level_prroi_pool(
    pyramid: Sequence[Tensor],
    rois: Tensor,
    levels: Tensor,
    output_size: Size,
    spatial_scales: Sequence[float],
    aligned: bool = True,
    backend: Backend = "auto",
) -> Tensor:
    """Pool box ``k`` from ``pyramid[levels[k]]``, for all boxes at once. Otherwise as :func:`prroi_pool`."""
    size = (output_size, output_size) if isinstance(output_size, int) else (output_size[0], output_size[1])
    _check_inputs(pyramid, rois, levels, size, spatial_scales)
    backend = _select_backend(backend, rois.device)
    shift = 0.5 if aligned else 0.0
    if backend == "triton":
        from . import triton_backend

        return triton_backend.pool(pyramid, rois, levels, size, spatial_scales, shift)

    _check_indices(rois, levels, len(pyramid[0]), len(pyramid))
    dtype = torch.promote_types(pyramid[0].dtype, torch.float32)
    with disable_autocast(rois.device):
        maps = [features.to(dtype) for features in pyramid]
        image = rois[:, 0].long()
        boxes = rois[:, 1:].to(dtype)
        boxes = boxes * boxes.new_tensor(spatial_scales)[levels, None] - shift
        if backend == "mmcv":
            pooled = _pool_with_mmcv(maps, levels, image, boxes, size)
        else:
            pooled = _pool_with_taps(maps, levels, image, boxes, size, backend)
    return pooled.to(pyramid[0].dtype)


class PrRoIPool(nn.Module):
    """:func:`prroi_pool` with its settings fixed."""

    def __init__(
        self, output_size: Size, spatial_scale: float = 1.0, aligned: bool = True, backend: Backend = "auto"
    ) -> None:
        super().__init__()
        self.output_size = output_size
        self.spatial_scale = spatial_scale
        self.aligned = aligned
        self.backend = backend

    def forward(self, features: Tensor, rois: Tensor) -> Tensor:
        return prroi_pool(features, rois, self.output_size, self.spatial_scale, self.aligned, self.backend)

    def extra_repr(self) -> str:
        return f"{self.output_size}, spatial_scale={self.spatial_scale}, aligned={self.aligned}, backend={self.backend}"


def _pool_with_taps(
    maps: Sequence[Tensor], levels: Tensor, image: Tensor, boxes: Tensor, size: tuple[int, int], backend: Backend
) -> Tensor:
    height, width = levels.new_tensor([features.shape[2:] for features in maps])[levels].unbind(1)
    x1, y1, x2, y2 = boxes.unbind(1)
    rows = compute_axis_taps(y1, y2, height, size[0])
    columns = compute_axis_taps(x1, x2, width, size[1])
    maps = [features.permute(0, 2, 3, 1) for features in maps]
    if backend == "numba":
        from . import numba_backend

        return numba_backend.pool(maps, levels, image, rows, columns)
    return torch_backend.pool(maps, levels, image, rows, columns)


def _pool_with_mmcv(
    maps: Sequence[Tensor], levels: Tensor, image: Tensor, boxes: Tensor, size: tuple[int, int]
) -> Tensor:
    if "mmcv" not in KERNELS:
        raise ValueError("The mmcv back end needs mmcv, which is not installed.")
    if boxes.dtype != torch.float32:
        raise ValueError(f"mmcv's PrRoIPool takes float32 only, got {boxes.dtype}.")
    rois = torch.cat([image[:, None], boxes], dim=1)
    pooled = boxes.new_zeros(len(rois), maps[0].shape[1], *size)
    for level, features in enumerate(maps):
        is_on_level = levels == level
        if is_on_level.any():
            pooled[is_on_level] = KERNELS["mmcv"](features, rois[is_on_level], size)
        else:  # The kernel cannot be launched on no boxes, but DDP requires a gradient for every level.
            pooled = pooled + features[:, :, :0].sum()
    return pooled


@cache
def _select_backend(backend: Backend, device: torch.device) -> Backend:
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be one of {get_args(Backend)}, got {backend!r}.")
    if backend == "auto":
        return "numba" if device.type == "cpu" and find_spec("numba") else "torch"
    triton_device = device.type if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"
    device_type = {"numba": "cpu", "triton": triton_device, "mmcv": "cuda"}.get(backend, device.type)
    if device.type != device_type:
        raise ValueError(f"The {backend} back end needs {device_type} tensors, got {device.type} ones.")
    return backend


def _check_inputs(
    pyramid: Sequence[Tensor], rois: Tensor, levels: Tensor, size: tuple[int, int], scales: Sequence[float]
) -> None:
    shapes = [tuple(features.shape) for features in pyramid]
    if any(len(shape) != 4 or 0 in shape[1:] or shape[:2] != shapes[0][:2] for shape in shapes):
        raise ValueError(f"Features must be (N, C, H, W), with the same N and C on every level, got {shapes}.")
    if not pyramid[0].is_floating_point():
        raise ValueError(f"Features must be floating point, got {pyramid[0].dtype}.")
    if rois.dim() != 2 or rois.shape[1] != 5:
        raise ValueError(f"rois must be (K, 5) rows of image index, x1, y1, x2, y2, got {tuple(rois.shape)}.")
    if min(size) < 1:
        raise ValueError(f"output_size must be positive, got {size}.")
    if len(scales) != len(pyramid):
        raise ValueError(f"Got {len(scales)} spatial scales for {len(pyramid)} levels.")
    if levels.shape != rois.shape[:1]:
        raise ValueError(f"Got levels of shape {tuple(levels.shape)} for {len(rois)} rois.")


def _check_indices(rois: Tensor, levels: Tensor, image_count: int, level_count: int) -> None:
    images = rois[:, 0]
    is_valid = (images >= 0) & (images < image_count) & (levels >= 0) & (levels < level_count)
    if not is_valid.all():
        raise ValueError(
            f"Roi {int(is_valid.int().argmin())} has an image or level index out of range for {image_count} images "
            f"and {level_count} levels."
        )
