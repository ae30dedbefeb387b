import numpy as np
import pytest

from noisy_det.audit.findings import KINDS
from noisy_det.audit.groups.rates import estimate_group_rates
from noisy_det.audit.groups.samples import ErrorSamples


def estimate_rates(errors, groups, images=None, labels=None, log_areas=None):
    count = len(errors)
    samples = ErrorSamples(
        annotation=np.arange(count),
        image=np.arange(count) if images is None else images,
        weights=np.ones(count),
        errors=np.outer(errors, np.eye(len(KINDS))[0]),
        labels=np.zeros(count, int) if labels is None else labels,
        covariates=np.column_stack([np.zeros(count) if log_areas is None else log_areas, np.zeros(count)]),
    )
    return estimate_group_rates(samples, np.asarray(groups), max(groups) + 1)


def make_groups(*counts):
    """Return the errors and group indices for pairs of an error count and a sample count."""
    errors = np.concatenate([np.arange(total) < error_count for error_count, total in counts])
    return errors.astype(float), np.arange(len(counts)).repeat([total for _, total in counts])


def test_small_group_does_not_outrank_large_bad_group():
    rates = estimate_rates(*make_groups((1, 2), (75, 300), (15, 300), (18, 300)))
    assert rates.unadjusted.argmax() == 0
    assert rates.value.argmax() == 1
    assert (rates.high - rates.low).argmax() == 0
    assert rates.value[1] == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize("covariate", ["labels", "log_areas"])
def test_hard_objects_do_not_count_against_their_group(covariate):
    # Groups 0 and 1 err on 30% of the hard objects and 4% of the easy ones. Group 2 errs on 50% and 10%.
    errors, cells = make_groups((240, 800), (8, 200), (60, 200), (32, 800), (100, 200), (80, 800))
    rates = estimate_rates(errors, cells // 2, **{covariate: cells % 2})
    assert rates.unadjusted.argmax() == 0
    assert rates.value.argmax() == 2
    assert rates.low[0] < rates.value[1] < rates.high[0]


def test_group_that_is_one_class_keeps_its_rate():
    errors, groups = make_groups((100, 500), (10, 500), (25, 500))
    assert estimate_rates(errors, groups, labels=groups).value == pytest.approx([0.2, 0.02, 0.05], abs=0.02)


def test_errors_in_one_image_widen_interval():
    errors, groups = make_groups((40, 200), (20, 200))
    clustered = estimate_rates(errors, groups, images=np.arange(400) // 20)
    independent = estimate_rates(errors, groups)
    assert np.all(clustered.high - clustered.low > 1.5 * (independent.high - independent.low))


def test_intervals_cover_true_rates_under_uncertain_probabilities():
    rng = np.random.default_rng(0)
    true_rates = rng.beta(3, 24, 200)
    groups = np.arange(200).repeat(200)
    signal = rng.normal(3.0 * (rng.random(len(groups)) < true_rates[groups]))
    probabilities = 1 / (1 + 8 * np.exp(4.5 - 3 * signal))  # The posterior at the overall rate of 1 / 9.
    rates = estimate_rates(probabilities, groups)
    assert np.mean((rates.low <= true_rates) & (true_rates <= rates.high)) == pytest.approx(0.9, abs=0.06)


@pytest.mark.parametrize("counts", [[(0, 50), (0, 1)], [(5, 5), (1, 1)], [(0, 1)], [(3, 30)], [(0, 9), (9, 9)]])
def test_extreme_counts_give_ordered_fractions(counts):
    rates = estimate_rates(*make_groups(*counts))
    assert np.all(
        np.diff([np.zeros(len(counts)), rates.low, rates.value, rates.high, np.ones(len(counts))], axis=0) >= 0
    )


def test_group_without_samples_has_no_rate():
    assert np.isnan(estimate_rates([0, 1, 0.5], [0, 2, 2]).value).tolist() == [False, True, False]
