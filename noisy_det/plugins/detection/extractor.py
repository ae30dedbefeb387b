"""PrRoIPool over a feature pyramid, as an mmdet RoI extractor."""

from collections.abc import Sequence

from mmdet.models.roi_heads import SingleRoIExtractor
from mmdet.registry import MODELS
from torch import Tensor

from ...ops import PrRoIPool, multi_level_prroi_pool
from ...ops.prroi import Backend, Size
from .. import mmcv_pooling  # noqa: F401  Registers the "mmcv" back end.


@MODELS.register_module()
class PrRoIExtractor(SingleRoIExtractor):
    """Pool each RoI from the level that suits its size, with one call for all levels.

    Args:
        out_channels: Channels of the pyramid.
        featmap_strides: Stride of each level, finest first.
        output_size: Bins of a pooled RoI.
        finest_scale: An RoI whose side is under twice this goes to the finest level.
        aligned, backend: See :func:`noisy_det.ops.prroi_pool`.
    """

    def __init__(
        self,
        out_channels: int,
        featmap_strides: Sequence[int],
        output_size: Size = 7,
        finest_scale: int = 56,
        aligned: bool = True,
        backend: Backend = "auto",
    ) -> None:
        layer = {"type": PrRoIPool, "output_size": output_size, "aligned": aligned, "backend": backend}
        super().__init__(layer, out_channels, featmap_strides, finest_scale)

    def forward(self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None) -> Tensor:
        levels = self.map_roi_levels(rois.detach(), len(feats)).clamp(0, len(feats) - 1)
        if roi_scale_factor is not None:
            rois = self.roi_rescale(rois, roi_scale_factor)
        scales = [layer.spatial_scale for layer in self.roi_layers[: len(feats)]]
        layer = self.roi_layers[0]
        return multi_level_prroi_pool(feats, rois, levels, layer.output_size, scales, layer.aligned, layer.backend)
