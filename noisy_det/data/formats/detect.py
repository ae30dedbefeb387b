"""Detect the format of a file or directory."""

import re
from pathlib import Path

from ...utils.errors import UsageError
from ..records import CLASSIFICATION
from ..splits import HELD_OUT, get_split_role
from ..validation.defects import UNUSED_FILE, Defect
from .class_directories import ClassDirectories
from .coco import Coco
from .coco_results import CocoResults
from .cvat import Cvat
from .label_studio import LabelStudio
from .labelme import LabelMe
from .reader import DatasetLocation, Reader
from .signatures import COCO, COCO_RESULTS, LABEL_STUDIO, LABELME, identify_json
from .tables import BoxTable, LabelTable
from .voc import Voc
from .yolo import Yolo, YoloOrientedBoxes, YoloPolygons, YoloPose

# Where several are present, the one that annotates most images wins, and then the earlier one. Any directories look
# like class directories, so those have a lower weight.
WEIGHTS: dict[type[Reader], float] = dict.fromkeys((Voc, Yolo, Coco, Cvat, LabelStudio, LabelMe, BoxTable), 1)
WEIGHTS |= {ClassDirectories: 0.5, LabelTable: 0.5}
WEIGHTS |= {CocoResults: 0.01}  # Beside annotations, results are a detector's predictions.
READERS: list[type[Reader]] = [*WEIGHTS, YoloPose, YoloPolygons, YoloOrientedBoxes]
FORMATS = {reader.name: reader for reader in READERS}

FOREIGN_SUFFIXES = {
    **dict.fromkeys((".zip", ".tar", ".gz", ".tgz", ".rar", ".7z"), "an archive. Unpack it first"),
    **dict.fromkeys((".xlsx", ".xls", ".ods"), "a spreadsheet. Save it as CSV"),
    **dict.fromkeys((".tfrecord", ".record"), "TFRecord"),
    **dict.fromkeys((".jsonl", ".ndjson"), "JSON Lines"),
    ".parquet": "Parquet. In Python, open it with Hugging Face's datasets and pass that to noisy_det.load",
    ".arrow": "an Arrow table. In Python, open it with datasets.load_from_disk and pass that to noisy_det.load",
}
FOREIGN_CONTENTS = {
    rb"^[A-Za-z_]+( -?[\d.]+){14}": "KITTI",
    rb"(?m)^([\d.]+ ){8}[A-Za-z][\w-]* \d": "DOTA",
}


def read_dataset(location: DatasetLocation, name: str | None = None) -> Reader:
    if name:
        return _read_as(location, name)
    candidates = {reader: files for reader in WEIGHTS if (files := reader.find(location))}
    if location.images and len(candidates) > 1:  # The subdirectories of --images do not compete with annotation files.
        candidates.pop(ClassDirectories, None)
    readings = []
    errors = []
    for reader, files in candidates.items():
        try:
            readings.append(_require_images(reader(location, files)))
        except UsageError as error:
            errors.append(error)
    if not readings:
        return _explain_failure(location, errors)
    best, *alternatives = sorted(readings, key=_rank_reading, reverse=True)
    if errors and isinstance(best, ClassDirectories) and candidates.keys() - {ClassDirectories, LabelTable}:
        raise UsageError(f"{errors[0]} To read class directories instead, pass --format folders.")
    best.notes += [f"Other annotations are here too. {error}" for error in errors]
    for alternative in alternatives:
        _report_alternative(best, alternative)
    return best


def _read_as(location: DatasetLocation, name: str) -> Reader:
    if name not in FORMATS:
        raise UsageError(f"There is no format '{name}'. The formats are: {', '.join(FORMATS)}.")
    reader = FORMATS[name]
    if not (files := reader.find(location) if location.path.is_dir() else [location.path]):
        raise UsageError(f"{location.path} holds nothing that looks like {reader.title}.")
    return _require_images(reader(location, files))


def _require_images(reading: Reader) -> Reader:
    if not reading.images:
        cause = f" Its first defect is: {reading.defects[0].where}." if reading.defects else ""
        raise UsageError(f"{reading.location.path}, read as {reading.title}, has no annotated images.{cause}")
    return reading


def _rank_reading(reading: Reader) -> tuple[float, bool]:
    """A table that lists the images of class directories has priority if only the table holds a split out."""
    holds_images_out = reading.task == CLASSIFICATION and not set(map(get_split_role, reading.splits)).isdisjoint(
        HELD_OUT
    )
    return _count_annotated_images(reading) * WEIGHTS[type(reading)], holds_images_out


def _count_annotated_images(reading: Reader) -> int:
    return sum(len(image.labels) > 0 for image in reading.images)


def _report_alternative(best: Reader, alternative: Reader) -> None:
    count = _count_annotated_images(alternative)
    if count:
        best.notes.append(
            f"It can also be read as {alternative.title}, with {count} annotated images: "
            f"pass --format {alternative.name}."
        )
    if 2 * count < _count_annotated_images(best):
        unused = dict.fromkeys(origin.document.path for origin in alternative.origins if origin.records)
        best.defects += [Defect(UNUSED_FILE, where=str(path)) for path in unused]


def _explain_failure(location: DatasetLocation, errors: list[UsageError]) -> Reader:
    """Report why nothing could be read. A named file is tried by its suffix, which gives the most exact message."""
    path = location.path
    files = [directory / name for directory, name in location.directory_index.walk(path)] if path.is_dir() else [path]
    for file in {file.suffix: file for file in reversed(files)}.values():
        if (description := _identify_foreign_format(location, file)) and not (errors and path.is_dir()):
            hint = "" if ". " in description else ". Export the data as COCO, VOC or YOLO"
            raise UsageError(f"noisy-det does not read {file}, which is {description}{hint}.")
    if errors:
        raise errors[0]
    if not path.is_dir():
        by_suffix = {".csv": LabelTable, ".tsv": LabelTable, ".xml": Cvat}
        return _read_as(location, by_suffix.get(path.suffix.lower(), Coco).name)
    raise UsageError(
        f"{path} is no data set that noisy-det knows. It has no annotations in COCO, VOC, YOLO, CVAT, Label Studio, "
        "LabelMe or CSV form, and no two class directories with images."
    )


def _identify_foreign_format(location: DatasetLocation, file: Path) -> str | None:
    suffix = file.suffix.lower()
    if suffix == ".json":
        name = identify_json(location.directory_index, file)
        return None if name in (COCO, COCO_RESULTS, LABEL_STUDIO, LABELME) else name
    head = location.directory_index.read_head(file) if suffix == ".txt" else b""
    matches = (name for pattern, name in FOREIGN_CONTENTS.items() if re.search(pattern, head, re.DOTALL))
    return FOREIGN_SUFFIXES.get(suffix) or next(matches, None)
