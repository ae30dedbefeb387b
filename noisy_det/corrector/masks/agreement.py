"""Model how well the segmenter agrees with the annotators, by class and size.

Shapes: N masks.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..statistics.cross_validation import FOLD_COUNT
from ..statistics.linear import CrossFittedRidge
from .config import MaskConfig

BATCH_SIZE = 20_000  # Bounds the one-hot matrix of the classes, and the number of masks that are fitted.


class ObjectTable(NamedTuple):
    """``(N,)`` columns that describe objects, whatever their mask's quality."""

    image: Tensor
    label: Tensor
    log_area: Tensor


class AgreementModel(NamedTuple):
    """A regression of the IoU between a correct mask and the segmenter's mask for its box.

    Attributes:
        mean: The mean IoU.
        log_area_range: ``(2,)`` of the fitted masks. The size term is not extrapolated.
        ridge: Of the deviation from ``mean``, on the class and on a quadratic in the log area.
        residuals: Out of fold, in ascending order.
        residual_cdf: The probability of a residual below each of ``residuals``, and then that of any.
    """

    mean: Tensor
    log_area_range: Tensor
    ridge: CrossFittedRidge
    residuals: Tensor
    residual_cdf: Tensor

    @classmethod
    def fit(cls, objects: ObjectTable, ious: Tensor, weights: Tensor, config: MaskConfig) -> "AgreementModel":
        """Fit to ``(N,)`` ``ious``. ``weights`` are the probabilities that the masks are correct."""
        class_count = int(objects.label.max()) + 1
        rows = torch.randperm(len(ious))[:BATCH_SIZE]
        objects = ObjectTable(*(column[rows] for column in objects))
        weights = weights[rows]
        mean = weights @ ious[rows] / weights.sum()
        deviations = ious[rows] - mean
        log_area_range = torch.stack([objects.log_area.min(), objects.log_area.max()])
        features = _encode_objects(objects, log_area_range, class_count)
        folds = objects.image % FOLD_COUNT
        ridge = CrossFittedRidge.fit(features, deviations[:, None], weights, folds, config.agreement_penalty)
        residuals, order = (deviations - ridge.predict(features, folds)[:, 0]).sort()
        return cls(mean, log_area_range, ridge, residuals, pad(weights[order].cumsum(0), (1, 0)) / (weights.sum() + 1))

    def predict_iou(self, objects: ObjectTable) -> Tensor:
        """Return the ``(N,)`` expected IoUs, each from the regression that was fitted without the object's image."""
        class_count = self.ridge.coefficients.shape[1] - 3  # Without the two size terms and the intercept.
        batches = map(ObjectTable, *(column.split(BATCH_SIZE) for column in objects))
        deviations = [
            self.ridge.predict(_encode_objects(batch, self.log_area_range, class_count), batch.image % FOLD_COUNT)
            for batch in batches
        ]
        return self.mean + torch.cat(deviations)[:, 0]

    def predict_exceedance(self, objects: ObjectTable, min_ious: Tensor) -> Tensor:
        """Return the ``(N,)`` probabilities that the segmenter's mask of an object reaches its ``min_ious``."""
        ranks = torch.searchsorted(self.residuals, min_ious - self.predict_iou(objects))
        return self.residual_cdf[-1] - self.residual_cdf[ranks]


def _encode_objects(objects: ObjectTable, log_area_range: Tensor, class_count: int) -> Tensor:
    """Return ``(N, 2 + class_count)`` features. A class that was not fitted has no indicator."""
    sizes = (objects.log_area.clamp(*log_area_range.tolist()) - log_area_range.mean())[:, None]
    return torch.cat([sizes, sizes.square(), objects.label[:, None] == torch.arange(class_count)], 1)
