"""The likelihood of annotations as noisy observations of the proposal network's objects.

Annotations are a Poisson process: a seed cell is drawn by its intensity, and its object's box and class are then
perturbed. Each box has a noise *level*: its four edges move independently and uniformly by up to that fraction of its
side. Training maximises this likelihood, and correction is the posterior over the unperturbed box.

Edges are in the order left, top, right, bottom.

Shapes: N annotations; K seeds; L noise levels; M positions of an edge.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus

from ...box_ops import build_outward_signs, compute_box_sizes, compute_edge_scales, compute_paired_iou, jitter_boxes
from .config import FeatureConfig, NoiseConfig
from .edge_search import predict_edges
from .proposal_network import CellOutputs, ProposalNetwork
from .tiles import TileBoxes

POSTERIOR_SAMPLE_COUNT = 64
LATTICE_GENERATOR = 11


class BoxPosterior(NamedTuple):
    """The posterior over the true boxes of N annotations.

    Attributes:
        log_evidence: ``(N,)`` the log intensity of annotations with this coarse box and label.
        log_intensity: ``(N,)`` the log intensity at the box's seeds, for any shape and label.
        seeds: ``(N, K)`` the cells that may be the object's seed.
        seed_weights: ``(N, K)`` their probabilities, without the label.
        edge_log_joint: ``(N, L, 4, M)`` the log probability of each position of each edge and of the annotated edge.
        level_log_joint: ``(N, L)`` the log probability of each level and of the annotated box.
        positions: ``(N, L, 4, M)`` those positions, clamped to the level's range around the annotated edge.
    """

    log_evidence: Tensor
    log_intensity: Tensor
    seeds: Tensor
    seed_weights: Tensor
    edge_log_joint: Tensor
    level_log_joint: Tensor
    positions: Tensor

    def compute_mean_boxes(self, level_probabilities: Tensor) -> Tensor:
        return compute_expected_edges(self.edge_log_joint, self.positions, level_probabilities)

    def estimate_improvement_probability(self, given: Tensor, proposed: Tensor, min_iou_gain: float) -> Tensor:
        """Return the probability that ``proposed`` has an IoU with the true box ``min_iou_gain`` above ``given``'s."""
        cumulative = self.edge_log_joint.softmax(-1).cumsum(-1)
        quantiles = _build_lattice(given.device).expand(*cumulative.shape[:2], -1, -1)
        indices = torch.searchsorted(cumulative, quantiles.contiguous()).clamp(max=cumulative.shape[-1] - 1)
        samples = self.positions.gather(-1, indices).mT
        gain = compute_paired_iou(samples, proposed[:, None, None]) - compute_paired_iou(samples, given[:, None, None])
        return ((gain > min_iou_gain).float().mean(-1) * self.level_log_joint.softmax(-1)).sum(-1)


def build_search_fractions(levels: Tensor, config: NoiseConfig) -> Tensor:
    """Return ``(L,)`` fractions of the ``levels`` under which a box only approximately locates its object."""
    return torch.where(levels == config.search_level, 0.99, 0.002)


def compute_edge_log_likelihood(offset: Tensor, half_width: Tensor, error_scale: Tensor, is_clipped: Tensor) -> Tensor:
    """Return the log density of an annotated edge: uniform noise convolved with the prediction's logistic error.

    All arguments broadcast.

    Args:
        offset: How far the annotated edge lies outside the predicted one.
        half_width: Of the uniform noise.
        error_scale: Of the logistic error.
        is_clipped: Whether the annotated edge is on the image's border, where it is censored and takes the tail's mass.
    """
    half_width = half_width.clamp(min=0.05 * error_scale)
    high = (half_width - offset) / error_scale
    low = (-half_width - offset) / error_scale
    span = 2 * half_width / error_scale
    log_density = logsigmoid(high) + logsigmoid(-low) + (-(-span).expm1() / (2 * half_width)).log()
    log_tail = ((softplus(high) - softplus(low)).clamp(min=1e-20) / span).log()
    return torch.where(is_clipped, log_tail, log_density)


def compute_expected_edges(edge_log_joint: Tensor, positions: Tensor, level_probabilities: Tensor) -> Tensor:
    """Average ``(N, L, 4, M)`` ``positions`` over each edge's posterior and over the levels."""
    return (level_probabilities[..., None] * (edge_log_joint.softmax(-1) * positions).sum(-1)).sum(1)


