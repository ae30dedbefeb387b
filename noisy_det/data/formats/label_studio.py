"""Label Studio's JSON export: a list of tasks, with regions in percent of the image's size."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..masks.brush import compute_brush_box
from ..masks.contours import trace_single_polygon
from ..masks.encoding import Mask, Polygons, Region
from ..text.json_text import omit_keys, remove_by_identity
from .document import (
    Box,
    Document,
    Entry,
    Shape,
    Size,
    enclose_ellipse,
    enclose_points,
    enclose_rotated_box,
    parse_class_name,
    parse_rotation,
    parse_score,
)
from .fields import Fields, flatten_json, omit_blank_values
from .label_studio_tasks import LabelStudioChoiceDocument, Record, TaskDocument
from .reader import Reader
from .signatures import LABEL_STUDIO

# The first of these fields that a result's value has gives its shape type.
SHAPE_TYPES = {
    "height": "rectangle",
    "points": "polygon",
    "radiusX": "ellipse",
    "rle": "brush",
    "imageDataURL": "bitmask",
    "vertices": "vector",
    "x": "key point",
}
CLASS_FIELDS = ("rectanglelabels", "polygonlabels", "ellipselabels", "brushlabels", "labels")


class ResultGroup(NamedTuple):
    """The results of one region. Each control that describes it has one, with the same id and geometry."""

    results: list[Record]
    shape_type: str
    has_key_points: bool
    class_result: Record | None
    labels: list[str]
    """The labels of all results. The first ones are in ``class_result``."""


# The first region of each class, by `to_name`, shape type and `from_name`. An export has no labelling configuration,
# so only its regions show which control has which label.
Controls = dict[tuple[str, str, str], dict[str, ResultGroup]]


class LabelStudioDocument(TaskDocument):
    """A record is a :class:`ResultGroup`. Only rectangles and polygons are edited."""

    def parse(self) -> list[Entry]:
        entries = super().parse()
        controls: Controls = {}
        for group in (group for entry in entries for group in entry.records):
            if result := group.class_result:
                control = result.get("to_name", "image"), group.shape_type, result.get("from_name", "label")
                for label in group.labels:
                    controls.setdefault(control, {}).setdefault(str(label).strip(), group)
        self.set_controls(controls)
        return entries

    def set_controls(self, controls: Controls) -> None:
        self.controls = controls
        self.has_class_constraints = len(controls) > 1
        self._valid_keys: dict[tuple[str, str, str | None], frozenset[str]] = {}

    def reparse(self) -> "LabelStudioDocument":
        document = LabelStudioDocument(self.path, self.content)
        document.set_controls(self.controls)
        return document

    def read_shape(self, record: ResultGroup, size: Size) -> Shape | None:
        result = record.class_result or record.results[0]
        value = result["value"]
        if record.shape_type == "key point" and result.get("parentID"):
            return None
        box = _compute_box(result, record.shape_type, size)
        if not record.labels or record.shape_type not in ("rectangle", "polygon", "ellipse", "brush"):
            is_editable_type = record.shape_type in ("rectangle", "polygon")
            return Shape(box, None, lock_reason="no class" if is_editable_type else record.shape_type)
        lock_reason = _get_lock_reason(record)
        mask = None
        if record.shape_type == "polygon" and not lock_reason:
            mask = Polygons([np.multiply(value["points"], np.divide(size, 100), dtype=float).ravel()])
        is_rotated = record.shape_type == "rectangle" and bool(parse_rotation(value.get("rotation")))
        is_masked = record.shape_type == "polygon" or is_rotated or record.has_key_points
        name = parse_class_name(record.labels[0])
        score = parse_score(result.get("score", value.get("score")))
        return Shape(box, name, False, is_masked, str(result.get("id", "")), mask, lock_reason, score)

    def get_valid_keys(self, entry: Entry, record: ResultGroup | None) -> frozenset[str]:
        if record and (result := record.class_result):
            query = entry.node.target.to_name, record.shape_type, _get_class_field(result)
        else:  # In a data set with polygons, new objects get one.
            has_polygons = any(shape_type == "polygon" for _, shape_type, _ in self.controls)
            query = entry.node.target.to_name, "polygon" if has_polygons else "rectangle", None
        if query not in self._valid_keys:
            self._valid_keys[query] = frozenset(self._find_examples(*query))
        return self._valid_keys[query]

    def get_attributes(self, record: ResultGroup) -> object:
        return [omit_keys(result, "id", "origin") for result in record.results]

    def get_record_fields(self, record: ResultGroup) -> Fields:
        """Each control's value for the region has the name of the control."""
        fields: Fields = {}
        for result in record.results:
            values = {"origin": result.get("origin"), result.get("from_name"): result["value"].get(result.get("type"))}
            fields |= flatten_json(result.get("meta")) | omit_blank_values(values)
        return fields

    def relabel(self, record: ResultGroup, key: str) -> None:
        result = record.class_result or record.results[0]
        to_name = result.get("to_name", "image")
        field = _get_class_field(result)
        is_in_control = key in self.controls.get((to_name, record.shape_type, result.get("from_name", "label")), {})
        example = self._find_examples(to_name, record.shape_type, field).get(key)
        if not is_in_control and example and example.class_result:
            result["from_name"] = example.class_result.get("from_name", "label")
        result["value"][field][0] = key

    def move(self, entry: Entry, record: ResultGroup, box: Box, size: Size) -> None:
        for result in record.results:
            if "height" in result["value"]:
                result["value"] |= _encode_box(box, size)

    def delete(self, entry: Entry, record: ResultGroup) -> None:
        """Delete a region with its relations. Its child regions remain, without a parent."""
        region_id = record.results[0].get("id")
        deleted = list(record.results)
        for result in entry.node.results if region_id else ():
            if region_id in (result.get("id"), result.get("from_id"), result.get("to_id")):
                deleted.append(result)
            elif result.get("parentID") == region_id:
                del result["parentID"]
        remove_by_identity(entry.node.results, set(map(id, deleted)))

    def add(self, entry: Entry, box: Box, key: str, size: Size) -> None:
        self._append_region(entry, key, size, "rectangle", _encode_box(box, size) | {"rotation": 0})

    def redraw(self, entry: Entry, record: ResultGroup, region: Region, box: Box, size: Size) -> None:
        for result in record.results:
            if "points" in result["value"]:
                result["value"] |= _encode_polygon(region, size)

    def draw(self, entry: Entry, region: Region, key: str, size: Size, template: Mask) -> None:
        self._append_region(entry, key, size, "polygon", _encode_polygon(region, size) | {"closed": True})

    def _is_relevant(self, result: Record) -> bool:
        return not SHAPE_TYPES.keys().isdisjoint(result.get("value") or ())

    def _list_records(self, results: Sequence[Record]) -> list[ResultGroup]:
        groups = defaultdict(list)
        for result in results:
            groups[result.get("id") or id(result)].append(result)
        parent_ids = {
            result.get("parentID")
            for result in results
            if result.get("parentID") and _get_shape_type(result) == "key point"
        }
        return [
            _make_group(part, region_id in parent_ids)
            for region_id, group in groups.items()
            for part in _split_repeated_ids(group)
        ]

    def _find_examples(self, to_name: str, shape_type: str, class_field: str | None = None) -> dict[str, ResultGroup]:
        """Return a region of each class that has this target and shape type, and optionally this class field."""
        return {
            key: group
            for (control_target, control_type, _), groups in reversed(self.controls.items())
            for key, group in groups.items()
            if (control_target, control_type) == (to_name, shape_type)
            and class_field in (None, _get_class_field(group.class_result or {}))
        }

    def _append_region(self, entry: Entry, key: str, size: Size, shape_type: str, geometry: Record) -> None:
        _, results, target = entry.node
        examples = self._find_examples(target.to_name, shape_type)
        example = examples.get(key) or next(iter(examples.values()), None)
        common = {
            "id": hashlib.sha256(f"{entry.name} {len(results)} {geometry}".encode()).hexdigest()[:10],
            "original_width": int(size[0]),
            "original_height": int(size[1]),
            "image_rotation": 0,
        }
        if target.item_index is not None:
            common["item_index"] = target.item_index
        for result in example.results if example else [{}]:
            result_type = result.get("type", f"{shape_type}labels")
            if result_type in (shape_type, *CLASS_FIELDS):
                value = geometry | ({result_type: [key]} if result_type in CLASS_FIELDS else {})
                names = {"from_name": result.get("from_name", "label"), "to_name": target.to_name}
                results.append({**common, "value": value, **names, "type": result_type})


