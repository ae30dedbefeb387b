"""COCO and LVIS JSON: a single file, or a directory with one for each split."""

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ...utils.errors import UsageError, wrap_read_errors
from ..io.copying import Extent
from ..masks.contours import encode_segmentation
from ..masks.encoding import Mask, Polygons, Region, from_coco, to_coco
from ..records import ImageBoxes
from ..splits import get_split_role
from ..text.json_text import dump_in_original_style, omit_keys, remove_by_identity
from ..validation.defects import BAD_ROW, BOUNDARY_TOLERANCE, REPEATED_ID
from .document import (
    Box,
    Document,
    Entry,
    Shape,
    Size,
    enclose_rotated_box,
    parse_rotation,
    parse_score,
    replace_file_name,
)
from .fields import Fields, flatten_json
from .reader import Reader
from .signatures import COCO

Record = dict[str, Any]
Key = tuple[str, int]
ImageExport = tuple[str, ImageBoxes, Sequence[float] | None]

EXCLUSION_FIELDS = ("neg_category_ids", "not_exhaustive_category_ids")
# No specification gives the unit or the pivot of these.
ROTATION_FIELDS = frozenset({"rotation", "angle", "theta", "rbbox", "robndbox", "obb"})
OTHER_TASKS = {"segments_info": "COCO panoptic", "caption": "COCO captions"}
PLACEHOLDER_FIELD = "is_placeholder_mask"


class OtherTaskError(UsageError):
    """A COCO file has annotations that are not objects."""


