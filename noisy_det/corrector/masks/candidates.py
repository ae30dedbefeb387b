"""Candidate replacements for a mask: each of the segmenter's predictions, with each repair.

Shapes: K predictions; C = 4 K candidates; h, w cells of a grid over the window.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.masks.encoding import Array, Region, Size, Window
from ...data.records import ImageBoxes
from ...features.segmenter import MaskPredictions, MaskPredictor, MaskQuery, Segmenter
from . import mask_ops
from .config import CandidateConfig
from .mask_ops import Shape
from .repairs import Repair, estimate_shifts, repair_mask

BACKGROUND_LOGIT = -10
MASK_BATCH_SIZE = 32


class EncodedImage(NamedTuple):
    """An image that the segmenter has encoded.

    Attributes:
        pixels: ``(H, W, 3)``, possibly at a lower resolution than ``size``.
        logit_offset: Added to the logits, since annotators draw more or less tightly than the segmenter does.
    """

    segmenter: Segmenter
    predictor: MaskPredictor
    size: Size
    pixels: Array
    config: CandidateConfig
    logit_offset: float

    @classmethod
    def encode(
        cls, image: ImageBoxes, segmenter: Segmenter, config: CandidateConfig, logit_offset: float = 0.0
    ) -> "EncodedImage":
        pixels = image.read_pixels()
        return cls(segmenter, segmenter.encode_image(pixels, image.size), image.size, pixels, config, logit_offset)

    def compute_window(self, boxes: Array) -> Window:
        return mask_ops.compute_window(boxes, self.size, self.config.window_margin)

    def predict_masks(self, prompts: Sequence[Array], windows: Sequence[Window]) -> list[MaskPredictions]:
        """Return the predictions for each window and its ``(P, 4)`` prompts, from one batch."""
        queries = [
            MaskQuery(self.predictor, boxes.clip(0, np.tile(self.size, 2)), window)
            for boxes, window in zip(prompts, windows, strict=True)
        ]
        results = self.segmenter.predict_masks(queries)
        return [predictions._replace(logits=predictions.logits + self.logit_offset) for predictions in results]

    def predict_box_logits(self, box: Array, window: Window, shape: Shape) -> Tensor:
        """Return the ``(h, w)`` logits for one box prompt."""
        logits, _, extent = self.predict_masks([box[None]], [window])[0]
        return mask_ops.resample_logits(logits[0, :1], extent, window, shape)[0]

    def segment_box(self, box: Array) -> Region:
        """Return the mask of the object in a box, in the image's pixels."""
        window = self.compute_window(box[None])
        logits = self.predict_box_logits(box, window, mask_ops.get_window_shape(window))
        return mask_ops.extract_region(logits > 0, window, self.config.min_component_area)


class MaskPrompts(NamedTuple):
    """A mask, and the prompts for its candidates.

    Attributes:
        region: The given mask.
        others: The other masks of the image.
        hint: Another box that may be the object's.
        window: The part of the image that the candidates cover.
        given: ``(h, w)`` the given mask on a grid over the window.
        boxes: The mask's box at each expansion, the hint, and the mask's innermost point.
    """

    region: Region
    others: Sequence[Region]
    hint: Array | None
    window: Window
    given: Tensor
    boxes: Array

    @classmethod
    def build(cls, image: EncodedImage, region: Region, others: Sequence[Region], hint: Array | None) -> "MaskPrompts":
        mask_box, *hints = boxes = np.array([region.box] if hint is None else [region.box, hint], float)
        window = image.compute_window(boxes)
        shape = mask_ops.compute_grid_shape(window, image.config.grid_size)
        given = mask_ops.rasterize_regions([region], window, shape)[0]
        outward = np.tile(mask_box[2:] - mask_box[:2], 2) * (-1, -1, 1, 1)
        expanded = mask_box + np.outer(image.config.box_expansions, outward)
        point = np.tile(_find_inner_point(given, window), 2)
        return cls(region, others, hint, window, given, np.vstack([expanded, *hints, point]))


def _find_inner_point(mask: Tensor, window: Window) -> Array:
    row, column = np.unravel_index(mask_ops.compute_signed_distance(mask.numpy()).argmin(), mask.shape)
    cell_size = np.subtract(window[2:], window[:2]) / mask.shape[::-1]
    return (np.array([column, row]) + 0.5) * cell_size + window[:2]


def iterate_candidates(image: EncodedImage, masks: Sequence[MaskPrompts]) -> Iterator["MaskCandidates"]:
    """Yield the candidates of each mask. The segmenter decodes the prompts of many masks together."""
    for start in range(0, len(masks), MASK_BATCH_SIZE):
        batch = masks[start : start + MASK_BATCH_SIZE]
        results = image.predict_masks([mask.boxes for mask in batch], [mask.window for mask in batch])
        yield from (MaskCandidates(image, *pair) for pair in zip(batch, results, strict=True))