class LabelStudio(Reader):
    name = "label-studio"
    title = LABEL_STUDIO
    document = LabelStudioDocument
    classification_document = LabelStudioChoiceDocument
    suffixes = (".json",)

    def parse_files(self) -> list[Document]:
        """The exports of all splits come from one labelling configuration, so they share their controls."""
        documents = super().parse_files()
        exports = [document for document in documents if isinstance(document, LabelStudioDocument)]
        controls: Controls = {}
        for export in exports:
            for control, groups in export.controls.items():
                controls[control] = groups | controls.get(control, {})
        for export in exports:
            export.set_controls(controls)
        return documents


def _get_shape_type(result: Record) -> str:
    return SHAPE_TYPES[next(filter(result["value"].__contains__, SHAPE_TYPES))]


def _get_class_field(result: Record) -> str | None:
    return next(filter(result["value"].__contains__, CLASS_FIELDS), None)


def _make_group(results: list[Record], has_key_points: bool) -> ResultGroup:
    class_result = None
    labels: list[str] = []
    for result in results:
        if field := _get_class_field(result):
            class_result = class_result if labels else result
            labels += result["value"][field] or ()
    return ResultGroup(results, _get_shape_type(results[0]), has_key_points, class_result, labels)


def _split_repeated_ids(results: list[Record]) -> list[list[Record]]:
    """Scripts that write predictions may reuse an id. A region has at most one result for each control."""
    if len(results) == 1 or len(results) == len({(result.get("from_name"), result.get("type")) for result in results}):
        return [results]
    return [[result] for result in results]


