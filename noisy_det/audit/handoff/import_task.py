"""Compare a tool's export with what was sent, and convert the result to decisions."""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ...data import Dataset
from ...data.box_ops import compute_iou
from ...data.masks.encoding import Polygons, Runs, try_decode_mask
from ...data.records import DETECTION
from ...utils.errors import UsageError, check_version, wrap_read_errors
from ...utils.messages import logger
from ..review.decisions import ADD, CHANGE, DELETE, KEEP, OBJECT, Decision, Given, Ledger, as_box
from ..review.matching import SAME_OBJECT_IOU, group_by_key
from ..storage.layout import HANDOFFS
from . import cvat, label_studio
from .export_task import FORMAT_VERSION, SentItem
from .structures import ReviewedImage, TaskAnnotation, format_label

MOVE_TOLERANCE = 0.1  # Pixels by which the tools round.


def is_export(path: Path) -> bool:
    """Label Studio exports a JSON list, whereas the page downloads an object."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return path.suffix.lower() in (".xml", ".zip")
    with path.open("rb") as file:
        return re.match(rb"[^{]*\[", file.read(64)) is not None


def read_export(path: Path, directory: Path, known: Ledger, dataset: Dataset, finished: bool = False) -> Ledger:
    """Return an export's decisions. They replace those from the same reviewer's earlier export of an image."""
    tool = label_studio if path.suffix.lower() == ".json" else cvat
    has_boxes = dataset.task == DETECTION
    class_names = {
        format_label(name)[:length]: name for length in (cvat.MAX_LABEL_LENGTH, None) for name in dataset.classes
    }
    known_by_prefix = group_by_key((decision.id.rpartition("-")[0], decision) for decision in known.decisions)
    read_record = cache(lambda handoff_id: _read_record(directory, handoff_id))
    ledgers = []
    unchanged_count = 0
    with wrap_read_errors(f"{path} as the export of a hand-off"):
        for reviewed in tool.read_export(path, has_boxes):
            if not (match := re.match(r"(?P<id>[0-9a-f]{8})-(?P<number>\d{5})-", reviewed.file_name)):
                raise UsageError(f"its image '{reviewed.file_name}' was not written by `noisy-det handoff`")
            annotations = [
                annotation._replace(label=class_names.get(annotation.label, annotation.label))
                for annotation in reviewed.annotations
            ]
            answers = list(_compare_image(read_record(match["id"])[int(match["number"])], annotations, has_boxes))
            prefix = f"{match['id']}-{match['number']}-{_compute_digest(reviewed.reviewer)}"
            earlier = [decision for decision in known_by_prefix.get(prefix, ()) if decision.id not in known.withdrawn]
            if reviewed.is_submitted or finished or earlier or any(is_changed for _, is_changed in answers):
                ledgers.append(_replace_earlier(earlier, [decision for decision, _ in answers], reviewed, prefix))
            else:
                unchanged_count += 1
    if unchanged_count:
        logger.warning(
            f"{unchanged_count} images of {path} are unchanged and stay undecided. If checked, add --finished."
        )
    return Ledger.merge(ledgers)


def _replace_earlier(
    earlier: Sequence[Decision], answers: Sequence[Decision], reviewed: ReviewedImage, prefix: str
) -> Ledger:
    """An unchanged answer keeps its decision, so that a resolved conflict stays resolved."""
    if any(decision.timestamp > reviewed.timestamp for decision in earlier):
        return Ledger()
    by_answer = {decision._replace(id="", reviewer="", timestamp=""): decision for decision in earlier}
    added = (
        answer._replace(reviewer=reviewed.reviewer, timestamp=reviewed.timestamp)
        for answer in answers
        if answer not in by_answer
    )
    withdrawn_ids = frozenset(
        decision.id
        for answer, decision in by_answer.items()
        if answer not in answers and decision.timestamp < reviewed.timestamp
    )
    identified = tuple(decision._replace(id=f"{prefix}-{_compute_digest(decision)}") for decision in added)
    return Ledger(identified, withdrawn_ids)


def _read_record(directory: Path, handoff_id: str) -> list[list[SentItem]]:
    path = directory / HANDOFFS / f"{handoff_id}.json"
    if not path.is_file():
        raise UsageError(f"it was handed off from another directory than {directory}")
    record = json.loads(path.read_bytes())
    check_version(record["version"], FORMAT_VERSION)
    return [[_decode_item(*row) for row in rows] for rows in record["sheets"]]


def _decode_item(template: Any, annotation: Any, is_questioned: bool, mask: Any = None) -> SentItem:
    annotation = annotation and TaskAnnotation(*annotation)
    return SentItem(Decision.from_json(template), annotation, is_questioned, Runs.from_json(mask))


def _compare_image(
    items: Sequence[SentItem], annotations: Sequence[TaskAnnotation], has_boxes: bool
) -> Iterator[tuple[Decision, bool]]:
    """Yield each decision on an image, and whether it differs from what was sent."""
    first = items[0]
    size = first.template.size
    returned = [_scale_to_pixels(annotation, size) for annotation in annotations]
    if not has_boxes:  # A new tag beside the sent one is the answer. An image without a tag is unanswered.
        new_tags = [tag for tag in returned if first.annotation and tag.label != first.annotation.label]
        returned = new_tags or returned[:1]
        if len(returned) != 1:
            return
    matches = _match_annotations(items, returned)
    for index, item in enumerate(items):
        annotation = returned[matches[index]] if index in matches else None
        sent = item.annotation
        if annotation and sent and _is_unmoved(annotation, sent):
            is_changed = annotation.label != sent.label
            decision = _fill_answer(item.template, annotation._replace(box=as_box(sent.box)), item.mask)
        else:
            is_changed = bool(annotation or sent)
            decision = _fill_answer(item.template, annotation, annotation and _rasterize(annotation, size))
        if is_changed or item.is_questioned:
            yield decision, is_changed
    sent_boxes = [item.annotation.box for item in items if item.annotation]
    for index, annotation in enumerate(returned):
        if index not in matches.values():
            overlap_count = int((compute_iou(annotation.box, sent_boxes) > SAME_OBJECT_IOU).sum())
            given = Given(annotation.label, annotation.box, duplicate_count=1, overlap_count=overlap_count)
            template = first.template._replace(subject=OBJECT, given=given, proposals=(), replaces=())
            yield _fill_answer(template, annotation, _rasterize(annotation, size)), True


def _scale_to_pixels(annotation: TaskAnnotation, size: Sequence[float]) -> TaskAnnotation:
    points = (np.reshape(annotation.points, (-1, 2)) * size).ravel().tolist()
    return annotation._replace(box=as_box(np.tile(size, 2) * annotation.box), points=points)


def _is_unmoved(returned: TaskAnnotation, sent: TaskAnnotation) -> bool:
    """A tool may drop a repeated point, so polygons are compared as sets of points."""
    if not returned.points:
        return bool(np.abs(np.subtract(returned.box, sent.box)).max() <= MOVE_TOLERANCE)
    distances = np.abs(np.reshape(returned.points, (-1, 1, 2)) - np.reshape(sent.points, (-1, 2))).max(2)
    return all((distances.min(axis, initial=np.inf) <= MOVE_TOLERANCE).all() for axis in (0, 1))


def _rasterize(annotation: TaskAnnotation, size: Sequence[float]) -> Runs | None:
    region = try_decode_mask(Polygons([annotation.points]), size) if annotation.points else None
    return region and region.encode_rle(size)


def _match_annotations(items: Sequence[SentItem], returned: Sequence[TaskAnnotation]) -> dict[int, int]:
    """Map indices of ``items`` to those of ``returned``, greedily by key and then by IoU.

    A tool may drop the keys, and reviewers copy boxes or draw them again.
    """
    candidates = []
    returned_boxes = [annotation.box for annotation in returned]
    for item_index, item in enumerate(items):
        sent = item.annotation or TaskAnnotation("", "", item.template.given.box if item.template.given else ())
        for index, iou in enumerate(compute_iou(sent.box, returned_boxes).tolist()):
            has_same_key = bool(sent.key) and sent.key == returned[index].key
            if has_same_key or iou > SAME_OBJECT_IOU:
                priority = has_same_key, iou, sent.label == returned[index].label, -item_index
                candidates.append((priority, item_index, index))
    matches: dict[int, int] = {}
    for _, item_index, index in sorted(candidates, reverse=True):
        if item_index not in matches and index not in matches.values():
            matches[item_index] = index
    return matches


def _fill_answer(template: Decision, annotation: TaskAnnotation | None, mask: Runs | None) -> Decision:
    is_object = template.subject == OBJECT
    if annotation is None:
        return template._replace(answer=KEEP if is_object else DELETE)
    given = template.given
    if not is_object and given and (annotation.label, annotation.box) == (given.label, given.box) and not mask:
        return template
    answer = ADD if is_object else CHANGE
    decision = template._replace(answer=answer, label=annotation.label, box=annotation.box, mask=mask)
    return Decision.from_json(decision.to_json())  # This validates the tool's values.


def _compute_digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
