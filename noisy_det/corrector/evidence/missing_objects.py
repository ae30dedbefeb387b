"""What the sources say about objects that have no annotation.

Shapes: M candidates; P detections.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..box_ops import compute_iof, find_intersecting_pairs, match_boxes
from ..statistics.calibration import PUCalibrator
from ..structures import Boxes, HasBoxes, concatenate_rows, select_rows
from .collection import SourceEvidence
from .config import EvidenceConfig
from .loose_boxes import compute_relative_scores, estimate_box_accuracy, remove_class_bias
from .matching import CORRECT_IOU, MIN_MATCH_IOU, SAME_OBJECT_IOU, Observations, observe_boxes, suppress_duplicates
from .plausibility import MIN_FACTOR, Plausibility, PlausibilityModel, compute_rank_quantiles, compute_smooth_rank
from .sources.base import Detections
from .update import bin_by_score, fit_log_ratios, update_probabilities

EmbedBoxes = Callable[[HasBoxes], Tensor]

MIN_LISTED_SIMILARITY = 0.1
RANK_EXPONENT = 0.25  # A detection that outranks a third of the annotated objects gets a similarity of 0.75.


class Candidates(NamedTuple):
    """M possibly missing objects: the ``found_`` columns of :class:`~noisy_det.data.results.estimates.Estimates`.

    Attributes:
        detected: The part of ``similarity`` that a source's detection gives.
    """

    image: Tensor
    boxes: Tensor
    labels: Tensor
    probability: Tensor
    similarity: Tensor
    detected: Tensor


class CandidateUpdate(NamedTuple):
    """One source's log likelihood ratios for the corrector's candidates."""

    log_ratios: Tensor

    @classmethod
    def fit(cls, candidates: Candidates, evidence: SourceEvidence, config: EvidenceConfig) -> "CandidateUpdate":
        _, bins, is_covered = _observe_candidates(candidates, evidence)
        return cls(fit_log_ratios(candidates.probability, bins, is_covered, config.update))

    def apply(self, candidates: Candidates, evidence: SourceEvidence, config: EvidenceConfig) -> Candidates:
        """Update the corrector's candidates, and fuse their boxes with the source's."""
        profile = evidence.profile
        observations, bins, is_covered = _observe_candidates(candidates, evidence)
        is_missed = is_covered & (observations.rows < 0)
        weight = config.source_reliability * compute_relative_scores(observations, profile)
        source_boxes = remove_class_bias(observations.boxes, candidates.labels, profile)
        return candidates._replace(
            boxes=candidates.boxes.lerp(source_boxes, weight[:, None]),
            probability=update_probabilities(candidates.probability, bins, is_covered, self.log_ratios),
            similarity=candidates.similarity * torch.where(is_missed, profile.miss_rate[candidates.labels], 1),
        )


class ScoredDetections(NamedTuple):
    """P detections in the data set's classes, with log odds as scores. ``is_new`` marks the unannotated objects."""

    detections: Detections
    is_new: Tensor


class CandidateProposer(NamedTuple):
    """Lists a source's detections that have no annotation.

    Attributes:
        plausibility: Scores them.
        calibrator: From that score to the probability of an object.
        accuracy: ``(C,)`` of the source's boxes.
        annotated_quantiles: Of the score of the annotated detections.
    """

    plausibility: PlausibilityModel
    calibrator: PUCalibrator
    accuracy: Tensor
    annotated_quantiles: Tensor

    @classmethod
    def fit(
        cls,
        given: Boxes,
        ignored: Boxes,
        loose: Tensor,
        evidence: SourceEvidence,
        embed: EmbedBoxes,
        config: EvidenceConfig,
    ) -> "tuple[CandidateProposer, Candidates]":
        """Also return the data set's candidates. ``loose`` is each annotation's probability of being so."""
        detections, is_annotated = _select_detections(evidence, given, ignored)
        embeddings = embed(concatenate_rows([given, Boxes(detections.image, detections.boxes, detections.labels)]))
        annotation_embeddings, embeddings = embeddings.split([len(given.image), len(detections.image)])
        model, plausibility = PlausibilityModel.fit(
            given, annotation_embeddings, detections, embeddings, evidence.profile.class_weights, config
        )
        scored = _score_detections(detections, plausibility, is_annotated, given, ignored)
        logits = scored.detections.scores
        proposer = cls(
            model,
            PUCalibrator.fit(logits, is_annotated.float(), scored.is_new.float(), config.calibration, len(given.image)),
            estimate_box_accuracy(given, loose, evidence),
            compute_rank_quantiles(logits[is_annotated]),
        )
        return proposer, proposer._list_candidates(scored, evidence)

    def predict(
        self, given: Boxes, ignored: Boxes, evidence: SourceEvidence, embed: EmbedBoxes, config: EvidenceConfig
    ) -> Candidates:
        """Return the candidates of new images. ``embed`` must be comparable with the one that was fitted with."""
        detections, is_annotated = _select_detections(evidence, given, ignored)
        plausibility = self.plausibility.predict(detections, embed(detections), evidence.profile.class_weights, config)
        scored = _score_detections(detections, plausibility, is_annotated, given, ignored)
        return self._list_candidates(scored, evidence)

    def _list_candidates(self, scored: ScoredDetections, evidence: SourceEvidence) -> Candidates:
        image, boxes, labels, logits = scored.detections
        similarity = compute_smooth_rank(logits, self.annotated_quantiles) ** RANK_EXPONENT
        boxes = remove_class_bias(boxes, labels, evidence.profile)
        probability = self.calibrator.predict(logits).probability * self.accuracy[labels]
        candidates = Candidates(image, boxes, labels, probability, similarity, similarity)
        return select_rows(candidates, scored.is_new & (similarity >= MIN_LISTED_SIMILARITY))


