"""Select the images with undecided findings, write them with the proposals as a task, and record what was sent."""

import json
import re
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from ...data.io.images import read_header
from ...data.masks.contours import trace_single_polygon
from ...data.masks.encoding import Mask, Polygons, Runs, Size, has_masks_extra, try_decode_mask
from ...data.records import DETECTION
from ...utils.errors import UsageError, check_range
from ...utils.output import create_output_directory, escape_undecodable, replace_file, stage_output
from .. import SHORTLIST_CONFIDENCE
from ..audit import Audit
from ..findings import GEOMETRY_KINDS, MISSING, SPURIOUS, WRONG_CLASS, Finding
from ..review.decisions import Decision, Given, as_box
from ..review.errors_left import compute_error_probabilities
from ..review.matching import ABSENT, describe_annotations, group_by_key
from ..review.outcomes import ReviewItem
from ..storage.layout import DATASET, HANDOFFS
from . import cvat, label_studio
from .structures import TaskAnnotation, TaskImage, format_label

FORMAT_VERSION = 2
TOOLS = {"cvat": cvat, "label-studio": label_studio}
MIN_PREAPPLIED_CONFIDENCE = 0.5
MAX_STEM_LENGTH = 60


class SentItem(NamedTuple):
    """An annotation or a missing object in an image that is sent.

    Attributes:
        template: A decision on it, with all but the answer and the reviewer filled in.
        annotation: How it was drawn, or ``None`` if it was left out.
        is_questioned: Whether it has an undecided finding, so that returning it unchanged is a decision too.
        mask: The proposed mask that the annotation's points stand for, if they are not the given mask's.
    """

    template: Decision
    annotation: TaskAnnotation | None
    is_questioned: bool
    mask: Runs | None = None


def export_task(
    audit: Audit, directory: Path, out: Path, tool: str, max_images: int, min_confidence: float = SHORTLIST_CONFIDENCE
) -> int:
    """Write up to ``max_images`` images of the audit in ``directory`` as a task for ``tool``. Return their count."""
    check_range("--most", max_images, 1)
    check_range("--confidence", min_confidence, 0, 1)
    audit.dataset.validate_output_directory(out)
    if out.resolve().is_relative_to((directory / DATASET).resolve()):
        raise UsageError(f"--out is inside {directory / DATASET}. Choose a directory outside it.")
    image_indices = _rank_images(audit, min_confidence)[:max_images]
    if not image_indices:
        raise UsageError(f"No undecided finding reaches a confidence of {min_confidence}. Lower --confidence for more.")

    handoff_id = uuid.uuid4().hex[:8]
    review_items = group_by_key((item.image, item) for item in audit.review.items)
    sent = {index: list(_list_items(audit, index, review_items[index], min_confidence)) for index in image_indices}
    task_images = [
        _create_task_image(audit, f"{handoff_id}-{number:05}", index, sent[index])
        for number, index in enumerate(image_indices)
    ]
    rows = [[[item.template.to_json(), *item[1:]] for item in items] for items in sent.values()]
    with stage_output(out) as task_directory:
        task_directory.mkdir()
        labels = list(map(format_label, audit.dataset.classes))
        TOOLS[tool].write_task(task_directory, task_images, labels, audit.dataset.task == DETECTION)
        record_path = create_output_directory(directory, HANDOFFS) / f"{handoff_id}.json"
        replace_file(record_path, json.dumps({"version": FORMAT_VERSION, "sheets": rows}).encode())
    return len(task_images)


def _rank_images(audit: Audit, min_confidence: float) -> list[int]:
    """List the editable images with an undecided finding, by the expected number of errors left in them."""
    review = audit.review
    images = audit.dataset.images
    undecided = (outcome.finding for outcome in review.outcomes if not outcome.decision)
    candidates = sorted({finding.image for finding in undecided if finding.confidence >= min_confidence})
    error_counts: dict[int, float] = defaultdict(float)
    probabilities = compute_error_probabilities(review, audit.estimates, audit.calibration)
    for item, probability in zip(review.items, probabilities, strict=True):
        error_counts[item.image] += probability
    usable = [
        index
        for index in candidates
        if not images[index].locked and (images[index].pixels is not None or read_header(images[index].file))
    ]
    return sorted(usable, key=lambda index: -error_counts[index])


