"""Accuracy and COCO's mAP on the given and the corrected labels, under the same bootstrap resamples of the images.

Shapes: I images, C classes, M metrics, T IoU thresholds, D detections of one class, and R columns of image weights, of
which the first is the original sample and the others are resamples.
"""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from typing import Any, NamedTuple

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval, Params

from ...data.records import Array, ImageBoxes
from ...data.results.predictions import Predictions
from ..review.matching import group_by_key

RESAMPLE_COUNT = 1000
MAX_BATCH_ELEMENTS = 4_000_000
IOU_THRESHOLDS = Params("bbox").iouThrs
RECALL_THRESHOLDS = Params("bbox").recThrs
FALSE_POSITIVE = 0
TRUE_POSITIVE = 1
IGNORED = 2

Variant = tuple[int, ImageBoxes | None]
"""An image's index, and other annotations for it, or ``None`` if the image is removed."""


class Comparison(NamedTuple):
    """A model's scores. The first axis has the given and then the corrected labels. An absent class scores NaN.

    Attributes:
        metrics: The names of the M metrics.
        overall: ``(2, M, R)``.
        classes: ``(2, C, M, R)``.
        gains: For each single edit, the change that it alone makes to the first metric on the given labels.
    """

    metrics: Sequence[str]
    overall: Array
    classes: Array
    gains: Array


def draw_image_weights(image_count: int) -> Array:
    """Return ``(I, R)``: the number of times that each image is in each sample."""
    generator = np.random.default_rng(0)
    weights = np.ones((image_count, 1 + RESAMPLE_COUNT), np.uint8)
    for column in weights.T[1:]:
        column[:] = np.bincount(generator.integers(image_count, size=image_count), minlength=image_count)
    return weights


def compare_accuracy(
    images: Sequence[ImageBoxes],
    corrections: Sequence[Variant],
    edits: Sequence[Variant],
    predicted: Array,
    class_count: int,
) -> Comparison:
    """Score the ``predicted`` class of each image. ``corrections`` apply together, and ``edits`` one at a time."""

    def get_label(image: ImageBoxes | None) -> int:
        return int(image.labels[0]) if image and len(image.labels) else class_count

    given = np.array(list(map(get_label, images)))
    corrected = given.copy()
    for index, image in corrections:
        corrected[index] = get_label(image)
    weights = draw_image_weights(len(images))
    totals = np.zeros((2, class_count, 1, weights.shape[1]))
    hits = np.zeros_like(totals)
    for side, labels in enumerate((given, corrected)):
        for label in range(class_count):
            totals[side, label] = weights[labels == label].sum(0)
            hits[side, label] = weights[(labels == label) & (predicted == label)].sum(0)
    changes = [
        int(predicted[index] == get_label(image)) - int(predicted[index] == given[index]) for index, image in edits
    ]
    gains = np.array(changes) / max(np.sum(given < class_count), 1)
    return Comparison(["accuracy"], _divide(hits.sum(1), totals.sum(1)), _divide(hits, totals), gains)


def compare_mean_average_precision(
    images: Sequence[ImageBoxes],
    corrections: Sequence[Variant],
    edits: Sequence[Variant],
    predictions: Predictions,
    class_count: int,
) -> Comparison:
    """Score ``predictions`` as COCO does. ``corrections`` apply together, and ``edits`` one at a time."""
    weights = draw_image_weights(len(images))
    class_aps = np.full((2, class_count, 2, weights.shape[1]), np.nan)
    edited_aps = np.full((len(edits), class_count), np.nan)
    for label in range(class_count):
        matcher = _ClassMatcher(predictions, label, images)
        for side, variants in enumerate(((), corrections)):
            aps = matcher.compute_ap(matcher.match(variants), weights)
            class_aps[side, label] = aps.mean(0), aps[0]
        edited_aps[:, label] = class_aps[0, label, 0, 0]
        for edit_index, match in enumerate(matcher.match(edits)):
            if match:
                edited_aps[edit_index, label] = matcher.compute_ap([match], weights[:, :1]).mean()
    overall = _average_classes(class_aps)
    return Comparison(["mAP", "mAP50"], overall, class_aps, _average_classes(edited_aps) - overall[0, 0, 0])


def compute_average_precision(outcomes: Array, detection_weights: Array, object_counts: Array) -> Array:
    """Return ``(T, R)``: the precision envelope's mean at COCO's recall thresholds, or NaN without objects.

    Args:
        outcomes: ``(T, D)`` by descending score: ``FALSE_POSITIVE``, ``TRUE_POSITIVE`` or ``IGNORED``.
        detection_weights: ``(D, R)`` the number of times that each detection counts.
        object_counts: ``(R,)``.
    """
    totals = detection_weights.cumsum(0, np.int32)
    aps = []
    for row in outcomes:
        matched = np.flatnonzero(row != FALSE_POSITIVE)  # A false positive raises neither recall nor the envelope.
        true_positives = (detection_weights[matched] * (row[matched, None] == TRUE_POSITIVE)).cumsum(0, np.int32)
        false_positives = totals[matched] - detection_weights[matched].cumsum(0, np.int32)
        precision = true_positives / (true_positives + false_positives).clip(1)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        reached_counts = np.searchsorted(RECALL_THRESHOLDS, true_positives / object_counts.clip(1), "right")
        aps.append((envelope * np.diff(reached_counts, axis=0, prepend=0)).sum(0) / len(RECALL_THRESHOLDS))
    return np.where(object_counts > 0, aps, np.nan)


class _Targets(NamedTuple):
    """The ground truth of one class in one image. Ignored regions are ignored boxes of every class."""

    boxes: list[list[float]]
    is_ignored: list[bool]


