"""CSV as spreadsheets save it, edited cell by cell."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ...utils.errors import UsageError
from ..io.files import detect_newline, get_utf8_codec, read_bytes

DELIMITERS = ",;\t"
MAX_TITLE_ROWS = 10
QUOTED_CELL = ' *"(?:[^"]|"")*"'


class _Row(NamedTuple):
    cells: list[str]
    text: str
    has_unclosed_quote: bool = False


class CsvText:
    """A table that is written back with the original text of every unedited cell.

    Args:
        content: The file's bytes.
        *required: The header has one column name out of each of these.
        header: The column names of a file that has no header row.

    Attributes:
        rows: The cells of all rows, as they were read.
        start: The index of the first row after the header.
        columns: Each column's index, by its name in lower case with underscores.
        unclosed_quote_rows: The rows in which a quote is never closed. Each is read as one line.
    """

    def __init__(self, content: bytes, *required: Sequence[str], header: Sequence[str] = ()) -> None:
        self._encoding = get_utf8_codec(content)
        text = content.decode(self._encoding)
        self._newline = detect_newline(text)
        lines = io.StringIO(text, newline="").readlines()
        self.delimiter, self.start, names = (",", 0, header) if header else _find_header(lines, required)
        rows = list(_parse_rows(lines, self.delimiter))
        self.rows = [row.cells for row in rows]
        self.unclosed_quote_rows = [index for index, row in enumerate(rows) if row.has_unclosed_quote]
        self.columns = {name: names.index(name) for name in names}
        self.column_count = len(names)
        self._row_texts = [row.text for row in rows]
        self._added_rows: dict[int, list[str]] = {}

    def find_column(self, *names: str) -> int | None:
        """Return the index of the first of the ``names`` that the table has."""
        return next((self.columns[name] for name in names if name in self.columns), None)

    def get_cell(self, row: int, column: int | None) -> str:
        cells = self.rows[row]
        return cells[column].strip() if column is not None and column < len(cells) else ""

    def get_cells(self, rows: Sequence[int], column: int | None) -> list[str]:
        return [self.get_cell(row, column) for row in rows]

    def list_data_rows(self) -> list[int]:
        """List the rows that are neither blank nor a repeat of the header."""
        header = self.rows[self.start - 1] if self.start else None
        rows = range(self.start, len(self.rows))
        return [row for row in rows if "".join(self.rows[row]).strip() and self.rows[row] != header]

    def set_cells(self, row: int, values: Mapping[int, str]) -> None:
        self._row_texts[row] = self._replace_cells(self._row_texts[row], values)

    def remove_row(self, row: int) -> None:
        self._row_texts[row] = ""

    def add_row(self, previous_row: int, values: Mapping[int, str]) -> None:
        """Insert a row after ``previous_row``. Columns that are not in ``values`` are blank."""
        blank_row = self.delimiter * (self.column_count - 1)
        self._added_rows.setdefault(previous_row, []).append(self._replace_cells(blank_row, values))

    def dump(self) -> bytes:
        groups = ((text, *self._added_rows.get(row, ())) for row, text in enumerate(self._row_texts))
        texts = [text for group in groups for text in group if text]
        terminated = [text if text.endswith(("\n", "\r")) else text + self._newline for text in texts]
        if self._row_texts[-1] and len(self._row_texts) - 1 not in self._added_rows:
            terminated[-1] = texts[-1]
        return "".join(terminated).encode(self._encoding)

    def _replace_cells(self, text: str, values: Mapping[int, str]) -> str:
        line = text.rstrip("\r\n")
        cells = _split_line(line, self.delimiter)
        cells += [""] * (max(values) + 1 - len(cells))
        for column, value in values.items():
            needs_quotes = cells[column].lstrip().startswith('"') or re.search(f'[{self.delimiter}"\r\n]', value)
            indent = cells[column].removesuffix(cells[column].lstrip())
            cells[column] = indent + ('"{}"'.format(value.replace('"', '""')) if needs_quotes else value)
        return self.delimiter.join(cells) + text[len(line) :]


def read_table(path: Path, *required: Sequence[str]) -> tuple[str, list[list[str]], int, dict[str, int]]:
    """Return a CSV file's delimiter, its rows, the index of the first row after the header, and its columns."""
    table = CsvText(read_bytes(path), *required)
    return table.delimiter, table.rows, table.start, table.columns


def normalize_column_name(title: str) -> str:
    return "_".join(title.lower().replace("-", " ").split())


def _parse_rows(lines: Sequence[str], delimiter: str) -> Iterator[_Row]:
    """Parse strictly, since the lenient parser takes all rows after an unclosed quote for the text of one cell."""
    position = 0
    while position < len(lines):
        offset = position
        remaining_lines = map(lines.__getitem__, range(offset, len(lines)))
        reader = csv.reader(remaining_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                end = offset + reader.line_num
                yield _Row(cells, lines[position] if end == position + 1 else "".join(lines[position:end]))
                position = end
        except csv.Error:
            yield _parse_irregular_line(lines[position], delimiter)
            position += 1


def _parse_irregular_line(text: str, delimiter: str) -> _Row:
    """Parse a line with an unclosed quote, with text after a closing quote, or with a cell above the size limit."""
    cells = []
    has_unclosed_quote = False
    for cell in _split_line(text.rstrip("\r\n"), delimiter):
        if quoted := re.match(QUOTED_CELL, cell):
            cells.append(quoted[0].lstrip()[1:-1].replace('""', '"') + cell[quoted.end() :])
        else:
            has_unclosed_quote |= cell.lstrip().startswith('"')
            cells.append(cell.lstrip().removeprefix('"'))
    return _Row(cells, text, has_unclosed_quote)


def _split_line(line: str, delimiter: str) -> list[str]:
    """Return the text of each cell, with its quotes and spaces."""
    return re.findall(f"{delimiter}({QUOTED_CELL}[^{delimiter}]*|[^{delimiter}]*)", delimiter + line)


def _find_header(lines: Sequence[str], required: Sequence[Sequence[str]]) -> tuple[str, int, list[str]]:
    """Return the delimiter, the index of the first row after the header, and the column names."""
    for delimiter in DELIMITERS:
        for index, row in enumerate(islice(_parse_rows(lines, delimiter), MAX_TITLE_ROWS)):
            names = list(map(normalize_column_name, row.cells))
            if all(set(names) & set(options) for options in required):
                return delimiter, index + 1, names
    raise UsageError(f"it needs a header with the columns {' and '.join(options[0] for options in required)}")
