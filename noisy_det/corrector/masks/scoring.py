"""Learn from synthetic errors whether a mask is wrong, and whether its selected candidate is then better.

Shapes: N masks; F features.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..statistics.mlp import CrossFittedMLP, fit_binary_classifier
from ..statistics.pu_classifier import PUClassifier, find_suspects
from .agreement import AgreementModel, ObjectTable
from .config import MaskConfig

EPSILON = 1e-4
EM_STEPS = 30


class MaskSample(NamedTuple):
    """A given mask or a synthetic error, with its selected candidate.

    Attributes:
        features: ``(F,)`` of the candidate and the mask.
        image: The index of its image.
        annotation: The index of the annotation that it is, or was made from.
        label: The class of that annotation.
        log_area: The logarithm of the fraction of the image that the mask covers.
        agreement: The IoU of the mask with the segmenter's mask for its box.
        change: 1 minus the candidate's IoU with the mask.
        iou_logit: The logit of the candidate's predicted IoU with the true mask.
        has_hint: Whether a second box was a prompt too.
        has_box_mismatch: Whether the annotation's box is not its mask's. Errors are far more common among these.
        is_improved: For a synthetic error, whether the candidate is nearer to the original.
    """

    features: Tensor
    image: int
    annotation: int
    label: int
    log_area: float
    agreement: float
    change: float
    iou_logit: float
    has_hint: bool
    has_box_mismatch: bool = False
    is_improved: bool = False


class SampleTable(NamedTuple):
    """The fields of N :class:`MaskSample` rows, as columns."""

    features: Tensor
    image: Tensor
    annotation: Tensor
    label: Tensor
    log_area: Tensor
    agreement: Tensor
    change: Tensor
    iou_logit: Tensor
    has_hint: Tensor
    has_box_mismatch: Tensor
    is_improved: Tensor

    @classmethod
    def stack(cls, samples: Sequence[MaskSample]) -> "SampleTable":
        features, *columns = zip(*samples, strict=True)
        return cls(torch.stack(features), *map(torch.tensor, columns))

    def get_objects(self) -> ObjectTable:
        return ObjectTable(self.image, self.label, self.log_area)


class MaskScores(NamedTuple):
    """``(N,)`` probabilities that a mask is wrong, and that its candidate is better if it is."""

    error: Tensor
    improvement: Tensor


class ErrorPrediction(NamedTuple):
    """``(N,)`` probabilities of an error, and the log likelihood ratios that do not depend on a prior."""

    probability: Tensor
    evidence: Tensor


class ErrorClassifier(NamedTuple):
    """A positive-unlabeled classifier of masks.

    Attributes:
        agreement: Gives it the agreement to expect of a correct mask.
        classifier: Calibrated on the masks that match their box.
        training_log_odds: Of its positives against its negatives, which is the prior in its scores.
        mismatch_log_odds: Of an error, among the masks that do not match their box.
    """

    agreement: AgreementModel
    classifier: PUClassifier
    training_log_odds: Tensor
    mismatch_log_odds: Tensor

    @classmethod
    def fit(cls, table: SampleTable, is_synthetic: Tensor, config: MaskConfig) -> "ErrorClassifier":
        """Refit for several rounds, each without the probable errors of the round before among its negatives."""
        is_given = ~is_synthetic
        given_objects = ObjectTable(*(column[is_given] for column in table.get_objects()))
        positive = is_synthetic.float()
        unlabeled = (is_given & ~table.has_box_mismatch).float()
        correct = negative = is_given.float()
        for _ in range(config.rounds):
            agreement = AgreementModel.fit(given_objects, table.agreement[is_given], correct[is_given], config)
            features = _build_error_features(table, agreement)
            classifier = PUClassifier.fit(
                features, positive, unlabeled, table.image, config.error_classifier, negative=negative
            )
            scores = classifier.ranker.predict_logits(features, table.image)
            training_log_odds = (positive.sum() / negative.sum().clamp(min=1)).log()
            mismatch_prior = _estimate_prior(scores[table.has_box_mismatch] - training_log_odds)
            model = cls(agreement, classifier, training_log_odds, mismatch_prior.logit())
            correct = is_given * (1 - model.predict(table, table.image, torch.zeros_like(scores)).probability)
            negative = correct * ~find_suspects(scores, is_synthetic, config.error_classifier.suspect_quantile)
        return model

    def predict(self, table: SampleTable, groups: Tensor | None, box_errors: Tensor) -> ErrorPrediction:
        """``groups`` are as for :class:`PUClassifier`. ``box_errors`` are the box stage's ``(N,)`` probabilities."""
        scores = self.classifier.ranker.predict_logits(_build_error_features(table, self.agreement), groups)
        evidence = scores - self.training_log_odds
        calibrated_logit = self.classifier.calibrator.predict(scores).probability.logit(EPSILON)
        # A wrong box that fits its mask implies a wrong mask. It counts by half, since occlusion misleads both stages.
        matching_logit = torch.logaddexp(calibrated_logit, evidence + (box_errors / 2).logit())
        logit = torch.where(table.has_box_mismatch, evidence + self.mismatch_log_odds, matching_logit)
        return ErrorPrediction(logit.sigmoid(), evidence)


