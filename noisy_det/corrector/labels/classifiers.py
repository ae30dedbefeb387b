"""Two classifiers with leave-one-out predictions: ridge regression and a weighted nearest-neighbour vote.

Shapes: N training examples, Q new ones, D features, C classes, K neighbours.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from ...features.neighbours import find_nearest_neighbours
from ...utils.devices import compute_principal_axes
from ..statistics.linear import fit_leave_one_out_ridge
from .config import ClassifierConfig


class ClassScores(NamedTuple):
    """``(N, C)`` scores of both classifiers, each computed without the example's label."""

    linear: Tensor
    local: Tensor


class Classifiers(NamedTuple):
    """Both classifiers, fitted.

    Attributes:
        input_mean: ``(D,)`` subtracted before the features are normalized.
        unit_mean: ``(D,)`` subtracted after that.
        axes: ``(D, D)`` the principal axes, in ascending order of variance.
        ridge_weight: ``(D, C)``.
        references: The unit training rows on the leading axes.
        reference_votes: ``(N, C)`` each training row's vote.
        vote_offset: ``(C,)`` the mean local score of the training rows.
    """

    input_mean: Tensor
    unit_mean: Tensor
    axes: Tensor
    ridge_weight: Tensor
    references: Tensor
    reference_votes: Tensor
    vote_offset: Tensor

    def predict(self, features: Tensor, config: ClassifierConfig) -> ClassScores:
        """Score ``(Q, D)`` rows that were not in the training set."""
        projected = (normalize(features.float() - self.input_mean) - self.unit_mean) @ self.axes
        queries = normalize(projected[:, -self.references.shape[1] :])
        neighbours = find_nearest_neighbours(self.references, config.neighbour_count, queries).indices
        local = _compute_log_votes(_average_neighbours(neighbours, self.reference_votes), config)
        return ClassScores(projected @ self.ridge_weight, local - self.vote_offset)


class ClassifierTrainer:
    """Holds the principal axes and the neighbour graph of ``(N, D)`` features, so that each fit is cheap."""

    def __init__(self, features: Tensor, config: ClassifierConfig) -> None:
        self.config = config
        features = features.float()
        self.input_mean = features.mean(0)
        features = normalize(features - self.input_mean)
        self.unit_mean = features.mean(0)
        features = features - self.unit_mean
        eigenvalues, axes = compute_principal_axes(features.T @ features)
        self.eigenvalues = eigenvalues.float().to(features.device).relu()
        self.axes = axes.float().to(features.device)
        self.projected = features @ self.axes
        self.references = normalize(self.projected[:, -config.neighbour_axis_count :])
        self.neighbours = find_nearest_neighbours(self.references, config.neighbour_count).indices
        self.self_weight = _compute_self_weight(self.neighbours)

    def fit(self, targets: Tensor) -> tuple[Classifiers, ClassScores]:
        """Fit ``(N, C)`` soft ``targets``, and also return the leave-one-out scores of the training rows."""
        linear, weight = fit_leave_one_out_ridge(self.projected, self.eigenvalues, targets, self.config.ridge_penalties)
        votes = (targets + _average_neighbours(self.neighbours, targets)) / 2
        fractions = (_average_neighbours(self.neighbours, votes) - self.self_weight * targets) / (1 - self.self_weight)
        local = _compute_log_votes(fractions, self.config)
        offset = local.mean(0)
        classifiers = Classifiers(self.input_mean, self.unit_mean, self.axes, weight, self.references, votes, offset)
        return classifiers, ClassScores(linear, local - offset)


def _compute_rank_weights(neighbours: Tensor) -> Tensor:
    return normalize(1 / (2 + torch.arange(neighbours.shape[1], device=neighbours.device)), p=1, dim=0)


def _compute_self_weight(neighbours: Tensor) -> Tensor:
    """Return the ``(N, 1)`` weight with which a row's target returns to it through its neighbours' neighbours."""
    rows = torch.arange(len(neighbours), device=neighbours.device)[:, None]
    weights = _compute_rank_weights(neighbours)
    returned = [(neighbours[column] == rows).float() @ weights for column in neighbours.T]
    return torch.stack(returned, 1) @ weights[:, None] / 2


def _average_neighbours(neighbours: Tensor, values: Tensor) -> Tensor:
    weights = _compute_rank_weights(neighbours).expand_as(neighbours)
    return embedding_bag(neighbours, values, mode="sum", per_sample_weights=weights)


def _compute_log_votes(fractions: Tensor, config: ClassifierConfig) -> Tensor:
    """Map vote fractions to [0, 1]. On a linear scale, one neighbour of a class and none would hardly differ."""
    return (fractions.relu() / config.min_vote_fraction).log1p() / math.log1p(1 / config.min_vote_fraction)
