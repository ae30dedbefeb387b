"""The features by which candidates are ranked and given masks are scored.

Shapes: K predictions; C candidates; F features; M = 1 + C masks, of which the first is the given one.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad
from torchvision.ops import box_iou

from ...data.masks.encoding import Region, Size
from . import mask_ops
from .candidates import MaskCandidates
from .mask_ops import compute_areas, compute_mask_iou
from .repairs import Repair

EPSILON = 1e-3

Columns = dict[str, Tensor]


class CandidateFeatures(NamedTuple):
    """All that is kept of one mask's candidates.

    Attributes:
        features: ``(C, F)``.
        hint_features: ``(C, 2)``. They help to rank the candidates, and are no evidence about the given mask.
        changes: ``(C,)`` 1 minus each candidate's IoU with the given mask.
        agreement: The IoU of the given mask with the prediction for its box.
        log_area: See :func:`compute_log_area`.
    """

    features: Tensor
    hint_features: Tensor
    changes: Tensor
    agreement: float
    log_area: float

    def get_ranking_features(self) -> Tensor:
        return torch.cat([self.features, self.hint_features], 1)


class _Comparison(NamedTuple):
    """The ``(M, h, w)`` masks and their contours, and their ``(M, K)`` agreement with the predictions."""

    masks: Tensor
    contours: Tensor
    iou: Tensor
    contour_precision: Tensor

    @classmethod
    def compute(cls, candidates: MaskCandidates) -> "_Comparison":
        masks = torch.cat([candidates.given[None], candidates.masks])
        contours = mask_ops.find_contours(masks)
        predictions = candidates.logits > 0
        matched = mask_ops.compute_intersections(
            contours, mask_ops.dilate_masks(mask_ops.find_contours(predictions), 1)
        )
        precision = matched / compute_areas(contours).clamp(min=1)[:, None]
        return cls(masks, contours, compute_mask_iou(masks, predictions), precision)


def compute_log_area(region: Region, image_size: Size) -> float:
    """Return the logarithm of the fraction of the image that a mask covers."""
    return float(np.log(max(region.area, 1) / np.prod(image_size)))


def compute_features(candidates: MaskCandidates) -> CandidateFeatures:
    """Describe each candidate, the given mask in the same terms, and the relation between the two."""
    comparison = _Comparison.compute(candidates)
    log_area = compute_log_area(candidates.region, candidates.image.size)
    changes = 1 - compute_mask_iou(candidates.masks, candidates.given[None])[:, 0]
    quality = _stack_columns(_compute_quality_features(candidates, comparison))
    pair = _compute_pair_features(candidates, comparison, changes)
    given = {
        "log_area": torch.tensor(log_area),
        "predicted_iou": candidates.predicted_ious[0],
        "log_perimeter_ratio": _compute_perimeter_ratio(comparison).log(),
    }
    best_repair_ious = pair["candidate_guide_iou"].view(len(Repair), -1)[1:].amax(1)
    given_row = torch.cat([quality[0], _stack_columns(given), best_repair_ious])
    repairs = torch.arange(len(Repair)).repeat_interleave(len(candidates.logits))
    blocks = [
        quality[1:],
        _stack_columns(pair),
        given_row.expand(len(changes), -1),
        one_hot(repairs),
        one_hot(candidates.prompt_types.repeat(len(Repair))),
    ]
    agreement = float(pair["given_guide_iou"][0])
    return CandidateFeatures(torch.cat(blocks, 1), _compute_hint_features(candidates), changes, agreement, log_area)


def _compute_quality_features(candidates: MaskCandidates, comparison: _Comparison) -> Columns:
    """Return ``(M,)`` columns that do not depend on a mask's origin."""
    masks = comparison.masks.flatten(1).float()
    contours = comparison.contours.flatten(1).float()
    areas = masks.sum(1).clamp(min=1)
    weights = (candidates.image.config.score_sharpness * candidates.predicted_ious).softmax(0)
    foreground = candidates.logits[:2].amin(0).sigmoid().flatten()  # Of the two tightest box prompts.
    background = (-candidates.logits.amax(0)).sigmoid().flatten()
    contrast = contours @ _compute_colour_gradient(candidates) / contours.sum(1).clamp(min=1)
    return {
        "box_prompt_iou": comparison.iou[:, 0],
        "mean_iou": comparison.iou @ weights,
        "max_iou": comparison.iou.amax(1),
        "max_weighted_iou": (comparison.iou * candidates.predicted_ious).amax(1),
        "mean_contour_precision": comparison.contour_precision @ weights,
        "max_contour_precision": comparison.contour_precision.amax(1),
        "log_contour_contrast": (contrast + EPSILON).log(),
        "background_fraction": masks @ background / areas,
        "missed_foreground": ((foreground.sum() - masks @ foreground) / areas).clamp(max=1),
        "neighbour_fraction": masks @ candidates.neighbours.any(0).flatten().float() / areas,
        "max_neighbour_iou": pad(compute_mask_iou(masks, candidates.neighbours), (0, 1)).amax(1),
    }