class CocoDocument(Document):
    """A class's key is its name and its index among those of that name, since Roboflow repeats a name for a parent."""

    def parse(self) -> list[Entry]:
        self._json = json.loads(self.content)
        self._deleted_ids = set[int]()
        annotations = self._json.get("annotations") or []
        _reject_other_tasks(annotations)
        self._read_categories(self._json["categories"])
        image_counts = Counter(normalize_id(image.get("id")) for image in self._json["images"])
        groups: dict[str, list[Record]] = {image_id: [] for image_id in image_counts}
        for record in annotations:
            image_id = normalize_id(record.get("image_id")) if isinstance(record, dict) else None
            if image_id in groups:
                groups[image_id].append(record)
            else:
                self.problems.append((BAD_ROW, f"{str(record)[:60]} has the unknown image_id {image_id}"))
        records = list(itertools.chain.from_iterable(groups.values()))
        annotation_counts = Counter(str(record["id"]) for record in records if "id" in record)
        for kind, counts in (("images", image_counts), ("annotations", annotation_counts)):
            repeats = ((key, count) for key, count in counts.items() if count > 1)
            self.problems += [(REPEATED_ID, f"{count} {kind} have the id {key}") for key, count in repeats]
        # Among real masks, a rectangular one is a mask too. Converters write a rectangle for every box.
        segmented = (record for record in records if _has_segmentation(record) and not record.get("iscrowd"))
        first = next(segmented, None)
        self._has_box_polygons = first is not None and all(map(_is_box_polygon, itertools.chain([first], segmented)))
        return list(self._iterate_entries(groups, image_counts))

    def read_shape(self, record: Record, size: Size) -> Shape:
        if len(record["bbox"]) != 4:
            raise ValueError(f"its bbox has {len(record['bbox'])} values, expected 4 (x, y, width, height)")
        x, y, width, height = map(float, record["bbox"])
        box: Box = x, y, x + width, y + height
        if (key := self._keys_by_id.get(normalize_id(record["category_id"]))) is None:
            raise ValueError(f"it has the unknown category_id {record['category_id']!r}")
        is_ignored = bool(int(record.get("iscrowd") or 0) or int(record.get("ignore") or 0))
        has_mask = self._has_mask(record)
        is_fixed = bool(record.get("keypoints"))
        score = record.get("score", record.get("confidence"))
        if isinstance(attributes := record.get("attributes"), dict):
            score = attributes.get("score") if score is None else score
            if degrees := parse_rotation(attributes.get("rotation")):  # CVAT stores the box before its rotation.
                box = box if has_mask else enclose_rotated_box(box, degrees)
                is_fixed = True
        has_rotation = not ROTATION_FIELDS.isdisjoint(record) and any(map(record.get, ROTATION_FIELDS))
        mask = from_coco(record["segmentation"], size) if has_mask and not is_fixed else None
        lock_reason = "rotation by an unknown rule" if has_rotation else ""
        record_id = str(record.get("id", ""))
        return Shape(box, key, is_ignored, is_fixed or has_mask, record_id, mask, lock_reason, parse_score(score))

    def get_valid_keys(self, entry: Entry, record: Record | None) -> frozenset[Key] | None:
        """Key points are valid only in a category that defines the same ones."""
        if record is None or not record.get("keypoints"):
            return None
        return self._keys_by_skeleton[self._skeletons[self._keys_by_id[normalize_id(record["category_id"])]]]

    def describe(self, entry: Entry, position: int) -> str:
        return f"annotation {entry.records[position].get('id')} of {entry.name}"

    def get_attributes(self, record: Record) -> object:
        return omit_keys(record, "id", "area")

    def get_image_fields(self, entry: Entry) -> Fields:
        return self.get_record_fields(entry.node)

    def get_record_fields(self, record: Record) -> Fields:
        return flatten_json(record.get("attributes")) | flatten_json(record, ("attributes", "segmentation"))

    def relabel(self, record: Record, key: Key) -> None:
        record["category_id"] = self._get_category_id(key)
        if "category_name" in record:
            record["category_name"] = key[0]

    def move(self, entry: Entry, record: Record, box: Box, size: Size) -> None:
        geometry = _encode_box(box)
        if self._has_mask(record) or "area" not in record:
            del geometry["area"]
        if _has_segmentation(record) and not self._has_mask(record):
            polygon = _encode_box_polygon(box)
            geometry["segmentation"] = [polygon] if isinstance(record["segmentation"][0], list) else polygon
        record |= geometry

    def delete(self, entry: Entry, record: Record) -> None:
        self._deleted_ids.add(id(record))

    def add(self, entry: Entry, box: Box, key: Key, size: Size) -> None:
        annotations = self._json["annotations"] = self._json.get("annotations") or []
        first = annotations[0] if annotations and isinstance(annotations[0], dict) else {}
        record = _make_record(next(self._new_ids), entry.node["id"], self._get_category_id(key), box)
        if isinstance(first.get("id"), str):
            record["id"] = str(record["id"])
        if "segmentation" in first or self._has_box_polygons:
            record["segmentation"] = [_encode_box_polygon(box)] if self._has_box_polygons else []
        # Scripts and loaders expect these in every record of a file that has them.
        defaults = {"category_name": key[0], "ignore": 0, "bbox_mode": first.get("bbox_mode")}
        annotations.append(record | {name: value for name, value in defaults.items() if name in first})

    def redraw(self, entry: Entry, record: Record, region: Region, box: Box, size: Size) -> None:
        template = from_coco(record["segmentation"], size) or Polygons([])
        record |= _encode_box(box) | _encode_mask(region, size, template)

    def draw(self, entry: Entry, region: Region, key: Key, size: Size, template: Mask) -> None:
        self.add(entry, region.box, key, size)
        self._json["annotations"][-1] |= _encode_mask(region, size, template)

    def drop(self, entry: Entry) -> None:
        self._deleted_ids |= {id(entry.node), *map(id, entry.records)}

    def append_image(self, example: Entry, file_name: str, size: Size, key: Any) -> None:
        image_id = next(self._new_image_ids)
        width, height = map(round, size)
        self._json["images"].append(
            {
                "id": str(image_id) if isinstance(example.node["id"], str) else image_id,
                "file_name": replace_file_name(example.name, file_name),
                "width": width,
                "height": height,
            }
        )

    def dump(self) -> bytes:
        for name in ("images", "annotations"):
            remove_by_identity(self._json.get(name) or [], self._deleted_ids)
        return dump_in_original_style(self._json, self.content)

    def _has_mask(self, record: Record) -> bool:
        return _has_segmentation(record) and not (self._has_box_polygons and _is_box_polygon(record))

    def _read_categories(self, categories: list[Record]) -> None:
        self._keys_by_id = dict[str, Key]()
        self._ids_by_key = dict[Key, object]()
        self._skeletons = dict[Key, str]()
        name_counts = Counter[str]()
        for category in categories:
            if (category_id := normalize_id(category["id"])) in self._keys_by_id:
                raise UsageError(f"two categories have the id {category['id']!r}")
            name = str(category["name"])
            key = name, name_counts[name]
            name_counts[name] += 1
            self._keys_by_id[category_id] = key
            self._ids_by_key[key] = category["id"]
            self._skeletons[key] = str(category.get("keypoints") or "")
            self.classes[key] = name
        self._keys_by_skeleton = {
            skeleton: frozenset(key for key, other in self._skeletons.items() if other == skeleton)
            for skeleton in set(self._skeletons.values())
        }
        self.has_class_constraints = len(self._keys_by_skeleton) > 1

    def _iterate_entries(self, groups: dict[str, list[Record]], image_counts: Counter[str]) -> Iterator[Entry]:
        for image in self._json["images"]:
            image_id = normalize_id(image.get("id"))
            name = image.get("file_name") or image.get("coco_url")
            if "id" not in image or not isinstance(name, str):
                self.problems.append((BAD_ROW, f"the image {str(image)[:60]} lacks an id or a file_name"))
                continue
            excluded_ids = [normalize_id(value) for field in EXCLUSION_FIELDS for value in image.get(field) or ()]
            yield Entry(
                name,
                (image.get("width"), image.get("height")),
                groups.pop(image_id, []),
                image,
                locked=image_counts[image_id] > 1,
                excluded_keys=[self._keys_by_id[value] for value in excluded_ids if value in self._keys_by_id],
            )

    def _get_category_id(self, key: Key) -> object:
        """Return a class's id. A class that only another split's file declares is added to the categories."""
        if key not in self._ids_by_key:
            self._ids_by_key[key] = next(_generate_unused_ids(self._json["categories"]))
            self._json["categories"].append({"id": self._ids_by_key[key], "name": key[0]})
        return self._ids_by_key[key]

    @cached_property
    def _new_image_ids(self) -> Iterator[int]:
        return _generate_unused_ids(self._json["images"])

    @cached_property
    def _new_ids(self) -> Iterator[int]:
        return _generate_unused_ids(self._json["annotations"])


