"""Map a model's classes to a data set's."""

from collections.abc import Mapping, Sequence
from unicodedata import normalize

import numpy as np
from scipy.optimize import linear_sum_assignment

from ...data import Dataset
from ...data.formats.coco import CocoDocument, normalize_id
from ...data.records import Array, concatenate_annotations
from ...utils.errors import UsageError
from ...utils.messages import logger

UNKNOWN_CLASS = -1
INDEX_OFFSETS = 0, -1, 1  # Models count from 0 or 1, and a data set may start with an unused parent category.
MIN_AGREEMENT_FRACTION = 2 / 3
MIN_AGREEMENT_GAP = 5
MAX_LISTED_CLASSES = 8


def map_classes(
    keys: Sequence[str],
    names: Sequence[str],
    confusion: Array,
    dataset: Dataset,
    image_indices: Sequence[int],
    model_classes: Sequence[str] | None,
) -> Array:
    """Return the data set's class index, or ``UNKNOWN_CLASS``, for each of a model's K classes.

    Names are matched as text. Numbers are read by the usual numbering that agrees best with the annotations.

    Args:
        keys: The model's identifier of each class.
        names: The name of each class, or nothing if the predictions have none.
        confusion: ``(K, classes)`` the number of annotations of each class that the model gives each of its classes.
        dataset: The data set.
        image_indices: The images that have predictions.
        model_classes: The user's list of the model's class names, which overrides ``names``.
    """
    labels_by_name = _index_class_names(dataset)
    is_numbered = all(key.isdecimal() for key in keys)
    is_inferred = is_numbered and not model_classes and all(name.isdecimal() for name in names)

    def look_up(texts: Sequence[str]) -> list[int]:
        return [labels_by_name.get(text, labels_by_name.get(_fold_name(text), UNKNOWN_CLASS)) for text in texts]

    def shift_keys(labels: Sequence[int], offset: int) -> list[int]:
        indices = (int(key) + offset for key in keys)
        return [labels[index] if 0 <= index < len(labels) else UNKNOWN_CLASS for index in indices]

    if is_inferred:
        category_labels = _index_category_ids(dataset, image_indices)
        candidates = [[category_labels.get(key, UNKNOWN_CLASS) for key in keys], look_up(names or keys)]
        candidates += [shift_keys(range(len(dataset.classes)), offset) for offset in INDEX_OFFSETS]
    elif is_numbered and model_classes:
        candidates = [shift_keys(look_up(model_classes), offset) for offset in INDEX_OFFSETS[:2]]
    else:
        candidates = [look_up(names or keys)]
    labels = max(np.array(candidates), key=lambda labels: (_count_agreement(confusion, labels), (labels >= 0).sum()))
    if is_inferred:
        _check_numbering(confusion, labels, keys, dataset.classes)
    _report_unknown_classes(labels, keys if model_classes else names or keys, dataset.classes)
    return labels


def _fold_name(name: str) -> str:
    return "".join(filter(str.isalnum, normalize("NFKC", name).casefold())) or name


def _index_class_names(dataset: Dataset) -> dict[str, int]:
    """Index the classes by exact and by folded name. Of two classes with one name, the more frequent one is meant."""
    counts = np.bincount(concatenate_annotations(dataset.images)[2], minlength=len(dataset.classes))
    exact = {dataset.classes[label]: label for label in np.argsort(counts, kind="stable").tolist()}
    return {_fold_name(name): label for name, label in exact.items()} | exact


def _index_category_ids(dataset: Dataset, image_indices: Sequence[int]) -> Mapping[str, int]:
    """Map COCO category ids to class indices. Where files number them differently, ``image_indices`` decide."""
    labels = {}
    for index in [*range(len(dataset)), *image_indices] if dataset.reader.origins else ():
        document, entry_index, record_indices = dataset.reader.origins[dataset.indices[index]]
        if isinstance(document, CocoDocument):
            records = document.entries[entry_index].records
            for record_index, label in zip(record_indices, dataset.images[index].labels.tolist(), strict=True):
                labels[normalize_id(records[record_index]["category_id"])] = label
    return labels


def _count_agreement(confusion: Array, labels: Array) -> int:
    rows = np.flatnonzero(labels != UNKNOWN_CLASS)
    return int(confusion[rows, labels[rows]].sum())


def _check_numbering(confusion: Array, labels: Array, keys: Sequence[str], classes: Sequence[str]) -> None:
    """Reject ``labels`` if another one-to-one assignment explains far more of the annotations."""
    rows, columns = linear_sum_assignment(confusion, maximize=True)
    counts = confusion[rows, columns]
    agreement = _count_agreement(confusion, labels)
    is_consistent = 2 * counts.sum() > confusion.sum()
    if is_consistent and agreement < min(MIN_AGREEMENT_FRACTION * counts.sum(), counts.sum() - MIN_AGREEMENT_GAP):
        example = (counts * (labels[rows] != columns)).argmax()
        raise UsageError(
            f"The predictions number their classes differently from the data set: class {keys[rows[example]]} is "
            f"mostly on '{classes[columns[example]]}'. List the model's class names in order, with --classes FILE."
        )


def _report_unknown_classes(labels: Array, names: Sequence[str], classes: Sequence[str]) -> None:
    unknown = [name for name, label in zip(names, labels, strict=True) if label == UNKNOWN_CLASS]
    if len(unknown) == len(names):
        raise UsageError(
            f"None of the predicted classes ({_format_names(unknown)}) is a class of the data set "
            f"({_format_names(classes)}). List the data set's name for each model class, with --classes FILE."
        )
    if unknown:
        logger.warning(f"The data set lacks {len(unknown)} of the predicted classes: {_format_names(unknown)}.")


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(names[:MAX_LISTED_CLASSES]) + (", ..." if len(names) > MAX_LISTED_CLASSES else "")