def merge_candidates(candidates: Candidates, proposals: Sequence[Candidates]) -> Candidates:
    """Keep the best box of each object, with the highest probability and similarity that any table gives it."""
    if not proposals:
        return candidates
    candidates = concatenate_rows([candidates, *proposals])
    # The probability decides where it is high, and a detection's box is preferred to a similar-looking region's.
    priority = candidates.probability + candidates.detected / 2 + candidates.similarity / 10
    classless = Detections(candidates.image, candidates.boxes, torch.zeros_like(candidates.labels), priority)
    kept = select_rows(candidates, suppress_duplicates(classless))
    _, owners = match_boxes(candidates, kept)
    is_owned = owners >= 0
    maxima = {
        name: getattr(kept, name).scatter_reduce(0, owners[is_owned], getattr(candidates, name)[is_owned], "amax")
        for name in ("probability", "similarity", "detected")
    }
    return kept._replace(**maxima)


def _observe_candidates(candidates: Candidates, evidence: SourceEvidence) -> tuple[Observations, Tensor, Tensor]:
    """Match the candidates with the unannotated detections. Also return their bins, and mark those that are covered."""
    source, detections, profile, annotated = evidence
    queries = Boxes(candidates.image, candidates.boxes, candidates.labels)
    is_unassigned = ~torch.isin(torch.arange(len(detections.image)), annotated.rows)
    observations = observe_boxes(queries, select_rows(detections, is_unassigned), profile.class_weights)
    is_covered = profile.is_trusted[candidates.labels] & ((observations.rows >= 0) | (not source.is_prompted))
    return observations, bin_by_score(observations, profile.score_bin_edges), is_covered


def _select_detections(evidence: SourceEvidence, given: Boxes, ignored: Boxes) -> tuple[Detections, Tensor]:
    """Return the detections that are annotated or may be missing objects, and mark the annotated ones."""
    _, detections, profile, observations = evidence
    is_mapped = profile.class_weights[detections.labels].amax(1) > 0
    is_annotated = torch.isin(torch.arange(len(is_mapped)), observations.rows)
    # A results file may hold a hundred improbable boxes for each image, which are not worth embedding.
    is_free = is_mapped & (detections.scores >= profile.low_score / 2) & _is_unclaimed(evidence, given, ignored)
    return select_rows(detections, is_free | is_annotated), is_annotated[is_free | is_annotated]


def _score_detections(
    detections: Detections, plausibility: Plausibility, is_annotated: Tensor, given: Boxes, ignored: Boxes
) -> ScoredDetections:
    detections = detections._replace(labels=plausibility.labels)
    logits = plausibility.logits + math.log(MIN_FACTOR) * (~is_annotated & _is_inside(detections, given, ignored))
    is_distinct = torch.zeros_like(is_annotated)
    is_distinct[suppress_duplicates(detections._replace(scores=logits.masked_fill(is_annotated, math.inf)))] = True
    return ScoredDetections(detections._replace(scores=logits), is_distinct & ~is_annotated)


def _is_unclaimed(evidence: SourceEvidence, given: Boxes, ignored: Boxes) -> Tensor:
    """Mark the detections that are not a second box on an annotated or ignored object."""
    detections = evidence.detections
    is_claimed = match_boxes(detections, ignored)[0] >= MIN_MATCH_IOU
    iou, rows = match_boxes(detections, given)
    labels = pad(given.labels, (0, 1))[rows]  # Row -1 must be valid in a batch without annotations.
    is_same_class = evidence.profile.class_weights[detections.labels, labels] > 0
    return ~(is_claimed | (iou >= torch.where(is_same_class, MIN_MATCH_IOU, SAME_OBJECT_IOU)))


def _is_inside(detections: Detections, given: Boxes, ignored: Boxes) -> Tensor:
    """Mark the detections that lie inside an ignored region or an annotation of their class, as a part does."""
    is_inside = torch.zeros(len(detections.image), dtype=torch.bool)
    for containers in (given, ignored):
        for rows, container_rows in find_intersecting_pairs(detections, containers):
            is_contained = compute_iof(detections.boxes[rows], containers.boxes[container_rows]) > CORRECT_IOU
            is_relevant = (containers.labels[container_rows] == detections.labels[rows]) | (containers is ignored)
            is_inside[rows[is_contained & is_relevant]] = True
    return is_inside
