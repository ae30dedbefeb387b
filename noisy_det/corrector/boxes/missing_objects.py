"""Find the objects that have no annotation.

Hiding an annotation synthesizes a missing object, so the candidate that matches an annotation is a positive example.

Shapes: N annotations; M candidates; C classes; F features.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..box_ops import compute_iof, compute_paired_iou, find_intersecting_pairs, match_boxes
from ..statistics.cross_validation import ImageSplit
from ..statistics.linear import CrossFittedRidge
from ..statistics.mlp import CrossFittedMLP, fit_binary_classifier
from ..statistics.pu_classifier import PUClassifier
from ..structures import Boxes, select_rows
from .config import BoxConfig
from .fusion import BoxFusion
from .networks.config import OverlapConfig
from .networks.features import BoxFeatures
from .overlap_features import OverlapFeatures, ReferenceEmbeddings, compute_overlap_features


class MissingObjects(NamedTuple):
    """M candidates that match no annotation.

    Attributes:
        image: ``(M,)``.
        boxes: ``(M, 4)``.
        labels: ``(M,)``.
        probability: ``(M,)`` that there is an object with this class and this box.
        similarity: ``(M,)`` a score in [0, 1] that also ranks the objects which annotators systematically skip.
    """

    image: Tensor
    boxes: Tensor
    labels: Tensor
    probability: Tensor
    similarity: Tensor

    @classmethod
    def build_empty(cls, candidates: BoxFeatures) -> "MissingObjects":
        table = select_rows(candidates, slice(0))
        return cls(table.image, table.boxes, table.labels, table.quality, table.quality)


class CandidateMatches(NamedTuple):
    """``(M,)`` each: the best annotation's row, whether the match is mutual, and whether there is no match."""

    rows: Tensor
    is_annotated: Tensor
    is_unmatched: Tensor


class CandidateEncoder(NamedTuple):
    """The out-of-fold models that turn a candidate's embedding into its class and into features."""

    class_ridge: CrossFittedRidge
    references: ReferenceEmbeddings
    annotated_ridge: CrossFittedRidge

    def encode(
        self,
        candidates: BoxFeatures,
        annotations: BoxFeatures,
        matches: CandidateMatches,
        folds: Tensor,
        config: BoxConfig,
    ) -> tuple[Tensor, Tensor, OverlapFeatures]:
        """Return the ``(M, F)`` features, the ``(M,)`` classes, and the overlap with the visible annotations."""
        folds = folds[candidates.image]
        class_scores, labels = self.class_ridge.predict(candidates.embeddings, folds).max(1)
        candidates = candidates._replace(labels=labels)
        overlap = compute_overlap_features(candidates, annotations, torch.where(matches.is_annotated, matches.rows, -1))
        rows = torch.arange(len(labels), device=labels.device)
        columns = [
            candidates.features,
            candidates.quality.log(),
            candidates.agreement,
            class_scores,
            self.references.compute_similarity(candidates.embeddings, folds, config.features.similarity.neighbor_count),
            self.annotated_ridge.predict(candidates.embeddings, folds),
            *overlap,
            *compute_overlap_features(candidates, candidates, rows, config.features.overlap.same_object_iou),
        ]
        return torch.column_stack(columns), labels, overlap


