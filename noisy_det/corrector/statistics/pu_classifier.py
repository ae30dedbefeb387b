"""Learn from synthetic errors how likely each real annotation is to have the same kind of error.

The real annotations are not known to be correct, so this is learning from positive and unlabeled data (Elkan and Noto,
"Learning Classifiers from Only Positive and Unlabeled Data", KDD 2008).

Shapes: N examples; F features.
"""

from typing import NamedTuple

from torch import Tensor

from ..config import PUConfig
from .calibration import PUCalibrator, PUPrediction
from .mlp import CrossFittedMLP, fit_binary_classifier


class PUClassifier(NamedTuple):
    """A cross-fitted ranker, and the calibration of its out-of-fold scores."""

    ranker: CrossFittedMLP
    calibrator: PUCalibrator

    @classmethod
    def fit(
        cls,
        features: Tensor,
        positive: Tensor,
        unlabeled: Tensor,
        groups: Tensor,
        config: PUConfig,
        *,
        negative: Tensor | None = None,
        total: int | None = None,
    ) -> "PUClassifier":
        """Train the ranker to separate the positives from reliable negatives, and calibrate it.

        Args:
            features: ``(N, F)``.
            positive: ``(N,)`` each example's weight as a synthetic error.
            unlabeled: ``(N,)`` its weight as a real example. No example has both weights.
            groups: ``(N,)`` its image. The features do not identify an image, so duplicates may be in different folds.
            config: Of the ranker and the calibrator.
            negative: ``(N,)`` its weight as a reliable negative. By default a first ranker selects these among the
                unlabeled examples.
            total: As for :meth:`PUCalibrator.fit`.
        """
        is_positive = positive > 0
        if negative is None:
            ranker = fit_binary_classifier(features, is_positive, positive + unlabeled, groups, config.ranker)
            scores = ranker.predict_logits(features, groups)
            negative = unlabeled * ~find_suspects(scores, is_positive, config.suspect_quantile)
        ranker = fit_binary_classifier(features, is_positive, positive + negative, groups, config.ranker)
        scores = ranker.predict_logits(features, groups)
        return cls(ranker, PUCalibrator.fit(scores, positive, unlabeled, config.calibration, total))

    def predict(self, features: Tensor, groups: Tensor | None = None) -> PUPrediction:
        """Return out-of-fold probabilities for the training ``groups``, or without them those of new examples."""
        return self.calibrator.predict(self.ranker.predict_logits(features, groups))


def find_suspects(scores: Tensor, is_positive: Tensor, quantile: float) -> Tensor:
    """Mark the other examples that score above a ``quantile`` of the positives.

    As negatives, they would teach the ranker how real errors differ from synthetic ones.
    """
    positive_scores = scores[is_positive].sort().values
    if not len(positive_scores):
        return is_positive
    return ~is_positive & (scores > positive_scores[int(quantile * len(positive_scores))])
