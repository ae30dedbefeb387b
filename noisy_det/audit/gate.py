"""Test a data set's error rate against a limit.

The rate is the fraction of the objects, annotated or missing, that have an error of any kind in the given annotations.
Whatever the models could not judge counts as correct for the lower bound, and as wrong for the upper bound.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..data.records import DETECTION, Array
from ..data.results.estimates import FAULTS, LOOSE_MASK, UNKNOWN, Estimates
from ..data.results.evidence import NO_HABIT, RateEstimate
from .findings import WRONG_CLASS
from .review.outcomes import ACCEPTED, Review

PASSED = "passed"
FAILED = "failed"
INCONCLUSIVE = "inconclusive"
LIMIT_SETTING = "max_error_rate"
QUANTILES = (0.05, 0.95)
JEFFREYS_PRIOR_COUNT = 0.5


class ObjectCounts(NamedTuple):
    """Expected numbers of objects: the ``judged`` ones, the ``errors`` among them, and the ``unjudged`` ones."""

    errors: float
    judged: float
    unjudged: float


def summarize_gate(review: Review, estimates: Estimates, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the ``gate`` entry of ``summary.json``, or no entry if the ``settings`` have no limit."""
    if (limit := settings.get(LIMIT_SETTING)) is None:
        return {}
    counts = count_objects(review, estimates)
    rate = read_reference_rate(review, estimates)
    is_measured = rate is not None
    batch = estimates.report.batch
    undetected_rate = batch.undetected_rate if batch else 0.0
    rate = rate or estimate_detectable_rate(counts, undetected_rate)
    unjudged_kinds = _list_unjudged_kinds(review, estimates, is_measured)
    high = 1.0 if unjudged_kinds else rate.high
    status = FAILED if rate.low > limit else PASSED if high <= limit else INCONCLUSIVE
    gate = {
        "status": status,
        "max_error_rate": limit,
        "error_rate": round(rate.value, 4),
        "interval": [round(rate.low, 4), round(high, 4)],
        "is_measured": is_measured,
        "unjudged_objects": 0 if is_measured else round(counts.unjudged),
        "unjudged_kinds": unjudged_kinds,
        "undetected_rate": undetected_rate,
    }
    return {"gate": gate}


def count_objects(review: Review, estimates: Estimates) -> ObjectCounts:
    """A finding that may be the annotation policy leaves its object unjudged, until a reviewer decides on it."""
    is_counted = _mark_counted_annotations(review)
    is_correct = (1 - estimates.wrong_class) * (1 - estimates.spurious)
    # A move that was learned from reference images raises only `better_box`. A suggestion stays below a half.
    loose = np.maximum(estimates.loose, estimates.better_box * (estimates.better_box > 0.5))
    is_correct = is_correct * (1 - np.maximum(loose, np.nan_to_num(estimates.loose_mask)))
    is_judged = estimates.judged & ~estimates.is_review_only
    habit_rows = np.flatnonzero(estimates.found_habit != NO_HABIT)
    missing_count = float(np.delete(estimates.found_probability, habit_rows).sum())
    unjudged_missing_count = 0
    offsets = np.cumsum([0] + [len(image.labels) for image in review.dataset.images])
    for finding, status, _ in review.outcomes:
        if finding.habit and finding.row < 0:
            missing_count += status == ACCEPTED
            unjudged_missing_count += not status
        elif finding.habit:
            is_correct[offsets[finding.image] + finding.row] *= status != ACCEPTED
            is_judged[offsets[finding.image] + finding.row] &= bool(status)
    return ObjectCounts(
        errors=float((1 - is_correct[is_counted & is_judged]).sum()) + missing_count,
        judged=int((is_counted & is_judged).sum()) + missing_count,
        unjudged=int((is_counted & ~is_judged).sum()) + unjudged_missing_count,
    )


def estimate_detectable_rate(counts: ObjectCounts, undetected_rate: float = 0.0) -> RateEstimate:
    """Return the rate among the judged objects, and Jeffreys' 90% interval widened by the unjudged ones.

    ``undetected_rate`` is that of the errors which the models are known to miss. It raises the upper bound.
    """
    from scipy.special import betaincinv  # Its import takes a third of a second, which `apply` seldom needs.

    if not counts.judged:
        return RateEstimate(0.0, 0.0, 1.0)
    shape = np.array([counts.errors, counts.judged - counts.errors]) + JEFFREYS_PRIOR_COUNT
    value = counts.errors / counts.judged
    low, high = betaincinv(*shape, QUANTILES).tolist()
    judged_fraction = counts.judged / (counts.judged + counts.unjudged)
    high = max(high, value) * judged_fraction + 1 - judged_fraction + undetected_rate
    return RateEstimate(value, min(low, value) * judged_fraction, min(high, 1.0))


def read_reference_rate(review: Review, estimates: Estimates) -> RateEstimate | None:
    """Return the rate that was measured on random reference images, if there were any."""
    report = estimates.report
    if report.error_count is None:
        return None
    missing_rate = report.rates["missing"].value
    object_count = _mark_counted_annotations(review).sum() / max(1 - missing_rate, 1e-3)
    return RateEstimate._make(min(float(count / object_count), 1.0) for count in report.error_count)


def measure_undetected_rate(review: Review, estimates: Estimates) -> float:
    """Return by how much the reference's rate exceeds the detectable one beyond its sampling error, or else 0."""
    measured = read_reference_rate(review, estimates)
    if measured is None:
        return 0.0
    counts = count_objects(review, estimates)
    return round(max(measured.low - counts.errors / max(counts.judged, 1), 0.0), 4)


def format_gate(gate: Mapping[str, Any]) -> Iterator[str]:
    low, high = gate["interval"]
    subject = "The error rate on the reference images" if gate["is_measured"] else "The rate of detectable errors"
    yield (
        f"Gate {gate['status']}. {subject} is {gate['error_rate']:.1%} (90% interval: {low:.1%} to {high:.1%}), "
        f"and the limit is {gate['max_error_rate']:.1%}."
    )
    if gate["status"] != INCONCLUSIVE:
        return
    if gate["unjudged_kinds"]:
        yield f"These kinds of error could not be judged: {', '.join(gate['unjudged_kinds'])}."
    if gate["unjudged_objects"]:
        yield f"Objects that were not judged, or belong to an undecided habit: {gate['unjudged_objects']}."
    if gate["undetected_rate"]:
        yield f"By the audit's reference, the models miss errors in {gate['undetected_rate']:.1%} of the objects."
    yield "The interval includes the limit. More images narrow it, and a reference measures what is not judged."


def _mark_counted_annotations(review: Review) -> Array:
    return ~np.concatenate([image.is_ignored for image in review.dataset.images])


def _list_unjudged_kinds(review: Review, estimates: Estimates, is_measured: bool) -> list[str]:
    """Reference images measure every kind but loose masks."""
    dataset = review.dataset
    kinds = [kind for kind, bounds in zip(FAULTS, estimates.bounds, strict=True) if tuple(bounds) == UNKNOWN]
    if dataset.task != DETECTION:
        return [kind for kind in kinds if kind == WRONG_CLASS]
    has_unjudged_masks = any(image.masks for image in dataset.images) and (is_measured or not estimates.has_masks)
    return [*([] if is_measured else kinds), *([LOOSE_MASK] if has_unjudged_masks else [])]
