"""Assign a data set's annotations and images to groups, by the value of one field."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...data import Dataset
from ...data.formats.fields import FieldValues
from ...data.records import Array
from ...utils.errors import UsageError

NO_VALUE = "(none)"
NO_GROUP = -1


class Grouping(NamedTuple):
    """A partition of a data set.

    Attributes:
        names: The groups' names, sorted. Annotations without a value form the group ``NO_VALUE``.
        annotations: ``(N,)`` the group index of each annotation, in the data set's order.
        images: The index of the group that each image's missing objects count towards. It is ``NO_GROUP`` for an image
            that has neither a value nor an annotation.
    """

    names: list[str]
    annotations: Array
    images: Array


def check_group_field(dataset: Dataset, field: str | None) -> None:
    """Raise a ``UsageError`` that lists the data set's fields, unless ``field`` is one of them or is ``None``."""
    if field is not None:
        dataset.with_others().get_field(field)


def assign_groups(dataset: Dataset, field: str) -> Grouping:
    """Group by ``field``. If it has left the files since the audit was made, all annotations have ``NO_VALUE``."""
    try:
        values = dataset.get_field(field)
    except UsageError:
        values = FieldValues([None] * len(dataset), [[None] * len(image.labels) for image in dataset.images])
    row_names = [[value or NO_VALUE for value in row_values] for row_values in values.annotations]
    image_names = [value or _find_mode(names) for value, names in zip(values.images, row_names, strict=True)]
    annotation_names = [name for names in row_names for name in names]
    names = sorted({*annotation_names, *filter(None, image_names)})
    indices = {name: index for index, name in enumerate(names)}
    return Grouping(
        names,
        np.array([indices[name] for name in annotation_names], int),
        np.array([indices[name] if name else NO_GROUP for name in image_names], int),
    )


def _find_mode(names: Sequence[str]) -> str | None:
    return Counter(names).most_common(1)[0][0] if names else None
