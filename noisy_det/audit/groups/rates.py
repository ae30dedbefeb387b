"""Estimate each group's error rate, adjusted for the difficulty of its objects and shrunk towards the overall rate.

This is the usual method of risk-adjusted provider profiling: a fixed-effects regression for the case mix, and then a
hierarchical beta-binomial model of the adjusted counts. Shapes: S samples, G groups.
"""

from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse, special

from ...data.records import Array
from .samples import EPSILON, ErrorSamples

QUANTILES = 0.5, 0.05, 0.95
DIFFICULTY_PRIOR_STD = 0.5  # In logits, for one class or one standard deviation of a covariate.
GROUP_PRIOR_STD = 3.0  # Weak, so that an effect that could be either the group's or its objects' goes to the group.
# The support of a uniform hyperprior on the standard deviation of groups' rates, as a fraction of the largest possible.
GROUP_SPREADS = np.linspace(0.02, 0.6, 30)
MIN_RELIABILITY = 0.5
KIND_PRIOR_COUNT = 1.0


class GroupRates(NamedTuple):
    """Fractions of each group's annotations and missing objects. They are NaN for a group without samples.

    Attributes:
        value: ``(G,)`` the posterior median of the error rate on objects of average difficulty.
        low: ``(G,)`` the lower end of its 90% interval.
        high: ``(G,)`` the upper end.
        unadjusted: ``(G,)`` the mean probability of error.
        kinds: ``(G, len(KINDS))`` the part of ``value`` that each kind of error makes up.
    """

    value: Array
    low: Array
    high: Array
    unadjusted: Array
    kinds: Array


def estimate_group_rates(samples: ErrorSamples, groups: Array, group_count: int) -> GroupRates:
    """Return the rates of ``group_count`` groups. ``groups`` has the group index of each of at least one sample."""
    weights = samples.weights
    errors = samples.errors.sum(1)
    counts = np.bincount(groups, weights, group_count)
    overall_rate = (errors.sum() + 0.5) / (weights.sum() + 1)  # The Jeffreys prior keeps its logit finite.

    def average_by_group(totals: Array) -> Array:
        return (np.bincount(groups, totals, group_count) / counts.clip(EPSILON)).clip(0, 1)

    difficulty, fitted = _fit_difficulty(samples, groups, overall_rate)
    unadjusted = average_by_group(errors)
    expected = special.expit(special.logit(overall_rate) + difficulty)
    logit_excess = special.logit(average_by_group(weights * expected).clip(EPSILON)) - special.logit(
        np.average(expected, weights=weights)
    )
    adjusted = special.expit(special.logit(unadjusted) - logit_excess)

    reliability = _compute_reliability(errors, weights, overall_rate)
    design_effects = _compute_design_effects(samples.image, groups, weights, errors - weights * fitted, group_count)
    # The probabilities' variance is that of the errors times the reliability, as if there were more samples.
    effective_counts = counts / reliability / design_effects
    alpha, beta = _shrink_rates(adjusted, effective_counts, overall_rate, (GROUP_SPREADS * reliability) ** -2 - 1)
    value, low, high = _compute_true_rate_quantiles(alpha, beta, overall_rate, reliability)
    kinds = value[:, None] * _estimate_kind_fractions(samples.errors, groups, group_count)
    rates = GroupRates(value, low, high, unadjusted, kinds)
    for column in rates:
        column[counts == 0] = np.nan
    return rates


def _fit_difficulty(samples: ErrorSamples, groups: Array, overall_rate: float) -> tuple[Array, Array]:
    """Regress the errors on class, covariates and group. Return each sample's difficulty in logits, and fitted rate."""
    weights = samples.weights
    errors = samples.errors.sum(1)
    centered = samples.covariates - np.average(samples.covariates, 0, weights)
    standardized = centered / np.sqrt(np.average(centered**2, 0, weights) + EPSILON)
    difficulty_design = sparse.hstack([_encode_one_hot(samples.labels), standardized], "csr")
    group_design = _encode_one_hot(groups)
    design = sparse.hstack([difficulty_design * DIFFICULTY_PRIOR_STD, group_design * GROUP_PRIOR_STD], "csr")
    # Scaling by the Hessian's diagonal lets L-BFGS converge in few steps, however unequal the groups are.
    scales = (1 + overall_rate * (1 - overall_rate) * (design.power(2).T @ weights)) ** -0.5

    def compute_loss(scaled: Array) -> tuple[float, Array]:
        coefficients = scaled * scales
        logits = special.logit(overall_rate) + design @ coefficients
        loss = weights @ np.logaddexp(0, logits) - errors @ logits + coefficients @ coefficients / 2
        return loss, (design.T @ (weights * special.expit(logits) - errors) + coefficients) * scales

    coefficients = optimize.minimize(compute_loss, np.zeros(len(scales)), jac=True, method="L-BFGS-B").x * scales
    difficulty = DIFFICULTY_PRIOR_STD * (difficulty_design @ coefficients[: difficulty_design.shape[1]])
    fitted = special.expit(special.logit(overall_rate) + design @ coefficients)
    return difficulty - np.average(difficulty, weights=weights), fitted


