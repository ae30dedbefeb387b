"""What tables of labels and tables of boxes share."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from unicodedata import normalize

from ..text.csv_text import CsvText
from ..validation.defects import BAD_ROW, UNCLOSED_QUOTE
from .document import Document, Entry, Size, replace_file_name
from .fields import Fields, intersect_fields, omit_blank_values
from .label_values import find_label_lists, find_unlabelled_markers
from .table_columns import LABEL_COLUMNS, PATH_COLUMNS, SPLIT_COLUMNS, find_class_columns, read_splits


class TableDocument(Document):
    """A CSV file, whose records are row indices.

    Attributes:
        labels: The label of each row that names an image.
        absences: The classes that are verified to be absent from an image, by the image's name.
    """

    _size_columns: Sequence[int | None] = (None, None)

    def read_table(self, header: Sequence[str] = ()) -> None:
        table = self.table = CsvText(self.content, PATH_COLUMNS, LABEL_COLUMNS, header=header)
        self._path_column = table.find_column(*PATH_COLUMNS)
        label_name = next(name for name in LABEL_COLUMNS if name in table.columns)
        self._label_column = table.columns[label_name]
        data_rows = table.list_data_rows()
        self._paths = {row: path for row in data_rows if (path := table.get_cell(row, self._path_column))}
        self._rows = list(self._paths)
        self.problems += [(BAD_ROW, f"row {row + 1} has no path") for row in data_rows if row not in self._paths]
        self.problems += [(UNCLOSED_QUOTE, f"row {row + 1}") for row in table.unclosed_quote_rows]
        self._splits, self.notes = read_splits(table, self._rows, self._label_column)
        self.labels = {row: normalize("NFC", table.get_cell(row, self._label_column)) for row in self._rows}
        distinct_labels = set(self.labels.values())
        self._markers = find_unlabelled_markers(distinct_labels)
        self._label_lists = find_label_lists(distinct_labels - self._markers, is_plural=label_name == "labels")
        self._absence_rows = self._find_absence_rows()
        self.absences: dict[str, set[str]] = defaultdict(set)
        for row in self._absence_rows:
            self.absences[self._paths[row]].add(self.labels[row])

    @staticmethod
    def get_class_sort_key(key: str) -> tuple[int, str]:
        return int(key) if key.isdecimal() else -1, key

    def describe(self, entry: Entry, position: int) -> str:
        return f"row {entry.records[position] + 1}"

    def get_image_fields(self, entry: Entry) -> Fields:
        return intersect_fields(map(self.get_record_fields, entry.records))

    def get_record_fields(self, record: int) -> Fields:
        table = self.table
        return omit_blank_values({name: table.get_cell(record, column) for name, column in table.columns.items()})

    def relabel(self, record: int, key: str) -> None:
        self.table.set_cells(record, self._format_class_cells(key))

    def drop(self, entry: Entry) -> None:
        for row in entry.records:
            self.table.remove_row(row)

    def append_image(self, example: Entry, file_name: str, size: Size, key: str | None) -> None:
        """An image that has a row without a label gets the label there."""
        path = replace_file_name(example.name, file_name)
        cells = {} if key is None else self._format_class_cells(key)
        if path in self._last_rows:
            self.table.set_cells(self._last_rows[path], cells)
            return
        if (split_column := self.table.find_column(*SPLIT_COLUMNS)) is not None:
            cells[split_column] = self.table.get_cell(example.records[0], split_column)
        cells |= {
            column: f"{side:g}" for column, side in zip(self._size_columns, size, strict=True) if column is not None
        }
        self.table.add_row(self._rows[-1], cells | {self._path_column or 0: path})

    def dump(self) -> bytes:
        return self.table.dump()

    def _get_class(self, row: int) -> str | None:
        """Return a row's class, or ``None`` if it has none or several."""
        cells = self.table.rows[row]
        if len(cells) > self.table.column_count and "".join(cells[self.table.column_count :]).strip():
            raise ValueError("it has more cells than the header")
        label = self.labels[row]
        return None if label in self._markers or label in self._label_lists else label

    def _find_absence_rows(self) -> set[int]:
        """In Open Images, a row with a ``Confidence`` of 0 states that the image has no object of the class."""
        if (column := self.table.find_column("confidence")) is None:
            return set()
        cells = dict(zip(self._rows, self.table.get_cells(self._rows, column), strict=True))
        is_verification = "labelname" in self.table.columns or set(cells.values()) <= {"", "0", "1", "0.0", "1.0"}
        return {row for row, cell in cells.items() if is_verification and cell in ("0", "0.0")}

    def _format_class_cells(self, key: str) -> dict[int, str]:
        restated = {column: values.get(key, "") for column, values in self._class_columns.items()}
        return {self._label_column: key} | restated

    @cached_property
    def _last_rows(self) -> dict[str, int]:
        return {path: row for row, path in self._paths.items()}

    @cached_property
    def _class_columns(self) -> dict[int, dict[str, str]]:
        labels = {row: label for row, label in self.labels.items() if label not in self._markers}
        return find_class_columns(self.table, labels, self._label_column)
