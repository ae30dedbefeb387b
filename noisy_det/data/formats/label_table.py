"""A table with a row for each image's label."""

import re
from collections import Counter, defaultdict

from ...utils.errors import UsageError
from .document import SEVERAL_ANNOTATIONS_NOTE, UNIT_BOX, Entry, Shape, Size
from .fields import ANNOTATOR, ANNOTATOR_SYNONYMS
from .label_values import describe_unlabelled, is_made_of_classes
from .table_columns import FALSE_VALUES, SECOND_LABEL, TRUE_VALUES, find_indicator_columns
from .table_document import TableDocument
from .table_geometry import CORNERS, NUMBER

BOX_PART = re.compile(r"b?box(es)?($|_)|bounding_?box|[xy]_?(min|max)$|[xy][12]$")
BOOLEAN_VALUES = TRUE_VALUES | FALSE_VALUES


class LabelTableDocument(TableDocument):
    """Each row is an entry. An image with several labels is locked, since any of them may be the one in view."""

    def parse(self) -> list[Entry]:
        self.read_table()
        self._trusted_column = self.table.find_column("trusted")
        repeated_rows = self._group_repeated_rows()
        self._refuse_unknown_box_columns(repeated_rows)
        multi_label_rows = self._find_multi_label_rows(repeated_rows)
        self._add_notes(multi_label_rows)
        self._answer_rows = self._select_answer_rows(repeated_rows)
        if self._answer_rows:
            self.has_several_annotations = True
            self.notes.append(SEVERAL_ANNOTATIONS_NOTE.format(len(self._answer_rows)))
        locked_rows = multi_label_rows | set(self.table.unclosed_quote_rows)
        return [
            Entry(
                path.replace("\\", "/"),
                (),
                [row],
                split=split,
                locked=row in locked_rows,
                trusted=self.table.get_cell(row, self._trusted_column).lower() in TRUE_VALUES,
                excluded_keys=self.absences.get(path, ()),
            )
            for (row, path), split in zip(self._paths.items(), self._splits, strict=True)
        ]

    def read_shape(self, record: int, size: Size) -> Shape | None:
        if (trusted := self.table.get_cell(record, self._trusted_column)).lower() not in BOOLEAN_VALUES:
            raise ValueError(f"it has '{trusted}' under trusted, not 1 or 0")
        key = self._get_class(record)
        return None if key is None or record in self._absence_rows else Shape(UNIT_BOX, key)

    def keep_one_annotation(self) -> None:
        for rows in self._answer_rows:
            kept_row = next((row for row in rows if self._get_class(row) is not None), rows[0])
            for row in set(rows) - {kept_row}:
                self.table.remove_row(row)

    def _select_answer_rows(self, repeated_rows: list[list[int]]) -> list[list[int]]:
        """Return those of ``repeated_rows`` that are the answers of several annotators."""
        column = self.table.find_column(ANNOTATOR, *ANNOTATOR_SYNONYMS)
        return [rows for rows in repeated_rows if len(set(self.table.get_cells(rows, column))) > 1]

    def _group_repeated_rows(self) -> list[list[int]]:
        """Return the rows of each image that has several."""
        row_counts = Counter(self._paths.values())
        groups = defaultdict(list)
        for row, path in self._paths.items():
            if row_counts[path] > 1:
                groups[path].append(row)
        return list(groups.values())

    def _refuse_unknown_box_columns(self, repeated_rows: list[list[int]]) -> None:
        """Keep boxes in an unknown layout from being evaluated as whole images."""
        advice = "Boxes need four columns, such as xmin, ymin, xmax and ymax"
        if names := list(filter(BOX_PART.match, self.table.columns)):
            raise UsageError(
                f"the column '{names[0]}' looks like part of a box. {advice}. To read one label an image, rename that "
                "column"
            )
        varying_names = [
            name
            for name, column in self.table.columns.items()
            if column != self._label_column
            and any(len(set(self.table.get_cells(rows, column)) - BOOLEAN_VALUES) > 1 for rows in repeated_rows)
            and all(map(NUMBER.fullmatch, filter(None, self.table.get_cells(self._rows, column))))
        ]
        if len(varying_names) >= len(CORNERS) and 2 * sum(map(len, repeated_rows)) > len(self._rows):
            raise UsageError(
                f"each image has several rows, so the columns {', '.join(varying_names)} look like boxes. {advice}"
            )

    def _find_multi_label_rows(self, repeated_rows: list[list[int]]) -> set[int]:
        classes = set(self.labels.values()) - self._markers
        # "cat dog" may be two labels, but "orange juice" is one class beside "orange" and "juice": both stay classes.
        compounds = {label for label in classes if is_made_of_classes(label, r"\s+", classes)}
        multi_label_rows = {row for row, label in self.labels.items() if label in compounds}
        for rows in repeated_rows:
            positive_rows = [row for row in rows if row not in self._absence_rows and self.labels[row] in classes]
            if len({self.labels[row] for row in positive_rows}) > 1:
                multi_label_rows.update(positive_rows)
        for name in filter(SECOND_LABEL.fullmatch, self.table.columns):
            cells = self.table.get_cells(self._rows, self.table.columns[name])
            multi_label_rows.update(
                row for row, cell in zip(self._rows, cells, strict=True) if cell not in ("", "[]", self.labels[row])
            )
        positive_counts = Counter(
            row
            for column in find_indicator_columns(self.table, classes)
            for row, cell in zip(self._rows, self.table.get_cells(self._rows, column), strict=True)
            if cell.lower() in TRUE_VALUES
        )
        return multi_label_rows | {row for row, count in positive_counts.items() if count > 1}

    def _add_notes(self, multi_label_rows: set[int]) -> None:
        counts = Counter(self.labels.values())
        if self._markers:
            self.notes.append(describe_unlabelled({marker: counts[marker] for marker in self._markers}))
        if self._label_lists:
            self.notes.append(
                f"Rows that list several classes, such as '{min(self._label_lists)}', are not evaluated and stay as "
                f"they are: {sum(counts[label] for label in self._label_lists)}."
            )
        if multi_label_rows:
            self.notes.append(
                f"Rows of images that have several labels, such as row {min(multi_label_rows) + 1}, get suggestions "
                f"only: {len(multi_label_rows)}."
            )
