"""Expose an RoI head's bbox heads to the correction functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...papers.batch import HeadOutputs


class HeadJudge:
    """The first stage's bbox heads over one batch's features.

    Args:
        roi_head: A ``DualHeads``, which holds the heads.
        features: The neck's output.
    """

    def __init__(self, roi_head: Any, features: Sequence[Tensor]) -> None:
        self.roi_head = roi_head
        self.features = features
        self.heads = roi_head.get_heads(0)
        # A batch is pooled from several times. Converting here makes each of those free of copies.
        level_count = max(roi_head.get_extractor(stage).num_inputs for stage in range(roi_head.stage_count))
        self.maps = [level.to(torch.float32, memory_format=torch.channels_last) for level in features[:level_count]]

    def __call__(self, boxes: Tensor, image: Tensor) -> HeadOutputs:
        """Classify and regress boxes without a gradient for the features."""
        return self.run_heads([level.detach() for level in self.maps], boxes, image)

    def run_heads(self, maps: Sequence[Tensor], boxes: Tensor, image: Tensor) -> HeadOutputs:
        pooled = self.roi_head.pool(0, maps, torch.cat([image[:, None], boxes], dim=1))
        logits, offsets = (
            torch.stack(part).float() for part in zip(*(head(pooled) for head in self.heads), strict=True)
        )
        return HeadOutputs(logits, expand_offsets(offsets, logits.shape[-1] - 1))

    def decode(self, boxes: Tensor, offsets: Tensor) -> Tensor:
        return self.heads[0].bbox_coder.decode(boxes, offsets)


def expand_offsets(offsets: Tensor, num_classes: int) -> Tensor:
    """View a head's regression output as ``(..., C, 4)``, whether or not it is class-agnostic."""
    return offsets.unflatten(-1, (-1, 4)).expand(*offsets.shape[:-1], num_classes, 4)
