"""The scores of annotations that a model made. Such a model has no policy, so its systematic errors are corrected."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...data.records import ImageBoxes
from ..structures import Boxes
from .matching import CORRECT_IOU, suppress_duplicates
from .sources.base import Detections


def read_annotation_scores(images: Sequence[ImageBoxes]) -> Tensor:
    """Return the score of every annotation, or NaN for one that has none."""
    scores = [np.full(len(image.labels), np.nan) if image.scores is None else image.scores for image in images]
    # Boxes that a reviewer drew come after the scored ones.
    padded = [
        np.append(known, [np.nan] * (len(image.labels) - len(known)))
        for image, known in zip(images, scores, strict=True)
    ]
    return torch.tensor(np.concatenate(padded)).float()


def is_model_made(scores: Tensor) -> bool:
    """Tools also write a constant score on people's annotations."""
    return bool((scores < 1).float().mean() > 0.5) and len(scores[scores < 1].unique()) > 1


def estimate_false_positives(given: Boxes, scores: Tensor, spurious: Tensor) -> Tensor:
    """Raise the ``(N,)`` probability of a spurious box by a low score, and to 1 for a duplicate with a lower score.

    A score is on its model's scale, which need not be a probability, so alone it makes a box at most half doubtful.
    """
    scores = scores.nan_to_num(1).clamp(0, 1)
    is_duplicate = scores < 1
    is_duplicate[suppress_duplicates(Detections(*given, scores), CORRECT_IOU)] = False
    return torch.maximum(spurious, (1 - scores) / 2).masked_fill(is_duplicate, 1)
