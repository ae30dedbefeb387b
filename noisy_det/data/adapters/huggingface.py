"""Hugging Face's ``Dataset`` and ``DatasetDict``. Embedded images stay in their Arrow table until they are used."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from ...utils.errors import UsageError
from ..formats.document import Entry
from ..formats.entries import parse_size
from ..formats.table_columns import LABEL_COLUMNS, PATH_COLUMNS
from ..io.directory_index import make_absolute
from ..io.encoded_image import EncodedImage
from ..io.images import is_image, read_header
from ..objects import is_instance
from ..records import CLASSIFICATION, DETECTION
from ..validation.defects import BAD_ROW, Defect
from .base import Adapter, Corrections, LabelDocument, Record
from .box_formats import infer_box_format
from .huggingface_objects import (
    SCALAR_FEATURES,
    ObjectSchema,
    ObjectsDocument,
    find_class_values,
    has_boxes,
    list_box_values,
    list_class_names,
)


class ImageCell(NamedTuple):
    """An image file or, for an embedded image, a relative path that names it."""

    file: Path
    content: EncodedImage | None = None


class HuggingFaceAdapter(Adapter):
    """The images of all splits are in order, so a split's rows are consecutive image indices."""

    name = "huggingface"
    title = "Hugging Face data set"
    options = ("images", "image_field", "label_field", "box_format")

    def __init__(
        self,
        original: Any,
        images: str | Path = "",
        image_field: str | None = None,
        label_field: str | None = None,
        box_format: str | None = None,
    ) -> None:
        self._tables = dict(original) if isinstance(original, Mapping) else {"": original}
        features = {name: feature for table in self._tables.values() for name, feature in table.features.items()}
        self._image_field = _select_column("image_field", image_field, _list_image_columns(features), features)
        self._label_field = _select_column("label_field", label_field, _list_label_columns(features), features)
        self._image_directory = make_absolute(images or ".")
        self._box_format = box_format
        self._schemas: dict[str, ObjectSchema] = {}
        feature = features[self._label_field]
        is_label = is_instance(feature, *SCALAR_FEATURES)
        if not (is_label or has_boxes(feature)):
            raise UsageError(
                f"The column '{self._label_field}' has the feature {feature}. Expected one class for each image, "
                "or objects with the fields bbox and category."
            )
        if is_label and box_format:
            raise UsageError(f"box_format does not apply to the column '{self._label_field}', which has no boxes.")
        super().__init__(original, CLASSIFICATION if is_label else DETECTION)

    def read(self) -> None:
        cells = {split: self._read_image_cells(split, table) for split, table in self._tables.items()}
        entries = {split: self._read_entries(split, cells[split]) for split in self._tables}
        create_documents = self._create_objects_documents if self.task == DETECTION else self._create_label_documents
        self._documents = create_documents(entries)
        for split, document in self._documents.items():
            self.add_entries(document, (cell.file for cell in cells[split]))
        for index, cell in enumerate(cell for split_cells in cells.values() for cell in split_cells):
            if cell.content:
                cell.content.size = self.images[index].size
                self.images[index] = self.images[index]._replace(pixels=cell.content)  # type: ignore[arg-type]

    def export(self, corrections: Corrections) -> Any:
        for document in self._documents.values():
            if isinstance(document, ObjectsDocument):
                document.reset_new_ids()
        tables = {}
        start = 0
        for split, table in self._tables.items():
            tables[split] = self._export_split(split, range(start, start + len(table)), corrections)
            start += len(table)
        original_type: Any = type(self.original)
        return original_type(tables) if isinstance(self.original, Mapping) else tables[""]

    def _export_split(self, split: str, indices: range, corrections: Corrections) -> Any:
        edited_rows = {
            row: self.build_records(index, corrections.edits[index])
            for row, index in enumerate(indices)
            if index in corrections.edits
        }
        table = self._tables[split]
        table = _replace_columns(table, self._edit_columns(split, edited_rows)) if edited_rows else copy.deepcopy(table)
        kept_rows = [row for row, index in enumerate(indices) if index not in corrections.removed]
        return table.select(kept_rows, keep_in_memory=True) if len(kept_rows) < len(table) else table

    def _edit_columns(self, split: str, edited_rows: Mapping[int, list[Record]]) -> dict[str, list[Any]]:
        """Return the new values of the label column, and of any column that restates the class."""
        table = self._tables[split]
        if self._label_field not in table.features:
            raise UsageError(f"A label cannot be added to the split '{split}', which has no '{self._label_field}'.")
        labels = _read_values(table, self._label_field)
        if self.task == DETECTION:
            for row, records in edited_rows.items():
                labels[row] = self._schemas[split].pack_records(records, labels[row])
            return {self._label_field: labels}
        class_values = find_class_values(table.features, self._label_field, partial(_read_values, table))
        columns = {name: _read_values(table, name) for name in class_values}
        for row, (record,) in edited_rows.items():
            labels[row] = record["label"]
            for name, values in class_values.items():
                columns[name][row] = values.get(record["label"])
        return columns | {self._label_field: labels}

    def _read_image_cells(self, split: str, table: Any) -> list[ImageCell]:
        """An embedded image is named by its split, and by its file name if those are unique, or else by its row."""
        if self._image_field not in table.features:
            raise UsageError(f"The split '{split}' has no column '{self._image_field}'.")
        column = _read_column(table, self._image_field)
        if not is_instance(table.features[self._image_field], "datasets.Image"):
            return [ImageCell(self._image_directory / str(path)) for path in column.to_pylist()]
        parts = dict(zip((field.name for field in column.type), column.flatten(), strict=True))
        paths = parts["path"].to_pylist()
        names = [PureWindowsPath(path or "").name for path in paths]
        if len(set(names)) < len(names) or not all(map(is_image, names)):
            names = list(map(str, range(len(names))))
        return [
            ImageCell(Path(split, name), EncodedImage(content.as_buffer() or b""))
            if content.is_valid or not path
            else ImageCell(self._image_directory / path)
            for content, path, name in zip(parts["bytes"], paths, names, strict=True)
        ]

    def _read_entries(self, split: str, cells: Sequence[ImageCell]) -> list[Entry]:
        table = self._tables[split]
        scalars = {
            name: _read_values(table, name)
            for name, feature in table.features.items()
            if is_instance(feature, "datasets.Value") and "binary" not in feature.dtype
        }
        has_labels = self._label_field in table.features
        values = _read_values(table, self._label_field) if has_labels else [None] * len(table)
        if has_labels and self.task == DETECTION:
            self._schemas[split] = ObjectSchema.from_feature(self._label_field, table.features[self._label_field])
        entries = []
        for row, (cell, value) in enumerate(zip(cells, values, strict=True)):
            metadata = {name: column[row] for name, column in scalars.items()}
            entry = Entry(cell.file.name, (), [{"label": value}], metadata, split or str(metadata.get("split") or ""))
            entries.append(self._read_objects(entry, cell, split, value) if self.task == DETECTION else entry)
        return entries

    def _read_objects(self, entry: Entry, cell: ImageCell, split: str, value: Any) -> Entry:
        """A row whose objects are null has not been annotated, so nothing is added to it."""
        size = parse_size((entry.node.get("width"), entry.node.get("height")))
        if not all(size) and (header := read_header(cell.content.tobytes() if cell.content else cell.file)):
            size = header.upright
        entry = entry._replace(size=size, records=[], locked=True)
        try:
            if value is not None:
                return entry._replace(records=self._schemas[split].unpack_records(value), locked=False)
        except ValueError as error:
            self.defects.append(Defect(BAD_ROW, where=f"{self._label_field} of {cell.file}: {error}"))
        return entry

    def _create_label_documents(self, entries: Mapping[str, list[Entry]]) -> dict[str, Any]:
        classes = _merge_class_names(table.features.get(self._label_field) for table in self._tables.values())
        return {split: LabelDocument(split or self.title, entries[split], classes) for split in entries}

    def _create_objects_documents(self, entries: Mapping[str, list[Entry]]) -> dict[str, Any]:
        _merge_class_names(schema.features[schema.class_field] for schema in self._schemas.values())
        rows = [
            row for split, schema in self._schemas.items() for row in list_box_values(entries[split], schema.box_field)
        ]
        values, sizes = np.hsplit(np.array(rows, float).reshape(-1, 6), [4])
        box_format = infer_box_format(values, sizes, self._box_format)
        self.notes.append(f"The boxes are read as {box_format.describe()}.")
        first_schema = next(iter(self._schemas.values()))
        return {
            split: ObjectsDocument(
                split or self.title, entries[split], self._schemas.get(split, first_schema), box_format
            )
            for split in entries
        }


