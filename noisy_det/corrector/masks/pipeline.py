"""The stage after the boxes: score each mask, and give a mask to every box that is moved or added."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from ...data.masks.encoding import Array, Runs, try_decode_mask
from ...data.records import ImageBoxes, find_classes_with_masks
from ...data.results.estimates import Estimates
from ...features.segmenter import MaskPredictor, Segmenter
from ...utils.devices import fork_seeded_rng
from ...utils.distributed import SINGLE_PROCESS, ProcessGroup
from ...utils.messages import logger
from ...utils.progress import ProgressTracker, hide_progress
from ..config import compute_digest
from ..serialization import serialize
from .candidates import EncodedImage
from .config import DEFAULT_CONFIG, MaskConfig
from .conflicts import resolve_conflicts
from .edits import store_given_masks, store_misplaced_masks, store_missing_masks
from .image_pass import ImagePass
from .ranking import CandidateRanker
from .samples import ImageSampler, ImageSamples, SyntheticError
from .scoring import MaskScorer
from .style import AnnotationStyle


@dataclass(frozen=True)
class MaskContext:
    """The inputs of the mask stage. Every process of ``process_group`` has the same ones, and makes the same calls.

    Attributes:
        estimates: Of the box stage. They are not modified.
    """

    images: Sequence[ImageBoxes]
    estimates: Estimates
    segmenter: Segmenter
    config: MaskConfig = DEFAULT_CONFIG
    track: ProgressTracker = hide_progress
    process_group: ProcessGroup = SINGLE_PROCESS

    @cached_property
    def mask_counts(self) -> Array:
        return np.array([sum(not image.is_ignored[row] for row in image.masks) for image in self.images])

    @cached_property
    def first_annotations(self) -> list[int]:
        return np.cumsum([0, *(len(image.labels) for image in self.images)]).tolist()

    @cached_property
    def needs_mask(self) -> Array:
        """Whether each missing object is of a class that has masks."""
        return np.isin(self.estimates.found_labels, list(find_classes_with_masks(self.images)))

    def create_sampler(
        self, index: int, pixels: Array, predictor: MaskPredictor, style: AnnotationStyle
    ) -> ImageSampler:
        image = self.images[index]
        encoded = EncodedImage(
            self.segmenter, predictor, image.size, pixels, self.config.candidates, style.logit_offset
        )
        return ImageSampler(image, index, self.first_annotations[index], encoded, style, self.config)


class MaskModel(NamedTuple):
    """All that is learned from a data set: nested tuples of tensors and numbers, with no reference to its images."""

    style: AnnotationStyle
    ranker: CandidateRanker
    scorer: MaskScorer

    def predict(self, context: MaskContext) -> Estimates:
        """Return the box stage's estimates for new images of the same classes, with those of the masks added."""
        return _build_estimates(context, self, _extract_samples(context, self.style, self.ranker), out_of_fold=False)


