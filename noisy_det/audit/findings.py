"""Suspect annotations, and the edits that they propose."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from ..data.box_ops import compute_iou
from ..data.masks.encoding import Runs, has_masks_extra, is_box_of_mask, try_decode_mask
from ..data.records import NEW_ROW, Array, EditedBoxes, ImageBoxes, concatenate_annotations
from ..data.results.estimates import LOOSE_MASK as LOOSE_MASK
from ..data.results.estimates import Estimates
from ..data.results.evidence import NO_HABIT
from ..data.validation.defects import BOUNDARY_TOLERANCE, NEAR_IDENTICAL_IOU

WRONG_CLASS = "wrong class"
LOOSE_BOX = "loose box"
SPURIOUS = "spurious"
MISSING = "missing"
KINDS = WRONG_CLASS, LOOSE_BOX, SPURIOUS, MISSING, LOOSE_MASK
GEOMETRY_KINDS = LOOSE_BOX, LOOSE_MASK
MIN_CONFIDENCE = 0.01
SUGGESTION_CONFIDENCE = 0.4  # The confidence of a finding that is shown, but is too low to be applied.
MIN_MASK_EDIT_CONFIDENCE = 0.9  # A needless new mask loses about twice the IoU that a needed one gains.
DUPLICATE_MASK_IOU = 0.7
IGNORED_REGION_OVERLAP = 0.5


class Finding(NamedTuple):
    """One proposed edit.

    Attributes:
        kind: One of ``KINDS``.
        image: An index into the data set's images.
        row: The annotation's position in its image, or -1 for a missing one.
        confidence: The probability that the edit is an improvement.
        box: The proposed box. Only a loose box or mask and a missing object take it.
        label: The proposed class. Only a wrong class and a missing one take it.
        applied: Whether the corrected data set has the edit.
        mask: The proposed mask, whose box ``box`` is.
        habit: The description of the habit that the edit would correct, or empty. The model never applies such an edit.
    """

    kind: str
    image: int
    row: int
    confidence: float
    box: Sequence[float]
    label: int
    applied: bool
    mask: Runs | None = None
    habit: str = ""


def list_findings(
    images: Sequence[ImageBoxes],
    estimates: Estimates,
    threshold: float,
    kinds: Collection[str] = KINDS,
    calibrate: Callable[[str, Array, Array], Array] | None = None,
) -> list[Finding]:
    """List the suspects, most likely first, and apply those of the ``kinds`` that reach ``threshold`` and are safe.

    ``calibrate`` takes a kind, the proposed classes and their confidences, and returns better confidences.
    """
    findings = []
    is_blocked = make_blocked_edit_predicate(images)
    for kind, candidates in _collect_candidates(images, estimates).items():
        confidences = calibrate(kind, candidates.label, candidates.confidence) if calibrate else candidates.confidence
        rounded = candidates._replace(confidence=confidences, box=candidates.box.astype(float).round(2))
        columns = (column[confidences >= MIN_CONFIDENCE].tolist() for column in rounded)
        for confidence, index, row, box, label, is_review_only, mask, habit in zip(*columns, strict=True):
            if kind == MISSING and _repeats_ignored_region(images[index], box):
                continue
            finding = Finding(kind, index, row, round(confidence, 4), box, label, False, mask, habit)
            is_selected = confidence >= threshold and kind in kinds and not (is_review_only or habit)
            is_applied = is_selected and not (is_blocked(finding) or _adds_in_ignored_region(images[index], finding))
            findings.append(finding._replace(applied=is_applied))
    findings.sort(key=lambda finding: -finding.confidence)
    for index in find_unsafe_edits(images, findings):
        findings[index] = findings[index]._replace(applied=False)
    return findings


class _Candidates(NamedTuple):
    """The proposed edits of one kind, as columns of equal length."""

    confidence: Array
    image: Array
    row: Array
    box: Array
    label: Array
    is_review_only: Array
    mask: Array
    habit: Array


def _collect_candidates(images: Sequence[ImageBoxes], estimates: Estimates) -> dict[str, _Candidates]:
    image_indices, _, labels = concatenate_annotations(images)
    rows = np.arange(len(labels)) - np.searchsorted(image_indices, image_indices)
    # The most probable class other than the given one is at rank 0 or 1.
    best_other = np.arange(len(labels)), (estimates.top_classes[:, 0] == labels).astype(int)
    no_masks = np.full(len(labels), None)
    no_habits = np.full(len(labels), "")
    boxes = _Candidates(
        estimates.better_box,
        image_indices,
        rows,
        estimates.boxes,
        labels,
        estimates.is_review_only,
        no_masks,
        no_habits,
    )
    return {
        WRONG_CLASS: boxes._replace(
            confidence=estimates.top_probabilities[best_other] * (1 - estimates.spurious),
            label=estimates.top_classes[best_other],
        ),
        LOOSE_BOX: boxes._replace(habit=_describe_habits(estimates, estimates.habit)),
        SPURIOUS: boxes._replace(confidence=estimates.spurious * _compute_spurious_weights(images, estimates)),
        LOOSE_MASK: boxes._replace(
            confidence=estimates.better_mask,
            is_review_only=estimates.is_review_only | (estimates.better_mask < MIN_MASK_EDIT_CONFIDENCE),
            mask=estimates.masks,
        ),
        MISSING: _collect_missing_objects(estimates),
    }


def _collect_missing_objects(estimates: Estimates) -> _Candidates:
    # If annotators skip all objects of one appearance, such as those on the border, no statistic separates them from
    # background. So a candidate that is similar to annotated objects is at least suggested.
    confidence = np.maximum(estimates.found_probability, SUGGESTION_CONFIDENCE * estimates.found_similarity)
    count = len(confidence)
    has_masks = len(estimates.found_fit) > 0
    return _Candidates(
        confidence=confidence * estimates.found_fit if has_masks else confidence,
        image=estimates.found_image,
        row=np.full(count, NEW_ROW),
        box=estimates.found_boxes,
        label=estimates.found_labels,
        is_review_only=np.zeros(count, bool),
        mask=np.asarray(estimates.found_masks) if has_masks else np.full(count, None),
        habit=_describe_habits(estimates, estimates.found_habit) if len(estimates.found_habit) else np.full(count, ""),
    )


def _describe_habits(estimates: Estimates, habit_indices: Array) -> Array:
    descriptions = {index: habit.description for index, habit in enumerate(estimates.report.habits)} | {NO_HABIT: ""}
    return np.array([descriptions[index] for index in habit_indices.tolist()], object)


def _compute_spurious_weights(images: Sequence[ImageBoxes], estimates: Estimates) -> Array:
    """An accurate mask is evidence that its object exists, unless it duplicates another mask of the same class."""
    weights = np.maximum(np.nan_to_num(estimates.loose_mask, nan=1), SUGGESTION_CONFIDENCE)
    image_indices, _, labels = concatenate_annotations(images)
    for index in np.flatnonzero((weights < 1) & (estimates.spurious > SUGGESTION_CONFIDENCE)):
        image = images[image_indices[index]]
        row = index - np.searchsorted(image_indices, image_indices[index])
        regions = {
            other: region for other, region in image.decode_masks().items() if image.labels[other] == labels[index]
        }
        if (
            row not in regions
            or sum(regions[row].compute_iou(region) > DUPLICATE_MASK_IOU for region in regions.values()) > 1
        ):
            weights[index] = 1
    return weights


def make_blocked_edit_predicate(images: Sequence[ImageBoxes]) -> Callable[[Finding], bool]:
    """Return a predicate that is true for an edit that cannot be written, whether a model or a person proposes it."""
    has_masks = any(image.masked for image in images)
    can_decode_masks = has_masks_extra()

    def is_blocked(edit: Finding) -> bool:
        image = images[edit.image]
        if image.locked or edit.row in image.locked_rows:
            return True
        if edit.kind == SPURIOUS:
            return False
        if edit.kind == WRONG_CLASS:
            return not _is_label_allowed(image, edit)
        if edit.kind == MISSING:
            is_allowed = _is_label_allowed(image, edit) and not _repeats_ignored_region(image, edit.box)
            return not is_allowed or has_masks != bool(edit.mask)
        if edit.row not in image.masks:
            return edit.row in image.masked or bool(edit.mask)
        return not (edit.mask or (can_decode_masks and is_box_of_current_mask(image, edit.row, edit.box)))

    return is_blocked


def _is_label_allowed(image: ImageBoxes, edit: Finding) -> bool:
    if edit.row in image.valid_labels and edit.label not in image.valid_labels[edit.row]:
        return False
    # An excluded class that the image has is non-exhaustive, not absent, so an existing object may get it.
    return edit.label not in image.excluded_labels or (edit.kind == WRONG_CLASS and edit.label in image.labels)


def _get_ignored_boxes(image: ImageBoxes) -> Array:
    return np.reshape([*image.ignored_regions, *(image.boxes[row] for row in image.locked_rows)], (-1, 4))


def _repeats_ignored_region(image: ImageBoxes, box: Sequence[float]) -> bool:
    regions = _get_ignored_boxes(image)
    return len(regions) > 0 and bool(compute_iou(box, regions).max() >= IGNORED_REGION_OVERLAP)


def _adds_in_ignored_region(image: ImageBoxes, finding: Finding) -> bool:
    """Return whether a new object lies mostly inside an ignored region, or contains most of one, such as a point."""
    if finding.kind != MISSING or not len(regions := _get_ignored_boxes(image)):
        return False
    starts, ends = np.hsplit(regions + np.array([-0.5, -0.5, 0.5, 0.5]), 2)  # Gives points and lines an area.
    start, end = np.reshape(finding.box, (2, 2))
    intersections = (np.minimum(ends, end) - np.maximum(starts, start)).clip(0).prod(1)
    smaller_areas = np.minimum((ends - starts).prod(1), (end - start).prod())
    return bool((intersections > IGNORED_REGION_OVERLAP * smaller_areas).any())


def is_box_of_current_mask(image: ImageBoxes, row: int, box: Sequence[float]) -> bool:
    """Return whether ``box`` is the box of the annotation's current mask."""
    region = try_decode_mask(image.masks[row], image.size)
    return region is not None and is_box_of_mask(image.masks[row], region, box)


