"""Match the rows of a filled-in ``findings.csv`` or ``images.csv``, as a spreadsheet saved it, to a review."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from unicodedata import normalize

import numpy as np

from ...data.box_ops import compute_iou
from ...data.masks.encoding import Runs
from ...data.records import DETECTION
from ...data.results.image_issues import IMAGE_KINDS
from ...utils.errors import UsageError
from ...utils.output import escape_undecodable
from ..findings import GEOMETRY_KINDS, KINDS, LOOSE_MASK, MISSING, SPURIOUS, WRONG_CLASS
from ..storage.tables import CORNERS, REVIEWER_SEPARATOR
from .decisions import Box, Given, Proposal, as_box, has_area
from .matching import ABSENT, SAME_OBJECT_IOU, describe_annotations, group_by_key
from .outcomes import ACCEPTED, CONFLICT, CORRECTED, IMAGE_REMOVED, REJECTED, Review
from .resolution import MergedDecision
from .rows import REMOVED, REVIEWED, SAME_CONFLICT, FindingRow, list_finding_rows, list_image_rows

YES_WORDS = "yes", "y", "true", "1"
NO_WORDS = "no", "n", "false", "0"
ACCEPT_WORDS = ACCEPTED, "accept", "ok", CORRECTED, *YES_WORDS
REJECT_WORDS = REJECTED, "reject", *NO_WORDS
UNANSWERED_WORDS = "", "undecided", CONFLICT, SAME_CONFLICT, IMAGE_REMOVED
UNIT_BOX = (0.0, 0.0, 1.0, 1.0)
CELL_TOLERANCE = 0.51  # Pixels. A spreadsheet saves numbers as it displays them, which may be without decimals.

Cells = Mapping[str, str]
"""A row's text by column name. A column that the table lacks is empty."""


class TableAnswer(NamedTuple):
    """A row with an answer.

    Attributes:
        image: An index into the data set's images.
        given: The annotation or the proposed object, or ``None`` in ``images.csv``.
        kind: The kind of the finding or image issue.
        is_accepted: The answer.
        reviewers: The names in the ``by`` column.
        is_as_written: Whether the ``applied`` or ``removed`` column agrees with the answer, as it does after ``apply``.
        is_current: Whether the review has this status and edit already.
        merged: The merged decision that the review has on the subject.
        edit: The proposal, with the class and box that the row has.
        mask: The mask that goes with ``edit``.
        proposals: All that the model proposes on the subject.
        is_edited: Whether ``edit`` differs from the proposal.
    """

    image: int
    given: Given | None
    kind: str
    is_accepted: bool
    reviewers: Sequence[str]
    is_as_written: bool
    is_current: bool
    merged: MergedDecision | None
    edit: Proposal | None = None
    mask: Runs | None = None
    proposals: Sequence[Proposal] = ()
    is_edited: bool = False