def _get_lock_reason(group: ResultGroup) -> str:
    if group.shape_type not in ("rectangle", "polygon"):
        return group.shape_type
    if group.has_key_points:
        return "key point parent"
    for result in group.results:
        if result.get("readonly") or result.get("locked"):
            return "read-only"
    if group.results[0]["value"].get("closed") is False:
        return "open polygon"
    return "several labels" if len(group.labels) > 1 else ""


def _compute_box(result: Record, shape_type: str, size: Size) -> Box:
    """Return the box that encloses a region in pixels, or the whole image if its geometry is not decoded."""
    value = result["value"]
    width, height = size
    scale_x = width / 100
    scale_y = height / 100
    if shape_type == "polygon":
        return enclose_points([x * scale_x for x, _ in value["points"]], [y * scale_y for _, y in value["points"]])
    if shape_type == "brush":
        return compute_brush_box(value["rle"], int(width) or 1) or (0, 0, 0, 0)
    if shape_type in ("bitmask", "vector"):
        return 0, 0, *size
    x = float(value["x"])
    y = float(value["y"])
    origin = x * scale_x, y * scale_y
    degrees = parse_rotation(value.get("rotation"))
    if shape_type == "ellipse":
        return enclose_ellipse(*origin, float(value["radiusX"]) * scale_x, float(value["radiusY"]) * scale_y, degrees)
    if shape_type == "key point":
        return *origin, *origin
    box = *origin, (x + float(value["width"])) * scale_x, (y + float(value["height"])) * scale_y
    return enclose_rotated_box(box, degrees, pivot=origin) if degrees else box


def _encode_box(box: Box, size: Size) -> Record:
    x1, y1, x2, y2 = (100 * value / side for value, side in zip(box, [*size, *size], strict=True))
    return {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1}


def _encode_polygon(region: Region, size: Size) -> Record:
    return {"points": (100 * trace_single_polygon(region) / size).round(5).tolist()}
