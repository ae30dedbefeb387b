"""What all adapters share: reading objects as documents, and the corrections that they export."""

import copy
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from ..formats.document import CROWD_FLAGS, UNIT_BOX, Box, Document, Entry, Shape, Size
from ..formats.entries import write_edit
from ..formats.fields import Fields, flatten_json
from ..formats.label_values import describe_unlabelled, find_unlabelled_markers
from ..formats.memory import InMemory
from ..formats.reader import Reader
from ..records import CLASSIFICATION, EditedBoxes
from ..split_inference import infer_path_splits
from ..splits import Splits
from ..text.json_text import omit_keys, remove_by_identity
from ..validation.defects import Defect

Record = dict[str, Any]


class ExportedFinding(NamedTuple):
    """A row of ``findings.csv``. ``label`` and ``box`` are the proposed ones, and ``annotation`` is the given id."""

    image: int
    annotation: str
    kind: str
    confidence: float
    label: str
    box: Box
    given_label: str | None
    applied: bool
    decision: str


class Corrections(NamedTuple):
    """The result of an audit, by the reader's image indices.

    Attributes:
        edits: The new annotations of the images that change.
        removed: The images to omit.
        findings: All findings, applied or not.
        image_issues: The kinds of each image's issues, such as ``duplicate``.
        output_directory: For a type that reads its annotations from files, where to write the changed ones.
    """

    edits: Mapping[int, EditedBoxes]
    removed: Collection[int] = ()
    findings: Sequence[ExportedFinding] = ()
    image_issues: Mapping[int, list[str]] = {}
    output_directory: Path | None = None


class ObjectDocument(Document):
    """Annotations that were copied from an object. Records are dicts, and an entry's ``node`` has its metadata."""

    nominal_size = (1000, 1000)
    unique_fields: ClassVar[tuple[str, ...]] = ("id", "area")
    """The fields in which a duplicate annotation may differ."""

    def __init__(self, name: str, entries: list[Entry], classes: Mapping[Any, str]) -> None:
        self.entries = entries
        super().__init__(Path(name), b"")
        self.classes = dict(classes)

    def parse(self) -> list[Entry]:
        return self.entries

    def get_attributes(self, record: Record) -> object:
        return omit_keys(record, *self.unique_fields)

    def get_image_fields(self, entry: Entry) -> Fields:
        return flatten_json(entry.node)

    def get_record_fields(self, record: Record) -> Fields:
        return flatten_json(record)

    def delete(self, entry: Entry, record: Record) -> None:
        remove_by_identity(entry.records, {id(record)})  # type: ignore[arg-type]


class LabelDocument(ObjectDocument):
    """Image-level labels. Each entry has one record, whose ``label`` is a class's key or marks it as unlabelled."""

    def __init__(self, name: str, entries: list[Entry], classes: Mapping[Any, str]) -> None:
        labels = {entry.records[0]["label"] for entry in entries} | classes.keys()
        self.class_names = {label: "" if label is None else str(classes.get(label, label)) for label in labels}
        self._markers = find_unlabelled_markers(set(self.class_names.values()))
        super().__init__(name, entries, {key: text for key, text in classes.items() if text not in self._markers})

    def read_shape(self, record: Record, size: Size) -> Shape | None:
        if self.class_names[record["label"]] in self._markers:
            return None
        return Shape(UNIT_BOX, record["label"], id=str(record.get("_id", "")))


class Adapter(InMemory):
    """A data set of another library, which is never modified.

    Attributes:
        original: The library's object.
        options: The keywords of ``load`` that the constructor accepts.
    """

    options: ClassVar[tuple[str, ...]] = ()
    document: ClassVar[type[Document]] = ObjectDocument

    def __init__(self, original: Any, task: str) -> None:
        self.original = original
        super().__init__(task)
        if self.unlabelled_cells:
            self.require_labels()
            self.notes.append(describe_unlabelled(Counter(self.unlabelled_cells.values())))

    def export(self, corrections: Corrections) -> Any:
        """Return a new object of the type of ``original``, in which only the corrected annotations differ."""
        raise NotImplementedError

    def add_entries(self, document: Document, files: Iterable[Path]) -> None:
        """Add all entries of ``document``, whose images are ``files``."""
        self.declare_document(document)
        for position, (entry, file) in enumerate(zip(document.entries, files, strict=True)):
            index = self.add(document, position, file, entry.split)
            if isinstance(document, LabelDocument) and not len(self.images[index].labels):
                self.unlabelled_cells[index] = document.class_names[entry.records[0]["label"]]

    def declare_document(self, document: Document) -> None:
        self.declare(document.classes)
        self.defects += [Defect(kind, where=f"{document.path}: {text}") for kind, text in document.problems]
        self.notes += document.notes

    def build_records(self, index: int, edit: EditedBoxes) -> list[Record]:
        """Return a copy of an image's records, with ``edit`` applied."""
        document, position, record_indices = self.origins[index]
        entry = document.entries[position]
        records = copy.deepcopy(list(entry.records))
        if self.task == CLASSIFICATION:
            return [records[0] | {"label": self.keys[edit.labels[0]]}]
        template = self._mask_template if edit.masks else None
        image = self.images[index]
        write_edit(document, entry._replace(records=records), record_indices, image, edit, self.keys, template)
        return records

    def has_stored_size(self, index: int) -> bool:
        return Reader.has_stored_size(self, index)

    def infer_splits(self) -> Splits:
        return infer_path_splits([image.file for image in self.images], self.classes)


def is_crowd(record: Mapping[str, Any]) -> bool:
    return any(str(record.get(flag)).lower() in ("1", "1.0", "true") for flag in CROWD_FLAGS)
