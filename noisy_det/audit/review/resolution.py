"""Merge a ledger's decisions into one for each reviewed annotation, object or image of a data set."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from ...data.box_ops import BOX_EQUALITY_TOLERANCE, compute_iou
from ...data.masks.encoding import Runs
from ...data.records import DETECTION
from ..findings import GEOMETRY_KINDS, LOOSE_MASK, SPURIOUS, WRONG_CLASS
from .decisions import ADD, CHANGE, CHECKED, DELETE, IMAGE, KEEP, OBJECT, Box, Decision, Ledger, as_box, sort_by_time
from .matching import (
    ABSENT,
    ROUNDING_TOLERANCE,
    EditHistory,
    ImageIndex,
    MatchError,
    find_annotation,
    find_object,
    group_by_key,
    has_mask,
)

IMAGE_ROW = -2  # The row of the image itself.
SAME_ANSWER_IOU = 0.8  # No two reviewers drag a box to the same pixel.
SAME_DRAWN_OBJECT_IOU = 0.6

Match = tuple[tuple[int, int], list[Decision]]
"""An image's index and a row, with the decisions on it."""


class MergedDecision(NamedTuple):
    """The merged decisions on one subject. ``exists``, ``label`` and ``box`` are ``None`` where none gives a value.

    Attributes:
        image: An index into the data set's images.
        row: The annotation's, or ``ABSENT`` for an object without one, or ``WHOLE`` for the image.
        decisions: The decisions in effect.
        disputed: Whether they disagree. The disputed part stays as the data set has it.
        mask: The mask that goes with ``box``, if it is not the annotation's given one.
    """

    image: int
    row: int
    exists: bool | None
    label: int | None
    box: Box | None
    decisions: Sequence[Decision]
    disputed: bool = False
    mask: Runs | None = None

    @property
    def is_checked(self) -> bool:
        """Whether all findings on it are rejected. For an image: whether no object in it is missing."""
        return any(decision.answer == CHECKED for decision in self.decisions)


class Answer(NamedTuple):
    """Whether a subject belongs in the data set, and its class and box. ``None`` where no value is given."""

    exists: bool | None
    label: str | None = None
    box: Box | None = None


class Dispute(NamedTuple):
    """The parts of an :class:`Answer` on which reviewers disagree."""

    exists: bool
    label: bool
    box: bool


class UnmatchedDecision(NamedTuple):
    """A decision that does not fit the data set. It stays in the ledger."""

    decision: Decision
    reason: str


