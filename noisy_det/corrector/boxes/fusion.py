"""Learn, from the examples whose true box is known, how to weigh the hypotheses for each edge.

Shapes: N boxes; G hypotheses.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..box_ops import compute_paired_iou
from ..config import MLPConfig
from ..statistics.mlp import CrossFittedMLP
from .networks.features import BoxFeatures


class BoxFusion(NamedTuple):
    """A network that gives each edge a softmax over its G hypotheses."""

    network: CrossFittedMLP

    @classmethod
    def fit(cls, examples: BoxFeatures, true_boxes: Tensor, weights: Tensor, config: MLPConfig) -> "BoxFusion":
        """Maximise the IoU with the ``(N, 4)`` ``true_boxes``, summed with the ``(N,)`` ``weights``."""

        def compute_loss(logits: Tensor, rows: Tensor) -> Tensor:
            return -compute_paired_iou(_mix_hypotheses(logits, examples.box_hypotheses[rows]), true_boxes[rows])

        count = examples.box_hypotheses.shape[1]
        return cls(CrossFittedMLP.fit(_build_inputs(examples), weights, examples.image, compute_loss, config, count))

    def predict(self, examples: BoxFeatures, groups: Tensor | None) -> Tensor:
        """Return the fused ``(N, 4)`` boxes. ``groups`` is as for :meth:`CrossFittedMLP.predict`."""
        boxes = _mix_hypotheses(self.network.predict(_build_inputs(examples), groups), examples.box_hypotheses)
        return boxes.clamp(*examples.box_hypotheses.aminmax(dim=1))  # Rounding could move an edge out of the image.


def _build_inputs(examples: BoxFeatures) -> Tensor:
    box_means = examples.edge_features.mean(1, keepdim=True)
    return torch.cat([examples.edge_features, box_means.expand(-1, 4, -1)], -1)


def _mix_hypotheses(logits: Tensor, hypotheses: Tensor) -> Tensor:
    return (logits.softmax(-1) * hypotheses.mT).sum(-1)
