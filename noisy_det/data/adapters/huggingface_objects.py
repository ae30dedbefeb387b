"""A Hugging Face column of objects: for each image a dict of lists, or a list of dicts."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ...utils.errors import UsageError
from ..formats.coco import ROTATION_FIELDS
from ..formats.document import CROWD_FLAGS, Box, Entry, Shape, Size, parse_score
from ..formats.table_columns import CLASS_IDENTIFIER, CLASS_SYNONYM
from ..masks.contours import encode_segmentation
from ..masks.encoding import Mask, Region, from_coco
from ..objects import is_instance
from .base import ObjectDocument, Record, is_crowd
from .box_formats import BoxFormat

BOX_FIELDS = ("bbox", "bboxes", "box", "boxes")
CLASS_FIELDS = (
    *("category", "categories", "label", "labels", "class", "classes", "category_name", "class_name", "name"),
    *("category_id", "class_id"),
)
SCALAR_FEATURES = ("datasets.ClassLabel", "datasets.Value")
ID_FIELDS = ("id", "bbox_id", "annotation_id")
FLAG_FIELDS = (*CROWD_FLAGS, "ignore", "occluded", "truncated")
FIXED_GEOMETRY_FIELDS = ("keypoints", "mask", "masks", "polygon", "polygons")


class ObjectSchema(NamedTuple):
    """The structure of a column of objects.

    Attributes:
        features: The feature of each field of one object.
        is_columnar: Whether a row is a dict of lists.
        box_field: The field with four numbers.
        class_field: The field that gives the class.
    """

    features: Mapping[str, Any]
    is_columnar: bool
    box_field: str
    class_field: str

    @classmethod
    def from_feature(cls, column: str, feature: Any) -> "ObjectSchema":
        features = get_object_features(feature)
        box_field = next((name for name in BOX_FIELDS if get_element_feature(features.get(name))), None)
        class_fields = [name for name in CLASS_FIELDS if name in features and not get_element_feature(features[name])]
        if box_field is None or not class_fields:
            raise UsageError(
                f"The column '{column}' needs a field bbox with a list of 4 numbers, and a field category. "
                f"It has: {', '.join(features) or 'no fields'}."
            )
        class_field = min(class_fields, key=lambda name: _rank_class_feature(features[name]))
        return cls(features, isinstance(feature, Mapping), box_field, class_field)

    def unpack_records(self, value: Any) -> list[Record]:
        if not (value and self.is_columnar):
            return value or []
        columns = {name: values for name, values in value.items() if name in self.features and values}
        if len(set(map(len, columns.values()))) > 1:
            lengths = ", ".join(f"{name}: {len(values)}" for name, values in columns.items())
            raise ValueError(f"its lists have different lengths ({lengths})")
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    def pack_records(self, records: list[Record], original: Any) -> Any:
        """Return a row's new value. A list that is empty beside the ``original`` objects stays so."""
        if not self.is_columnar:
            return records
        original = original or {}
        names = [name for name in self.features if original.get(name) or not original.get(self.box_field)]
        return original | {name: [record.get(name) for record in records] for name in names}