class _ImageMatch(NamedTuple):
    """The ``(T, detections of the image)`` outcomes of one class in one image, and the number of its objects."""

    image: int
    outcomes: Array
    object_count: int


class _ClassMatcher:
    """Matches one class's detections to the given annotations once, and again only where a variant differs."""

    def __init__(self, predictions: Predictions, label: int, images: Sequence[ImageBoxes]) -> None:
        rows = np.flatnonzero(predictions.labels == label)
        rows = rows[np.lexsort((predictions.image[rows], -predictions.scores[rows]))]
        self._label = label
        self._images = images
        self._boxes = predictions.boxes[rows]
        self._detection_images = predictions.image[rows]
        self._ranks = defaultdict(
            list, group_by_key(zip(self._detection_images.tolist(), range(len(rows)), strict=True))
        )
        self._outcomes = np.full((len(IOU_THRESHOLDS), len(rows)), FALSE_POSITIVE, np.int8)
        self._object_counts = np.zeros(len(images), int)
        annotated = [index for index, image in enumerate(images) if label in image.labels or image.ignored_regions]
        matches = self._match_targets([(index, self._get_targets(images[index])) for index in annotated])
        self._outcomes, self._object_counts = self._overlay(list(matches))

    def match(self, variants: Sequence[Variant]) -> list[_ImageMatch | None]:
        """Return each variant's match, or ``None`` if it leaves this class as given."""
        matches: dict[int, _ImageMatch] = {}
        changed = {}
        for position, (index, image) in enumerate(variants):
            if image is None:
                matches[position] = _ImageMatch(index, np.array(IGNORED), 0)
            elif (targets := self._get_targets(image)) != self._get_targets(self._images[index]):
                changed[position] = index, targets
        matches |= zip(changed, self._match_targets(list(changed.values())), strict=True)
        return list(map(matches.get, range(len(variants))))

    def compute_ap(self, matches: Sequence[_ImageMatch | None], image_weights: Array) -> Array:
        """Return the ``(T, R)`` AP with ``matches`` in place of those of the given annotations."""
        outcomes, object_counts = self._overlay(list(filter(None, matches)))
        annotated = np.flatnonzero(object_counts)
        batch_count = 1 + image_weights.shape[1] * max(outcomes.shape[1], len(annotated)) // MAX_BATCH_ELEMENTS
        aps = [
            compute_average_precision(
                outcomes, batch[self._detection_images], object_counts[annotated] @ batch[annotated]
            )
            for batch in np.array_split(image_weights, min(batch_count, image_weights.shape[1]), axis=1)
        ]
        return np.hstack(aps)

    def _overlay(self, matches: Sequence[_ImageMatch]) -> tuple[Array, Array]:
        outcomes = self._outcomes.copy()
        object_counts = self._object_counts.copy()
        for match in matches:
            outcomes[:, self._ranks[match.image]] = match.outcomes
            object_counts[match.image] = match.object_count
        return outcomes, object_counts

    def _get_targets(self, image: ImageBoxes) -> _Targets:
        is_member = image.labels == self._label
        return _Targets(
            [*image.boxes[is_member].tolist(), *map(list, image.ignored_regions)],
            [*image.is_ignored[is_member].tolist(), *[True] * len(image.ignored_regions)],
        )

    def _match_targets(self, cases: Sequence[tuple[int, _Targets]]) -> Iterator[_ImageMatch]:
        detections = [self._boxes[self._ranks[index]].tolist() for index, _ in cases]
        all_outcomes = _match_with_coco([targets for _, targets in cases], detections)
        for (index, targets), outcomes in zip(cases, all_outcomes, strict=True):
            yield _ImageMatch(index, outcomes, targets.is_ignored.count(False))


def _match_with_coco(targets: Sequence[_Targets], detections: Sequence[Sequence[Sequence[float]]]) -> list[Array]:
    """Return each image's ``(T, detections)`` outcomes. Its ``detections`` are in order of descending score."""
    if not targets:
        return []
    with redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
        results = _create_coco([_Targets(list(map(list, boxes)), [False] * len(boxes)) for boxes in detections])
        evaluator = COCOeval(_create_coco(targets), results, "bbox")
        evaluator.params.areaRng = [[-np.inf, np.inf]]
        evaluator.params.maxDets = [max(map(len, detections))]
        evaluator.evaluate()
    return [
        np.where(result["dtIgnore"], IGNORED, result["dtMatches"] > 0) if result else np.array(FALSE_POSITIVE)
        for result in evaluator.evalImgs
    ]


def _create_coco(images: Sequence[_Targets]) -> COCO:
    """Return a data set of one category. All scores are equal, so that the evaluator keeps the boxes' order."""
    annotations: list[dict[str, Any]] = []
    for image_id, image in enumerate(images):
        for (x1, y1, x2, y2), is_ignored in zip(*image, strict=True):
            box = [min(x1, x2), min(y1, y2), abs(x2 - x1), abs(y2 - y1)]
            fields = {"bbox": box, "area": box[2] * box[3], "iscrowd": int(is_ignored), "score": 1}
            annotations.append({"id": len(annotations) + 1, "image_id": image_id, "category_id": 1, **fields})
    coco = COCO()
    image_records = [{"id": image_id} for image_id in range(len(images))]
    coco.dataset = {"images": image_records, "categories": [{"id": 1}], "annotations": annotations}
    coco.createIndex()
    return coco


def _average_classes(values: Array) -> Array:
    """Average over axis 1, without the NaN of absent classes."""
    return _divide(np.nansum(values, 1), np.sum(~np.isnan(values), 1))


def _divide(numerators: Array, denominators: Array) -> Array:
    return numerators / np.where(denominators > 0, denominators, np.nan)
