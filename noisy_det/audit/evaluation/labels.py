"""The edits that a model is scored against. They cover all splits, and none relies on a model's predictions.

An edit that follows a model's prediction turns that model's mistake into a hit. If an audit was given predictions, its
edits are therefore taken from the estimates that it made without them. That holds whichever model is being scored: a
copy of the file, another threshold or the next checkpoint would be favoured just as much.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...data.box_ops import are_boxes_equal, compute_iou
from ...data.results.predictions import Predictions
from .. import SHORTLIST_CONFIDENCE, THRESHOLD
from ..audit import Audit
from ..findings import GEOMETRY_KINDS, MISSING, Finding, list_findings
from ..review.feedback import make_calibrator
from ..review.matching import SAME_OBJECT_IOU, group_by_key
from ..review.outcomes import ACCEPTED, CORRECTED, Review
from ..review.rows import list_finding_rows


class Corrections(NamedTuple):
    """The suspected errors of an audit.

    Attributes:
        findings: Those that are ``applied`` make the corrected labels. The others are on the short list.
        excluded_count: The number of the audit's edits that are left out since they rely on predictions.
    """

    findings: list[Finding]
    excluded_count: int


def select_corrections(audit: Audit, predictions: Predictions | None = None) -> Corrections:
    """Combine the model's and the reviewers' edits. ``predictions`` are the boxes that will be scored."""
    findings = _apply_in_all_splits(audit)
    undecided = _list_undecided(audit, findings)
    if not audit.settings.get("predictions"):
        reviewed, excluded_count = _select_reviewed(audit, None, predictions)
        return Corrections(reviewed + undecided, excluded_count)

    estimates = audit.independent_estimates
    independent = list_findings(audit.dataset.images, estimates, _get_threshold(audit)) if estimates else []
    reviewed, excluded_count = _select_reviewed(audit, independent, predictions)
    kept = _list_undecided(audit, independent)
    kept_edits = _FindingIndex([finding for finding in kept if finding.applied])
    excluded_count += sum(finding.applied and not kept_edits.find_match(finding) for finding in undecided)
    return Corrections(reviewed + kept, excluded_count)


class _FindingIndex:
    """Looks up the finding that makes the same correction as another one, with a box that may differ."""

    def __init__(self, findings: Sequence[Finding]) -> None:
        self._findings = group_by_key((self._get_key(finding), finding) for finding in findings)

    def find_match(self, edit: Finding) -> Finding | None:
        for finding in self._findings.get(self._get_key(edit), ()):
            if edit.kind != MISSING or compute_iou(edit.box, [finding.box])[0] > SAME_OBJECT_IOU:
                return finding
        return None

    @staticmethod
    def _get_key(finding: Finding) -> tuple[str, int, int, int]:
        return finding.kind, finding.image, finding.row, finding.label


def _get_threshold(audit: Audit) -> float:
    return audit.settings.get("threshold", THRESHOLD)


def _apply_in_all_splits(audit: Audit) -> list[Finding]:
    """Return the audit's findings, with those of the other splits applied by the same rules as in the chosen ones."""
    images = audit.dataset.images
    chosen_count = audit.settings.get("split", len(images))
    if chosen_count == len(images):
        return audit.findings
    calibrate = make_calibrator(audit.calibration, audit.dataset.classes)
    everywhere = list_findings(images, audit.estimates, _get_threshold(audit), calibrate=calibrate)
    edits = {(finding.kind, finding.image, finding.row, *finding.box) for finding in everywhere if finding.applied}
    return [
        finding._replace(applied=(finding.kind, finding.image, finding.row, *finding.box) in edits)
        if finding.image >= chosen_count
        else finding
        for finding in audit.findings
    ]


def _list_undecided(audit: Audit, findings: Sequence[Finding]) -> list[Finding]:
    outcomes = Review(audit.dataset, findings, audit.ledger).outcomes
    undecided = (outcome.finding for outcome in outcomes if not outcome.decision)
    return [finding for finding in undecided if finding.applied or finding.confidence >= SHORTLIST_CONFIDENCE]


def _select_reviewed(
    audit: Audit, independent: Sequence[Finding] | None, predictions: Predictions | None
) -> tuple[list[Finding], int]:
    """Return the reviewers' edits that count, and the number of the others.

    Reviewers see mostly the errors that a source points at. An accepted proposal therefore counts only if the
    ``independent`` findings make it too, and it then has their box. In a complete image, all was seen, so only the
    proposed boxes are in doubt. ``independent`` is ``None`` if the audit had no predictions.
    """
    review = audit.review
    accepted = {(id(row.merged), row.proposal.kind) for row in list_finding_rows(review) if row.status == ACCEPTED}
    short_list = _FindingIndex([finding for finding in independent or () if finding.confidence >= SHORTLIST_CONFIDENCE])
    selected: list[Finding | None] = []
    for edit, status, merged in review.outcomes:
        if status not in (ACCEPTED, CORRECTED) or edit.image in review.removed:
            continue
        has_new_box = edit.kind in (*GEOMETRY_KINDS, MISSING)
        is_proposed = (id(merged), edit.kind) in accepted and (has_new_box or edit.image not in review.complete_indices)
        if is_proposed and independent is not None:
            selected.append(short_list.find_match(edit))
        else:  # The proposal may be from an earlier run, which had predictions.
            is_copy = is_proposed and status == CORRECTED and has_new_box and _is_predicted_box(edit, predictions)
            selected.append(None if is_copy else edit)
    edits = [edit._replace(confidence=1.0, applied=True) for edit in selected if edit]
    return edits, len(selected) - len(edits)


def _is_predicted_box(edit: Finding, predictions: Predictions | None) -> bool:
    if predictions is None:
        return False
    return bool(are_boxes_equal(np.array(edit.box), predictions.boxes[predictions.image == edit.image]).any())
