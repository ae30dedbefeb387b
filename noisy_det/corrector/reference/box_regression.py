"""Regress the true box from the annotation, its class and each source's box.

Shapes: N annotations; F features.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..box_ops import compute_box_sizes
from ..evidence.loose_boxes import compute_relative_scores
from ..evidence.offsets import compute_improvement_probability, encode_offsets
from ..evidence.pipeline import WeighedEvidence
from ..statistics.linear import CrossFittedRidge
from .comparison import Comparison
from .config import ReferenceConfig


class BoxPrediction(NamedTuple):
    """The ``(N, 4)`` predicted offsets, and the ``(N,)`` uncalibrated probability that the move fixes a loose box."""

    offsets: Tensor
    probability: Tensor


class EffectEncoder(NamedTuple):
    """The classes that have an effect of their own, and the ``(2,)`` mean log sides of a box."""

    labels: Tensor
    mean_log_sides: Tensor


class BoxRegression(NamedTuple):
    """Learns the residual of the estimate without a reference, which it thus returns if it learns nothing.

    Attributes:
        encoder: Of the classes and the sizes.
        ridge: Its last fold is that of the images outside the reference, and has no example to leave out.
        std: ``(4,)`` of the true offsets around the held-out predictions.
    """

    encoder: EffectEncoder
    ridge: CrossFittedRidge
    std: Tensor

    @classmethod
    def fit(
        cls,
        evidence: WeighedEvidence,
        corrector_boxes: Tensor,
        comparison: Comparison,
        folds: Tensor,
        config: ReferenceConfig,
    ) -> "BoxRegression":
        given = evidence.annotations.given
        is_matched = comparison.is_matched
        targets = encode_offsets(comparison.truth.boxes, given.boxes).clamp(-config.max_offset, config.max_offset)
        encoder = EffectEncoder(given.labels[is_matched].unique(), compute_box_sizes(given.boxes).log().mean(0))
        features = _build_edge_features(evidence, corrector_boxes, encoder, config)
        ridge = CrossFittedRidge.fit(
            features[is_matched].flatten(0, 1),
            (targets - _get_prior_offsets(evidence))[is_matched].reshape(-1, 1),
            torch.ones(4 * int(is_matched.sum())),
            folds[is_matched].repeat_interleave(4),
            config.noise_std**2,
            config.max_folds + 1,
        )
        offsets = _predict_offsets(ridge, features, evidence, folds, config)
        return cls(encoder, ridge, (targets - offsets)[is_matched].square().mean(0).sqrt())

    def predict(
        self, evidence: WeighedEvidence, corrector_boxes: Tensor, folds: Tensor, config: ReferenceConfig
    ) -> BoxPrediction:
        """Predict each annotation on a reference image without that image's fold, and the others with all of them."""
        features = _build_edge_features(evidence, corrector_boxes, self.encoder, config)
        offsets = _predict_offsets(self.ridge, features, evidence, folds, config)
        return BoxPrediction(offsets, compute_improvement_probability(offsets, self.std.expand_as(offsets), offsets))


def _get_prior_offsets(evidence: WeighedEvidence) -> Tensor:
    return evidence.offsets.mean if evidence.offsets else torch.zeros_like(evidence.annotations.given.boxes)


def _predict_offsets(
    ridge: CrossFittedRidge, features: Tensor, evidence: WeighedEvidence, folds: Tensor, config: ReferenceConfig
) -> Tensor:
    residuals = ridge.predict(features.flatten(0, 1), folds.repeat_interleave(4)).view(-1, 4)
    return (_get_prior_offsets(evidence) + residuals).clamp(-config.max_offset, config.max_offset)


def _build_edge_features(
    evidence: WeighedEvidence, corrector_boxes: Tensor, encoder: EffectEncoder, config: ReferenceConfig
) -> Tensor:
    """Return ``(N, 4, F)`` features, each scaled by the prior standard deviation of its coefficient."""
    given = evidence.annotations.given
    offsets = [encode_offsets(corrector_boxes, given.boxes)]
    for source in evidence.sources:
        weights = compute_relative_scores(source.observations, source.profile)
        offsets.append(weights[:, None] * encode_offsets(source.observations.boxes, given.boxes))
    if evidence.offsets:
        offsets.append(evidence.offsets.class_median)
    source_features = torch.stack(offsets, 2).clamp(-config.max_offset, config.max_offset)

    log_sides = compute_box_sizes(given.boxes).log()
    is_class = (given.labels[:, None] == encoder.labels).float()
    effects = torch.column_stack([torch.ones(len(is_class)), log_sides - encoder.mean_log_sides, is_class])
    edge_effects = (torch.eye(4)[:, :, None] * effects[:, None, None]).flatten(2)
    shared_effects = effects[:, None].expand(-1, 4, -1)
    effect_features = torch.cat([edge_effects, shared_effects], 2)
    return torch.cat([config.source_weight_std * source_features, config.effect_std * effect_features], 2)
