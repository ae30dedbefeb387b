"""Find the subject of a decision in the reviewed data set, its corrected copy, or a later version of either."""

import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from pathlib import PurePosixPath
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from ...data import Dataset
from ...data.box_ops import BOX_EQUALITY_TOLERANCE, are_boxes_equal, compute_iou
from ...data.masks.encoding import Runs, try_decode_mask
from ...data.records import DETECTION, Array, ImageBoxes
from ..findings import GEOMETRY_KINDS, MISSING, SPURIOUS, WRONG_CLASS
from .decisions import DELETE, Box, Decision, Given, as_box

ABSENT = -1  # The row of an object that has no annotation.
ROUNDING_TOLERANCE = 1.0  # Pixels by which a format may round a box.
SAME_OBJECT_IOU = 0.5
SAME_MASK_IOU = 0.95
SHARED_DIGEST_SUFFIX = "-shared"


class MatchError(LookupError):
    """The subject of a decision cannot be found. The message gives the reason."""


def compute_duplicate_ranks(image: ImageBoxes) -> Array:
    """Return ``(N, 3)``: the ``duplicate_rank``, ``duplicate_count`` and ``overlap_count`` of :class:`Given`."""
    boxes = image.boxes[:, None]
    is_duplicate = are_boxes_equal(boxes, image.boxes) & (image.labels[:, None] == image.labels)
    overlap_counts = (compute_iou(boxes, image.boxes) > SAME_OBJECT_IOU).sum(1) - 1
    return np.column_stack([np.tril(is_duplicate, -1).sum(1), is_duplicate.sum(1), overlap_counts])


def describe_annotations(image: ImageBoxes, classes: Sequence[str]) -> list[Given]:
    rows = zip(image.labels.tolist(), image.boxes.tolist(), compute_duplicate_ranks(image).tolist(), strict=True)
    return [Given(classes[label], as_box(box), *counts) for label, box, counts in rows]


class ImageIndex:
    """Looks up a data set's images by content and by name."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.names = dataset.names
        self._digests: dict[int, str] = {}
        self._digests_by_length: dict[str, dict[str, list[int]]] = {}

    def get_digest(self, index: int) -> str:
        """Return an image's byte length and checksum. With the length, a search need not read most files."""
        if index not in self._digests:
            image = self.dataset.images[index]
            digest = ""
            if length := _get_byte_length(image):
                content = image.file.read_bytes() if image.pixels is None else image.pixels.tobytes()
                digest = f"{length}-{zlib.crc32(content):08x}"
            self._digests[index] = digest
        return self._digests[index]

    def get_key(self, index: int) -> str:
        """Return the digest, with a suffix if a duplicate shares it: removing one image must not remove the other."""
        digest = self.get_digest(index)
        return digest + SHARED_DIGEST_SUFFIX if len(self._find_by_digest(digest)) > 1 else digest

    def find_images(self, name: str, key: str = "", classes: Collection[str] = ()) -> list[int]:
        """Return the best matches. ``classes`` are the class directories that the file may have been moved to."""
        candidates = [self.find_by_name(name), *map(self.find_by_name, self._list_moved_names(name, classes))]
        for indices in candidates if key else ():
            if unchanged := [index for index in indices if self.has_content(index, key)]:
                return unchanged
        return self._find_by_digest(key) or next(filter(None, candidates), [])

    def has_content(self, index: int, key: str) -> bool:
        return self.get_digest(index) == key.removesuffix(SHARED_DIGEST_SUFFIX)

    def find_by_name(self, name: str) -> list[int]:
        """Match by the end of the path: names are relative to the images' common directory, which can change."""
        path = PurePosixPath(normalize("NFC", name).replace("\\", "/"))
        if exact := self._indices_by_name.get(str(path)):
            return exact
        for file_name, ignore_suffix in ((path.name, False), (path.name, True), (path.stem, True)):
            expected_parts = path.with_name(file_name).parts if file_name else ()
            matches = [
                index
                for index, image_path in self._paths_by_stem.get(file_name if ignore_suffix else path.stem, [])
                if _has_same_ending(expected_parts, image_path.with_suffix("") if ignore_suffix else image_path)
            ]
            if matches:
                return matches
        return []

    def get_directory_class(self, name: str) -> str | None:
        """Return the class that an image's path names, in classification."""
        directories = PurePosixPath(name).parts[:-1] if self.dataset.task != DETECTION else ()
        return next((part for part in directories if part in self.dataset.classes), None)

    def _list_moved_names(self, name: str, classes: Collection[str]) -> list[str]:
        """A file that moves to a class directory where its name is taken gets its old class as a prefix."""
        if not (classes and (old_class := self.get_directory_class(name))):
            return []
        paths = [PurePosixPath(f"/{name}".replace(f"/{old_class}/", f"/{label}/", 1)[1:]) for label in sorted(classes)]
        return [*(str(path.with_name(f"{old_class}_{path.name}")) for path in paths), *map(str, paths)]

    def _find_by_digest(self, digest: str) -> list[int]:
        if not digest:
            return []
        length = digest.partition("-")[0]
        if length not in self._digests_by_length:
            indices = self._indices_by_length.get(length, [])
            self._digests_by_length[length] = group_by_key((self.get_digest(index), index) for index in indices)
        return self._digests_by_length[length].get(digest, [])

    @cached_property
    def _indices_by_length(self) -> dict[str, list[int]]:
        return group_by_key((str(_get_byte_length(image)), index) for index, image in enumerate(self.dataset.images))

    @cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        return group_by_key((normalize("NFC", name), index) for index, name in enumerate(self.names))

    @cached_property
    def _paths_by_stem(self) -> dict[str, list[tuple[int, PurePosixPath]]]:
        pairs = zip(self.dataset.images, self.names, strict=True)
        texts = (image.file.absolute().as_posix() if image.file.name else name for image, name in pairs)
        paths = (PurePosixPath(normalize("NFC", text)) for text in texts)
        return group_by_key((path.stem, (index, path)) for index, path in enumerate(paths))