def _compute_pair_features(candidates: MaskCandidates, comparison: _Comparison, changes: Tensor) -> Columns:
    """Return ``(C,)`` columns on how a candidate, the given mask and the prediction that guided the repair relate."""
    rows = torch.arange(1, len(comparison.masks))
    guides = torch.arange(len(candidates.logits)).repeat(len(Repair))
    areas = compute_areas(comparison.masks).clamp(min=1)
    intersections = mask_ops.compute_intersections(candidates.masks, candidates.given[None])[:, 0]
    stability = compute_areas(candidates.logits > 1) / compute_areas(candidates.logits > -1).clamp(min=1)
    return {
        "iou": 1 - changes,
        "precision": intersections / areas[1:],
        "recall": intersections / areas[0],
        "guide_predicted_iou": candidates.predicted_ious[guides],
        "guide_stability": stability[guides],
        "candidate_guide_iou": comparison.iou[rows, guides],
        "given_guide_iou": comparison.iou[0, guides],
        "candidate_guide_contour_precision": comparison.contour_precision[rows, guides],
        "given_guide_contour_precision": comparison.contour_precision[0, guides],
    }


def _compute_hint_features(candidates: MaskCandidates) -> Tensor:
    """Return the IoU of each candidate's box with the hint, and 1; or zeros without a hint."""
    if candidates.hint is None:
        return torch.zeros(len(candidates.masks), 2)
    left, top, right, _ = candidates.window
    hint = (candidates.hint - (left, top, left, top)) * (candidates.shape[1] / (right - left))
    iou = box_iou(mask_ops.compute_mask_boxes(candidates.masks), torch.tensor(hint[None], dtype=torch.float32))
    return pad(iou, (0, 1), value=1.0)


def _compute_perimeter_ratio(comparison: _Comparison) -> Tensor:
    """Return the given mask's perimeter over the square root of its area."""
    return comparison.contours[0].sum().clamp(min=1) / comparison.masks[0].sum().clamp(min=1).sqrt()


def _compute_colour_gradient(candidates: MaskCandidates) -> Tensor:
    """Return the ``(h * w,)`` gradient magnitudes of the window, relative to their mean."""
    pixels = candidates.image.pixels
    start, end = np.reshape(candidates.window, (2, 2)) * pixels.shape[1::-1] / candidates.image.size
    x1, y1 = np.floor(start).astype(int)
    x2, y2 = np.ceil(end).astype(int)
    colours = mask_ops.downsample_planes(pixels[y1:y2, x1:x2].transpose(2, 0, 1), candidates.shape)
    magnitudes = torch.stack(torch.gradient(colours, dim=(1, 2))).square().sum((0, 1)).sqrt().flatten()
    return magnitudes / magnitudes.mean().clamp(min=EPSILON)


def _stack_columns(columns: Columns) -> Tensor:
    return torch.stack(list(columns.values()), -1)
