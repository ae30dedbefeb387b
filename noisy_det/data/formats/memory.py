"""Data sets that have no annotation file. They are written as COCO JSON or as a CSV."""

import csv
import io
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...utils.errors import UsageError, wrap_read_errors
from ...utils.messages import logger
from ..io.copying import Extent, Patch
from ..io.directory_index import DirectoryIndex, make_absolute
from ..io.images import convert_to_rgb, read_image_size
from ..objects import convert_to_array
from ..records import CLASSIFICATION, DETECTION, Array, EditedBoxes, ImageBoxes, make_classification_record
from ..split_inference import infer_path_splits
from ..splits import Splits
from ..text.csv_text import normalize_column_name
from ..validation.defects import Defect
from .box_table import BoxTableDocument
from .coco import serialize_coco
from .document import Document
from .label_table import LabelTableDocument
from .label_values import describe_unlabelled, find_unlabelled_markers
from .reader import DatasetLocation, Reader
from .table_columns import LABEL_COLUMNS, PATH_COLUMNS
from .table_document import TableDocument
from .table_geometry import BoxColumns

OUTPUT_NAMES = {DETECTION: "annotations.json", CLASSIFICATION: "labels.csv"}


class InMemory(Reader):
    """The base of data sets in memory.

    An unlabelled image stays in ``images`` without an annotation, so that indices match those of the user's arrays.

    Attributes:
        unlabelled_cells: The value that each unlabelled image has in place of a class, by image index.
    """

    name = "memory"
    title = "arrays"
    document = Document
    keeps_unlabelled_images = True

    def __init__(self, task: str) -> None:
        self.task = task
        self.unlabelled_cells: dict[int, str] = {}
        super().__init__(DatasetLocation(DirectoryIndex(), make_absolute(OUTPUT_NAMES[task])), [])

    def patch(self, edits: Mapping[int, EditedBoxes], removed: Collection[int] = ()) -> Patch:
        images = {
            index: image.apply_edit(edits[index]) if index in edits else image
            for index, image in enumerate(self.images)
            if index not in removed
        }
        if self.task == DETECTION:
            entries = ((str(image.file), image, _list_scores(image)) for image in images.values())
            return {self.location.path: serialize_coco(self.classes, entries, about="Written by noisy-det")}
        table: list[tuple[Any, ...]] = [("path", "label", "split")]
        for index, image in images.items():
            label = self.classes[image.labels[0]] if len(image.labels) else self.unlabelled_cells[index]
            table.append((image.file, label, image.split))
        return {self.location.path: _format_csv(row if self.splits else row[:-1] for row in table)}

    def set_embeddings(self, embeddings: Any) -> None:
        if embeddings is not None:
            self.embeddings = convert_to_array(embeddings).astype(np.float32)
            if self.embeddings.ndim != 2 or not np.isfinite(self.embeddings).all():
                raise UsageError("Embeddings must be one row of finite numbers for each image.")

    def require_labels(self) -> None:
        if self.unlabelled_cells and len(self.unlabelled_cells) == len(self.images):
            raise UsageError(f"A label is missing for each of the {len(self.images)} images.")
        if self.unlabelled_cells:
            logger.warning(f"{len(self.unlabelled_cells)} images have no single label, so their `labels` are empty.")

    def has_same_attributes(self, index: int, first: int, second: int) -> bool:
        return not self.origins or super().has_same_attributes(index, first, second)

    def has_stored_size(self, index: int) -> bool:
        return False

    @cached_property
    def image_directories(self) -> list[Path]:
        return []

    @cached_property
    def extent(self) -> Extent:
        return Extent(self.location.path.parent)


