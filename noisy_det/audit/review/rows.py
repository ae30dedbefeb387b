"""The rows of ``findings.csv`` and ``images.csv``, which the summary's review counts also come from.

A rerun proposes nothing on what reviewers have settled. The proposals that they answered are kept in their decisions,
and stay listed here.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...data.box_ops import BOX_EQUALITY_TOLERANCE
from ...data.masks.encoding import Runs
from ..findings import GEOMETRY_KINDS, LOOSE_BOX, LOOSE_MASK, MISSING, SPURIOUS, WRONG_CLASS
from .decisions import OBJECT, Decision, Given, Proposal, as_box
from .matching import group_by_key
from .outcomes import ACCEPTED, CONFLICT, CORRECTED, REJECTED, Outcome, Review, answers_kind
from .resolution import IMAGE_ROW, MergedDecision, merge_answers

SAME_CONFLICT = "same conflict"
"""The status of a conflict's further rows, so that each conflict has one row with the status ``conflict``."""
REMOVED = "removed"
REVIEWED = "reviewed"


class FindingRow(NamedTuple):
    """One edit and its status.

    Attributes:
        image: An index into the data set's images.
        row: The annotation's row, or -1 if the data set does not have it.
        given: The annotation before the edit, or ``None`` for a missing object.
        proposal: The edit. Its ``applied`` says whether the corrected data set has it.
        status: As :attr:`Outcome.decision`, or ``same conflict``.
        merged: The merged decision that determined the status.
        mask: The proposed mask, if it is known.
        habit: The description of the habit that the edit belongs to, or empty.
    """

    image: int
    row: int
    given: Given | None
    proposal: Proposal
    status: str
    merged: MergedDecision | None
    mask: Runs | None = None
    habit: str = ""


class ImageRow(NamedTuple):
    """An image issue, or an image without one that was ``removed`` or is in conflict, and its status."""

    kind: str
    image: int
    other: int
    confidence: float
    status: str
    merged: MergedDecision | None


def list_finding_rows(review: Review) -> list[FindingRow]:
    """List the findings, then the proposals that were answered in earlier runs, then the reviewers' edits."""
    rows = [_convert_outcome(review, outcome) for outcome in review.outcomes]
    current = rows[: len(review.findings)]
    corrections = {(id(row.merged), row.proposal.kind): row for row in rows[len(review.findings) :]}
    listed_kinds = group_by_key((id(row.merged), row.proposal.kind) for row in current if row.merged)
    decisions_by_id = {decision.id: decision for decision in review.ledger.decisions}
    removed = set(review.removed)
    earlier = []
    for merged in (merged for merged in review.merged_decisions if merged.row != IMAGE_ROW):
        kinds = listed_kinds.get(id(merged), [])
        answered = [row for row in _list_answered(merged, decisions_by_id) if row.proposal.kind not in kinds]
        for row in answered:
            correction = corrections.pop((id(merged), row.proposal.kind), None) if row.status == ACCEPTED else None
            # Without a correction to make, an accepted edit is in the input already.
            is_applied = correction.proposal.applied if correction else row.status == ACCEPTED
            proposal = row.proposal._replace(applied=is_applied and merged.image not in removed)
            earlier.append(row._replace(proposal=proposal))
    return _mark_conflicts(review, [*current, *earlier, *corrections.values()])


def list_image_rows(review: Review) -> list[ImageRow]:
    removed = set(review.removed)
    disputed = {merged.image for merged in review.conflicts if merged.row == IMAGE_ROW}
    unlisted = sorted((removed | disputed) - {issue.image for issue in review.image_issues})
    issues = [
        *review.image_issues,
        *((REMOVED if index in removed else REVIEWED, index, -1, 1.0) for index in unlisted),
    ]
    rows = []
    for kind, image_index, other, confidence in issues:
        merged = review.get_merged_decision(image_index, IMAGE_ROW)
        if merged and merged.disputed:
            status = CONFLICT if image_index in disputed else SAME_CONFLICT
            disputed.discard(image_index)
        elif image_index in removed:
            status = CORRECTED if kind == REMOVED else ACCEPTED
            merged = merged if merged and merged.exists is False else review.get_merged_decision(image_index, 0)
        else:
            status = REJECTED if merged and merged.exists else ""
        rows.append(ImageRow(kind, image_index, other, confidence, status, merged if status else None))
    return rows