def estimate_masks(
    images: Sequence[ImageBoxes],
    estimates: Estimates,
    segmenter: Segmenter,
    *,
    seed: int = 0,
    config: MaskConfig = DEFAULT_CONFIG,
    track: ProgressTracker = hide_progress,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> Estimates:
    """Return the box stage's ``estimates`` with those of the masks added, if there are enough masks to fit a model."""
    result = fit_mask_model(MaskContext(images, estimates, segmenter, config, track, process_group), seed)
    if result is None:
        logger.warning(
            f"No mask is scored: that needs {config.min_mask_count} masks of at least {config.min_mask_area} pixels"
            f" in {config.min_image_count} images."
        )
        return estimates
    _, out_of_fold_estimates = result
    return out_of_fold_estimates


def fit_mask_model(context: MaskContext, seed: int = 0) -> tuple[MaskModel, Estimates] | None:
    """Return a model and its out-of-fold estimates, or ``None`` for too few masks. The random state is preserved."""
    config = context.config
    with fork_seeded_rng(seed, torch.device("cpu")):
        style, errors = context.process_group.run_on_rank_zero(lambda: _synthesize_errors(context, seed))
        if len(errors) < config.min_mask_count:
            return None
        ranker = CandidateRanker.fit(
            features=[error.candidates.get_ranking_features() for error in errors],
            ious=[error.candidate_ious for error in errors],
            images=torch.tensor([error.image for error in errors]),
            config=config,
        )
        samples = _extract_samples(context, style, ranker)
        if not samples.given:
            return None
        synthetic = [error.select_candidate(ranker) for error in errors]
        model = MaskModel(style, ranker, MaskScorer.fit([given.sample for given in samples.given], synthetic, config))
    return model, _build_estimates(context, model, samples, out_of_fold=True)


def segment_box(image: ImageBoxes, row: int, box: Sequence[float], segmenter: Segmenter) -> Runs | None:
    """Return a mask inside a box that a reviewer drew or moved. The cropped mask of ``row`` is kept if similar."""
    region = EncodedImage.encode(image, segmenter, DEFAULT_CONFIG.candidates).segment_box(np.array(box, float))
    region = region.crop_to(box)
    if row in image.masks and (given := try_decode_mask(image.masks[row], image.size)):
        cropped = given.crop_to(box)
        if cropped.matches_box(box) and cropped.compute_iou(region) > DEFAULT_CONFIG.min_cropped_iou:
            region = cropped
    return region.encode_rle(image.size) if region.area else None


def _synthesize_errors(context: MaskContext, seed: int) -> tuple[AnnotationStyle, list[SyntheticError]]:
    """Fit the style to a random sample of the images, and damage masks of that sample."""
    config = context.config
    counts = context.mask_counts
    if counts.sum() < config.min_mask_count or np.count_nonzero(counts) < config.min_image_count:
        return AnnotationStyle(0.0, 0.0), []
    rng = np.random.default_rng(seed)
    order = rng.permutation(np.flatnonzero(counts))
    limits = config.synthetic_errors
    error_counts = np.minimum(limits.max_per_mask * counts[order], limits.max_per_image)
    indices = order[error_counts.cumsum() <= limits.max_count].tolist()
    style = AnnotationStyle.fit([context.images[index] for index in indices], context.segmenter, config)

    def synthesize_image_errors(index: int, pixels: Array, predictor: MaskPredictor) -> list[SyntheticError]:
        sampler = context.create_sampler(index, pixels, predictor, style)
        return sampler.synthesize_errors(np.random.default_rng([seed, index]))

    def describe_inputs(index: int) -> object:
        return config, style, seed, context.first_annotations[index]

    image_pass = ImagePass(
        context.images, context.segmenter, list[SyntheticError], synthesize_image_errors, describe_inputs
    )
    results = zip(context.track(indices, "Synthesizing mask errors"), image_pass.iterate_results(indices), strict=True)
    return style, [error for _, errors in results for error in errors]


def _extract_samples(context: MaskContext, style: AnnotationStyle, ranker: CandidateRanker) -> ImageSamples:
    """Run the segmenter on every image with a mask or a missing object, and concatenate the samples."""
    missing = _group_missing_objects(context)
    estimates = context.estimates
    model_key = compute_digest(context.config, style, serialize(ranker))

    def extract_image_samples(index: int, pixels: Array, predictor: MaskPredictor) -> ImageSamples:
        sampler = context.create_sampler(index, pixels, predictor, style)
        return sampler.extract_samples(ranker, estimates, missing.get(index, []))

    def describe_inputs(index: int) -> object:
        rows = slice(*context.first_annotations[index : index + 2])
        found = missing.get(index, [])
        columns = (
            estimates.boxes[rows],
            estimates.better_box[rows],
            estimates.found_boxes[found],
            estimates.found_labels[found],
        )
        return model_key, rows, found, [column.tolist() for column in columns]

    def extract_shard(indices: Sequence[int]) -> Iterator[ImageSamples]:
        image_pass = ImagePass(context.images, context.segmenter, ImageSamples, extract_image_samples, describe_inputs)
        results = zip(context.track(indices, "Scoring masks"), image_pass.iterate_results(indices), strict=True)
        return (samples for _, samples in results)

    indices = sorted({*np.flatnonzero(context.mask_counts).tolist(), *missing})
    parts = context.process_group.map_sharded(extract_shard, indices)
    return ImageSamples(
        given=[given for part in parts for given in part.given],
        misplaced=[box for part in parts for box in part.misplaced],
        missing=[box for part in parts for box in part.missing],
    )


def _group_missing_objects(context: MaskContext) -> dict[int, list[int]]:
    """Return, by image, the indices of the missing objects that get a mask."""
    estimates = context.estimates
    scores = np.maximum(estimates.found_probability, estimates.found_similarity)
    is_selected = context.needs_mask & (scores >= context.config.min_missing_probability)
    groups: dict[int, list[int]] = {}
    for index in np.flatnonzero(is_selected).tolist():
        groups.setdefault(int(estimates.found_image[index]), []).append(index)
    return groups


def _build_estimates(context: MaskContext, model: MaskModel, samples: ImageSamples, out_of_fold: bool) -> Estimates:
    estimates = deepcopy(context.estimates)
    if given_samples := [given.sample for given in samples.given]:
        box_errors = torch.from_numpy(estimates.better_box[[sample.annotation for sample in given_samples]])
        scores = model.scorer.predict(given_samples, box_errors, out_of_fold)
        store_given_masks(estimates, samples.given, scores, context.config)
    agreement = model.scorer.errors.agreement
    store_misplaced_masks(estimates, samples, agreement, context.config)
    store_missing_masks(estimates, samples.missing, context.needs_mask, agreement)
    resolve_conflicts(context.images, estimates, context.config)
    return estimates
