"""Turn the scores of a positive-unlabeled ranking into error probabilities.

At each score, the unlabeled examples for one positive example are errors, whose number hardly varies with the score,
and correct examples, whose number decays exponentially. The calibrator averages over a grid of such curves and of
error rates, weighted by their posterior.

Shapes: N examples; B score bins; R error rates; C severity cutoffs; S slopes; H heights.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..config import CalibrationConfig

ERROR_RATES = torch.cat([torch.tensor([1e-4, 3e-4]), torch.linspace(-7, 1.5, 44).sigmoid()])
MAX_SCORE = 3.0
BIN_COUNT = 49


class PUPrediction(NamedTuple):
    """``(N,)`` probabilities of an error.

    Attributes:
        probability: For an unlabeled example.
        pooled_probability: For an example drawn from the positive and the unlabeled examples together.
    """

    probability: Tensor
    pooled_probability: Tensor


class PUCalibrator(NamedTuple):
    """A fitted map from scores to probabilities.

    Attributes:
        median: Of the positives' scores.
        interquartile_range: Of the positives' scores.
        curves: The ``(B,)`` probabilities at the bin centres.
        recall: The fraction of the positives that the ranking separates from the unlabeled examples.
    """

    median: Tensor
    interquartile_range: Tensor
    curves: PUPrediction
    recall: float

    @classmethod
    def fit(
        cls, scores: Tensor, positive: Tensor, unlabeled: Tensor, config: CalibrationConfig, total: int | None = None
    ) -> "PUCalibrator":
        """Fit to out-of-fold ``scores``. Without examples of both kinds, every probability is 0.

        Args:
            scores: ``(N,)`` higher for likelier errors, on any scale.
            positive: ``(N,)`` each example's weight as a known error.
            unlabeled: ``(N,)`` its weight as an unlabeled example.
            config: The priors.
            total: The number of annotations that the error rate refers to. By default the sum of ``unlabeled``.
        """
        total = int(unlabeled.sum()) if total is None else total
        if min(positive.sum(), unlabeled.sum()) < 1:
            zeros = scores.new_zeros(BIN_COUNT)
            return cls(scores.new_zeros(()), scores.new_ones(()), PUPrediction(zeros, zeros), recall=0.0)
        low, median, high = compute_weighted_quantiles(scores, positive, (0.25, 0.5, 0.75))
        interquartile_range = (high - low).clamp(min=1e-3)
        histogram = _Histogram.build((scores - median) / interquartile_range, positive, unlabeled)
        curves = _average_curves(histogram, total, config)
        recall = _compute_recall(histogram, curves.pooled_probability, config.detection_probability)
        return cls(median, interquartile_range, curves, recall)

    def predict(self, scores: Tensor) -> PUPrediction:
        scores = (scores - self.median) / self.interquartile_range
        positions = _compute_bin_positions(scores)
        lower = positions.long().clamp(max=BIN_COUNT - 2)
        decay = (2 * (scores + MAX_SCORE)).clamp(max=0).exp()  # Keeps the order of the scores below the first bin.
        return PUPrediction(*(curve[lower].lerp(curve[lower + 1], positions - lower) * decay for curve in self.curves))


def compute_weighted_quantiles(values: Tensor, weights: Tensor, quantiles: tuple[float, ...]) -> Tensor:
    """Return the ``quantiles`` of ``(N,)`` ``values`` without interpolation."""
    sorted_values, order = values.sort()
    indices = torch.searchsorted(weights[order].cumsum(0), weights.sum() * weights.new_tensor(quantiles))
    return sorted_values[indices.clamp(max=len(values) - 1)]


class _Histogram(NamedTuple):
    """``(B,)`` columns, and the distance of the unlabeled examples' median below the positives'."""

    centres: Tensor
    positive: Tensor
    unlabeled: Tensor
    positive_rank: Tensor
    separation: float

    @classmethod
    def build(cls, scores: Tensor, positive: Tensor, unlabeled: Tensor) -> "_Histogram":
        centres = torch.linspace(-MAX_SCORE, MAX_SCORE, BIN_COUNT, device=scores.device)
        bins = _compute_bin_positions(scores).round().long()
        positive_counts = centres.new_zeros(BIN_COUNT).index_add(0, bins, positive)
        unlabeled_counts = centres.new_zeros(BIN_COUNT).index_add(0, bins, unlabeled)
        ranks = (positive_counts.cumsum(0) - positive_counts / 2) / positive_counts.sum()
        separation = max(-float(compute_weighted_quantiles(scores, unlabeled, (0.5,))), 0)
        return cls(centres, positive_counts, unlabeled_counts, ranks, separation)


def _compute_bin_positions(scores: Tensor) -> Tensor:
    return (scores.clamp(-MAX_SCORE, MAX_SCORE) + MAX_SCORE) * (BIN_COUNT - 1) / (2 * MAX_SCORE)


def _average_curves(histogram: _Histogram, total: int, config: CalibrationConfig) -> PUPrediction:
    """Return the posterior mean curves."""
    errors, cutoff_log_prior = _build_error_curves(histogram, total, config)
    correct, slope_log_prior = _build_correct_curves(histogram, total, config)
    ratio = errors + correct
    # Most correct examples score below the positives, and their distribution there says nothing about its tail.
    tail = (histogram.positive_rank / config.tail_quantile).clamp(max=1).square() * (histogram.centres > -MAX_SCORE)
    log_likelihood = ratio.log() @ (histogram.unlabeled * tail)
    log_likelihood = log_likelihood - ratio.log1p() @ ((histogram.unlabeled + histogram.positive) * tail)
    rate_log_prior = config.prior_negative_count * (1 - ERROR_RATES.to(tail.device)).log()[:, None, None, None]
    posterior = (log_likelihood + slope_log_prior + cutoff_log_prior + rate_log_prior).flatten().softmax(0)
    probability = posterior @ (errors / ratio).flatten(0, 3)
    pooled_probability = posterior @ ((1 + errors) / (1 + ratio)).flatten(0, 3)

    # Below the tail the curve is extrapolated, so it is capped by the expected errors over the observed examples.
    kernel = (-((histogram.centres - histogram.centres[:, None]) / config.smoothing).square() / 2).exp()
    mean_errors = posterior.view(*errors.shape[:2], -1).sum(2).flatten() @ errors.view(-1, BIN_COUNT)
    cap = kernel @ (mean_errors * histogram.positive) / (kernel @ histogram.unlabeled).clamp(min=1e-6)
    probability = torch.minimum(probability, cap).lerp(probability, tail)
    return PUPrediction(probability, pooled_probability)


def _build_error_curves(histogram: _Histogram, total: int, config: CalibrationConfig) -> tuple[Tensor, Tensor]:
    """Return ``(R, C, 1, 1, B)`` real errors for one positive example, and each cutoff's log prior."""
    ranks = histogram.positive_rank
    cutoffs = ranks.new_tensor(config.severity_cutoffs)[:, None]
    shapes = (-config.severity_tilt * ranks).exp() * (((cutoffs - ranks) / 0.08).sigmoid() + 1e-3)
    shapes = shapes / (shapes @ histogram.positive)[:, None]
    curves = (ERROR_RATES.to(ranks.device) * total)[:, None, None, None, None] * shapes[:, None, None]
    return curves, config.cutoff_log_prior * (cutoffs[..., None] < 1)


