"""Turn the answer on one row of findings into a decision on one field of its annotation: class, box or existence."""

import hashlib
from collections.abc import Mapping, Sequence

from ..findings import LOOSE_BOX, LOOSE_MASK, MISSING, SPURIOUS, WRONG_CLASS
from .calibration import Calibration
from .decisions import ADD, ANNOTATION, CHANGE, DELETE, IMAGE, KEEP, OBJECT, Decision, Given
from .outcomes import Review
from .resolution import get_answer
from .table_parsing import TableAnswer


def convert_answer(answer: TableAnswer, review: Review, calibration: Calibration) -> Decision:
    """Return a decision with no id, reviewer or time yet. The confidences of ``answer`` include ``calibration``."""
    proposals = tuple(
        proposal._replace(confidence=calibration.invert_confidence(proposal.kind, proposal.label, proposal.confidence))
        for proposal in answer.proposals
    )
    decision = create_decision(review, answer.image, answer.given)._replace(proposals=proposals)
    edit = answer.edit
    if answer.kind == MISSING:
        decision = decision._replace(subject=OBJECT)
    elif edit:
        decision = decision._replace(only_kind=LOOSE_BOX if edit.kind == LOOSE_MASK else edit.kind)
    if not answer.is_accepted:
        return decision
    if edit is None or edit.kind == SPURIOUS:
        return decision._replace(answer=DELETE)
    return decision._replace(
        answer=ADD if edit.kind == MISSING else CHANGE,
        label=edit.label if edit.kind in (WRONG_CLASS, MISSING) else None,
        box=None if edit.kind == WRONG_CLASS else edit.box,
        mask=answer.mask,
    )


def replace_decisions(replaced: Sequence[Decision], new: Mapping[str, Decision], timestamp: str) -> list[Decision]:
    """Return the decisions that replace ``replaced``. ``new`` has those on one subject, by their ``only_kind``.

    The replaced decisions' answers on the other fields stay in effect, under their reviewers' names.
    """
    subject = next(iter(new.values()))
    carried = [part for decision in replaced for part in split_by_field(decision, subject)]
    carried = [part for part in carried if part.only_kind not in new and not _contradicts(part, [*new.values()])]
    timestamp = max([timestamp, *(decision.timestamp for decision in replaced)])
    replaced_ids = tuple(sorted(decision.id for decision in replaced))
    return [decision._replace(timestamp=timestamp, replaces=replaced_ids) for decision in [*new.values(), *carried]]


def create_decision(review: Review, image_index: int, given: Given | None) -> Decision:
    """Return a decision to keep an annotation or an image, with no id, reviewer or time yet."""
    return Decision(
        id="",
        reviewer="",
        timestamp="",
        subject=ANNOTATION if given else IMAGE,
        answer=KEEP,
        image=review.index.names[image_index],
        given=given,
        digest=review.index.get_key(image_index),
        size=tuple(map(float, review.dataset.images[image_index].size)),
    )


def split_by_field(decision: Decision, subject: Decision) -> list[Decision]:
    """Restate a decision on an annotation as one decision for each field that it answers, on ``subject``."""
    if not (subject.subject == ANNOTATION and subject.given):
        return []
    exists, label, box = get_answer(decision)
    kept = subject._replace(
        reviewer=decision.reviewer, answer=KEEP, label=None, box=None, mask=None, bulk=decision.bulk
    )
    parts = {}
    if exists is not None:
        parts[SPURIOUS] = kept if exists else kept._replace(answer=DELETE)
    if label:
        parts[WRONG_CLASS] = kept if label == subject.given.label else kept._replace(answer=CHANGE, label=label)
    if box:
        is_given = box == subject.given.box and not decision.mask
        parts[LOOSE_BOX] = kept if is_given else kept._replace(answer=CHANGE, box=box, mask=decision.mask)
    return [part._replace(id=compute_id(subject.id, decision.id, kind), only_kind=kind) for kind, part in parts.items()]


def _contradicts(carried: Decision, new: Sequence[Decision]) -> bool:
    """A deletion and a correction exclude each other."""
    return any({carried.answer, decision.answer} == {DELETE, CHANGE} for decision in new)


def compute_id(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