class InMemoryArrays(InMemory):
    """Parallel sequences with an element for each image, whose splits are only those that are passed."""

    def __init__(
        self,
        images: Sequence[Any],
        labels: Sequence[list[Any]],
        boxes: Sequence[Any] | None,
        classes: Sequence[str] | None,
        splits: Sequence[Any],
    ) -> None:
        self._columns = images, labels, boxes, splits
        class_names, self._class_indices = _number_classes({label for group in labels for label in group}, classes)
        super().__init__(CLASSIFICATION if boxes is None else DETECTION)
        self.classes = class_names

    def read(self) -> None:
        images, labels, boxes, splits = self._columns
        for position, (image, group, split) in enumerate(zip(images, labels, splits, strict=True)):
            indices = [self._class_indices.get(label) for label in group]
            with wrap_read_errors(f"image {position}"):
                file, pixels = _read_image(image, position)
                if boxes is not None:
                    self.add_image(_make_detection_record(file, pixels, indices, boxes[position]), _format_cell(split))
                else:
                    record = make_classification_record(file.name, file, indices[0])
                    self.add_image(record._replace(pixels=pixels), _format_cell(split))
                    if indices[0] is None:
                        self.unlabelled_cells[position] = _format_cell(group[0])
        if self.unlabelled_cells:
            self.notes.append(describe_unlabelled(Counter(self.unlabelled_cells.values())))

    def infer_splits(self) -> Splits:
        return {}


class InMemoryTable(InMemory):
    """A ``DataFrame``, parsed as a CSV file is. ``images`` has the image that each path cell stands for."""

    document = TableDocument

    def __init__(self, task: str, content: bytes, images: Mapping[str, Any]) -> None:
        self._content = content
        self._images_by_name = images
        super().__init__(task)

    def read(self) -> None:
        with wrap_read_errors("the table"):
            document = (BoxTableDocument if self.task == DETECTION else LabelTableDocument)(
                Path("table"), self._content
            )
        self.notes += document.notes
        self.defects += [Defect(kind, where=f"table: {text}") for kind, text in document.problems]
        for position, entry in enumerate(document.entries):
            with wrap_read_errors(f"image {position}"):
                file, pixels = _read_image(self._images_by_name[entry.name], position)
            if pixels is not None:
                document.entries[position] = entry._replace(size=pixels.shape[1::-1])
            index = self.add(document, position, file, entry.split)
            name = file.stem if self.task == DETECTION else file.name
            self.images[index] = self.images[index]._replace(name=name, pixels=pixels)
            if self.task == CLASSIFICATION and not len(self.images[index].labels):
                self.unlabelled_cells[index] = document.labels[entry.records[0]]

    def infer_splits(self) -> Splits:
        return infer_path_splits([image.file for image in self.images], self.classes)


def from_arrays(
    images: Sequence[Any] | None,
    labels: Sequence[Any],
    boxes: Sequence[Any] | None,
    classes: Sequence[str] | None,
    embeddings: Any,
    splits: Sequence[str] | None,
) -> InMemory:
    """See :meth:`noisy_det.Dataset.from_arrays`."""
    if images is None and embeddings is None:
        raise UsageError("Give images, or for classification their embeddings.")
    _check_columns(len(labels), images=images, boxes=boxes, embeddings=embeddings, splits=splits)
    groups = [list(map(_unwrap_label, np.ravel(convert_to_array(group)).tolist())) for group in labels]
    for position, group in enumerate(groups):
        if boxes is None and len(group) != 1:
            raise UsageError(f"Image {position} has {len(group)} labels. Without boxes, give one class an image.")
    blanks = [None] * len(groups)
    reader = InMemoryArrays(
        blanks if images is None else images,
        groups,
        None if boxes is None else list(boxes),
        classes,
        blanks if splits is None else splits,
    )
    reader.require_labels()
    reader.set_embeddings(embeddings)
    return reader


def from_pandas(table: Any, embeddings: Any) -> InMemory:
    """See :meth:`noisy_det.Dataset.from_pandas`."""
    columns = {normalize_column_name(str(title)): column.tolist() for title, column in reversed(list(table.items()))}
    path_name = next((name for name in PATH_COLUMNS if name in columns), None)
    if columns.keys().isdisjoint(LABEL_COLUMNS) or (path_name is None and embeddings is None):
        raise UsageError(f"The table needs the columns image and label. It has: {', '.join(reversed(columns))}.")
    has_boxes = BoxColumns.find(dict.fromkeys(columns, 0)) is not None
    _check_columns(len(table), boxes=table if has_boxes else None, embeddings=embeddings)
    images = columns.pop(path_name) if path_name else [None] * len(table)
    # A placeholder for each distinct image keeps paths and arrays out of the text.
    keys = [image if isinstance(image, str | Path) else id(image) for image in images]
    last_rows = {key: row for row, key in enumerate(keys)}
    names = [f"#{row if images[row] is None else last_rows[key]}" for row, key in enumerate(keys)]
    rows = zip(names, *(map(_format_cell, column) for column in columns.values()), strict=True)
    content = _format_csv([("path", *columns), *rows])
    reader = InMemoryTable(DETECTION if has_boxes else CLASSIFICATION, content, dict(zip(names, images, strict=True)))
    reader.require_labels()
    reader.set_embeddings(embeddings)
    return reader


