"""PASCAL VOC: one XML file for each image. Corners count from 1, and both are inside the box."""

import math
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement
from xml.sax.saxutils import escape

import numpy as np

from ...utils.errors import UsageError, wrap_read_errors
from ..io.copying import Patch
from ..io.directory_index import fold_name, get_image_stem
from ..io.files import get_utf8_codec, read_bytes, read_text
from ..masks.contours import trace_single_polygon
from ..masks.encoding import Mask, Polygons, Region
from ..records import EditedBoxes
from ..splits import get_split_role
from ..text.xml_text import XmlText, list_element_contents
from ..validation.defects import MISSING_IMAGE, Defect
from .document import (
    Box,
    Document,
    Entry,
    Shape,
    Size,
    enclose_points,
    enclose_rotated_box,
    parse_class_name,
    parse_rotation,
    parse_score,
)
from .fields import Fields, flatten_xml, omit_blank_values
from .reader import Reader

CORNERS = ("xmin", "ymin", "xmax", "ymax")
OTHER_SHAPES = {"polygon", "segm", "segmentation", "mask", "robndbox", "keypoints", "point", "points"}
ROTATION_TAGS = {"angle", "rotation", "theta"}
MASK_DIRECTORIES = ("SegmentationObject", "SegmentationClass")
# A line of a class's list: an image name, and whether the image has the class.
CLASS_LIST_LINE = re.compile(r"^(\S+?)([ \t]+)(-1|0|1)(?=\s*$)")
EMPTY_DOCUMENT = """<annotation>
\t<filename>{}</filename>
\t<size>
\t\t<width>{}</width>
\t\t<height>{}</height>
\t\t<depth>3</depth>
\t</size>
</annotation>
"""


class VocDocument(Document):
    def parse(self) -> list[Entry]:
        self._xml = XmlText(self.content)
        root = self._xml.root
        size = root.findtext("size/width"), root.findtext("size/height")
        return [Entry(root.findtext("filename", "").strip() or self.path.stem, size, root.findall("object"), root)]

    def read_shape(self, record: Element, size: Size) -> Shape:
        name = parse_class_name(record.findtext("name"))
        is_ignored = record.findtext("difficult", "").strip().lower() in ("1", "true")
        others = [child for child in record if child.tag in OTHER_SHAPES]
        if others and record.find("bndbox") is None:
            lock_reason = "" if others[0].tag == "robndbox" else f"{others[0].tag} without bndbox"
            return Shape(_compute_enclosing_box(others[0]), name, is_ignored, masked=True, lock_reason=lock_reason)
        box: Box = [float(corner.text or "") - 1 for corner in _find_corners(record)]
        if degrees := _get_cvat_rotation(record):
            return Shape(enclose_rotated_box(box, degrees), name, is_ignored, masked=True)
        mask = _decode_polygon(others[0]) if len(others) == 1 else None
        lock_reason = "rotation by an unknown rule" if _has_unknown_rotation(record) else ""
        return Shape(box, name, is_ignored, bool(others), mask=mask, lock_reason=lock_reason)

    def describe(self, entry: Entry, position: int) -> str:
        return f"object {position + 1}"

    def get_attributes(self, record: Element) -> object:
        return [list_element_contents(child) for child in record if child.tag not in ("bndbox", "id")]

    def get_image_fields(self, entry: Entry) -> Fields:
        return omit_blank_values(entry.node.attrib) | flatten_xml(entry.node, ("object",))

    def get_record_fields(self, record: Element) -> Fields:
        attributes = {child.findtext("name"): child.findtext("value") for child in record.iterfind("attributes/*")}
        return omit_blank_values(attributes) | flatten_xml(record, ("bndbox", "part", "attributes", *OTHER_SHAPES))

    def relabel(self, record: Element, key: str) -> None:
        self._xml.set_text(record.findall("name")[0], key)

    def move(self, entry: Entry, record: Element, box: Box, size: Size) -> None:
        corners = _find_corners(record)
        old = self.read_shape(record, size).box
        is_integer = all(value % 1 == 0 for value in old)
        for corner, value in zip(
            corners, _round_corners(box, size) if is_integer else [edge + 1 for edge in box], strict=True
        ):
            self._xml.set_text(corner, f"{round(value, 2):.10g}")
        # The flag may also be set for other reasons, so it changes only when contact with the border does.
        if _touches_border(old, size) != _touches_border(box, size) and record.findtext("truncated"):
            self._xml.set_text(record.findall("truncated")[0], str(int(_touches_border(box, size))))

    def delete(self, entry: Entry, record: Element) -> None:
        self._xml.remove(record)

    def add(self, entry: Entry, box: Box, key: str, size: Size) -> None:
        self._xml.append(entry.node, _make_object(box, key, size))

    def redraw(self, entry: Entry, record: Element, region: Region, box: Box, size: Size) -> None:
        self.move(entry, record, box, size)
        self._xml.remove(record.findall("polygon")[0])
        self._xml.append(record, _encode_polygon(region, size))

    def draw(self, entry: Entry, region: Region, key: str, size: Size, template: Mask) -> None:
        (record := _make_object(region.box, key, size)).append(_encode_polygon(region, size))
        self._xml.append(entry.node, record)

    def create_empty_content(self, file_name: str, size: Size) -> bytes:
        return _format_empty_document(file_name, size)

    def dump(self) -> bytes:
        return self._xml.dump()


