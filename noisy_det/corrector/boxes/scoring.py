"""Score each annotation's box as correct, loose or spurious.

Shapes: N annotations; E examples, which are the annotations followed by the synthetic errors; F features.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ..box_ops import compute_paired_iou, match_boxes
from ..statistics.calibration import PUCalibrator, PUPrediction
from ..statistics.cross_validation import ImageSplit
from ..statistics.linear import CrossFittedRidge
from ..statistics.mlp import CrossFittedMLP, fit_binary_classifier
from ..statistics.pu_classifier import PUClassifier, find_suspects
from ..structures import concatenate_rows, select_rows
from .config import BoxConfig
from .fusion import BoxFusion
from .networks.features import ANNOTATION, LOOSE, SPURIOUS, BoxFeatures, DatasetFeatures
from .overlap_features import OverlapFeatures, ReferenceEmbeddings, compute_overlap_features


class BoxScores(NamedTuple):
    """The first four columns of :class:`~noisy_det.corrector.boxes.conflicts.Edits`."""

    boxes: Tensor
    loose: Tensor
    better_box: Tensor
    spurious: Tensor


class Inputs(NamedTuple):
    """The classifiers' ``(E, F)`` ``features``, and the overlap features among them."""

    features: Tensor
    overlap: OverlapFeatures


class AppearanceModel(NamedTuple):
    """Turns embeddings into features: the similarity to annotations, and a linear score for being spurious."""

    references: ReferenceEmbeddings
    spurious_ridge: CrossFittedRidge

    @classmethod
    def fit(cls, examples: BoxFeatures, folds: Tensor) -> "AppearanceModel":
        folds = folds[examples.image]
        is_real = examples.role == ANNOTATION
        targets = (examples.role == SPURIOUS).float()[:, None]
        return cls(
            ReferenceEmbeddings.sample(examples.embeddings[is_real], folds[is_real]),
            CrossFittedRidge.fit(examples.embeddings, targets, (examples.role != LOOSE).float(), folds),
        )

    def build_inputs(self, examples: BoxFeatures, given: BoxFeatures, folds: Tensor, config: BoxConfig) -> Inputs:
        folds = folds[examples.image]
        # A synthetic loose box replaces its source, and a spurious one is added beside it.
        excluded_rows = torch.where(examples.role == SPURIOUS, -1, examples.source)
        overlap = compute_overlap_features(examples, given, excluded_rows, config.features.overlap.same_object_iou)
        columns = [
            examples.features,
            *overlap,
            self.references.compute_similarity(examples.embeddings, folds, config.features.similarity.neighbor_count),
            self.spurious_ridge.predict(examples.embeddings, folds),
        ]
        return Inputs(torch.column_stack(columns), overlap)


class ErrorClassifiers(NamedTuple):
    """The PU classifiers of loose and of spurious boxes.

    Duplicates and parts are the easiest spurious boxes, and a data set without them may still have boxes on background.
    So the spurious scores of the isolated boxes, which are neither, have a second calibrator, which can raise them.
    """

    loose: PUClassifier
    spurious: PUClassifier
    isolated: PUCalibrator

    @classmethod
    def fit(
        cls, inputs: Inputs, examples: BoxFeatures, is_counted: Tensor, trusted: Tensor, config: BoxConfig
    ) -> "ErrorClassifiers":
        """Fit both kinds in rounds. An annotation that a round finds suspect is no negative example in the next."""
        count = len(trusted)
        is_real = examples.role == ANNOTATION
        probabilities = inputs.features.new_zeros(2, count)
        is_suspect = is_real.new_zeros(2, len(is_real))
        is_isolated = _find_isolated_boxes(inputs.overlap, config)
        isolated_config = replace(config.classifier.calibration, inseparable_floor=config.invisible_fraction)
        for _ in range(config.rounds):
            source_weights = (1 - probabilities.sum(0)).relu()[examples.source] * is_counted
            classifiers = []
            for index, role in enumerate((LOOSE, SPURIOUS)):
                positive = source_weights * (examples.role == role)
                unlabeled = is_real * (1 - probabilities[1 - index, examples.source])
                real_weights = (1 - probabilities[index, examples.source]) * ~is_suspect[index]
                negative = torch.where(is_real, real_weights, source_weights - positive)
                classifier = PUClassifier.fit(
                    inputs.features,
                    positive,
                    unlabeled,
                    examples.image,
                    config.classifier,
                    negative=negative,
                    total=count,
                )
                scores = classifier.ranker.predict_logits(inputs.features, examples.image)
                is_positive = (examples.role == role) & is_counted
                is_suspect[index] = is_real & find_suspects(scores, is_positive, config.classifier.suspect_quantile)
                classifiers.append(classifier)
            isolated = PUCalibrator.fit(scores, positive * is_isolated, unlabeled * is_isolated, isolated_config, count)
            fitted = cls(classifiers[0], classifiers[1], isolated)
            predictions = fitted.predict(inputs, examples.image, config)
            probabilities = _normalize_probabilities(predictions, trusted)
        return fitted

    def predict(self, inputs: Inputs, groups: Tensor | None, config: BoxConfig) -> tuple[PUPrediction, PUPrediction]:
        """Return the predictions for being loose and for being spurious."""
        scores = self.spurious.ranker.predict_logits(inputs.features, groups)
        spurious = self.spurious.calibrator.predict(scores)
        if config.rules.isolated_calibration:
            isolated = self.isolated.predict(scores)
            is_higher = _find_isolated_boxes(inputs.overlap, config) & (isolated.probability > spurious.probability)
            spurious = _select_predictions(is_higher, isolated, spurious)
        return self.loose.predict(inputs.features, groups), spurious