class RowParser:
    """Parses rows against a review. A row that none of its findings matches is read from its own cells."""

    def __init__(self, review: Review) -> None:
        self.review = review
        self.dataset = review.dataset
        self._finding_rows = group_by_key((row.image, row) for row in list_finding_rows(review))
        self._image_rows = {(row.image, row.kind): row for row in list_image_rows(review)}
        self._indices_by_name = group_by_key(
            (escape_undecodable(name), index) for index, name in enumerate(review.index.names)
        )

    def parse_row(self, cells: Cells) -> TableAnswer | None:
        """Return ``None`` for a row without an answer."""
        word = cells["decision"].lower().removesuffix(".0").removesuffix(".")
        if word in UNANSWERED_WORDS:
            return None
        if word not in (*ACCEPT_WORDS, *REJECT_WORDS):
            raise UsageError(f"its decision is '{cells['decision']}'. Write '{ACCEPTED}' or '{REJECTED}', or nothing")
        is_accepted = word in ACCEPT_WORDS
        applied_word = (cells["applied"] or cells["removed"]).lower()
        answer = TableAnswer(
            image=self.find_image(cells["image"], cells["new_class"]),
            given=None,
            kind=cells["kind"].lower(),
            is_accepted=is_accepted,
            reviewers=list(filter(None, cells["by"].split(REVIEWER_SEPARATOR))),
            is_as_written=applied_word in (YES_WORDS if is_accepted else NO_WORDS),
            is_current=False,
            merged=None,
        )
        if answer.kind in KINDS:
            return self._complete_finding_answer(answer, cells)
        if answer.kind not in (*IMAGE_KINDS, REMOVED, REVIEWED):
            raise UsageError(f"its kind is '{cells['kind']}', which is not a kind that `clean` writes")
        row = self._image_rows.get((answer.image, answer.kind))
        return answer._replace(is_current=_has_status(row.status, is_accepted), merged=row.merged) if row else answer

    def find_image(self, name: str, new_class: str = "") -> int:
        """Return the index of an image, which a corrected copy may have in the directory of ``new_class``."""
        indices = self._indices_by_name.get(name) or self.review.index.find_images(
            name, classes=[new_class] if new_class else ()
        )
        if len(indices) != 1:
            raise UsageError(f"it names the image '{name}', which matches {len(indices)} images")
        return indices[0]

    def _complete_finding_answer(self, answer: TableAnswer, cells: Cells) -> TableAnswer:
        candidates = [row for row in self._finding_rows.get(answer.image, []) if row.proposal.kind == answer.kind]
        match = (
            self._match_object(candidates, cells)
            if answer.kind == MISSING
            else self._match_annotation(candidates, cells)
        )
        return self.attach_row(answer, match or self._create_row(answer, cells), cells)

    def attach_row(self, answer: TableAnswer, row: FindingRow, cells: Cells) -> TableAnswer:
        """Return ``answer`` with the subject and the edit of ``row``, whose class and box ``cells`` may overwrite."""
        rows = self._finding_rows.get(answer.image, [])
        edit = self._read_edit(row.proposal, cells) if answer.is_accepted else row.proposal
        is_current = edit == row.proposal and _has_status(row.status, answer.is_accepted)
        mask = row.mask if edit.box == row.proposal.box else None
        if answer.is_accepted and answer.kind == LOOSE_MASK and not (mask or is_current or edit != row.proposal):
            raise UsageError("the table does not hold the accepted mask. Apply it to the audit that wrote it")
        siblings = [other for other in rows if row.given and (other.row, other.given) == (row.row, row.given)] or [row]
        return answer._replace(
            given=self._describe_subject(row),
            is_current=is_current,
            merged=row.merged or self._find_merged_decision(row),
            edit=edit,
            is_edited=edit != row.proposal,
            mask=mask,
            proposals=[other.proposal for other in siblings if other.status != CORRECTED],
        )

    def _match_annotation(self, candidates: Sequence[FindingRow], cells: Cells) -> FindingRow | None:
        """Match by the given box, and then by the id, which a spreadsheet may have reformatted."""
        box = self._read_box(cells, "given", "before")
        if box:
            candidates = [row for row in candidates if row.given and _is_same_box(row.given.box, box)]
        by_id = [
            row
            for row in candidates
            if _is_same_text(cells["annotation"], self.dataset.images[row.image].get_annotation_id(row.row))
        ]
        matches = by_id or (candidates if box else [])
        by_class = [row for row in matches if _is_same_text(cells["new_class"], row.proposal.label)]
        return next(iter(by_class or matches), None) if by_id or len(matches) == 1 else None

    def _match_object(self, candidates: Sequence[FindingRow], cells: Cells) -> FindingRow | None:
        boxes = [box for box in (_parse_text_box(cells["after"]), self._read_box(cells, "new", "after")) if box]
        if not (boxes and candidates):
            return candidates[0] if len(candidates) == 1 else None
        ious = np.max([compute_iou(box, [row.proposal.box for row in candidates]) for box in boxes], axis=0)
        return candidates[int(ious.argmax())] if ious.max() > SAME_OBJECT_IOU else None

    def _create_row(self, answer: TableAnswer, cells: Cells) -> FindingRow:
        """Read a finding of another run from the row's cells."""
        given_label = self._resolve_class(cells["given_class"])
        given_box = self._read_box(cells, "given", "before")
        given = Given(given_label, given_box, duplicate_count=1) if given_label and given_box else None
        label = self._resolve_class(cells["new_class"]) or given_label
        box = self._read_box(cells, "new", "after") or given_box
        if not (label and box and (given or answer.kind == MISSING)):
            raise UsageError("it matches no finding, and lacks the class and box that would identify its annotation")
        annotations = describe_annotations(self.dataset.images[answer.image], self.dataset.classes)
        image = self.dataset.images[answer.image]
        rows = [
            row
            for row, annotation in enumerate(annotations)
            if given and annotation.label == given.label and _is_same_box(annotation.box, given.box)
        ]
        rows = [row for row in rows if _is_same_text(cells["annotation"], image.get_annotation_id(row))] or rows
        confidence = _parse_number(cells["confidence"]) or 0.0
        is_applied = cells["applied"].lower() in YES_WORDS
        proposal = Proposal(answer.kind, confidence if 0 <= confidence <= 1 else 0.0, label, box, is_applied)
        if rows:
            return FindingRow(answer.image, rows[0], annotations[rows[0]], proposal, "", None)
        return FindingRow(answer.image, ABSENT, given, proposal, "", None)

    def _describe_subject(self, row: FindingRow) -> Given:
        if row.given is None:
            earlier = [decision.given for decision in row.merged.decisions] if row.merged else []
            is_on_object = row.merged is not None and row.merged.box is not None
            return (is_on_object and earlier[0]) or Given(row.proposal.label, row.proposal.box, duplicate_count=1)
        if row.given.duplicate_count or row.row < 0:
            return row.given
        return describe_annotations(self.dataset.images[row.image], self.dataset.classes)[row.row]

    def _find_merged_decision(self, row: FindingRow) -> MergedDecision | None:
        """An undecided row's annotation may have decisions on other kinds."""
        return self.review.get_merged_decision(row.image, row.row) if row.row >= 0 else None

    def _read_edit(self, proposal: Proposal, cells: Cells) -> Proposal:
        """Return ``proposal`` with the class and the corners that the reviewer has overwritten."""
        label = proposal.label
        box = proposal.box
        has_boxes = self.dataset.task == DETECTION
        if proposal.kind != SPURIOUS:
            after_class = re.sub(r"\s*\[[^[]*\]$", "", cells["after"]) if has_boxes else cells["after"]
            names = [name for name in (cells["new_class"], after_class) if name and not _is_same_text(name, label)]
            if names and not (label := self._resolve_class(names[0]) or ""):
                raise UsageError(f"the data set has no class '{names[0]}'")
        if has_boxes and proposal.kind in (*GEOMETRY_KINDS, MISSING):
            # A cell that a spreadsheet has turned into a date keeps the proposed value.
            values = [_parse_number(cells[f"new_{name}"]) for name in CORNERS]
            corners = as_box(edge if value is None else value for value, edge in zip(values, box, strict=True))
            boxes = (corners, _parse_text_box(cells["after"]) or box)
            box = next((edited for edited in boxes if not _is_same_box(edited, box)), box)
            if not has_area(box):
                raise UsageError(f"its new box {list(box)} has no area")
        if label != proposal.label and proposal.kind not in (WRONG_CLASS, MISSING):
            raise UsageError(f"it changes the class to '{label}', which a '{proposal.kind}' row cannot do")
        return proposal._replace(label=label, box=box)

    def _read_box(self, cells: Cells, prefix: str, text_column: str) -> Box | None:
        if self.dataset.task != DETECTION:
            return UNIT_BOX
        values = [_parse_number(cells[f"{prefix}_{name}"]) for name in CORNERS]
        return _parse_text_box(cells[text_column]) if None in values else as_box(values)

    def _resolve_class(self, text: str) -> str | None:
        if text in self.dataset.classes:
            return text
        names = {name for name in self.dataset.classes if _is_same_text(text, name) or text.lower() == name.lower()}
        return names.pop() if len(names) == 1 else None


def _has_status(status: str, is_accepted: bool) -> bool:
    return status in ((ACCEPTED, CORRECTED) if is_accepted else (REJECTED,))


def _is_same_text(cell: str, text: str) -> bool:
    """Compare a cell with the text that was written to it. A spreadsheet saves ``007`` as ``7``."""
    number = _parse_number(cell)
    is_equal = normalize("NFKC", cell) == normalize("NFKC", escape_undecodable(text).strip())
    return is_equal or (number is not None and number == _parse_number(text))


def _is_same_box(first: Box, second: Box) -> bool:
    return bool(np.abs(np.subtract(first, second)).max() <= CELL_TOLERANCE)


def _parse_number(cell: str) -> float | None:
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _parse_text_box(cell: str) -> Box | None:
    """Parse the box of a ``before`` or ``after`` cell, such as ``dog [10 10 50 50]``."""
    match = re.search(r"\[([^[]*)\]$", cell)
    values = list(map(_parse_number, match[1].split())) if match else []
    return as_box(values) if len(values) == len(CORNERS) and None not in values else None