def _build_correct_curves(histogram: _Histogram, total: int, config: CalibrationConfig) -> tuple[Tensor, Tensor]:
    """Return ``(S, H, B)`` correct examples for one positive example, and each slope's Student-t log prior."""
    centres, positive, unlabeled, _, separation = histogram
    deviations = torch.linspace(-3, 5, 11, device=centres.device)[:, None]
    typical_slope = config.negative_slope * min(separation * 1.5, min(separation, 4.5) ** 0.5)
    slopes = typical_slope * (config.negative_slope_std * deviations).exp()
    heights = torch.linspace(-15, 4, 58, device=centres.device)[:, None]
    auc = unlabeled.cumsum(0) @ positive / unlabeled.sum() / positive.sum()
    floor = (config.inseparable_floor + config.inseparable_fraction * (1 - auc)) * total / positive.sum()
    curves = (heights - slopes[..., None] * centres).clamp(max=20).exp() + floor
    return curves, -4 * (deviations.square() / 7).log1p()


def _compute_recall(histogram: _Histogram, pooled_probability: Tensor, threshold: float) -> float:
    # In a small set the positives outnumber the unlabeled examples at every score, so the classes are balanced first.
    imbalance = (histogram.positive.sum() / histogram.unlabeled.sum()).clamp(min=1)
    is_detected = pooled_probability > threshold * (pooled_probability + imbalance * (1 - pooled_probability))
    return float(histogram.positive @ is_detected.float() / histogram.positive.sum())
