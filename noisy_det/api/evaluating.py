"""From an audit and a model's predictions to that model's scores."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..audit.audit import Audit, load_audit
from ..audit.evaluation.evaluation import evaluate_predictions
from ..audit.storage.state import load_original_dataset
from ..data import Dataset
from ..data.dataset import PathLike
from ..data.io.files import read_text
from ..utils.errors import wrap_read_errors


def evaluate(
    audit: PathLike | Audit,
    predictions: Any,
    *,
    split: str | None = None,
    classes: PathLike | Sequence[str] | None = None,
    data: PathLike | Dataset | None = None,
    images: PathLike | None = None,
) -> dict[str, Any]:
    """Score a model on the given and on the corrected labels of each split, as ``noisy-det evaluate`` does.

    Args:
        audit: An audit, or its directory.
        predictions: A detector's results, as a path or as objects. For a classifier, a path, a ``DataFrame``, a dict
            from image paths to classes or scores, or an array of classes or scores in the order of the images.
        split: The splits to score, separated by commas. By default, all that have predictions.
        classes: The model's class names in its order, or a file with one on each line.
        data: The original data set or its path, if it has moved or was in memory.
        images: Its image directory, if that has moved.

    Returns:
        JSON values. Each of ``splits`` has ``scores``, ``classes``, ``noise`` and ``costly_errors``.
    """
    if isinstance(classes, str | os.PathLike):
        with wrap_read_errors(f"the class names in {classes}"):
            classes = [line.strip() for line in read_text(Path(classes)).rstrip().splitlines()]
    if not isinstance(audit, Audit):
        dataset = data if isinstance(data, Dataset) else load_original_dataset(Path(audit), data, images)
        audit = load_audit(audit, dataset)
    return evaluate_predictions(audit, predictions, split, classes)
