import pytest
import torch

from noisy_det.corrector.statistics.prior import estimate_logit_shift


@pytest.mark.parametrize(("base_rate", "rate"), [(0.025, 0.12), (0.001, 0.3), (0.2, 0.01), (0.1, 0.1)])
def test_shift_recovers_error_rate(base_rate, rate):
    is_error = torch.arange(4000) < rate * 4000
    log_likelihood_ratios = 2.5 * (torch.randn(4000) + 2.5 * is_error) - 2.5**2 / 2
    logits = torch.tensor(base_rate).logit() + log_likelihood_ratios
    shift = estimate_logit_shift(logits.sigmoid(), base_rate)
    assert float((logits + shift).sigmoid().mean()) == pytest.approx(rate, abs=0.015)


@pytest.mark.parametrize("probabilities", [[], [0.7]])
def test_single_example_keeps_base_rate(probabilities):
    assert estimate_logit_shift(torch.tensor(probabilities), 0.02) == pytest.approx(0, abs=1e-9)
