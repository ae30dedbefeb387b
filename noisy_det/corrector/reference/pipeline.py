"""Correct the reference images exactly, and the others by what held on the reference."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.records import ImageBoxes, concatenate_annotations
from ...data.results.estimates import Estimates
from ...data.results.evidence import NO_HABIT
from ...utils.messages import logger
from ..box_ops import compute_paired_iou, match_boxes
from ..evidence.loose_boxes import BoxScores
from ..evidence.matching import CORRECT_IOU, MIN_MATCH_IOU
from ..evidence.missing_objects import Candidates
from ..evidence.offsets import decode_offsets
from ..evidence.pipeline import DEFAULT_CONFIG as EVIDENCE_CONFIG
from ..evidence.pipeline import WeighedEvidence, write_candidates
from ..structures import concatenate_rows, select_rows
from .box_regression import BoxPrediction, BoxRegression
from .calibration import Outcomes, ProposalCalibration, find_refuted_labels
from .comparison import Comparison, Reference, compare_with_reference
from .config import ReferenceConfig
from .rates import estimate_error_count, estimate_rates

DEFAULT_CONFIG = ReferenceConfig()
MAX_SUGGESTION = EVIDENCE_CONFIG.max_suggestion


class BoxRevision(NamedTuple):
    """What the reference shows about the annotated boxes.

    Attributes:
        refuted_moves: The classes whose ordinary moves failed on it.
        refuted_deletions: Likewise.
        regression: Proposes the learned moves, if the reference has a loose box.
        calibration: Of those moves, if it has enough of them.
    """

    refuted_moves: Tensor
    refuted_deletions: Tensor
    regression: BoxRegression | None = None
    calibration: ProposalCalibration | None = None

    @classmethod
    def fit(
        cls,
        evidence: WeighedEvidence,
        corrector_boxes: Tensor,
        comparison: Comparison,
        folds: Tensor,
        config: ReferenceConfig,
    ) -> "BoxRevision":
        given = evidence.annotations.given
        scores = evidence.annotations.read_scores(evidence.estimates)

        def evaluate_moves(boxes: Tensor) -> Outcomes:
            old_iou, new_iou = compute_paired_iou(torch.stack([given.boxes, boxes]), comparison.truth.boxes)
            return Outcomes(comparison.is_loose & (new_iou > old_iou), comparison.is_matched, given.labels, folds)

        deletions = Outcomes(comparison.is_spurious, comparison.is_known, given.labels, folds)
        refuted_moves = find_refuted_labels(scores.better_box, evaluate_moves(scores.boxes), config)
        refuted_deletions = find_refuted_labels(scores.spurious, deletions, config)
        if not comparison.is_loose.any():
            return cls(refuted_moves, refuted_deletions)
        regression = BoxRegression.fit(evidence, corrector_boxes, comparison, folds, config)
        prediction = regression.predict(evidence, corrector_boxes, folds, config)
        outcomes = evaluate_moves(decode_offsets(prediction.offsets, given.boxes))
        calibration = ProposalCalibration.fit(_stack_move_scores(prediction, evidence), outcomes, config)
        return cls(refuted_moves, refuted_deletions, regression, calibration)

    def apply(
        self, evidence: WeighedEvidence, corrector_boxes: Tensor, folds: Tensor, config: ReferenceConfig
    ) -> BoxScores:
        given = evidence.annotations.given
        scores = evidence.annotations.read_scores(evidence.estimates)
        scores = scores._replace(
            better_box=_demote(scores.better_box, torch.isin(given.labels, self.refuted_moves)),
            spurious=_demote(scores.spurious, torch.isin(given.labels, self.refuted_deletions)),
        )
        if not (self.regression and self.calibration):
            return scores
        prediction = self.regression.predict(evidence, corrector_boxes, folds, config)
        probability = self.calibration.predict(_stack_move_scores(prediction, evidence), folds)
        is_confirmed = _mark_confirmed(given.labels, self.calibration)
        confidence = torch.minimum(_demote(probability, ~is_confirmed), 1 - scores.spurious)
        is_revised = confidence > scores.better_box
        boxes = decode_offsets(prediction.offsets, given.boxes).where(is_revised[:, None], scores.boxes)
        return scores._replace(boxes=boxes, better_box=confidence.where(is_revised, scores.better_box))


class CandidateRevision(NamedTuple):
    """The classes whose ordinary additions failed on the reference, and the calibration of the learned ones."""

    refuted_labels: Tensor
    calibration: ProposalCalibration | None

    @classmethod
    def fit(
        cls, candidates: Candidates, comparison: Comparison, folds: Tensor, config: ReferenceConfig
    ) -> "CandidateRevision":
        iou, rows = match_boxes(candidates, comparison.missing)
        true_labels = torch.cat([comparison.missing.labels, torch.tensor([-1])])[rows]
        is_improvement = (iou >= CORRECT_IOU) & (true_labels == candidates.labels)
        is_on_ignored = match_boxes(candidates, comparison.ignored)[0] >= MIN_MATCH_IOU
        is_known = (folds < config.max_folds) & (is_improvement | ~is_on_ignored)
        outcomes = Outcomes(is_improvement, is_known, candidates.labels, folds)
        return cls(
            find_refuted_labels(candidates.probability, outcomes, config),
            ProposalCalibration.fit(_stack_candidate_scores(candidates), outcomes, config),
        )

    def apply(self, candidates: Candidates, folds: Tensor) -> Candidates:
        prior = _demote(candidates.probability, torch.isin(candidates.labels, self.refuted_labels))
        if not self.calibration:
            return candidates._replace(probability=prior)
        probability = self.calibration.predict(_stack_candidate_scores(candidates), folds)
        is_confirmed = _mark_confirmed(candidates.labels, self.calibration)
        return candidates._replace(probability=torch.maximum(prior, _demote(probability, ~is_confirmed)))


class ReferenceModel(NamedTuple):
    """All that is learned from reference images. It applies to the evidence of the sources that it was fitted on."""

    config: ReferenceConfig
    boxes: BoxRevision
    candidates: CandidateRevision

    def apply(
        self, corrector_estimates: Estimates, evidence: WeighedEvidence, image_folds: Tensor | None = None
    ) -> WeighedEvidence:
        """Revise the ``evidence``'s estimates and candidates. By default no image is a reference image.

        A habit that the reference corrects is not the annotation policy, so what held there leaves the habit.
        """
        annotations = evidence.annotations
        given = annotations.given
        if image_folds is None:
            image_folds = torch.full((len(annotations.image_sizes),), self.config.max_folds)
        corrector_boxes = annotations.read_scores(corrector_estimates).boxes
        scores = self.boxes.apply(evidence, corrector_boxes, image_folds[given.image], self.config)
        candidates = self.candidates.apply(evidence.candidates, image_folds[evidence.candidates.image])

        estimates = copy.deepcopy(evidence.estimates)
        annotations.write_scores(estimates, scores)
        write_candidates(estimates, candidates, annotations.image_sizes)
        is_moved = _mark_confirmed(given.labels, self.boxes.calibration) & (scores.better_box > MAX_SUGGESTION)
        estimates.habit[np.flatnonzero(annotations.is_usable)[is_moved.numpy()]] = NO_HABIT
        is_added = _mark_confirmed(candidates.labels, self.candidates.calibration)
        estimates.found_habit[(is_added & (candidates.probability > MAX_SUGGESTION)).numpy()] = NO_HABIT
        return evidence._replace(estimates=estimates, candidates=candidates)

    def drop_learned_edits(self) -> "ReferenceModel":
        """Keep only the classes whose ordinary edits failed, which holds with any sources."""
        return self._replace(
            boxes=self.boxes._replace(regression=None, calibration=None),
            candidates=self.candidates._replace(calibration=None),
        )


def learn_from_reference(
    images: Sequence[ImageBoxes],
    corrector_estimates: Estimates,
    evidence: WeighedEvidence,
    reference: Reference,
    config: ReferenceConfig = DEFAULT_CONFIG,
) -> tuple[ReferenceModel, Estimates]:
    """Return what the ``reference`` teaches, and the ``evidence``'s estimates as revised by it."""
    annotations = evidence.annotations
    comparison = _compare_annotations(images, evidence, reference)
    image_folds = torch.full((len(images),), config.max_folds)
    image_folds[list(reference.images)] = torch.arange(len(reference.images)) % config.max_folds
    corrector_boxes = annotations.read_scores(corrector_estimates).boxes
    boxes = BoxRevision.fit(evidence, corrector_boxes, comparison, image_folds[annotations.given.image], config)
    candidates = CandidateRevision.fit(evidence.candidates, comparison, image_folds[evidence.candidates.image], config)
    move_count, addition_count = (
        len(revision.calibration.confirmed_labels) if revision.calibration else 0 for revision in (boxes, candidates)
    )
    logger.info(
        f"On held-out reference images, learned moves held in {move_count} classes and learned additions in "
        f"{addition_count}. In the other classes they are only suggested."
    )
    model = ReferenceModel(config, boxes, candidates)
    return model, correct_reference_images(images, model.apply(corrector_estimates, evidence, image_folds), reference)