class Voc(Reader):
    """Splits are the lists in ``ImageSets/Main``, or else directories."""

    name = "voc"
    title = "VOC XML"
    document = VocDocument
    upright = False
    inclusive = True
    suffixes = (".xml",)
    signature_pattern = r"<(annotation|bndbox)[\s>/]"
    has_file_per_image = True
    image_directory_name = "JPEGImages"

    def read(self) -> None:
        super().read()
        self._indices: dict[Path, dict[str, int]] = {}
        for directory in self.directory_index.iterate_directories(self.location.directory):
            if fold_name(directory.name) == "imagesets":
                self._read_lists(directory)
            elif directory.name in MASK_DIRECTORIES:
                self._lock_masked(directory)

    def patch(self, edits: Mapping[int, EditedBoxes], removed: Collection[int] = ()) -> Patch:
        patch = dict(super().patch(edits, removed))
        for directory, name_index in self._indices.items() if edits or removed else ():
            for path in self.directory_index.list_files(directory, ".txt"):
                content = read_bytes(path)
                lines = content.decode(get_utf8_codec(content), "surrogateescape").splitlines(keepends=True)
                if (new := list(self._update_list(path, lines, name_index, edits, removed))) != lines:
                    patch[path] = "".join(new).encode(get_utf8_codec(content), "surrogateescape")
        return patch

    def _read_lists(self, directory: Path) -> None:
        name_index = self._indices[directory] = self._index_names(directory.parent)
        main = (
            self.directory_index.find_child(directory, "Main")
            or self.directory_index.find_child(directory, "Segmentation")
            or directory
        )
        lists = {}
        for path in (path for path in self.directory_index.list_files(main, ".txt") if path.parent == main):
            with wrap_read_errors(str(path)):
                lists[path] = list(dict.fromkeys(filter(None, map(str.strip, read_text(path).splitlines()))))
        for path, names in lists.items():
            if names and all(CLASS_LIST_LINE.match(name) and _normalize_name(name) not in name_index for name in names):
                continue
            if not names and get_split_role(path.stem) == "train":
                raise UsageError(f"{path} names no images.")
            for name in names:
                if (
                    _normalize_name(name) not in name_index
                    and (index := self._add_background(path, directory.parent, name)) >= 0
                ):
                    name_index[_normalize_name(name)] = index
            members = [name_index[key] for key in map(_normalize_name, names) if key in name_index]
            self.splits[path.stem] = list(dict.fromkeys(self.splits.get(path.stem, []) + members))

    def _index_names(self, root: Path) -> dict[str, int]:
        """Map each suffix of an XML file's path to its image's index. The shortest path has priority."""
        paths = {index: origin.document.path for index, origin in enumerate(self.origins)}
        name_index: dict[str, int] = {}
        depth = len(root.parts)
        for index, path in sorted(paths.items(), key=lambda pair: -len(pair[1].parts)):
            if path.parts[:depth] == root.parts:
                parts = (*path.parts[depth:-1], path.stem)
                name_index |= {fold_name("/".join(parts[start:])): index for start in range(len(parts))}
        return name_index

    def _add_background(self, listing: Path, root: Path, name: str) -> int:
        """Add an image that a list names and that has no XML file, as background. Return its index, or -1."""
        directory = self.directory_index.find_child(root, "Annotations") or self.files[0].parent
        path = directory / f"{get_image_stem(name)}.xml".replace("\\", "/")
        if ".." not in path.parts and path.is_relative_to(directory) and not self.directory_index.resolve(path):
            matches = (
                self.directory_index.find_image(parent, path.stem)
                for parent in self.list_image_directory_candidates(path.parent)
            )
            if (file := next(filter(None, matches), None)) and (header := self.directory_index.read_header(file)):
                return self.add(VocDocument(path, _format_empty_document(file.name, header.upright)), 0, file)
        if not self.directory_index.resolve(path):
            self.defects.append(Defect(MISSING_IMAGE, where=f"{listing} names '{name}'"))
        return -1

    def _lock_masked(self, directory: Path) -> None:
        """A mask file identifies objects by their class and their position in the XML file."""
        name_index = self._index_names(directory.parent)
        for mask in self.directory_index.list_images(directory):
            if (index := name_index.get(_normalize_name(mask.relative_to(directory).as_posix()))) is not None:
                self.images[index] = self.images[index]._replace(locked=True)

    def _update_list(
        self,
        path: Path,
        lines: list[str],
        name_index: Mapping[str, int],
        edits: Mapping[int, EditedBoxes],
        removed: Collection[int],
    ) -> Iterator[str]:
        """Yield a list's lines without the removed images, and with a class's flags following the edits."""
        name = path.stem.rpartition("_")[0]
        for line in lines:
            class_line = CLASS_LIST_LINE.match(line) if _normalize_name(line.strip()) not in name_index else None
            index = name_index.get(_normalize_name(class_line[1] if class_line else line.strip()), -1)
            if class_line and index in edits and name in self.classes:
                image = self.images[index]
                edit = edits[index]
                label = self.classes.index(name)
                before = _compute_class_flag(image.is_ignored[image.labels == label].tolist())
                after = _compute_class_flag(
                    [row >= 0 and image.is_ignored[row] for row in edit.source[edit.labels == label]]
                )
                if int(class_line[3]) == before != after:
                    line = f"{class_line[1]} {after:>2}{line[class_line.end() :]}"
            if index not in removed:
                yield line


