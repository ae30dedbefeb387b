"""Refine the boxes of held-out images iteratively.

Shapes: N boxes; L noise levels; B positions of an edge.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ....features.pyramid import Pyramid
from ....features.windows import extract_windows, get_box_batch_size
from ...box_ops import build_outward_signs, clip_boxes, compute_border_distances, compute_edge_scales
from ...structures import Boxes, concatenate_rows, group_rows_by_image, select_rows
from .config import FeatureConfig
from .likelihood import compute_edge_log_likelihood, compute_expected_edges
from .proposal_stage import ProposalModel
from .refinement_network import EdgeDistribution, RefinementNetwork, encode_edges


class RefinementOutput(NamedTuple):
    """The refinement network's result for N boxes.

    Attributes:
        boxes: ``(N, 4)`` after the last iteration.
        first_step_boxes: ``(N, 4)`` after the first.
        posterior_boxes: ``(N, 4)`` the first iteration's posterior mean, with the given box as a noisy observation.
        edge_std: ``(N, 4)`` each refined edge's standard deviation, as a fraction of the side.
        edge_log_likelihood: ``(N, 4)`` the log density of each given edge.
        first_objectness: ``(N,)`` the logit in the first iteration.
        last_objectness: ``(N,)`` the logit in the last.
    """

    boxes: Tensor
    first_step_boxes: Tensor
    posterior_boxes: Tensor
    edge_std: Tensor
    edge_log_likelihood: Tensor
    first_objectness: Tensor
    last_objectness: Tensor


class _Step(NamedTuple):
    boxes: Tensor
    edge_std: Tensor
    distribution: EdgeDistribution
    edge_log_likelihood: Tensor


class RefinementStage:
    """The refinement networks on a pyramid's batch, with the noise model of the ``proposal`` networks."""

    def __init__(
        self, network: RefinementNetwork, proposal: ProposalModel, pyramid: Pyramid, config: FeatureConfig
    ) -> None:
        self.network = network
        self.levels = proposal.network.noise_levels
        self.level_fractions = proposal.level_fractions
        self.pyramid = pyramid
        self.config = config

    def refine_boxes(self, given: Boxes, initial: Tensor, folds: Tensor) -> RefinementOutput:
        """Refine the ``initial`` boxes by their ``(N,)`` ``folds``, and measure the ``given`` boxes' likelihood."""
        groups = group_rows_by_image(folds, get_box_batch_size(folds.device))
        outputs = [self._refine_batch(select_rows(given, rows), initial[rows], fold) for fold, rows in groups]
        return select_rows(concatenate_rows(outputs), torch.cat([rows for _, rows in groups]).argsort())

    def _refine_batch(self, given: Boxes, initial: Tensor, fold: int) -> RefinementOutput:
        first = self._run_step(given, initial, fold, flip=False)
        last = self._run_step(given, first.boxes, fold, flip=True)
        return RefinementOutput(
            boxes=last.boxes,
            first_step_boxes=first.boxes,
            posterior_boxes=self._compute_posterior_mean(first.distribution, given, initial),
            edge_std=last.edge_std,
            edge_log_likelihood=(first.edge_log_likelihood + last.edge_log_likelihood) / 2,
            first_objectness=first.distribution.objectness,
            last_objectness=last.distribution.objectness,
        )

    def _run_step(self, given: Boxes, anchors: Tensor, fold: int, flip: bool) -> _Step:
        output = self.network(extract_windows(self.pyramid, given.image, anchors), slice(fold, fold + 1), flip)
        mean, variance = output.compute_moments()
        boxes = anchors[:, :2].tile(2) + mean * compute_edge_scales(anchors)
        given_edges = encode_edges(given.boxes, anchors)
        return _Step(
            boxes=clip_boxes(boxes, self.pyramid.image_sizes[given.image]),
            edge_std=variance.sqrt(),
            distribution=output,
            edge_log_likelihood=output.compute_log_likelihood(given_edges, self.config.refinement.outlier_fraction),
        )

    def _compute_posterior_mean(self, prior: EdgeDistribution, given: Boxes, anchors: Tensor) -> Tensor:
        """Weigh the positions of each edge by the likelihood of the ``given`` edge."""
        image_sizes = self.pyramid.image_sizes[given.image]
        positions = anchors[:, :2].tile(2)[..., None] + compute_edge_scales(anchors)[..., None] * prior.positions
        mean_boxes = (prior.log_probabilities.exp() * positions).sum(-1)
        scales = compute_edge_scales(mean_boxes).clamp(min=1)[:, None, :, None]
        edge_log_joint = prior.log_probabilities[:, None] + compute_edge_log_likelihood(
            ((given.boxes[..., None] - positions) * build_outward_signs(anchors.device)[:, None])[:, None],
            scales * self.levels[:, None, None],
            self.config.noise.edge_error * scales,
            (compute_border_distances(given.boxes, image_sizes) < 1)[:, None, :, None],
        )
        level_probabilities = (edge_log_joint.logsumexp(-1).sum(-1) + self.level_fractions.log()).softmax(-1)
        boxes = compute_expected_edges(edge_log_joint, positions[:, None], level_probabilities)
        return clip_boxes(boxes, image_sizes)