class MissingObjectScorer(NamedTuple):
    """All models that score a candidate.

    Attributes:
        encoder: Builds the features.
        classifier: Of being an object.
        fusion: Proposes its box.
        correctness: Predicts whether that box and the class are right.
        seed_references: The annotations' seed embeddings.
        median_similarity: To them, of the annotated candidates.
        coverage: The fraction of the annotations that have a candidate.
    """

    encoder: CandidateEncoder
    classifier: PUClassifier
    fusion: BoxFusion
    correctness: CrossFittedMLP
    seed_references: ReferenceEmbeddings
    median_similarity: float
    coverage: float

    @classmethod
    def fit(
        cls,
        candidates: BoxFeatures,
        annotations: BoxFeatures,
        class_posterior: Tensor,
        ignored: Boxes,
        folds: Tensor,
        config: BoxConfig,
    ) -> "MissingObjectScorer | None":
        """Fit to the corrected ``annotations`` and their ``(N, C)`` classes. ``None`` if no candidate matches one."""
        matches = match_candidates(candidates, annotations, ignored, config.features.overlap)
        if not matches.is_annotated.any():
            return None
        positive = matches.is_annotated.float()
        unlabeled = matches.is_unmatched.float()
        annotation_folds = folds[annotations.image]
        candidate_folds = folds[candidates.image]
        encoder = CandidateEncoder(
            CrossFittedRidge.fit(annotations.embeddings, class_posterior, class_posterior.sum(1), annotation_folds),
            ReferenceEmbeddings.sample(annotations.embeddings, annotation_folds),
            CrossFittedRidge.fit(candidates.embeddings, positive[:, None], positive + unlabeled, candidate_folds),
        )
        features, labels, _ = encoder.encode(candidates, annotations, matches, folds, config)
        count = len(annotations.image)
        classifier = PUClassifier.fit(features, positive, unlabeled, candidates.image, config.classifier, total=count)

        true_boxes = annotations.boxes[matches.rows]
        fusion = BoxFusion.fit(candidates, true_boxes, positive, config.fusion)
        iou = compute_paired_iou(fusion.predict(candidates, candidates.image), true_boxes)
        is_correct = (iou >= config.features.overlap.correct_iou) & (labels == annotations.labels[matches.rows])
        correctness = fit_binary_classifier(features, is_correct, positive, candidates.image, config.classifier.ranker)
        references = ReferenceEmbeddings.sample(annotations.seed_embeddings, annotation_folds)
        neighbor_count = config.features.similarity.neighbor_count
        similarity = references.compute_similarity(candidates.seed_embeddings, candidate_folds, neighbor_count)
        median_similarity = max(float(similarity[matches.is_annotated].median()), 1e-3)
        return cls(
            encoder, classifier, fusion, correctness, references, median_similarity, float(positive.sum()) / count
        )

    def predict(
        self, candidates: BoxFeatures, annotations: BoxFeatures, ignored: Boxes, split: ImageSplit, config: BoxConfig
    ) -> MissingObjects:
        groups = split.get_groups(candidates.image)
        matches = match_candidates(candidates, annotations, ignored, config.features.overlap)
        features, labels, overlap = self.encoder.encode(candidates, annotations, matches, split.folds, config)
        prediction = self.classifier.predict(features, groups)
        correctness = self.correctness.predict_logits(features, groups).sigmoid()
        # Unlike the classifier, these terms were never trained to take a skipped object for background.
        similarity = self.seed_references.compute_similarity(
            candidates.seed_embeddings, split.folds[candidates.image], config.features.similarity.neighbor_count
        )
        similarity = (similarity / self.median_similarity).clamp(0, 1).square()
        similarity = candidates.objectness * similarity * (1 - 0.7 * overlap.iof) * config.rules.similarity_ranking
        support = (1 - config.similarity_floor) * prediction.pooled_probability * correctness + config.similarity_floor
        boxes = self.fusion.predict(candidates, groups)
        found = MissingObjects(
            candidates.image, boxes, labels, prediction.probability * correctness, similarity * support
        )
        return select_rows(found, matches.is_unmatched)


def match_candidates(
    candidates: BoxFeatures, annotations: BoxFeatures, ignored: Boxes, config: OverlapConfig
) -> CandidateMatches:
    """Match the candidates with the annotations. One on an ``ignored`` box, such as a crowd, has neither mark."""
    iou, rows = match_boxes(candidates, annotations)
    is_matched = iou >= config.same_object_iou
    best_candidates = match_boxes(annotations, candidates)[1]
    is_annotated = torch.zeros_like(is_matched)
    is_annotated[is_matched] = best_candidates[rows[is_matched]] == is_matched.nonzero()[:, 0]
    is_ignored = torch.zeros_like(is_matched)
    for candidate_rows, ignored_rows in find_intersecting_pairs(candidates, ignored):
        pair = candidates.boxes[candidate_rows], ignored.boxes[ignored_rows]
        is_covered = (compute_paired_iou(*pair) > config.distinct_iou) | (compute_iof(*pair) > config.contained_iof)
        is_ignored[candidate_rows[is_covered]] = True
    return CandidateMatches(rows, is_annotated, ~is_matched & ~is_ignored)
