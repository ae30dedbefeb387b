"""Scale-free crops of boxes: whatever its size and shape, a box fills the central half of a square grid.

Shapes: N boxes; G x G cells; D channels.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from .pyramid import Pyramid

GRID_SIZE = 12
CONTEXT_SCALE = 2.0
PIXELS_PER_CELL = 3
CPU_BATCH_SIZE = 224
ACCELERATOR_BATCH_SIZE = 2048


class Windows(NamedTuple):
    """Features identify an object, and pixels locate its edges.

    Attributes:
        features: ``(N, G, G, D)``.
        pixels: ``(N, 3 G, 3 G, 3)`` bytes.
        is_inside: ``(N, G, G)`` whether a cell is within the image.
    """

    features: Tensor
    pixels: Tensor
    is_inside: Tensor


def get_box_batch_size(device: torch.device) -> int:
    """Return the boxes to process at once: few enough for a CPU's cache, or enough to occupy an accelerator."""
    return CPU_BATCH_SIZE if device.type == "cpu" else ACCELERATOR_BATCH_SIZE


def extract_windows(pyramid: Pyramid, image: Tensor, boxes: Tensor) -> Windows:
    """Resample the surroundings of ``(N, 4)`` xyxy ``boxes``, whose ``(N,)`` images are in the pyramid's batch."""
    points = _build_grid(boxes, GRID_SIZE, CONTEXT_SCALE)
    is_inside = ((points >= 0) & (points <= pyramid.image_sizes[image, None, None])).all(-1)
    pixels = pyramid.sample_pixels(image, *_build_axes(boxes, GRID_SIZE * PIXELS_PER_CELL, CONTEXT_SCALE))
    return Windows(_sample_features(pyramid, image, boxes, points), pixels, is_inside)


def pool_box_features(pyramid: Pyramid, image: Tensor, boxes: Tensor) -> Tensor:
    """Return ``(N, 2 D)`` float16 embeddings: the unit-length means over each box and over its central half."""
    embeddings = []
    batch_size = get_box_batch_size(boxes.device)
    for batch_image, batch in zip(image.split(batch_size), boxes.split(batch_size), strict=True):
        cells = _sample_features(pyramid, batch_image, batch, _build_grid(batch, 8, 1.0)).float()
        embeddings.append(torch.cat([normalize(region.mean((1, 2))) for region in (cells, cells[:, 2:6, 2:6])], 1))
    return torch.cat(embeddings).half()


def _build_axes(boxes: Tensor, size: int, scale: float) -> tuple[Tensor, ...]:
    """Return the ``(N, size)`` x and y coordinates of a grid that covers each box enlarged by ``scale``."""
    steps = scale * ((torch.arange(size, device=boxes.device) + 0.5) / size - 0.5)
    low, high = boxes[..., None].chunk(2, 1)
    return ((low + high) / 2 + steps * (high - low)).unbind(1)


def _build_grid(boxes: Tensor, size: int, scale: float) -> Tensor:
    """Return that grid's ``(N, size, size, 2)`` xy points."""
    x, y = _build_axes(boxes, size, scale)
    return torch.stack(torch.broadcast_tensors(x[:, None], y[..., None]), -1)


def _sample_features(pyramid: Pyramid, image: Tensor, boxes: Tensor, points: Tensor) -> Tensor:
    levels = pyramid.choose_levels(image, (boxes[:, 2:] - boxes[:, :2]).prod(1).sqrt())
    return pyramid.sample_features(image, levels, points.flatten(1, 2)).unflatten(1, points.shape[1:3])
