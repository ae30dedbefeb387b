"""Reopen an audit directory."""

import os
from pathlib import Path
from typing import Any

from ..data import Dataset, load
from ..data.dataset import PathLike
from .audit import Audit, load_audit
from .storage.layout import JOURNAL
from .storage.state import load_original_dataset
from .storage.transaction import open_transaction


def open_audit(directory: PathLike, data: PathLike | Dataset | None = None, images: PathLike | None = None) -> Audit:
    """Open a directory that ``clean`` or ``Audit.write`` wrote. No model is loaded.

    Args:
        directory: The audit's directory.
        data: The original data set's path if it has moved, or the data set itself if it was in memory.
        images: The directory of its images, if that has moved.
    """
    directory = Path(directory)
    if (directory / JOURNAL).is_file():
        with open_transaction(directory):  # Taking the lock completes an interrupted update.
            pass
    return load_audit(directory, load_audited_dataset(directory, data, images))


def load_audited_dataset(directory: Path, data: Any, images: PathLike | None) -> Dataset:
    """``data`` is ``None`` for the stored path, a new path, a ``Dataset``, or another library's data set."""
    if data is None or isinstance(data, str | os.PathLike):
        return load_original_dataset(directory, Path(data) if data else None, images)
    return data if isinstance(data, Dataset) else load(data, images=images)
