"""Ridge and logistic regression.

Shapes: N examples; D features; C targets or classes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...utils.optimize import minimize_lbfgs
from .cross_validation import FOLD_COUNT


class LinearModel(NamedTuple):
    """A ``(D, C)`` weight and a ``(C,)`` bias."""

    weight: Tensor
    bias: Tensor

    def predict(self, features: Tensor) -> Tensor:
        return features @ self.weight + self.bias


class CrossFittedRidge(NamedTuple):
    """One ridge regression for each fold, trained on the other folds.

    Attributes:
        coefficients: ``(folds, D + 1, C)``, with the intercept last.
    """

    coefficients: Tensor

    @classmethod
    def fit(
        cls,
        features: Tensor,
        targets: Tensor,
        weights: Tensor,
        folds: Tensor,
        penalty: float = 2.0,
        fold_count: int = FOLD_COUNT,
    ) -> "CrossFittedRidge":
        """Fit ``(N, C)`` ``targets``. ``weights`` and ``folds`` are ``(N,)``. ``penalty`` suits unit-scale rows."""
        inputs = _append_intercept(features)
        fold_rows = [(folds == fold).nonzero()[:, 0] for fold in range(fold_count)]
        moments = torch.stack(
            [(inputs[rows].T * weights[rows]) @ torch.cat([inputs[rows], targets[rows]], 1) for rows in fold_rows]
        )
        grams, products = (moments.sum(0) - moments).cpu().split([inputs.shape[1], targets.shape[1]], 2)
        return cls(torch.linalg.solve(grams + penalty * torch.eye(inputs.shape[1]), products).to(inputs))

    def predict(self, features: Tensor, folds: Tensor) -> Tensor:
        """Return ``(N, C)`` predictions, each by the model that was trained without the example's fold."""
        inputs = _append_intercept(features)
        predictions = inputs.new_zeros(len(inputs), self.coefficients.shape[-1])
        for fold, coefficients in enumerate(self.coefficients):
            rows = (folds == fold).nonzero()[:, 0]
            predictions[rows] = inputs[rows] @ coefficients
        return predictions


def fit_leave_one_out_ridge(
    features: Tensor, eigenvalues: Tensor, targets: Tensor, penalties: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Regress ``targets`` with the one of ``penalties`` that has the least leave-one-out error.

    Args:
        features: ``(N, D)`` centred and on their principal axes.
        eigenvalues: ``(D,)`` of ``features.T @ features``.
        targets: ``(N, C)``.
        penalties: The L2 penalties to try.

    Returns:
        ``(N, C)`` predictions of the centred targets, each made without its row, and the ``(D, C)`` weights.
    """
    targets = targets - targets.mean(0)
    covariance = features.T @ targets
    squares = features**2

    def solve_ridge(penalty: float) -> tuple[Tensor, Tensor]:
        weights = covariance / (eigenvalues + penalty)[:, None]
        leverage = (squares @ (1 / (eigenvalues + penalty)) + 1 / len(targets)).clamp(max=0.999)
        return targets - (targets - features @ weights) / (1 - leverage[:, None]), weights

    return min(map(solve_ridge, penalties), key=lambda solution: float((solution[0] - targets).square().sum()))


def fit_logistic_regression(features: Tensor, targets: Tensor, penalty: float, steps: int = 100) -> LinearModel:
    """Fit a multinomial logistic regression by L-BFGS, and return the model of its logits.

    Args:
        features: ``(N, D)``.
        targets: ``(N, C)`` each example's weight as each class: one-hot, soft, or zeros to leave it out.
        penalty: The factor of the squared weights, against the cross-entropy summed over the examples.
        steps: The maximum number of iterations.
    """
    mean = features.mean(0)
    centred = features - mean  # Features far from the origin would take many more steps.
    model = LinearModel(features.new_zeros(features.shape[1], targets.shape[1]), features.new_zeros(targets.shape[1]))

    def compute_loss() -> Tensor:
        cross_entropy = -(model.predict(centred).log_softmax(1) * targets).sum()
        return (cross_entropy + penalty * model.weight.square().sum()) / len(features)

    minimize_lbfgs(compute_loss, list(model), steps)
    return LinearModel(model.weight, model.bias - mean @ model.weight)


def _append_intercept(features: Tensor) -> Tensor:
    return pad(features.float(), (0, 1), value=1.0)
