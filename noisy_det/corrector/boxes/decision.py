"""Combine the box scores, the class posterior and the candidates into one decision for each annotation.

Shapes: N annotations; C classes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..labels.model import LabelEstimates, LabelModel, fit_label_model
from ..statistics.cross_validation import ImageSplit
from ..structures import Boxes, select_rows
from .config import BoxConfig
from .conflicts import Edits, keep_likelier_label, resolve_conflicts
from .conventions import ClassGuard
from .missing_objects import MissingObjects, MissingObjectScorer
from .networks.features import BoxFeatures, DatasetFeatures
from .scoring import BoxScorer, BoxScores


class Decision(NamedTuple):
    """The columns of :class:`noisy_det.data.results.estimates.Estimates`.

    Attributes:
        edits: Of the annotations.
        is_review_only: ``(N,)`` marks the annotations whose edits are only suggested.
        missing: The objects without an annotation.
        is_detectable: Whether the models detect synthetic loose, spurious and missing boxes.
    """

    edits: Edits
    is_review_only: Tensor
    missing: MissingObjects
    is_detectable: list[bool]


class ScoringModels(NamedTuple):
    """All that is fitted on the networks' features."""

    boxes: BoxScorer
    labels: LabelModel
    guard: ClassGuard
    missing: MissingObjectScorer | None


def fit_scoring_models(
    features: DatasetFeatures, folds: Tensor, trusted: Tensor, ignored: Boxes, config: BoxConfig
) -> tuple[ScoringModels, Decision] | None:
    """Fit the models, and decide out of fold. Return ``None`` if they cannot detect the synthetic errors.

    Args:
        features: Of the training set.
        folds: Of its images.
        trusted: ``(N,)`` marks the annotations that are known to be correct.
        ignored: The regions in which no object is added.
        config: Of the corrector.
    """
    given = features.annotations
    split = ImageSplit(folds, is_training_set=True)
    box_scorer = BoxScorer.fit(features, folds, trusted, config)
    if max(box_scorer.classifiers.loose.calibrator.recall, box_scorer.spurious_recall) < config.min_recall:
        return None
    scores = box_scorer.predict(given, split, trusted, config)
    label_model, classes = fit_label_model(
        _build_class_features(given),
        given.labels,
        int(given.labels.max()) + 1,
        trusted,
        spurious_probability=scores.spurious,
        image_indices=given.image,
    )
    edits, is_review_only, edited = combine_scores(given, scores, classes, config)
    guard = ClassGuard.fit(given.labels, edits, _build_context(given), folds[given.image], config.guards)
    is_review_only |= guard.predict(given.labels, edits) & config.rules.class_guard
    is_kept = _find_kept_annotations(edits, is_review_only)
    kept = select_rows(edited, is_kept)
    missing_scorer = MissingObjectScorer.fit(
        features.candidates, kept, edits.class_posterior[is_kept], ignored, folds, config
    )
    models = ScoringModels(box_scorer, label_model, guard, missing_scorer)
    missing = _find_missing_objects(models, features.candidates, kept, ignored, split, config)
    return models, Decision(edits, is_review_only, missing, _list_detectable_kinds(models, config))


def predict_decision(
    models: ScoringModels, features: DatasetFeatures, folds: Tensor, ignored: Boxes, config: BoxConfig
) -> Decision:
    """Decide on new images. The arguments are as for :func:`fit_scoring_models`."""
    given = features.annotations
    split = ImageSplit(folds, is_training_set=False)
    scores = models.boxes.predict(given, split, torch.zeros_like(given.labels, dtype=torch.bool), config)
    classes = models.labels.predict(_build_class_features(given), given.labels)
    edits, is_review_only, edited = combine_scores(given, scores, classes, config)
    is_review_only |= models.guard.predict(given.labels, edits) & config.rules.class_guard
    kept = select_rows(edited, _find_kept_annotations(edits, is_review_only))
    missing = _find_missing_objects(models, features.candidates, kept, ignored, split, config)
    return Decision(edits, is_review_only, missing, _list_detectable_kinds(models, config))


def combine_scores(
    given: BoxFeatures, scores: BoxScores, classes: LabelEstimates, config: BoxConfig
) -> tuple[Edits, Tensor, BoxFeatures]:
    """Return consistent edits, the marks of the review-only ones, and the annotations with the likeliest edits."""
    annotations = Boxes(given.image, given.boxes, given.labels)
    edits = keep_likelier_label(annotations, Edits(*scores, classes.posterior), config.guards.identical_iou)
    _, boxes, labels = edits.apply(annotations)
    edits, is_skipped = resolve_conflicts(annotations, edits, config.features.overlap)
    edits = edits._replace(better_box=edits.better_box.minimum(1 - edits.spurious))
    return edits, classes.is_review_only | is_skipped, given._replace(boxes=boxes, labels=labels)


def _build_class_features(given: BoxFeatures) -> Tensor:
    """Concatenate the box's embedding with that of its seeds, or of its centre if it fits no tile."""
    box, centre = given.embeddings.chunk(2, 1)
    has_seeds = given.seed_embeddings.any(1, keepdim=True)
    return torch.cat([box, torch.where(has_seeds, given.seed_embeddings, centre)], 1).float()


def _build_context(given: BoxFeatures) -> Tensor:
    """Concatenate each annotation's embedding with the mean embedding of its image's annotations."""
    embeddings = given.embeddings.float()
    sums = embeddings.new_zeros(int(given.image.max()) + 1, embeddings.shape[1]).index_add(0, given.image, embeddings)
    return torch.cat([embeddings, sums[given.image] / given.image.bincount()[given.image, None]], 1)


def _find_kept_annotations(edits: Edits, is_review_only: Tensor) -> Tensor:
    return (edits.spurious <= 0.5) | is_review_only


def _find_missing_objects(
    models: ScoringModels,
    candidates: BoxFeatures,
    kept: BoxFeatures,
    ignored: Boxes,
    split: ImageSplit,
    config: BoxConfig,
) -> MissingObjects:
    if models.missing is None:
        return MissingObjects.build_empty(candidates)
    return models.missing.predict(candidates, kept, ignored, split, config)


def _list_detectable_kinds(models: ScoringModels, config: BoxConfig) -> list[bool]:
    boxes = models.boxes
    missing_recall = models.missing.classifier.calibrator.recall * models.missing.coverage if models.missing else 0
    return [
        boxes.is_mostly_loose or boxes.classifiers.loose.calibrator.recall >= config.min_recall,
        boxes.spurious_recall >= config.min_recall,
        missing_recall >= config.min_recall,
    ]
