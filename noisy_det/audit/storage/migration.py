"""Open an audit whose data set today's readers read differently from the version that wrote it.

The stored findings refer to annotations by index. The audit's page has the name, box and class of each, by which they
are found again.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...data import Dataset
from ...data.records import ImageBoxes
from ...data.results.estimates import Estimates
from ...data.results.image_issues import ImageIssue
from ...data.validation.inspection import find_defects
from ...utils.errors import UsageError
from ...utils.messages import logger
from ..findings import LOOSE_MASK, Finding, make_blocked_edit_predicate
from ..review.decisions import Given, Ledger
from ..review.matching import ABSENT, ImageIndex, describe_annotations

FINGERPRINT_MISMATCH = "it was made from other annotations. To keep its decisions, rerun clean with it as --verified"

AnnotationIndex = tuple[int, int]
"""An image's index and a row in it."""


class Inheritance(NamedTuple):
    """What a migrated audit keeps of its original.

    Attributes:
        id: The audit's id in downloads and browser storage of format 1. Empty for later formats.
        positions: The current index of each original finding, or -1.
        summary: Entries that can no longer be computed, since today's readers count the annotations differently.
        has_old_copy: Whether ``dataset/`` is still as the older version wrote it.
    """

    id: str
    positions: Sequence[int]
    summary: dict[str, Any]
    has_old_copy: bool = True


def migrate_findings(
    page_path: Path, dataset: Dataset, findings: Sequence[Finding], issues: Sequence[ImageIssue] = ()
) -> dict[str, Any]:
    """Return the fields of ``Audit`` that depend on how ``dataset`` is read. The stored estimates are dropped."""
    if not page_path.is_file():
        raise UsageError(FINGERPRINT_MISMATCH)
    page = read_page_data(page_path)
    all_splits = dataset.with_others()
    classes = _map_class_names(page["classes"], dataset.classes)
    index = ImageIndex(all_splits)
    new_indices = dict(pair for key in page["images"] for pair in _match_annotations(page, int(key), classes, index))
    if page["images"] and not new_indices:
        raise UsageError(FINGERPRINT_MISMATCH)

    moved = [_move_finding(finding, new_indices, classes, dataset) for finding in findings]
    is_kept = np.array([finding is not None for finding in moved], bool)
    if not is_kept.all():
        logger.warning(
            f"{(~is_kept).sum()} of {len(moved)} findings are dropped: their annotations are now read differently."
        )
    kept = revert_barred_edits(all_splits, list(filter(None, moved)))
    needs_all_splits = page["version"] > 1 or any(finding.image >= len(dataset) for finding in kept)
    judged_dataset = all_splits if needs_all_splits else dataset
    estimates = Estimates.unjudged(judged_dataset.images)
    summary = {key: page["summary"][key] for key in ("judged", "noise", "classes", "confusions")}
    summary["noise"] = {kind: rate for kind, rate in summary["noise"].items() if kind != LOOSE_MASK}
    summary["not_judged"] = max(len(estimates.judged) - summary["judged"], 0)
    return {
        "dataset": judged_dataset,
        "estimates": estimates,
        "findings": kept,
        "defects": find_defects(dataset),
        "image_faults": list(_move_issues(issues, new_indices)),
        "new": None,
        "sample_indices": (),
        "reference_indices": (),
        "inherited": Inheritance("", np.where(is_kept, is_kept.cumsum() - 1, -1).tolist(), summary),
    }


