from functools import cache

import pytest
import torch

from noisy_det.corrector.config import PUConfig
from noisy_det.corrector.statistics.pu_classifier import PUClassifier


def draw_features(is_error, separation):
    return torch.randn(len(is_error), 3) + separation * is_error[:, None] * torch.tensor([0.6, 0.8, 0])


@cache
def fit_classifier(error_rate, separation):
    """Fit 2,000 positives and 4,000 unlabeled examples, and return the latter's probabilities and true marks too."""
    torch.manual_seed(0)
    groups = torch.arange(6000)
    is_positive = groups < 2000
    is_error = is_positive | (torch.rand(6000) < error_rate)
    features = draw_features(is_error, separation)
    classifier = PUClassifier.fit(features, is_positive.float(), (~is_positive).float(), groups, PUConfig())
    return classifier, classifier.predict(features, groups).probability[~is_positive], is_error[~is_positive]


@pytest.mark.parametrize("error_rate", [0, 0.05, 0.3])
def test_error_rate_is_recovered(error_rate):
    classifier, probability, _ = fit_classifier(error_rate, 3.5)
    assert float(probability.mean()) == pytest.approx(error_rate, abs=0.015, rel=0.2)
    assert classifier.calibrator.recall > 0.7


def test_inseparable_errors_are_not_claimed():
    classifier, probability, _ = fit_classifier(0.1, 0)
    assert classifier.calibrator.recall < 0.05
    assert probability.max() < 0.5


def test_prediction_on_new_examples_separates_errors():
    classifier, _, _ = fit_classifier(0.3, 3.5)
    is_error = torch.arange(1000) < 300
    is_flagged = classifier.predict(draw_features(is_error, 3.5)).probability > 0.5
    assert (is_flagged == is_error).float().mean() > 0.9
