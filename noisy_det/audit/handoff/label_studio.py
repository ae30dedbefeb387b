"""Tasks and exports in Label Studio's JSON."""

import base64
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from ...data.io.files import read_bytes
from ...utils.errors import UsageError
from ..report.thumbnails import encode_image_jpeg
from .structures import ReviewedImage, TaskAnnotation, TaskImage, parse_timestamp

MAX_IMAGE_SIDE = 2048
NEXT_STEPS = """In Label Studio, create a project with config.xml as its labelling setup, and import tasks.json.
Submit each task that you have checked. Afterwards, export the project as "JSON"."""


def write_task(directory: Path, task_images: Sequence[TaskImage], classes: Sequence[str], has_boxes: bool) -> None:
    """The tasks embed their images, so that Label Studio needs no storage to be configured."""
    view = Element("View")
    SubElement(view, "Text", name="note", value="$note")
    SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    if has_boxes:
        control = SubElement(view, "RectangleLabels", canRotate="false", strokeWidth="3", name="label", toName="image")
    else:
        control = SubElement(view, "Choices", choice="single-radio", showInline="true", name="label", toName="image")
    controls = [control]
    if any(annotation.points for task_image in task_images for annotation in task_image.annotations):
        controls.append(SubElement(view, "PolygonLabels", name="outline", toName="image", pointSize="small"))
    for control, name in itertools.product(controls, dict.fromkeys(classes)):
        SubElement(control, "Label" if has_boxes else "Choice", value=name)
    indent(view)
    (directory / "config.xml").write_text(tostring(view, "unicode") + "\n", "utf-8")
    tasks = [_encode_task(task_image, has_boxes) for task_image in task_images]
    (directory / "tasks.json").write_text(json.dumps(tasks), "ascii")


def read_export(path: Path, has_boxes: bool) -> Iterator[ReviewedImage]:
    for task in json.loads(read_bytes(path)):
        if "annotations" not in task:
            raise UsageError('its tasks have no annotations. Export the project as "JSON", not "JSON-MIN"')
        for submission in task["annotations"]:
            if submission.get("was_cancelled"):
                continue
            user = submission.get("completed_by")
            yield ReviewedImage(
                task["data"].get("sheet", f"of task {task.get('id')}"),
                user["email"] if isinstance(user, dict) else f"Label Studio user {user}",
                parse_timestamp(submission.get("updated_at"), path),
                [annotation for result in submission["result"] for annotation in _parse_result(result, has_boxes)],
                is_submitted=True,
            )


def _encode_task(task_image: TaskImage, has_boxes: bool) -> dict[str, Any]:
    jpeg = base64.b64encode(encode_image_jpeg(task_image.image, MAX_IMAGE_SIDE)).decode()
    results = [_encode_result(annotation, task_image.image.size, has_boxes) for annotation in task_image.annotations]
    return {
        "data": {
            "sheet": task_image.file_name,
            "note": f"{task_image.name}: {task_image.note}",
            "image": f"data:image/jpeg;base64,{jpeg}",
        },
        "predictions": [{"model_version": "noisy-det", "result": results}],
    }


def _encode_result(annotation: TaskAnnotation, size: Sequence[float], has_boxes: bool) -> dict[str, Any]:
    result: dict[str, Any] = {"id": annotation.key, "from_name": "label", "to_name": "image"}
    labels = [annotation.label]
    if not has_boxes:
        return result | {"type": "choices", "value": {"choices": labels}}
    if annotation.note:
        result["meta"] = {"text": [annotation.note]}
    if annotation.points:
        points = (100 * np.reshape(annotation.points, (-1, 2)) / size).tolist()
        value = {"points": points, "closed": True, "polygonlabels": labels}
        return result | {"from_name": "outline", "type": "polygonlabels", "value": value}
    x1, y1, x2, y2 = (100 * edge / side for edge, side in zip(annotation.box, [*size, *size], strict=True))
    value = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "rotation": 0, "rectanglelabels": labels}
    return result | {"type": "rectanglelabels", "value": value}


def _parse_result(result: dict[str, Any], has_boxes: bool) -> list[TaskAnnotation]:
    value = result.get("value", {})
    key = str(result.get("id", "")).partition("#")[0]
    if not has_boxes:
        return [TaskAnnotation(key, label, (0, 0, 1, 1)) for label in value.get("choices", ())]
    if "polygonlabels" in value:
        if len(value["polygonlabels"]) != 1:
            raise UsageError(f"the polygon {key} has {len(value['polygonlabels'])} classes, expected 1")
        return [TaskAnnotation.from_polygon(key, value["polygonlabels"][0], np.divide(value["points"], 100))]
    if "rectanglelabels" not in value:
        return []
    if value.get("rotation"):
        raise UsageError(f"the box {key} is rotated")
    if len(value["rectanglelabels"]) != 1:
        raise UsageError(f"the box {key} has {len(value['rectanglelabels'])} classes, expected 1")
    x, y, width, height = (value[name] / 100 for name in ("x", "y", "width", "height"))
    return [TaskAnnotation(key, value["rectanglelabels"][0], (x, y, x + width, y + height))]
