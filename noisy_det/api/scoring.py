"""Score one or two models on the same validation images, with 95% intervals from resampling those images.

Shapes: M models, R resamples, D detections.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torchvision.ops import box_iou

from ..data.records import Array, ImageBoxes, concatenate_annotations
from ..data.results.scores import Score

RESAMPLE_COUNT = 1000
MIN_MATCH_IOU = 0.5
Detections = Sequence[tuple[ImageBoxes, Sequence[float]]]
"""For each image, the boxes that a detector found and their scores."""


class _RankedDetections(NamedTuple):
    """``(D,)`` columns, in order of descending score."""

    image_indices: Array
    labels: Array
    is_true_positive: Array


def score_accuracy(labels: Array, predictions: Sequence[Array], classes: Sequence[str]) -> list[Score]:
    """Return the overall accuracy, and then that of each class in ``labels``."""
    is_correct = np.stack(predictions) == labels
    generator = np.random.default_rng(0)
    scores = [_score_accuracy("", is_correct, generator)]
    for label in np.unique(labels):
        scores.append(_score_accuracy(classes[label], is_correct[:, labels == label], generator))
    return scores


def score_mean_average_precision(
    images: Sequence[ImageBoxes], models: Sequence[Detections], classes: Sequence[str]
) -> list[Score]:
    """Return the mAP at IoU 0.5, and then the AP of each annotated class. Ignored boxes do not count."""
    image_indices, _, labels = concatenate_annotations(images)
    is_counted = ~np.concatenate([image.is_ignored for image in images])
    present_labels, supports = np.unique(labels[is_counted], return_counts=True)
    uniform = np.full(len(images), 1 / len(images))
    resamples = np.random.default_rng(0).multinomial(len(images), uniform, RESAMPLE_COUNT)
    image_weights = np.vstack([np.ones(len(images)), resamples])
    rankings = [_rank_detections(images, detections) for detections in models]

    class_aps = []
    for label in present_labels:
        object_images = image_indices[is_counted & (labels == label)]
        class_aps.append(np.array([_compute_ap(image_weights, ranking, label, object_images) for ranking in rankings]))
    mean_aps = np.ma.masked_invalid(class_aps).mean(0).filled(np.nan)
    return [
        _summarise_resamples("", int(supports.sum()), mean_aps),
        *map(_summarise_resamples, (classes[label] for label in present_labels), supports.tolist(), class_aps),
    ]


def _score_accuracy(name: str, is_correct: Array, generator: np.random.Generator) -> Score:
    """``is_correct`` has a row for each model and a column for each image."""
    model_count, image_count = is_correct.shape
    # An image's outcome is the set of models that are correct on it. A Jeffreys prior of half a count per outcome
    # keeps the interval of a perfect score on few images from having zero width.
    outcomes = np.arange(2**model_count)[:, None] >> np.arange(model_count) & 1
    counts = np.bincount(2 ** np.arange(model_count) @ is_correct, minlength=len(outcomes))
    fractions = np.vstack([counts / counts.sum(), generator.dirichlet(counts + 0.5, RESAMPLE_COUNT)])
    return _summarise_resamples(name, image_count, (fractions @ outcomes).T)


def _summarise_resamples(name: str, support: int, values: Array) -> Score:
    """``values`` is ``(M, 1 + R)`` with the original sample first, and NaN where a resample lacks the class.

    With two models, the interval is that of their difference.
    """
    is_paired = len(values) > 1
    estimates = values[0] - values[1] if is_paired else values[0]
    low, high = np.nanquantile(estimates, [0.025, 0.975])
    low, high = np.round([min(low, estimates[0]), max(high, estimates[0])], 4).tolist()
    model_scores = values[:, 0].round(4).tolist()
    return Score(name, support, model_scores[0], model_scores[1] if is_paired else None, low, high)


def _rank_detections(images: Sequence[ImageBoxes], detections: Detections) -> _RankedDetections:
    """Match detections to annotations greedily, as PASCAL VOC does. Drop those that match an ignored box."""
    rows = []
    for image_index, (image, (detected, scores)) in enumerate(zip(images, detections, strict=True)):
        ious = box_iou(torch.tensor(detected.boxes), torch.tensor(image.boxes)).nan_to_num().numpy()
        ious *= detected.labels[:, None] == image.labels
        matched = set()
        for index in np.argsort(np.negative(scores), kind="stable"):
            match = ious[index].argmax() if ious[index].max(initial=0) >= MIN_MATCH_IOU else None
            if match is None or not image.is_ignored[match]:
                is_true_positive = match is not None and match not in matched
                rows.append((scores[index], image_index, detected.labels[index], is_true_positive))
                matched.add(match)
    confidences, *columns = np.array(rows, float).reshape(-1, 4).T
    image_indices, labels, hits = np.array(columns, int)[:, np.argsort(-confidences, kind="stable")]
    return _RankedDetections(image_indices, labels, hits == 1)


def _compute_ap(image_weights: Array, ranking: _RankedDetections, label: int, object_images: Array) -> Array:
    """Return one class's AP under each row of ``image_weights``. ``object_images`` has each object's image index."""
    detection_images = ranking.image_indices[ranking.labels == label]
    is_true_positive = ranking.is_true_positive[ranking.labels == label]
    aps = []
    for weights in image_weights:
        counts = weights[detection_images]
        object_count = weights[object_images].sum()
        precision = counts[is_true_positive].cumsum() / counts.cumsum()[is_true_positive].clip(1)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        aps.append(envelope @ counts[is_true_positive] / object_count if object_count else np.nan)
    return np.array(aps)
