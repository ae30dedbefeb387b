"""Habits as groups of findings, which one decision accepts or rejects."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from ..findings import LOOSE_BOX, MISSING, Finding
from .decisions import KEEP, OBJECT, Decision
from .matching import group_by_key
from .outcomes import ACCEPTED, REJECTED, Review
from .rows import list_finding_rows


def summarize_habits(review: Review) -> list[dict[str, Any]]:
    """Return the ``habits`` of ``summary.json``, largest first. ``undecided`` counts only edits that can be made."""
    classes = review.dataset.classes
    rows_by_habit = group_by_key(
        ((row.proposal.kind, row.proposal.label, row.habit), row) for row in list_finding_rows(review) if row.habit
    )
    undecided_counts = Counter(
        (finding.kind, classes[finding.label], finding.habit)
        for finding, status, _ in review.outcomes
        if finding.habit and not status and not review.barred(finding)
    )
    habits = [
        {
            "kind": kind,
            "class": class_name,
            "description": description,
            "count": len(rows),
            **{status: sum(row.status == status for row in rows) for status in (ACCEPTED, REJECTED)},
            "undecided": undecided_counts[kind, class_name, description],
        }
        for (kind, class_name, description), rows in rows_by_habit.items()
    ]
    return sorted(habits, key=lambda habit: -habit["count"])


def drop_rejected_habits(
    findings: Sequence[Finding], decisions: Iterable[Decision], classes: Sequence[str]
) -> list[Finding]:
    """Omit new members of a habit that was rejected as a group, since it is the data set's policy."""
    rejected = {
        (MISSING if decision.subject == OBJECT else LOOSE_BOX, decision.given.label, _remove_numbers(decision.habit))
        for decision in decisions
        if decision.habit and decision.given and decision.answer == KEEP
    }
    return [
        finding
        for finding in findings
        if not finding.habit or (finding.kind, classes[finding.label], _remove_numbers(finding.habit)) not in rejected
    ]


def _remove_numbers(description: str) -> str:
    """The measurements in a habit's description vary from run to run."""
    return re.sub(r"[\d.]+", "", description)
