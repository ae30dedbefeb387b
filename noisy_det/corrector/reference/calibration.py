"""Calibrate proposed edits on the reference images, and test the result on held-out ones.

Shapes: N proposals; F features.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..statistics.linear import LinearModel, fit_logistic_regression
from .config import ReferenceConfig

LOGIT_EPSILON = 1e-2
STEPS = 20


class Outcomes(NamedTuple):
    """``(N,)`` columns: whether each proposal is an improvement, whether that is known, and its class and fold."""

    is_improvement: Tensor
    is_known: Tensor
    labels: Tensor
    folds: Tensor


class ProposalCalibration(NamedTuple):
    """A cross-fitted logistic regression for the probability that a proposal is an improvement.

    Attributes:
        models: One for each fold. The last is that of the images outside the reference.
        confirmed_labels: The classes whose confident proposals held on the reference images.
    """

    models: list[LinearModel]
    confirmed_labels: Tensor

    @classmethod
    @torch.enable_grad()
    def fit(cls, scores: Tensor, outcomes: Outcomes, config: ReferenceConfig) -> "ProposalCalibration | None":
        """Fit to ``(N, F)`` ``scores`` in [0, 1]. Return ``None`` if the reference has too few improvements."""
        is_improvement, is_known, _, folds = outcomes
        if (is_improvement & is_known).sum() < config.min_errors:
            return None
        features = scores[is_known].logit(LOGIT_EPSILON)
        targets = one_hot(is_improvement[is_known].long(), 2).float()
        fold_targets = (targets * (folds[is_known, None] != fold) for fold in range(config.max_folds + 1))
        models = [fit_logistic_regression(features, rows, config.calibration_penalty, STEPS) for rows in fold_targets]
        labels, precision = _measure_precision(_predict_out_of_fold(models, scores, folds), outcomes, config)
        return cls(models, labels[precision >= config.min_precision])

    def predict(self, scores: Tensor, folds: Tensor) -> Tensor:
        return _predict_out_of_fold(self.models, scores, folds)


def find_refuted_labels(confidence: Tensor, outcomes: Outcomes, config: ReferenceConfig) -> Tensor:
    """Return the classes whose confident proposals mostly failed on the reference images."""
    labels, precision = _measure_precision(confidence, outcomes, config)
    return labels[precision < 0.5]


def _predict_out_of_fold(models: list[LinearModel], scores: Tensor, folds: Tensor) -> Tensor:
    probability = torch.zeros(len(scores))
    for fold, model in enumerate(models):
        _, probability[folds == fold] = model.predict(scores[folds == fold].logit(LOGIT_EPSILON)).softmax(1).unbind(1)
    return probability


def _measure_precision(confidence: Tensor, outcomes: Outcomes, config: ReferenceConfig) -> tuple[Tensor, Tensor]:
    """Return the classes with enough tested proposals, and the fraction of those that are improvements."""
    is_tested = (outcomes.is_known & (confidence >= config.tested_probability)).float()
    counts = outcomes.labels.bincount(is_tested)
    labels = (counts >= config.min_tested).nonzero().flatten()
    return labels, outcomes.labels.bincount(is_tested * outcomes.is_improvement)[labels] / counts[labels]
