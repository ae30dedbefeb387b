"""Read and replace the annotations of a built mmdet data set."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ...data.masks.contours import encode_segmentation
from ...data.masks.encoding import Mask, Polygons, from_coco
from ...data.records import EditedBoxes, ImageBoxes
from ...utils.errors import wrap_read_errors


def iter_leaf_datasets(dataset: Any) -> Iterator[Any]:
    """Yield the data sets inside any wrappers."""
    children = [dataset.dataset] if hasattr(dataset, "dataset") else getattr(dataset, "datasets", [])
    for child in children:
        yield from iter_leaf_datasets(child)
    if not children:
        yield dataset


def read_images(leaf: Any) -> list[ImageBoxes]:
    """Return a data set's annotations. Boxes count as masked only if its pipeline loads the masks."""
    with_masks = any(getattr(step, "with_mask", False) for step in leaf.pipeline.transforms)
    images = []
    for record in map(leaf.get_data_info, range(len(leaf))):
        file = Path(record["img_path"])
        with wrap_read_errors(f"the annotations of {file}"):
            rows = [
                (instance["bbox"], instance["bbox_label"], instance.get("ignore_flag"))
                for instance in record.get("instances", [])
            ]
            size = (record["width"], record["height"])
            masked = range(len(rows) if with_masks else 0)
            image = ImageBoxes.from_rows(file.stem, size, rows, file=file, masked=masked)
            images.append(image._replace(masks=_read_masks(record, image.size)) if with_masks else image)
    return images


def _read_masks(record: dict[str, Any], size: Sequence[float]) -> dict[int, Mask]:
    """A panoptic image has its masks in a file, and they cannot be edited."""
    instances = [] if "segments_info" in record else record.get("instances", [])
    masks = (None if instance.get("keypoints") else from_coco(instance.get("mask"), size) for instance in instances)
    return {row: mask for row, mask in enumerate(masks) if mask}


def write_edits(leaf: Any, edits: Sequence[EditedBoxes]) -> None:
    records = [leaf.get_data_info(index) for index in range(len(leaf))]
    # With poly2mask=False, the pipeline drops any mask that is no polygon.
    as_polygons = any(not getattr(step, "poly2mask", True) for step in leaf.pipeline.transforms)
    for record, edit in zip(records, edits, strict=True):
        if "segments_info" in record:
            record["segments_info"] = _to_segments(edit, record["segments_info"])
        record["instances"] = _to_instances(edit, record.get("instances", []))
        for row, mask in edit.masks.items():
            polygons = as_polygons and encode_segmentation(mask.decode_region(), mask[1:], Polygons([]))
            record["instances"][row]["mask"] = polygons or mask.to_coco()
    leaf.data_list = records
    if leaf.serialize_data:
        leaf.data_bytes, leaf.data_address = leaf._serialize_data()


def _to_segments(edit: EditedBoxes, segments: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Keep a panoptic image's things aligned with its instances, which get their masks from them by index.

    A removed thing's pixels become unlabelled, and an added one has none.
    """
    things = [*(segment for segment in segments if segment.get("is_thing")), {"id": -1, "is_thing": True}]
    pairs = zip(edit.source.tolist(), edit.labels.tolist(), strict=True)
    edited = [things[source] | {"category": label} for source, label in pairs]
    return edited + [segment for segment in segments if not segment.get("is_thing")]


def _to_instances(edit: EditedBoxes, originals: list[dict[str, Any]]) -> list[dict[str, Any]]:
    instances = []
    for box, label, source in zip(*(column.tolist() for column in edit[:3]), strict=True):
        x1, y1, x2, y2 = box
        original = originals[source] if source >= 0 else {"ignore_flag": 0, "mask": [[x1, y1, x2, y1, x2, y2, x1, y2]]}
        instances.append({**original, "bbox": box, "bbox_label": label})
    return instances
