"""supervision's ``DetectionDataset``."""

import copy
from typing import Any

import numpy as np

from ..formats.document import Entry, Shape, Size
from ..io.directory_index import make_absolute
from ..masks.encoding import Region, Runs, round_image_size
from ..records import DETECTION, NEW_ROW, Array, EditedBoxes, ImageBoxes
from .base import Adapter, Corrections, ObjectDocument, Record, is_crowd

RAW_SEGMENTATION = "coco_raw_segmentation"
# The keys of ``Detections.data`` whose geometry would no longer agree with a box that moves.
GEOMETRY_KEYS = ("xyxyxyxy", "keypoints_xy", RAW_SEGMENTATION)
NO_TRACKER_ID = -1


class SupervisionDocument(ObjectDocument):
    def read_shape(self, record: Record, size: Size) -> Shape:
        is_fixed = any(record.get(key) for key in GEOMETRY_KEYS)
        mask = record.get("mask")
        masked = is_fixed or mask is not None
        return Shape(
            record["xyxy"],
            record.get("class_id"),
            is_crowd(record),
            masked,
            mask=None if is_fixed else mask,
            score=record.get("confidence"),
        )


class SupervisionAdapter(Adapter):
    name = "supervision"
    title = "supervision DetectionDataset"

    def __init__(self, original: Any) -> None:
        super().__init__(original, DETECTION)

    def read(self) -> None:
        self._annotations = {path: self.original.annotations[path] for path in self.original.image_paths}
        entries = [_create_entry(str(path), detections) for path, detections in self._annotations.items()]
        document = SupervisionDocument(self.title, entries, dict(enumerate(map(str, self.original.classes))))
        self.add_entries(document, map(make_absolute, self._annotations))

    def export(self, corrections: Corrections) -> Any:
        template = next(filter(len, self._annotations.values()), None)
        corrected = copy.copy(self.original)
        corrected.classes = copy.copy(self.original.classes)
        corrected.annotations = {}
        for index, (path, detections) in enumerate(self._annotations.items()):
            if index in corrections.removed:
                continue
            if index in corrections.edits:
                detections = self._apply_edit(detections, template, self.images[index], corrections.edits[index])
            corrected.annotations[path] = copy.deepcopy(detections)
        corrected.image_paths = list(corrected.annotations)
        return corrected

    def _apply_edit(self, detections: Any, template: Any, image: ImageBoxes, edit: EditedBoxes) -> Any:
        """An added row starts as a copy of any row, so that it has all columns. ``template`` has at least one."""
        result = copy.deepcopy((detections if len(detections) else template)[edit.source.clip(0)])
        result.metadata = detections.metadata
        added = np.flatnonzero(edit.source == NEW_ROW)
        _reset_rows(result, added)
        has_moved = (np.vstack([image.boxes, np.full(4, np.nan)])[edit.source] != edit.boxes).any(1)
        is_integer = result.xyxy.dtype.kind in "iu"
        result.xyxy[has_moved] = edit.boxes[has_moved].round() if is_integer else edit.boxes[has_moved]
        result.class_id[:] = [self.keys[label] for label in edit.labels]
        if "class_name" in result.data:
            result.data["class_name"] = np.array(self.classes)[edit.labels]
        if edit.masks or (len(added) and result.mask is not None):
            result.mask = _build_masks(detections.mask, result, image, edit)
        for row in {*np.flatnonzero(has_moved), *edit.masks} if "area" in result.data else ():
            if row in edit.masks:
                result.data["area"][row] = edit.masks[row].decode_region(image.size).area
            elif edit.source[row] not in image.masked:
                result.data["area"][row] = result.box_area[row]
        return result


def _create_entry(path: str, detections: Any) -> Entry:
    arrays = detections.data | {name: getattr(detections, name) for name in ("xyxy", "class_id", "confidence")}
    arrays["tracker_id"] = detections.tracker_id
    columns = {name: _convert_to_list(values) for name, values in arrays.items() if values is not None}
    if detections.mask is not None:
        columns["mask"] = [_encode_mask(np.asarray(detections.mask[row])) for row in range(len(detections))]
    records = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return Entry(path, (), records, detections.metadata, locked=bool(records) and detections.class_id is None)


def _convert_to_list(values: Any) -> list[Any]:
    if isinstance(values, np.ndarray):
        return values.tolist()
    return [value.tolist() if isinstance(value, np.ndarray) else value for value in values]


def _encode_mask(pixels: Array) -> Runs | None:
    """supervision gives an empty mask to an object that has only a box."""
    height, width = pixels.shape
    region = Region.from_pixels(pixels)
    return Runs(region.compute_run_lengths((width, height)), width, height) if region.area else None


def _reset_rows(detections: Any, rows: Array) -> None:
    """Give the optional columns of added objects their neutral values."""
    if detections.confidence is not None:
        detections.confidence[rows] = 1
    if detections.tracker_id is not None:
        detections.tracker_id[rows] = NO_TRACKER_ID
    for name, values in detections.data.items():
        for row in rows:
            if isinstance(values, np.ndarray) and values.dtype != object:
                values[row] = np.zeros((), values.dtype)
            else:
                values[row] = [] if name == RAW_SEGMENTATION else None


def _build_masks(given: Any, result: Any, image: ImageBoxes, edit: EditedBoxes) -> Any:
    """Return the masks of the rows of ``edit``, as a ``CompactMask`` if ``result`` has one."""
    width, height = round_image_size(image.size)
    masks = np.zeros((len(edit.source), height, width), bool)
    for index, row in enumerate(edit.source.tolist()):
        if index in edit.masks:
            masks[index] = edit.masks[index].decode_region(image.size).read_window((0, 0, width, height))
        elif row != NEW_ROW and given is not None:
            masks[index] = given[row]
    if result.mask is None or isinstance(result.mask, np.ndarray):
        return masks
    boxes = np.array([Region.from_pixels(mask).box for mask in masks])
    return type(result.mask).from_dense(masks, boxes, (height, width))
