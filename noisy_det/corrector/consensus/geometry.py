"""The true boxes, from boxes that are each accurate, with their labelling's precision, or loose.

Each vote gives one hypothesis: that its box is accurate. Under it, the other boxes of the object are accurate if they
are near, and the true box is their precision-weighted mean.

Shapes: M objects, V votes, P ordered pairs of votes, K labellings.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..box_ops import compute_edge_scales, compute_paired_iou
from .config import ConsensusConfig
from .votes import MatchedObjects, sum_by_index

EDGE_COUNT = 4
INITIAL_DEVIATION = 0.04
INITIAL_LOOSE_RATE = 0.1
MAX_DEVIATION_RATIO = 0.5  # Of an accurate box to a loose one, or the two components could swap.


class FusedBoxes(NamedTuple):
    """The posterior of the true boxes.

    Attributes:
        boxes: ``(M, 4)`` its mean.
        hypotheses: ``(V, 4)`` the true box if the vote's is accurate.
        weights: ``(V,)`` the probability of each hypothesis, which sums to 1 over an object.
    """

    boxes: Tensor
    hypotheses: Tensor
    weights: Tensor


class _Precision(NamedTuple):
    """``(K,)`` variances of accurate edges, relative to the side, ``(K,)`` loose rates, and the loose variance."""

    variances: Tensor
    loose_rates: Tensor
    loose_variance: Tensor


def fuse_boxes(objects: MatchedObjects, accuracy_logits: Tensor | None, config: ConsensusConfig) -> FusedBoxes:
    """Estimate the true boxes. ``accuracy_logits`` is the images' ``(V,)`` evidence that each box is accurate."""
    votes = objects.votes
    vote_counts = objects.count_votes()
    means = objects.sum_by_object(votes.boxes) / vote_counts[:, None]
    sides = compute_edge_scales(means).clamp(min=1)[votes.object]
    offsets = (votes.boxes - means[votes.object]) / sides
    others, anchors = objects.list_vote_pairs()
    anchor_labellings = votes.labelling[anchors]
    other_labellings = votes.labelling[others]
    distances = (offsets[others] - offsets[anchors]).square().sum(1)
    is_anchor = others == anchors
    is_comparable = (vote_counts > 1)[votes.object[anchors]]
    evidence = offsets.new_zeros(len(offsets)) if accuracy_logits is None else accuracy_logits.to(offsets)
    ones = offsets.new_ones(objects.is_covered.shape[1])
    precision = _Precision(
        INITIAL_DEVIATION**2 * ones, INITIAL_LOOSE_RATE * ones, config.min_outlier_deviation**2 * ones[0]
    )
    # Two boxes do not show which one is loose, so without shrinkage the iteration drifts to blaming one labelling.
    pair_counts, comparable_counts = (
        objects.sum_by_labelling(mask[votes.object].to(offsets)) for mask in (vote_counts == 2, vote_counts > 1)
    )
    shrinkage = config.pair_shrinkage * pair_counts / comparable_counts.clamp(min=1)
    for _ in range(config.iteration_count):
        variances, loose_rates, loose_variance = precision
        log_odds = (evidence - loose_rates.logit()[votes.labelling])[others]
        accurate = log_odds + _compute_log_density(
            distances, variances[anchor_labellings] + variances[other_labellings]
        )
        loose = _compute_log_density(distances, loose_variance)
        is_accurate = torch.where(is_anchor, 1, (accurate - loose).sigmoid())
        scores = sum_by_index(torch.where(is_anchor, log_odds, accurate.logaddexp(loose)), anchors, len(offsets))
        # A set of n accurate boxes is the hypothesis of each of its members, so each gets an nth of it.
        weights = _softmax_by_object(scores - sum_by_index(is_accurate, anchors, len(offsets)).log(), objects)
        pair_precisions = is_accurate / variances[other_labellings] + (1 - is_accurate) / loose_variance
        total_precisions = sum_by_index(pair_precisions, anchors, len(offsets))
        centres = sum_by_index(pair_precisions[:, None] * offsets[others], anchors, len(offsets))
        centres /= total_precisions[:, None]
        errors = (offsets[others] - centres[anchors]).square().mean(1) + 1 / total_precisions[anchors]
        pair_weights = weights[anchors] * is_comparable
        precision = _fit_precision(errors, is_accurate, pair_weights, other_labellings, shrinkage, config)
    hypotheses = means[votes.object] + centres * sides
    return FusedBoxes(objects.sum_by_object(weights[:, None] * hypotheses), hypotheses, weights)


def compute_loose_probability(objects: MatchedObjects, fused: FusedBoxes, config: ConsensusConfig) -> Tensor:
    """Return the ``(V,)`` probability that a vote's box overlaps the true one by less than ``agreement_iou``."""
    hypotheses, votes = objects.list_vote_pairs()
    is_loose = compute_paired_iou(objects.votes.boxes[votes], fused.hypotheses[hypotheses]) < config.agreement_iou
    return sum_by_index(fused.weights[hypotheses] * is_loose, votes, len(fused.weights))


def compute_improvement(objects: MatchedObjects, fused: FusedBoxes, old_boxes: Tensor, new_boxes: Tensor) -> Tensor:
    """Return the ``(M,)`` expected gain of moving each box, as a fraction of the expected gain plus loss.

    The cost of a box is the square of 1 minus its IoU with the true one. Above 0.5, the move lowers the expected cost.
    """
    old_cost, new_cost = (
        (1 - compute_paired_iou(boxes[objects.votes.object], fused.hypotheses)).square()
        for boxes in (old_boxes, new_boxes)
    )
    gain = fused.weights * (old_cost - new_cost)
    return objects.sum_by_object(gain.relu()) / objects.sum_by_object(gain.abs()).clamp(min=1e-12)


def _fit_precision(
    errors: Tensor, is_accurate: Tensor, weights: Tensor, labellings: Tensor, shrinkage: Tensor, config: ConsensusConfig
) -> _Precision:
    """Fit ``(P,)`` expected squared ``errors`` of an edge. ``shrinkage`` is the pooled values' ``(K,)`` weight."""

    def compute_means(values: Tensor, value_weights: Tensor, default: float) -> Tensor:
        pooled = (values @ value_weights + default) / (value_weights.sum() + 1)
        sums = sum_by_index(values * value_weights, labellings, len(shrinkage)) + config.prior_count * pooled
        means = sums / (sum_by_index(value_weights, labellings, len(shrinkage)) + config.prior_count)
        return means.lerp(pooled, shrinkage)

    min_variance = config.min_outlier_deviation**2
    loose_variance = compute_means(errors, weights * (1 - is_accurate), min_variance).mean().clamp(min=min_variance)
    variances = compute_means(errors, weights * is_accurate, INITIAL_DEVIATION**2)
    variances = variances.clamp(config.min_edge_deviation**2, MAX_DEVIATION_RATIO**2 * float(loose_variance))
    return _Precision(variances, compute_means(1 - is_accurate, weights, INITIAL_LOOSE_RATE), loose_variance)


def _compute_log_density(squared_distances: Tensor, variances: Tensor) -> Tensor:
    """An isotropic Gaussian over the four edges, without its constant."""
    return -(squared_distances / variances + EDGE_COUNT * variances.log()) / 2


def _softmax_by_object(scores: Tensor, objects: MatchedObjects) -> Tensor:
    indices = objects.votes.object
    maxima = scores.new_full((len(objects.image),), -torch.inf).scatter_reduce_(0, indices, scores, "amax")
    exponentials = (scores - maxima[indices]).exp()
    return exponentials / objects.sum_by_object(exponentials)[indices]