class ObjectsDocument(ObjectDocument):
    unique_fields = (*ID_FIELDS, "area")

    def __init__(self, name: str, entries: list[Entry], schema: ObjectSchema, box_format: BoxFormat) -> None:
        super().__init__(name, entries, list_class_names(schema.features[schema.class_field]))
        self._schema = schema
        self._box_format = box_format
        self._id_field = next((field for field in ID_FIELDS if field in schema.features), "")
        self._rotation_fields = ROTATION_FIELDS.intersection(schema.features)
        self.reset_new_ids()

    def reset_new_ids(self) -> None:
        """Restart the ids of added objects, so that each export gives the same ones."""
        self._new_ids = self._generate_unused_ids()

    def read_shape(self, record: Record, size: Size) -> Shape:
        key = record[self._schema.class_field]
        is_fixed = any(map(record.get, FIXED_GEOMETRY_FIELDS))
        segmentation = record.get("segmentation")
        has_mask = any(segmentation) if isinstance(segmentation, list) else bool(segmentation)
        record_id = record.get(self._id_field)
        return Shape(
            self._box_format.decode(record[self._schema.box_field], size),
            None if isinstance(key, int) and key < 0 else key,
            is_crowd(record),
            is_fixed or has_mask,
            "" if record_id is None else str(record_id),
            from_coco(segmentation, size) if has_mask and not is_fixed else None,
            "rotation by an unknown rule" if any(map(record.get, self._rotation_fields)) else "",
            parse_score(record.get("score", record.get("confidence"))),
        )

    def relabel(self, record: Record, key: Any) -> None:
        record |= {name: values.get(key) for name, values in self._class_values.items()}
        record[self._schema.class_field] = key

    def move(self, entry: Entry, record: Record, box: Box, size: Size) -> None:
        box_field = self._schema.box_field
        if record.get("area") is None or not self.read_shape(record, size).masked:
            self._set_area(record, (box[2] - box[0]) * (box[3] - box[1]))
        element_feature = get_element_feature(self._schema.features[box_field])
        record[box_field] = [_cast_number(value, element_feature) for value in self._box_format.encode(box, size)]

    def add(self, entry: Entry, box: Box, key: Any, size: Size) -> None:
        record = {name: _get_default_value(name, feature) for name, feature in self._schema.features.items()}
        if self._id_field:
            record[self._id_field] = _cast_number(next(self._new_ids), self._schema.features[self._id_field])
        if "image_id" in record:
            record["image_id"] = entry.records[0].get("image_id") if entry.records else entry.node.get("image_id")
        self.relabel(record, key)
        self.move(entry, record, box, size)
        entry.records.append(record)  # type: ignore[attr-defined]

    def redraw(self, entry: Entry, record: Record, region: Region, box: Box, size: Size) -> None:
        self.move(entry, record, box, size)
        self._set_mask(record, region, size, from_coco(record["segmentation"], size))

    def draw(self, entry: Entry, region: Region, key: Any, size: Size, template: Mask) -> None:
        self.add(entry, region.box, key, size)
        self._set_mask(entry.records[-1], region, size, template)

    def _set_mask(self, record: Record, region: Region, size: Size, template: Any) -> None:
        record["segmentation"] = encode_segmentation(region, size, template)
        self._set_area(record, region.area)

    def _set_area(self, record: Record, area: float) -> None:
        if "area" in self._schema.features:
            record["area"] = _cast_number(area, self._schema.features["area"])

    def _iterate_records(self) -> Iterator[Record]:
        return itertools.chain.from_iterable(entry.records for entry in self.entries)

    def _generate_unused_ids(self) -> Iterator[int]:
        ids = (str(record.get(self._id_field)) for record in self._iterate_records())
        yield from itertools.count(max(map(int, filter(str.isdecimal, ids)), default=0) + 1)

    @cached_property
    def _class_values(self) -> dict[str, dict[Any, Any]]:
        def read_values(name: str) -> list[Any]:
            return [record.get(name) for record in self._iterate_records()]

        return find_class_values(self._schema.features, self._schema.class_field, read_values)


def find_class_values(
    features: Mapping[str, Any], class_field: str, read_values: Callable[[str], list[Any]]
) -> dict[str, dict[Any, Any]]:
    """Find the other fields that restate the class, such as ``category_id``, and return their value for each class.

    The field's name must say so, and every row must agree.
    """
    keys = read_values(class_field)
    class_values = {}
    for name, feature in features.items():
        has_class_name = name in CLASS_FIELDS or CLASS_IDENTIFIER.fullmatch(name) or CLASS_SYNONYM.fullmatch(name)
        if name != class_field and has_class_name and is_instance(feature, *SCALAR_FEATURES):
            pairs = set(zip(keys, read_values(name), strict=True))
            if len(values := dict(pairs)) == len(pairs):
                class_values[name] = values
    return class_values


def get_element_feature(feature: Any) -> Any:
    """Return the feature of a list's elements, or ``None`` if ``feature`` is no list."""
    return feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)


def get_object_features(feature: Any) -> Mapping[str, Any]:
    """Return the feature of each field of one object, or nothing if the column does not have objects."""
    if isinstance(feature, Mapping):
        return {name: element for name, field in feature.items() if (element := get_element_feature(field))}
    element = get_element_feature(feature)
    return element if isinstance(element, Mapping) else {}


def has_boxes(feature: Any) -> bool:
    return not get_object_features(feature).keys().isdisjoint(BOX_FIELDS)


def list_class_names(feature: Any) -> dict[int, str]:
    return dict(enumerate(feature.names)) if is_instance(feature, "datasets.ClassLabel") else {}


def list_box_values(entries: Sequence[Entry], box_field: str) -> Iterator[list[float]]:
    """Yield the four stored values and the image's width and height, for each complete box."""
    for entry in entries:
        boxes = (record.get(box_field) for record in entry.records if record and all(entry.size))
        yield from ([*box, *entry.size] for box in boxes if box and len(box) == 4 and None not in box)


def _rank_class_feature(feature: Any) -> tuple[bool, bool]:
    """Order a ``ClassLabel`` first, then text, and then numbers, which do not name the classes."""
    return not list_class_names(feature), "string" not in getattr(feature, "dtype", "")


def _cast_number(value: float, feature: Any) -> Any:
    if "string" in feature.dtype:
        return str(value)
    return round(value) if "int" in feature.dtype else value


def _get_default_value(name: str, feature: Any) -> Any:
    """An attribute that is unknown for an added object is ``None``."""
    if get_element_feature(feature):
        return [] if getattr(feature, "length", -1) < 0 else None
    if name in FLAG_FIELDS:
        return False if feature.dtype == "bool" else _cast_number(0, feature)
    return None
