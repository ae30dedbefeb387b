"""Update probabilities by a source's evidence, with likelihoods that are learned from those probabilities.

A source that repeats the annotations' errors has the same distribution on errors as on correct annotations. Its
likelihood ratio is then 1, so a detector that was trained on these very images changes little.
"""

import torch
from torch import Tensor

from .config import UpdateConfig
from .matching import Observations

IOU_BIN_EDGES = (1e-6, 0.5, 0.6, 0.7, 0.8)
BIN_COUNT = len(IOU_BIN_EDGES) + 1


def fit_log_ratios(prior: Tensor, bins: Tensor, is_covered: Tensor, config: UpdateConfig) -> Tensor:
    """Fit a two-component mixture to each example's ``prior`` and evidence bin, among those that ``is_covered`` marks.

    Returns:
        Each bin's tempered log likelihood ratio, or 0 for a bin without examples.
    """
    weights = (prior / config.plausible_probability).clamp(max=1) * is_covered
    log_ratios = torch.zeros(BIN_COUNT)
    if not weights.any():
        return log_ratios
    marginal = bins.bincount(weights, BIN_COUNT) / weights.sum()

    def estimate_likelihood(responsibility: Tensor) -> Tensor:
        counts = bins.bincount(weights * responsibility, BIN_COUNT) + config.prior_count * marginal + 1e-3
        return counts / counts.sum()

    for _ in range(config.steps):
        posterior = update_probabilities(prior, bins, is_covered, log_ratios)
        ratios = estimate_likelihood(posterior) / estimate_likelihood(1 - posterior)
        log_ratios = config.temperature * ratios.log() * (marginal > 0)
    return log_ratios


def update_probabilities(prior: Tensor, bins: Tensor, is_covered: Tensor, log_ratios: Tensor) -> Tensor:
    """Return the ``(N,)`` posterior. The examples that ``is_covered`` does not mark keep their ``prior``."""
    shifts = log_ratios[bins] * is_covered
    return (prior.logit() + shifts).sigmoid().where(shifts != 0, prior)


def bin_by_iou(observations: Observations) -> Tensor:
    return torch.bucketize(observations.iou, torch.tensor(IOU_BIN_EDGES))


def bin_by_score(observations: Observations, edges: Tensor) -> Tensor:
    """Bin 0 is for no detection."""
    return (observations.rows >= 0) * (1 + torch.bucketize(observations.scores, edges))