class Coco(Reader):
    name = "coco"
    title = COCO
    document = CocoDocument
    upright = False
    suffixes = (".json",)

    def parse_files(self) -> list[Document]:
        """Beside a split's ``instances`` file, COCO has key points, captions and stuff of the same images."""
        roles = {path: get_split_role(self.get_file_split(path)) for path in self.files}
        covered_roles = {role for path, role in roles.items() if path.name.startswith("instances")}
        documents = []
        for path, role in roles.items():
            is_companion = role in covered_roles or not role or path.name.startswith("image_info")
            if covered_roles and is_companion and not path.name.startswith("instances"):
                self.notes.append(f"{path} is not read, because the instances files are. To read it, name it.")
                continue
            with wrap_read_errors(f"{path} as {self.title}"):
                try:
                    documents.append(self.parse(path))
                except OtherTaskError as error:
                    if not documents and path == self.files[-1]:
                        raise
                    self.notes.append(f"{path} is not read: {error}.")
        self.files = [document.path for document in documents]
        return documents

    @cached_property
    def extent(self) -> Extent:
        path = self.location.path
        return super().extent if path.is_dir() else Extent(path.parent, {path: path})


def serialize_coco(classes: Sequence[str], images: Iterable[ImageExport], about: str) -> bytes:
    """Return a new COCO file from each image's file name, boxes and, if a model made them, scores."""
    image_records: list[Record] = []
    annotations: list[Record] = []
    for image_id, (file_name, image, scores) in enumerate(images, start=1):
        width, height = map(int, image.size)
        image_records.append({"id": image_id, "file_name": file_name, "width": width, "height": height})
        for row, (box, label) in enumerate(zip(image.boxes.tolist(), image.labels.tolist(), strict=True)):
            fields: Record = {} if scores is None else {"score": round(scores[row], 4)}
            fields["iscrowd"] = int(image.is_ignored[row])
            if row in image.masks:
                fields["segmentation"] = to_coco(image.masks[row], image.size)
            elif row in image.masked:  # Records that the box depends on geometry that is not exported.
                fields |= {"segmentation": [_encode_box_polygon(box)], PLACEHOLDER_FIELD: True}
            annotations.append(_make_record(len(annotations) + 1, image_id, label + 1, box) | fields)
    categories = [{"id": label + 1, "name": name} for label, name in enumerate(classes)]
    content = {"images": image_records, "categories": categories, "annotations": annotations}
    return json.dumps({"info": {"description": about}} | content).encode()


