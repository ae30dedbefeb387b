"""Run the segmenter on one image, and keep a few numbers and one run-length encoded proposal for each mask."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.masks.encoding import Array, Region, Runs, is_box_of_mask
from ...data.records import ImageBoxes
from ...data.results.estimates import Estimates
from ..box_ops import compute_paired_iou
from .candidates import EncodedImage, MaskCandidates, MaskPrompts, iterate_candidates
from .config import MaskConfig
from .features import CandidateFeatures, compute_features, compute_log_area
from .ranking import CandidateRanker
from .scoring import MaskSample
from .style import AnnotationStyle, find_scorable_masks
from .synthetic_errors import draw_hint, synthesize_mask_error


class MaskProposal(NamedTuple):
    mask: Runs
    box: Sequence[float]


class BoxProposal(NamedTuple):
    """The box of the given mask, and the probability that it beats the given box if the mask is correct."""

    box: Sequence[float]
    probability: float


class GivenMask(NamedTuple):
    """An annotation's sample, and the two edits of which it may get one."""

    sample: MaskSample
    mask_proposal: MaskProposal | None
    box_proposal: BoxProposal | None


class SegmentedBox(NamedTuple):
    """A mask for a box: that of a missing object, or of an annotation whose mask is on another object.

    Attributes:
        estimate_index: Of the missing object or the annotation, among all of the data set.
        image: The index of its image.
        label: Its class.
        log_area: Of the new mask.
        min_iou: The IoU with the true mask above which the new mask is an improvement.
        probability: That the box is to be believed, or ``None`` if only the data set's error rate can tell.
        proposal: The new mask, unless it is empty.
    """

    estimate_index: int
    image: int
    label: int
    log_area: float
    min_iou: float
    probability: float | None
    proposal: MaskProposal | None


class ImageSamples(NamedTuple):
    given: list[GivenMask]
    misplaced: list[SegmentedBox]
    missing: list[SegmentedBox]


class SyntheticError(NamedTuple):
    """A damaged copy of an annotation, with the IoU of it and of its ``(C,)`` candidates with the original."""

    image: int
    annotation: int
    label: int
    candidates: CandidateFeatures
    iou: float
    candidate_ious: Tensor

    def select_candidate(self, ranker: CandidateRanker) -> MaskSample:
        index, sample = _select_candidate(self.candidates, ranker, self.image, self.annotation, self.label)
        return sample._replace(is_improved=bool(self.candidate_ious[index] > self.iou))


