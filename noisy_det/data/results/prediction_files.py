"""Parsers for the files that detectors write, each by its tool's rule."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...utils.errors import UsageError, wrap_read_errors
from ..formats.box_table import BoxTableDocument
from ..formats.coco import normalize_id
from ..formats.document import Box, enclose_points
from ..formats.yolo_layout import infer_layout
from ..io.files import read_bytes, read_text
from ..masks.encoding import from_coco, try_decode_mask

CLASS_LIST_NAME = "classes.txt"
SUPPORTED = "Save them as COCO results, as a directory of YOLO text or of one JSON file an image, or as a CSV of boxes"
UNSUPPORTED_SUFFIXES = {
    **dict.fromkeys((".pkl", ".pickle"), "a pickle, as mmdetection's --out writes"),
    **dict.fromkeys((".pt", ".pth"), "a PyTorch file"),
    **dict.fromkeys((".npy", ".npz"), "a NumPy file"),
    **dict.fromkeys((".jsonl", ".ndjson"), "JSON Lines"),
    ".xml": "XML",
    ".parquet": "Parquet",
}
XYXY_BBOX_MODE = 0  # Detectron2's BoxMode.XYXY_ABS.


class Detection(NamedTuple):
    """One predicted object, as its file has it.

    Attributes:
        image: The image's file name or, if ``is_id``, its ``image_id``. An integer is an index into the data set.
        box: x1, y1, x2, y2 in pixels or, if ``is_normalized``, in fractions of the image's size.
        class_key: The detector's class, as text.
        score: Its confidence, or 1 if the file gives none.
        class_name: The name of ``class_key``, if the file gives one.
    """

    image: str | int
    box: Box
    class_key: str
    score: float
    class_name: str | None = None
    is_id: bool = False
    is_normalized: bool = False


def list_prediction_files(path: Path) -> list[Path]:
    """List the files that :func:`read_detections` may read."""
    if not path.is_dir():
        return [path]
    files = (file for file in path.rglob("*") if file.suffix.lower() in (".txt", ".json"))
    return sorted(file for file in files if not file.name.startswith("."))


def read_detections(path: Path) -> list[Detection]:
    """Read a file, or a directory of YOLO text files or of JSON files."""
    suffix = path.suffix.lower()
    if path.is_dir():
        return _read_directory(path)
    if suffix == ".txt":
        raise ValueError("for YOLO's text files, name their directory")
    if suffix in UNSUPPORTED_SUFFIXES:
        raise UsageError(f"the file is {UNSUPPORTED_SUFFIXES[suffix]}. {SUPPORTED}")
    return list(_read_table(path) if suffix in (".csv", ".tsv") else _read_json(path))


def _read_directory(directory: Path) -> list[Detection]:
    """A validation run of Ultralytics has both text files and a JSON file of the same detections."""
    files = list_prediction_files(directory)
    if detections := list(_read_yolo([file for file in files if file.suffix.lower() == ".txt"])):
        return detections
    for file in (file for file in files if file.suffix.lower() == ".json"):
        with wrap_read_errors(str(file)):
            detections += _read_json(file)
    if not files:
        suffixes = sorted({file.suffix.lower() for file in directory.rglob("*")} & UNSUPPORTED_SUFFIXES.keys())
        content = f"only {suffixes[0]} files" if suffixes else "no .txt or .json file"
        raise UsageError(f"the directory has {content}. {SUPPORTED}")
    return detections


def _read_yolo(files: Sequence[Path]) -> Iterator[Detection]:
    class_lists = [file for file in files if file.name == CLASS_LIST_NAME]
    class_names = dict(enumerate(map(str.strip, read_text(class_lists[0]).splitlines()))) if class_lists else {}
    rows = {file: _read_yolo_rows(file) for file in files if file not in class_lists}
    layout = infer_layout([values for file_rows in rows.values() for _, *values in file_rows])
    for file, file_rows in rows.items():
        for label, *values in file_rows:
            with wrap_read_errors(f"the row '{' '.join(f'{value:g}' for value in (label, *values))}' of {file}"):
                box, _, _, score = layout.parse_row(values)
            name = f"{file.parent.name}/{file.stem}"
            yield Detection(name, box, str(int(label)), score or 1, class_names.get(int(label)), is_normalized=True)


def _read_yolo_rows(file: Path) -> list[list[float]]:
    rows = []
    with wrap_read_errors(str(file)):
        for line in read_text(file).splitlines():
            if not (fields := line.partition("#")[0].split()):
                continue
            if not fields[0].replace(".", "", 1).split("e+")[0].isdecimal() or float(fields[0]) % 1:
                raise ValueError(f"the row '{line}' does not start with a class index, so it is not YOLO text")
            rows.append(list(map(float, fields)))
    return rows


def _read_table(path: Path) -> Iterator[Detection]:
    document = BoxTableDocument(path, read_bytes(path))
    for entry in document.entries:
        for row in entry.records:
            if (shape := document.read_shape(row, (1, 1))) and shape.key is not None:
                name = None if shape.key.isdecimal() else shape.key
                score = 1 if shape.score is None else shape.score
                yield Detection(entry.name, shape.box, shape.key, score, name, is_normalized=document.is_normalized)


def _read_json(path: Path) -> Iterator[Detection]:
    content: Any = json.loads(read_bytes(path))
    name = f"{path.parent.name}/{path.stem}"
    if isinstance(content, dict) and "annotations" in content:
        return parse_coco(content)
    if isinstance(content, dict) and "labels" in content and content.keys() & {"bboxes", "boxes"}:
        return parse_columns(content, name)
    if isinstance(content, dict):
        raise UsageError(f"JSON with the keys {', '.join(list(content)[:5])} is no known format. {SUPPORTED}")
    if content and isinstance(content[0], dict) and isinstance(content[0].get("box"), dict):
        return (parse_object(record, name) for record in content)
    return parse_coco({"annotations": content})


def parse_coco(content: Mapping[str, Any]) -> Iterator[Detection]:
    """Parse a whole COCO file, whose annotations are the predictions, or only a list of results."""
    file_names = {normalize_id(image["id"]): image["file_name"] for image in content.get("images", ())}
    class_names = {normalize_id(category["id"]): category.get("name") for category in content.get("categories", ())}
    for record in content["annotations"]:
        name = record.get("file_name") or file_names.get(normalize_id(record["image_id"]))
        class_key = normalize_id(record["category_id"])
        yield Detection(
            name or normalize_id(record["image_id"]),
            _parse_coco_box(record),
            class_key,
            float(record.get("score", record.get("confidence", 1))),
            record.get("category_name") or class_names.get(class_key),
            is_id=not name,
        )


def _parse_coco_box(record: Mapping[str, Any]) -> Box:
    """Ultralytics writes an oriented box as ``poly``, and results for masks may have only a run-length encoding."""
    if "bbox" not in record and "poly" in record:
        return enclose_points(record["poly"][::2], record["poly"][1::2])
    if "bbox" not in record and isinstance(segmentation := record.get("segmentation"), dict):
        size = segmentation["size"][::-1]
        mask = from_coco(segmentation, size)
        region = mask and try_decode_mask(mask, size)
        return region.box if region else (0, 0, 0, 0)
    x, y, width, height = map(float, record["bbox"])
    return (x, y, width, height) if record.get("bbox_mode") == XYXY_BBOX_MODE else (x, y, x + width, y + height)


def parse_columns(content: Mapping[str, Any], image: str | int) -> Iterator[Detection]:
    """Parse one image's corners, labels and scores, as mmdetection's ``DetInferencer`` and torchvision give them."""
    boxes = content["bboxes" if "bboxes" in content else "boxes"]
    labels = content["labels"]
    names = content.get("label_names") or [label if isinstance(label, str) else None for label in labels]
    for box, label, score, name in zip(boxes, labels, content.get("scores", [1] * len(labels)), names, strict=True):
        if len(box) != 4:
            raise ValueError(f"a box has {len(box)} values, expected 4 (x1, y1, x2, y2)")
        yield Detection(image, list(map(float, box)), normalize_id(label), float(score), name)


def parse_object(record: Mapping[str, Any], image: str | int) -> Detection:
    """Parse an object of Ultralytics' ``Results.to_json``, or of the Transformers detection pipeline."""
    xs, ys = ([float(value) for key, value in record["box"].items() if key.startswith(axis)] for axis in "xy")
    if len(xs) < 2:
        raise UsageError(f"a box with the keys {', '.join(record['box'])} is no known format. {SUPPORTED}")
    name = record.get("name", record.get("label"))
    score = float(record.get("confidence", record.get("score", 1)))
    class_key = normalize_id(record.get("class", name))
    is_normalized = max(xs + ys) <= 1  # Ultralytics writes the same keys with normalize=True.
    return Detection(image, enclose_points(xs, ys), class_key, score, name, is_normalized=is_normalized)
