"""One bbox head's training on soft, weighted labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from mmdet.models.losses import accuracy
from mmdet.models.roi_heads import BBoxHead
from mmdet.models.task_modules.samplers import SamplingResult
from mmengine.config import ConfigDict
from torch import Tensor

from ...papers.batch import Annotations
from .selection import find_true_indices


@dataclass
class HeadPass:
    """A head's outputs and targets for the R RoIs that it sampled. A hook may edit the targets and add losses.

    Attributes:
        rois: ``(R, 5)`` image index and box.
        logits, offsets: The head's outputs.
        labels, label_weights, box_targets, box_weights: As from ``BBoxHead.get_targets``.
        positive: ``(P,)`` the rows of the foreground RoIs.
        annotation_indices: ``(P,)`` the annotation to which each of those is assigned.
    """

    head: BBoxHead
    rois: Tensor
    logits: Tensor
    offsets: Tensor
    labels: Tensor
    label_weights: Tensor
    box_targets: Tensor
    box_weights: Tensor
    positive: Tensor
    annotation_indices: Tensor
    extra_losses: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def from_samplings(
        cls,
        head: BBoxHead,
        rois: Tensor,
        pooled: Tensor,
        samplings: Sequence[SamplingResult],
        annotations: Annotations,
        train_cfg: ConfigDict,
    ) -> "HeadPass":
        logits, offsets = head(pooled)
        labels, label_weights, box_targets, box_weights = head.get_targets(samplings, train_cfg)
        positive = find_true_indices(labels < head.num_classes, sum(len(sampling.pos_inds) for sampling in samplings))
        kept_counts = [sampling.num_gts for sampling in samplings]
        rows_by_image = find_true_indices(annotations.kept, sum(kept_counts)).split(kept_counts)
        annotation_indices = torch.cat(
            [rows[sampling.pos_assigned_gt_inds] for rows, sampling in zip(rows_by_image, samplings, strict=True)]
        )
        targets = labels, label_weights, box_targets, box_weights
        return cls(head, rois, logits.float(), offsets.float(), *targets, positive, annotation_indices)

    def compute_losses(self, annotations: Annotations, head_index: int) -> dict[str, Tensor]:
        """Return what ``BBoxHead.loss`` does, but a positive RoI learns its annotation's class distribution."""
        label_weights = self.label_weights.clone()
        box_weights = self.box_weights.clone()
        if annotations.class_weight is not None:
            label_weights[self.positive] *= annotations.class_weight[head_index, self.annotation_indices]
        if annotations.box_weight is not None:
            box_weights[self.positive] *= annotations.box_weight[head_index, self.annotation_indices, None]

        targets = torch.zeros_like(self.logits)
        targets[:, -1] = 1
        targets[self.positive] = torch.nn.functional.pad(annotations.probs[self.annotation_indices], (0, 1))
        settings = self.head.loss_cls
        class_weight = None if settings.class_weight is None else targets.new_tensor(settings.class_weight)
        entropy = torch.nn.functional.cross_entropy(self.logits, targets, class_weight, reduction="none")
        return {
            "loss_cls": settings.loss_weight * (entropy * label_weights).sum() / max(len(entropy), 1),
            "acc": accuracy(self.logits, self.labels),
            **self.head.loss(None, self.offsets, self.rois, self.labels, label_weights, self.box_targets, box_weights),
            **self.extra_losses,
        }
