"""LabelMe: one JSON file for each image."""

import base64
import io
import json
import math
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from ..io.files import read_bytes
from ..io.images import EMBEDDED_IMAGE
from ..masks.contours import trace_polygons, trace_single_polygon
from ..masks.encoding import Bitmap, Mask, Polygons, Region
from ..text.json_text import dump_in_original_style, omit_keys, remove_by_identity
from .document import (
    CROWD_FLAGS,
    UNIT_BOX,
    Box,
    Document,
    Entry,
    Shape,
    Size,
    enclose_points,
    parse_class_name,
    parse_score,
)
from .fields import Fields, flatten_json
from .reader import Reader
from .signatures import LABELME

Record = dict[str, Any]
NON_AREA_TYPES = ("point", "points", "line", "linestrip")
ROTATED_TYPES = ("rotation", "oriented_rectangle")
EDITABLE_TYPES = ("rectangle", "polygon", "mask", *ROTATED_TYPES)
RESERVED_LABELS = ("__ignore__", "_background_")


class Instance(NamedTuple):
    """One object. Polygons with the same label and ``group_id`` are its ``parts``, as in LabelMe's COCO converter.

    ``partners`` are the other shapes of its group.
    """

    parts: list[Record]
    partners: list[Record]


class LabelMeDocument(Document):
    """An embedded image is not kept in ``content``, or all images of a data set would be in memory."""

    def parse(self) -> list[Entry]:
        self.content = EMBEDDED_IMAGE.sub(b'"imageData": "."', self.content, 1)
        self._json = json.loads(self.content)
        self.has_embedded_image = self._json.get("imageData") == "."
        size = self._json.get("imageWidth"), self._json.get("imageHeight")
        return [Entry(str(self._json.get("imagePath") or self.path.stem), size, self._list_records())]

    def read_shape(self, record: Instance, size: Size) -> Shape | None:
        first = record.parts[0]
        shape_type = _get_shape_type(first)
        box = _compute_box(record.parts)
        if shape_type in NON_AREA_TYPES:
            has_parent = any(_get_shape_type(partner) not in NON_AREA_TYPES for partner in record.partners)
            return None if has_parent else Shape(box, None, lock_reason=shape_type)
        if (name := parse_class_name(first["label"])) in RESERVED_LABELS:
            return Shape(box, None, lock_reason=name)
        is_ignored = any(map((first | (first.get("flags") or {})).get, CROWD_FLAGS))
        lock_reason = _get_lock_reason(record)
        is_fixed = bool(record.partners) or shape_type in ROTATED_TYPES or _is_rotated_rectangle(first)
        mask = None if is_fixed or lock_reason or shape_type == "rectangle" else _decode_mask(record.parts, box)
        is_masked = is_fixed or shape_type in ("polygon", "mask")
        return Shape(box, name, is_ignored, is_masked, "", mask, lock_reason, parse_score(first.get("score")))

    def describe(self, entry: Entry, position: int) -> str:
        return f"shape {position + 1}"

    def get_attributes(self, record: Instance) -> object:
        return [omit_keys(part, "points") if _get_shape_type(part) == "rectangle" else part for part in record.parts]

    def get_image_fields(self, entry: Entry) -> Fields:
        return flatten_json(self._json.get("flags")) | flatten_json(self._json, ("flags", "imageData"))

    def get_record_fields(self, record: Instance) -> Fields:
        shape = record.parts[0]
        nested_fields = flatten_json(shape.get("flags")) | flatten_json(shape.get("attributes"))
        return nested_fields | flatten_json(shape, ("flags", "attributes", "mask"))

    def relabel(self, record: Instance, key: str) -> None:
        for part in record.parts:
            part["label"] = key

    def move(self, entry: Entry, record: Instance, box: Box, size: Size) -> None:
        if _get_shape_type(shape := record.parts[0]) == "rectangle":
            shape["points"] = _encode_box(box, len(shape["points"]))

    def delete(self, entry: Entry, record: Instance) -> None:
        remove_by_identity(self._json["shapes"], set(map(id, record.parts)))

    def add(self, entry: Entry, box: Box, key: str, size: Size) -> None:
        counts = (len(shape["points"]) for shape in self._json["shapes"] if _get_shape_type(shape) == "rectangle")
        self._append_shape(key, "rectangle", {"points": _encode_box(box, next(counts, 2))})

    def redraw(self, entry: Entry, record: Instance, region: Region, box: Box, size: Size) -> None:
        first = record.parts[0]
        if len(record.parts) == 1:
            first |= _encode_mask(region, _get_shape_type(first))
            return
        shapes = self._json["shapes"]
        index = next(index for index, shape in enumerate(shapes) if shape is first)
        shapes[index:index] = [first | {"points": ring.tolist()} for ring in trace_polygons(region)]
        self.delete(entry, record)

    def draw(self, entry: Entry, region: Region, key: str, size: Size, template: Mask) -> None:
        shape_type = "mask" if isinstance(template, Bitmap) else "polygon"
        self._append_shape(key, shape_type, _encode_mask(region, shape_type))

    def dump(self) -> bytes:
        content = dump_in_original_style(self._json, self.content)
        image = EMBEDDED_IMAGE.search(read_bytes(self.path))
        return EMBEDDED_IMAGE.sub(lambda _: image[0], content, 1) if image else content

    def _list_records(self) -> list[Any]:
        """Return an :class:`Instance` for each shape. That of an object's later part is merged into its first."""
        groups = defaultdict(list)
        for shape in self._json["shapes"]:
            if isinstance(shape, dict) and shape.get("group_id") is not None:
                groups[str(shape["group_id"])].append(shape)
        if not groups:
            return [Instance([shape], []) for shape in self._json["shapes"]]
        instances = []
        for shape in self._json["shapes"]:
            group = groups.get(str(shape.get("group_id")), []) if isinstance(shape, dict) else []
            parts = [member for member in group if _are_parts_of_one_object(member, shape)] or [shape]
            if parts[0] is shape:
                part_ids = set(map(id, parts))
                instances.append(Instance(parts, [member for member in group if id(member) not in part_ids]))
        return instances

    def _append_shape(self, key: str, shape_type: str, geometry: Record) -> None:
        self._json["shapes"].append({"label": key, **geometry, "group_id": None, "shape_type": shape_type, "flags": {}})


