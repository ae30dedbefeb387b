"""Which images are held out for validation and testing."""

import numpy as np

from ..data import Dataset
from ..data.records import Array
from ..data.splits import HELD_OUT, TRAIN, get_split_role


def get_held_out_masks(dataset: Dataset) -> dict[str, Array]:
    """Return a Boolean mask over the data set's images for each validation and test split.

    A split that includes the whole training split, as in Ultralytics' sample sets, holds nothing out and is omitted.
    """
    splits = dataset.reader.splits
    training = {index for name, members in splits.items() if get_split_role(name) == TRAIN for index in members}
    return {
        name: np.isin(dataset.indices[: len(dataset)], members)
        for name, members in splits.items()
        if get_split_role(name) in HELD_OUT and not (training and training <= set(members))
    }


def get_split_levels(dataset: Dataset) -> Array:
    """Return, for each image, 2 if it is in a test split, 1 if it is in a validation split, and else 0."""
    levels = np.zeros(len(dataset), int)
    for name, is_member in get_held_out_masks(dataset).items():
        levels = np.maximum(levels, is_member * (1 + HELD_OUT.index(get_split_role(name))))
    return levels
