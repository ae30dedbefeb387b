"""Ask which edits of a data set are allowed, and inspect the files that edits produce."""

import json

import numpy as np

from noisy_det.audit.findings import LOOSE_BOX, MISSING, SPURIOUS, WRONG_CLASS, Finding, make_blocked_edit_predicate
from noisy_det.data.records import EditedBoxes

ALL_EDITS = {WRONG_CLASS, LOOSE_BOX, SPURIOUS}
EMPTY_AREA = [180, 80, 195, 95]


def list_allowed_edits(dataset, row, name=None, image_index=0):
    """Return the kinds of edit that a row of an image accepts. ``name`` is the new class."""
    label = dataset.classes.index(name) if name else dataset.images[image_index].labels[row]
    is_blocked = make_blocked_edit_predicate(dataset.images)
    return {kind for kind in ALL_EDITS if not is_blocked(Finding(kind, image_index, row, 1, EMPTY_AREA, label, True))}


def can_add(dataset, name, box=EMPTY_AREA, image_index=0):
    return not make_blocked_edit_predicate(dataset.images)(
        Finding(MISSING, image_index, -1, 1, box, dataset.classes.index(name), True)
    )


def make_edit(dataset, *rows):
    """Return an image's edit from ``(source row, class name, box)`` tuples."""
    sources, names, boxes = zip(*rows, strict=True) if rows else ((), (), ())
    labels = [dataset.classes.index(name) for name in names]
    return EditedBoxes(np.array(boxes, float).reshape(-1, 4), np.array(labels, int), np.array(sources, int))


def get_patched_content(dataset, edits, removed=()):
    (content,) = dataset.get_patched_files(edits, removed).values()
    return content


def get_patched_json(dataset, edits, removed=()):
    return json.loads(get_patched_content(dataset, edits, removed))


def get_class_names(dataset):
    return [[dataset.classes[label] for label in image.labels] for image in dataset.images]
