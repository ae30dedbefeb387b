"""The stages of an audit and their expected durations, for the progress display."""

from contextlib import AbstractContextManager

from ..corrector.detection import PretrainedModels, has_masks
from ..data import Dataset
from ..data.records import DETECTION
from ..features.layout import PyramidConfig
from ..utils.progress import StageCosts, plan_progress

# Rough seconds on one CPU core. The display scales them by the speed that it measures.
BACKBONE_SECONDS = 0.65
BOX_SCORING_SECONDS = 0.08
DETECTOR_SECONDS = 1.5
SEGMENTER_SECONDS = 1.0
MASK_SECONDS = 1.5
EMBEDDING_SECONDS = 0.045
NETWORK_TRAINING_SECONDS = 0.06
TYPICAL_TRAINING_IMAGES = 2500
MIN_TRAINING_COST_IMAGES = 300
TYPICAL_SYNTHESIS_IMAGES = 300


def show_stages(dataset: Dataset, models: PretrainedModels, is_training: bool = True) -> AbstractContextManager[None]:
    """Return the context in which an audit of ``dataset`` has one progress display."""
    return plan_progress(list_stages(dataset, models, is_training))


def list_stages(dataset: Dataset, models: PretrainedModels, is_training: bool = True) -> list[StageCosts]:
    image_count = len(dataset)
    embedding = {"Embedding the images": EMBEDDING_SECONDS * image_count}
    if dataset.task != DETECTION:
        return [embedding]
    training_count = min(image_count, TYPICAL_TRAINING_IMAGES) if is_training else 0
    stages = _list_training_stages(training_count) if is_training else []
    scoring_seconds = BOX_SCORING_SECONDS * image_count + BACKBONE_SECONDS * (image_count - training_count)
    stages.append({"Extracting box features": scoring_seconds})
    if models.detector:
        stages.append({"Probing the detector": 0.0, "Running the detector": DETECTOR_SECONDS * image_count})
    if models.segmenter and has_masks(dataset.images):
        synthesis_seconds = MASK_SECONDS * min(training_count, TYPICAL_SYNTHESIS_IMAGES)
        stages.append({"Synthesizing mask errors": synthesis_seconds, "Scoring masks": MASK_SECONDS * image_count})
    elif models.segmenter:
        stages.append({"Probing the segmenter": 0.0, "Running the segmenter": SEGMENTER_SECONDS * image_count})
    return [*stages, embedding]


def _list_training_stages(image_count: int) -> list[StageCosts]:
    pca_count = min(image_count, PyramidConfig.pca_tiles)
    network_seconds = NETWORK_TRAINING_SECONDS * max(image_count, MIN_TRAINING_COST_IMAGES)
    return [
        {
            "Fitting PCA": BACKBONE_SECONDS * pca_count,
            "Extracting image features": BACKBONE_SECONDS * (image_count - pca_count),
        },
        {
            "Training the proposal network": network_seconds,
            "Running the proposal stage": BOX_SCORING_SECONDS * image_count / 4,
            "Extracting training windows": BOX_SCORING_SECONDS * image_count / 4,
            "Training the refinement network": network_seconds,
        },
    ]
