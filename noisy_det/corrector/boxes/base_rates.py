"""Adapt a fitted box corrector to the error rates of a new batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...data.records import Array
from ...data.results.estimates import Estimates
from ..statistics.calibration import PUCalibrator
from ..statistics.prior import estimate_logit_shift
from ..statistics.pu_classifier import PUClassifier
from ..structures import Boxes
from .config import BoxConfig
from .decision import Decision, ScoringModels, predict_decision
from .networks.features import DatasetFeatures
from .scoring import BoxScorer


class BaseRates(NamedTuple):
    """A box corrector's mean probabilities on its training set: over the annotations, and over the candidates."""

    wrong_class: float
    loose: float
    spurious: float
    missing: float

    @classmethod
    def measure(cls, estimates: Estimates, trusted: Array | None) -> "BaseRates":
        """The ``trusted`` annotations are left out, since their probabilities are not the corrector's."""
        rows = estimates.judged if trusted is None else estimates.judged & ~trusted
        columns = [column[rows] for column in (estimates.wrong_class, estimates.loose, estimates.spurious)]
        columns.append(estimates.found_probability)
        return cls._make(float(column.sum()) / max(len(column), 1) for column in columns)

    def predict_decision(
        self, models: ScoringModels, features: DatasetFeatures, folds: Tensor, ignored: Boxes, config: BoxConfig
    ) -> Decision:
        """As :func:`~noisy_det.corrector.boxes.decision.predict_decision`, at the error rates of these images."""
        edits, _, missing, _ = predict_decision(models, features, folds, ignored, config)
        wrong_class = 1 - edits.class_posterior.gather(1, features.annotations.labels[:, None]).flatten()
        loose_shift = estimate_logit_shift(edits.loose, self.loose)
        spurious_shift = estimate_logit_shift(edits.spurious, self.spurious)
        models = models._replace(
            boxes=_shift_box_scorer(models.boxes, loose_shift, spurious_shift),
            labels=models.labels.shift_error_odds(estimate_logit_shift(wrong_class, self.wrong_class)),
        )
        if scorer := models.missing:
            classifier = _shift_classifier(scorer.classifier, estimate_logit_shift(missing.probability, self.missing))
            models = models._replace(missing=scorer._replace(classifier=classifier))
        return predict_decision(models, features, folds, ignored, config)


def _shift_box_scorer(scorer: BoxScorer, loose_shift: float, spurious_shift: float) -> BoxScorer:
    classifiers = scorer.classifiers._replace(
        loose=_shift_classifier(scorer.classifiers.loose, loose_shift),
        spurious=_shift_classifier(scorer.classifiers.spurious, spurious_shift),
        isolated=_shift_calibrator(scorer.classifiers.isolated, spurious_shift),
    )
    if untrained := scorer.untrained:
        untrained = untrained._replace(calibrator=_shift_calibrator(untrained.calibrator, spurious_shift))
    return scorer._replace(classifiers=classifiers, untrained=untrained)


def _shift_classifier(classifier: PUClassifier, shift: float) -> PUClassifier:
    return classifier._replace(calibrator=_shift_calibrator(classifier.calibrator, shift))


def _shift_calibrator(calibrator: PUCalibrator, shift: float) -> PUCalibrator:
    probability = torch.sigmoid(calibrator.curves.probability.clamp(0, 1).logit() + shift)
    return calibrator._replace(curves=calibrator.curves._replace(probability=probability))
