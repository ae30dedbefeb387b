"""Whether an object that some labellings omit exists.

A labelling finds a real object with its recall for that class, and draws spurious boxes at its own rate. Two more
observations separate the cases: the object's appearance, and its overlap with an object that has more votes, since a
spurious box is often a duplicate or a part of a real one.

Shapes: M objects, K labellings, C classes.
"""

import math

import torch
from torch import Tensor

from ..box_ops import compute_iof, compute_paired_iou
from ..structures import find_image_rows
from .config import ConsensusConfig
from .votes import MatchedObjects, sum_by_index

IOU_BIN_EDGES = 0.3, 0.5, 0.7
PART_IOF = 0.9
# Rising with the overlap: none, a part, and each IoU bin. All but the first exist for another and for the same class.
OVERLAP_BIN_COUNT = 2 * (len(IOU_BIN_EDGES) + 2)
INITIAL_PROBABILITY = 0.7


def estimate_presence(
    objects: MatchedObjects, boxes: Tensor, labels: Tensor, appearance_logits: Tensor, config: ConsensusConfig
) -> Tensor:
    """Return the ``(M,)`` probability that each object exists, which is 1 if no labelling omits it.

    Args:
        objects: The votes.
        boxes: ``(M, 4)`` their consensus boxes.
        labels: ``(M,)`` their consensus classes.
        appearance_logits: ``(M,)`` the log likelihood ratio of the image for a real object against a spurious box.
        config: The tunable values.
    """
    has_vote = objects.get_vote_mask()
    is_omitted = objects.is_covered & ~has_vote
    is_disputed = is_omitted.any(1)
    vote_counts = objects.count_votes()
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
    bins, is_confirmed = _bin_overlaps(objects.image, boxes, labels, vote_counts)
    real_overlap = _compute_log_frequencies(bins, is_confirmed.float())
    fixed_logits = appearance_logits - (vote_counts - 1) * math.log(config.spurious_coincidence)
    presence = torch.where(is_disputed & (vote_counts == 1), INITIAL_PROBABILITY, 1.0)
    for _ in range(config.iteration_count):
        recall = _fit_recall(objects, has_vote, labels, presence, config)[labels]
        spurious_rates = _fit_spurious_rates(objects, has_vote, presence, config)
        logits = (has_vote * (recall / spurious_rates).log() + is_omitted * (1 - recall).log()).sum(1)
        logits += (real_overlap - _compute_log_frequencies(bins, 1 - presence))[bins] + fixed_logits
        presence = torch.where(is_disputed, logits.sigmoid() * has_area, 1)
    return presence


def _fit_recall(
    objects: MatchedObjects, has_vote: Tensor, labels: Tensor, presence: Tensor, config: ConsensusConfig
) -> Tensor:
    """Return ``(C, K)``, measured on the objects that another labelling has, since one that all omit is unseen."""
    has_other_vote = objects.count_votes()[:, None] > has_vote
    weights = presence[:, None] * (has_other_vote & objects.is_covered)
    hits, totals = (sum_by_index(values, labels, int(labels.max()) + 1) for values in (weights * has_vote, weights))
    labelling_recall = (hits.sum(0) + 1) / (totals.sum(0) + 2)
    return (hits + config.prior_count * labelling_recall) / (totals + config.prior_count)


def _fit_spurious_rates(objects: MatchedObjects, has_vote: Tensor, presence: Tensor, config: ConsensusConfig) -> Tensor:
    """Return each labelling's number of spurious boxes for each real object, on the images that it shares."""
    is_shared = objects.is_covered & (objects.is_covered.sum(1, keepdim=True) > 1)
    spurious_counts = (1 - presence) @ has_vote.float() + config.prior_count * config.spurious_rate
    return spurious_counts / (presence @ is_shared.float() + config.prior_count)


def _bin_overlaps(image: Tensor, boxes: Tensor, labels: Tensor, vote_counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return each object's highest overlap bin, and a mask of the objects with several votes.

    An object is compared with those that have several votes, and one with a single vote also with the earlier ones.
    """
    is_confirmed = vote_counts > 1
    others, indices = find_image_rows(image, image)
    is_compared = (others != indices) & (is_confirmed[others] | (~is_confirmed[indices] & (others < indices)))
    others = others[is_compared]
    indices = indices[is_compared]
    iou_bins = torch.bucketize(compute_paired_iou(boxes[indices], boxes[others]), boxes.new_tensor(IOU_BIN_EDGES))
    levels = torch.where(iou_bins > 0, iou_bins + 1, (compute_iof(boxes[indices], boxes[others]) > PART_IOF).long())
    pair_bins = 2 * levels + ((levels > 0) & (labels[indices] == labels[others]))
    return torch.zeros_like(image).scatter_reduce_(0, indices, pair_bins, "amax"), is_confirmed


def _compute_log_frequencies(bins: Tensor, weights: Tensor) -> Tensor:
    counts = sum_by_index(weights, bins, OVERLAP_BIN_COUNT) + 0.5
    return (counts / counts.sum()).log()
