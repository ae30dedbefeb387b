"""Read a classifier's predictions in terms of an audit's images and classes."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any
from unicodedata import normalize

import numpy as np

from ...data import Dataset
from ...data.formats.fields import format_value
from ...data.formats.table_columns import LABEL_COLUMNS, PATH_COLUMNS
from ...data.io.files import read_bytes
from ...data.records import Array
from ...data.text.csv_text import CsvText, normalize_column_name
from ...utils.errors import UsageError, wrap_read_errors
from ...utils.messages import logger
from ..review.matching import group_by_key
from .classes import map_classes

PREDICTION_COLUMNS = (
    *("prediction", "predicted", "pred", "pred_class", "pred_label", "predicted_class", "predicted_label"),
    *("y_pred", "top1", "preds", "predictions"),
)
SCORE_PREFIXES = "", "prob_", "probability_", "p_", "score_", "logit_"
SUPPORTED = "Save them as a CSV with the columns path and prediction, as JSON, or as a .npy array"

NamedPredictions = list[tuple[str, Any]]
"""Pairs of an image's path and its predicted class, or its score for each class."""


def read_class_predictions(
    source: Any, dataset: Dataset, selected: Sequence[int] | None, model_classes: Sequence[str] | None
) -> tuple[Array, Array]:
    """Return the indices of the predicted images, and their classes. A class that ``dataset`` lacks is negative.

    ``selected`` are the images of the splits that the user has named, if any.
    """
    is_file = isinstance(source, str | os.PathLike)
    with wrap_read_errors(f"the predictions in {source}" if is_file else "the predictions"):
        content = _read_file(Path(source), dataset.classes) if is_file else source
        if (named := _list_named_predictions(content, dataset.classes)) is None:
            values = content.tolist() if hasattr(content, "tolist") else list(content)
            pairs = list(zip(_find_images_by_count(len(values), dataset, selected), values, strict=True))
        else:
            pairs = _match_images(named, dataset, selected)
        keys_by_image = _collect_class_keys(pairs, dataset)
    image_indices = np.array(list(keys_by_image))
    keys, key_indices = np.unique(list(keys_by_image.values()), return_inverse=True)
    confusion = np.zeros((len(keys), len(dataset.classes)), int)
    for index, key_index in zip(image_indices, key_indices, strict=True):
        confusion[key_index, dataset.images[index].labels] += 1
    return image_indices, map_classes(keys.tolist(), (), confusion, dataset, (), model_classes)[key_indices]


def _read_file(path: Path, classes: Sequence[str]) -> Any:
    suffix = path.suffix.lower()
    if not path.exists():
        raise UsageError("it does not exist")
    if suffix == ".npy":
        return np.load(path, allow_pickle=False)
    if suffix == ".json":
        return json.loads(read_bytes(path))
    if suffix not in (".csv", ".tsv"):
        raise UsageError(f"it is not a format for a classifier's predictions. {SUPPORTED}")
    table = CsvText(read_bytes(path), PATH_COLUMNS)
    rows = table.list_data_rows()
    return [{name: table.get_cell(row, column) for name, column in table.columns.items()} for row in rows]


def _list_named_predictions(content: Any, classes: Sequence[str]) -> NamedPredictions | None:
    """Return ``None`` for a sequence that names no images."""
    if hasattr(content, "columns"):
        content = content.to_dict("records")
    if isinstance(content, Mapping):
        return [(str(name), value) for name, value in content.items()]
    if not len(content):
        raise UsageError("there are none")
    if not (isinstance(content, Sequence) and isinstance(content[0], Mapping)):
        return None
    columns = {normalize_column_name(str(name)): name for name in content[0]}
    path_column = next(filter(None, map(columns.get, (*PATH_COLUMNS, "name"))), None)
    class_column = next(filter(None, map(columns.get, PREDICTION_COLUMNS)), None)
    # Beside scores or a prediction, a label column holds the given labels.
    score_columns = {} if class_column else _find_score_columns(columns, classes)
    class_column = class_column or next(filter(None, map(columns.get, LABEL_COLUMNS)), None)
    if not (path_column and (class_column or score_columns)):
        raise UsageError(f"they have the columns {', '.join(columns)}, and need path and prediction")
    if score_columns:
        return [
            (str(record[path_column]), {name: record[column] for name, column in score_columns.items()})
            for record in content
        ]
    return [(str(record[path_column]), record[class_column]) for record in content]


