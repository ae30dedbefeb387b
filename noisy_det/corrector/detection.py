"""All stages of error estimation for a detection data set, as the command and the training hook run them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.records import Array, ImageBoxes, concatenate_annotations
from ..data.results.estimates import Estimates
from ..data.results.predictions import Predictions
from ..features.backbone import Backbone
from ..features.detector import Detector, DetectorLike, open_detector
from ..features.segmenter import Segmenter, SegmenterLike, load_segmenter, open_segmenter
from ..utils.devices import Device
from ..utils.distributed import SINGLE_PROCESS, ProcessGroup
from ..utils.progress import ProgressTracker, hide_progress
from .boxes.base_rates import BaseRates
from .boxes.embeddings import embed_boxes
from .boxes.pipeline import BoxCorrector, fit_box_corrector
from .evidence.config import TilingConfig
from .evidence.missing_objects import EmbedBoxes
from .evidence.pipeline import EvidenceModel, weigh_evidence
from .evidence.sources.base import EvidenceSource
from .evidence.sources.detector import DetectorSource, choose_zoom
from .evidence.sources.predictions import PredictionSource
from .evidence.sources.segmenter import SegmenterSource
from .masks.pipeline import estimate_masks
from .reference.comparison import Reference
from .reference.pipeline import ReferenceModel, correct_reference_images, learn_from_reference


class PretrainedModels(NamedTuple):
    """The optional models. The segmenter corrects a set's masks or, if it has none, is evidence for its boxes."""

    detector: Detector | None = None
    segmenter: Segmenter | None = None

    @classmethod
    def open(
        cls, images: Sequence[ImageBoxes], detector: DetectorLike, segmenter: SegmenterLike, device: Device
    ) -> "PretrainedModels":
        if has_masks(images):
            return cls(open_detector(detector, device), load_segmenter(images, segmenter, device))
        return cls(open_detector(detector, device), open_segmenter(segmenter, device))

    def get_identities(self) -> dict[str, str | None]:
        return {name: model and model.identity for name, model in self._asdict().items()}


def has_masks(images: Sequence[ImageBoxes]) -> bool:
    return any(image.masks for image in images)


class DetectionEstimates(NamedTuple):
    """The final estimates, and those of the box corrector alone, which no source or reference has influenced."""

    estimates: Estimates
    corrector_estimates: Estimates


