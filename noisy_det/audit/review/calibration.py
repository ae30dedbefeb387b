"""Recalibrate the model's confidences on reviewers' answers, by kind of finding and by class."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...data.box_ops import compute_iou
from ...data.records import Array
from ..findings import GEOMETRY_KINDS, KINDS, LOOSE_MASK, MISSING, SPURIOUS, WRONG_CLASS, Finding
from .decisions import ADD, CHANGE, DELETE, Box, Decision, Proposal
from .matching import SAME_OBJECT_IOU

# Standard deviations, in logits, of the Gaussian priors on the shift of a kind and of one class within it.
KIND_PRIOR_STD = 1.0
CLASS_PRIOR_STD = 0.7


class Calibration(NamedTuple):
    """``shifts[kind][class]`` is added to the logit of a confidence. The empty name stands for all other classes."""

    shifts: Mapping[str, Mapping[str, float]] = {}

    @classmethod
    def fit(cls, decisions: Iterable[Decision]) -> "Calibration":
        """Fit a logistic regression for each kind. Choosing what to review by confidence does not bias it."""
        samples = [sample for decision in decisions if not decision.bulk for sample in _list_samples(decision)]
        samples_by_kind = {kind: [sample for sample in samples if sample[0].kind == kind] for kind in KINDS}
        return cls({kind: _fit_shifts(subset) for kind, subset in samples_by_kind.items() if subset})

    def get_shift(self, kind: str, class_name: str) -> float:
        shifts = self.shifts.get(kind, {})
        return shifts.get(class_name, shifts.get("", 0.0))

    def get_raw_confidence(self, finding: Finding, classes: Sequence[str]) -> float:
        """Return a finding's confidence before this calibration was applied to it."""
        return self.invert_confidence(finding.kind, classes[finding.label], finding.confidence)

    def invert_confidence(self, kind: str, class_name: str, confidence: float) -> float:
        shift = self.get_shift(kind, class_name)
        return round(float(shift_logit(confidence, -shift)), 4) if shift else confidence


def shift_logit(confidence: Array | float, shift: Array | float) -> Array:
    """Add ``shift`` to the logit of ``confidence``. Confidences of 0 and 1 are unchanged."""
    odds = np.multiply(confidence, np.exp(shift))
    return odds / (odds + 1 - confidence)


def _list_samples(decision: Decision) -> Iterator[tuple[Proposal, bool]]:
    """Yield the proposals that a decision answers, and whether each was correct."""
    for proposal in decision.proposals:
        is_answered = decision.only_kind in (
            "",
            *(GEOMETRY_KINDS if proposal.kind in GEOMETRY_KINDS else [proposal.kind]),
        )
        if is_answered and 0 < proposal.confidence < 1 and decision.given:
            yield proposal, _is_correct(proposal, decision, decision.given.box)


def _is_correct(proposal: Proposal, decision: Decision, given_box: Box) -> bool:
    if proposal.kind == SPURIOUS:
        return decision.answer == DELETE
    if decision.answer not in (CHANGE, ADD):
        return False
    if proposal.kind == WRONG_CLASS:
        return decision.label == proposal.label
    if proposal.kind == LOOSE_MASK and decision.box == proposal.box:  # The box may be the given one too.
        return bool(decision.mask)
    proposed_iou, given_iou = compute_iou(decision.box or given_box, [proposal.box, given_box])
    if proposal.kind == MISSING:
        return bool(decision.label == proposal.label and proposed_iou > SAME_OBJECT_IOU)
    return bool(proposed_iou > given_iou)


def _fit_shifts(samples: list[tuple[Proposal, bool]]) -> dict[str, float]:
    """Find the MAP shifts of one kind, and of each of its classes."""
    from scipy.optimize import minimize

    class_names, class_indices = np.unique([proposal.label for proposal, _ in samples], return_inverse=True)
    confidences, targets = np.array([(proposal.confidence, is_correct) for proposal, is_correct in samples]).T
    offsets = np.log(confidences / (1 - confidences))
    precisions = np.array([KIND_PRIOR_STD, *[CLASS_PRIOR_STD] * len(class_names)]) ** -2

    def compute_loss_and_gradient(parameters: Array) -> tuple[float, Array]:
        shifts = parameters[0] + parameters[1:][class_indices]
        logits = offsets + shifts
        loss = (np.logaddexp(0, logits) - targets * logits).sum() + precisions @ parameters**2 / 2
        residuals = shift_logit(confidences, shifts) - targets
        return loss, np.append(residuals.sum(), np.bincount(class_indices, residuals)) + precisions * parameters

    kind_shift, *class_shifts = minimize(compute_loss_and_gradient, np.zeros_like(precisions), jac=True).x.tolist()
    totals = [round(kind_shift + shift, 4) for shift in class_shifts]
    return {"": round(kind_shift, 4)} | dict(zip(class_names.tolist(), totals, strict=True))