def _list_items(
    audit: Audit, image_index: int, items: Sequence[ReviewItem], min_confidence: float
) -> Iterator[SentItem]:
    classes = audit.dataset.classes
    items_by_row = {item.row: item for item in items}
    for row, given in enumerate(describe_annotations(audit.dataset.images[image_index], classes)):
        item = items_by_row.get(row, ReviewItem(image_index, row, (), None))
        yield _create_item(audit, item, f"n{row}", given, min_confidence)
    for number, item in enumerate(item for item in items if item.row == ABSENT):
        source = audit.findings[item.members[0]] if item.members else item.merged_decision
        if source and source.box and source.label is not None:
            given = Given(classes[source.label], as_box(source.box), duplicate_count=1)
            yield _create_item(audit, item, f"m{number}", given, min_confidence)


def _create_item(audit: Audit, item: ReviewItem, key: str, given: Given, min_confidence: float) -> SentItem:
    classes = audit.dataset.classes
    outcomes = [audit.review.outcomes[index] for index in item.members]
    undecided = [outcome.finding for outcome in outcomes if not outcome.decision]
    questions = [finding for finding in undecided if finding.confidence >= min_confidence]
    # A box is quicker to delete than to draw, so additions are drawn in at a lower confidence than other edits.
    edits = {
        finding.kind: finding
        for finding in questions
        if (finding.kind == MISSING or finding.confidence >= MIN_PREAPPLIED_CONFIDENCE)
        and not audit.review.barred(finding)
    }
    edits |= {outcome.finding.kind: outcome.finding for outcome in outcomes if outcome.finding.applied}
    exists = MISSING in edits if item.row < 0 else SPURIOUS not in edits
    label = classes[edits[WRONG_CLASS].label] if WRONG_CLASS in edits else given.label or ""
    box_edit = next((edits[kind] for kind in (*GEOMETRY_KINDS, MISSING) if kind in edits), None)
    box = as_box(box_edit.box) if box_edit else given.box
    mask = box_edit.mask if box_edit else None
    if merged := item.merged_decision:
        exists = exists if merged.exists is None else merged.exists
        label = label if merged.label is None else classes[merged.label]
        mask = merged.mask if merged.box else mask
        box = merged.box or box
    image = audit.dataset.images[item.image]
    given_mask = image.masks.get(item.row) if item.row >= 0 and not image.is_ignored[item.row] else None
    note = ", ".join(_format_note(finding, given, classes) for finding in questions)
    annotation = TaskAnnotation(key, label, box, note, _trace_points(mask or given_mask, image.size))
    # An object that is left out, such as one that would need a mask, is never shown to the reviewer.
    is_questioned = bool(questions) and (exists or item.row >= 0)
    return SentItem(audit.create_decision_template(item, given), annotation if exists else None, is_questioned, mask)


def _trace_points(mask: Mask | None, size: Size) -> list[float]:
    """Return a mask as one polygon. A mask that is a single polygon keeps its points."""
    if not (mask and has_masks_extra() and (region := try_decode_mask(mask, size))):
        return []
    points = mask.parts[0] if isinstance(mask, Polygons) and len(mask.parts) == 1 else trace_single_polygon(region)
    return np.array(points, float).reshape(-1, 2).clip(0, size).round(2).ravel().tolist()


def _format_note(finding: Finding, given: Given, classes: Sequence[str]) -> str:
    text = f"{classes[finding.label]}, given as {given.label}" if finding.kind == WRONG_CLASS else finding.kind
    return escape_undecodable(f"{text} ({finding.confidence:.0%})")


def _create_task_image(audit: Audit, prefix: str, image_index: int, items: Sequence[SentItem]) -> TaskImage:
    name = audit.review.index.names[image_index]
    notes = [
        annotation.note if annotation else f"a spurious {template.given and template.given.label} was deleted"
        for template, annotation, is_questioned, _ in items
        if is_questioned
    ]
    stem = re.sub("[^A-Za-z0-9_-]", "_", PurePosixPath(name).stem)[:MAX_STEM_LENGTH]
    annotations = [item.annotation for item in items if item.annotation]
    return TaskImage(
        f"{prefix}-{stem}.jpg",
        escape_undecodable(name),
        audit.dataset.images[image_index],
        [annotation._replace(label=format_label(annotation.label)) for annotation in annotations],
        escape_undecodable("; ".join(notes)),
    )
