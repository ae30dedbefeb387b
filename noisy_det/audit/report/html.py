"""The review page: one HTML file that embeds its style, scripts and data, and links to its thumbnails."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...data import Dataset
from ...data.masks.encoding import Mask, Polygons, Size, has_masks_extra, to_coco, try_decode_mask
from ...data.records import DETECTION, ImageBoxes, find_classes_with_masks
from ...data.results.estimates import Estimates
from ...data.results.image_issues import SEQUENCE
from .. import SHORTLIST_CONFIDENCE
from ..consensus import list_card_answers
from ..findings import IGNORED_REGION_OVERLAP, KINDS, Finding
from ..groups.assignment import NO_GROUP, assign_groups
from ..image_names import list_relative_paths, shorten_names
from ..review.calibration import Calibration
from ..review.decisions import WHOLE_BOX, Decision, ShownBoxes, as_box
from ..review.errors_left import compute_error_probabilities
from ..review.matching import ABSENT, compute_duplicate_ranks, group_by_key
from ..review.outcomes import Review, ReviewItem
from ..review.resolution import IMAGE_ROW, MergedDecision, get_answer
from ..summary import format_answer, list_notices
from .thumbnails import compute_tile_boxes

PAGE_DIRECTORY = Path(__file__).parent / "page"
SCRIPT_NAMES = (
    *("geometry", "model", "answers", "drafts", "storage", "download", "filters"),
    *("dom", "drawing", "masks", "entry", "labellings", "annotation_card", "image_group_card", "completion", "habits"),
    *("list", "commands", "bulk", "editor", "overview", "groups", "input", "main"),
)
"""The scripts share one scope, and run in this order."""
MIN_POLYGON_COORDINATES = 6


def render_page(data: dict[str, Any]) -> bytes:
    """Return the page's HTML, with ``data`` embedded as JSON."""
    scripts = [_read_page_file(f"{name}.js") for name in SCRIPT_NAMES]
    page = _read_page_file("page.html").replace("/* style */", _read_page_file("page.css"))
    page = page.replace("/* script */", "\n".join(['"use strict";', *scripts]))
    # With "<" escaped, no name in the data can close its script element.
    return page.replace("/* data */", json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")).encode()


def build_page_data(
    review: Review,
    estimates: Estimates,
    calibration: Calibration,
    new_indices: Sequence[int] | None,
    has_segmenter: bool,
    sample_indices: Sequence[int],
    group_by: str | None = None,
) -> dict[str, Any]:
    """Return what ``page/model.js`` reads. Findings and cards are lists, not objects, to keep a large page small.

    Args:
        review: The findings and the decisions.
        estimates: The source of each annotation's most probable classes.
        calibration: The one that the findings' confidences include.
        new_indices: The findings, followed by the image issues, that the previous run did not list.
        has_segmenter: Whether ``apply`` generates a mask for a box that a reviewer draws or moves.
        sample_indices: The images that ``noisy-det sample`` has selected.
        group_by: The field whose values the page filters by.
    """
    dataset = review.dataset
    items_by_image = group_by_key((item.image, item) for item in review.items)
    reference_indices = {issue.other for issue in review.image_issues if issue.other >= 0}
    finding_outcomes = review.outcomes[: len(review.findings)]
    image_fields = _serialize_names(dataset)
    if group_by:
        image_fields = [
            names | groups for names, groups in zip(image_fields, _serialize_groups(dataset, group_by), strict=True)
        ]
    return {
        "kinds": KINDS,
        "classes": dataset.classes,
        "sequenceKind": SEQUENCE,
        "shortListConfidence": SHORTLIST_CONFIDENCE,
        "ignoredRegionIou": IGNORED_REGION_OVERLAP,
        "hasSegmenter": has_segmenter,
        "addableLabels": _get_addable_labels(review, has_segmenter),
        "images": {
            index: _serialize_image(review, index, items_by_image.get(index, ()), has_segmenter) | image_fields[index]
            for index in sorted({*items_by_image, *reference_indices, *sample_indices, *review.complete_indices})
        },
        "findings": [_serialize_finding(outcome.finding, review, calibration) for outcome in finding_outcomes],
        "imageIssues": [[issue.kind, issue.other, round(issue.confidence, 4)] for issue in review.image_issues],
        "cards": _serialize_items(review, estimates, calibration),
        "answers": list_card_answers(review, estimates.consensus),
        "new": new_indices,
        "sample": sample_indices,
        "ledger": review.ledger.to_json(),
        "notices": list(list_notices(review)),
    }


def list_shown_boxes(review: Review) -> tuple[ShownBoxes, ...]:
    """List the boxes that the page flags in each image, from which a rerun determines its new findings."""
    locations = [(finding.image, _get_flagged_box(review, finding)) for finding in review.findings]
    locations += [(issue.image, WHOLE_BOX) for issue in review.image_issues]
    boxes_by_image = group_by_key((index, as_box(box)) for index, box in locations)
    return tuple(
        ShownBoxes(review.index.names[index], review.index.get_key(index), sorted(set(boxes)))
        for index, boxes in boxes_by_image.items()
    )


def _read_page_file(name: str) -> str:
    return (PAGE_DIRECTORY / name).read_text("utf-8")


def _get_flagged_box(review: Review, finding: Finding) -> Sequence[float]:
    return finding.box if finding.row < 0 else review.dataset.images[finding.image].boxes[finding.row].tolist()


def _get_addable_labels(review: Review, has_segmenter: bool) -> list[int]:
    """Return the classes of which a reviewer can draw a box. In a data set with masks, the box needs one too."""
    dataset = review.dataset
    if not any(image.masked for image in dataset.images):
        return list(range(len(dataset.classes)))
    return sorted(map(int, find_classes_with_masks(dataset.images))) if has_segmenter else []


def _serialize_finding(finding: Finding, review: Review, calibration: Calibration) -> list[Any]:
    row = [
        KINDS.index(finding.kind),
        finding.confidence,
        calibration.get_raw_confidence(finding, review.dataset.classes),
        finding.box,
        finding.label,
        int(finding.applied),
        int(review.barred(finding)),
    ]
    if finding.habit:
        return [*row, finding.mask, finding.habit]
    return [*row, finding.mask] if finding.mask else row


def _serialize_items(review: Review, estimates: Estimates, calibration: Calibration) -> list[list[Any]]:
    image_offsets = np.cumsum([0] + [len(image.labels) for image in review.dataset.images])
    error_probabilities = compute_error_probabilities(review, estimates, calibration)
    return [
        [
            item.image,
            item.row,
            item.members,
            round(error_probability, 4),
            _get_top_classes(estimates, image_offsets[item.image] + item.row) if item.row >= 0 else [],
            item.merged_decision and _serialize_resolution(item.merged_decision, review.dataset.classes),
        ]
        for item, error_probability in zip(review.items, error_probabilities, strict=True)
    ]


def _get_top_classes(estimates: Estimates, annotation_index: int) -> list[int]:
    is_possible = estimates.top_probabilities[annotation_index] > 0
    return list(dict.fromkeys(estimates.top_classes[annotation_index][is_possible].tolist()))


def _serialize_image(review: Review, index: int, items: Sequence[ReviewItem], has_segmenter: bool) -> dict[str, Any]:
    image = review.dataset.images[index]
    flagged_rows = [item.row for item in items if item.row >= 0]
    object_boxes = [review.findings[item.members[0]].box for item in items if item.row == ABSENT and item.members]
    flagged_boxes = [*image.boxes[flagged_rows].tolist(), *object_boxes]
    optional_fields = {
        "ids": list(image.ids),
        "split": image.split,
        "isLocked": image.locked,
        "completionIds": review.complete_indices.get(index),
        "lockedRows": list(image.locked_rows),
        "fixedRows": [row for row in image.masked if not (has_segmenter and row in image.masks)],
        "ignoredRegions": list(map(as_box, image.ignored_regions)),
        "excludedLabels": sorted(map(int, image.excluded_labels)),
        "validLabels": {row: sorted(map(int, labels)) for row, labels in image.valid_labels.items()},
        "ranks": {row: rank for row, rank in enumerate(compute_duplicate_ranks(image).tolist()) if rank != [0, 1, 0]},
        "tileBoxes": compute_tile_boxes(image.size, flagged_boxes) if review.dataset.task == DETECTION else [],
        **_serialize_masks(image, flagged_rows),
    }
    return {
        "name": review.index.names[index],
        "digest": review.index.get_key(index),
        "size": image.size,
        "boxes": list(map(as_box, image.boxes.tolist())),
        "labels": image.labels.tolist(),
    } | {name: value for name, value in optional_fields.items() if value}


def _serialize_names(dataset: Dataset) -> list[dict[str, Any]]:
    """Return each image's ``path`` and ``shortName``, where they differ from its name."""
    columns = zip(dataset.names, list_relative_paths(dataset), shorten_names(dataset.names), strict=True)
    return [
        {key: text for key, text in (("path", path), ("shortName", short_name)) if text != name}
        for name, path, short_name in columns
    ]


def _serialize_groups(dataset: Dataset, field: str) -> Iterator[dict[str, Any]]:
    """Yield each image's value of ``field``, and those of the rows that have another one."""
    names, annotation_groups, image_groups = assign_groups(dataset, field)
    ends = np.cumsum([len(image.labels) for image in dataset.images])
    for image_group, row_groups in zip(image_groups, np.split(annotation_groups, ends[:-1]), strict=True):
        row_values = {row: names[group] for row, group in enumerate(row_groups.tolist()) if group != image_group}
        yield {"fieldValue": None if image_group == NO_GROUP else names[image_group], "rowFieldValues": row_values}


def _serialize_masks(image: ImageBoxes, rows: Sequence[int]) -> dict[str, Any]:
    mask_rows = [row for row in rows if row in image.masks and has_masks_extra()]
    regions = {row: region for row in mask_rows if (region := try_decode_mask(image.masks[row], image.size))}
    return {
        "masks": {row: _serialize_mask(image.masks[row], image.size) for row in regions},
        "maskBoxes": {row: region.box for row, region in regions.items()},
    }


def _serialize_mask(mask: Mask, size: Size) -> Any:
    if isinstance(mask, Polygons):
        return [np.array(part, float).round(1).tolist() for part in mask.parts if len(part) >= MIN_POLYGON_COORDINATES]
    return to_coco(mask, size)


def _serialize_resolution(merged: MergedDecision, classes: Sequence[str]) -> dict[str, Any]:
    given = merged.decisions[0].given if merged.row != IMAGE_ROW else None
    return {
        "answer": _serialize_answer(merged.exists, merged.label, merged.box, merged.mask),
        "isDisputed": merged.disputed,
        "isVerified": merged.is_checked,
        "given": given and (given.label, given.box),
        "decisions": [_serialize_decision(decision, classes) for decision in merged.decisions],
    }


def _serialize_decision(decision: Decision, classes: Sequence[str]) -> dict[str, Any]:
    exists, class_name, box = get_answer(decision)
    label = classes.index(class_name) if class_name in classes else None
    return {
        "id": decision.id,
        "who": decision.reviewer,
        "when": decision.timestamp,
        "subject": decision.subject,
        "habit": decision.habit,
        "text": format_answer(decision),
        "answer": _serialize_answer(exists, label, box, decision.mask),
    }


def _serialize_answer(exists: bool | None, label: int | None, box: Sequence[float] | None, mask: Any) -> dict[str, Any]:
    """Omit the undecided fields. A box without a new mask has ``mask`` null, which overrides an applied mask."""
    answer = {name: value for name, value in (("exists", exists), ("label", label)) if value is not None}
    return {**answer, "box": box, "mask": mask} if box else answer
