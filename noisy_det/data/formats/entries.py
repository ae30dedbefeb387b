"""Convert one entry of a document to an image's rows, and write edited rows back to it."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..masks.encoding import Mask, Polygons, get_mask_encoding
from ..records import EditedBoxes, ImageBoxes
from ..validation.defects import BAD_ROW, Defect
from .document import Document, Entry, Shape, Size

RECORD_ERRORS = (KeyError, IndexError, ValueError, TypeError, AttributeError, OverflowError)


def parse_size(sides: Iterable[Any]) -> tuple[float, float]:
    """Return width and height, or zeros if they are absent or invalid, so that the image file's are used."""
    try:
        width, height = map(float, sides)
    except RECORD_ERRORS:
        return 0.0, 0.0
    return (width, height) if 0 < width < math.inf and 0 < height < math.inf else (0.0, 0.0)


def read_shapes(document: Document, entry: Entry, size: Size) -> tuple[dict[int, Shape], list[Defect]]:
    """Return an entry's shapes by record index, and a defect for each record that cannot be read."""
    shapes = {}
    defects = []
    for index, record in enumerate(entry.records):
        try:
            if shape := document.read_shape(record, size):
                if not math.isfinite(sum(shape.box)):
                    raise ValueError("a coordinate is not a finite number")
                shapes[index] = shape
        except RECORD_ERRORS as error:
            reason = f"the field {error} is missing" if isinstance(error, KeyError) else error
            defects.append(Defect(BAD_ROW, where=f"{document.path}, {document.describe(entry, index)}: {reason}"))
    return shapes, defects


def build_image(
    name: str, size: tuple[float, float], file: Path, shapes: Mapping[int, Shape], labels: Sequence[int], locked: bool
) -> ImageBoxes:
    """Return an image that has a row for each of ``shapes``, whose keys are record indices."""
    if not shapes:
        return ImageBoxes(name, size, np.zeros((0, 4)), np.zeros(0, int), np.zeros(0, bool), file, locked=locked)
    boxes, _, is_ignored, masked, ids, masks, lock_reasons, scores = zip(*shapes.values(), strict=True)
    optional: dict[str, Any] = {}
    if any(ids) or max(shapes) >= len(shapes):
        optional["ids"] = [shape_id or str(index + 1) for shape_id, index in zip(ids, shapes, strict=True)]
    if any(masked):
        optional["masked"] = [row for row, is_masked in enumerate(masked) if is_masked]
    if any(masks):
        optional["masks"] = {row: mask for row, mask in enumerate(masks) if mask}
    if scores.count(None) < len(scores):
        optional["scores"] = np.array(scores, float)
    ignored_flags = np.array(is_ignored, bool)
    if any(lock_reasons):
        optional["locked_rows"] = [row for row, reason in enumerate(lock_reasons) if reason]
        ignored_flags[optional["locked_rows"]] = True
    columns = np.array(boxes, float), np.array(labels, int), ignored_flags
    return ImageBoxes(name, size, *columns, file, locked=locked, **optional)


def write_edit(
    document: Document,
    entry: Entry,
    record_indices: Sequence[int],
    image: ImageBoxes,
    edit: EditedBoxes,
    keys: Sequence[Any],
    mask_template: Mask | None,
) -> None:
    """Change the records of ``entry`` from the rows of ``image`` to those of ``edit``. Locked rows never change.

    Args:
        document: The document that ``entry`` belongs to.
        entry: The image's entry.
        record_indices: The index of each row's record in ``entry``.
        image: The rows as they were read.
        edit: The new rows.
        keys: The document's key of each label.
        mask_template: A mask in the encoding that new masks get.
    """
    records = [entry.records[index] for index in record_indices]
    rows = edit.source.tolist()
    for row in set(range(len(records))) - {*rows, *image.locked_rows}:
        document.delete(entry, records[row])
    for index, (box, label, row) in enumerate(zip(edit.boxes.tolist(), edit.labels.tolist(), rows, strict=True)):
        if row in image.locked_rows:
            continue
        region = edit.masks[index].decode_region(image.size) if index in edit.masks else None
        if row >= 0 and label != image.labels[row]:
            document.relabel(records[row], keys[label])
        if region and mask_template and row < 0:
            document.draw(entry, region, keys[label], image.size, mask_template)
        elif row < 0:
            document.add(entry, box, keys[label], image.size)
        elif region:
            document.redraw(entry, records[row], region, box, image.size)
        elif box != image.boxes[row].tolist():
            document.move(entry, records[row], box, image.size)


def find_mask_template(images: Sequence[ImageBoxes]) -> Mask:
    """Return a mask in the most frequent encoding. Crowds do not count, because COCO encodes them differently."""
    masks = [mask for image in images for row, mask in image.masks.items() if not image.is_ignored[row]]
    most_frequent = Counter(map(get_mask_encoding, masks)).most_common(1)
    return next((mask for mask in masks if get_mask_encoding(mask) == most_frequent[0][0]), Polygons([]))
