"""A table with a row for each box."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property
from statistics import median

import numpy as np

from ...utils.errors import UsageError
from ..records import Array
from .document import Box, Document, Entry, Shape, Size, enclose_rotated_box
from .table_columns import BLANK_VALUES, FALSE_VALUES, SCORE_COLUMNS, SPLIT_COLUMNS, TRUE_VALUES
from .table_document import TableDocument
from .table_geometry import (
    CENTRE_AND_SIZE,
    CORNER_AND_SIZE,
    QUADRILATERAL,
    BoxColumns,
    DerivedColumn,
    fit_derived_column,
    is_geometry_name,
)

# keras-retinanet's files have no header.
IMPLICIT_HEADER = ("path", "x1", "y1", "x2", "y2", "label")
HEADERLESS_ROW = re.compile(rb"\s*[^,\n]+\.\w+(,[-\d.]+){4},[^,\n]+(\n|$)|\s*[^,\n]+\.\w+,{5}\s")
MAX_NORMALIZED_VALUE = 1.5
NORMALIZED_TOLERANCE = 0.02
WIDTH_SAMPLE_SIZE = 1000

ID_COLUMNS = ("", "unnamed:_0", "id", "index", "annotation_id", "ann_id", "box_id", "bbox_id")
IGNORE_COLUMNS = ("difficult", "iscrowd", "is_crowd", "isgroupof", "ignore")
MASK_COLUMNS = ("segmentation", "polygon", "keypoints")
ANGLE_COLUMNS = ("angle", "rotation", "theta")
OBJECT_FLAG = re.compile(r"(is_?)?(occluded|truncated|group_?of|depiction|inside|difficult|crowd|ignore)")
FREE_TEXT = re.compile(r"(^|_)(notes?|comments?|remarks?)(_|$)")
NO_GEOMETRY = FALSE_VALUES | {"[]"}


class BoxTableDocument(TableDocument):
    """Coordinates are pixels, or fractions of the image's size. A row without a box lists an image."""

    def parse(self) -> list[Entry]:
        self.read_table(IMPLICIT_HEADER if HEADERLESS_ROW.match(self.content) else ())
        table = self.table
        if not (box_columns := BoxColumns.find(table.columns)):
            raise UsageError("it needs four columns for a box, such as xmin, ymin, xmax and ymax")
        self._box = box_columns
        self._image_sizes: dict[str, Size] = {}
        self._read_coordinates()
        self._size_columns = self._find_size_columns()
        self._ignore_columns = [table.columns[name] for name in IGNORE_COLUMNS if name in table.columns]
        self._mask_column = table.find_column(*MASK_COLUMNS)
        self._angles = self._read_angles()
        self._scores = self._read_scores()
        self._emptied_entries: dict[str, Entry] = {}
        groups: dict[tuple[str, str], list[int]] = {}
        for (row, path), split in zip(self._paths.items(), self._splits, strict=True):
            groups.setdefault((path, split), []).append(row)
        unclosed_quote_rows = set(table.unclosed_quote_rows)
        return [
            Entry(
                path,
                [table.get_cell(rows[0], column) for column in self._size_columns],
                rows,
                set(rows),
                split,
                locked=not unclosed_quote_rows.isdisjoint(rows),
                excluded_keys=self.absences.get(path, ()),
            )
            for (path, split), rows in groups.items()
        ]

    def reparse(self) -> Document:
        """Pass on the images' sizes, which the reader has measured."""
        document = BoxTableDocument(self.path, self.content)
        document._image_sizes = self._image_sizes
        return document

    def read_shape(self, record: int, size: Size) -> Shape | None:
        if record in self._absence_rows or self._is_blank(record):
            return None
        self._image_sizes[self._paths[record]] = size
        box = self._read_box(record, size)
        if (key := self._get_class(record)) is None:
            return Shape(box, None, lock_reason="several classes" if self.labels[record] in self._label_lists else "")
        get_cell = self.table.get_cell
        degrees = self._angles.get(record, 0)
        # A table does not state the pivot of a rotation, which is certain only if it gives the centre.
        has_centre = self._box.layout == CENTRE_AND_SIZE
        has_mask = self._mask_column is not None and get_cell(record, self._mask_column).lower() not in NO_GEOMETRY
        return Shape(
            enclose_rotated_box(box, degrees) if degrees and has_centre else box,
            key,
            is_ignored=any(get_cell(record, column).lower() in TRUE_VALUES for column in self._ignore_columns),
            masked=bool(degrees or has_mask or self._box.layout == QUADRILATERAL),
            lock_reason="rotation by an unknown rule" if degrees and not has_centre else "",
            score=self._scores.get(record),
        )

    def get_attributes(self, record: int) -> object:
        skipped = {*self._box.columns, *map(self.table.find_column, ID_COLUMNS)}
        return [
            self.table.get_cell(record, column) for column in range(self.table.column_count) if column not in skipped
        ]

    def move(self, entry: Entry, record: int, box: Box, size: Size) -> None:
        self.table.set_cells(record, self._format_box_cells(box, size))

    def delete(self, entry: Entry, record: int) -> None:
        """The last row of an image is replaced by one without a box, or the image would leave the data set."""
        entry.node.discard(record)
        self.table.remove_row(record)
        if not entry.node:
            self._emptied_entries[entry.name] = entry

    def add(self, entry: Entry, box: Box, key: str, size: Size) -> None:
        self._emptied_entries.pop(entry.name, None)
        for row in entry.records:
            if self._is_blank(row) and row not in self._absence_rows:
                self.table.remove_row(row)
        cells = self._default_cells | self._copy_image_cells(entry)
        cells |= {column: str(next(ids)) for column, ids in self._new_ids.items()}
        self.table.add_row(entry.records[-1], cells | self._format_class_cells(key) | self._format_box_cells(box, size))

    def dump(self) -> bytes:
        for entry in self._emptied_entries.values():
            self.table.add_row(entry.records[-1], self._copy_image_cells(entry))
        return super().dump()

    def _read_coordinates(self) -> None:
        """Determine the decimal separator, the unit and the precision of the coordinates."""
        cells = [self.table.get_cells(self._rows, column) for column in self._box.columns]
        distinct_cells = set().union(*cells)
        has_decimal_comma = self.table.delimiter != "," and any("," in cell for cell in distinct_cells)
        self._decimal_separator = "," if has_decimal_comma else "."
        numbers = {cell: self._parse_number(cell, np.nan) for cell in distinct_cells}
        values = np.array([[numbers[cell] for cell in column] for column in cells]).T
        is_valid = np.isfinite(values).all(1)
        self._coordinates = dict(zip(itertools.compress(self._rows, is_valid), values[is_valid].tolist(), strict=True))
        values = values[is_valid & values.any(1)]
        # The majority decides. Rows in the other unit are then reported as implausible.
        self.is_normalized = 2 * int((values.max(1, initial=0) <= MAX_NORMALIZED_VALUE).sum()) > len(values)
        self._decimals = 6 if self.is_normalized else 2 if (values % 1).any() else 0
        has_bare_x = self._box.columns[0] == self.table.find_column("x")
        if self.is_normalized and self._box.layout == CORNER_AND_SIZE and has_bare_x:
            self._detect_centres(*np.hsplit(values, 2))

    def _detect_centres(self, points: Array, sides: Array) -> None:
        """YOLO scripts call the centre ``x`` and ``y``. That shows where only this reading keeps boxes in the image."""
        limit = 1 + NORMALIZED_TOLERANCE
        if (points + sides > limit).any() and (np.maximum(points, 1 - points) + sides / 2 <= limit).all():
            self._box = self._box._replace(layout=CENTRE_AND_SIZE)
            self.notes.append("The columns x and y are read as box centres. As corners, they put boxes outside images.")

    def _find_size_columns(self) -> list[int | None]:
        """Return the columns of the image's width and height. Bare ``width`` and ``height`` may be the box's."""
        columns = [self.table.find_column(f"image_{side}", f"img_{side}", side) for side in ("width", "height")]
        if columns[0] in self._box.columns:
            return [None, None]
        if columns[0] is None or columns[0] != self.table.find_column("width"):
            return columns
        boxes = self._read_boxes(self._rows[:WIDTH_SAMPLE_SIZE])
        is_box_width = any(x1 for x1, *_ in boxes.values()) and self._fit_derived_column("width", boxes)
        return [None, None] if is_box_width else columns

    def _read_scores(self) -> dict[int, float]:
        """Return the rows' scores. A column of only 0 and 1, as in Open Images, is no model's confidence."""
        scores = self._read_numbers(SCORE_COLUMNS)
        if set(scores.values()) <= {0, 1}:
            return {}
        scale = 100 if median(scores.values()) > 1 else 1
        return {row: score / scale for row, score in scores.items() if 0 <= score <= scale}

    def _read_angles(self) -> dict[int, float]:
        """Return the rows' rotations in degrees. A column of fractions that stay within a full turn is in radians."""
        angles = self._read_numbers(ANGLE_COLUMNS)
        magnitudes = np.abs(list(angles.values()))
        is_radians = (magnitudes <= math.tau).all() and (magnitudes % 1).any()
        return {row: math.degrees(angle) if is_radians else angle for row, angle in angles.items()}

    def _read_numbers(self, column_names: Sequence[str]) -> dict[int, float]:
        """Return the finite numbers, by row, of the first of the columns that the table has."""
        if (column := self.table.find_column(*column_names)) is None:
            return {}
        numbers = {row: self._parse_number(self.table.get_cell(row, column), np.nan) for row in self._rows}
        return {row: number for row, number in numbers.items() if math.isfinite(number)}

    def _is_blank(self, row: int) -> bool:
        if row in self._coordinates:
            return False
        return all(self.table.get_cell(row, column).lower() in BLANK_VALUES for column in self._box.columns)

    def _parse_number(self, cell: str, default: float | None = None) -> float:
        try:
            return float(cell.replace(self._decimal_separator, "."))
        except ValueError:
            if default is None:
                raise ValueError(f"'{cell}' is not a number") from None
            return default

    def _get_scale(self, size: Size) -> list[float]:
        return [*size, *size] if self.is_normalized and all(size) else [1, 1, 1, 1]

    def _read_box(self, row: int, size: Size) -> Box:
        """Return a row's box in pixels. An invalid row is parsed again, so that the error names its cell."""
        values = self._coordinates.get(row) or [
            self._parse_number(self.table.get_cell(row, column)) for column in self._box.columns
        ]
        box = self._box.convert_to_corners(values)
        if not self.is_normalized:
            return box
        return [value * scale for value, scale in zip(box, self._get_scale(size), strict=True)]

    def _read_boxes(self, rows: list[int]) -> dict[int, Box]:
        return {row: self._read_box(row, self._get_image_size(row)) for row in rows if row in self._coordinates}

    def _get_image_size(self, row: int) -> Size:
        return self._image_sizes.get(self._paths[row], (1, 1))

    def _format_box_cells(self, box: Box, size: Size) -> dict[int, str]:
        scale = self._get_scale(size)
        x1, y1, x2, y2 = np.round(np.divide(box, scale), self._decimals).tolist()
        step = 10**-self._decimals
        rounded = x1, y1, max(x2, x1 + step), max(y2, y1 + step)
        values = zip(self._box.columns, self._box.convert_from_corners(rounded), strict=True)
        cells = {column: f"{round(value, 7):.10g}" for column, value in values}
        pixels = np.multiply(rounded, scale).tolist()
        cells |= {column: derived.format_cell(pixels, size) for column, derived in self._derived_columns.items()}
        return {column: cell.replace(".", self._decimal_separator) for column, cell in cells.items()}

    def _fit_derived_column(self, name: str, boxes: dict[int, Box]) -> DerivedColumn | None:
        cells = self.table.get_cells(list(boxes), self.table.columns[name])
        cells = [cell.replace(self._decimal_separator, ".") for cell in cells]
        sizes = np.reshape(list(map(self._get_image_size, boxes)), (-1, 2))
        return fit_derived_column(name, cells, np.reshape(list(boxes.values()), (-1, 4)), sizes)

    @cached_property
    def _derived_columns(self) -> dict[int, DerivedColumn]:
        """Find the other columns that provably restate the box."""
        reserved = {*self._box.columns, *self._size_columns}
        names = [
            name for name, column in self.table.columns.items() if column not in reserved and is_geometry_name(name)
        ]
        boxes = self._read_boxes(self._box_rows) if names else {}
        return {self.table.columns[name]: fit for name in names if (fit := self._fit_derived_column(name, boxes))}

    @cached_property
    def _box_rows(self) -> list[int]:
        return [row for row in self._rows if row not in self._absence_rows and not self._is_blank(row)]

    def _copy_image_cells(self, entry: Entry) -> dict[int, str]:
        return {column: self.table.get_cell(entry.records[0], column) for column in self._image_columns}

    @cached_property
    def _image_columns(self) -> list[int]:
        """List the columns that describe the image: its rows always agree on them, and they are about no box."""
        table = self.table
        box_columns: set[int | None] = {
            self._label_column,
            *self._class_columns,
            *self._box.columns,
            *self._derived_columns,
        }
        box_columns |= {
            *self._new_ids,
            *map(table.find_column, (*SCORE_COLUMNS, *MASK_COLUMNS, *ANGLE_COLUMNS, "area")),
        }
        box_columns |= {
            column
            for name, column in table.columns.items()
            if OBJECT_FLAG.fullmatch(name) or FREE_TEXT.search(name) or name.startswith("xclick")
        }
        required = {self._path_column, table.find_column(*SPLIT_COLUMNS), *self._size_columns}
        return [
            column
            for column in range(table.column_count)
            if column in required
            or (
                column not in box_columns
                and all(len(set(table.get_cells(entry.records, column))) == 1 for entry in self.entries)
            )
        ]

    @cached_property
    def _new_ids(self) -> dict[int, Iterator[int]]:
        """Return the unused values of each column that gives every box a distinct number."""
        new_ids: dict[int, Iterator[int]] = {}
        for column in (self.table.columns[name] for name in ID_COLUMNS if name in self.table.columns):
            cells = list(filter(None, self.table.get_cells(self._rows, column)))
            if cells and len(set(cells)) == len(cells) and all(map(str.isdecimal, cells)):
                new_ids[column] = itertools.count(max(map(int, cells)) + 1)
        return new_ids

    @cached_property
    def _default_cells(self) -> dict[int, str]:
        """Return a new box's value in the columns that every box fills, so that its row parses like the others."""
        defaults = {}
        for name, column in self.table.columns.items():
            counts = Counter(self.table.get_cells(self._box_rows, column))
            if counts and "" not in counts:
                defaults[column] = _choose_default(name, counts, is_open_images="labelname" in self.table.columns)
        return defaults


def _choose_default(name: str, counts: Counter[str], is_open_images: bool) -> str:
    """Return a new box's value for the column ``name``, whose cells have the given ``counts``."""
    if name in SCORE_COLUMNS:
        return "100" if any(re.match(r"[1-9]\d", cell) for cell in counts) else "1"
    if is_open_images and name == "source":
        return counts.most_common(1)[0][0]
    if name.startswith("xclick"):  # Open Images' value for a box that was not drawn by clicks.
        return "-1"
    values = {cell.lower() for cell in counts}
    if OBJECT_FLAG.fullmatch(name) or name in ANGLE_COLUMNS or values <= TRUE_VALUES | FALSE_VALUES:
        opposite = "False" if "true" in values else "no" if "yes" in values else "0"
        return next((cell for cell in counts if cell.lower() in FALSE_VALUES), opposite)
    return "[]" if name in MASK_COLUMNS else ""
