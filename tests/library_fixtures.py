"""A small data set for the adapters' tests, and imports of optional libraries with their network access disabled."""

import os
import tempfile

import numpy as np
import pytest
from reviews import CAT, CLASSES, DOG, FREE, LEFT, RIGHT, TIGHT, TRUCK, write_image

from noisy_det.audit.audit import Audit
from noisy_det.audit.findings import Finding
from noisy_det.data import load
from noisy_det.data.adapters.base import Corrections
from noisy_det.data.masks.encoding import Region
from noisy_det.data.records import EditedBoxes
from noisy_det.data.results.estimates import Estimates

WIDTH = 120
HEIGHT = 90
GIVEN = [[(TRUCK, LEFT), (DOG, RIGHT)], [(TRUCK, LEFT), (DOG, RIGHT)], [], [(CAT, LEFT), (DOG, RIGHT)]]
CORRECTED = [[(CAT, LEFT)], [(TRUCK, TIGHT), (DOG, RIGHT), (DOG, FREE)], [(CAT, FREE)], GIVEN[3]]
OFFLINE_ENVIRONMENT = {
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "FIFTYONE_DO_NOT_TRACK": "true",
    "FIFTYONE_SHOW_PROGRESS_BARS": "false",
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_CONFIG_DIR": tempfile.gettempdir(),
}


def import_library(name):
    """Skip the test if the library is absent, unless ``make test-libraries`` requires it."""
    os.environ.update(OFFLINE_ENVIRONMENT)
    return __import__(name) if os.environ.get("REQUIRE_LIBRARIES") else pytest.importorskip(name)


def write_images(directory):
    files = [directory / f"{index}.png" for index in range(len(GIVEN))]
    for seed, file in enumerate(files):
        write_image(file, seed)
    return list(map(str, files))


def create_audit(dataset, findings=(), **fields):
    whole = dataset.with_others()
    return Audit(whole, Estimates.unjudged(whole.images), list(findings), **fields)


def create_box_audit(dataset, **fields):
    """Return an audit with every kind of edit, which turns ``GIVEN`` into ``CORRECTED``."""
    cat, dog, truck = (dataset.classes.index(CLASSES[label]) for label in (CAT, DOG, TRUCK))
    findings = [
        Finding("wrong class", 0, 0, 0.95, LEFT, cat, True),
        Finding("spurious", 0, 1, 0.94, RIGHT, dog, True),
        Finding("loose box", 1, 0, 0.93, TIGHT, truck, True),
        Finding("missing", 1, -1, 0.92, FREE, dog, True),
        Finding("missing", 2, -1, 0.91, FREE, cat, True),
        Finding("wrong class", 3, 1, 0.4, RIGHT, cat, False),
    ]
    return create_audit(dataset, findings, **fields)


def export_without_images(dataset, removed, **fields):
    return dataset.reader.export(Corrections({}, removed, **fields))


def draw_mask(box):
    """Return a mask that has ``box`` but does not fill it."""
    x1, y1, x2, y2 = box
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[y1:y2, x1:x2] = True
    mask[y1 : y1 + 8, x1 : x1 + 8] = False
    return mask


def export_with_new_masks(dataset):
    """In the first image, redraw the first object as ``TIGHT``, keep the second, and add one at ``FREE``."""
    labels = dataset.images[0].labels[[0, 1, 1]]
    masks = {
        row: Region.from_pixels(draw_mask(box)).encode_rle((WIDTH, HEIGHT)) for row, box in ((0, TIGHT), (2, FREE))
    }
    edit = EditedBoxes(np.array([TIGHT, RIGHT, FREE], float), labels, np.array([0, 1, -1]), masks)
    return dataset.reader.export(Corrections({0: edit}))


def list_masks(source):
    regions = load(source).images[0].decode_masks().values()
    return [region.read_window((0, 0, WIDTH, HEIGHT)) for region in regions]


def list_objects(source, **options):
    """Return each image's annotations in the form of ``GIVEN``."""
    dataset = load(source, "all", **options)
    return [
        [
            (CLASSES.index(dataset.classes[label]), tuple(box))
            for label, box in zip(image.labels, image.boxes.round(3).tolist(), strict=True)
        ]
        for image in dataset.images
    ]