def write_coco(path: Path, classes: Sequence[str], images: Iterable[ImageExport], about: str) -> None:
    path.write_bytes(serialize_coco(classes, images, about))


def _reject_other_tasks(annotations: Sequence[Any]) -> None:
    first = annotations[0] if annotations and isinstance(annotations[0], dict) else {}
    for field, task in OTHER_TASKS.items():
        if field in first and "bbox" not in first:
            raise OtherTaskError(f"it is {task}, and has no object annotations with a bbox")


def normalize_id(value: object) -> str:
    """Return an id as text. Scripts that pass through pandas or NumPy write 7 as 7.0."""
    return str(int(value)) if type(value) is float and value.is_integer() else str(value)


def _has_segmentation(record: Record) -> bool:
    segmentation = record.get("segmentation")
    return any(segmentation) if isinstance(segmentation, list) else bool(segmentation)


def _is_box_polygon(record: Record) -> bool:
    """Return whether ``segmentation`` is only the four corners of ``bbox``, with the first one optionally repeated."""
    try:
        segmentation = record["segmentation"]
        values = list(map(float, segmentation[0] if len(segmentation) == 1 else segmentation))
        x, y, width, height = map(float, record["bbox"])
    except (KeyError, TypeError, ValueError):
        return False
    if len(values) not in (8, 10) or PLACEHOLDER_FIELD in record:
        return False
    points = set(zip(values[::2], values[1::2], strict=True))
    xs = min(values[::2]), max(values[::2])
    ys = min(values[1::2]), max(values[1::2])
    offsets = xs[0] - x, ys[0] - y, xs[1] - x - width, ys[1] - y - height
    return points == set(itertools.product(xs, ys)) and round(max(map(abs, offsets)), 2) <= BOUNDARY_TOLERANCE


def _generate_unused_ids(records: Sequence[Any]) -> Iterator[int]:
    ids = (normalize_id(record.get("id")) for record in records if isinstance(record, dict))
    return itertools.count(max(map(int, filter(str.isdecimal, ids)), default=0) + 1)


def _encode_box(box: Box) -> Record:
    x1, y1, x2, y2 = box
    x, y, width, height = (round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1))
    return {"bbox": [x, y, width, height], "area": round(width * height, 2)}


def _encode_box_polygon(box: Box) -> list[float]:
    x1, y1, x2, y2 = (round(value, 2) for value in box)
    return [x1, y1, x2, y1, x2, y2, x1, y2]


def _encode_mask(region: Region, size: Size, template: Mask) -> Record:
    segmentation = encode_segmentation(region, size, template)
    rasterized = Polygons(segmentation).decode_region(size) if isinstance(template, Polygons) else region
    return {"area": rasterized.area, "segmentation": segmentation}


def _make_record(record_id: int, image_id: object, category_id: object, box: Box) -> Record:
    return {"id": record_id, "image_id": image_id, "category_id": category_id, **_encode_box(box), "iscrowd": 0}