class DecisionResolver:
    """Matches a ledger to a data set. The results are ``merged_decisions`` and ``unmatched_decisions``."""

    def __init__(self, index: ImageIndex, ledger: Ledger) -> None:
        self.index = index
        self.dataset = index.dataset
        self.unmatched_decisions: list[UnmatchedDecision] = []
        self._labels_by_name = {name: label for label, name in reversed(list(enumerate(self.dataset.classes)))}
        self._active = set(ledger.get_active_decisions())
        histories = group_by_key((_get_subject_key(decision), decision) for decision in ledger.decisions)
        matches = [match for history in histories.values() for match in self._match_history(history)]
        matches += self._match_through_replaced(ledger, histories)
        matches = _drop_habits_of_complete_images(matches)
        self.merged_decisions = [
            self._merge_decisions(image_index, row, _select_latest(_drop_overridden_habits(decisions)))
            for (image_index, row), groups in sorted(group_by_key(matches).items())
            for decisions in (_group_by_object(groups) if row == ABSENT else [list(chain(*groups))])
        ]
        self._drop_redundant_additions()

    def _match_history(self, history: list[Decision]) -> list[Match]:
        """Match all decisions on one subject, and return the active ones in that image's pixels. At most one match."""
        active_indices = [index for index, decision in enumerate(history) if decision in self._active]
        try:
            image_index = self._find_image(history, history[active_indices[-1]]) if active_indices else None
            if image_index is None:
                return []
            adapted = [self._adapt_to_image(decision, image_index) for decision in history]
            row = self._find_row(image_index, adapted)
        except MatchError as error:
            self.unmatched_decisions += [UnmatchedDecision(history[index], str(error)) for index in active_indices]
            return []
        usable = list(self._filter_usable([adapted[index] for index in active_indices], image_index, row))
        return [((image_index, row), usable)] if usable else []

    def _match_through_replaced(self, ledger: Ledger, histories: Mapping[tuple, list[Decision]]) -> list[Match]:
        """Match a decision that was made on a corrected copy to the original, through the decision that it replaced."""
        decisions_by_id = {decision.id: decision for decision in ledger.decisions}
        all_matches = []
        still_unmatched = []
        for entry in list(self.unmatched_decisions):
            decision = entry.decision
            matches: list[Match] = []
            visited_ids: set[str] = set()
            while not matches and (
                replaced_ids := [key for key in decision.replaces if key in decisions_by_id and key not in visited_ids]
            ):
                visited_ids.add(replaced_ids[0])
                replaced = decisions_by_id[replaced_ids[0]]
                decision = _transfer_answer(decision, replaced)
                self._active.add(decision)
                inactive = [other for other in histories[_get_subject_key(replaced)] if other not in self._active]
                matches = self._match_history([*inactive, decision])
            all_matches += matches
            if not matches:
                still_unmatched.append(entry)
        self.unmatched_decisions = still_unmatched
        return all_matches

    def _find_image(self, history: list[Decision], latest: Decision) -> int | None:
        """Return the image's index, or ``None`` if ``latest`` removes an image that is gone already."""
        is_removal = latest.answer == DELETE and (latest.subject == IMAGE or self.dataset.task != DETECTION)
        classes = EditHistory.from_decisions(history).labels if latest.digest or not is_removal else ()
        indices = self.index.find_images(latest.image, latest.digest, classes)
        is_verifiable_removal = is_removal and latest.digest and indices
        if is_verifiable_removal and not any(self.index.has_content(index, latest.digest) for index in indices):
            if indices == self.index.find_by_name(latest.image):
                raise MatchError("the image of that name is no longer the same")
            return None
        if len(indices) > 1 and latest.given:  # A table may list one file twice, under two classes.
            expected = [self._labels_by_name.get(latest.given.label or "")]
            indices = [index for index in indices if self.dataset.images[index].labels.tolist() == expected] or indices
        if len(indices) > 1:
            raise MatchError(f"{len(indices)} images have that name")
        if not (indices or is_removal):
            raise MatchError("the data set has no such image")
        return indices[0] if indices else None

    def _adapt_to_image(self, decision: Decision, image_index: int) -> Decision:
        """Scale a decision to a resized image, and fill in an unrecorded class from its class directory."""
        given = decision.given
        size = self.dataset.images[image_index].size
        if given and given.label is None and self.index.names[image_index] != decision.image:
            given = given._replace(label=self.index.get_directory_class(decision.image))
        if not (given and decision.size and all(decision.size) and all(size)) or decision.size == tuple(size):
            return decision._replace(given=given)
        scale = np.tile(np.divide(size, decision.size), 2)
        return decision._replace(
            given=given._replace(box=as_box(scale * given.box)),
            box=decision.box and as_box(scale * decision.box),
            proposals=tuple(proposal._replace(box=as_box(scale * proposal.box)) for proposal in decision.proposals),
        )

    def _find_row(self, image_index: int, history: list[Decision]) -> int:
        given = history[0].given
        if given is None:
            return IMAGE_ROW
        image = self.dataset.images[image_index]
        class_names = np.array([self.dataset.classes[label] for label in image.labels], object)
        edits = EditHistory.from_decisions(history)
        if history[0].subject == OBJECT:
            return find_object(image, class_names, edits)
        if self.dataset.task != DETECTION:
            edits = edits._replace(is_deleted=False, boxes=())
        return find_annotation(image, class_names, given, edits)

    def _filter_usable(self, decisions: list[Decision], image_index: int, row: int) -> Iterator[Decision]:
        current_class = self.dataset.classes[self.dataset.images[image_index].labels[row]] if row >= 0 else None
        for decision in decisions:
            given = decision.given
            if given and given.label is None and current_class not in EditHistory.from_decisions([decision]).labels:
                given = given._replace(label=current_class)
                decision = decision._replace(given=given)
            label = decision.label or (given and given.label)
            if given and decision.answer not in (DELETE, CHECKED) and label is None:
                reason = "a file of format 1 does not name the old class"
            elif label and get_answer(decision).exists is not False and label not in self._labels_by_name:
                reason = f"the data set has no class '{label}'"
            else:
                yield decision
                continue
            self.unmatched_decisions.append(UnmatchedDecision(decision, reason))

    def _merge_decisions(self, image_index: int, row: int, decisions: list[Decision]) -> MergedDecision:
        (exists, class_name, box), dispute = merge_answers(decisions)
        given = decisions[-1].given
        if row == IMAGE_ROW or not given:
            return MergedDecision(image_index, row, dispute.exists or exists, None, None, decisions, dispute.exists)
        label = self._labels_by_name.get(class_name or "")
        mask = next((decision.mask for decision in reversed(decisions) if decision.mask and decision.box == box), None)
        is_disputed = any(dispute)
        if row == ABSENT:
            label = self._labels_by_name.get(given.label or "") if label is None else label
            exists = False if is_disputed else exists
            return MergedDecision(image_index, row, exists, label, box or given.box, decisions, is_disputed, mask)
        image = self.dataset.images[image_index]
        current_box = as_box(image.boxes[row])
        if dispute.exists or dispute.label:
            label = int(image.labels[row])
        is_written = has_mask(image, row, mask) if mask else box and _is_box_written(box, current_box, decisions)
        if dispute.exists or dispute.box or is_written:
            box = current_box
            mask = None
        return MergedDecision(image_index, row, dispute.exists or exists, label, box, decisions, is_disputed, mask)

    def _drop_redundant_additions(self) -> None:
        """Add no second box to an object that has been annotated since the decision."""
        reviewed = {(merged.image, merged.row) for merged in self.merged_decisions}

        def is_redundant(merged: MergedDecision) -> bool:
            if merged.row != ABSENT or not merged.exists or not merged.box:
                return False
            image = self.dataset.images[merged.image]
            is_match = (compute_iou(merged.box, image.boxes) > SAME_ANSWER_IOU) & (image.labels == merged.label)
            known_count = max(decision.given.overlap_count for decision in merged.decisions if decision.given)
            return sum((merged.image, row) not in reviewed for row in np.flatnonzero(is_match).tolist()) > known_count

        kept = []
        for merged in self.merged_decisions:
            if is_redundant(merged):
                reason = "the object has been annotated since"
                self.unmatched_decisions += [UnmatchedDecision(decision, reason) for decision in merged.decisions]
            else:
                kept.append(merged)
        self.merged_decisions = kept


