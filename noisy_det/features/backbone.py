"""The interface of a frozen backbone. Nothing else in the package knows a stride, a width or a normalisation.

Shapes: N images of H x W pixels, as RGB bytes; h x w cells, where h = ceil(H / stride).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..utils.batching import copy_to_device, map_batched, map_threaded
from .cache import FeatureCache, compute_cache_key

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# The pixels in one forward pass. A CPU is fastest while the activations fit its caches.
CPU_BATCH_PIXELS = 448 * 448
ACCELERATOR_BATCH_PIXELS = 16 * 448 * 448


class Spec(NamedTuple):
    """A backbone's geometry and input normalisation.

    Attributes:
        stride: Pixels a cell, for the default blocks.
        width: Channels of the default blocks together.
        depth: How many blocks there are to choose from.
        blocks: The default ones, counted from 0.
        mean: Of red, green and blue from 0 to 1, which the backbone subtracts itself.
        std: Likewise, which it divides by.
    """

    stride: int
    width: int
    depth: int = 1
    blocks: tuple[int, ...] = (0,)
    mean: Sequence[float] = IMAGENET_MEAN
    std: Sequence[float] = IMAGENET_STD


class Features(NamedTuple):
    """The output of one forward pass, in float32 on the backbone's device.

    Attributes:
        maps: ``(N, h, w, channels)``: the chosen blocks side by side, at the stride of the finest.
        embeddings: ``(N, 2, channels)`` of the last chosen block: the class token and the mean cell, or, where there
            is no class token, the cells' mean and maximum.
    """

    maps: Tensor
    embeddings: Tensor


class Backbone(ABC):
    """A network that is never trained. A subclass gives :attr:`spec` and :meth:`extract_features`."""

    name = "backbone"
    device = torch.device("cpu")

    @property
    @abstractmethod
    def spec(self) -> Spec: ...

    @abstractmethod
    def extract_features(self, images: Tensor, blocks: Sequence[int] | None = None) -> Features:
        """Return the features of ``blocks``, or of the default ones, for ``(N, 3, H, W)`` images on any device."""

    @property
    def stride(self) -> int:
        return self.spec.stride

    @property
    def width(self) -> int:
        return self.spec.width

    @property
    def identity(self) -> str:
        """Text that changes whenever the features of an unchanged image would."""
        return f"{type(self).__module__}.{type(self).__qualname__} {self.spec}"

    @property
    def cache(self) -> FeatureCache | None:
        return None

    def to(self, device: str | torch.device) -> "Backbone":
        self.device = torch.device(device)
        return self

    def load_maps(self, images: Sequence[Tensor]) -> list[Tensor]:
        """As :meth:`extract_maps`, through the cache. Maps that it has are on the CPU."""
        if not self.cache:
            return self.extract_maps(images)
        # The keys are of BGR pixels, as mmdet's images are.
        keys = map_threaded(compute_cache_key, [image.cpu().numpy()[::-1] for image in images])
        return self.cache.load_or_compute(keys, lambda missing: self.extract_maps([images[index] for index in missing]))

    def extract_maps(self, images: Sequence[Tensor]) -> list[Tensor]:
        """Map ``(3, H, W)`` images of any sizes to ``(h, w, width)`` in bfloat16, on the device."""
        return map_image_batches(lambda batch: self.extract_features(batch).maps.bfloat16(), images, self.device)

    def embed(self, images: Tensor) -> Tensor:
        """Return the last block's :attr:`Features.embeddings`."""
        return self.extract_features(images, [self.spec.depth - 1]).embeddings


def get_batch_pixels(device: torch.device) -> int:
    return CPU_BATCH_PIXELS if device.type == "cpu" else ACCELERATOR_BATCH_PIXELS


def map_image_batches(
    network: Callable[[Tensor], Tensor], images: Sequence[Tensor], device: torch.device
) -> list[Tensor]:
    """Return the output for each ``(3, H, W)`` image. ``network`` receives batches of equal sizes on ``device``."""
    return map_batched(
        lambda batch: network(copy_to_device(torch.stack(batch), device)).unbind(),
        images,
        get_shape=lambda image: image.shape,
        get_cost=lambda image: image.shape[1:].numel(),
        max_cost=get_batch_pixels(device),
    )


def pad_to_multiple(images: Tensor, step: int) -> Tensor:
    """Add zeros below and to the right."""
    return pad(images, (0, -images.shape[-1] % step, 0, -images.shape[-2] % step))


def pool_cells(maps: Tensor, class_token: Tensor | None = None) -> Tensor:
    """Turn ``(N, C, h, w)`` into :attr:`Features.embeddings`."""
    mean = maps.mean((2, 3))
    return torch.stack([mean, maps.amax((2, 3))] if class_token is None else [class_token, mean], 1)


def pad_maps(maps: Sequence[Tensor], device: torch.device) -> Tensor:
    """Stack ``(h, w, C)`` maps of unequal sizes, with zeros below and to the right."""
    batch = maps[0].new_zeros(
        len(maps), *map(max, zip(*(features.shape for features in maps), strict=True)), device=device
    )
    for padded, features in zip(batch, maps, strict=True):
        padded[: features.shape[0], : features.shape[1]] = features
    return batch
