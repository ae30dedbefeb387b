"""Give a data set classes that none of its files mention, as a few images need whose true classes are among them."""

import copy
from collections.abc import Sequence

from .dataset import Dataset
from .records import NEW_ROW, ImageBoxes

NAME_BASED_FORMATS = "voc", "labelme", "label-studio", "folders", "label-csv", "box-csv", "memory"
"""The formats that store a class by its name alone. The others refer to a list of classes, which is never edited."""


def add_classes(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """Return ``dataset`` with those of the class ``names`` that it lacks appended to its classes.

    An edit to such a class is not valid in a format that has a list of classes, so it can only be suggested there.
    """
    added = [name for name in dict.fromkeys(names) if name not in dataset.classes]
    if not added:
        return dataset
    reader = copy.copy(dataset.reader)
    reader.classes = [*reader.classes, *added]
    if reader.name in NAME_BASED_FORMATS:
        reader.keys = [*reader.keys, *added]
    else:
        reader.images = [_restrict_labels(image, range(len(dataset.classes))) for image in reader.images]
    extended = copy.copy(dataset)
    extended.reader = reader
    extended.classes = reader.classes
    extended.images = [reader.images[index] for index in dataset.indices[: len(dataset)]]
    extended.others = [reader.images[index] for index in dataset.indices[len(dataset) :]]
    return extended


def _restrict_labels(image: ImageBoxes, labels: range) -> ImageBoxes:
    rows = [NEW_ROW, *range(len(image.labels))]
    return image._replace(valid_labels={**dict.fromkeys(rows, labels), **image.valid_labels})
