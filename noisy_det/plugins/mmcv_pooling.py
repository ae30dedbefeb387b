"""Make mmcv's compiled CUDA kernel the ``"mmcv"`` back end of PrRoIPool."""

from torch import Tensor

from ..ops.prroi import KERNELS


def pool_with_mmcv(features: Tensor, rois: Tensor, size: tuple[int, int]) -> Tensor:
    from mmcv.ops import prroi_pool

    # The kernel would copy channels-last features itself, and then return no gradient for them.
    return prroi_pool(features.contiguous(), rois, size, 1.0)


KERNELS["mmcv"] = pool_with_mmcv
