"""What a new batch inherits from the review of an earlier audit, and what it reports about that audit."""

import copy
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..data.records import ImageBoxes
from ..data.results.estimates import Estimates
from ..data.results.evidence import NO_HABIT
from .findings import SPURIOUS, Finding
from .review.outcomes import ACCEPTED, REJECTED

MAX_PRINTED_NAMES = 5


def read_habit_acceptance(summary: Mapping[str, Any]) -> dict[tuple[str, str], float]:
    """Return, by kind and class, the accepted fraction of each habit whose cases are mostly decided in ``summary``."""
    totals: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for habit in summary["habits"]:
        totals[habit["kind"], habit["class"]].update({key: habit[key] for key in (ACCEPTED, REJECTED, "undecided")})
    return {
        key: counts[ACCEPTED] / (counts[ACCEPTED] + counts[REJECTED])
        for key, counts in totals.items()
        if counts[ACCEPTED] + counts[REJECTED] > counts["undecided"]
    }


def apply_habit_decisions(
    estimates: Estimates, acceptance: Mapping[tuple[str, str], float], classes: Sequence[str]
) -> Estimates:
    """Make the cases of each decided habit ordinary findings, whose confidence is the habit's ``acceptance``."""
    estimates = copy.deepcopy(estimates)
    for index, habit in enumerate(estimates.report.habits):
        if (fraction := acceptance.get((habit.kind, classes[habit.label]))) is None:
            continue
        rows = estimates.habit == index
        estimates.better_box[rows] = fraction * (1 - estimates.spurious[rows])
        estimates.loose[rows] = estimates.loose[rows].clip(min=fraction)
        estimates.habit[rows] = NO_HABIT
        rows = estimates.found_habit == index
        estimates.found_probability[rows] = fraction
        estimates.found_similarity[rows] = 0
        estimates.found_habit[rows] = NO_HABIT
    return estimates


def keep_masked_annotations(findings: Sequence[Finding], images: Sequence[ImageBoxes]) -> list[Finding]:
    """Only suggest deleting an annotation with a mask. An accurate mask would speak against it, and none is judged."""
    return [
        finding._replace(applied=False)
        if finding.kind == SPURIOUS and finding.row in images[finding.image].masks
        else finding
        for finding in findings
    ]


def summarize_batch(estimates: Estimates) -> dict[str, Any]:
    """Return the ``batch`` entry of ``summary.json``, or no entry if the audit fitted its own models."""
    batch = estimates.report.batch
    return {"batch": batch._asdict()} if batch else {}


def format_batch(batch: Mapping[str, Any]) -> Iterator[str]:
    yield f"Judged by the models of {batch['audit']}."
    listings = {
        "New classes, whose annotations were not judged": batch["new_classes"],
        "Images too unlike the audit's to judge": batch["unfamiliar_images"],
        "Copies of the audit's images": [_format_leak(**leak) for leak in batch["leaks"]],
        "Left out": batch["left_out"],
    }
    yield from (f"{title}: {_format_names(names)}." for title, names in listings.items() if names)


def _format_leak(image: str, audit_image: str, audit_split: str) -> str:
    return f"{image} = {audit_image} ({audit_split})" if audit_split else f"{image} = {audit_image}"


def _format_names(names: Sequence[str]) -> str:
    listed = ", ".join(names[:MAX_PRINTED_NAMES])
    return f"{listed} and {len(names) - MAX_PRINTED_NAMES} more" if len(names) > MAX_PRINTED_NAMES else listed