def get_answer(decision: Decision) -> Answer:
    given = decision.given
    kind = decision.only_kind
    if decision.answer == KEEP and decision.subject != OBJECT:
        label = given.label if given and kind in ("", WRONG_CLASS) else None
        box = given.box if given and kind in ("", *GEOMETRY_KINDS) else None
        return Answer(True if kind in ("", SPURIOUS) else None, label, box)
    if decision.answer in (CHANGE, ADD):
        return Answer(None if kind in (WRONG_CLASS, *GEOMETRY_KINDS) else True, decision.label, decision.box)
    return Answer(None if decision.answer == CHECKED else False)


def merge_answers(decisions: Sequence[Decision]) -> tuple[Answer, Dispute]:
    """Return the latest value of each part of the answer, and the parts on which the decisions disagree."""
    answers = list(map(get_answer, decisions))
    pairs = list(zip(decisions, answers, strict=True))
    labels = [answer.label for answer in answers if answer.label]
    boxes = [answer.box for answer in answers if answer.box]
    # A reviewer who corrects an annotation implies that the object exists, unless they also delete it.
    deleting_reviewers = {decision.reviewer for decision, answer in pairs if answer.exists is False}
    exists = [answer.exists for answer in answers if answer.exists is not None]
    exists += [
        True for decision in decisions if _implies_object(decision) and decision.reviewer not in deleting_reviewers
    ]
    do_boxes_differ = bool(boxes) and bool(compute_iou(boxes[-1], boxes).min() < SAME_ANSWER_IOU)
    # A mask can change while its box hardly does, so keeping the given mask conflicts with taking another.
    if any(proposal.kind == LOOSE_MASK for decision in decisions for proposal in decision.proposals):
        do_boxes_differ |= len({bool(decision.mask) for decision, answer in pairs if answer.box}) > 1
    latest = Answer(exists[-1] if exists else None, labels[-1] if labels else None, boxes[-1] if boxes else None)
    return latest, Dispute(len(set(exists)) > 1, len(set(labels)) > 1, do_boxes_differ)


