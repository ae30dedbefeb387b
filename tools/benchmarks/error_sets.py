"""The public data sets that errors are counted on, each as given annotations and an answer key."""

import json
from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import faults
import numpy as np
import record

from noisy_det import data
from noisy_det.data.records import ImageBoxes

SETS = "voc", "aerial", "steel", "bccd"
REAL_SETS = "kitti", "nwpu", "bccd", "voc"
DIRECTORIES = {"voc": "VOCdevkit/VOC2007", "aerial": "aerial-cars", "steel": "steel"}
IMAGE_COUNTS = {"voc": 600, "bccd": 120}
TITLES = {"voc": "VOC", "aerial": "aerial-cars", "steel": "steel", "bccd": "BCCD", "kitti": "KITTI", "nwpu": "NWPU"}
SMALL_SET_IMAGE_COUNT = 60
BCCD_IMAGE_SIZE = 640, 480


class Trial(NamedTuple):
    """The input of a run, its answer key, and the number of faults that were injected into it."""

    classes: list[str]
    truth: list[ImageBoxes]
    given: list[ImageBoxes]
    faults: int


def load_trial(root: Path, name: str) -> Trial:
    """Build ``SET`` with injected faults, ``SET_few`` likewise, ``SET_clean`` with none, or the pair ``SET_real``."""
    source, _, variant = name.partition("_")
    if variant == "real":
        return _read_pair(root, source)
    classes, truth = _read_truth(root, source)
    truth = truth[: IMAGE_COUNTS.get(source)]
    if variant == "clean":
        return Trial(classes, truth, truth, 0)
    if variant == "few":
        truth = [truth[index] for index in np.linspace(0, len(truth) - 1, SMALL_SET_IMAGE_COUNT).astype(int)]
    return Trial(classes, truth, *faults.inject_faults(truth, seed=0))


def _read_truth(root: Path, source: str) -> tuple[list[str], list[ImageBoxes]]:
    if source == "bccd":
        return _read_relabelled_bccd(root)
    dataset = data.load(root / DIRECTORIES[source])
    return dataset.classes, dataset.images


def _read_relabelled_bccd(root: Path) -> tuple[list[str], list[ImageBoxes]]:
    images = []
    for path in sorted((root / "bccd-relabelled/labels").glob("*.txt")):
        labels, centres, sides = np.hsplit(np.loadtxt(path, ndmin=2), [1, 3])
        boxes = np.hstack([centres - sides / 2, centres + sides / 2]) * np.tile(BCCD_IMAGE_SIZE, 2)
        rows = [(box, int(label), False) for box, label in zip(boxes, labels.ravel(), strict=True)]
        file = root / f"bccd/JPEGImages/{path.stem}.jpg"
        images.append(ImageBoxes.from_rows(path.stem, BCCD_IMAGE_SIZE, rows, file=file))
    return (root / "bccd-relabelled/classes.txt").read_text().split(), images


def _read_pair(root: Path, source: str) -> Trial:
    """Read two real labellings of the same images. The first is the input, and the second is the key."""
    if source == "bccd":
        return _read_bccd_pair(root)
    if source == "voc":
        return _read_voc_pair(root)
    given = data.load(root / f"{source}-pair/given.json")
    return Trial(given.classes, data.load(root / f"{source}-pair/reference.json").images, given.images, 0)


def _read_bccd_pair(root: Path) -> Trial:
    classes, truth = _read_relabelled_bccd(root)
    original = data.load(root / "bccd", "all")
    images_by_name = {image.name: image for image in original.images}
    label_map = np.array([classes.index(name) for name in original.classes])
    given = [_clear_ignored(images_by_name[image.name]) for image in truth]
    return Trial(classes, truth, [image._replace(labels=label_map[image.labels]) for image in given], 0)


def _read_voc_pair(root: Path) -> Trial:
    """The input lacks VOC's difficult objects, and the key has them."""
    classes, images = _read_truth(root, "voc")
    images = images[: IMAGE_COUNTS["voc"]]
    given = [
        image._replace(**{name: getattr(image, name)[~image.is_ignored] for name in ("boxes", "labels", "is_ignored")})
        for image in images
    ]
    return Trial(classes, list(map(_clear_ignored, images)), given, 0)


def _clear_ignored(image: ImageBoxes) -> ImageBoxes:
    return image._replace(is_ignored=np.zeros_like(image.is_ignored))


def write_coco(path: Path, classes: list[str], images: list[ImageBoxes]) -> None:
    """Number images from 0, and annotations from 1 through the whole set."""
    rows = [
        (image_id, *row)
        for image_id, image in enumerate(images)
        for row in zip(image.boxes, image.labels, image.is_ignored, strict=True)
    ]
    content = {
        "categories": [{"id": label, "name": name} for label, name in enumerate(classes)],
        "images": [
            {"id": image_id, "file_name": image.file.name, "width": int(image.size[0]), "height": int(image.size[1])}
            for image_id, image in enumerate(images)
        ],
        "annotations": [
            {
                "id": annotation_id,
                "image_id": image_id,
                "category_id": int(label),
                "bbox": [*box[:2], *(box[2:] - box[:2])],
                "iscrowd": int(is_ignored),
            }
            for annotation_id, (image_id, box, label, is_ignored) in enumerate(rows, 1)
        ],
    }
    path.write_text(json.dumps(content))


def add_trial_arguments(parser: ArgumentParser, names: Sequence[str]) -> None:
    parser.add_argument("names", nargs="*", default=names, help=f"out of {', '.join(names)} (default: all)")
    parser.add_argument("--data", type=lambda path: Path(path).resolve(), default="data", help="holds the data sets")
    parser.add_argument("--work-dir", type=record.create_work_directory, default="work_dirs/errors")
