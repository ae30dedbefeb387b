"""CVAT for images: one XML file for a task or a project."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from xml.etree.ElementTree import Element

import numpy as np

from ...utils.errors import UsageError
from ..masks.contours import trace_single_polygon
from ..masks.encoding import CvatRuns, Mask, Polygons, Region
from ..splits import get_split_role
from ..text.xml_text import XmlText, list_element_contents
from .document import (
    CROWD_FLAGS,
    UNIT_BOX,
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
    replace_file_name,
)
from .fields import ANNOTATOR, Fields, omit_blank_values
from .reader import Reader

CORNERS = ("xtl", "ytl", "xbr", "ybr")
# The label type that allows each editable element. The type ``any`` allows all.
LABEL_TYPES = {"box": "rectangle", "polygon": "polygon", "mask": "mask", "tag": "tag"}
AREA_TAGS = ("box", "polygon", "mask", "ellipse")
NON_AREA_LABEL_TYPES = ("tag", "points", "polyline", "skeleton")


class CvatDocument(Document):
    """A record is one child of an ``image``. Lines, points, skeletons and cuboids are ignored regions."""

    def parse(self) -> list[Entry]:
        self._xml = XmlText(self.content)
        root = self._xml.root
        if root.find("track") is not None:
            raise UsageError("it is CVAT for video. Export the task as 'CVAT for images'")
        labels = [label for label in root.iterfind("meta/*/labels/label") if label.find("parent") is None]
        self._label_types = {
            parse_class_name(label.findtext("name")): label.findtext("type") or "any" for label in labels
        }
        self._valid_keys = {
            tag: frozenset(name for name, actual in self._label_types.items() if actual in (expected, "any"))
            for tag, expected in LABEL_TYPES.items()
        }
        self._groups: dict[Element, list[Element]] = {}
        self.classes = {name: name for name in self._list_classes()}
        self.has_class_constraints = len({self._label_types[name] for name in self.classes}) > 1
        self._has_masks = any(next(root.iter(tag), None) is not None for tag in ("polygon", "mask"))
        # A task or a job has one subset, which only `meta` names. A project names one for each image.
        subset = (root.findtext("meta/task/subset") or root.findtext("meta/job/subset") or "").strip()
        default_split = subset if get_split_role(subset) else ""
        return [
            Entry(
                image.attrib["name"],
                (image.get("width"), image.get("height")),
                self._list_records(image),
                image,
                image.get("subset") or default_split,
            )
            for image in root.findall("image")
        ]

    def read_shape(self, record: Element, size: Size) -> Shape | None:
        if record.tag == "tag" or record.get("outside") == "1" or (record.tag not in AREA_TAGS and not record.attrib):
            return None
        box = _compute_box(record) or (0, 0, *size)
        if record.tag not in AREA_TAGS:
            return Shape(box, None, lock_reason=record.tag)
        name = parse_class_name(record.get("label"))
        if record.tag == "ellipse":
            return Shape(box, name, lock_reason="ellipse")
        partners = [member for member in self._groups.get(record, ()) if member is not record]
        if partners and any(member.tag not in AREA_TAGS or member.get("label") == name for member in partners):
            return Shape(box, name, masked=True, lock_reason="part of a group")
        attributes = {child.get("name"): child.text for child in record}
        is_ignored = bool(attributes) and any(
            str(attributes.get(flag)).lower() in ("true", "1") for flag in CROWD_FLAGS
        )
        is_fixed = bool(partners or parse_rotation(record.get("rotation")))
        mask = None if is_fixed or record.tag == "box" else decode_cvat_mask(record)
        score = parse_score(record.get("score", attributes.get("score")))
        return Shape(box, name, is_ignored, is_fixed or record.tag != "box", mask=mask, score=score)

    def get_valid_keys(self, entry: Entry, record: Element | None) -> frozenset[str] | None:
        if record is not None:
            return self._valid_keys.get(record.tag)
        return self._valid_keys["polygon"] | self._valid_keys["mask"] if self._has_masks else self._valid_keys["box"]

    def get_attributes(self, record: Element) -> object:
        fields = {name: value for name, value in record.attrib.items() if name not in (*CORNERS, "source", "z_order")}
        return record.tag, fields, [list_element_contents(child) for child in record]

    def get_image_fields(self, entry: Entry) -> Fields:
        """The annotator is the assignee of the image's job, or else of its task. A project's images name their task."""
        image = entry.node
        fields = omit_blank_values(image.attrib)
        for tag in image.iterfind("tag"):
            fields |= _read_attributes(tag)
        task = next(iter(self._tasks.values())) if len(self._tasks) == 1 else self._tasks.get(image.get("task_id"))
        if task is None:
            return fields
        job = task if task.tag == "job" else _find_segment(task, image.get("id", ""))
        assignees = (scope.findtext("assignee/username") for scope in (job, task) if scope is not None)
        task_fields = {
            ANNOTATOR: next(filter(None, assignees), None),
            "owner": task.findtext("owner/username"),
            "task": task.findtext("name"),
            "job": None if job is None else job.findtext("id"),
        }
        return omit_blank_values(task_fields) | fields

    def get_record_fields(self, record: Element) -> Fields:
        geometry = (*CORNERS, "points", "rle")
        fields = omit_blank_values({name: text for name, text in record.attrib.items() if name not in geometry})
        return fields | _read_attributes(record)

    def relabel(self, record: Element, key: str) -> None:
        self._xml.set_attribute(record, "label", key)

    def move(self, entry: Entry, record: Element, box: Box, size: Size) -> None:
        for name, value in _encode_box(box).items() if record.tag == "box" else ():
            self._xml.set_attribute(record, name, value)

    def delete(self, entry: Entry, record: Element) -> None:
        self._xml.remove(record)

    def add(self, entry: Entry, box: Box, key: str, size: Size) -> None:
        self._append_shape(entry, "box", key, _encode_box(box))

    def redraw(self, entry: Entry, record: Element, region: Region, box: Box, size: Size) -> None:
        for name, value in _encode_mask(region, record.tag).items():
            self._xml.set_attribute(record, name, value)

    def draw(self, entry: Entry, region: Region, key: str, size: Size, template: Mask) -> None:
        tag = self._label_types.get(key, "any")
        if tag not in ("mask", "polygon"):
            tag = "mask" if isinstance(template, CvatRuns) else "polygon"
        self._append_shape(entry, tag, key, _encode_mask(region, tag))

    def drop(self, entry: Entry) -> None:
        self._xml.remove(entry.node)

    def append_image(self, example: Entry, file_name: str, size: Size, key: str | None) -> None:
        image = Element("image", example.node.attrib)
        image.attrib |= {"id": str(next(self._new_image_ids)), "name": replace_file_name(example.name, file_name)}
        if key is None:
            image.attrib |= {"width": f"{size[0]:g}", "height": f"{size[1]:g}"}
        else:  # A classified image's size is not known.
            image.attrib = {name: text for name, text in image.attrib.items() if name not in ("width", "height")}
            image.append(Element("tag", label=key, source="auto"))
        self._xml.append(self._xml.root, image)

    def dump(self) -> bytes:
        return self._xml.dump()

    @cached_property
    def _new_image_ids(self) -> Iterator[int]:
        ids = filter(str.isdecimal, (entry.node.get("id", "") for entry in self.entries))
        return itertools.count(max(map(int, ids), default=-1) + 1)

    @cached_property
    def _tasks(self) -> dict[str | None, Element]:
        """Return the ``task`` elements, or the ``job`` element of a job's export, by id."""
        paths = ("meta/project/tasks/task", "meta/task", "meta/job")
        return {task.findtext("id"): task for path in paths for task in self._xml.root.iterfind(path)}

    def _list_classes(self) -> list[str]:
        return [name for name, label_type in self._label_types.items() if label_type not in NON_AREA_LABEL_TYPES]

    def _list_records(self, image: Element) -> list[Element]:
        """Return the children of an image that has any shape, and record their groups."""
        groups = defaultdict(list)
        for child in image:
            if (group_id := child.get("group_id", "0")) != "0" and child.tag != "tag":
                groups[group_id].append(child)
                self._groups[child] = groups[group_id]
        return list(image) if any(child.tag != "tag" for child in image) else []

    def _append_shape(self, entry: Entry, tag: str, key: str, geometry: dict[str, str]) -> None:
        fields = {"label": key, "source": "auto", "occluded": "0", **geometry, "z_order": "0"}
        self._xml.append(entry.node, Element(tag, fields))