def _find_score_columns(columns: Mapping[str, Any], classes: Sequence[str]) -> dict[str, Any]:
    """Return the column of each class's score, by the class's name or index, or nothing if a class lacks one."""
    for prefix in SCORE_PREFIXES:
        for keys in (classes, list(map(str, range(len(classes))))):
            if all(prefix + normalize_column_name(key) in columns for key in keys):
                return {key: columns[prefix + normalize_column_name(key)] for key in keys}
    return {}


def _find_images_by_count(count: int, dataset: Dataset, selected: Sequence[int] | None) -> list[int]:
    """Return the images that ``count`` unnamed predictions are on, in the order of the input."""
    splits = group_by_key((image.split, index) for index, image in enumerate(dataset.images))
    candidates = {"the selected splits": selected} if selected else {"all splits": range(len(dataset))}
    if not selected and len(splits) > 1:
        candidates |= splits
    matches = [indices for indices in candidates.values() if len(indices) == count]
    if len(matches) != 1:
        sizes = ", ".join(f"{len(indices)} in {name}" for name, indices in candidates.items())
        raise UsageError(
            f"the {count} predictions name no images, and the numbers of images are {sizes}. Give one prediction for "
            "each image of a split, and name that with --split"
        )
    return sorted(matches[0], key=dataset.indices.__getitem__)


def _match_images(named: NamedPredictions, dataset: Dataset, selected: Sequence[int] | None) -> list[tuple[int, Any]]:
    """Match by the end of the path. The directory that all predicted paths share may be that of another machine."""
    paths = [_split_path(name) for name, _ in named]
    image_paths = [_split_path(image.file.absolute().as_posix()) for image in dataset.images]
    by_name = group_by_key(
        (name, index) for index, path in enumerate(image_paths) for name in {path[-1], PurePosixPath(path[-1]).stem}
    )

    def find_images(path: tuple[str, ...]) -> list[int]:
        return [index for index in by_name.get(path[-1], ()) if image_paths[index][-len(path) : -1] == path[:-1]]

    shared_count = len(os.path.commonprefix([path[:-1] for path in paths]))  # noqa: RUF071
    attempts = ([find_images(path[start:]) for path in paths] for start in range(shared_count + 1))
    matches: list[list[int]] = next(filter(any, attempts), [[]] * len(paths))
    if unknown := [name for (name, _), indices in zip(named, matches, strict=True) if not indices]:
        if len(unknown) == len(named):
            raise UsageError(f"none is on an image of the data set, such as '{unknown[0]}'")
        logger.warning(
            f"Ignored the predictions on {len(unknown)} images that the data set lacks, such as {unknown[0]}."
        )
    allowed = set(selected or range(len(dataset)))
    pairs = zip(named, matches, strict=True)
    return [
        (index, value) for (name, value), indices in pairs for index in _select_image(name, indices, allowed, dataset)
    ]


def _split_path(name: str) -> tuple[str, ...]:
    return PurePosixPath(normalize("NFC", name).replace("\\", "/")).parts or ("",)


def _select_image(name: str, candidates: Sequence[int], allowed: Collection[int], dataset: Dataset) -> list[int]:
    indices = [index for index in candidates if index in allowed]
    if len(files := sorted({dataset.images[index].file for index in indices})) > 1:
        raise UsageError(f"'{name}' may mean {files[0]} or {files[1]}. Give longer paths, or a split with --split")
    return indices[:1]


def _collect_class_keys(pairs: Sequence[tuple[int, Any]], dataset: Dataset) -> dict[int, str]:
    keys: dict[int, str] = {}
    for index, value in pairs:
        if not (key := _get_class_key(value)):
            raise UsageError(f"the prediction for {dataset.names[index]} is blank")
        if keys.setdefault(index, key) != key:
            raise UsageError(f"{dataset.names[index]} has two predictions, '{keys[index]}' and '{key}'")
    if not keys:
        raise UsageError("none is on an image of the selected splits")
    return keys


def _get_class_key(value: Any) -> str:
    """Return a class as text. Of scores, by class name or by index, return the class with the highest."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple) and len(value) == 1:
        return _get_class_key(value[0])
    if isinstance(value, Mapping | list | tuple):
        by_class = value if isinstance(value, Mapping) else dict(enumerate(value))
        scores = np.array(list(by_class.values()), float)
        if np.isnan(scores).any():
            raise ValueError("a score is not a number")
        return format_value(list(by_class)[scores.argmax()])
    if isinstance(value, float) and value % 1 > 0:
        raise ValueError(f"{value:g} is not a class. Give a class, or a score for each class")
    return format_value(value).removesuffix(".0")
