"""CSV files with a row for each image's label, or for each box."""

from functools import cached_property
from pathlib import Path

from ...utils.errors import UsageError, wrap_read_errors
from ..records import CLASSIFICATION
from ..text.csv_text import CsvText
from .box_table import HEADERLESS_ROW, BoxTableDocument
from .label_table import LabelTableDocument
from .reader import DatasetLocation, Reader
from .table_columns import LABEL_COLUMNS, PATH_COLUMNS
from .table_geometry import BoxColumns

SUFFIXES = (".csv", ".tsv")
BOXES = "boxes"
LABELS = "labels"
VERIFICATIONS = "Open Images' image-level labels"


class TableReader(Reader):
    suffixes = SUFFIXES
    signature_pattern = ""
    image_directory_name = "."


class LabelTable(TableReader):
    name = "label-csv"
    title = "a CSV of labels"
    task = CLASSIFICATION
    document = LabelTableDocument

    @classmethod
    def find(cls, location: DatasetLocation) -> list[Path]:
        """Beside a table of boxes, image-level verifications are part of that data set."""
        contents = {file: _classify_table(location, file) for file in super().find(location)}
        accepted = (LABELS,) if BOXES in contents.values() else (LABELS, VERIFICATIONS)
        return [file for file, content in contents.items() if content in accepted]

    def read(self) -> None:
        super().read()
        if not self.images and self.notes:
            raise UsageError(f"No image has exactly one label. {self.notes[0]}")


class BoxTable(TableReader):
    name = "box-csv"
    title = "a CSV of boxes"
    document = BoxTableDocument
    upright = False

    @classmethod
    def find(cls, location: DatasetLocation) -> list[Path]:
        return [file for file in super().find(location) if _classify_table(location, file) == BOXES]

    def parse(self, path: Path) -> BoxTableDocument:
        document = BoxTableDocument(path, self.directory_index.read_content(path))
        if "labelname" in document.table.columns and (absences := self._image_level_absences):
            document.entries = [
                entry._replace(excluded_keys={*entry.excluded_keys, *absences.get(entry.name, ())})
                for entry in document.entries
            ]
        return document

    @cached_property
    def _image_level_absences(self) -> dict[str, set[str]]:
        """Read the verified absences that Open Images keeps in tables beside those of its boxes."""
        absences: dict[str, set[str]] = {}
        for directory in {file.parent for file in self.files}:
            for file in (
                directory / name
                for name in self.directory_index.list_directory(directory).files
                if name.endswith(SUFFIXES)
            ):
                if _classify_table(self.location, file) == VERIFICATIONS:
                    with wrap_read_errors(str(file)):
                        absences |= LabelTableDocument(file, self.directory_index.read_content(file)).absences
        return absences


def _classify_table(location: DatasetLocation, file: Path) -> str | None:
    """Return what a table holds according to its header, or ``None`` if it has no annotations."""
    head = location.directory_index.read_head(file).decode(errors="replace").encode()
    if HEADERLESS_ROW.match(head):
        return BOXES
    try:
        columns = CsvText(head, PATH_COLUMNS, LABEL_COLUMNS).columns
    except UsageError:
        return None
    if BoxColumns.find(columns):
        return BOXES
    return VERIFICATIONS if columns.keys() >= {"labelname", "confidence"} else LABELS
