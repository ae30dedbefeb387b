"""Repairs of a given mask, each guided by one of the segmenter's masks.

The segmenter's contour is seldom as accurate as an annotator's, so all repairs but ``REPLACE`` keep the given contour
where they can.

Shapes: K guides; h, w cells of a grid.
"""

from enum import IntEnum

import torch
from torch import Tensor
from torch.nn.functional import pad

from .config import CandidateConfig
from .mask_ops import compute_signed_distance, dilate_masks, find_contours


class Repair(IntEnum):
    REPLACE = 0
    SHIFT = 1
    OFFSET = 2
    PATCH = 3


def repair_mask(repair: Repair, given: Tensor, guides: Tensor, config: CandidateConfig) -> Tensor:
    """Return the ``(h, w)`` mask ``given`` after a repair towards each of the ``(K, h, w)`` ``guides``."""
    if repair is Repair.SHIFT:
        return _shift_mask(given, estimate_shifts(given, guides, config.shift_penalty))
    if repair is Repair.OFFSET:
        return _offset_contour(given, guides)
    if repair is Repair.PATCH:
        return _patch_mask(given, guides, config.min_patch_radius)
    return guides


def estimate_shifts(given: Tensor, guides: Tensor, penalty: float) -> Tensor:
    """Return the ``(K, 2)`` shifts in rows and columns that maximise the cross-correlation with each guide."""
    shape = [16 * (side // 12 + 1) for side in given.shape]  # A third of padding, at sizes with a fast transform.
    spectra = torch.fft.rfft2(torch.cat([given[None], guides]).float(), shape)
    shifts = torch.cartesian_prod(*(torch.fft.fftfreq(side, 1 / side).round() for side in shape))
    overlaps = torch.fft.irfft2(spectra[1:] * spectra[0].conj(), shape).flatten(1)
    limits = torch.tensor(given.shape)
    return shifts[(overlaps - penalty * shifts.abs().sum(1)).argmax(1)].long().clamp(-limits, limits)


def _shift_mask(given: Tensor, shifts: Tensor) -> Tensor:
    height, width = given.shape
    padded = pad(given, (width, width, height, height))
    origins = (torch.tensor(given.shape) - shifts).tolist()
    return torch.stack([padded[top : top + height, left : left + width] for top, left in origins])


def _offset_contour(given: Tensor, guides: Tensor) -> Tensor:
    """Dilate or erode the mask by the median distance of each guide's contour."""
    distance = torch.from_numpy(compute_signed_distance(given.numpy()))
    offsets = torch.where(find_contours(guides), distance, torch.nan).flatten(1).nanmedian(1).values
    return distance <= offsets[:, None, None]


def _patch_mask(given: Tensor, guides: Tensor, min_radius: float) -> Tensor:
    """Adopt each guide near those of its differences that survive an erosion."""
    differences = guides ^ given
    radius = max(round(min_radius * float(given.sum()) ** 0.5), 1)
    eroded = ~dilate_masks(~differences, radius)
    return given ^ (differences & dilate_masks(eroded, 2 * radius))