def migrate_decisions(page_path: Path, dataset: Dataset, ledger: Ledger) -> Ledger:
    """Restate the decisions on boxes that are now read at another position, such as rotated ones.

    A decision that moved such a box is left as it is, since its reviewer saw the box at the wrong position.
    """
    page = read_page_data(page_path)
    index = ImageIndex(dataset)
    new_givens: dict[tuple, Given] = {}
    for old_image in (get_page_image(page, int(key)) for key in page["images"]):
        if len(matches := index.find_by_name(old_image.name)) == 1:
            old = describe_annotations(old_image, page["classes"])
            new = describe_annotations(dataset.images[matches[0]], dataset.classes)
            if [given.label for given in old] == [given.label for given in new]:
                new_boxes = {given.box for given in new}
                pairs = ((first, second) for first, second in zip(old, new, strict=True) if first.box not in new_boxes)
                new_givens |= {(old_image.name, first.identity): second for first, second in pairs}
    restated = [
        decision._replace(
            id=f"{decision.id}-moved", given=given, box=decision.box and given.box, replaces=(decision.id,)
        )
        for decision in ledger.get_active_decisions()
        if decision.given
        and decision.box in (None, decision.given.box)
        and not decision.mask
        and (given := new_givens.get((decision.image, decision.given.identity)))
    ]
    return Ledger.merge([ledger, Ledger(tuple(restated))])


def revert_barred_edits(dataset: Dataset, findings: Sequence[Finding]) -> list[Finding]:
    """Turn the applied findings that today's readers do not allow, such as on a locked shape, into suggestions."""
    is_barred = make_blocked_edit_predicate(dataset.images)
    return [finding._replace(applied=finding.applied and not is_barred(finding)) for finding in findings]


def read_page_data(path: Path) -> dict[str, Any]:
    text = path.read_text("utf-8").partition('type="application/json">')[2].partition("</script>")[0]
    return {"version": 2} | json.loads(text)  # Only format 1 states its version.


def get_page_image(page: Mapping[str, Any], image_index: int) -> ImageBoxes:
    entry = page["images"][str(image_index)]
    if page["version"] == 1:
        name, width, height, boxes, labels, _ = entry
    else:
        name, (width, height), boxes, labels = (entry[key] for key in ("name", "size", "boxes", "labels"))
    is_ignored = np.zeros(len(labels), bool)
    return ImageBoxes(name, (width, height), np.array(boxes, float).reshape(-1, 4), np.array(labels, int), is_ignored)


def _map_class_names(old_names: Sequence[str], new_names: Sequence[str]) -> Sequence[str]:
    """Return today's name of each old class. A name may have been misread, as YAML's ``on`` was for ``True``."""
    if len(old_names) != len(new_names):
        return old_names
    pairs = zip(old_names, new_names, strict=True)
    return [old if old in new_names or new in old_names else new for old, new in pairs]


def _match_annotations(
    page: Mapping[str, Any], old_index: int, classes: Sequence[str], index: ImageIndex
) -> Iterator[tuple[AnnotationIndex, AnnotationIndex]]:
    """Yield the old and new indices of one image, with the row ``ABSENT``, and of its unchanged annotations."""
    old_image = get_page_image(page, old_index)
    matches = index.find_by_name(old_image.name)
    if len(matches) != 1:
        return
    new_index = matches[0]
    annotations = describe_annotations(index.dataset.images[new_index], index.dataset.classes)
    new_rows = {given.identity: row for row, given in enumerate(annotations)}
    yield (old_index, ABSENT), (new_index, ABSENT)
    for old_row, given in enumerate(describe_annotations(old_image, classes)):
        if given.identity in new_rows:
            yield (old_index, old_row), (new_index, new_rows[given.identity])


def _move_finding(
    finding: Finding, new_indices: Mapping[AnnotationIndex, AnnotationIndex], classes: Sequence[str], dataset: Dataset
) -> Finding | None:
    class_name = classes[finding.label]
    if (finding.image, finding.row) not in new_indices or class_name not in dataset.classes:
        return None
    image_index, row = new_indices[finding.image, finding.row]
    is_applied = finding.applied and image_index < len(dataset)  # Validation data gets suggestions only.
    return finding._replace(image=image_index, row=row, label=dataset.classes.index(class_name), applied=is_applied)


def _move_issues(
    issues: Sequence[ImageIssue], new_indices: Mapping[AnnotationIndex, AnnotationIndex]
) -> Iterator[ImageIssue]:
    new_images = {old[0]: new[0] for old, new in new_indices.items()} | {-1: -1}
    for issue in issues:
        if issue.image in new_images and issue.other in new_images:
            yield issue._replace(image=new_images[issue.image], other=new_images[issue.other])
