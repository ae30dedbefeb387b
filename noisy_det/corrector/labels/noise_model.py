"""The probability of a true class given the scores, and of a label given the true class.

Classifier errors and annotator errors both concentrate on hard examples, so the likelihood alone cannot separate
them: an unconfident classifier with no noise fits the labels as well as a confident one with much. Two constraints
do. The distribution of the margins fixes the classifier's confidence, independently of the labels. And the error rate
on easy examples, where the classifier is right, extends to hard ones along a bounded slope.

Shapes: N examples, C classes.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...utils.optimize import minimize_lbfgs
from ..structures import select_rows
from .classifiers import ClassScores
from .config import NoiseModelConfig
from .margins import MarginDistribution, compute_margins

MAX_FIT_ROWS = 50_000
MAX_FIT_ELEMENTS = 4_000_000


class Observations(NamedTuple):
    """N labelled examples: their ``(N, C)`` scores, and ``(N,)`` columns."""

    linear: Tensor
    local: Tensor
    labels: Tensor
    difficulty: Tensor
    trusted: Tensor

    @property
    def scores(self) -> ClassScores:
        return ClassScores(self.linear, self.local)


class NoiseModel(NamedTuple):
    """A calibration of the scores, and instance-dependent label noise.

    Attributes:
        local_weight: The weight of the local scores against the linear ones.
        scale: ``(C,)`` from scores to logits.
        bias: ``(C,)`` added to the logits.
        error_log_odds: ``(C,)`` of a wrong label on an example of each true class and of median difficulty.
        dependence: From 0, where the noise depends only on the class, to 1.
        confusion: ``(C, C)`` the distribution of each true class's wrong labels.
    """

    local_weight: Tensor
    scale: Tensor
    bias: Tensor
    error_log_odds: Tensor
    dependence: Tensor
    confusion: Tensor

    def compute_log_prior(self, scores: ClassScores) -> Tensor:
        """Return the ``(N, C)`` log probability of each true class, before the label is seen."""
        mixed = scores.linear.lerp(scores.local, self.local_weight)
        return (mixed * self.scale + self.bias).log_softmax(1).clamp(min=-40)

    def compute_joint(self, observations: Observations, config: NoiseModelConfig) -> Tensor:
        """Return the ``(N, C)`` joint probability of each true class and the given label."""
        log_prior = self.compute_log_prior(observations.scores)
        labels = observations.labels[:, None]
        difficulty = config.max_difficulty_slope * observations.difficulty[:, None]
        rate = (self.error_log_odds + self.dependence * difficulty).sigmoid()
        rate = torch.where(observations.trusted[:, None], rate.clamp(max=config.trusted_error_rate), rate)
        similarity = (config.max_similarity_power * self.dependence * log_prior).exp()
        label_weight = similarity.gather(1, labels) * self.confusion.T[observations.labels]
        likelihood = rate * (label_weight / (similarity @ self.confusion.T))
        return log_prior.exp() * likelihood.scatter(1, labels, 1 - rate.gather(1, labels))


def fit_noise_model(observations: Observations, config: NoiseModelConfig) -> NoiseModel:
    """Return the maximum a posteriori model. Each class has its scale, since ridge shrinks rare classes most."""
    row_count, class_count = observations.linear.shape
    separability = min(MarginDistribution.fit(observations.scores).estimate_separability(), config.max_separability)
    max_dependence = min(max(separability / config.min_separability - 1, 0), 1)
    stride = math.ceil(row_count / min(MAX_FIT_ROWS, MAX_FIT_ELEMENTS // class_count))
    observations = select_rows(observations, slice(None, None, stride))
    row_count = len(observations.labels)
    frequency = observations.labels.bincount(minlength=class_count) / row_count
    score_scale = MarginDistribution.fit(observations.scores).score_scale
    linear_margin, local_margin = compute_margins(observations.scores, score_scale)[0].mean(1).clamp(min=1e-6)
    is_diagonal = torch.eye(class_count, dtype=torch.bool, device=frequency.device)

    shared_parameters = frequency.new_tensor([0.0, 0.5, 0.0, -1.0])
    class_parameters = frequency.new_zeros(3, class_count)
    confusion_logits = frequency.new_zeros(class_count, class_count)
    target_class_bias = frequency.new_zeros(class_count)  # Errors may all go to one class, such as a tool's default.

    def normalize_confusion(logits: Tensor) -> Tensor:
        return logits.clamp(-15, 15).masked_fill(is_diagonal, -1e4).log_softmax(1)

    def build_model() -> NoiseModel:
        log_confidence, root_odds, dependence_logit, local_logit = shared_parameters
        log_scales, bias, log_odds_offsets = class_parameters
        local_weight = local_logit.sigmoid()
        confidence = (log_confidence + log_scales - log_scales @ frequency).clamp(max=5).exp() * separability
        scale = score_scale * (confidence / linear_margin.lerp(local_margin, local_weight))
        # The odds are a square. An exponential has a plateau near zero, where one long step would stall the fit.
        log_odds = ((root_odds.square() + config.min_error_odds).log() + log_odds_offsets).clamp(max=3)
        confusion = normalize_confusion(confusion_logits + target_class_bias).exp()
        return NoiseModel(local_weight, scale, bias, log_odds, max_dependence * dependence_logit.sigmoid(), confusion)

    def compute_loss() -> Tensor:
        log_confidence, _, dependence_logit, local_logit = shared_parameters
        log_scales, bias, _ = class_parameters
        log_likelihood = (build_model().compute_joint(observations, config).sum(1) + 1e-12).log().sum()
        log_confusion = normalize_confusion(confusion_logits).masked_fill(is_diagonal, 0)
        penalty = (
            class_parameters.square().sum(1) @ frequency.new_tensor(config.class_penalties)
            + max_dependence * config.separable_bias_penalty * bias.square().sum()
            + 0.1 * (dependence_logit.square() + local_logit.square())
            + config.target_class_penalty * target_class_bias.square().sum()
            - config.confusion_prior_count * log_confusion.sum() / class_count
        )
        # Without dependence the labels identify a class's scale, which a rare class among much noise needs.
        deviation = log_confidence.square() + max_dependence * log_scales.square() @ frequency
        return (penalty - log_likelihood) / row_count + config.separability_weight * deviation

    parameters = [shared_parameters, class_parameters, confusion_logits, target_class_bias]
    minimize_lbfgs(compute_loss, parameters, config.step_count)
    return build_model()