class MaskScorer(NamedTuple):
    """The classifiers of errors and of improvements. Both score a training image with models that did not see it."""

    errors: ErrorClassifier
    improvements: CrossFittedMLP

    @classmethod
    def fit(cls, given: Sequence[MaskSample], synthetic: Sequence[MaskSample], config: MaskConfig) -> "MaskScorer":
        """Fit to the ``given`` masks, and to those ``synthetic`` errors that were made from them."""
        rows = {sample.annotation: row for row, sample in enumerate(given)}
        synthetic = [sample for sample in synthetic if sample.annotation in rows]
        table = SampleTable.stack([*given, *synthetic])
        errors = ErrorClassifier.fit(table, torch.arange(len(table.image)) >= len(given), config)
        probability, evidence = errors.predict(table, table.image, torch.zeros(len(table.image)))
        # Whether a candidate improves a synthetic error is known only if the original is correct.
        source_rows = [rows[sample.annotation] for sample in synthetic]
        weights = pad(1 - probability[source_rows], (len(given), 0))
        features = _build_improvement_features(table, errors.agreement, evidence)
        improvements = fit_binary_classifier(
            features, table.is_improved, weights, table.image, config.improvement_classifier
        )
        return cls(errors, improvements)

    def predict(self, samples: Sequence[MaskSample], box_errors: Tensor, out_of_fold: bool) -> MaskScores:
        """Score masks: with ``out_of_fold`` those that were fitted, and otherwise new ones."""
        table = SampleTable.stack(samples)
        groups = table.image if out_of_fold else None
        probability, evidence = self.errors.predict(table, groups, box_errors)
        features = _build_improvement_features(table, self.errors.agreement, evidence)
        improvement = self.improvements.predict_logits(features, groups).sigmoid()
        return MaskScores(probability, improvement)


def _build_error_features(table: SampleTable, agreement: AgreementModel) -> Tensor:
    return torch.column_stack([table.features, table.iou_logit, agreement.predict_iou(table.get_objects())])


def _build_improvement_features(table: SampleTable, agreement: AgreementModel, evidence: Tensor) -> Tensor:
    expected_iou = agreement.predict_iou(table.get_objects())
    columns = table.iou_logit, table.change, table.agreement, table.log_area, expected_iou, evidence, table.has_hint
    return torch.stack(columns, 1)


def _estimate_prior(evidence: Tensor) -> Tensor:
    """Return a subgroup's error rate from its log likelihood ratios, by EM with one pseudo-count of each kind."""
    prior = torch.tensor(0.5)
    for _ in range(EM_STEPS):
        prior = ((evidence + prior.logit()).sigmoid().sum() + 1) / (len(evidence) + 2)
    return prior