def _implies_object(decision: Decision) -> bool:
    """Accepting all findings of one kind says nothing about whether each object exists."""
    return decision.answer == CHANGE and not (decision.bulk and decision.only_kind)


def _get_subject_key(decision: Decision) -> tuple:
    return decision.image, decision.digest, decision.subject, decision.given


def _transfer_answer(decision: Decision, replaced: Decision) -> Decision:
    """Return the answer of ``decision`` on the annotation as it was when ``replaced`` was made."""
    exists, label, box = get_answer(decision)
    negative, positive = {OBJECT: (KEEP, ADD), IMAGE: (DELETE, KEEP)}.get(replaced.subject, (DELETE, CHANGE))
    answer = negative if exists is False else positive
    if answer == CHANGE and not (label or box):
        answer = decision.answer
    if answer == ADD:  # A partial answer leaves the rest of the added object as it was.
        label = label or replaced.label
        box = box or replaced.box
    return replaced._replace(
        id=decision.id,
        reviewer=decision.reviewer,
        timestamp=decision.timestamp,
        only_kind="" if replaced.subject == OBJECT else decision.only_kind,
        bulk=decision.bulk,
        habit=decision.habit,
        is_completion=False,
        answer=answer,
        label=label,
        box=box,
        mask=decision.mask,
    )


def _is_box_written(box: Box, current_box: Box, decisions: Sequence[Decision]) -> bool:
    """Tell whether an annotation has the answered box already, up to its format's rounding."""
    is_unedited = any(
        decision.subject != OBJECT and decision.given and decision.given.box == current_box for decision in decisions
    )
    return bool(
        np.abs(np.subtract(box, current_box)).max() <= (BOX_EQUALITY_TOLERANCE if is_unedited else ROUNDING_TOLERANCE)
    )


def _drop_habits_of_complete_images(matches: list[Match]) -> list[Match]:
    """A decision on a whole habit does not change an image that a reviewer has marked complete."""
    complete_images = {
        image_index
        for (image_index, row), decisions in matches
        if row == IMAGE_ROW and any(decision.is_completion for decision in decisions)
    }
    return [
        ((image_index, row), kept)
        for (image_index, row), decisions in matches
        if (kept := [decision for decision in decisions if not (decision.habit and image_index in complete_images)])
    ]


def _drop_overridden_habits(decisions: list[Decision]) -> list[Decision]:
    """A decision on one member's box or existence overrides that on its whole habit, whichever is later."""
    individual = [decision for decision in decisions if not decision.habit]
    if len(individual) == len(decisions):
        return decisions
    is_overridden = any(answer.box or answer.exists is False for answer in map(get_answer, individual))
    return individual if is_overridden else decisions


def _select_latest(decisions: list[Decision]) -> list[Decision]:
    """Keep each reviewer's latest decisions, and those without a time."""
    ordered = sort_by_time(decisions)
    latest_times = {decision.reviewer: decision.timestamp for decision in ordered}
    return [decision for decision in ordered if decision.timestamp in ("", latest_times[decision.reviewer])]


def _group_by_object(groups: list[list[Decision]]) -> list[list[Decision]]:
    """Merge the boxes that different reviewers drew around one object. Two boxes by one reviewer are two objects."""
    objects: list[list[Decision]] = []
    for group in groups:
        if same_object := next((other for other in objects if _is_same_object(other, group)), None):
            same_object.extend(group)
        else:
            objects.append(list(group))
    return objects


def _is_same_object(first_group: list[Decision], second_group: list[Decision]) -> bool:
    first = first_group[-1]
    second = second_group[-1]
    if not (first.given and second.given):
        return False
    if first.given.identity == second.given.identity:
        return True
    if {decision.reviewer for decision in first_group} & {decision.reviewer for decision in second_group}:
        return False
    is_comparable = first.answer == second.answer == ADD or first.given.label == second.given.label
    iou = compute_iou(first.box or first.given.box, [second.box or second.given.box])[0]
    return is_comparable and iou > SAME_DRAWN_OBJECT_IOU