class ImageSampler:
    """Extracts the samples of one image. A *row* is an annotation's position in the image.

    Args:
        image: Its annotations.
        index: Its position in the data set.
        first_annotation: The position of its first annotation in the data set.
        encoded: Its encoding.
        style: Of the data set.
        config: Of the corrector.
    """

    def __init__(
        self,
        image: ImageBoxes,
        index: int,
        first_annotation: int,
        encoded: EncodedImage,
        style: AnnotationStyle,
        config: MaskConfig,
    ) -> None:
        self.image = image
        self.index = index
        self.first_annotation = first_annotation
        self.style = style
        self.config = config
        self.encoded = encoded
        self.regions = image.decode_masks()
        self.scorable_rows = find_scorable_masks(image, self.regions, config)

    def synthesize_errors(self, rng: np.random.Generator) -> list[SyntheticError]:
        config = self.config.synthetic_errors
        rows = []
        prompts = []
        for row in (rng.permutation(self.scorable_rows).tolist() * config.max_per_mask)[: config.max_per_image]:
            source = self.regions[row]
            others = self._get_other_regions(row)
            if damaged := synthesize_mask_error(source, others, self.image.size, rng, config):
                rows.append(row)
                prompts.append(
                    MaskPrompts.build(self.encoded, damaged, others, draw_hint(source, damaged, rng, config))
                )
        return [
            SyntheticError(
                image=self.index,
                annotation=self.first_annotation + row,
                label=int(self.image.labels[row]),
                candidates=compute_features(candidates),
                iou=candidates.region.compute_iou(self.regions[row]),
                candidate_ious=candidates.compute_ious(self.regions[row]),
            )
            for row, candidates in zip(rows, iterate_candidates(self.encoded, prompts), strict=True)
        ]

    def extract_samples(self, ranker: CandidateRanker, estimates: Estimates, missing: Sequence[int]) -> ImageSamples:
        """``estimates`` are the box stage's, and ``missing`` indexes those of its missing objects that get a mask."""
        misplaced = dict(self._find_misplaced_masks())
        for row, segmented in misplaced.items():  # The other masks are compared with the corrected ones.
            del self.regions[row]
            if segmented.proposal:
                self.regions[row] = segmented.proposal.mask.decode_region()
        rows = [row for row in self.scorable_rows if row not in misplaced]
        prompts = [self._build_prompts(row, estimates) for row in rows]
        given = [
            self._sample_given_mask(row, candidates, ranker, estimates)
            for row, candidates in zip(rows, iterate_candidates(self.encoded, prompts), strict=True)
        ]
        return ImageSamples(given, list(misplaced.values()), list(self._segment_missing_objects(estimates, missing)))

    def _get_refined_box(self, row: int, estimates: Estimates) -> BoxProposal:
        annotation = self.first_annotation + row
        return BoxProposal(estimates.boxes[annotation].tolist(), estimates.better_box[annotation])

    def _build_prompts(self, row: int, estimates: Estimates) -> MaskPrompts:
        region = self.regions[row]
        refined = self._get_refined_box(row, estimates)
        hint = None
        if self._is_box_suspect(row):
            hint = self.image.boxes[row]
        elif refined.probability >= self.config.min_hint_probability and not region.matches_box(refined.box):
            hint = np.array(refined.box)
        return MaskPrompts.build(self.encoded, region, self._get_other_regions(row), hint)

    def _sample_given_mask(
        self, row: int, candidates: MaskCandidates, ranker: CandidateRanker, estimates: Estimates
    ) -> GivenMask:
        annotation = self.first_annotation + row
        refined = self._get_refined_box(row, estimates)
        label = int(self.image.labels[row])
        index, sample = _select_candidate(compute_features(candidates), ranker, self.index, annotation, label)
        is_changed = sample.change >= self.config.min_change
        proposal = self._encode_proposal(candidates.render_candidate(index)) if is_changed else None
        return GivenMask(
            sample._replace(has_box_mismatch=self._is_box_suspect(row)), proposal, self._propose_mask_box(row, refined)
        )

    def _propose_mask_box(self, row: int, refined: BoxProposal) -> BoxProposal | None:
        """Propose the mask's box, as far as the data set's convention or the box stage supports it."""
        if not self._has_box_mismatch(row):
            return None
        given_box = self.image.boxes[row]
        mask_box = self.regions[row].box
        is_supported = _compute_box_iou(refined.box, mask_box) > _compute_box_iou(refined.box, given_box)
        probability = refined.probability if is_supported else 0.0
        is_loose = _compute_box_iou(given_box, mask_box) < self.config.max_loose_box_iou
        if self.style.has_tight_boxes and is_loose and not self._has_amodal_box(row):
            probability = max(self.style.tight_box_fraction, probability)
        return BoxProposal([*map(float, mask_box)], float(probability))

    def _find_misplaced_masks(self) -> Iterator[tuple[int, SegmentedBox]]:
        """Yield the rows whose mask is on another object than their box. Two masks may just have been swapped."""
        rows = [row for row in self.scorable_rows if self._is_box_suspect(row)]
        for row in rows:
            region = self.regions[row]
            box = self.image.boxes[row]
            swapped = next((self.regions[other] for other in rows if self.regions[other].matches_box(box)), None)
            new_region = swapped or self.encoded.segment_box(box)
            iou = region.compute_iou(new_region)
            fits_other_box = any(is_box_of_mask(self.image.masks[row], region, other) for other in self.image.boxes)
            if fits_other_box or iou < self.config.other_object_iou:
                segmented = SegmentedBox(
                    estimate_index=self.first_annotation + row,
                    image=self.index,
                    label=int(self.image.labels[row]),
                    log_area=compute_log_area(new_region, self.image.size),
                    min_iou=-1.0 if swapped else iou + self.config.min_iou_gain,
                    probability=self.config.swap_probability if fits_other_box else None,
                    proposal=self._encode_proposal(new_region),
                )
                yield row, segmented

    def _segment_missing_objects(self, estimates: Estimates, indices: Sequence[int]) -> Iterator[SegmentedBox]:
        min_iou = self.config.same_object_iou
        for index in indices:
            box = estimates.found_boxes[index].astype(float)
            region = self.encoded.segment_box(box)
            yield SegmentedBox(
                estimate_index=index,
                image=self.index,
                label=int(estimates.found_labels[index]),
                log_area=compute_log_area(region, self.image.size),
                min_iou=min_iou,
                probability=min(_compute_box_iou(box, region.box) / min_iou, 1),
                proposal=self._encode_proposal(region),
            )

    def _is_box_suspect(self, row: int) -> bool:
        return self.style.has_tight_boxes and self._has_box_mismatch(row)

    def _has_box_mismatch(self, row: int) -> bool:
        """Return whether an annotation's box has an area and is not the box of its mask."""
        box = self.image.boxes[row]
        return bool((box[2:] > box[:2]).all()) and not is_box_of_mask(self.image.masks[row], self.regions[row], box)

    def _has_amodal_box(self, row: int) -> bool:
        """Return whether a box may extend beyond its mask on purpose, over a part that other objects occlude."""
        box = self.image.boxes[row]
        region = self.regions[row]
        excess_area = np.prod(box[2:] - box[:2]) - region.pixels.size
        others = self._get_other_regions(row)
        occluded_area = sum(other.crop_to(box).area - other.crop_to(region.box).area for other in others)
        return (
            region.crop_to(box).matches_box(region.box)
            and occluded_area > self.config.min_occluded_fraction * excess_area
        )

    def _get_other_regions(self, row: int) -> list[Region]:
        return [region for other, region in self.regions.items() if other != row and not self.image.is_ignored[other]]

    def _encode_proposal(self, region: Region) -> MaskProposal | None:
        return MaskProposal(region.encode_rle(self.image.size), [*map(float, region.box)]) if region.area else None


def _select_candidate(
    candidates: CandidateFeatures, ranker: CandidateRanker, image: int, annotation: int, label: int
) -> tuple[int, MaskSample]:
    index, iou_logit = ranker.select_candidate(candidates.get_ranking_features(), image)
    return index, MaskSample(
        features=candidates.features[index].clone(),  # A view would keep all candidates in memory.
        image=image,
        annotation=annotation,
        label=label,
        log_area=candidates.log_area,
        agreement=candidates.agreement,
        change=float(candidates.changes[index]),
        iou_logit=iou_logit,
        has_hint=bool(candidates.hint_features.any()),
    )


def _compute_box_iou(first: Sequence[float] | Array, second: Sequence[float] | Array) -> float:
    return float(compute_paired_iou(*torch.from_numpy(np.array([first, second], float))))
