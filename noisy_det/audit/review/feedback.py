"""A rerun that starts from reviewers' decisions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...data import Dataset
from ...data.box_ops import compute_iou
from ...data.records import Array, ImageBoxes, concatenate_annotations
from ...data.results.estimates import Estimates
from ...data.results.image_issues import ImageIssue
from ...data.validation.defects import Defect
from ...utils.messages import logger
from ..audit import Audit
from ..findings import KINDS, Finding, list_findings
from ..summary import list_notices
from .calibration import Calibration, shift_logit
from .decisions import WHOLE_BOX, Decision, Ledger
from .habits import drop_rejected_habits
from .matching import ABSENT, SAME_OBJECT_IOU, group_by_key
from .outcomes import IMAGE_REMOVED, Review
from .resolution import MergedDecision


class ReviewFeedback:
    """A data set as the corrector sees it after a review.

    Attributes:
        images: With the decisions applied. Every row keeps its index: deleted rows are ignored, added rows are last.
        trusted: Marks, over all their annotations, those that are known to be correct.
        complete_images: The final annotations of each image that is marked complete, by image index. ``images`` has
            the given annotations of these images, untrusted, so that the difference can be learned from.
    """

    def __init__(self, dataset: Dataset, ledger: Ledger) -> None:
        self.dataset = dataset
        self.ledger = ledger
        self._review = Review(dataset, [], ledger)
        edits = self._review.edits() if self._review.complete_indices else []
        self.complete_images = {
            index: dataset.images[index].apply_edit(edits[index]) for index in self._review.complete_indices
        }
        self._trusted_images = set(np.flatnonzero(dataset.trusted).tolist())
        undisputed = group_by_key(
            (merged.image, merged)
            for merged in self._review.merged_decisions
            if not merged.disputed and merged.image not in self.complete_images
        )
        results = [_apply_decisions(image, undisputed.get(index, ())) for index, image in enumerate(dataset.images)]
        self.images = [image for image, _ in results]
        self.trusted = np.concatenate(
            [is_verified | (index in self._trusted_images) for index, (_, is_verified) in enumerate(results)]
        )

    def create_audit(
        self,
        estimates: Estimates,
        threshold: float,
        *,
        defects: Sequence[Defect] = (),
        settings: dict[str, Any] | None = None,
        image_faults: Sequence[ImageIssue] = (),
        edited: int | None = None,
        inherited_decisions: Sequence[Decision] = (),
    ) -> Audit:
        """Rank what is undecided, from the estimates for ``images``. Only the first ``edited`` images get edits.

        ``inherited_decisions`` are those of another audit, which also calibrate the confidences.
        """
        calibration = Calibration.fit([*inherited_decisions, *self.ledger.get_active_decisions()])
        classes = self.dataset.classes
        calibrate = make_calibrator(calibration, classes)
        estimates = self.select_given_rows(estimates)
        findings = [
            finding if edited is None or finding.image < edited else finding._replace(applied=False)
            for finding in list_findings(self.dataset.images, estimates, threshold, calibrate=calibrate)
            if finding.image not in self._trusted_images
        ]
        findings = drop_rejected_habits(findings, self.ledger.get_active_decisions(), classes)
        outcomes = Review(self.dataset, findings, self.ledger).outcomes
        # The findings of a removed image stay, so that they reopen if it is restored.
        findings = [
            finding
            for finding, outcome in zip(findings, outcomes, strict=False)
            if outcome.decision in ("", IMAGE_REMOVED)
        ]
        audit = Audit(self.dataset, estimates, findings, defects, settings or {}, image_faults, ledger=self.ledger)
        audit.calibration = calibration
        audit.new = self._find_new_indices(findings, image_faults)
        for notice in list_notices(audit.review):
            logger.warning(notice)
        return audit

    def select_given_rows(self, estimates: Estimates) -> Estimates:
        image_indices, _, _ = concatenate_annotations(self.images)
        counts = np.array([len(image.labels) for image in self.dataset.images])
        rows = np.arange(len(image_indices)) - np.searchsorted(image_indices, image_indices)
        is_given = rows < counts[image_indices]
        columns = {name: getattr(estimates, name)[is_given] for name in Estimates.per_annotation()}
        estimates = replace(estimates, **columns)
        # The rates describe the set as it was given, but the corrector saw it with these errors corrected.
        offsets = np.cumsum([0, *counts])
        for merged in (merged for merged in self._review.merged_decisions if merged.row >= 0):
            index = offsets[merged.image] + merged.row
            image = self.dataset.images[merged.image]
            if merged.exists is False:
                estimates.judged[index] = True
                estimates.spurious[index] = 1
            if merged.label is not None:
                estimates.wrong_class[index] = merged.label != image.labels[merged.row]
            if merged.box and not np.allclose(merged.box, image.boxes[merged.row], atol=0.01):
                estimates.loose[index] = 1
            if merged.mask and estimates.has_masks:
                estimates.loose_mask[index] = 1
        return estimates

    def _find_new_indices(self, findings: Sequence[Finding], issues: Sequence[ImageIssue]) -> list[int] | None:
        """Index the findings, and after them the issues, that no earlier page showed. ``None`` if there was no page."""
        if not self.ledger.shown:
            return None
        images = self.dataset.images
        shown_boxes = group_by_key(
            (image_index, box)
            for entry in self.ledger.shown
            for image_index in self._review.index.find_images(entry.image, entry.digest)
            for box in entry.boxes
        )
        locations = [
            (finding.image, finding.box if finding.row < 0 else images[finding.image].boxes[finding.row])
            for finding in findings
        ]
        locations += [(issue.image, WHOLE_BOX) for issue in issues]
        return [
            index
            for index, (image_index, box) in enumerate(locations)
            if not (compute_iou(box, shown_boxes.get(image_index, ())) > SAME_OBJECT_IOU).any()
        ]


def make_calibrator(calibration: Calibration, classes: Sequence[str]) -> Callable[[str, Array, Array], Array]:
    """Return the ``calibrate`` argument of ``list_findings``."""
    shifts = {kind: np.array([calibration.get_shift(kind, name) for name in classes]) for kind in KINDS}

    def calibrate(kind: str, labels: Array, confidence: Array) -> Array:
        return shift_logit(confidence, shifts[kind][labels]) if kind in calibration.shifts else confidence

    return calibrate


def _apply_decisions(image: ImageBoxes, merged_decisions: Sequence[MergedDecision]) -> tuple[ImageBoxes, Array]:
    """Return the reviewed image, and which of its annotations are verified."""
    is_verified = np.zeros(len(image.labels), bool)
    if not merged_decisions:
        return image, is_verified
    boxes = image.boxes.copy()
    labels = image.labels.copy()
    is_ignored = image.is_ignored.copy()
    for merged in (merged for merged in merged_decisions if merged.row >= 0):
        if merged.box is not None:
            boxes[merged.row] = merged.box
        if merged.label is not None:
            labels[merged.row] = merged.label
        is_ignored[merged.row] |= merged.exists is False
        is_verified[merged.row] = merged.exists is not False and (merged.is_checked or merged.label is not None)
    added = [merged for merged in merged_decisions if merged.row == ABSENT and merged.exists]
    masks = [(merged.row, merged.mask) for merged in merged_decisions if merged.row in image.masks]
    masks += [(row, merged.mask) for row, merged in enumerate(added, len(labels))]
    reviewed = image._replace(
        masks={**image.masks, **{row: mask for row, mask in masks if mask}},
        boxes=np.vstack([boxes, *(np.array(merged.box) for merged in added)]),
        labels=np.array([*labels, *(merged.label for merged in added)], int),
        is_ignored=np.append(is_ignored, np.zeros(len(added), bool)),
    )
    is_added_individually = np.array([not merged.decisions[-1].habit for merged in added], bool)
    return reviewed, np.append(is_verified, is_added_individually)