def compute_box_posterior(
    network: ProposalNetwork, cells: CellOutputs, given: TileBoxes, level_fractions: Tensor, config: FeatureConfig
) -> BoxPosterior:
    """Locate each annotation's object by its seeds, then weigh the positions of its edges. Lengths are in cells."""
    noise = config.noise
    outward = build_outward_signs(given.boxes.device)
    seeds = _select_seeds(cells, given, config.proposal.seed_count, is_stochastic=network.training)
    keys = cells.keys.index_select(0, given.tile)
    seed_outputs = cells.select_seeds(given.tile, seeds)
    coarse_boxes = network.predict_coarse_boxes(seed_outputs, keys, cells)
    scales = compute_edge_scales(coarse_boxes).detach()
    box_log_likelihood = compute_edge_log_likelihood(
        (given.boxes[:, None] - coarse_boxes) * outward,
        noise.search_level * scales,
        noise.coarse_error * scales + noise.cell_error,
        given.is_clipped[:, None],
    )
    seed_log_joint = box_log_likelihood.sum(-1) + seed_outputs.log_intensity
    label_free_weights = seed_log_joint.softmax(-1).detach()
    seed_log_joint = seed_log_joint + _compute_label_log_likelihood(seed_outputs.class_logits, given.labels, noise)

    weights = seed_log_joint.softmax(-1).detach()
    anchors = (weights[..., None] * coarse_boxes.detach()).sum(1)
    scales = compute_edge_scales(anchors)[:, None, :, None]
    if network.training:  # The choice of seeds leaks the annotation, which the edges must not learn to use.
        anchors = jitter_boxes(anchors, config.training.jitter_range[0])
    log_prior, positions = predict_edges(cells, given.tile, keys, seed_outputs, weights, anchors)
    edges = given.boxes[:, None, :, None]
    half_widths = network.noise_levels[:, None, None] * scales
    edge_log_joint = log_prior[:, None] + compute_edge_log_likelihood(
        (edges - positions[:, None]) * outward[:, None],
        half_widths,
        noise.edge_error * scales + noise.cell_error,
        given.is_clipped[:, None, :, None],
    )
    return BoxPosterior(
        log_evidence=seed_log_joint.logsumexp(-1),
        log_intensity=(weights * seed_outputs.log_intensity).sum(1),
        seeds=seeds,
        seed_weights=label_free_weights,
        edge_log_joint=edge_log_joint,
        level_log_joint=edge_log_joint.logsumexp(-1).sum(-1) + level_fractions.log(),
        positions=positions[:, None].clamp(edges - half_widths, edges + half_widths),
    )


def _compute_label_log_likelihood(class_logits: Tensor, labels: Tensor, config: NoiseConfig) -> Tensor:
    probability = class_logits.softmax(-1).gather(2, labels.view(-1, 1, 1).expand(-1, class_logits.shape[1], 1))[..., 0]
    return ((1 - config.search_level) * probability + config.search_level / class_logits.shape[-1]).log()


def _build_lattice(device: torch.device) -> Tensor:
    """Return ``(4, samples)`` quantiles on a Korobov lattice, which unlike random ones are equal in any batch."""
    powers = (LATTICE_GENERATOR ** torch.arange(4.0, device=device)[:, None]).round()
    steps = torch.arange(POSTERIOR_SAMPLE_COUNT, device=device)
    return ((powers * steps) % POSTERIOR_SAMPLE_COUNT + 0.5) / POSTERIOR_SAMPLE_COUNT


@torch.no_grad()
def _select_seeds(cells: CellOutputs, given: TileBoxes, count: int, is_stochastic: bool) -> Tensor:
    """Return the ``(N, K)`` cells that carry nearly all of each annotation's likelihood."""
    centres = (given.boxes[:, :2] + given.boxes[:, 2:]) / 2
    std = 0.4 * compute_box_sizes(given.boxes) + 0.7
    x, y = (cells.centres.T[:, None] - centres.T[..., None]) / std.T[..., None]
    scores = cells.log_intensity[given.tile] - (x**2 + y**2) / 2
    if is_stochastic:  # Gumbel noise turns the top K into a sample without replacement.
        scores -= torch.empty_like(scores).exponential_().log()
    return scores.topk(min(count, scores.shape[1])).indices