class MaskCandidates:
    """The candidates for one mask.

    Args:
        image: Its image.
        prompts: The mask and its prompts.
        predictions: The segmenter's for these prompts.

    Attributes:
        given: ``(h, w)`` the given mask.
        neighbours: ``(N, h, w)`` the nearest other masks.
        logits: ``(K, h, w)`` of the predictions. The first is for the mask's box.
        predicted_ious: ``(K,)`` the segmenter's own scores.
        prompt_types: ``(K,)`` an index into ``box_expansions``, or its length for the point prompt.
        masks: ``(C, h, w)`` the candidates, ordered by repair and then by prediction.
    """

    def __init__(self, image: EncodedImage, prompts: MaskPrompts, predictions: MaskPredictions) -> None:
        self.image = image
        self.region = prompts.region
        self.hint = prompts.hint
        self.window = prompts.window
        self.shape = mask_ops.compute_grid_shape(self.window, image.config.grid_size)
        self.given = prompts.given
        self._neighbour_regions = self._find_neighbours(prompts.others)
        self.neighbours = mask_ops.rasterize_regions(self._neighbour_regions, self.window, self.shape)
        self._predictions, self.prompt_types = self._select_outputs(predictions)
        self.predicted_ious = self._predictions.scores
        logits = mask_ops.resample_logits(self._predictions.logits, self._predictions.extent, self.window, self.shape)
        self._is_merged = self._find_merged_neighbours(logits > 0)
        merged_cells = self._is_merged.float() @ self.neighbours.flatten(1).float()
        self.logits = logits.masked_fill(merged_cells.view_as(logits) > 0, BACKGROUND_LOGIT)
        self.masks = torch.cat([repair_mask(repair, self.given, self.logits > 0, image.config) for repair in Repair])

    def compute_ious(self, target: Region) -> Tensor:
        """Return the ``(C,)`` IoUs with a mask that may extend beyond the window."""
        visible_fraction = np.count_nonzero(target.read_window(self.window)) / target.area
        target_mask = mask_ops.rasterize_regions([target], self.window, self.shape)
        return mask_ops.compute_mask_iou(self.masks, target_mask)[:, 0] * visible_fraction

    def render_candidate(self, index: int) -> Region:
        """Recompute one candidate in the image's pixels."""
        config = self.image.config
        repair_index, prediction_index = divmod(index, len(self.logits))
        repair = Repair(repair_index)
        full_shape = mask_ops.get_window_shape(self.window)
        if repair is Repair.REPLACE:
            mask = self._render_prediction(prediction_index, full_shape)[0]
            return mask_ops.extract_region(mask, self.window, config.min_component_area)
        shape = mask_ops.compute_grid_shape(self.window, config.render_size)
        given = mask_ops.rasterize_regions([self.region], self.window, shape)[0]
        guide = self._render_prediction(prediction_index, shape)
        if repair is Repair.SHIFT:
            shift = estimate_shifts(given, guide, config.shift_penalty)[0] * full_shape[1] / shape[1]
            shift_y, shift_x = shift.round().long().tolist()
            shifted = Region(self.region.pixels, self.region.left + shift_x, self.region.top + shift_y)
            return shifted.crop_to((0, 0, *self.image.size))
        repaired = repair_mask(repair, given, guide, config).float() - 0.5
        mask = mask_ops.resample_logits(repaired, self.window, self.window, full_shape)[0] > 0
        return mask_ops.extract_region(mask, self.window, config.min_component_area)

    def _select_outputs(self, predictions: MaskPredictions) -> tuple[MaskPredictions, Tensor]:
        """Return the K outputs that are used, and their prompt types."""
        logits, scores, extent = predictions
        expansion_count = len(self.image.config.box_expansions)
        hint_types = [] if self.hint is None else [0]
        prompt_types = [*range(expansion_count), *hint_types, *[expansion_count] * (scores.shape[1] - 1)]
        # A box has one interpretation, the single-mask output. A point has three.
        logits, scores = (torch.cat([outputs[:-1, 0], outputs[-1, 1:]]) for outputs in (logits, scores))
        return MaskPredictions(logits, scores, extent), torch.tensor(prompt_types)

    def _find_neighbours(self, others: Sequence[Region]) -> list[Region]:
        boxes = np.reshape([other.box for other in others], (-1, 4))
        in_window = np.flatnonzero(((boxes[:, 2:] > self.window[:2]) & (boxes[:, :2] < self.window[2:])).all(1))
        order = np.abs(boxes[in_window] - self.region.box).sum(1).argsort()
        return [others[index] for index in in_window[order[: self.image.config.max_neighbours]]]

    def _find_merged_neighbours(self, predictions: Tensor) -> Tensor:
        """Mark in ``(K, N)`` the neighbours that a prediction includes: the segmenter merges touching objects."""
        intersections = mask_ops.compute_intersections(torch.cat([self.given[None], predictions]), self.neighbours)
        coverage = intersections / mask_ops.compute_areas(self.neighbours).clamp(min=1)
        return coverage[1:] - coverage[0] > self.image.config.max_neighbour_coverage

    def _render_prediction(self, index: int, shape: Shape) -> Tensor:
        """Return one prediction as a ``(1, h, w)`` mask on another grid."""
        merged = [self._neighbour_regions[row] for row in self._is_merged[index].nonzero()[:, 0].tolist()]
        logits, _, extent = self._predictions
        mask = mask_ops.resample_logits(logits[[index]], extent, self.window, shape) > 0
        return mask & ~mask_ops.rasterize_regions(merged, self.window, shape).any(0)