class UntrainedScorer(NamedTuple):
    """Scores boxes on background by the sum of the two networks' standardized outputs.

    Where such boxes are common, a trained ranker learns how they differ from the synthetic ones and accepts them.
    """

    std: Tensor
    calibrator: PUCalibrator

    @classmethod
    def fit(cls, features: DatasetFeatures, config: BoxConfig) -> "UntrainedScorer":
        given = features.annotations
        iou = compute_paired_iou(features.spurious.boxes, given.proposal_boxes[features.spurious.source])
        examples = concatenate_rows([given, select_rows(features.spurious, iou < config.features.overlap.distinct_iou)])
        std = _stack_network_scores(given).std(1, keepdim=True).clamp(min=1e-3)
        scores = -(_stack_network_scores(examples) / std).sum(0)
        unlabeled = (examples.role == ANNOTATION).float()
        calibration = replace(config.classifier.calibration, inseparable_floor=config.invisible_fraction)
        return cls(std, PUCalibrator.fit(scores, 1 - unlabeled, unlabeled, calibration))

    def predict(self, given: BoxFeatures) -> Tensor:
        return self.calibrator.predict(-(_stack_network_scores(given) / self.std).sum(0)).probability


class BoxScorer(NamedTuple):
    """All models that score an annotation's box.

    Attributes:
        class_ridge: Predicts a box's class. The given label's score adds to the box's quality.
        appearance: Completes the classifiers' inputs.
        classifiers: Of both kinds of error.
        untrained: A second score for spurious boxes, where they are common.
        fusion: Proposes a box.
        improvement: Predicts whether that box is better than a loose given one.
        is_mostly_loose: Whether too few annotations are exact to serve as correct examples.
        spurious_recall: The fraction of the isolated synthetic spurious boxes that are detected.
    """

    class_ridge: CrossFittedRidge
    appearance: AppearanceModel
    classifiers: ErrorClassifiers
    untrained: UntrainedScorer | None
    fusion: BoxFusion
    improvement: CrossFittedMLP
    is_mostly_loose: bool
    spurious_recall: float

    @classmethod
    def fit(cls, features: DatasetFeatures, folds: Tensor, trusted: Tensor, config: BoxConfig) -> "BoxScorer":
        """Contrast the annotations with the synthetic errors. Those marked in ``trusted`` are known to be correct."""
        overlap = config.features.overlap
        given = features.annotations
        inexact_fraction = float(given.inexact_probability.mean())
        is_mostly_loose = config.rules.mostly_loose_mode and inexact_fraction > config.mostly_loose_fraction
        targets = one_hot(given.labels).float()
        class_ridge = CrossFittedRidge.fit(
            given.embeddings, targets, torch.ones_like(given.quality), folds[given.image]
        )
        examples = _build_examples(features, _compute_label_support(class_ridge, given, folds), config)
        given = select_rows(examples, slice(len(trusted)))
        appearance = AppearanceModel.fit(examples, folds)
        inputs = appearance.build_inputs(examples, given, folds, config)
        true_boxes = given.proposal_boxes[examples.source]
        true_iou = compute_paired_iou(examples.boxes, true_boxes)
        is_hard_negative = (examples.role == LOOSE) & (true_iou >= overlap.correct_iou)
        classifier_config = _exclude_mild_errors(config) if is_mostly_loose else config
        classifiers = ErrorClassifiers.fit(inputs, examples, ~is_hard_negative, trusted, classifier_config)
        predictions = classifiers.predict(inputs, examples.image, config)
        loose, spurious = _normalize_probabilities(predictions, trusted)
        untrained = UntrainedScorer.fit(features, config)
        recounted = untrained.predict(features.annotations) * ~trusted
        is_common = recounted.mean() >= config.common_spurious_fraction
        if is_recounted := config.rules.untrained_recount and bool(is_common):
            spurious = spurious.maximum(recounted)

        weights = (examples.role == LOOSE) * (1 - loose - spurious).relu()[examples.source]
        fusion = BoxFusion.fit(examples, true_boxes, weights, config.fusion)
        boxes = fusion.predict(examples, examples.image)
        is_better = (compute_paired_iou(boxes, true_boxes) - true_iou > overlap.min_iou_gain) & ~is_hard_negative
        improvement_inputs = _build_improvement_inputs(inputs, examples, boxes)
        return cls(
            class_ridge=class_ridge,
            appearance=appearance,
            classifiers=classifiers,
            untrained=untrained if is_recounted else None,
            fusion=fusion,
            improvement=fit_binary_classifier(
                improvement_inputs, is_better, weights, examples.image, config.classifier.ranker
            ),
            is_mostly_loose=is_mostly_loose,
            spurious_recall=_measure_spurious_recall(classifiers, predictions[1], examples, given, config),
        )

    def predict(self, given: BoxFeatures, split: ImageSplit, trusted: Tensor, config: BoxConfig) -> BoxScores:
        groups = split.get_groups(given.image)
        ranked = given._replace(quality=given.quality + _compute_label_support(self.class_ridge, given, split.folds))
        inputs = self.appearance.build_inputs(ranked, ranked, split.folds, config)
        loose_prediction, spurious_prediction = self.classifiers.predict(inputs, groups, config)
        loose, spurious = _normalize_probabilities((loose_prediction, spurious_prediction), trusted)
        if self.untrained:
            spurious = spurious.maximum(self.untrained.predict(given) * ~trusted)
        proposal_improvement = given.improvement_probability * (1 - spurious) * ~trusted
        if config.rules.proposal_override:  # The classifier undercounts errors that are milder than synthetic ones.
            loose = loose.maximum(proposal_improvement * loose_prediction.pooled_probability)
        boxes = self.fusion.predict(given, groups)
        improvement_inputs = _build_improvement_inputs(inputs, given, boxes)
        better_box = loose * self.improvement.predict_logits(improvement_inputs, groups).sigmoid()
        if not self.is_mostly_loose:
            return BoxScores(boxes, loose, better_box, spurious)
        # The posterior mean still uses the annotation, which the refinement's later iterations ignore.
        inexact = given.inexact_probability * ~trusted
        return BoxScores(given.posterior_boxes, inexact, better_box.maximum(proposal_improvement), spurious)