def _format_empty_document(file_name: str, size: Size) -> bytes:
    return EMPTY_DOCUMENT.format(escape(file_name), *map(round, size)).encode()


def _normalize_name(name: str) -> str:
    return fold_name(get_image_stem(name.replace("\\", "/")).removesuffix(".xml"))


def _compute_class_flag(difficult: list[bool]) -> int:
    return -1 if not difficult else 0 if all(difficult) else 1


def _make_object(box: Box, key: str, size: Size) -> Element:
    record = Element("object")
    fields = {"pose": "Unspecified", "truncated": int(_touches_border(box, size))}
    for tag, value in {"name": key, **fields, "difficult": 0}.items():
        SubElement(record, tag).text = str(value)
    bndbox = SubElement(record, "bndbox")
    for tag, value in zip(CORNERS, _round_corners(box, size), strict=True):
        SubElement(bndbox, tag).text = str(value)
    return record


def _list_point_tags(count: int) -> list[str]:
    return [f"{'xy'[index % 2]}{index // 2 + 1}" for index in range(count)]


def _decode_polygon(shape: Element) -> Mask | None:
    """Read ``<polygon><x1>..</x1><y1>..</y1>..``, as Roboflow writes it."""
    if shape.tag == "polygon" and len(shape) and [child.tag for child in shape] == _list_point_tags(len(shape)):
        with suppress(ValueError):
            return Polygons([np.array([float(child.text or "") - 1 for child in shape])])
    return None


def _encode_polygon(region: Region, size: Size) -> Element:
    polygon = Element("polygon")
    values = np.minimum(trace_single_polygon(region) + 1, size).ravel()
    for tag, value in zip(_list_point_tags(len(values)), values, strict=True):
        SubElement(polygon, tag).text = f"{value:g}"
    return polygon


def _find_corners(record: Element) -> list[Element]:
    if (bndbox := record.find("bndbox")) is None:
        raise ValueError("it has no bndbox")
    if missing := [corner for corner in CORNERS if bndbox.find(corner) is None]:
        raise ValueError(f"it has no {missing[0]}")
    return [bndbox.findall(corner)[0] for corner in CORNERS]


def _get_cvat_rotation(record: Element) -> float:
    """CVAT writes the box before its rotation about the centre, and the angle as an attribute."""
    for attribute in (child for group in record.findall("attributes") for child in group):
        if attribute.findtext("name") == "rotation":
            return parse_rotation(attribute.findtext("value"))
    return 0


def _has_unknown_rotation(record: Element) -> bool:
    return any(child.tag in ROTATION_TAGS and parse_score(child.text) for child in record.iter())


def _compute_enclosing_box(shape: Element) -> Box:
    """Return the box around roLabelImg's ``robndbox``, whose angle is in radians, or around a list of points."""
    if shape.tag == "robndbox" and shape.find("cx") is not None:
        x, y, width, height, radians = (float(shape.findtext(tag, "")) for tag in ("cx", "cy", "w", "h", "angle"))
        box = x - 1 - width / 2, y - 1 - height / 2, x - 1 + width / 2, y - 1 + height / 2
        return enclose_rotated_box(box, math.degrees(radians))
    xs, ys = ([float(child.text or "") - 1 for child in shape.iter() if child.tag[0] == axis] for axis in "xy")
    if not (xs and ys):
        raise ValueError(f"it has no bndbox, and its {shape.tag} has no coordinates")
    return enclose_points(xs, ys)


def _touches_border(box: Box, size: Size) -> bool:
    return any(min(box[axis::2]) < 0.5 or max(box[axis::2]) > size[axis] - 1.5 for axis in (0, 1))


def _round_corners(box: Box, size: Size) -> list[int]:
    """Return 1-based integer corners, since loaders truncate. Rounding never gives a box zero area."""
    high = [min(round(value) + 1, int(side) or round(value) + 1) for value, side in zip(box[2:], size, strict=True)]
    return [min(round(box[axis]) + 1, high[axis] - (box[axis] < box[axis + 2])) for axis in (0, 1)] + high