def correct_reference_images(
    images: Sequence[ImageBoxes], evidence: WeighedEvidence, reference: Reference
) -> Estimates:
    """Return the ``evidence``'s estimates with the reference images corrected exactly, and the rates measured."""
    estimates = copy.deepcopy(evidence.estimates)
    annotations = evidence.annotations
    comparison = _compare_annotations(images, evidence, reference)
    annotations.write_scores(estimates, _correct_known_boxes(annotations.read_scores(estimates), comparison))
    _correct_known_classes(estimates, np.flatnonzero(annotations.is_usable), comparison)

    is_other = ~torch.isin(evidence.candidates.image, torch.tensor(list(reference.images)))
    certain = Candidates._make([*comparison.missing, *torch.ones(3, len(comparison.missing.image))])
    candidates = concatenate_rows([select_rows(evidence.candidates, is_other), certain])
    write_candidates(estimates, candidates, annotations.image_sizes)
    habits = [*estimates.found_habit[is_other.numpy()], *[NO_HABIT] * len(certain.image)]
    estimates.found_habit = np.array(habits, np.int32)
    estimates.report = replace(
        estimates.report,
        reference_image_count=len(reference.images),
        random_image_count=len(reference.random_indices),
        rates=estimate_rates(comparison, reference.random_indices),
        error_count=estimate_error_count(comparison, reference.random_indices),
    )
    return estimates


