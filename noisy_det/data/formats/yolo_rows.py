"""A YOLO label file: rows of a class and a box or polygon, in fractions of the image's size."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from ..io.files import detect_newline, get_utf8_codec
from ..masks.contours import trace_single_polygon
from ..masks.encoding import Mask, Polygons, Region
from .document import Box, Document, Entry, Shape, Size
from .yolo_layout import BOX_VALUE_COUNT, Geometry, RowLayout

ROW = re.compile(rb"^(\xef\xbb\xbf)?[ \t]*\d+(\.0*(e\+\d+)?)?([ \t]+-?[\d.,]+(e[-+]?\d+)?){4}", re.MULTILINE | re.I)
MAX_CLASS_COUNT = 10**6
UNLABELLED_CLASS = -1


class YoloDocument(Document):
    """A record is a line's index.

    Args:
        class_keys: The data set's class for each class index of this file. Empty if no list names the classes.
        class_count: How many of the ``class_keys`` the file's class list declares.
        layout: The layout of the data set's long rows.
    """

    nominal_size = (1000, 1000)

    def __init__(
        self, path: Path, content: bytes, class_keys: Sequence[int], class_count: int, layout: RowLayout
    ) -> None:
        self.class_keys = class_keys or range(MAX_CLASS_COUNT)
        self.class_count = class_count or MAX_CLASS_COUNT
        self.layout = layout
        self._box_row_count = 0
        self._outline_row_count = 0
        super().__init__(path, content)

    def reparse(self) -> Document:
        document = YoloDocument(self.path, self.content, self.class_keys, self.class_count, self.layout)
        document._box_row_count = self._box_row_count
        document._outline_row_count = self._outline_row_count
        return document

    @property
    def has_mixed_rows(self) -> bool:
        """Whether boxes and outlines were both read. Ultralytics skips the image of such a file."""
        return bool(self._box_row_count and self._outline_row_count)

    def parse(self) -> list[Entry]:
        self._lines = self.content.decode("utf-8-sig").splitlines(keepends=True)
        rows = [index for index, line in enumerate(self._lines) if line.strip() and not line.lstrip().startswith("#")]
        return [Entry(self.path.stem, (), rows)]

    def read_shape(self, record: int, size: Size) -> Shape:
        label, *values = map(float, self._lines[record].split())
        if not label.is_integer() or not UNLABELLED_CLASS <= label < self.class_count:
            raise ValueError(f"its class {label:g} is not an integer from 0 to {self.class_count - 1}")
        (x1, y1, x2, y2), outline, has_keypoints, score = self.layout.parse_row(values)
        self._outline_row_count += bool(outline)
        self._box_row_count += not outline
        is_mask = outline and self.layout.geometry is not Geometry.ORIENTED
        return Shape(
            (x1 * size[0], y1 * size[1], x2 * size[0], y2 * size[1]),
            None if label == UNLABELLED_CLASS else self.class_keys[int(label)],
            masked=bool(outline) or has_keypoints,
            mask=Polygons([(np.reshape(outline, (-1, 2)) * size).ravel()]) if is_mask else None,
            score=score if score and 0 < score < 1 else None,
        )

    def describe(self, entry: Entry, position: int) -> str:
        return f"line {entry.records[position] + 1}"

    def get_attributes(self, record: int) -> object:
        return list(map(float, self._lines[record].split()))

    def relabel(self, record: int, key: int) -> None:
        self._replace_fields(record, 0, [str(self.class_keys.index(key))])

    def move(self, entry: Entry, record: int, box: Box, size: Size) -> None:
        if self._count_coordinates(record) == BOX_VALUE_COUNT:
            self._replace_fields(record, 1, _format_box(box, size))

    def delete(self, entry: Entry, record: int) -> None:
        self._lines[record] = ""

    def add(self, entry: Entry, box: Box, key: int, size: Size) -> None:
        """Write the row in the layout of the others, since a trainer skips a file whose rows differ."""
        x1, y1, x2, y2 = box
        is_outline_set = (
            self.layout.geometry in (Geometry.POLYGON, Geometry.ORIENTED) and not self.layout.has_short_rows
        )
        if (self._outline_row_count or is_outline_set) and not self._box_row_count:
            self._append_outline(key, [(x1, y1), (x2, y1), (x2, y2), (x1, y2)], size)
        else:
            invisible_keypoints = ["0"] * self.layout.keypoint_value_count
            score = ["1"] if any(map(self._is_scored_box, entry.records)) else []
            self._append_row(key, [*_format_box(box, size), *invisible_keypoints, *score])

    def redraw(self, entry: Entry, record: int, region: Region, box: Box, size: Size) -> None:
        tokens = re.split(r"(\S+)", self._lines[record])
        separator = tokens[2]
        outline = _format_points(trace_single_polygon(region), size)
        tokens[3 : 2 * self._count_coordinates(record) + 2] = [separator.join(outline)]
        self._lines[record] = "".join(tokens)

    def draw(self, entry: Entry, region: Region, key: int, size: Size, template: Mask) -> None:
        if self.layout.geometry is Geometry.ORIENTED or (self._box_row_count and not self._outline_row_count):
            self.add(entry, region.box, key, size)
        else:
            self._append_outline(key, trace_single_polygon(region).tolist(), size)

    def create_empty_content(self, file_name: str, size: Size) -> bytes:
        return b""

    def dump(self) -> bytes:
        return "".join(self._lines).encode(get_utf8_codec(self.content))

    def _count_coordinates(self, record: int) -> int:
        return self.layout.count_coordinates(list(map(float, self._lines[record].split()[1:])))

    def _is_scored_box(self, record: int) -> bool:
        suffix = self._lines[record].split()[1 + BOX_VALUE_COUNT :]
        return len(suffix) == 1 and suffix[0].startswith("0.")

    def _append_outline(self, key: int, points: Sequence[Sequence[float]], size: Size) -> None:
        self._append_row(key, [*_format_points(points, size), *(["1"] if self.layout.has_scores else [])])

    def _append_row(self, key: int, fields: list[str]) -> None:
        newline = detect_newline(self.content.decode())
        text = "".join(self._lines)
        prefix = newline if text and not text.endswith(("\n", "\r")) else ""
        self._lines.append(prefix + " ".join([str(self.class_keys.index(key)), *fields]) + newline)

    def _replace_fields(self, record: int, first_field: int, values: list[str]) -> None:
        tokens = re.split(r"(\S+)", self._lines[record])
        tokens[2 * first_field + 1 : 2 * (first_field + len(values)) : 2] = values
        self._lines[record] = "".join(tokens)


def list_row_values(contents: Iterable[bytes]) -> list[list[float]]:
    """Return the numbers after the class of each well-formed row in the files' ``contents``."""
    rows = []
    for line in (line for content in contents for line in content.splitlines() if ROW.match(line)):
        with suppress(ValueError):
            rows.append(list(map(float, line.split()[1:])))
    return rows


def _format_points(points: Sequence[Sequence[float]] | np.ndarray, size: Size) -> list[str]:
    return [f"{value:.6f}" for value in np.divide(points, size).clip(0, 1).ravel()]


def _format_box(box: Box, size: Size) -> list[str]:
    x1, y1, x2, y2 = box
    width, height = size
    values = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height
    return [f"{value:.6f}" for value in values]
