"""Boxes as offsets from a given box: the outward displacement of each edge, as a fraction of the side.

Shapes: N boxes; C classes.
"""

import torch
from torch import Tensor

from ..box_ops import OUTWARD, compute_edge_scales, compute_paired_iou
from ..structures import group_rows_by_image
from .matching import CORRECT_IOU

UNIT_BOX = (0.0, 0.0, 1.0, 1.0)
SAMPLE_COUNT = 256
BATCH_SIZE = 4096
MAD_TO_STD = 1.4826


def encode_offsets(boxes: Tensor, given: Tensor) -> Tensor:
    return (boxes - given) * torch.tensor(OUTWARD) / compute_edge_scales(given)


def decode_offsets(offsets: Tensor, given: Tensor) -> Tensor:
    return given + offsets * torch.tensor(OUTWARD) * compute_edge_scales(given)


def compute_offset_iou(first: Tensor, second: Tensor | None = None) -> Tensor:
    """Return the IoU of the boxes at two ``(..., 4)`` offsets. By default the second is the given box."""
    unit = torch.tensor(UNIT_BOX)
    return compute_paired_iou(decode_offsets(first, unit), unit if second is None else decode_offsets(second, unit))


def compute_class_medians(values: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return the ``(C, K)`` medians of ``(N, K)`` ``values`` in each class, or 0 in an empty one."""
    medians = values.new_zeros(class_count, values.shape[1])
    for label, rows in group_rows_by_image(labels):
        medians[label] = values[rows].median(0).values
    return medians


def compute_improvement_probability(mean: Tensor, std: Tensor, proposed: Tensor) -> Tensor:
    """Return the ``(N,)`` probability that the given box is loose and the ``proposed`` offsets are nearer the truth.

    The true offsets are independent Gaussians with the ``(N, 4)`` ``mean`` and ``std``.
    """
    noise = torch.randn(SAMPLE_COUNT, 1, 4, generator=torch.Generator().manual_seed(0))

    def estimate_batch(rows: Tensor) -> Tensor:
        truth = mean[rows] + std[rows] * noise
        given_iou = compute_offset_iou(truth)
        return ((given_iou < CORRECT_IOU) & (compute_offset_iou(truth, proposed[rows]) > given_iou)).float().mean(0)

    return torch.cat([estimate_batch(rows) for rows in torch.arange(len(mean)).split(BATCH_SIZE)])
