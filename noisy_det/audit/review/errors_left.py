"""Estimate the number of errors that the corrected data set still has."""

import math
from collections.abc import Sequence

import numpy as np

from ...data.results.estimates import Estimates
from ..findings import WRONG_CLASS, Finding
from .calibration import Calibration, shift_logit
from .matching import group_by_key
from .outcomes import IMAGE_REMOVED, Outcome, Review
from .resolution import IMAGE_ROW


def compute_error_probabilities(review: Review, estimates: Estimates, calibration: Calibration) -> list[float]:
    """Return for each review item the probability that the corrected set is still wrong there.

    ``calibration`` is the one that the findings' confidences include. It is replaced by a fit to all decisions.
    """
    refitted = Calibration.fit(review.ledger.get_active_decisions())
    classes = review.dataset.classes
    offsets = np.cumsum([0] + [len(image.labels) for image in review.dataset.images])

    def compute_error_probability(finding: Finding) -> float:
        probability = calibration.get_raw_confidence(finding, classes)
        if finding.kind == WRONG_CLASS and not finding.applied:  # Both the given and the proposed class may be wrong.
            index = offsets[finding.image] + finding.row
            probability = max(probability, float(estimates.wrong_class[index] * (1 - estimates.spurious[index])))
        if shift := refitted.get_shift(finding.kind, classes[finding.label]):
            probability = float(shift_logit(probability, shift))
        return 1 - probability if finding.applied else probability

    probabilities = [
        0 if outcome.decision else compute_error_probability(outcome.finding) for outcome in review.outcomes
    ]
    return [
        0 if item.row == IMAGE_ROW else 1 - math.prod(1 - probabilities[index] for index in item.members)
        for item in review.items
    ]


def estimate_errors_left(
    review: Review, estimates: Estimates, calibration: Calibration
) -> tuple[int, Sequence[int] | None]:
    """Return the estimate and its 90% interval. Without reference images, return a lower bound and ``None``."""
    error_count = estimates.report.error_count
    if error_count is None:
        return round(sum(compute_error_probabilities(review, estimates, calibration))), None
    fixed_count = _estimate_fixed_count(review)
    value, low, high = (max(round(count - fixed_count), 0) for count in error_count)
    return value, [low, high]


def _estimate_fixed_count(review: Review) -> float:
    """An annotation is one error, however many edits it needs. The errors of a removed image are gone with it."""
    outcomes_by_subject = group_by_key(
        ((outcome.finding.image, outcome.finding.row if outcome.finding.row >= 0 else ~index), outcome)
        for index, outcome in enumerate(review.outcomes)
        if outcome.finding.applied or outcome.decision == IMAGE_REMOVED
    )
    return sum(max(map(_get_fix_probability, outcomes)) for outcomes in outcomes_by_subject.values())


def _get_fix_probability(outcome: Outcome) -> float:
    """A reviewer's edit is taken as right, unless it was accepted with a whole habit and so was not examined."""
    finding, status, merged = outcome
    if not merged or status == IMAGE_REMOVED:
        return finding.confidence
    proposals = (proposal for decision in merged.decisions if decision.habit for proposal in decision.proposals)
    return next((proposal.confidence for proposal in proposals if proposal.kind == finding.kind), 1)