def _read_column(table: Any, name: str) -> Any:
    """Return a column as Arrow data, without a copy and without the user's transform."""
    return table.select_columns(name).with_format("arrow")[:].column(name)


def _read_values(table: Any, name: str) -> list[Any]:
    return _read_column(table, name).to_pylist()


def _replace_columns(table: Any, columns: Mapping[str, list[Any]]) -> Any:
    """Return a data set that shares its other columns with ``table``, and has its column order and its format."""
    result = table.with_format(None).remove_columns(list(columns))
    for name, values in columns.items():
        result = result.add_column(name, values, feature=table.features[name])
    settings = dict(table.format)
    format_options = settings.pop("format_kwargs")
    return result.select_columns(table.column_names).with_format(**settings, **format_options)


def _list_image_columns(features: Mapping[str, Any]) -> list[str]:
    names = [name for name, feature in features.items() if is_instance(feature, "datasets.Image")]
    paths = [name for name in PATH_COLUMNS if "string" in getattr(features.get(name), "dtype", "")]
    return ["image"] if "image" in names else names or paths[:1]


def _list_label_columns(features: Mapping[str, Any]) -> list[str]:
    object_columns = [name for name, feature in features.items() if has_boxes(feature)]
    class_columns = [name for name, feature in features.items() if list_class_names(feature)]
    names = object_columns or class_columns or [name for name in LABEL_COLUMNS if name in features][:1]
    conventional_names: list[str] = [name for name in ("objects", "label") if name in names]
    return conventional_names[:1] or names


def _select_column(keyword: str, given: str | None, candidates: Sequence[str], columns: Collection[str]) -> str:
    if given in columns or (given is None and len(candidates) == 1):
        return given or candidates[0]
    problem = f"The data set has no column '{given}'" if given else f"It is unclear which column is the {keyword}"
    choices = columns if given or not candidates else candidates
    raise UsageError(f"{problem}. Call noisy_det.load with {keyword} set to one of: {', '.join(choices)}.")


def _merge_class_names(features: Iterable[Any]) -> dict[int, str]:
    """Return the names that the splits' ``ClassLabel`` features declare, which must be equal."""
    first, *others = list(filter(None, map(list_class_names, features))) or [{}]
    if different := [names for names in others if names != first]:
        raise UsageError(
            f"The splits number their classes differently: {list(first.values())} and {list(different[0].values())}. "
            "Give them one ClassLabel, for example with align_labels_with_mapping."
        )
    return first