class EditHistory(NamedTuple):
    """All that an annotation may have become in a corrected copy, by the model's edits or by reviewers'."""

    labels: Collection[str]
    boxes: Sequence[Box]
    is_deleted: bool

    @classmethod
    def from_decisions(cls, decisions: Sequence[Decision]) -> "EditHistory":
        edits = [proposal for decision in decisions for proposal in decision.proposals if proposal.applied]
        labels = [decision.label for decision in decisions]
        labels += [edit.label for edit in edits if edit.kind in (WRONG_CLASS, MISSING)]
        boxes = [decision.box for decision in decisions]
        boxes += [edit.box for edit in edits if edit.kind in (*GEOMETRY_KINDS, MISSING)]
        boxes += [compute_mask_box(decision.mask, decision.size) for decision in decisions if decision.mask]
        is_deleted = any(decision.answer == DELETE for decision in decisions)
        is_deleted |= any(edit.kind == SPURIOUS for edit in edits)
        return cls(set(filter(None, labels)), list(filter(None, boxes)), is_deleted)


def find_annotation(image: ImageBoxes, class_names: Array, given: Given, history: EditHistory) -> int:
    """Return the annotation's row, or ``ABSENT`` if it has been deleted. ``class_names`` has each row's class."""
    given_distances = _compute_edge_distances(image, [given.box])
    has_given_box = given_distances < BOX_EQUALITY_TOLERANCE
    has_edited_class = np.isin(class_names, list(history.labels))
    is_relabelled = has_given_box & has_edited_class
    if given.label is None:
        if len(set(class_names[has_given_box & ~has_edited_class])) > 1 and not is_relabelled.any():
            raise MatchError("several classes share its box, and a file of format 1 does not say which was meant")
        has_given_class = ~has_edited_class & ~is_relabelled.any()
    else:
        has_given_class = class_names == given.label
    unchanged_rows = np.flatnonzero(has_given_box & has_given_class)
    if len(unchanged_rows) >= max(given.duplicate_count, 1):
        # Without a recorded rank, the last duplicate is meant: it is the one that the model proposes to delete.
        return int(unchanged_rows[min(given.duplicate_rank, len(unchanged_rows) - 1) if given.duplicate_count else -1])

    has_known_class = has_given_class | has_edited_class
    is_moved = (_compute_edge_distances(image, history.boxes) <= ROUNDING_TOLERANCE) & ~has_given_box & has_known_class
    overlap_count = (compute_iou(given.box, image.boxes) > SAME_OBJECT_IOU).sum()
    has_fewer_overlaps = overlap_count <= given.overlap_count or not given.duplicate_count
    if history.is_deleted and has_fewer_overlaps and not is_moved.any():
        return ABSENT
    for is_candidate in (is_moved | is_relabelled, (given_distances <= ROUNDING_TOLERANCE) & has_known_class):
        if is_candidate.any():
            distances = _compute_edge_distances(image, [given.box, *history.boxes])
            return int(np.where(is_candidate, distances, np.inf).argmin())
    raise MatchError("the annotation has changed")


def find_object(image: ImageBoxes, class_names: Array, history: EditHistory) -> int:
    """Return the row at which a missing object has been added, or ``ABSENT``."""
    has_class = np.isin(class_names, list(history.labels))
    distances = np.where(has_class, _compute_edge_distances(image, history.boxes), np.inf)
    return int(distances.argmin()) if (distances <= ROUNDING_TOLERANCE).any() else ABSENT


def compute_mask_box(mask: Runs, size: Sequence[float]) -> Box | None:
    region = try_decode_mask(mask, size)
    return region and as_box(region.box)


def has_mask(image: ImageBoxes, row: int, mask: Runs) -> bool:
    """Tell whether an annotation has ``mask`` already, up to the precision of polygons."""
    current = try_decode_mask(image.masks[row], image.size) if image.masks.get(row) else None
    expected = try_decode_mask(mask, image.size)
    return bool(
        current
        and expected
        and current.matches_box(image.boxes[row])
        and current.compute_iou(expected) >= SAME_MASK_IOU
    )


def group_by_key(pairs: Iterable[tuple]) -> dict:
    """Return the values of ``(key, value)`` pairs as one list for each key."""
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return dict(groups)


def _compute_edge_distances(image: ImageBoxes, boxes: Sequence[Box]) -> Array:
    """Return each annotation's largest edge distance, in pixels, to the nearest of ``boxes``."""
    return np.abs(image.boxes[:, None] - np.reshape(boxes, (-1, 4))).max(2).min(1, initial=np.inf)


def _has_same_ending(parts: Sequence[str], path: PurePosixPath) -> bool:
    return all(first == second for first, second in zip(parts[::-1], path.parts[::-1], strict=False))


def _get_byte_length(image: ImageBoxes) -> int:
    if image.pixels is not None:
        return image.pixels.nbytes
    return image.file.stat().st_size if image.file.is_file() else 0
