"""The frozen backbone, with its preprocessor and neck, as mmdet components."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.utils import samplelist_boxtype2tensor
from mmdet.registry import MODELS
from mmengine.model import BaseDataPreprocessor
from torch import Tensor, nn

from ...features.backbone import pad_maps
from ...features.networks import DEFAULT_MODEL, TimmBackbone
from ..engine.reporting import redirect_to_runner_log


@MODELS.register_module()
class FrozenViT(nn.Module):
    """A :class:`noisy_det.features.networks.TimmBackbone`, with its arguments. Its weights stay out of checkpoints."""

    device_probe: Tensor

    def __init__(self, model_name: str = DEFAULT_MODEL, blocks: Sequence[int] = (6, 11), **settings: Any) -> None:
        super().__init__()
        self.frozen = TimmBackbone(model_name, blocks=blocks, **settings)
        self.register_buffer("device_probe", torch.empty(0), persistent=False)

    def forward(self, images: Sequence[Tensor]) -> tuple[Tensor]:
        """Map BGR uint8 images, each ``(3, H, W)``, to one zero-padded, channels-last batch of features."""
        frozen = self.frozen.to(self.device_probe.device)
        with redirect_to_runner_log():
            maps = frozen.load_maps([image.flip(0) for image in images])
        return (pad_maps(maps, frozen.device).permute(0, 3, 1, 2),)


@MODELS.register_module()
class ImageListPreprocessor(BaseDataPreprocessor):
    """Pass the backbone a list of unpadded images, so that an image's features do not depend on its batch.

    Args:
        pad_size_divisor: The backbone's stride.
    """

    def __init__(self, pad_size_divisor: int) -> None:
        super().__init__()
        self.pad_size_divisor = pad_size_divisor

    def forward(self, data: dict[str, Any], training: bool = False) -> dict[str, Any]:
        images = data["inputs"]
        samples = self.cast_data(data["data_samples"])
        divisor = self.pad_size_divisor
        shapes = [tuple(-(-side // divisor) * divisor for side in image.shape[1:]) for image in images]
        batch_shape = tuple(max(sides) for sides in zip(*shapes, strict=True))
        for sample, shape in zip(samples, shapes, strict=True):
            sample.set_metainfo({"pad_shape": shape, "batch_input_shape": batch_shape})
        samplelist_boxtype2tensor(samples)
        return {"inputs": images, "data_samples": samples}


@MODELS.register_module()
class ProjectionNeck(nn.Module):
    """Project one frozen feature map to the heads' channel count."""

    def __init__(self, in_channels: int, out_channels: int, dropout: float = 0.1) -> None:
        super().__init__()
        self.dropout = nn.Dropout2d(dropout)
        self.project = nn.Conv2d(in_channels, out_channels, 1)
        self.mix = nn.Conv2d(out_channels, out_channels, 3, padding=1)

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor]:
        projected = self.project(self.dropout(maps[0]).to(self.project.weight.dtype))
        # The linear path separates the classes from the first step, without which rare classes are relabelled away.
        return (projected + self.mix(nn.functional.gelu(projected)),)
