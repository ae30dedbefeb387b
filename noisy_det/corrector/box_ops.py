"""Box geometry. Boxes are ``(..., 4)`` xyxy, and the two arguments of a paired function broadcast."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torchvision.ops import nms

from .structures import HasBoxes, find_image_rows

OUTWARD = (-1.0, -1.0, 1.0, 1.0)
"""The direction in which each edge moves when a box grows."""
MIN_SIDE = 2.0
COMPARISON_BATCH_SIZE = 1 << 20
PAIR_BATCH_SIZE = 1 << 14


def build_outward_signs(device: torch.device) -> Tensor:
    """Return :data:`OUTWARD` on ``device``, without a blocking copy from the host."""
    return torch.linspace(-1, 1, 4, device=device).sign()


def compute_box_sizes(boxes: Tensor) -> Tensor:
    """Return ``(..., 2)`` widths and heights."""
    return boxes[..., 2:] - boxes[..., :2]


def compute_edge_scales(boxes: Tensor) -> Tensor:
    """Return width, height, width, height: the length that each edge's displacement is relative to."""
    return torch.cat([compute_box_sizes(boxes)] * 2, -1)


def compute_border_distances(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Return each edge's ``(..., 4)`` distance from the border of an image of the given width and height."""
    return torch.cat([boxes[..., :2], image_sizes - boxes[..., 2:]], -1)


def compute_paired_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the ``(...)`` intersection over union, in [0, 1]."""
    intersection = _compute_intersection(first, second)
    return intersection / (_compute_area(first) + _compute_area(second) - intersection).clamp(min=1e-9)


def compute_iof(foreground: Tensor, other: Tensor) -> Tensor:
    """Return the ``(...)`` intersection over the area of ``foreground``, in [0, 1]."""
    return _compute_intersection(foreground, other) / _compute_area(foreground).clamp(min=1e-9)


def clip_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Clip boxes to images of the given widths and heights, with ordered corners and sides of at least ``MIN_SIDE``."""
    low = torch.minimum(torch.minimum(boxes[..., :2], boxes[..., 2:]), image_sizes - MIN_SIDE).relu()
    high = torch.maximum(torch.maximum(boxes[..., :2], boxes[..., 2:]), low + MIN_SIDE)
    return torch.cat([low, torch.minimum(high, image_sizes)], -1)


def jitter_boxes(boxes: Tensor, std: float | Tensor) -> Tensor:
    """Add independent Gaussian noise to each edge, clipped at twice ``std``, which is a fraction of the side."""
    return boxes + std * compute_edge_scales(boxes) * torch.randn_like(boxes).clamp(-2, 2)


def find_intersecting_pairs(first: HasBoxes, second: HasBoxes) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield, in batches, the rows in both tables of all pairs of boxes that intersect in the same image."""
    if not len(first.image):
        return
    sorted_image, order = second.image.sort(stable=True)
    counts = torch.searchsorted(sorted_image, first.image, right=True) - torch.searchsorted(sorted_image, first.image)
    batch_sizes = (counts.cumsum(0) // COMPARISON_BATCH_SIZE).unique_consecutive(return_counts=True)[1]
    for batch in torch.arange(len(counts), device=counts.device).split(batch_sizes.tolist()):
        sorted_rows, batch_indices = find_image_rows(sorted_image, first.image[batch])
        first_rows = batch[batch_indices]
        second_rows = order[sorted_rows]
        intersects = _compute_intersection(first.boxes[first_rows], second.boxes[second_rows]) > 0
        yield from zip(
            first_rows[intersects].split(PAIR_BATCH_SIZE), second_rows[intersects].split(PAIR_BATCH_SIZE), strict=True
        )


def match_boxes(
    queries: HasBoxes, references: HasBoxes, weights: Tensor | None = None, min_iou: float = 0
) -> tuple[Tensor, Tensor]:
    """Return each query's highest IoU with a reference in its image, and that reference's row or -1.

    An IoU of ``min_iou`` or less counts as 0. The others are multiplied by the references' ``weights``.
    """
    best_iou = torch.zeros_like(queries.boxes[:, 0])
    best_row = torch.full_like(queries.image, -1)
    for query_rows, reference_rows in find_intersecting_pairs(queries, references):
        iou = compute_paired_iou(queries.boxes[query_rows], references.boxes[reference_rows])
        iou = iou * (iou > min_iou) * (1 if weights is None else weights[reference_rows])
        improves = iou > best_iou[query_rows]
        best_iou.scatter_reduce_(0, query_rows, iou, "amax")
        is_best = improves & (iou == best_iou[query_rows])
        best_row.scatter_reduce_(0, query_rows[is_best], reference_rows[is_best], "amin", include_self=False)
    return best_iou, best_row


def suppress_duplicates(boxes: Tensor, scores: Tensor, groups: Tensor, max_iou: float) -> Tensor:
    """Return the ascending rows that NMS keeps within each of the ``(N,)`` ``groups``, for ``(N, 4)`` boxes, N > 0.

    Above a few thousand boxes, torchvision's ``batched_nms`` would synchronise with the host for each group.
    """
    offsets = groups.unique(return_inverse=True)[1] * (boxes.max() - boxes.min() + 1)
    return nms(boxes + offsets[:, None], scores, max_iou).sort().values


def _compute_intersection(first: Tensor, second: Tensor) -> Tensor:
    sides = torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])
    return sides.relu().prod(-1)


def _compute_area(boxes: Tensor) -> Tensor:
    return compute_box_sizes(boxes).relu().prod(-1)
