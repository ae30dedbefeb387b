"""The in-memory form of a detection data set. Boxes are x1, y1, x2, y2 in pixels, counted from 0."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .io.images import convert_to_rgb, decode_image, read_image_size
from .masks.encoding import Array as Array
from .masks.encoding import Mask, Region, Runs, try_decode_mask

DETECTION = "detection"
CLASSIFICATION = "classification"
NEW_ROW = -1


class ImageBoxes(NamedTuple):
    """One image's N annotations.

    Attributes:
        name: The image's file name, without directory and extension.
        size: Width and height, or zeros if neither the annotations nor the image file give them.
        boxes: ``(N, 4)``.
        labels: ``(N,)`` class indices.
        is_ignored: ``(N,)`` true for objects that are not evaluated: difficult, crowd and locked ones.
        file: The expected path of the image, or of the LabelMe file that embeds it.
        ids: Each annotation's id, in formats that have them.
        masked: The rows whose box depends on a mask, a polygon, key points or a rotation.
        locked: Whether nothing in the image may be edited, as when it has a mask file.
        split: The name of its split, if the data set has any.
        pixels: The image itself, where it has no file.
        masks: The masks of the ``masked`` rows that depend only on a writable mask.
        locked_rows: The ignored rows that are never edited, such as ellipses and shapes that their tool has locked.
        ignored_regions: The boxes of shapes that have no class and therefore no row. No object is added on one.
        excluded_labels: The classes that must not be added: verified absent, or not exhaustively labelled.
        valid_labels: By row, or ``NEW_ROW`` for an added object, the only classes that the format's tool accepts.
        scores: ``(N,)`` the confidence of the model that made each annotation, or NaN. ``None`` if no row has one.
    """

    name: str
    size: tuple[float, float]
    boxes: Array
    labels: Array
    is_ignored: Array
    file: Path = Path()
    ids: Sequence[str] = ()
    masked: Sequence[int] = ()
    locked: bool = False
    split: str = ""
    pixels: Array | None = None
    masks: Mapping[int, Mask] = {}
    locked_rows: Sequence[int] = ()
    ignored_regions: Sequence[Sequence[float]] = ()
    excluded_labels: Collection[int] = ()
    valid_labels: Mapping[int, Collection[int]] = {}
    scores: Array | None = None

    @classmethod
    def from_rows(
        cls, name: str, size: Sequence[Any], rows: Sequence[tuple[Any, int, Any]], **fields: Any
    ) -> "ImageBoxes":
        """Build from ``(box, label, is_ignored)`` rows. Raises ``ValueError`` for a bad size or box."""
        width, height = (float(side or 0) for side in size)
        if not (width and height):
            width, height = read_image_size(fields.get("file", Path())) or (0, 0)
        if not (0 <= width < math.inf and 0 <= height < math.inf):
            raise ValueError(f"the image's size is given as {width:g} x {height:g}")
        boxes = np.array([box for box, _, _ in rows], float).reshape(len(rows), 4)
        if not np.isfinite(boxes).all():
            raise ValueError("a box has a coordinate that is not a finite number")
        labels = np.array([label for _, label, _ in rows], int)
        is_ignored = np.array([flag for _, _, flag in rows], bool)
        return cls(name, (width, height), boxes, labels, is_ignored, **fields)

    def read_pixels(self) -> Array:
        """Return the image as ``(H, W, 3)`` RGB bytes, in the orientation of its boxes."""
        return decode_image(self.file, self.size) if self.pixels is None else convert_to_rgb(self.pixels)

    def apply_edit(self, edit: "EditedBoxes") -> "ImageBoxes":
        rows = edit.source.tolist()
        return self._replace(
            boxes=edit.boxes,
            labels=edit.labels,
            is_ignored=np.append(self.is_ignored, False)[edit.source],
            ids=[self.get_annotation_id(row) for row in rows] if self.ids else (),
            masked=[index for index, row in enumerate(rows) if row in self.masked or index in edit.masks],
            masks={**{index: self.masks[row] for index, row in enumerate(rows) if row in self.masks}, **edit.masks},
            locked_rows=[index for index, row in enumerate(rows) if row in self.locked_rows],
            valid_labels={
                index: self.valid_labels[row]
                for index, row in [*enumerate(rows), (NEW_ROW, NEW_ROW)]
                if row in self.valid_labels
            },
            scores=None if self.scores is None else np.append(self.scores, np.nan)[edit.source],
        )

    def decode_masks(self) -> dict[int, Region]:
        """Return the pixels of the masks that can be read, by row."""
        regions = {row: try_decode_mask(mask, self.size) for row, mask in self.masks.items()}
        return {row: region for row, region in regions.items() if region}

    def get_annotation_id(self, row: int) -> str:
        """Return an annotation's id, or in a format without ids its position in the image, counted from 1."""
        return "" if row < 0 else self.ids[row] if self.ids else str(row + 1)


class EditedBoxes(NamedTuple):
    """An image's new annotations, with the row of :class:`ImageBoxes` that each came from, or -1 for an added one.

    ``masks`` are the new masks, by index into these arrays.
    """

    boxes: Array
    labels: Array
    source: Array
    masks: Mapping[int, Runs] = {}


def make_classification_record(name: str, file: Path, label: int | None) -> ImageBoxes:
    """A classified image has one annotation, the unit square, so that findings and edits work as they do for boxes."""
    if label is None:
        return ImageBoxes.from_rows(name, (1, 1), [], file=file)
    return ImageBoxes(name, (1.0, 1.0), np.array([[0.0, 0, 1, 1]]), np.array([label]), np.array([False]), file)


def concatenate_annotations(images: Sequence[ImageBoxes]) -> tuple[Array, Array, Array]:
    """Return the image index, box and label of all annotations."""
    image_indices = np.arange(len(images)).repeat([len(image.labels) for image in images])
    boxes = np.concatenate([image.boxes for image in images])
    return image_indices, boxes, np.concatenate([image.labels for image in images])


def find_classes_with_masks(images: Sequence[ImageBoxes]) -> set[int]:
    """Return the classes whose new objects get a mask: most of theirs have one, and nothing else such as key points."""
    counts = np.bincount(np.concatenate([image.labels for image in images]))
    with_masks = np.concatenate([image.labels[list(image.masks)] for image in images])
    return set(np.flatnonzero(2 * np.bincount(with_masks, minlength=len(counts)) > counts).tolist())