class LabelMeFlagDocument(LabelMeDocument):
    """Image flags as a classification set. The record is the list of flags that are set."""

    def read_shape(self, record: Any, size: Size) -> Shape:
        if record == ["__ignore__"]:
            return Shape(UNIT_BOX, None)
        names = [name for name in record if name != "__ignore__"]
        return Shape(UNIT_BOX, parse_class_name(names[0]), lock_reason="several labels" if len(record) > 1 else "")

    def get_record_fields(self, record: Any) -> Fields:
        return {}

    def relabel(self, record: Any, key: str) -> None:
        self._json["flags"] |= {record[0]: False, key: True}

    def _list_records(self) -> list[Any]:
        names = [name for name, is_set in (self._json.get("flags") or {}).items() if is_set]
        return [names] if names else []


class LabelMe(Reader):
    name = "labelme"
    title = LABELME
    document = LabelMeDocument
    classification_document = LabelMeFlagDocument
    has_file_per_image = True
    suffixes = (".json",)
    image_directory_name = "."


def _get_shape_type(shape: Record) -> str:
    return shape.get("shape_type") or "polygon"


def _are_parts_of_one_object(first: Record, second: Record) -> bool:
    return first.get("label") == second.get("label") and _get_shape_type(first) == _get_shape_type(second) == "polygon"


def _is_rotated_rectangle(shape: Record) -> bool:
    """Forks of LabelMe store all four corners of a rectangle, which then need not be axis-aligned."""
    is_quadrilateral = _get_shape_type(shape) == "rectangle" and len(shape["points"]) == 4
    return is_quadrilateral and len({round(float(x)) for x, _ in shape["points"]}) > 2


def _get_lock_reason(instance: Instance) -> str:
    first = instance.parts[0]
    if _get_shape_type(first) not in EDITABLE_TYPES:
        return _get_shape_type(first)
    for part in instance.parts:
        if part.get("locked"):
            return "locked"
    if not instance.partners:
        return ""
    if any(_get_shape_type(partner) in NON_AREA_TYPES for partner in instance.partners):
        return "key point parent"
    return "part of a group" if any(partner.get("label") == first["label"] for partner in instance.partners) else ""


def _compute_box(parts: list[Record]) -> Box:
    # The points are in drawing order, so a rectangle's corners are never reversed.
    xs = [float(point[0]) for part in parts for point in part["points"]]
    ys = [float(point[1]) for part in parts for point in part["points"]]
    if _get_shape_type(parts[0]) == "circle":
        radius = math.dist(*parts[0]["points"])
        xs, ys = ([values[0] - radius, values[0] + radius] for values in (xs, ys))
    return enclose_points(xs, ys)


def _decode_mask(parts: list[Record], box: Box) -> Mask | None:
    shape_type = _get_shape_type(parts[0])
    if shape_type == "polygon":
        return Polygons([np.array(part["points"], float)[:, :2].ravel() for part in parts])
    left, top, _, _ = map(int, box)
    return Bitmap(parts[0]["mask"], left, top) if shape_type == "mask" and parts[0].get("mask") else None


def _encode_mask(region: Region, shape_type: str) -> Record:
    if shape_type == "polygon":
        return {"points": trace_single_polygon(region).tolist()}
    Image.fromarray(region.pixels.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    x1, y1, x2, y2 = map(float, region.box)  # Both corners are inside such a mask.
    return {"points": [[x1, y1], [x2 - 1, y2 - 1]], "mask": base64.b64encode(file.getvalue()).decode()}


def _encode_box(box: Box, point_count: int) -> list[list[float]]:
    """LabelMe stores two corners of a rectangle, and its forks store four."""
    x1, y1, x2, y2 = (round(value, 2) for value in box)
    return [[x1, y1], [x2, y1], [x2, y2], [x1, y2]] if point_count == 4 else [[x1, y1], [x2, y2]]