def _compare_annotations(images: Sequence[ImageBoxes], evidence: WeighedEvidence, reference: Reference) -> Comparison:
    is_usable, given, ignored, _ = evidence.annotations
    _, _, labels = concatenate_annotations(images)
    return compare_with_reference(given._replace(labels=torch.as_tensor(labels[is_usable])), ignored, reference)


def _stack_move_scores(prediction: BoxPrediction, evidence: WeighedEvidence) -> Tensor:
    return torch.column_stack([prediction.probability, *([evidence.offsets.probability] if evidence.offsets else [])])


def _stack_candidate_scores(candidates: Candidates) -> Tensor:
    return torch.column_stack([candidates.probability, candidates.similarity, candidates.detected])


def _mark_confirmed(labels: Tensor, calibration: ProposalCalibration | None) -> Tensor:
    return torch.isin(labels, calibration.confirmed_labels if calibration else labels[:0])


def _demote(confidence: Tensor, is_demoted: Tensor) -> Tensor:
    """Scale the marked confidences into the range of suggestions."""
    return (confidence * MAX_SUGGESTION).where(is_demoted, confidence)


def _correct_known_boxes(scores: BoxScores, comparison: Comparison) -> BoxScores:
    is_known = comparison.is_known
    return BoxScores(
        boxes=comparison.truth.boxes.where(is_known[:, None], scores.boxes),
        loose=comparison.is_loose.float().where(is_known, scores.loose),
        better_box=comparison.is_loose.float().where(is_known, scores.better_box),
        spurious=comparison.is_spurious.float().where(is_known, scores.spurious),
    )


def _correct_known_classes(estimates: Estimates, usable_rows: np.ndarray, comparison: Comparison) -> None:
    is_known = comparison.is_known.numpy()
    rows = usable_rows[is_known]
    estimates.judged[rows] = True
    estimates.is_review_only[rows] = False
    estimates.habit[rows] = NO_HABIT
    estimates.wrong_class[rows] = comparison.is_wrong_class.numpy()[is_known]
    estimates.top_classes[rows] = comparison.truth.labels.numpy()[is_known, None]
    estimates.top_probabilities[rows] = np.eye(1, estimates.top_probabilities.shape[1])
