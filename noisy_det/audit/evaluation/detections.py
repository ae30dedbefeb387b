"""Read a detector's predictions in terms of an audit's images and classes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from ...data import Dataset
from ...data.box_ops import compute_iou
from ...data.records import Array
from ...data.results.predictions import MATCH_IOU, MIN_MATCH_RATIO, Predictions, PredictionsLike, load_predictions
from ...utils.errors import UsageError
from ..review.matching import group_by_key
from .classes import map_classes


def read_detections(
    source: PredictionsLike, dataset: Dataset, selected: Sequence[int] | None, model_classes: Sequence[str] | None
) -> Predictions:
    """Return predictions whose images and labels index ``dataset``. A class that it lacks has a negative label.

    ``selected`` are the images of the splits that the user has named, if any.
    """
    source = list(source) if isinstance(source, Iterator) else source
    predictions = _load_on_images(source, dataset, selected) if selected else _load_on_any_split(source, dataset)
    labels = map_classes(
        predictions.class_keys,
        predictions.class_names,
        _count_confusions(predictions, dataset),
        dataset,
        np.unique(predictions.image).tolist(),
        model_classes,
    )
    return predictions._replace(labels=labels[predictions.labels], class_names=(), class_keys=())


def _load_on_images(source: PredictionsLike, dataset: Dataset, selected: Sequence[int]) -> Predictions:
    """An id or name that several images have means the one in ``selected``. Other images' predictions are dropped."""
    indices = sorted(selected, key=dataset.indices.__getitem__)
    subset = Dataset(dataset.reader, [dataset.indices[index] for index in indices], dataset.source)
    predictions = load_predictions(source, subset).select_images(range(len(indices)))
    if not len(predictions.image):
        raise UsageError("No prediction is on an image of the selected splits.")
    return predictions._replace(image=np.array(indices)[predictions.image])


def _load_on_any_split(source: PredictionsLike, dataset: Dataset) -> Predictions:
    """Splits often reuse ids and file names. The predictions are then on the split whose annotations they match."""
    splits = group_by_key((image.split, index) for index, image in enumerate(dataset.images))
    try:
        return _load_on_images(source, dataset, range(len(dataset)))
    except UsageError as error:
        candidates = []
        for indices in splits.values() if len(splits) > 1 else ():
            with suppress(UsageError):
                candidates.append(_load_on_images(source, dataset, indices))
        if not candidates:
            raise
        match_counts = [_count_confusions(predictions, dataset).sum() for predictions in candidates]
        if sum(MIN_MATCH_RATIO * count >= max(match_counts) for count in match_counts) > 1:
            raise UsageError(f"{error} Name the predictions' split with --split.") from error
        return candidates[int(np.argmax(match_counts))]


def _count_confusions(predictions: Predictions, dataset: Dataset) -> Array:
    """Count the annotations by the class of the most confident prediction that overlaps them, and by their own."""
    confusion = np.zeros((len(predictions.class_keys), len(dataset.classes)), int)
    for index, rows in group_by_key(
        zip(predictions.image.tolist(), range(len(predictions.image)), strict=True)
    ).items():
        image = dataset.images[index]
        is_match = compute_iou(image.boxes[:, None], predictions.boxes[rows]) >= MATCH_IOU
        best = np.where(is_match, predictions.scores[rows], -1).argmax(1)
        is_matched = is_match.any(1)
        np.add.at(confusion, (predictions.labels[rows][best[is_matched]], image.labels[is_matched]), 1)
    return confusion