def find_unsafe_edits(
    images: Sequence[ImageBoxes], findings: Sequence[Finding], settled: Collection[int] = ()
) -> set[int]:
    """Return the indices of the applied findings that would make a box empty, outside its image, or a duplicate.

    Deletions and the ``settled`` edits are made first, and are never returned. Then earlier edits have priority.
    """
    applied = [index for index, finding in enumerate(findings) if finding.applied]
    applied.sort(key=lambda index: findings[index].kind != SPURIOUS and index not in settled)
    boxes_by_image: dict[int, dict[int, Sequence[float]]] = {}
    unsafe = set()
    for index in applied:
        edit = findings[index]
        if edit.image not in boxes_by_image:
            boxes_by_image[edit.image] = dict(enumerate(images[edit.image].boxes.tolist()))
        boxes = boxes_by_image[edit.image]
        if edit.kind == SPURIOUS:
            boxes.pop(edit.row, None)
        elif edit.row in boxes or edit.kind == MISSING:
            box = boxes[edit.row] if edit.kind == WRONG_CLASS else edit.box
            others = [other for row, other in boxes.items() if row != edit.row]
            is_invalid = edit.kind != WRONG_CLASS and _is_invalid_box(box, images[edit.image].size, boxes.get(edit.row))
            if index not in settled and (is_invalid or compute_iou(box, others).max(initial=0) >= NEAR_IDENTICAL_IOU):
                unsafe.add(index)
            else:  # Each new object gets a unique negative key.
                boxes[edit.row if edit.row >= 0 else NEW_ROW - 1 - index] = box
    return unsafe


