"""Read what the user's detector predicted, and match it to a data set's images.

Classes are kept as the file numbers them. What each one means is learned from the annotations that it overlaps.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from ...utils.errors import UsageError, wrap_read_errors
from ...utils.messages import logger
from ..adapters.base import ObjectDocument
from ..box_ops import compute_iou
from ..dataset import Dataset
from ..formats.coco import CocoDocument, normalize_id
from ..io.images import is_image
from ..records import DETECTION, Array, ImageBoxes
from ..validation.units import find_unit_defects
from .prediction_files import Detection, read_detections
from .prediction_files import list_prediction_files as list_prediction_files
from .prediction_objects import parse_predictions

MATCH_IOU = 0.5
MIN_MATCH_RATIO = 1.5
MAX_COMPARED_DETECTIONS = 5000
MIN_ORDER_CHECK_IMAGES = 10
MAX_RANDOM_MATCH_FRACTION = 0.1

PredictionsLike = str | PathLike[str] | Iterable[Any]
"""A file or a directory, or the objects that a detector returned."""


class Predictions(NamedTuple):
    """P predicted boxes, ordered by image.

    Attributes:
        image: ``(P,)`` image indices.
        boxes: ``(P, 4)`` x1, y1, x2, y2 in pixels.
        labels: ``(P,)`` the detector's classes, counted from 0 in no particular order.
        scores: ``(P,)`` in [0, 1].
        class_names: The name of each of ``labels``, or nothing if the file does not name them all.
        class_keys: The detector's identifier of each of ``labels``, as text: a class index, a category id or a name.
    """

    image: Array
    boxes: Array
    labels: Array
    scores: Array
    class_names: tuple[str, ...] = ()
    class_keys: tuple[str, ...] = ()

    def select_images(self, indices: Sequence[int]) -> "Predictions":
        """Keep the predictions on the images at the ascending ``indices``, which are then counted from 0."""
        kept = np.isin(self.image, indices)
        image = np.searchsorted(indices, self.image[kept])
        return self._replace(image=image, boxes=self.boxes[kept], labels=self.labels[kept], scores=self.scores[kept])

    def compute_digest(self) -> str:
        """Digest the content, whether it came from files or from objects."""
        table = np.column_stack([self.image, self.boxes, self.labels, self.scores])
        return hashlib.sha256(table.tobytes() + repr(self.class_names).encode()).hexdigest()[:12]


def load_predictions(source: PredictionsLike, dataset: Dataset) -> Predictions:
    """Read a detector's predictions on a data set. Their image indices refer to ``dataset.with_others()``.

    Args:
        source: A file or a directory, or the objects that a detector returned. Objects that do not name their image
            are a sequence in the order of ``dataset.images``, or a mapping from file names or indices.
        dataset: An id or name that several images have means the one in its selected splits.
    """
    if dataset.task != DETECTION:
        raise UsageError("Predictions serve only detection. For classification, give your model's embeddings.")
    if isinstance(source, Predictions):
        return source
    whole = dataset.with_others()
    return read_predictions(source, whole.images, _list_image_ids(whole), len(dataset))


def read_predictions(
    source: PredictionsLike, images: Sequence[ImageBoxes], ids: Sequence[str | None], chosen_count: int
) -> Predictions:
    """Read predictions, and match them to ``images``.

    Args:
        source: As for :func:`load_predictions`.
        images: The data set's images.
        ids: Each image's COCO id, if it has one.
        chosen_count: An id or name that several images have means the one among the first ``chosen_count``.
    """
    path = Path(source) if isinstance(source, str | PathLike) else None
    with wrap_read_errors(f"the predictions in {path}" if path else "the predictions"):
        detections, unnamed_count = (read_detections(path), 0) if path else parse_predictions(source)
        if unnamed_count:
            _check_order(detections, unnamed_count, images[:chosen_count])
        indices = _ImageIndex(images, ids, chosen_count).match_detections(detections)
        pairs = list(zip(indices, detections, strict=True))
        unknown = {str(detection.image) for index, detection in pairs if index is None}
        example = f", such as {min(unknown)}" if unknown else ""
        matched = [(index, detection) for index, detection in pairs if index is not None]
        if not matched:
            raise ValueError(f"none is on an image of the data set{example}")
        predictions = _build_predictions(sorted(matched, key=lambda pair: pair[0]), images)
        _check_units(predictions, images)
    if unknown:
        logger.warning(f"Ignored the predictions on {len(unknown)} images that the data set lacks{example}.")
    return predictions


def _list_image_ids(dataset: Dataset) -> list[str | None]:
    ids: dict[int, str] = {}
    for index, (document, entry_index, _) in enumerate(dataset.reader.origins):
        if isinstance(document, CocoDocument):
            ids[index] = normalize_id(document.entries[entry_index].node["id"])
        elif isinstance(document, ObjectDocument) and "image_id" in document.entries[entry_index].node:
            ids[index] = normalize_id(document.entries[entry_index].node["image_id"])
    return [ids.get(index) for index in dataset.indices]


def _check_order(detections: Sequence[Detection], unnamed_count: int, images: Sequence[ImageBoxes]) -> None:
    """Reject unnamed predictions that match the annotations of their images no better than those of the next ones."""
    advice = "Predict on dataset.images in their order, or pass a dict from each file name to its predictions"
    if unnamed_count != len(images):
        raise ValueError(f"{unnamed_count} results name no image, and the data set has {len(images)} images. {advice}")
    ascending = sorted(detections, key=lambda detection: detection.score)
    best = {detection.image: detection for detection in ascending if isinstance(detection.image, int)}
    matched_count, shifted_count = (
        sum(_matches_annotation(detection, images[(index + shift) % len(images)]) for index, detection in best.items())
        for shift in (0, 1)
    )
    is_random = matched_count <= MIN_MATCH_RATIO * shifted_count + MAX_RANDOM_MATCH_FRACTION * len(best)
    if len(best) >= MIN_ORDER_CHECK_IMAGES and is_random and 2 * matched_count < len(best):
        raise ValueError(
            f"they name no image, and in their order the most confident box matches an annotation in only "
            f"{matched_count} of {len(best)} images. {advice}"
        )


def _matches_annotation(detection: Detection, image: ImageBoxes) -> bool:
    box = np.multiply(detection.box, np.tile(image.size, 2)).tolist() if detection.is_normalized else detection.box
    return bool((compute_iou(box, image.boxes) >= MATCH_IOU).any())


def _build_predictions(matched: Sequence[tuple[int, Detection]], images: Sequence[ImageBoxes]) -> Predictions:
    image = np.array([index for index, _ in matched])
    _, boxes, class_keys, scores, names, _, is_normalized = zip(*(detection for _, detection in matched), strict=True)
    sizes = np.array([record.size for record in images], float)[image]
    pixels = np.array(boxes, float) * np.where(np.array(is_normalized)[:, None], np.tile(sizes, 2), 1)
    confidences = np.array(scores, float)
    if not (np.isfinite(pixels).all() and np.isfinite(confidences).all() and confidences.min() >= 0):
        raise ValueError("a box or a score is not a finite number, or a score is negative")
    keys, first_rows, labels = np.unique(class_keys, return_index=True, return_inverse=True)
    class_names = tuple(str(names[row]) for row in first_rows) if all(names) else ()
    kept = (pixels[:, 2:] > pixels[:, :2]).all(1)
    confidences /= max(confidences.max(), 1)
    return Predictions(image[kept], pixels[kept], labels[kept], confidences[kept], class_names, tuple(keys.tolist()))


def _check_units(predictions: Predictions, images: Sequence[ImageBoxes]) -> None:
    indices, starts = np.unique(predictions.image, return_index=True)
    groups = zip(indices, np.split(predictions.boxes, starts[1:]), strict=False)
    predicted = [images[index]._replace(boxes=boxes, labels=np.zeros(len(boxes), int)) for index, boxes in groups]
    if predicted and 2 * len(defects := find_unit_defects(predicted)) > len(predicted):
        raise ValueError(f"the boxes have implausible units. In {predicted[defects[0].image].file}, {defects[0].where}")


class _ImageIndex:
    """Finds an image by its COCO id, by its file name, or by that name as a number, as Ultralytics writes it."""

    def __init__(self, images: Sequence[ImageBoxes], ids: Sequence[str | None], chosen_count: int) -> None:
        self._images = images
        self._chosen_count = chosen_count
        self._by_id: dict[str, list[int]] = defaultdict(list)
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._by_number: dict[str, list[int]] = defaultdict(list)
        for index, (image, image_id) in enumerate(zip(images, ids, strict=True)):
            self._by_name[image.name].append(index)
            if image_id is not None:
                self._by_id[image_id].append(index)
            if image.name.isdecimal():
                self._by_number[str(int(image.name))].append(index)

    def match_detections(self, detections: Sequence[Detection]) -> list[int | None]:
        """Return each detection's image index, or ``None`` if the data set lacks the image."""
        names = {detection.image for detection in detections if not detection.is_id}
        by_name = {name: self._find_image(name) for name in names}
        candidates = self._interpret_ids([detection for detection in detections if detection.is_id])
        by_id = {key: self._select_image(key, indices) for key, indices in candidates.items()}
        return [
            by_id[str(detection.image)] if detection.is_id else by_name[detection.image] for detection in detections
        ]

    def _find_image(self, name: str | int) -> int | None:
        if isinstance(name, int):
            return name if 0 <= name < len(self._images) else None
        return self._select_image(name, self._find_by_name(name))

    def _interpret_ids(self, detections: Sequence[Detection]) -> dict[str, list[int]]:
        """Decide, for the whole file, whether ``image_id`` is the COCO id or the file's stem."""
        keys = {str(detection.image) for detection in detections}
        as_ids = {key: self._by_id.get(key, []) for key in keys}
        as_stems = {key: self._by_number.get(key) or self._find_by_name(key) for key in keys}
        id_count, stem_count = (sum(map(bool, candidates.values())) for candidates in (as_ids, as_stems))
        if as_ids == as_stems or not (id_count and stem_count):
            return as_ids if id_count else as_stems
        id_matches, stem_matches = (self._count_matches(detections, candidates) for candidates in (as_ids, as_stems))
        if max(id_matches, stem_matches) > MIN_MATCH_RATIO * min(id_matches, stem_matches):
            return as_ids if id_matches > stem_matches else as_stems
        if id_count == stem_count:
            logger.warning(
                "The predictions' image_id values match both COCO ids and file names, and are read as COCO ids. If "
                "they are file names, give each prediction a file_name."
            )
        return as_stems if stem_count > id_count else as_ids

    def _count_matches(self, detections: Sequence[Detection], candidates: Mapping[str, list[int]]) -> int:
        """Count the most confident detections that coincide with an annotation of their candidate image."""
        confident = sorted(detections, key=lambda detection: -detection.score)[:MAX_COMPARED_DETECTIONS]
        return sum(
            _matches_annotation(detection, self._images[index])
            for detection in confident
            for index in candidates[str(detection.image)][:1]
        )

    def _find_by_name(self, name: str) -> list[int]:
        path = PureWindowsPath(name)  # It accepts both kinds of slash.
        indices = self._by_name.get(path.name) or (self._by_name.get(path.stem, []) if is_image(name) else [])
        for depth in range(1, len(path.parts)):  # Among images of one name, prefer those whose directories agree.
            directories = path.parent.parts[-depth:]
            matches = [index for index in indices if self._images[index].file.parent.parts[-depth:] == directories]
            if len(matches) < 2:
                return matches or indices
            indices = matches
        return indices

    def _select_image(self, key: str, candidates: list[int]) -> int | None:
        indices = [index for index in candidates if index < self._chosen_count] or candidates
        if len({self._images[index].file for index in indices}) > 1:
            raise UsageError(f"{key} may mean {self._images[indices[0]].file} or {self._images[indices[-1]].file}")
        return indices[0] if indices else None