class CvatTagDocument(CvatDocument):
    """Tags as a classification set. An image's record is its first tag."""

    def read_shape(self, record: Element, size: Size) -> Shape:
        lock_reason = "several labels" if len(self._groups[record]) > 1 else ""
        return Shape(UNIT_BOX, parse_class_name(record.get("label")), lock_reason=lock_reason)

    def _list_classes(self) -> list[str]:
        return [name for name in self._label_types if name in self._valid_keys["tag"]]

    def _list_records(self, image: Element) -> list[Element]:
        tags = image.findall("tag")
        self._groups |= dict.fromkeys(tags, tags)
        return tags[:1]


class Cvat(Reader):
    name = "cvat"
    title = "CVAT XML"
    document = CvatDocument
    classification_document = CvatTagDocument
    suffixes = (".xml",)
    signature_pattern = r"<annotations[\s>](?!.*<bndbox)"


def decode_cvat_mask(record: Element) -> Mask | None:
    if record.tag == "mask" and "rle" in record.attrib and (box := _compute_box(record)):
        left, top, right, bottom = map(round, box)
        return CvatRuns(record.attrib["rle"], (left, top, right, bottom))
    return Polygons([np.array(_parse_points(record))]) if record.tag == "polygon" else None


def _read_attributes(record: Element) -> Fields:
    return omit_blank_values({child.get("name"): child.text for child in record.iterfind("attribute")})


