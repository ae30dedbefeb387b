"""Add a sample of images to an audit directory: as ``sample.csv``, and on its page."""

from pathlib import Path

from ..data import Dataset
from ..data.dataset import PathLike
from ..utils.errors import UsageError
from ..utils.output import replace_file
from . import SAMPLE_SIZE
from .audit import load_audit
from .sampling import select_sample
from .storage.layout import SAMPLE_TABLE
from .storage.state import load_original_dataset
from .storage.tables import render_csv

SAMPLE_COLUMNS = "image", "split", "selection", "annotations"


def sample(
    out: PathLike, count: int = SAMPLE_SIZE, data: PathLike | Dataset | None = None, images: PathLike | None = None
) -> list[str]:
    """Do what ``noisy-det sample`` does, and return the images' names. ``data`` may also be the data set itself."""
    if count < 1:
        raise UsageError(f"count must be at least 1, not {count}.")
    directory = Path(out)
    dataset = data if isinstance(data, Dataset) else load_original_dataset(directory, data, images)
    dataset.require_images()
    audit = load_audit(directory, dataset)
    random_part, informative_part = select_sample(audit.review, count, audit.reference_indices)
    if not random_part:
        raise UsageError(f"{directory} has no image to sample: each is complete, removed or unreadable.")
    audit.sample_indices = [*random_part, *informative_part]
    audit.update(directory)
    names = audit.dataset.names
    rows = [
        (names[index], audit.dataset.images[index].split, selection, len(audit.dataset.images[index].labels))
        for selection, indices in (("random", random_part), ("informative", informative_part))
        for index in indices
    ]
    replace_file(directory / SAMPLE_TABLE, render_csv(SAMPLE_COLUMNS, rows))
    return [names[index] for index in audit.sample_indices]
