"""Estimate error rates, with confidence intervals, from a random sample of images."""

from collections.abc import Sequence

from scipy.stats import beta, norm, t
from torch import Tensor

from ...data.records import Array
from ...data.results.estimates import FAULTS
from ...data.results.evidence import RateEstimate
from .comparison import Comparison

QUANTILES = (0.05, 0.95)
MIN_IMAGES = 2


def estimate_rates(comparison: Comparison, random_indices: Sequence[int]) -> dict[str, RateEstimate]:
    """Return each kind's rate, with the denominators of :meth:`~noisy_det.data.results.estimates.Estimates.rates`."""
    if len(random_indices) < MIN_IMAGES:
        return {}

    def count_annotations(is_counted: Tensor) -> Array:
        return _count_by_image(comparison.truth.image[is_counted], random_indices)

    real = count_annotations(comparison.is_matched)
    missing = _count_by_image(comparison.missing.image, random_indices)
    ratios = [
        (count_annotations(comparison.is_wrong_class), real),
        (count_annotations(comparison.is_loose), real),
        (count_annotations(comparison.is_spurious), count_annotations(comparison.is_known)),
        (missing, real + missing),
    ]
    return {kind: estimate_ratio(*ratio) for kind, ratio in zip(FAULTS, ratios, strict=True) if ratio[1].any()}


def estimate_error_count(comparison: Comparison, random_indices: Sequence[int]) -> RateEstimate | None:
    """Return the number of erroneous annotations and missing objects in the whole set."""
    image = comparison.truth.image
    is_error = comparison.is_wrong_class | comparison.is_loose | comparison.is_spurious
    annotated = _count_by_image(image[comparison.is_known], random_indices)
    missing = _count_by_image(comparison.missing.image, random_indices)
    if len(random_indices) < MIN_IMAGES or not annotated.any():
        return None
    rate = estimate_ratio(_count_by_image(image[is_error], random_indices) + missing, annotated + missing)
    total = len(image) * (1 + missing.sum() / annotated.sum())
    return RateEstimate._make(round(float(value * total), 1) for value in rate)


def estimate_ratio(errors: Array, totals: Array) -> RateEstimate:
    """Estimate ``errors.sum() / totals.sum()`` in the population of images, from one count of each for each image.

    Errors cluster in images, so the interval is Clopper and Pearson's at an effective sample size (Korn and Graubard,
    1998). That size is at most the one that equal errors within each image would give, multiplied by two, because a few
    images say little about the clustering.
    """
    image_count = len(totals)
    rate = errors.sum() / totals.sum()
    variance = ((errors - rate * totals) ** 2).sum() / totals.sum() ** 2 * image_count / (image_count - 1)
    size = min(totals.sum(), 2 * totals.sum() ** 2 / (totals**2).sum())
    if variance > 0:
        size = min(
            size, rate * (1 - rate) / variance * (norm.ppf(QUANTILES[1]) / t.ppf(QUANTILES[1], image_count - 1)) ** 2
        )
    low = beta.ppf(QUANTILES[0], rate * size, (1 - rate) * size + 1) if rate > 0 else 0
    high = beta.ppf(QUANTILES[1], rate * size + 1, (1 - rate) * size) if rate < 1 else 1
    return RateEstimate._make(round(float(value), 4) for value in (rate, low, high))


def _count_by_image(image: Tensor, indices: Sequence[int]) -> Array:
    return image.bincount(minlength=max(indices, default=0) + 1).numpy()[list(indices)].astype(float)