def _find_segment(task: Element, frame: str) -> Element | None:
    """Return the first ``segment``, which is one job's frame range, that contains ``frame``."""
    for segment in task.iterfind("segments/segment"):
        with suppress(ValueError):
            if int(segment.findtext("start", "")) <= int(frame) <= int(segment.findtext("stop", "")):
                return segment
    return None


def _encode_mask(region: Region, tag: str) -> dict[str, str]:
    """Return the attributes of a ``polygon`` or a ``mask``."""
    if tag == "polygon":
        return {"points": ";".join(f"{x:.2f},{y:.2f}" for x, y in trace_single_polygon(region))}
    height, width = region.pixels.shape
    lengths = Region(region.pixels.T).compute_run_lengths((height, width))
    window = {"left": region.left, "top": region.top, "width": width, "height": height}
    return {"rle": ", ".join(map(str, lengths))} | {name: str(value) for name, value in window.items()}


def _encode_box(box: Box) -> dict[str, str]:
    return {name: f"{value:.2f}" for name, value in zip(CORNERS, box, strict=True)}


def _parse_points(record: Element) -> list[float]:
    return [float(value) for point in record.attrib["points"].split(";") for value in point.split(",")]


def _parse_numbers(record: Element, names: Sequence[str]) -> list[float]:
    return [float(record.attrib[name]) for name in names]


def _compute_box(record: Element) -> Box | None:
    """Return the box that encloses a shape, or ``None`` if it has no known geometry. CVAT rotates about the centre."""
    degrees = parse_rotation(record.get("rotation"))
    if record.tag == "box":
        box = _parse_numbers(record, CORNERS)
        return enclose_rotated_box(box, degrees) if degrees else box
    if record.tag == "mask":
        x, y, width, height = _parse_numbers(record, ("left", "top", "width", "height"))
        return x, y, x + width, y + height
    if record.tag == "ellipse":
        x, y, radius_x, radius_y = _parse_numbers(record, ("cx", "cy", "rx", "ry"))
        return enclose_ellipse(x, y, radius_x, radius_y, degrees)
    if record.tag == "cuboid":
        values = _parse_numbers(
            record, [axis + end + face for face in "12" for end in ("tl", "bl", "tr", "br") for axis in "xy"]
        )
    elif record.tag == "skeleton":
        visible = (child for child in record.findall("points") if child.get("outside") != "1")
        values = [value for child in visible for value in _parse_points(child)]
    else:
        values = _parse_points(record) if record.tag == "polygon" or "points" in record.attrib else []
    return enclose_points(values[::2], values[1::2]) if values else None
