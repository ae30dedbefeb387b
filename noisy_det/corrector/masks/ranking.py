"""Learn from synthetic errors which candidate to select.

Shapes: N errors; C candidates; F features.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ..statistics.mlp import CrossFittedMLP
from .config import MaskConfig


class CandidateRanker(NamedTuple):
    """Predicts each candidate's IoU with the true mask."""

    network: CrossFittedMLP

    @classmethod
    def fit(
        cls, features: Sequence[Tensor], ious: Sequence[Tensor], images: Tensor, config: MaskConfig
    ) -> "CandidateRanker":
        """Fit to each error's ``(C, F)`` features and ``(C,)`` true IoUs. ``images`` has the ``(N,)`` image indices.

        The loss is the cross-entropy of the IoUs, minus the expected IoU of a candidate drawn from their softmax.
        """
        targets = _stack_candidates(ious)

        def compute_loss(outputs: Tensor, rows: Tensor) -> Tensor:
            logits = outputs[..., 0]
            batch_targets = targets[rows].expand_as(logits)
            cross_entropy = binary_cross_entropy_with_logits(logits, batch_targets, reduction="none").mean(2)
            return cross_entropy - ((config.ranking_sharpness * logits).softmax(2) * batch_targets).sum(2)

        weights = torch.ones(len(images))
        return cls(CrossFittedMLP.fit(_stack_candidates(features), weights, images, compute_loss, config.ranker))

    def select_candidate(self, features: Tensor, image: int) -> tuple[int, float]:
        """Return the index of the best of ``(C, F)`` candidates, and the logit of its predicted IoU.

        An image that was not trained on also gets the networks of a single fold, so that its logits are distributed
        like those of the synthetic errors.
        """
        group = torch.tensor([image % self.network.is_held_out.shape[1]])
        logit, index = self.network.predict_logits(features[None], group)[0].max(0)
        return int(index), float(logit)


def _stack_candidates(tables: Sequence[Tensor]) -> Tensor:
    """Stack tables of different lengths, repeating the first rows of the shorter ones."""
    rows = torch.arange(max(map(len, tables)))
    return torch.stack([table[rows % len(table)] for table in tables])
