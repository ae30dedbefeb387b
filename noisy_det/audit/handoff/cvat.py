"""Tasks and exports in the format "CVAT for images 1.1"."""

import json
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element, ElementTree, SubElement, fromstring, indent

import numpy as np

from ...data.formats.cvat import decode_cvat_mask
from ...data.io.files import read_bytes
from ...data.masks.contours import trace_single_polygon
from ...data.masks.encoding import Polygons
from ...utils.errors import UsageError
from ..report.thumbnails import encode_image_jpeg
from .structures import ReviewedImage, TaskAnnotation, TaskImage, parse_timestamp

NOTE_ATTRIBUTE = "noisy-det"
CORNERS = "xtl", "ytl", "xbr", "ybr"
SHAPE_TAGS = "box", "polygon", "mask"
MAX_JPEG_SIDE = 65500
MAX_LABEL_LENGTH = 64  # CVAT truncates a longer name, and the annotations would then match no label.
NEXT_STEPS = """In CVAT, create a task with labels.json as its raw labels and the files in images/, and upload
annotations.xml as "CVAT 1.1". Afterwards, export it as "CVAT for images 1.1"."""


def write_task(directory: Path, task_images: Sequence[TaskImage], classes: Sequence[str], has_boxes: bool) -> None:
    labels = list(dict.fromkeys(name[:MAX_LABEL_LENGTH] for name in classes))
    label_type = "any" if has_boxes else "tag"
    root = _create_root(labels, label_type)
    (directory / "images").mkdir()
    for index, task_image in enumerate(task_images):
        (directory / "images" / task_image.file_name).write_bytes(encode_image_jpeg(task_image.image, MAX_JPEG_SIDE))
        height, width = task_image.image.read_pixels().shape[:2]
        image = SubElement(
            root, "image", id=str(index), name=task_image.file_name, width=str(width), height=str(height)
        )
        for annotation in task_image.annotations:
            shape = _add_shape(image, annotation) if has_boxes else SubElement(image, "tag")
            shape.set("label", annotation.label[:MAX_LABEL_LENGTH])
            SubElement(shape, "attribute", name=NOTE_ATTRIBUTE).text = f"{annotation.key} {annotation.note}".strip()
    indent(root)
    ElementTree(root).write(directory / "annotations.xml", "utf-8", xml_declaration=True)
    attribute = {"name": NOTE_ATTRIBUTE, "mutable": False, "input_type": "text", "default_value": "", "values": [""]}
    raw_labels = [{"name": name, "type": label_type, "attributes": [attribute]} for name in labels]
    (directory / "labels.json").write_text(json.dumps(raw_labels), "ascii")


def read_export(path: Path, has_boxes: bool) -> Iterator[ReviewedImage]:
    """CVAT exports every image, whether or not anyone has opened it."""
    root = fromstring(_read_annotation_file(path))
    if root.find("image") is None:
        raise UsageError('it has no images. Export it as "CVAT for images 1.1"')
    reviewer = root.findtext("meta//assignee/username") or root.findtext("meta//owner/username") or "CVAT"
    timestamp = parse_timestamp(root.findtext("meta/dumped"), path)
    tags = SHAPE_TAGS if has_boxes else ("tag",)
    for image in root.iterfind("image"):
        size = [float(image.attrib[side]) for side in ("width", "height")] if has_boxes else []
        annotations = [_parse_shape(shape, size) for shape in image if shape.tag in tags]
        file_name = PureWindowsPath(image.attrib["name"]).name
        yield ReviewedImage(file_name, reviewer, timestamp, annotations, is_submitted=False)


def _create_root(labels: Sequence[str], label_type: str) -> Element:
    root = _add_children(Element("annotations"), version="1.1")
    task = _add_children(SubElement(SubElement(root, "meta"), "task"), mode="annotation")
    label_list = SubElement(task, "labels")
    for name in labels:
        label = _add_children(SubElement(label_list, "label"), name=name, type=label_type)
        attribute = SubElement(SubElement(label, "attributes"), "attribute")
        _add_children(attribute, name=NOTE_ATTRIBUTE, mutable="False", input_type="text", default_value="", values="")
    return root


def _add_shape(image: Element, annotation: TaskAnnotation) -> Element:
    if annotation.points:
        points = ";".join(f"{x:.2f},{y:.2f}" for x, y in np.reshape(annotation.points, (-1, 2)))
        return SubElement(image, "polygon", points=points, occluded="0")
    corners = {name: f"{edge:.2f}" for name, edge in zip(CORNERS, annotation.box, strict=True)}
    return SubElement(image, "box", corners, occluded="0")


def _parse_shape(shape: Element, size: Sequence[float]) -> TaskAnnotation:
    """``size`` is the image's width and height, or empty for a tag."""
    label = shape.attrib["label"]
    if float(shape.get("rotation") or 0):
        raise UsageError(f"a box of the class '{label}' is rotated")
    key = (shape.findtext(f"attribute[@name='{NOTE_ATTRIBUTE}']") or "").partition(" ")[0]
    if mask := decode_cvat_mask(shape):
        points = mask.parts[0] if isinstance(mask, Polygons) else trace_single_polygon(mask.decode_region(size))
        return TaskAnnotation.from_polygon(key, label, np.reshape(points, (-1, 2)) / size)
    box = tuple(float(shape.attrib[name]) / side for name, side in zip(CORNERS, [*size, *size], strict=False))
    return TaskAnnotation(key, label, box or (0, 0, 1, 1))


def _read_annotation_file(path: Path) -> bytes:
    if not zipfile.is_zipfile(path):
        return read_bytes(path)
    with zipfile.ZipFile(path) as archive:
        if not (names := [name for name in archive.namelist() if name.split("/")[-1] == "annotations.xml"]):
            raise UsageError('it holds no annotations.xml. Export it as "CVAT for images 1.1"')
        return archive.read(names[0])


def _add_children(parent: Element, **texts: str) -> Element:
    for tag, text in texts.items():
        SubElement(parent, tag).text = text
    return parent
