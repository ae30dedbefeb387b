"""The loss of ``SelfCorrectionHook``: a differentiable transition from true classes to labels.

An image of class y is mislabelled with a probability that is logistic in y's margin over the other classes, and the
wrong label follows the probabilities of those classes. Both are computed from the network's logits. So even a wrong
label tells the network how hard its image is and which classes are candidates.

Shapes: N images, C classes.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid, one_hot

from ...utils.optimize import minimize_lbfgs

MAX_FIT_ROWS = 10_000
STEP_COUNT = 40
BIAS_PENALTY = 20.0
RATE_PENALTY = 2.0
CONFUSION_PENALTY = 0.5
MIN_PLATEAU_POWER = 1.2
EPSILON = 1e-20


class LabelChannel(NamedTuple):
    """A calibration of logits, and instance-dependent label noise.

    Attributes:
        log_scale: Of the logits.
        bias: ``(C,)`` added to them.
        log_odds: ``(C,)`` of a wrong label, for an image on the boundary of its class.
        slope: The change of ``log_odds`` for each unit of margin, in the uncalibrated logits.
        similarity_power: The power of the class probabilities that a wrong label follows.
        confusion: ``(C, C)`` log weights of each true class's wrong labels.
    """

    log_scale: Tensor
    bias: Tensor
    log_odds: Tensor
    slope: Tensor
    similarity_power: Tensor
    confusion: Tensor

    def compute_log_joint(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the ``(N, C)`` joint log probability of each true class and the given label."""
        scale = self.log_scale.exp()
        is_label = one_hot(labels, logits.shape[1]).bool()
        logits = logits * scale + self.bias
        logits = logits - logits.amax(1, keepdim=True)
        log_odds = (self.log_odds + self.slope * _compute_margins(logits) / scale).clamp(-12, 12)
        similarity = (logits * self.similarity_power).exp() + EPSILON
        weights = self.confusion.exp() * (1 - torch.eye(len(self.bias), device=logits.device))
        label_weight = similarity[is_label][:, None] * (weights.T[labels] + 1e-9)
        log_error = logsigmoid(log_odds) + (label_weight.log() - (similarity @ weights.T + EPSILON).log())
        return logits.log_softmax(1) + torch.where(is_label, logsigmoid(-log_odds), log_error)

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return each label's negative log likelihood. Its gradient also passes through the margins."""
        return -self.compute_log_joint(logits, labels).logsumexp(1)

    def compute_mean_confidence(self, logits: Tensor) -> float:
        """Return the mean probability of an image's most probable class, before its label is seen."""
        return float((logits * self.log_scale.exp() + self.bias).softmax(1).amax(1).mean())

    def compute_posterior(self, logits: Tensor, labels: Tensor) -> Tensor:
        batches = zip(logits.split(MAX_FIT_ROWS), labels.split(MAX_FIT_ROWS), strict=True)
        return torch.cat([self.compute_log_joint(*batch).softmax(1) for batch in batches])


def fit_log_scale(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the log scale under which ``logits`` best predict held-out true ``labels`` (temperature scaling)."""
    log_scale = logits.new_zeros(())

    def compute_loss() -> Tensor:
        return (cross_entropy(logits * log_scale.exp(), labels, reduction="sum") + log_scale**2 / 2) / len(labels)

    minimize_lbfgs(compute_loss, [log_scale], STEP_COUNT)
    return log_scale


def fit_channel(
    logits: Tensor, labels: Tensor, log_scale: Tensor | None = None, is_dependent: bool = True
) -> LabelChannel:
    """Return the maximum a posteriori channel.

    Args:
        logits: ``(N, C)``.
        labels: ``(N,)`` as given.
        log_scale: From :func:`fit_log_scale`. Without it, the scale is fitted too.
        is_dependent: ``False`` makes the noise depend only on the class.
    """
    logits, labels = _subsample_rows(logits, labels)
    class_count = logits.shape[1]
    mean_margin = _compute_margins(logits - logits.amax(1, keepdim=True)).amax(1).mean().clamp(min=1e-3)
    shared_parameters = logits.new_tensor([0.0, -1.0, 0.0, 0.1])
    class_parameters = logits.new_zeros(2, class_count)
    confusion = logits.new_zeros(class_count, class_count)

    def build_channel() -> LabelChannel:
        fitted_log_scale, log_odds, slope, power = shared_parameters
        bias, log_odds_offsets = class_parameters
        return LabelChannel(
            log_scale=fitted_log_scale.clamp(-5, 5) if log_scale is None else log_scale,
            bias=bias,
            log_odds=log_odds + log_odds_offsets,
            slope=is_dependent * slope / mean_margin,
            similarity_power=is_dependent * power.abs().clamp(max=3),
            confusion=confusion.clamp(-15, 15),
        )

    def compute_loss() -> Tensor:
        bias, log_odds_offsets = class_parameters
        penalty = BIAS_PENALTY * bias.square().sum() + RATE_PENALTY * log_odds_offsets.square().sum()
        loss = build_channel().compute_loss(logits, labels).sum()
        return (loss + penalty + CONFUSION_PENALTY * confusion.square().sum()) / len(labels)

    minimize_lbfgs(compute_loss, [shared_parameters, class_parameters, confusion], STEP_COUNT)
    return build_channel()


def has_instance_dependence(channel: LabelChannel, logits: Tensor, labels: Tensor) -> bool:
    """Distinguish instance-dependent noise from clean labels, which a dependent channel also fits.

    Such noise has two signs. The channel calls most labels on a boundary wrong. And agreement with the labels has a
    plateau as the margin grows, so that its log odds follow a power of the margin above 1. With clean labels that
    power is at most 1, since classifiers are overconfident far from the boundary.
    """
    logits, labels = _subsample_rows(logits, labels)
    log_parameters = logits.new_zeros(2)
    bias = logits.new_zeros(logits.shape[1])

    def compute_loss() -> Tensor:
        gaps = (logits + bias).amax(1, keepdim=True) - (logits + bias) + 1e-3
        scale, power = log_parameters.clamp(-5, 2).exp()
        return cross_entropy(-scale * gaps**power, labels)

    minimize_lbfgs(compute_loss, [log_parameters, bias], STEP_COUNT)
    _, power = log_parameters.exp()
    return bool(channel.log_odds.mean() > 0 and power > MIN_PLATEAU_POWER)


def select_small_loss_rows(logits: Tensor, labels: Tensor, fraction: float) -> Tensor:
    """Return the rows of the ``fraction`` of each class's images with the smallest cross-entropy."""
    order = cross_entropy(logits, labels, reduction="none").argsort()
    rows_by_class = order[labels[order].argsort(stable=True)].split(labels.bincount().tolist())
    return torch.cat([rows[: max(round(fraction * len(rows)), 1)] for rows in rows_by_class])


def _subsample_rows(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    stride = math.ceil(len(labels) / MAX_FIT_ROWS)
    return logits[::stride], labels[::stride]


def _compute_margins(logits: Tensor) -> Tensor:
    """Return each class's log odds against all others, from logits whose maximum is 0."""
    weights = logits.exp()
    is_best = one_hot(logits.argmax(1), logits.shape[1]).bool()
    rest = weights.masked_fill(is_best, 0).sum(1, keepdim=True)  # Subtracted from the total, it would round to zero.
    return logits - (torch.where(is_best, rest, rest + 1 - weights) + EPSILON).log()