def _convert_outcome(review: Review, outcome: Outcome) -> FindingRow:
    finding, status, merged = outcome
    classes = review.dataset.classes
    image = review.dataset.images[finding.image]
    given = Given(classes[image.labels[finding.row]], as_box(image.boxes[finding.row])) if finding.row >= 0 else None
    proposal = Proposal(finding.kind, finding.confidence, classes[finding.label], as_box(finding.box), finding.applied)
    return FindingRow(finding.image, finding.row, given, proposal, status, merged, finding.mask, finding.habit)


def _list_answered(merged: MergedDecision, decisions_by_id: Mapping[str, Decision]) -> Iterator[FindingRow]:
    """Yield a row for the latest answered proposal of each kind that the decisions, or those they replace, record."""
    history = list(merged.decisions)
    visited_ids = {decision.id for decision in history}
    for decision in history:  # The list grows while it is traversed.
        replaced_ids = [key for key in decision.replaces if key in decisions_by_id and key not in visited_ids]
        visited_ids.update(replaced_ids)
        history += [decisions_by_id[key] for key in replaced_ids]
    proposals = {
        proposal.kind: (proposal, decision) for decision in reversed(history) for proposal in decision.proposals
    }
    for proposal, decision in proposals.values():
        if answers_kind(merged, proposal.kind):
            status = CONFLICT if merged.disputed else ACCEPTED if _accepts(merged.decisions, proposal) else REJECTED
            given = None if proposal.kind == MISSING else decision.given
            habit = decision.habit if proposal.kind in (LOOSE_BOX, MISSING) else ""
            yield FindingRow(merged.image, merged.row, given, proposal, status, merged, habit=habit)


def _accepts(decisions: Sequence[Decision], proposal: Proposal) -> bool:
    answer, _ = merge_answers(decisions)
    if proposal.kind == SPURIOUS or answer.exists is False:
        return proposal.kind == SPURIOUS and answer.exists is False
    has_box = bool(answer.box and np.abs(np.subtract(answer.box, proposal.box)).max() < BOX_EQUALITY_TOLERANCE)
    if proposal.kind in GEOMETRY_KINDS:
        return has_box and (proposal.kind != LOOSE_MASK or any(decision.mask for decision in decisions))
    return answer.label == proposal.label and (proposal.kind == WRONG_CLASS or has_box)


def _mark_conflicts(review: Review, rows: list[FindingRow]) -> list[FindingRow]:
    """Give each conflict on an annotation or object exactly one row with the status ``conflict``."""
    unlisted = {id(merged): merged for merged in review.conflicts if merged.row != IMAGE_ROW}
    marked = [
        row._replace(status=SAME_CONFLICT) if row.status == CONFLICT and not unlisted.pop(id(row.merged), None) else row
        for row in rows
    ]
    return marked + list(map(_create_conflict_row, unlisted.values()))


def _create_conflict_row(merged: MergedDecision) -> FindingRow:
    """Return the row of a conflict that has no proposal. It shows the latest answer that changes the annotation."""
    answer, dispute = merge_answers(merged.decisions)
    given = next(decision.given for decision in merged.decisions if decision.given)
    labels = [decision.label for decision in merged.decisions if decision.label not in (None, given.label)]
    boxes = [decision.box for decision in merged.decisions if decision.box not in (None, given.box)]
    if merged.decisions[0].subject == OBJECT:
        kind = MISSING
    else:
        kind = SPURIOUS if dispute.exists else WRONG_CLASS if dispute.label else LOOSE_BOX
    label = labels[-1] if labels else answer.label or given.label
    proposal = Proposal(kind, 1.0, label or "", (boxes[-1] if boxes else None) or given.box, False)
    return FindingRow(merged.image, merged.row, None if kind == MISSING else given, proposal, CONFLICT, merged)
