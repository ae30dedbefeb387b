"""Select and sample rows without a host synchronisation, during which a GPU runs out of queued work."""

import torch
from mmdet.models.task_modules.assigners import AssignResult
from mmdet.models.task_modules.samplers import SamplingResult
from torch import Tensor


def find_true_indices(mask: Tensor, count: int) -> Tensor:
    """Return the ascending indices of the ``count`` true elements of ``mask``. ``nonzero`` would synchronise."""
    return (~mask).byte().argsort(stable=True)[:count]


def resample_rois(first: SamplingResult, assigned: AssignResult, proposals: Tensor, gt_boxes: Tensor) -> SamplingResult:
    """Return an independent draw with the distribution of ``first``, which ``RandomSampler`` drew from ``assigned``.

    That sampler waits for the GPU to count the positives and negatives. The counts are the same in every draw.
    """
    added_count = len(assigned.gt_inds) - len(proposals)  # Nonzero with `add_gt_as_proposals`.
    priors = torch.cat([gt_boxes[:added_count], proposals])
    is_gt = torch.arange(len(priors), device=priors.device) < added_count
    keys = torch.rand(len(priors), device=priors.device)
    positives = keys.masked_fill(assigned.gt_inds <= 0, -1).topk(len(first.pos_inds)).indices
    negatives = keys.masked_fill(assigned.gt_inds != 0, -1).topk(len(first.neg_inds)).indices
    return SamplingResult(positives, negatives, priors, gt_boxes, assigned, is_gt.byte())
