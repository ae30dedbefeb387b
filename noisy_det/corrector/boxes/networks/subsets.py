"""Bound the memory that a data set of any size takes: choose a training subset, and split the set into chunks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....data.records import Array
from ....utils.batching import split_by_cost
from .config import FeatureConfig

MIN_CLASS_EXAMPLES = 20


class ImageRecord(NamedTuple):
    """The rows of an image's annotations, the digest of its pixels, and the digest of all that shapes its features."""

    rows: range
    content_key: str
    key: str


def list_annotation_rows(records: Sequence[ImageRecord], indices: Sequence[int]) -> Tensor:
    return torch.tensor([row for index in indices for row in records[index].rows], dtype=torch.long)


def select_training_images(
    records: Sequence[ImageRecord], cell_counts: Sequence[float], config: FeatureConfig
) -> list[int]:
    """Return the ascending indices of the images that the networks train on."""
    order = _order_images(records)
    cumulative_cells = np.cumsum([cell_counts[index] for index in order])
    cumulative_annotations = np.cumsum([len(records[index].rows) for index in order])
    count = min(
        np.searchsorted(cumulative_cells, config.max_training_cells),
        np.searchsorted(cumulative_annotations, config.max_chunk_annotations),
    )
    return sorted(order[: max(int(count), config.min_training_images)])


def split_into_chunks(records: Sequence[ImageRecord], config: FeatureConfig) -> list[list[int]]:
    """Split all images into chunks of ascending indices. The first chunk starts with the training subset."""

    def count_boxes(index: int) -> int:
        return max(len(records[index].rows), 1)  # An image without annotations still has candidates.

    return [sorted(chunk) for chunk in split_by_cost(_order_images(records), count_boxes, config.max_chunk_annotations)]


def split_for_fitting(
    records: Sequence[ImageRecord], labels: Array, training_keys: Sequence[str], config: FeatureConfig
) -> list[list[int]]:
    """As :func:`split_into_chunks`, but the first chunk also has all that the scoring models must be fitted on.

    That is the images with ``training_keys``, which have the synthetic errors, and some examples of each class among
    the annotations' ``labels``.
    """
    first_chunk, *chunks = split_into_chunks(records, config)
    if not chunks:
        return [first_chunk]
    content_keys = set(training_keys)
    fitted = {*first_chunk, *(index for index, record in enumerate(records) if record.content_key in content_keys)}
    class_counts = np.zeros(labels.max() + 1, int)
    for index in sorted(_order_images(records), key=lambda index: index not in fitted):
        image_labels = labels[records[index].rows]
        if index in fitted or (class_counts[image_labels] < MIN_CLASS_EXAMPLES).any():
            fitted.add(index)
            np.add.at(class_counts, image_labels, 1)
    remaining = ([index for index in chunk if index not in fitted] for chunk in chunks)
    return [sorted(fitted), *filter(None, remaining)]


def _order_images(records: Sequence[ImageRecord]) -> list[int]:
    """Put annotated images first, in the order of their digests, so that a few more images change a prefix little."""
    return sorted(range(len(records)), key=lambda index: (not records[index].rows, records[index].content_key))
