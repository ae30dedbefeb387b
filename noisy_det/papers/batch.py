"""The inputs of a correction step: a batch's annotations, and the detection heads that score them."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

MIN_SIDE = 1.0


@dataclass(frozen=True)
class Annotations:
    """All boxes of a mini-batch, image after image. A step returns a changed copy with the same N rows.

    Attributes:
        boxes: ``(N, 4)``.
        probs: ``(N, C)`` class distributions; one-hot as given.
        image: ``(N,)`` index of each box's image in the batch.
        extent: ``(N, 2)`` width and height of that image.
        kept: ``(N,)`` false for a rejected box, whose area becomes background.
        class_weight: ``(H, N)`` each box's weight in each head's classification loss; ``None`` is 1.
        box_weight: ``(H, N)`` the same for the regression loss.
        discrepancy: ``(N,)`` Eq. 1, if a step has measured it. For the log only.
    """

    boxes: Tensor
    probs: Tensor
    image: Tensor
    extent: Tensor
    kept: Tensor
    class_weight: Tensor | None = None
    box_weight: Tensor | None = None
    discrepancy: Tensor | None = None

    @property
    def labels(self) -> Tensor:
        return self.probs.argmax(1)

    def with_boxes(self, boxes: Tensor) -> "Annotations":
        """Return a copy with ``boxes`` clipped to their images. Degenerate and non-finite ones keep their old value."""
        clipped = boxes.clamp(min=0).minimum(self.extent.repeat(1, 2))
        is_valid = (clipped[:, 2:] - clipped[:, :2] >= MIN_SIDE).all(1) & boxes.isfinite().all(1)
        return replace(self, boxes=torch.where(is_valid[:, None], clipped, self.boxes))


class HeadOutputs(NamedTuple):
    """The heads' outputs for N boxes: logits ``(H, N, C + 1)`` and per-class offsets ``(H, N, C, 4)``."""

    logits: Tensor
    offsets: Tensor

    def select_offsets(self, labels: Tensor) -> Tensor:
        """Return each head's offsets ``(H, N, 4)`` for the classes ``labels``."""
        return self.offsets[:, torch.arange(len(labels), device=labels.device), labels]

    def select_scores(self, labels: Tensor) -> Tensor:
        """Return each head's probability ``(H, N)`` of the classes ``labels``."""
        return self.logits.softmax(-1)[:, torch.arange(len(labels), device=labels.device), labels]


class Judge(Protocol):
    """Detection heads over one batch's features."""

    def __call__(self, boxes: Tensor, image: Tensor) -> HeadOutputs:
        """Classify and regress boxes, differentiably in their coordinates."""

    def decode(self, boxes: Tensor, offsets: Tensor) -> Tensor:
        """Apply offsets ``(N, 4)``, which are in the box coder's space."""