def _encode_one_hot(indices: Array) -> sparse.csr_matrix:
    return sparse.csr_matrix((np.ones(len(indices)), (np.arange(len(indices)), indices)))


def _compute_reliability(errors: Array, weights: Array, overall_rate: float) -> float:
    """Return the mean probability on errors minus that on correct annotations, if the probabilities are calibrated.

    Differences between groups' mean probabilities are smaller than those between their true rates by this factor
    (Bella et al., "Quantification via Probability Estimators", 2010).
    """
    variance = errors @ errors / weights.sum() - (errors.sum() / weights.sum()) ** 2
    return float(np.clip(variance / (overall_rate * (1 - overall_rate)), MIN_RELIABILITY, 1))


def _compute_design_effects(images: Array, groups: Array, weights: Array, residuals: Array, group_count: int) -> Array:
    """Return Kish's factor by which correlated errors within an image inflate the variance of each group's rate."""
    keys, clusters = np.unique(images * group_count + groups, return_inverse=True)
    pair_counts = np.bincount(clusters, weights) ** 2 - np.bincount(clusters, weights**2)
    covariance = (np.sum(np.bincount(clusters, residuals) ** 2) - residuals @ residuals) / max(pair_counts.sum(), 1)
    correlation = np.clip(covariance / max(residuals @ residuals / weights.sum(), EPSILON), 0, 1)
    group_pair_counts = np.bincount(keys % group_count, pair_counts, group_count)
    return 1 + correlation * group_pair_counts / np.bincount(groups, weights, group_count).clip(1)


def _shrink_rates(rates: Array, counts: Array, overall_rate: float, concentrations: Array) -> tuple[Array, Array]:
    """Return the beta posteriors of binomial ``rates``, under a beta prior with one of the ``concentrations``.

    Each posterior is a mixture over these, and is approximated by the beta with the same mean and variance.
    """
    prior_totals = concentrations[:, None]
    prior_alpha = prior_totals * overall_rate
    totals = prior_totals + counts
    alpha = prior_alpha + counts * rates
    log_evidence = special.betaln(alpha, totals - alpha) - special.betaln(prior_alpha, prior_totals - prior_alpha)
    mixture = special.softmax(log_evidence.sum(1))

    means = alpha / totals
    prior_mean_variance = overall_rate * (1 - overall_rate) / (counts.sum() + 2)
    variances = means * (1 - means) / (totals + 1) + (prior_totals / totals) ** 2 * prior_mean_variance
    mean = mixture @ means
    variance = mixture @ (variances + (means - mean) ** 2)
    total = (mean * (1 - mean) / variance - 1).clip(1)
    return mean * total, (1 - mean) * total


def _compute_true_rate_quantiles(alpha: Array, beta: Array, overall_rate: float, reliability: float) -> Array:
    """Return the ``(3, G)`` ``QUANTILES`` of the true rates, from beta posteriors of the mean probabilities."""
    mean_on_correct = overall_rate * (1 - reliability)
    # The posterior is truncated to the mean probabilities that true rates from 0 to 1 can give.
    start = special.betainc(alpha, beta, mean_on_correct).clip(0, 1 - EPSILON)
    end = special.betainc(alpha, beta, mean_on_correct + reliability).clip(EPSILON, 1)
    quantiles = special.betaincinv(alpha, beta, start + (end - start) * np.array(QUANTILES)[:, None])
    return ((quantiles - mean_on_correct) / reliability).clip(0, 1)


def _estimate_kind_fractions(errors: Array, groups: Array, group_count: int) -> Array:
    """Return each group's distribution over the kinds of error, under a Dirichlet prior at the overall one."""
    counts = np.column_stack([np.bincount(groups, column, group_count) for column in errors.T])
    counts = counts + KIND_PRIOR_COUNT * counts.sum(0) / max(counts.sum(), EPSILON)
    return counts / counts.sum(1, keepdims=True).clip(EPSILON)
