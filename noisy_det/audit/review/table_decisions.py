"""Decisions from a CSV file: a filled-in ``findings.csv`` or ``images.csv``, or a list of checked annotations.

A row answers one field of an annotation: its class, its box or its existence. A table also repeats the decisions that
had been applied when it was written, and those rows are not new answers.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path

from ...data.io.files import read_bytes
from ...data.text.csv_text import CsvText
from ...utils.errors import UsageError, wrap_read_errors
from ...utils.messages import logger
from ..findings import LOOSE_MASK, MISSING
from ..storage.tables import unescape_formula
from .answers import compute_id, convert_answer, create_decision, replace_decisions, split_by_field
from .calibration import Calibration
from .decisions import (
    CHECKED,
    Decision,
    Ledger,
    format_timestamp,
)
from .matching import describe_annotations, group_by_key
from .outcomes import Review
from .resolution import get_answer
from .table_parsing import Cells, RowParser, TableAnswer


class DecisionTable:
    """A CSV file with an ``image`` column."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with wrap_read_errors(str(path)):
            table = CsvText(read_bytes(path), ["image"])
            if table.unclosed_quote_rows:
                raise UsageError(f"row {table.unclosed_quote_rows[0] + 1} has a quote that is never closed")
        # A renamed column, such as "my decision", must not turn a review into a list of checked annotations.
        renamed = [column for name, column in table.columns.items() if "decision" in name]
        columns = {"decision": renamed[0], **table.columns} if renamed else table.columns
        self.has_decision_column = "decision" in columns
        self._rows: dict[int, Cells] = {
            index + 1: defaultdict(
                str, {name: unescape_formula(table.get_cell(index, column)) for name, column in columns.items()}
            )
            for index in table.list_data_rows()
        }

    @property
    def has_answers(self) -> bool:
        return any(cells["decision"] for cells in self._rows.values())

    def read_answers(self, review: Review, calibration: Calibration) -> Ledger:
        """Return the answers that are new to ``review``, whose findings' confidences include ``calibration``."""
        parser = RowParser(review)
        answers = []
        for number, cells in self._rows.items():
            with self._name_row(number):
                answers.append(parser.parse_row(cells))
        builder = _DecisionBuilder(self.path, review, calibration)
        subjects = group_by_key(
            ((answer.image, answer.given, answer.kind == MISSING), answer) for answer in answers if answer
        )
        with wrap_read_errors(str(self.path)):
            decisions = [decision for group in subjects.values() for decision in builder.build_decisions(group)]
        if builder.outdated_count:
            logger.warning(f"{builder.outdated_count} rows of {self.path} are skipped: later decisions replace them.")
        return Ledger(tuple(decisions))

    def read_checked(self, review: Review) -> Ledger:
        """Read the rows as a list of checked annotations, or of whole images where a row names no annotation."""
        parser = RowParser(review)
        decisions: list[Decision] = []
        for number, cells in self._rows.items():
            if cells["annotation"] or cells["kind"] != MISSING:
                with self._name_row(number):
                    image_index = parser.find_image(cells["image"])
                    decisions += self._mark_checked(review, image_index, cells["annotation"].removesuffix(".0"))
        return Ledger(tuple(decisions))

    def _mark_checked(self, review: Review, image_index: int, annotation_id: str) -> Iterator[Decision]:
        image = review.dataset.images[image_index]
        name = review.index.names[image_index]
        selected = [
            given
            for row, given in enumerate(describe_annotations(image, review.dataset.classes))
            if annotation_id in ("", image.get_annotation_id(row))
        ]
        if annotation_id and not selected:
            raise UsageError(f"{name} has no annotation {annotation_id}")
        for given in selected if annotation_id else [*selected, None]:
            decision = create_decision(review, image_index, given)
            yield decision._replace(
                id=compute_id(name, given and tuple(given)), reviewer=self.path.name, answer=CHECKED
            )

    @contextmanager
    def _name_row(self, number: int) -> Iterator[None]:
        with wrap_read_errors(f"row {number} of {self.path}"):
            yield


class _DecisionBuilder:
    """Turns the rows on one subject into decisions."""

    def __init__(self, path: Path, review: Review, calibration: Calibration) -> None:
        self.path = path
        self.review = review
        self.calibration = calibration
        self.outdated_count = 0
        self._modified_time = path.stat().st_mtime
        self._known_ids = {decision.id for decision in review.ledger.decisions}
        self._histories = group_by_key(
            ((decision.image, decision.given), decision) for decision in review.ledger.decisions
        )

    def build_decisions(self, answers: Sequence[TableAnswer]) -> list[Decision]:
        first = answers[0]
        active = {decision for answer in answers if answer.merged for decision in answer.merged.decisions}
        history = {*active, *self._histories.get((self.review.index.names[first.image], first.given), ())}
        listed_reviewers = {name for answer in answers for name in answer.reviewers}
        seen = [decision for decision in active if decision.reviewer in listed_reviewers]
        new = self._select_by_field([answer for answer in answers if self._is_new(answer, history, seen)], history)
        reviewers = {decision.reviewer for decision in new.values()}
        replaced = [decision for decision in active if decision in seen or decision.reviewer in reviewers]
        timestamp = format_timestamp(datetime.fromtimestamp(self._modified_time))
        if not new or any(decision.id in self._known_ids for decision in new.values()):
            return []
        if any(decision.timestamp > timestamp for decision in replaced if decision not in seen):
            self.outdated_count += len(new)
            return []
        return replace_decisions(replaced, new, timestamp)

    def _is_new(self, answer: TableAnswer, history: set[Decision], seen: Sequence[Decision]) -> bool:
        if not _names_earlier_reviewers(answer, history):
            return True
        decision = self._convert_answer(answer, "")
        parts = [part for earlier in seen for part in split_by_field(earlier, decision) or [earlier]]
        earlier_answers = {get_answer(part) for part in parts if part.only_kind == decision.only_kind}
        if answer.is_current or earlier_answers == {get_answer(decision)}:
            return False
        # A row that `apply` wrote and nobody edited can differ from the review only if that has changed since.
        has_changed = answer.merged is None or len({earlier.timestamp for earlier in history}) > 1
        is_outdated = answer.is_as_written and not answer.is_edited and has_changed
        self.outdated_count += is_outdated
        return not is_outdated

    def _select_by_field(self, answers: Sequence[TableAnswer], history: set[Decision]) -> dict[str, Decision]:
        """Return one decision for each field. An accepted row overrides a rejected one, and a mask a box."""
        ordered = sorted(answers, key=lambda answer: (answer.is_accepted, answer.kind == LOOSE_MASK))
        decisions = []
        for answer in ordered:
            is_signed = answer.reviewers and not _names_earlier_reviewers(answer, history)
            decisions.append(self._convert_answer(answer, answer.reviewers[0] if is_signed else self.path.name))
        return {decision.only_kind: decision for decision in decisions}

    def _convert_answer(self, answer: TableAnswer, reviewer: str) -> Decision:
        decision = convert_answer(answer, self.review, self.calibration)._replace(reviewer=reviewer)
        identity = decision.image, answer.given and tuple(answer.given), decision.only_kind, tuple(get_answer(decision))
        return decision._replace(id=compute_id(self.path.name, self._modified_time, identity))


def _names_earlier_reviewers(answer: TableAnswer, history: set[Decision]) -> bool:
    """Tell whether ``apply`` wrote the row's ``by`` cell, so that the row's editor saw those decisions."""
    return bool(answer.reviewers) and set(answer.reviewers) <= {decision.reviewer for decision in history}
