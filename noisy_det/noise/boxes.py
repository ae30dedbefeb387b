"""Corrupt a detection data set, reproducibly.

Each image has a random stream for each kind of error, seeded by the seed and the image's name. So an annotation's
errors depend neither on the order of the images nor on which other kinds are enabled.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

import numpy as np

from ..data.masks.encoding import require_masks_extra
from ..data.records import Array, EditedBoxes, ImageBoxes
from ..utils.errors import UsageError
from .masks import add_mask_noise

MIN_SIDE = 1.0


class _Stream(IntEnum):
    """The random streams of an image. Each is named for its rate in :class:`BoxNoise`, and its value seeds it."""

    LABEL_NOISE = 0
    BOX_NOISE = 1
    MISSING = 2
    SPURIOUS = 3
    MASK_NOISE = 4


@dataclass(frozen=True)
class BoxNoise:
    """How to corrupt a data set. Rates are fractions. Difficult and crowd objects get no noise and are not counted.

    Attributes:
        label_noise: Exactly this fraction of the annotations gets another class.
        box_noise: A box is perturbed by up to this fraction of its width and height, then clipped to the image.
        missing: Exactly this fraction of the annotations is removed.
        spurious: This many boxes per annotation are added, at random positions and with random classes.
        box_model: ``"corners"`` moves the four coordinates independently; ``"centre_size"`` moves the centre and
            scales the sides.
        similar: Groups of class indices. If given, a wrong label stays within its group, and other classes keep theirs.
        seed: Seeds every random stream.
        loose: The probability that a box is perturbed at all.
        mask_noise: Exactly this fraction of the masks is enlarged, truncated, shifted or moved to another object. A
            spurious box then has a mask too.
    """

    label_noise: float = 0.0
    box_noise: float = 0.0
    missing: float = 0.0
    spurious: float = 0.0
    box_model: Literal["corners", "centre_size"] = "corners"
    similar: Sequence[Sequence[int]] = ()
    seed: int = 0
    loose: float = 1.0
    mask_noise: float = 0.0

    def __post_init__(self) -> None:
        for name in ("label_noise", "box_noise", "missing", "spurious", "loose", "mask_noise"):
            rate = getattr(self, name)
            if not isinstance(rate, int | float) or not 0 <= rate <= 1:
                raise UsageError(f"{name} is a fraction from 0 to 1, such as 0.4 for 40%; got {rate!r}.")
        if self.box_model not in ("corners", "centre_size"):
            raise UsageError(f"box_model must be 'corners' or 'centre_size', got {self.box_model!r}.")
        if not isinstance(self.seed, int) or self.seed < 0:
            raise UsageError(f"The noise seed must be a non-negative integer, got {self.seed!r}.")

    def apply(self, images: Sequence[ImageBoxes], num_classes: int) -> list[EditedBoxes]:
        """Return a noisy copy of each image's annotations."""
        if not images:
            return []
        if unsized := [image.name for image in images if not all(image.size)]:
            raise UsageError(f"The size of the image {unsized[0]} is given as 0, and its file cannot be read.")
        keys = _hash_names([image.name for image in images])
        confusions = self._list_confusions(num_classes)
        is_confusable = np.array([len(classes) > 0 for classes in confusions])
        counted = [~image.is_ignored for image in images]
        confusable = [~image.is_ignored & is_confusable[image.labels] for image in images]
        relabelled = self._select_annotations(_Stream.LABEL_NOISE, keys, counted, confusable)
        removed = self._select_annotations(_Stream.MISSING, keys, counted, counted)
        templates = self._select_annotations(_Stream.SPURIOUS, keys, counted, counted)

        edits = []
        for index, (image, key) in enumerate(zip(images, keys, strict=True)):
            kept_rows = np.flatnonzero(~removed[index])
            boxes = self._perturb_boxes(image, key)[kept_rows]
            labels = self._flip_labels(image.labels, relabelled[index], confusions, key)[kept_rows]
            new_boxes, new_labels = self._draw_spurious_boxes(image, templates[index], num_classes, key)
            source = np.concatenate([kept_rows, np.full(len(new_labels), -1)])
            edits.append(EditedBoxes(np.concatenate([boxes, new_boxes]), np.concatenate([labels, new_labels]), source))
        return self._damage_masks(images, keys, edits, templates) if self.mask_noise else edits

    def _create_rng(self, key: int, stream: _Stream, for_selection: bool = False) -> np.random.Generator:
        return np.random.default_rng([self.seed, key, int(stream), int(for_selection)])

    def _list_confusions(self, num_classes: int) -> list[list[int]]:
        """List for each class the classes that it may be changed to."""
        groups = self.similar or [range(num_classes)]
        return [
            sorted({other for group in groups if label in group for other in group} - {label})
            for label in range(num_classes)
        ]

    def _select_annotations(
        self, stream: _Stream, keys: list[int], counted: list[Array], eligible: list[Array]
    ) -> list[Array]:
        """Mark ``eligible`` annotations of each image, as many in all as the stream's rate of the ``counted`` ones."""
        name = stream.name.lower()
        total_count = sum(int(flags.sum()) for flags in counted)
        eligible_count = sum(int(flags.sum()) for flags in eligible)
        selected_count = round(getattr(self, name) * total_count)
        if selected_count > eligible_count:
            condition = "are not removed" if stream is _Stream.MASK_NOISE else "have another class to change to"
            raise UsageError(
                f"{name}={getattr(self, name)} asks for {selected_count} of {total_count} annotations to change, "
                f"but only {eligible_count} {condition}."
            )
        is_selected = np.zeros(sum(map(len, eligible)), bool)
        if selected_count:
            priorities = [
                self._create_rng(key, stream, for_selection=True).random(len(flags)) + ~flags
                for key, flags in zip(keys, eligible, strict=True)
            ]
            is_selected[np.concatenate(priorities).argsort()[:selected_count]] = True
        return np.split(is_selected, np.cumsum([len(flags) for flags in eligible])[:-1])

    def _flip_labels(self, labels: Array, is_selected: Array, confusions: list[list[int]], key: int) -> Array:
        labels = labels.copy()
        if is_selected.any():
            draws = self._create_rng(key, _Stream.LABEL_NOISE).random(len(labels))
            for row in np.flatnonzero(is_selected):
                options = confusions[labels[row]]
                labels[row] = options[int(draws[row] * len(options))]
        return labels

    def _perturb_boxes(self, image: ImageBoxes, key: int) -> Array:
        if not self.box_noise:
            return image.boxes
        shifts = self._create_rng(key, _Stream.BOX_NOISE).uniform(-self.box_noise, self.box_noise, image.boxes.shape)
        if self.box_model == "centre_size":
            centre_shifts, side_changes = np.hsplit(shifts, 2)
            shifts = np.hstack([centre_shifts - side_changes / 2, centre_shifts + side_changes / 2])
        moved = image.boxes + shifts * np.tile(image.boxes[:, 2:] - image.boxes[:, :2], 2)
        # From a rate of 0.5, corners may cross. A box on the border may be clipped to zero size.
        low = np.minimum(moved[:, :2], moved[:, 2:]).clip(0, np.subtract(image.size, MIN_SIDE))
        high = np.maximum(moved[:, :2], moved[:, 2:]).clip(low + MIN_SIDE, image.size)
        draws = self._create_rng(key, _Stream.BOX_NOISE, for_selection=True).random(len(moved))
        is_unchanged = image.is_ignored | (draws >= self.loose)
        return np.where(is_unchanged[:, None], image.boxes, np.hstack([low, high]))

    def _draw_spurious_boxes(
        self, image: ImageBoxes, is_template: Array, num_classes: int, key: int
    ) -> tuple[Array, Array]:
        """Return a box and a label for each template. The box has its size, so that size does not identify it."""
        if not is_template.any():
            return image.boxes[:0], image.labels[:0]
        rng = self._create_rng(key, _Stream.SPURIOUS)
        sides = (image.boxes[is_template, 2:] - image.boxes[is_template, :2]).clip(MIN_SIDE, image.size)
        corners = rng.random(sides.shape) * (image.size - sides)
        return np.hstack([corners, corners + sides]), rng.integers(num_classes, size=len(sides))

    def _damage_masks(
        self, images: Sequence[ImageBoxes], keys: list[int], edits: list[EditedBoxes], templates: list[Array]
    ) -> list[EditedBoxes]:
        require_masks_extra("damage masks")
        counted = [~image.is_ignored & np.isin(np.arange(len(image.labels)), list(image.masks)) for image in images]
        if not any(flags.any() for flags in counted):
            raise UsageError("mask_noise needs masks or polygons, and the data set has none that can be written.")
        kept = [flags & np.isin(np.arange(len(flags)), edit.source) for flags, edit in zip(counted, edits, strict=True)]
        selected = self._select_annotations(_Stream.MASK_NOISE, keys, counted, kept)
        rngs = (self._create_rng(key, _Stream.MASK_NOISE) for key in keys)
        return list(map(add_mask_noise, images, edits, selected, templates, rngs))


def _hash_names(names: Sequence[str]) -> list[int]:
    """Return a 64-bit key for each image name. Images that have the same name get different keys."""
    counts: Counter[str] = Counter()
    keys = []
    for name in names:
        keys.append(int.from_bytes(hashlib.sha256(f"{name}/{counts[name]}".encode()).digest()[:8], "big"))
        counts[name] += 1
    return keys