def _check_columns(label_count: int, **columns: Any) -> None:
    if columns["boxes"] is not None and columns["embeddings"] is not None:
        raise UsageError("Embeddings apply only to classification. Boxes are evaluated on the images.")
    for name, column in columns.items():
        if column is not None and len(column) != label_count:
            raise UsageError(f"There are {len(column)} {name} for {label_count} entries of labels.")


def _number_classes(labels: set[Any], classes: Sequence[str] | None) -> tuple[list[str], dict[Any, int]]:
    """Return the class names, and the class index of each of the ``labels`` that is no unlabelled marker."""
    markers = find_unlabelled_markers(set(map(_format_cell, labels)))
    class_labels = {label for label in labels if _format_cell(label) not in markers}
    if classes is None:
        is_numeric = all(isinstance(label, int | float) and label % 1 == 0 for label in class_labels)
        ordered = sorted(class_labels, key=None if is_numeric else str)
        names = [str(int(label) if is_numeric else label) for label in ordered]
        return names, {label: index for index, label in enumerate(ordered)}
    indices: dict[Any, int] = {name: index for index, name in enumerate(classes)}
    if not class_labels <= indices.keys():
        indices = {index: index for index in range(len(classes))} | indices
    if unknown := class_labels - indices.keys():
        raise UsageError(f"The label {unknown.pop()!r} is none of the {len(classes)} classes.")
    return list(map(str, classes)), indices


def _make_detection_record(file: Path, pixels: Array | None, labels: Sequence[int | None], boxes: Any) -> ImageBoxes:
    """A box whose label is ``None`` becomes an ignored region."""
    corners = convert_to_array(boxes).astype(float)
    if (corners.size and corners.shape != (len(labels), 4)) or (not corners.size and labels):
        raise UsageError(f"its boxes have the shape {corners.shape}, and it has {len(labels)} labels")
    size = read_image_size(file) or (0, 0) if pixels is None else pixels.shape[1::-1]
    pairs = list(zip(corners.tolist(), labels, strict=True))
    rows = [(box, label, False) for box, label in pairs if label is not None]
    regions = [box for box, label in pairs if label is None]
    return ImageBoxes.from_rows(file.stem, size, rows, file=file, pixels=pixels, ignored_regions=regions)


def _read_image(image: Any, position: int) -> tuple[Path, Array | None]:
    """Return an image's file, and its pixels if it has no file. Such an image is named by its ``position``."""
    if isinstance(image, str | Path):
        return make_absolute(image), None
    if image is None:
        return Path(str(position)), None
    if isinstance(image, Image.Image) and not image.mode.startswith(("I", "F", "RGB")):
        image = image.convert("RGBA")
    pixels = convert_to_array(image)
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4) and pixels.shape[2] > 4:  # Channels first, as in torch.
        pixels = pixels.transpose(1, 2, 0)
    convert_to_rgb(pixels[:1, :1] if pixels.ndim > 1 else pixels)  # Refuses a wrong shape before the run starts.
    return Path(str(position)), pixels


def _unwrap_label(label: Any) -> Any:
    """Replace NaN and pandas' NA, which do not equal themselves, by ``None``."""
    return label if _format_cell(label) else None


def _format_cell(value: Any) -> str:
    """Return a value as a CSV file has it. pandas stores integers as floats in a column with missing values."""
    if isinstance(value, str):
        return value
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if value is None or (text := str(value)) in ("nan", "<NA>", "NaT"):
        return ""
    return text.removesuffix(".0")


def _format_csv(rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(errors="surrogateescape")


def _list_scores(image: ImageBoxes) -> list[float] | None:
    return None if image.scores is None else np.nan_to_num(image.scores, nan=1).tolist()
