"""Geometry of ``(N, h, w)`` stacks of masks, on the CPU. A window is an xyxy part of an image, in whole pixels."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, grid_sample, max_pool2d
from torchvision.ops import masks_to_boxes

from ...data.masks.encoding import Array, Region, Size, Window, round_image_size

Shape = tuple[int, int]
"""Rows and columns."""


def compute_window(boxes: Array, image_size: Size, margin: float) -> Window:
    """Return the window around ``(N, 4)`` boxes, with a ``margin`` that is a fraction of their sides."""
    sides = boxes[:, 2:] - boxes[:, :2]
    margins = margin * np.maximum(sides, np.sqrt(sides.clip(0).prod(1, keepdims=True))) + 2
    limits = np.array(round_image_size(image_size))
    x1, y1 = np.floor((boxes[:, :2] - margins).min(0)).clip(0, limits - 1).astype(int).tolist()
    x2, y2 = np.ceil((boxes[:, 2:] + margins).max(0)).clip((x1 + 1, y1 + 1), limits).astype(int).tolist()
    return x1, y1, x2, y2


def get_window_shape(window: Window) -> Shape:
    x1, y1, x2, y2 = window
    return y2 - y1, x2 - x1


def compute_grid_shape(window: Window, grid_size: int) -> Shape:
    """Return a grid with the window's aspect ratio and at most ``grid_size ** 2`` cells, none smaller than a pixel."""
    height, width = get_window_shape(window)
    scale = min(grid_size / (height * width) ** 0.5, 1)
    return max(round(height * scale), 2), max(round(width * scale), 2)


def downsample_planes(planes: Array, shape: Shape) -> Tensor:
    """Average ``(N, H, W)`` planes over the cells of a grid, from about four samples along a cell's side."""
    step = max(planes.shape[2] // (4 * shape[1]), 1)
    samples = planes[:, min(step, planes.shape[1]) // 2 :: step, step // 2 :: step]
    return adaptive_avg_pool2d(torch.from_numpy(samples.astype(np.float32)), shape)


def rasterize_regions(regions: Sequence[Region], window: Window, shape: Shape) -> Tensor:
    """Return masks on a grid over ``window``. The threshold is relative, so that a thin mask does not vanish."""
    if not regions:
        return torch.zeros(0, *shape, dtype=torch.bool)
    coverage = downsample_planes(np.stack([region.read_window(window) for region in regions]), shape)
    return coverage > coverage.amax((1, 2), keepdim=True) / 2


def resample_logits(logits: Tensor, extent: Sequence[float], window: Window, shape: Shape) -> Tensor:
    """Interpolate logits that cover the xyxy ``extent`` onto a grid over ``window``."""

    def compute_coordinates(axis: int) -> Tensor:
        fractions = (torch.arange(shape[1 - axis]) + 0.5) / shape[1 - axis]
        start, end = extent[axis::2]
        return 2 * (window[axis] + fractions * (window[axis + 2] - window[axis]) - start) / (end - start) - 1

    grid = torch.stack(torch.meshgrid(compute_coordinates(0), compute_coordinates(1), indexing="xy"), 2)
    return grid_sample(logits[None], grid[None], padding_mode="border", align_corners=False)[0]


def extract_region(mask: Tensor, window: Window, min_component_area: float) -> Region:
    """Return a window's pixels, without the components and holes below a fraction of their area."""
    region = Region.from_pixels(mask.numpy(), *window[:2])
    pixels = np.pad(region.pixels, 1)
    for value in (True, False):
        components, _ = ndimage.label(pixels == value)
        is_small = np.bincount(components.ravel()) < min_component_area * region.area
        is_small[[0, components[0, 0]]] = False
        pixels ^= is_small[components]
    return Region.from_pixels(pixels, region.left - 1, region.top - 1)


def compute_signed_distance(pixels: Array) -> Array:
    """Return each pixel's distance from the contour, negative inside."""
    inside = ndimage.distance_transform_edt(pixels)
    outside = ndimage.distance_transform_edt(~pixels)
    return np.where(pixels, 0.5 - inside, outside - 0.5).astype(np.float32)


def dilate_masks(masks: Tensor, radius: int) -> Tensor:
    """Dilate with a square, as two one-dimensional passes."""
    side = 2 * radius + 1
    dilated_rows = max_pool2d(masks.float(), (1, side), stride=1, padding=(0, radius))
    return max_pool2d(dilated_rows, (side, 1), stride=1, padding=(radius, 0)) > 0


def find_contours(masks: Tensor) -> Tensor:
    return masks & dilate_masks(~masks, 1)


def compute_areas(masks: Tensor) -> Tensor:
    return masks.flatten(1).float().sum(1)


def compute_intersections(first: Tensor, second: Tensor) -> Tensor:
    """Return the ``(N, M)`` areas that N masks share with M masks."""
    return first.flatten(1).float() @ second.flatten(1).float().T


def compute_mask_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the ``(N, M)`` intersection over union, in [0, 1]."""
    intersections = compute_intersections(first, second)
    return intersections / (compute_areas(first)[:, None] + compute_areas(second) - intersections).clamp(min=1)


def compute_mask_boxes(masks: Tensor) -> Tensor:
    """Return ``(N, 4)`` xyxy boxes whose ends are exclusive, and zeros for an empty mask."""
    boxes = torch.zeros(len(masks), 4)
    has_pixels = masks.flatten(1).any(1)
    boxes[has_pixels] = masks_to_boxes(masks[has_pixels]) + torch.tensor([0, 0, 1, 1])
    return boxes
