"""Time PrRoIPool's back ends beside RoIAlign and mmcv's kernels, forward plus backward."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
import torchvision
from timing import format_comparison, has_compiled_mmcv, measure_seconds
from torch import Tensor

from noisy_det.ops import multi_level_prroi_pool
from noisy_det.ops.prroi import Backend

Pool = Callable[[Sequence[Tensor], Tensor, Tensor, Sequence[float]], Tensor]
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OUTPUT_SIZE = (7, 7)


class Case(NamedTuple):
    roi_count: int
    channels: int
    size: tuple[int, int]
    strides: tuple[int, ...]
    elongation: float = 2


class Variant(NamedTuple):
    pool: Pool
    memory_format: torch.memory_format = torch.contiguous_format
    dtype: torch.dtype = torch.float32
    has_box_gradient: bool = False


CASES = {
    "1,024 RoIs, FPN": Case(1024, 256, (608, 800), (4, 8, 16, 32)),
    "32 RoIs, FPN": Case(32, 256, (608, 800), (4, 8, 16, 32)),
    "1,024 thin RoIs, FPN": Case(1024, 256, (608, 800), (4, 8, 16, 32), elongation=30),
    "512 RoIs, one level": Case(512, 96, (336, 448), (14,)),
}
DRY_RUN_CASES = {"8 RoIs": Case(8, 4, (128, 128), (4, 8))}


def make_per_level_pool(pool_level: Callable[..., Tensor]) -> Pool:
    """Pool as mmdet's SingleRoIExtractor does."""

    def pool(pyramid: Sequence[Tensor], rois: Tensor, levels: Tensor, scales: Sequence[float]) -> Tensor:
        if len(pyramid) == 1:
            return pool_level(pyramid[0], rois, OUTPUT_SIZE, scales[0])
        output = rois.new_zeros(len(rois), pyramid[0].shape[1], *OUTPUT_SIZE)
        for level, (features, scale) in enumerate(zip(pyramid, scales, strict=True)):
            indices = (levels == level).nonzero().squeeze(1)
            if len(indices):
                output[indices] = pool_level(features, rois[indices], OUTPUT_SIZE, scale)
        return output

    return pool


def make_prroi_pool(backend: Backend) -> Pool:
    def pool(pyramid: Sequence[Tensor], rois: Tensor, levels: Tensor, scales: Sequence[float]) -> Tensor:
        return multi_level_prroi_pool(pyramid, rois, levels, OUTPUT_SIZE, scales, backend=backend)

    return pool


def generate_boxes(count: int, size: tuple[int, int], elongation: float) -> Tensor:
    """Draw boxes that are log-uniform in size from 32 to 512 pixels."""
    extent = torch.tensor(size[::-1])
    stretch = elongation ** (torch.rand(count, 1) - 0.5)
    sides = (32 * 16 ** torch.rand(count, 1) * torch.cat([stretch, 1 / stretch], 1)).minimum(extent)
    corner = torch.rand(count, 2) * (extent - sides)
    return torch.cat([corner, corner + sides], 1)


def measure_variant(variant: Variant, case: Case, repeats: int) -> float:
    torch.manual_seed(0)
    boxes = generate_boxes(case.roi_count, case.size, case.elongation)
    levels = (torchvision.ops.box_area(boxes).sqrt() / 56).log2().floor().clamp(0, len(case.strides) - 1)
    levels = levels.to(DEVICE, torch.long)
    images = torch.arange(case.roi_count)[:, None] * 2 // case.roi_count
    rois = torch.cat([images, boxes], 1).to(DEVICE).requires_grad_(variant.has_box_gradient)
    height, width = case.size
    pyramid = [torch.randn(2, case.channels, height // stride, width // stride) for stride in case.strides]
    pyramid = [
        level.to(DEVICE, variant.dtype, memory_format=variant.memory_format).requires_grad_() for level in pyramid
    ]
    upstream = torch.randn(case.roi_count, case.channels, *OUTPUT_SIZE, device=DEVICE, dtype=variant.dtype)

    def run_step() -> None:
        for tensor in (rois, *pyramid):
            tensor.grad = None
        variant.pool(pyramid, rois, levels, [1 / stride for stride in case.strides]).backward(upstream)

    return measure_seconds(run_step, repeats)


def list_baselines() -> dict[str, Variant]:
    roi_align = make_per_level_pool(partial(torchvision.ops.roi_align, aligned=True))
    baselines = {
        "torchvision RoIAlign": Variant(roi_align),
        "torchvision RoIAlign, channels-last input": Variant(roi_align, torch.channels_last),
    }
    if has_compiled_mmcv():
        import mmcv.ops

        baselines["mmcv RoIAlign"] = Variant(make_per_level_pool(mmcv.ops.roi_align))
    return baselines


def list_cpu_variants() -> dict[str, Variant]:
    return {
        "PrRoIPool": Variant(make_prroi_pool("auto")),
        "PrRoIPool, channels-last input": Variant(make_prroi_pool("auto"), torch.channels_last),
        "PrRoIPool without Numba": Variant(make_prroi_pool("torch")),
    }


def list_gpu_variants() -> dict[str, Variant]:
    pools = {"PrRoIPool, `torch`": make_prroi_pool("torch")}
    if has_compiled_mmcv():
        import mmcv.ops

        pools["mmcv PrRoIPool"] = make_per_level_pool(mmcv.ops.prroi_pool)
    variants = {}
    if find_spec("triton"):
        pools["PrRoIPool, `triton`"] = fused = make_prroi_pool("triton")
        variants["PrRoIPool, `triton`, channels-last input"] = Variant(fused, torch.channels_last)
        variants["PrRoIPool, `triton`, float16"] = Variant(fused, dtype=torch.float16)
    with_box_gradient = {f"{name}, box gradient": Variant(pool, has_box_gradient=True) for name, pool in pools.items()}
    return {name: Variant(pool) for name, pool in pools.items()} | variants | with_box_gradient


def measure(dry_run: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
    baselines = list_baselines()
    variants = list_gpu_variants() if DEVICE == "cuda" else list_cpu_variants()
    cases = DRY_RUN_CASES if dry_run else CASES
    times = {}
    for name, variant in (baselines | variants).items():
        repeats = 50 if DEVICE == "cuda" else 3 if name in baselines else 9
        times[name] = {case_name: measure_variant(variant, case, repeats) for case_name, case in cases.items()}
    versions = {"torchvision": torchvision.__version__}
    if has_compiled_mmcv():
        versions["mmcv"] = import_module("mmcv").__version__
    return versions | {"seconds": times}, {"pooling": format_comparison(times, tuple(baselines), "ms")}