class DetectionModel(NamedTuple):
    """All that is fitted on a detection data set, except for its masks.

    Attributes:
        corrector: The box corrector.
        base_rates: That its probabilities assume.
        evidence: The sources that earned their use, and the habits.
        reference: What was learned from reference images, if there were any.
        known_labels: The classes that had annotations.
        detector_zoom: At which the pretrained detector saw the images.
        prediction_keys: The class keys of the user's predictions, which the source's class map indexes.
    """

    corrector: BoxCorrector
    base_rates: BaseRates
    evidence: EvidenceModel
    reference: ReferenceModel | None
    known_labels: Tensor
    detector_zoom: float
    prediction_keys: tuple[str, ...]

    @property
    def source_names(self) -> list[str]:
        return [source.name for source in self.evidence.sources]

    def predict(
        self,
        images: Sequence[ImageBoxes],
        backbone: Backbone,
        models: PretrainedModels,
        *,
        predictions: Predictions | None = None,
        reference: Reference | None = None,
        trusted: Array | None = None,
        track: ProgressTracker = hide_progress,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> DetectionEstimates:
        """Judge new ``images`` at their own error rates, and train nothing. Masks are not judged.

        Every annotation that is not ignored must have one of the ``known_labels``. A ``reference`` corrects its images
        and measures the rates. The other arguments are as for :func:`fit_detection_model`.
        """
        execution: dict[str, Any] = {"track": track, "process_group": process_group}
        corrector_estimates = self.corrector.predict(
            images, backbone, decide=self.base_rates.predict_decision, **execution
        )
        sources = _list_sources(images, models, predictions and self._renumber_classes(predictions), self.detector_zoom)
        embed = _bind_embedding(images, backbone, self.corrector, **execution)
        evidence = weigh_evidence(
            images, corrector_estimates, sources, embed, fitted=self.evidence, trusted=trusted, **execution
        )
        if self.reference:
            has_all_sources = len(evidence.sources) == len(self.evidence.sources)
            learned = self.reference if has_all_sources else self.reference.drop_learned_edits()
            evidence = learned.apply(corrector_estimates, evidence)
        estimates = correct_reference_images(images, evidence, reference) if reference else evidence.estimates
        return DetectionEstimates(estimates, corrector_estimates)

    def _renumber_classes(self, predictions: Predictions) -> Predictions:
        """A class that the training set's predictions lacked gets a label beyond the class map."""
        labels = {key: label for label, key in enumerate(self.prediction_keys)}
        label_map = np.array([labels.get(key, len(labels)) for key in predictions.class_keys], int)
        return predictions._replace(labels=label_map[predictions.labels])


def estimate_detection_errors(*arguments: Any, **options: Any) -> Estimates:
    """Return the final estimates of :func:`fit_detection_model`, without the model."""
    _, (estimates, _) = fit_detection_model(*arguments, **options)
    return estimates


def fit_detection_model(
    images: Sequence[ImageBoxes],
    backbone: Backbone,
    models: PretrainedModels,
    *,
    predictions: Predictions | None = None,
    reference: Reference | None = None,
    trusted: Array | None = None,
    resolution: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    track: ProgressTracker = hide_progress,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> tuple[DetectionModel | None, DetectionEstimates]:
    """Run the box corrector, weigh the outside evidence, learn from any ``reference``, and correct any masks.

    The other arguments are those of :func:`~noisy_det.corrector.boxes.pipeline.fit_box_corrector`. The model is
    ``None`` if that function gives no corrector.
    """
    execution: dict[str, Any] = {"track": track, "process_group": process_group}
    corrector, corrector_estimates = fit_box_corrector(
        images, backbone, trusted=trusted, resolution=resolution, steps=steps, seed=seed, **execution
    )
    embed = _bind_embedding(images, backbone, corrector, resolution=resolution, seed=seed, **execution)
    zoom = choose_zoom(images, TilingConfig())
    sources = _list_sources(images, models, predictions, zoom)
    evidence = weigh_evidence(images, corrector_estimates, sources, embed, trusted=trusted, **execution)
    learned = None
    estimates = evidence.estimates
    if reference:
        learned, estimates = learn_from_reference(images, corrector_estimates, evidence, reference)
    if models.segmenter and has_masks(images):
        estimates = estimate_masks(images, estimates, models.segmenter, seed=seed, **execution)
    if corrector is None:
        return None, DetectionEstimates(estimates, corrector_estimates)
    model = DetectionModel(
        corrector=corrector,
        base_rates=BaseRates.measure(corrector_estimates, trusted),
        evidence=evidence.model,
        reference=learned,
        known_labels=torch.as_tensor(np.unique(concatenate_annotations(images)[2][evidence.annotations.is_usable])),
        detector_zoom=zoom,
        prediction_keys=predictions.class_keys if predictions else (),
    )
    return model, DetectionEstimates(estimates, corrector_estimates)


def _bind_embedding(
    images: Sequence[ImageBoxes], backbone: Backbone, corrector: BoxCorrector | None, **options: Any
) -> EmbedBoxes:
    """Embed under the ``corrector``'s PCA, so that new images are comparable with its training set."""
    if corrector:
        options["resolution"] = corrector.resolution
        options["projection"] = corrector.networks.state.projection
        options["small_box_scale"] = corrector.small_box_scale
    return partial(embed_boxes, images, backbone, **options)


def _list_sources(
    images: Sequence[ImageBoxes], models: PretrainedModels, predictions: Predictions | None, detector_zoom: float
) -> list[EvidenceSource]:
    sources: list[EvidenceSource] = []
    if predictions is not None:
        sources.append(PredictionSource(predictions))
    if models.detector:
        sources.append(DetectorSource(models.detector, images, TilingConfig(), detector_zoom))
    if models.segmenter and not has_masks(images):
        sources.append(SegmenterSource(models.segmenter))
    return sources
