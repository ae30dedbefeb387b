"""What the sources say about the annotated boxes.

An error that departs from the set's convention updates the corrector's probability, and may be applied. An error that
follows the convention is invisible to the corrector, so the sources alone estimate it, and it is only suggested.

Shapes: N annotations; C classes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..box_ops import compute_paired_iou
from ..structures import Boxes
from .collection import SourceEvidence, SourceProfile
from .config import EvidenceConfig
from .matching import CORRECT_IOU, SAME_OBJECT_IOU, Observations, compute_class_means
from .offsets import (
    MAD_TO_STD,
    compute_class_medians,
    compute_improvement_probability,
    decode_offsets,
    encode_offsets,
)
from .update import bin_by_iou, bin_by_score, fit_log_ratios, update_probabilities


class BoxScores(NamedTuple):
    """The columns of :class:`~noisy_det.data.results.estimates.Estimates` that concern the annotated boxes."""

    boxes: Tensor
    loose: Tensor
    better_box: Tensor
    spurious: Tensor


class OffsetPosterior(NamedTuple):
    """Where the sources put each object, relative to its annotation.

    Attributes:
        observed: ``(N, 4)`` their weighted mean offsets, or 0 where no source has a match.
        class_median: ``(N, 4)`` the median of those in the annotation's class.
        weight: ``(N,)`` in [0, 1], the best source's score relative to its typical one.
        mean: ``(N, 4)`` the posterior mean of the true offsets.
        probability: ``(N,)`` that the annotation is loose and the observed box is better.
    """

    observed: Tensor
    class_median: Tensor
    weight: Tensor
    mean: Tensor
    probability: Tensor


def compute_relative_scores(observations: Observations, profile: SourceProfile) -> Tensor:
    """Divide scores by the source's typical one, so that sources are comparable."""
    return (observations.scores / profile.typical_score).clamp(max=1)


def remove_class_bias(boxes: Tensor, labels: Tensor, profile: SourceProfile) -> Tensor:
    """Move a source's ``boxes`` to the convention of the annotators."""
    return decode_offsets(profile.class_bias[labels], boxes)


def estimate_box_accuracy(given: Boxes, loose: Tensor, evidence: SourceEvidence) -> Tensor:
    """Return the ``(C,)`` fraction of a source's boxes that are correct, measured on the annotations that are."""
    _, _, profile, observations = evidence
    iou = compute_paired_iou(remove_class_bias(observations.boxes, given.labels, profile), given.boxes)
    weights = (1 - loose) * observations.scores
    return compute_class_means((iou >= CORRECT_IOU).float(), given.labels, len(profile.is_trusted), weights)


class BoxUpdate(NamedTuple):
    """One source's log likelihood ratios for spurious and for loose boxes, and the ``(C,)`` accuracy of its boxes."""

    spurious_log_ratios: Tensor
    loose_log_ratios: Tensor
    accuracy: Tensor

    @classmethod
    def fit(cls, scores: BoxScores, given: Boxes, evidence: SourceEvidence, config: EvidenceConfig) -> "BoxUpdate":
        _, _, profile, observations = evidence
        is_covered = profile.is_trusted[given.labels]
        score_bins = bin_by_score(observations, profile.score_bin_edges)
        return cls(
            fit_log_ratios(scores.spurious, score_bins, is_covered, config.update),
            fit_log_ratios(scores.loose, bin_by_iou(observations), is_covered, config.update),
            estimate_box_accuracy(given, scores.loose, evidence),
        )

    def apply(self, scores: BoxScores, given: Boxes, evidence: SourceEvidence) -> BoxScores:
        """Update the corrector's probabilities, and fuse its corrected boxes with the source's."""
        source, _, profile, observations = evidence
        is_covered = profile.is_trusted[given.labels]
        score_bins = bin_by_score(observations, profile.score_bin_edges)
        spurious = update_probabilities(scores.spurious, score_bins, is_covered, self.spurious_log_ratios)
        loose = update_probabilities(scores.loose, bin_by_iou(observations), is_covered, self.loose_log_ratios)

        source_boxes = remove_class_bias(observations.boxes, given.labels, profile)
        success_rate = (scores.better_box / scores.loose.clamp(min=1e-6)).clamp(max=1)
        # A source that repeats the given box, or a prompted one that stays near it, says nothing about a better one.
        is_informative = compute_paired_iou(source_boxes, given.boxes) < CORRECT_IOU
        if source.is_prompted:
            is_informative &= compute_paired_iou(source_boxes, scores.boxes) >= SAME_OBJECT_IOU
        weight = is_informative * compute_relative_scores(observations, profile) * (1 - success_rate).clamp(min=0.5)
        success_rate = 1 - (1 - success_rate) * (1 - weight * self.accuracy[given.labels])
        better_box = torch.minimum(loose * success_rate, 1 - spurious).where(is_covered, scores.better_box)
        return BoxScores(scores.boxes.lerp(source_boxes, weight[:, None]), loose, better_box, spurious)


class OffsetModel(NamedTuple):
    """The ``(C, 4)`` median and standard deviation of the sources' offsets from each class's annotations."""

    median: Tensor
    std: Tensor

    @classmethod
    def fit(cls, given: Boxes, evidence: Sequence[SourceEvidence]) -> "OffsetModel":
        observed, weight = _average_offsets(given, evidence)
        observed = observed[weight > 0]
        labels = given.labels[weight > 0]
        class_count = len(evidence[0].profile.is_trusted)
        median = compute_class_medians(observed, labels, class_count)
        return cls(median, MAD_TO_STD * compute_class_medians((observed - median[labels]).abs(), labels, class_count))

    def predict(self, given: Boxes, evidence: Sequence[SourceEvidence], config: EvidenceConfig) -> OffsetPosterior:
        """Shrink each observed offset towards its class's median, as a hierarchical Gaussian model does.

        A source's error is independent from object to object, so an offset that a class shares is the annotators'.
        """
        observed, weight = _average_offsets(given, evidence)
        median = self.median[given.labels]
        mean = weight[:, None] * median.lerp(observed, config.source_reliability)
        std = self.std[given.labels] * config.source_reliability**0.5
        probability = compute_improvement_probability(mean, std, observed) * (weight > 0)
        return OffsetPosterior(observed, median, weight, mean, probability)


def _average_offsets(given: Boxes, evidence: Sequence[SourceEvidence]) -> tuple[Tensor, Tensor]:
    """Return ``observed`` and ``weight`` of :class:`OffsetPosterior`."""
    weights = torch.stack([compute_relative_scores(source.observations, source.profile) for source in evidence])
    offsets = torch.stack([encode_offsets(source.observations.boxes, given.boxes) for source in evidence])
    return (weights[..., None] * offsets).sum(0) / weights.sum(0)[:, None].clamp(min=1e-6), weights.amax(0)