def _is_invalid_box(box: Sequence[float], size: Sequence[float], given: Sequence[float] | None) -> bool:
    """Return whether ``box`` has no area, or extends further outside its image than ``given`` does."""
    limits = [*(given or (0, 0, 0, 0)), 0, 0, *(side or math.inf for side in size)]
    is_inside = all(
        min(limits[axis::2]) - BOUNDARY_TOLERANCE <= edge <= max(limits[axis::2]) + BOUNDARY_TOLERANCE
        for axis in (0, 1)
        for edge in box[axis::2]
    )
    x1, y1, x2, y2 = box
    return not (is_inside and x1 < x2 and y1 < y2)


def build_edits(images: Sequence[ImageBoxes], findings: Sequence[Finding]) -> list[EditedBoxes]:
    """Return each image's annotations with the applied findings' edits."""
    applied: list[list[Finding]] = [[] for _ in images]
    for finding in findings:
        if finding.applied:
            applied[finding.image].append(finding)
    return list(map(_apply_findings, images, applied))


def _apply_findings(image: ImageBoxes, findings: Sequence[Finding]) -> EditedBoxes:
    boxes = image.boxes.copy()
    labels = image.labels.copy()
    source = np.arange(len(labels))
    if not findings:
        return EditedBoxes(boxes, labels, source)
    masks: dict[int, Runs | None] = {}
    is_kept = np.ones(len(source), bool)
    for finding in findings:
        if finding.kind in GEOMETRY_KINDS:
            boxes[finding.row] = finding.box
            masks[finding.row] = finding.mask
        elif finding.kind == WRONG_CLASS:
            labels[finding.row] = finding.label
        elif finding.kind == SPURIOUS:
            is_kept[finding.row] = False
    added = [finding for finding in findings if finding.kind == MISSING]
    new_masks = [*map(masks.get, source[is_kept].tolist()), *(finding.mask for finding in added)]
    return EditedBoxes(
        np.vstack([boxes[is_kept], *(np.array(finding.box) for finding in added)]),
        np.array([*labels[is_kept], *(finding.label for finding in added)], int),
        np.array([*source[is_kept], *[NEW_ROW] * len(added)], int),
        {index: mask for index, mask in enumerate(new_masks) if mask},
    )
