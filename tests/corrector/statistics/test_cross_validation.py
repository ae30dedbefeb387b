import pytest
import torch
from torch.nn.functional import one_hot

from noisy_det.corrector.config import MLPConfig
from noisy_det.corrector.statistics.cross_validation import FOLD_COUNT, assign_folds
from noisy_det.corrector.statistics.linear import CrossFittedRidge, fit_logistic_regression
from noisy_det.corrector.statistics.mlp import fit_binary_classifier


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def test_duplicate_groups_stay_in_one_fold():
    folds = assign_folds([*range(12)] * 3, [2] * 36).view(3, 12)
    assert (folds == folds[0]).all()
    assert folds[0].bincount().tolist() == [4] * FOLD_COUNT


def test_long_video_is_split_into_contiguous_runs():
    assert assign_folds([0] * 30, [1] * 30).unique_consecutive(return_counts=True)[1].tolist() == [10] * FOLD_COUNT


def test_out_of_fold_predictions_cannot_memorize_targets():
    features = torch.randn(90, 200)
    targets = torch.rand(90) < 0.5
    folds = torch.arange(90) % FOLD_COUNT
    network = fit_binary_classifier(features, targets, torch.ones(90), folds, MLPConfig())
    ridge = CrossFittedRidge.fit(features, targets.float()[:, None], torch.ones(90), folds)

    def compute_auc(scores):
        return (scores[targets][:, None] > scores[~targets]).float().mean()

    assert compute_auc(network.predict_logits(features, folds)) < 0.7
    assert compute_auc(ridge.predict(features, folds)[:, 0]) < 0.7
    assert compute_auc(network.predict_logits(features)) > 0.9


def test_logistic_regression_recovers_logits():
    features = torch.randn(4000, 1) + 5
    labels = (torch.rand(4000) < (2 * features[:, 0] - 10).sigmoid()).long()
    model = fit_logistic_regression(features, one_hot(labels).float(), penalty=0.01)
    assert model.predict(torch.tensor([[4.0], [6.0]])).diff()[:, 0].tolist() == pytest.approx([-2, 2], abs=0.2)
