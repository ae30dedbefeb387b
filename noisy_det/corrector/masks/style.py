"""Estimate how the annotators of a data set draw masks and boxes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.masks.encoding import Region, is_box_of_mask
from ...data.records import ImageBoxes
from ...features.segmenter import Segmenter
from . import mask_ops
from .candidates import EncodedImage
from .config import MaskConfig


class AnnotationStyle(NamedTuple):
    """The conventions of a data set.

    Attributes:
        logit_offset: The offset of the segmenter's logits at which it agrees best with the given masks.
        tight_box_fraction: The fraction of the boxes that are the box of their mask.
    """

    logit_offset: float
    tight_box_fraction: float

    @classmethod
    def fit(cls, images: Sequence[ImageBoxes], segmenter: Segmenter, config: MaskConfig) -> "AnnotationStyle":
        """Estimate both from a random sample of the data set's ``images``."""
        low, high = config.logit_offset_range
        offsets = torch.linspace(low, high, 2 * (high - low) + 1)
        offsets = offsets[offsets.abs().argsort(stable=True)]  # A tie goes to the smallest offset.
        ious = islice(_compute_offset_ious(images, segmenter, offsets, config), config.logit_offset_mask_count)
        # Squaring gives correct masks more weight than damaged ones.
        fit = sum((iou.square() for iou in ious), torch.zeros_like(offsets))
        is_tight = [
            is_box_of_mask(image.masks[row], region, image.boxes[row])
            for image in images
            for row, region in image.decode_masks().items()
        ]
        return cls(float(offsets[fit.argmax()]), sum(is_tight) / (len(is_tight) + 1))

    @property
    def has_tight_boxes(self) -> bool:
        """Whether a box that is not its mask's is evidence of an error. With amodal boxes, for example, it is not."""
        return self.tight_box_fraction >= 0.5


def find_scorable_masks(image: ImageBoxes, regions: Mapping[int, Region], config: MaskConfig) -> list[int]:
    """Return the rows of ``regions`` that are large enough and not ignored."""
    return [row for row, region in regions.items() if region.area >= config.min_mask_area and not image.is_ignored[row]]


def _compute_offset_ious(
    images: Sequence[ImageBoxes], segmenter: Segmenter, offsets: Tensor, config: MaskConfig
) -> Iterator[Tensor]:
    """Yield, for a few masks of each image, the IoU with the prediction for its box at each of ``offsets``."""
    for image in images:
        encoded = EncodedImage.encode(image, segmenter, config.candidates)
        regions = image.decode_masks()
        for row in find_scorable_masks(image, regions, config)[: config.synthetic_errors.max_per_image]:
            box = np.array(regions[row].box, float)
            window = encoded.compute_window(box[None])
            shape = mask_ops.compute_grid_shape(window, 2 * config.candidates.grid_size)
            predictions = encoded.predict_box_logits(box, window, shape) > -offsets[:, None, None]
            coverage = mask_ops.downsample_planes(regions[row].read_window(window)[None], shape)
            yield mask_ops.compute_mask_iou(predictions, coverage)[:, 0]