def _compute_label_support(class_ridge: CrossFittedRidge, given: BoxFeatures, folds: Tensor) -> Tensor:
    scores = class_ridge.predict(given.embeddings, folds[given.image])
    return 2 * scores.gather(1, given.labels[:, None])[:, 0].clamp(0.02, 1).log()


def _build_examples(features: DatasetFeatures, label_support: Tensor, config: BoxConfig) -> BoxFeatures:
    """Concatenate the annotations and the synthetic errors, without duplicates that are better than their original."""
    given, loose, spurious = (
        table._replace(quality=table.quality + label_support[table.source])
        for table in (features.annotations, features.loose, features.spurious)
    )
    iou, rows = match_boxes(spurious, given)
    is_error = (iou < config.features.overlap.same_object_iou) | (spurious.quality < given.quality[rows])
    return concatenate_rows([given, loose, select_rows(spurious, is_error)])


def _build_improvement_inputs(inputs: Inputs, examples: BoxFeatures, fused_boxes: Tensor) -> Tensor:
    return torch.column_stack([inputs.features, compute_paired_iou(fused_boxes, examples.boxes)])


def _exclude_mild_errors(config: BoxConfig) -> BoxConfig:
    """Drop the severity cutoffs. Where most boxes are loose, the loosest would pass for mild errors of either kind."""
    calibration = config.classifier.calibration
    calibration = replace(calibration, severity_cutoffs=calibration.severity_cutoffs[:1])
    return replace(config, classifier=replace(config.classifier, calibration=calibration))


def _find_isolated_boxes(overlap: OverlapFeatures, config: BoxConfig) -> Tensor:
    """Mark the boxes that neither duplicate an annotation nor lie inside one. The IoF bounds the IoU."""
    return overlap.iof <= config.features.overlap.distinct_iou


def _select_predictions(condition: Tensor, if_true: PUPrediction, if_false: PUPrediction) -> PUPrediction:
    return PUPrediction(*(torch.where(condition, *columns) for columns in zip(if_true, if_false, strict=True)))


def _normalize_probabilities(predictions: tuple[PUPrediction, PUPrediction], trusted: Tensor) -> Tensor:
    """Return the annotations' ``(2, N)`` probabilities of the two exclusive errors, which sum to at most 1."""
    probabilities = torch.stack([prediction.probability[: len(trusted)] for prediction in predictions]) * ~trusted
    return probabilities / probabilities.sum(0).clamp(min=1)


def _stack_network_scores(table: BoxFeatures) -> Tensor:
    return torch.stack([table.log_evidence, table.quality])


def _measure_spurious_recall(
    classifiers: ErrorClassifiers, spurious: PUPrediction, examples: BoxFeatures, given: BoxFeatures, config: BoxConfig
) -> float:
    """Overlap alone reveals many spurious boxes, so only isolated ones show whether the networks detect objects."""
    is_isolated = (examples.role == SPURIOUS) & (match_boxes(examples, given)[0] == 0)
    if not is_isolated.any():
        return classifiers.spurious.calibrator.recall
    threshold = config.classifier.calibration.detection_probability
    return float((spurious.pooled_probability[is_isolated] > threshold).float().mean())
