"""Record the acceptance or rejection of selected findings, by the rules of the review page."""

import uuid
from collections.abc import Sequence
from datetime import datetime, timezone

from ...utils.errors import UsageError, wrap_read_errors
from ...utils.messages import logger
from ..findings import MISSING, SPURIOUS
from ..review.answers import convert_answer, replace_decisions
from ..review.calibration import Calibration
from ..review.decisions import CHECKED, OBJECT, Decision, Ledger, format_timestamp
from ..review.matching import group_by_key
from ..review.outcomes import Review
from ..review.rows import FindingRow, list_finding_rows
from ..review.table_parsing import RowParser, TableAnswer
from .selection import SelectedRow


def decide_rows(
    review: Review, calibration: Calibration, rows: Sequence[SelectedRow], is_accepted: bool, reviewer: str
) -> Ledger:
    """Return the decisions that give ``rows`` one answer. They overrule the earlier decisions on the same fields.

    A call on several annotations is a bulk action, which does not recalibrate the confidences of a rerun.
    """
    if not (isinstance(reviewer, str) and reviewer.strip()):
        raise UsageError(f"by must be a reviewer's name, not {reviewer!r}.")
    subjects = list(group_by_key((_get_subject_key(row), row) for row in rows).values())
    is_bulk = len(subjects) > 1
    habit_ids = _find_whole_habits(review, rows) if is_bulk else set()
    if is_accepted:
        subjects = _drop_incompatible_edits(review, subjects, is_bulk)
    parser = RowParser(review)
    timestamp = format_timestamp(datetime.now(timezone.utc))
    decisions = []
    for subject_rows in subjects:
        new = {}
        replaced: set[Decision] = set()
        for row in reversed(subject_rows):  # Of two edits to one field, the first row's is kept.
            answer = _parse_answer(parser, row, is_accepted)
            if not answer.is_current:
                decision = convert_answer(answer, review, calibration)
                habit = row.finding.habit if row.id in habit_ids else ""
                new[decision.only_kind] = decision._replace(
                    id=uuid.uuid4().hex[:16], reviewer=reviewer, bulk=is_bulk, habit=habit
                )
                replaced.update(_list_replaceable_decisions(answer))
        if new:
            decisions += replace_decisions(list(replaced), new, timestamp)
    return Ledger(tuple(decisions))


def _get_subject_key(row: SelectedRow) -> tuple[int, int, int]:
    """The findings on one annotation have one key, and each missing object has its own."""
    finding = row.finding
    return finding.image, finding.row, row.id if finding.row < 0 else 0


def _parse_answer(parser: RowParser, row: SelectedRow, is_accepted: bool) -> TableAnswer:
    answer = TableAnswer(
        image=row.finding.image,
        given=None,
        kind=row.finding.proposal.kind,
        is_accepted=is_accepted,
        reviewers=(),
        is_as_written=False,
        is_current=False,
        merged=None,
    )
    with wrap_read_errors(f"row {row.id}"):
        return parser.attach_row(answer, row.finding, row.cells)


def _list_replaceable_decisions(answer: TableAnswer) -> list[Decision]:
    """A missing object can be settled by a decision on a nearby annotation or on its image, which must stay."""
    return [
        decision
        for decision in (answer.merged.decisions if answer.merged else ())
        if decision.answer != CHECKED and (answer.kind != MISSING or decision.subject == OBJECT)
    ]


def _drop_incompatible_edits(
    review: Review, subjects: Sequence[list[SelectedRow]], is_bulk: bool
) -> list[list[SelectedRow]]:
    """A deletion excludes the other edits of its annotation, and a bulk action restores no deleted annotation."""
    deleted = {
        (finding.image, finding.row)
        for finding, _, _ in review.outcomes
        if finding.kind == SPURIOUS and finding.applied
    }
    compatible = []
    for rows in subjects:
        deletions = [row for row in rows if row.finding.proposal.kind == SPURIOUS]
        most_likely = max(rows, key=lambda row: row.finding.proposal.confidence)
        is_deleted = (most_likely.finding.image, most_likely.finding.row) in deleted
        keeps_deletion = most_likely in deletions or (is_deleted and bool(is_bulk or deletions))
        compatible.append(deletions if keeps_deletion else [row for row in rows if row not in deletions])
    if skipped_count := sum(map(len, subjects)) - sum(map(len, compatible)):
        logger.warning(
            f"Rows not accepted, since a deletion and a correction of one box exclude each other: {skipped_count}. "
            "To overrule that, accept such a row by itself."
        )
    return compatible


def _find_whole_habits(review: Review, rows: Sequence[SelectedRow]) -> set[int]:
    """Return the ids of the habits' cases, for each habit whose cases are all in ``rows``.

    A case that has its own decision does not count as part of the group.
    """
    ids_by_habit = group_by_key(
        ((finding.proposal.kind, finding.proposal.label, finding.habit), row_id)
        for row_id, finding in enumerate(list_finding_rows(review))
        if finding.habit and _follows_habit(finding)
    )
    selected_ids = {row.id for row in rows}
    return {row_id for ids in ids_by_habit.values() if selected_ids.issuperset(ids) for row_id in ids}


def _follows_habit(finding: FindingRow) -> bool:
    return finding.merged is None or any(decision.habit for decision in finding.merged.decisions)
