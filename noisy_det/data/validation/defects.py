"""Defects that are detected without a model."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from ..box_ops import compute_iou
from ..io.images import Header
from ..records import Array, ImageBoxes, concatenate_annotations

# Defects of an image, which exclude it from correction.
MISSING_IMAGE = "missing image"
UNREADABLE = "unreadable image"
WRONG_SIZE = "wrong image size"
AMBIGUOUS_ROTATION = "ambiguous rotation tag"
IMPLAUSIBLE_UNITS = "implausible units"
UNUSABLE = (MISSING_IMAGE, UNREADABLE, WRONG_SIZE, AMBIGUOUS_ROTATION, IMPLAUSIBLE_UNITS)

# Defects of a box.
ZERO_AREA = "zero-area box"
OUTSIDE = "box outside its image"
DUPLICATE = "duplicate box"
REVERSED = "reversed corners"
ONE_PIXEL = "one-pixel box"
TWO_CLASSES = "two classes on one box"
NEAR_IDENTICAL = "near-identical boxes"

# Defects of files, splits and classes.
BAD_FILE = "unreadable annotation file"
BAD_ROW = "unreadable annotation"
UNCLOSED_QUOTE = "unclosed quote"
MIXED_ROWS = "box and polygon rows in one file"
REPEATED_ID = "repeated id"
UNUSED_FILE = "label file that no image uses"
SHARED_FILE = "label file that two images share"
UNREAD_IMAGE = "image not read"
REPEATED_IMAGE = "image annotated twice"
NO_LABELS = "split with no labels"
SPLIT_NOT_FOUND = "split not found"
NO_SPLIT = "image in no split"
IN_TWO_SPLITS = "image in two splits"
LOOKALIKE_CLASSES = "class names that look alike"

BOUNDARY_TOLERANCE = 1.0  # Tools disagree on whether pixels count from 0 or 1.
NEAR_IDENTICAL_IOU = 0.95


class Defect(NamedTuple):
    """A defect of an annotation (``row`` of ``image``), of an image, or of a file that ``where`` names."""

    kind: str
    image: int = -1
    row: int = -1
    where: str = ""


def is_orientation_ambiguous(header: Header) -> bool:
    """Return whether boxes could refer to the stored or to the rotated image, since both have the same size."""
    return header.orientation > 1 and header.stored == header.upright


def find_box_defects(
    images: Sequence[ImageBoxes], have_same_attributes: Callable[[int, int, int], bool], inclusive: bool = False
) -> list[Defect]:
    """List the defects of boxes.

    Args:
        images: The data set.
        have_same_attributes: Takes an image index and two rows, and says whether they agree beyond box and class.
        inclusive: Whether both corners are inside the box, as in VOC, so that equal corners span a pixel.
    """
    image_indices, boxes, labels = concatenate_annotations(images)
    rows = np.arange(len(boxes)) - np.searchsorted(image_indices, image_indices)
    sides = boxes[:, 2:] - boxes[:, :2]
    limits = np.tile(np.array([image.size for image in images], float), 2)[image_indices]
    kinds = np.full(len(boxes), "", object)
    kinds[((boxes < -BOUNDARY_TOLERANCE) | (boxes > limits + BOUNDARY_TOLERANCE)).any(1) & limits.all(1)] = OUTSIDE
    for first, second in _find_near_identical_pairs(image_indices, boxes):
        is_equal = labels[first] == labels[second] and (boxes[first] == boxes[second]).all()
        if is_equal and have_same_attributes(image_indices[first], rows[first], rows[second]):
            kinds[second] = DUPLICATE
        elif kinds[second] != DUPLICATE:
            kinds[second] = NEAR_IDENTICAL if labels[first] == labels[second] else TWO_CLASSES
    kinds[(sides < 0).any(1)] = REVERSED
    kinds[(sides == 0).all(1) if inclusive else (sides == 0).any(1)] = ONE_PIXEL if inclusive else ZERO_AREA
    return [Defect(kinds[index], int(image_indices[index]), int(rows[index])) for index in np.flatnonzero(kinds != "")]


def find_similar_class_names(classes: Sequence[str]) -> Iterator[Defect]:
    first_spellings: dict[str, str] = {}
    for name in classes:
        # The case of a single letter may be the class, as in character recognition.
        key = normalize("NFKC", name).casefold().rstrip(".") if len(name) > 2 else name
        if (first_spelling := first_spellings.setdefault(key, name)) != name:
            yield Defect(LOOKALIKE_CLASSES, where=f"'{first_spelling}' and '{name}'")


def _find_near_identical_pairs(image_indices: Array, boxes: Array) -> Iterator[tuple[int, int]]:
    """Yield the pairs of boxes in one image that nearly coincide. Sorted by left edge, such boxes are neighbours."""
    left, _, right, _ = boxes.T
    order = np.lexsort((left, image_indices))
    max_left = left + (1 - NEAR_IDENTICAL_IOU) * (right - left).clip(0)
    positions: Array = np.arange(len(order))
    for gap in range(1, len(order)):
        positions = positions[positions + gap < len(order)]
        pairs = order[np.stack([positions, positions + gap])]
        first, second = pairs
        is_candidate = (image_indices[first] == image_indices[second]) & (left[second] <= max_left[first])
        if not is_candidate.any():
            return
        positions = positions[is_candidate]
        pairs = pairs[:, is_candidate]
        first_boxes, second_boxes = boxes[pairs]
        is_near = compute_iou(first_boxes, second_boxes) >= NEAR_IDENTICAL_IOU
        yield from map(tuple, np.sort(pairs[:, is_near], 0).T.tolist())
