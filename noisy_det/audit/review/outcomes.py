"""The model's findings combined with reviewers' decisions. A decision always overrides the model."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ...data import Dataset
from ...data.box_ops import BOX_EQUALITY_TOLERANCE, compute_iou
from ...data.masks.encoding import Runs
from ...data.records import DETECTION, EditedBoxes
from ...data.results.image_issues import ImageIssue
from ..findings import (
    GEOMETRY_KINDS,
    LOOSE_BOX,
    LOOSE_MASK,
    MISSING,
    SPURIOUS,
    WRONG_CLASS,
    Finding,
    build_edits,
    find_unsafe_edits,
    make_blocked_edit_predicate,
)
from .decisions import Ledger, as_box
from .matching import ABSENT, SAME_OBJECT_IOU, ImageIndex, compute_mask_box, group_by_key
from .resolution import IMAGE_ROW, SAME_ANSWER_IOU, DecisionResolver, MergedDecision

ACCEPTED = "accepted"
REJECTED = "rejected"
CORRECTED = "corrected"
CONFLICT = "conflict"
IMAGE_REMOVED = "image removed"


class Outcome(NamedTuple):
    """An edit that the model proposed or a reviewer made, and its status.

    Attributes:
        finding: Its ``applied`` says whether the corrected data set has the edit.
        decision: ``accepted``, ``rejected``, ``conflict``, ``corrected`` for a reviewer's edit, ``image removed`` for
            an unanswered finding of a removed image, or empty while undecided.
        merged_decision: The merged decision that determined it.
    """

    finding: Finding
    decision: str = ""
    merged_decision: MergedDecision | None = None


class ReviewItem(NamedTuple):
    """One annotation, object or image to review. ``members`` are the indices of its findings or image issues."""

    image: int
    row: int
    members: Sequence[int]
    merged_decision: MergedDecision | None


class Review:
    """The state of a review, which is a function of the findings and the ledger."""

    def __init__(
        self, dataset: Dataset, findings: Sequence[Finding], ledger: Ledger, image_issues: Sequence[ImageIssue] = ()
    ) -> None:
        self.dataset = dataset
        self.findings = findings
        self.ledger = ledger
        self.image_issues = image_issues
        self.index = ImageIndex(dataset)
        self.barred = make_blocked_edit_predicate(dataset.images)
        resolver = DecisionResolver(self.index, ledger)
        self.merged_decisions = resolver.merged_decisions
        self.unmatched_decisions = resolver.unmatched_decisions
        self._has_masks = any(image.masks for image in dataset.images)
        self._merged_by_row = group_by_key(((merged.image, merged.row), merged) for merged in self.merged_decisions)
        self._merged_by_image = group_by_key(
            (merged.image, merged) for merged in self.merged_decisions if merged.row >= 0
        )

    def get_merged_decision(self, image_index: int, row: int) -> MergedDecision | None:
        return self._merged_by_row.get((image_index, row), [None])[0]

    def format_name(self, image_index: int, row: int) -> str:
        """Name an annotation as ``findings.csv`` does."""
        name = self.index.names[image_index]
        if row >= 0 and self.dataset.task == DETECTION:
            return f"{name} #{self.dataset.images[image_index].get_annotation_id(row)}"
        return name

    @property
    def conflicts(self) -> list[MergedDecision]:
        return [merged for merged in self.merged_decisions if merged.disputed]

    @cached_property
    def removed(self) -> list[int]:
        """The images that reviewers have removed. In classification, deleting the annotation does that too."""
        is_classification = self.dataset.task != DETECTION
        deleted = (merged for merged in self.merged_decisions if merged.exists is False)
        return sorted({merged.image for merged in deleted if is_classification or merged.row == IMAGE_ROW})

    @cached_property
    def complete_indices(self) -> dict[int, list[str]]:
        """The images that are marked complete, each with the ids of the decisions that mark it.

        An image is left out if it has a conflict, or if an annotation has been added, changed or lost since.
        """
        excluded = {*self.removed, *(merged.image for merged in self.conflicts)}
        unmatched_ids = [decision.id for decision, _ in self.unmatched_decisions if decision.is_completion]
        ids_by_image = group_by_key(
            (merged.image, decision.id)
            for merged in self.merged_decisions
            if merged.row == IMAGE_ROW and merged.image not in excluded
            for decision in merged.decisions
            if decision.is_completion and not any(other.startswith(decision.id) for other in unmatched_ids)
        )
        return {
            index: ids
            for index, ids in ids_by_image.items()
            if all(self.get_merged_decision(index, row) for row in range(len(self.dataset.images[index].labels)))
        }

    @cached_property
    def outcomes(self) -> list[Outcome]:
        """One for each finding, and then one for each reviewer's edit that no finding proposes."""
        unproposed = {
            id(merged): {edit.kind: edit for edit in self._derive_edits(merged)} for merged in self.merged_decisions
        }
        outcomes = []
        for finding, merged in zip(self.findings, self._merged_by_finding, strict=True):
            if merged is None or not answers_kind(merged, finding.kind):
                is_applied = finding.applied and not self._deletes_last_duplicate(finding)
                outcomes.append(Outcome(finding._replace(applied=is_applied)))
            elif (edit := unproposed.get(id(merged), {}).get(finding.kind)) and _is_same_edit(edit, finding):
                outcomes.append(Outcome(finding._replace(applied=edit.applied), ACCEPTED, merged))
                del unproposed[id(merged)][finding.kind]
            else:
                status = CONFLICT if merged.disputed else REJECTED
                outcomes.append(Outcome(finding._replace(applied=False), status, merged))
        for merged in self.merged_decisions:
            outcomes += [Outcome(edit, CORRECTED, merged) for edit in unproposed[id(merged)].values()]
        return self._close_removed_images(self._revert_unsafe_edits(outcomes))

    @property
    def blocked_edits(self) -> list[Finding]:
        """Reviewers' edits that the data set does not allow, such as a move that its mask cannot follow."""
        removed = set(self.removed)
        requested = (outcome.finding for outcome in self.outcomes if outcome.decision in (ACCEPTED, CORRECTED))
        return [finding for finding in requested if not finding.applied and finding.image not in removed]

    def edits(self) -> list[EditedBoxes]:
        return build_edits(self.dataset.images, [outcome.finding for outcome in self.outcomes])

    @cached_property
    def items(self) -> list[ReviewItem]:
        """All that has a finding or a decision, except what was only listed as checked."""
        # Each missing object is an item of its own, although they share the row ABSENT.
        members = group_by_key(
            ((finding.image, finding.row, index if finding.row == ABSENT else 0), index)
            for index, finding in enumerate(self.findings)
        )
        members |= group_by_key(((issue.image, IMAGE_ROW, 0), index) for index, issue in enumerate(self.image_issues))
        items = []
        for (image_index, row, _), indices in members.items():
            merged = (
                self.get_merged_decision(image_index, row) if row == IMAGE_ROW else self._merged_by_finding[indices[0]]
            )
            items.append(ReviewItem(image_index, row, indices, merged))
        listed_ids = {id(item.merged_decision) for item in items}
        return items + [
            ReviewItem(merged.image, merged.row, (), merged)
            for merged in self.merged_decisions
            if id(merged) not in listed_ids and (merged.exists, merged.label, merged.box) != (None, None, None)
        ]

    def _close_removed_images(self, outcomes: list[Outcome]) -> list[Outcome]:
        removed = set(self.removed)
        for index, (finding, status, merged) in enumerate(outcomes):
            if finding.image in removed:
                removal = self.get_merged_decision(finding.image, IMAGE_ROW)
                outcomes[index] = Outcome(finding._replace(applied=False), status or IMAGE_REMOVED, merged or removal)
        return outcomes

    def _revert_unsafe_edits(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Revert the model's edits that would create a defect together with reviewers' edits."""
        reviewed_images = {merged.image for merged in self.merged_decisions}
        indices = [index for index, outcome in enumerate(outcomes) if outcome.finding.image in reviewed_images]
        findings = [outcomes[index].finding for index in indices]
        decided = {position for position, index in enumerate(indices) if outcomes[index].decision}
        for position in find_unsafe_edits(self.dataset.images, findings, decided):
            outcomes[indices[position]] = Outcome(findings[position]._replace(applied=False))
        return outcomes

    def _derive_edits(self, merged: MergedDecision) -> Iterator[Finding]:
        """Yield the edits that make the data set agree with a merged decision."""
        image = self.dataset.images[merged.image]
        row = merged.row
        # A data set that has lost its masks since the decision takes the box alone.
        accepts_mask = row in image.masks if row >= 0 else self._has_masks
        mask_box = compute_mask_box(merged.mask, image.size) if merged.mask and accepts_mask else None
        mask = merged.mask if mask_box else None
        box = mask_box or merged.box

        def create_edit(kind: str, box: Sequence[float], label: int, mask: Runs | None = None) -> Finding:
            edit = Finding(kind, merged.image, row, 1.0, list(box), label, True, mask)
            return edit._replace(applied=not self.barred(edit))

        if row == ABSENT and merged.exists and box and merged.label is not None:
            yield create_edit(MISSING, box, merged.label, mask)
        if row < 0:
            return
        current_label = int(image.labels[row])
        current_box = as_box(image.boxes[row])
        if merged.exists is False:
            if self.dataset.task == DETECTION:
                yield create_edit(SPURIOUS, current_box, current_label)
            return
        if merged.label is not None and merged.label != current_label:
            yield create_edit(WRONG_CLASS, current_box, merged.label)
        if box and (mask or box != current_box):
            yield create_edit(LOOSE_MASK if mask else LOOSE_BOX, box, current_label, mask)

    @cached_property
    def _merged_by_finding(self) -> list[MergedDecision | None]:
        return [
            self.get_merged_decision(finding.image, finding.row) if finding.row >= 0 else self._match_object(finding)
            for finding in self.findings
        ]

    def _match_object(self, finding: Finding) -> MergedDecision | None:
        """Return the merged decision on a missing object: on that proposal, on its location, or on its whole image."""
        class_name = self.dataset.classes[finding.label]
        best_match = None
        best_iou = 0.0
        for merged in self._merged_by_row.get((finding.image, ABSENT), ()):
            seen = [decision.given for decision in merged.decisions if decision.given]
            iou = compute_iou(finding.box, [merged.box or seen[0].box, *(given.box for given in seen)]).max()
            has_same_class = finding.label == merged.label or any(given.label == class_name for given in seen)
            min_iou = SAME_OBJECT_IOU if has_same_class else SAME_ANSWER_IOU if merged.exists else 1
            if iou > max(best_iou, min_iou):
                best_match = merged
                best_iou = iou
        if best_match:
            return best_match
        for merged in self._merged_by_image.get(finding.image, ()):
            # A box that a reviewer has moved to this location, or has deleted from it.
            box = self.dataset.images[finding.image].boxes[merged.row] if merged.exists is False else merged.box
            if box is not None and compute_iou(finding.box, [box])[0] > SAME_ANSWER_IOU:
                return MergedDecision(finding.image, ABSENT, False, None, None, merged.decisions)
        on_image = self.get_merged_decision(finding.image, IMAGE_ROW)
        return on_image if on_image and on_image.is_checked else None

    def _deletes_last_duplicate(self, finding: Finding) -> bool:
        """Tell whether the model would delete a box as the duplicate of one that a reviewer deletes."""
        boxes = self.dataset.images[finding.image].boxes
        return finding.kind == SPURIOUS and any(
            merged.exists is False and compute_iou(boxes[finding.row], boxes[merged.row])[0] > SAME_ANSWER_IOU
            for merged in self._merged_by_image.get(finding.image, ())
        )


def answers_kind(merged: MergedDecision, kind: str) -> bool:
    """Tell whether a merged decision settles the findings of one ``kind`` on its subject."""
    value = {WRONG_CLASS: merged.label, LOOSE_BOX: merged.box, LOOSE_MASK: merged.box}.get(kind, merged.exists)
    return merged.is_checked or merged.exists is False or value is not None


def _is_same_edit(edit: Finding, proposed: Finding) -> bool:
    has_same_box = (
        bool(np.abs(np.subtract(edit.box, proposed.box)).max() < BOX_EQUALITY_TOLERANCE) and edit.mask == proposed.mask
    )
    has_same_class = edit.label == proposed.label
    if proposed.kind in GEOMETRY_KINDS:
        return has_same_box
    return {SPURIOUS: True, WRONG_CLASS: has_same_class, MISSING: has_same_box and has_same_class}[proposed.kind]
