"""Parsers for the objects that detectors return in Python. No detector's package is imported."""

import re
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike, fspath
from typing import Any, NamedTuple

import numpy as np

from ...utils.errors import UsageError
from ..objects import convert_to_array, get_type_name, is_instance
from .prediction_files import Detection, parse_coco, parse_columns, parse_object

# The name that Ultralytics gives to an image that it gets as an array.
PLACEHOLDER_PATH = re.compile(r"image\d+\.jpg")
SUPPORTED = (
    "Pass a path, COCO results, the output of mmdetection's DetInferencer, or for each image Ultralytics' Results, "
    "supervision's Detections or a dict of boxes, labels and scores"
)


class ParsedObjects(NamedTuple):
    """The result of :func:`parse_predictions`.

    Attributes:
        detections: Those of an unnamed image have its position in the sequence, or their integer key, as ``image``.
        unnamed_count: The number of the sequence's elements that name no image.
    """

    detections: list[Detection]
    unnamed_count: int = 0


def parse_predictions(source: Any) -> ParsedObjects:
    """Parse a sequence or generator with each image's predictions, or a mapping from images to them."""
    if is_instance(source, "supervision.DetectionDataset"):
        source = source.annotations
    elif isinstance(source, Mapping) and "annotations" in source:
        return ParsedObjects(list(parse_coco(source)))
    elif isinstance(source, Mapping) and "predictions" in source:  # DetInferencer.
        source = source["predictions"]
    if _is_single_image(source):
        source = [source]
    if isinstance(source, Mapping):
        images = (fspath(key) if isinstance(key, str | PathLike) else int(key) for key in source)
        pairs = zip(images, source.values(), strict=True)
        return ParsedObjects([detection for image, item in pairs for detection in _parse_image(item, image)])
    if not isinstance(source, Iterable) or hasattr(source, "shape"):
        raise _make_type_error(source)
    return _parse_sequence(source)


def _parse_sequence(items: Iterable[Any]) -> ParsedObjects:
    detections: list[Detection] = []
    unnamed_count = 0
    for position, item in enumerate(items):
        if isinstance(item, Mapping) and "category_id" in item:
            detections += parse_coco({"annotations": [item]})
            continue
        path = _get_image_path(item)
        unnamed_count += not path
        detections += _parse_image(item, path or position)
    return ParsedObjects(detections, unnamed_count)


def _is_single_image(source: Any) -> bool:
    is_object = is_instance(source, "ultralytics.Results", "supervision.Detections", "mmdet.DetDataSample")
    return is_object or _has_columns(source)


def _has_columns(item: Any) -> bool:
    return isinstance(item, Mapping) and "labels" in item and ("bboxes" in item or "boxes" in item)


def _get_image_path(item: Any) -> str | None:
    if is_instance(item, "ultralytics.Results"):
        return None if PLACEHOLDER_PATH.fullmatch(str(item.path)) else str(item.path)
    return item.get("img_path") if is_instance(item, "mmdet.DetDataSample") else None


def _parse_image(item: Any, image: str | int) -> Iterator[Detection]:
    if is_instance(item, "ultralytics.Results"):
        return _parse_ultralytics_results(item, image)
    if is_instance(item, "supervision.Detections"):
        labels = np.zeros(len(item), int) if item.class_id is None else item.class_id
        return _parse_arrays(
            image, boxes=item.xyxy, labels=labels, scores=item.confidence, label_names=item.data.get("class_name")
        )
    if is_instance(item, "mmdet.DetDataSample"):
        item = item.pred_instances.to_dict()
    if _has_columns(item):
        names = ("bboxes", "boxes", "labels", "scores", "label_names")
        return _parse_arrays(image, **{name: item.get(name) for name in names})
    if isinstance(item, list) and all(isinstance(record, Mapping) and "box" in record for record in item):
        return (parse_object(record, image) for record in item)
    raise _make_type_error(item)


def _parse_ultralytics_results(results: Any, image: str | int) -> Iterator[Detection]:
    """The boxes are normalized, so that they also apply if the detector was given a resized image."""
    boxes = results.obb if results.boxes is None else results.boxes
    if boxes is None:
        raise UsageError("the Results have no boxes. They must come from a model that detects objects")
    height, width = results.orig_shape
    labels = convert_to_array(boxes.cls).astype(int).tolist()
    detections = _parse_arrays(
        image,
        boxes=convert_to_array(boxes.xyxy) / [width, height, width, height],
        labels=labels,
        scores=boxes.conf,
        label_names=[results.names[label] for label in labels],
    )
    return (detection._replace(is_normalized=True) for detection in detections)


def _parse_arrays(image: str | int, **columns: Any) -> Iterator[Detection]:
    lists = {name: convert_to_array(values).tolist() for name, values in columns.items() if values is not None}
    return parse_columns(lists, image)


def _make_type_error(value: Any) -> UsageError:
    keys = f" with the keys {', '.join(map(str, list(value)[:5]))}" if isinstance(value, Mapping) else ""
    return UsageError(f"the type {get_type_name(value)}{keys} is not supported. {SUPPORTED}")
