"""Margins between the two best classes, and what they say about an example's difficulty and the classes' separability.

Shapes: N examples, C classes.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .classifiers import ClassScores


class MarginDistribution(NamedTuple):
    """The margins of a training set.

    Attributes:
        score_scale: ``(C,)`` factors that make the scores of frequent and rare classes comparable.
        class_margins: ``(C,)`` the mean margin of each predicted class, shrunk towards the overall mean.
        relative_margins: ``(N,)`` each margin over that of its class, in ascending order.
    """

    score_scale: Tensor
    class_margins: Tensor
    relative_margins: Tensor

    @classmethod
    def fit(cls, scores: ClassScores) -> "MarginDistribution":
        score_scale = compute_score_scale(scores)
        classifier_margins, predicted = compute_margins(scores, score_scale)
        margins = classifier_margins.mean(0)
        sums = torch.zeros_like(score_scale).index_add(0, predicted, margins)
        class_margins = (sums + 3 * margins.mean()) / (predicted.bincount(minlength=len(sums)) + 3)
        class_margins = class_margins.clamp(min=1e-6)
        return cls(score_scale, class_margins, (margins / class_margins[predicted]).sort().values)

    def rank_difficulty(self, scores: ClassScores) -> Tensor:
        """Return each example's rank by margin, from -0.5 for the easiest to 0.5 for the hardest."""
        classifier_margins, predicted = compute_margins(scores, self.score_scale)
        relative_margins = classifier_margins.mean(0) / self.class_margins[predicted]
        return 0.5 - torch.searchsorted(self.relative_margins, relative_margins) / len(self.relative_margins)

    def estimate_separability(self) -> float:
        """Estimate the typical log odds of the best class against the next, without using the labels.

        Uninformative scores have half-normal margins. The better the classes are separated, the further the mean
        margin exceeds its standard deviation. The factors are empirical: see "Calibration" in docs/labels.md.
        """
        margins = self.relative_margins
        ratio = float(margins.mean() / margins.std(correction=0).clamp(min=1e-6)) * (1 - len(margins) ** -0.5)
        return 4.2 * (1 - 0.5 / len(self.score_scale)) * max(ratio**2 - 2 / (math.pi - 2), 0.05) ** 0.5


def compute_score_scale(scores: ClassScores) -> Tensor:
    deviation = (scores.linear + scores.local).std(0, correction=0).clamp(min=1e-6)
    return 1 / (deviation * deviation.mean()).sqrt()


def compute_margins(scores: ClassScores, score_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Return each classifier's margin between the two best classes of their sum, ``(2, N)``, and the best class."""
    top_classes = ((scores.linear + scores.local) * score_scale).topk(2).indices
    margins = [-(column.gather(1, top_classes) * score_scale[top_classes]).diff().squeeze(1) for column in scores]
    best_classes, _ = top_classes.unbind(1)
    return torch.stack(margins), best_classes
