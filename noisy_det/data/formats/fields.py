"""The metadata fields of images and annotations, such as the annotator. Values are text, and are read on demand."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

from ...utils.errors import UsageError
from ..text.csv_text import normalize_column_name

Fields = dict[str, str]

ANNOTATOR = "annotator"
DIRECTORY = "directory"
ANNOTATOR_SYNONYMS = (
    "annotator_id",
    "annotator_name",
    "annotated_by",
    "labeler",
    "labeller",
    "labeler_id",
    "labeled_by",
    "labelled_by",
    "worker",
    "worker_id",
    "workerid",
    "completed_by",
    "created_by",
)


class ImageFields(NamedTuple):
    """The fields of one image, and of each of its rows."""

    image: Fields
    annotations: Sequence[Fields]


class FieldValues(NamedTuple):
    """One field's values. ``None`` marks an absent or blank one.

    Attributes:
        images: Each image's value, or else the value that all its annotations share.
        annotations: For each image, each row's value, or else the image's.
    """

    images: list[str | None]
    annotations: list[list[str | None]]


class FieldTable:
    """The fields of a list of images.

    Attributes:
        names: The sorted names of the fields that have any value.
    """

    def __init__(self, images: Sequence[ImageFields]) -> None:
        self._images = images
        stored_names = {name for image in images for fields in (image.image, *image.annotations) for name in fields}
        self._stored_names = {normalize_column_name(name): name for name in sorted(stored_names)}
        synonym = next(filter(None, map(self._stored_names.get, (ANNOTATOR, *ANNOTATOR_SYNONYMS))), None)
        self._stored_names |= {name: name for name in stored_names} | ({ANNOTATOR: synonym} if synonym else {})
        self.names = sorted(stored_names | ({ANNOTATOR} if synonym else set()))

    def get_values(self, name: str) -> FieldValues:
        """Return the field ``name``, which may differ from the stored name in case, spaces and hyphens."""
        key = self._stored_names.get(name) or self._stored_names.get(normalize_column_name(name))
        if key is None:
            raise UsageError(f"The data set has no field '{name}'. Its fields are: {', '.join(self.names)}.")
        values = FieldValues([], [])
        for image_fields, annotation_fields in self._images:
            image_value = image_fields.get(key)
            row_values = [fields.get(key, image_value) for fields in annotation_fields]
            values.images.append(image_value or (row_values[0] if len(set(row_values)) == 1 else None))
            values.annotations.append(row_values)
        return values


def flatten_json(record: object, excluded: Collection[str] = ()) -> Fields:
    """Return the scalars of a JSON object, without its ``excluded`` keys. A nested key is named ``outer.inner``."""
    fields: Fields = {}
    for name, value in record.items() if isinstance(record, dict) else ():
        if name in excluded:
            continue
        if isinstance(value, dict):
            fields |= {f"{name}.{inner_name}": text for inner_name, text in flatten_json(value).items()}
        elif text := format_value(value):
            fields[name] = text
    return fields


def flatten_xml(element: Element, excluded: Collection[str] = ()) -> Fields:
    """Return the text of an element's descendants, without ``excluded`` children. A nested tag is ``outer.inner``."""
    fields: Fields = {}
    for child in element:
        if isinstance(child.tag, str) and child.tag not in excluded:
            fields |= omit_blank_values({child.tag: child.text})
            fields |= {f"{child.tag}.{name}": text for name, text in flatten_xml(child).items()}
    return fields


def omit_blank_values(values: Mapping[Any, Any]) -> Fields:
    return {str(name): text for name, value in values.items() if name and (text := format_value(value))}


def intersect_fields(field_sets: Iterable[Fields]) -> Fields:
    """Return the fields on which all of ``field_sets`` agree."""
    first, *others = field_sets
    return {name: text for name, text in first.items() if all(fields.get(name) == text for fields in others)}


def format_value(value: object) -> str:
    """Return a JSON scalar, or a list of texts, as text. Any other list gives the empty string."""
    if isinstance(value, list):
        return ", ".join(value) if all(isinstance(item, str) for item in value) else ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):  # Scripts that pass through pandas write 7 as 7.0, and an absent value as NaN.
        return "" if math.isnan(value) else str(value).removesuffix(".0")
    return "" if value is None else str(value).strip()
