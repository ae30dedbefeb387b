"""mmdet's standard and cascade RoI heads, with a second bbox head and training on corrected annotations."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from mmdet.models.roi_heads import BaseRoIHead, BBoxHead, CascadeRoIHead, StandardRoIHead
from mmdet.models.task_modules.samplers import RandomSampler, SamplingResult
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox2roi
from mmengine.structures import InstanceData
from torch import Tensor

from ...papers.batch import Annotations
from ...utils.errors import UsageError
from .extractor import PrRoIExtractor
from .head_loss import HeadPass
from .judge import HeadJudge
from .selection import resample_rois


class DualHeads(BaseRoIHead):
    """The base of the two RoI heads below. A standard head is treated as a cascade of one stage.

    The first head keeps mmdet's parameter names, so stock checkpoints load into it. Only the first stage has a
    second head: it is the stage that is trained on the least accurate boxes.

    Args:
        num_heads: 2, or 1 for methods that need no second head.
        inference: ``"first"``, or ``"both"`` to average the heads' outputs.
    """

    def __init__(self, *, num_heads: int = 2, inference: Literal["first", "both"] = "first", **kwargs: Any) -> None:
        if num_heads not in (1, 2):
            raise UsageError(f"num_heads must be 1 or 2, got {num_heads!r}.")
        if inference not in ("first", "both")[:num_heads]:
            raise UsageError(f"inference must be 'first' or, with two heads, 'both'; got {inference!r}.")
        head_cfg = kwargs["bbox_head"]
        second_cfg = copy.deepcopy(head_cfg[0] if isinstance(head_cfg, list) else head_cfg)
        super().__init__(**kwargs)
        self.inference = inference
        self.stage_count: int = getattr(self, "num_stages", 1)
        self.second_bbox_head = MODELS.build(second_cfg) if num_heads == 2 else None
        for stage in range(self.stage_count):
            _check_head(self.get_heads(stage)[0])

    def select_stage(self, part: Any, stage: int) -> Any:
        """Return one stage's element of an attribute that a cascade stores as a list."""
        raise NotImplementedError

    def _compute_mask_loss(
        self, stage: int, features: Any, samplings: Any, pooled: Tensor, gt_instances: Any
    ) -> dict[str, Any]:
        raise NotImplementedError

    def _name_losses(self, stage: int, losses: dict[str, Tensor]) -> dict[str, Tensor]:
        """Name and weight a stage's losses as the stock head does."""
        raise NotImplementedError

    def get_heads(self, stage: int) -> list[BBoxHead]:
        first = self.select_stage(self.bbox_head, stage)
        return [first] if stage or self.second_bbox_head is None else [first, self.second_bbox_head]

    def get_extractor(self, stage: int) -> PrRoIExtractor:
        return self.select_stage(self.bbox_roi_extractor, stage)

    def pool(self, stage: int, features: Sequence[Tensor], rois: Tensor) -> Tensor:
        extractor = self.get_extractor(stage)
        pooled = extractor(features[: extractor.num_inputs], rois)
        return self.shared_head(pooled) if self.with_shared_head else pooled

    def loss(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        raise UsageError(f"{type(self).__name__} trains only inside model.type='NoiseResistantRCNN'.")

    def compute_corrected_losses(
        self,
        judge: HeadJudge,
        proposals: Sequence[InstanceData],
        samples: Sequence[DetDataSample],
        annotations: Annotations,
        adjust: Callable[[HeadPass], None],
    ) -> dict[str, Tensor]:
        """Train every stage and head.

        Args:
            judge: Holds the batch's features.
            proposals: The RPN's proposals for each image.
            samples: Their ``gt_instances`` are the kept rows of ``annotations``.
            annotations: The soft labels and weights.
            adjust: Called on each pass of the first stage, before its losses are taken.
        """
        losses: dict[str, Tensor] = {}
        for stage in range(self.stage_count):
            self.current_stage: int = stage  # Read by samplers that mine hard examples.
            heads = self.get_heads(stage)
            train_cfg = self.select_stage(self.train_cfg, stage)
            samplings = self._sample_rois(stage, len(heads), judge.features, proposals, samples)
            rois = [bbox2roi([sampling.priors for sampling in head_samplings]) for head_samplings in samplings]
            pooled = self.pool(stage, judge.maps, torch.cat(rois)).split([len(head_rois) for head_rois in rois])
            passes = [
                HeadPass.from_samplings(*head_inputs, annotations, train_cfg)
                for head_inputs in zip(heads, rois, pooled, samplings, strict=True)
            ]

            stage_losses: dict[str, Tensor] = {}
            for index, head_pass in enumerate(passes):
                if stage == 0:
                    adjust(head_pass)
                prefix = "second." if index else ""
                stage_losses |= {
                    prefix + name: value for name, value in head_pass.compute_losses(annotations, index).items()
                }
            if self.with_mask:
                features = [level.float() for level in judge.features]  # mmcv's RoIAlign takes no bfloat16.
                gt_instances = [sample.gt_instances for sample in samples]
                stage_losses |= self._compute_mask_loss(stage, features, samplings[0], pooled[0], gt_instances)[
                    "loss_mask"
                ]
            losses |= self._name_losses(stage, stage_losses)
            if stage + 1 < self.stage_count:
                proposals = _refine_proposals(passes[0], samplings[0], samples) or proposals
        return losses

    def _sample_rois(
        self,
        stage: int,
        draw_count: int,
        features: Sequence[Tensor],
        proposals: Sequence[InstanceData],
        samples: Sequence[DetDataSample],
    ) -> list[list[SamplingResult]]:
        """Assign each image's proposals once, and sample from them ``draw_count`` times."""
        assigner = self.select_stage(self.bbox_assigner, stage)
        sampler = self.select_stage(self.bbox_sampler, stage)
        samplings: list[list[SamplingResult]] = [[] for _ in range(draw_count)]
        for index, (proposed, sample) in enumerate(zip(proposals, samples, strict=True)):
            priors = InstanceData(priors=proposed.bboxes)
            assigned = assigner.assign(priors, sample.gt_instances, sample.get("ignored_instances"))
            feats = [level[index : index + 1] for level in features]
            extended = copy.copy(assigned)  # A sampler adds the annotated boxes to the assignment that it is given.
            first = sampler.sample(extended, priors, sample.gt_instances, feats=feats)
            samplings[0].append(first)
            for head_samplings in samplings[1:]:
                if type(sampler) is RandomSampler:
                    sampling = resample_rois(first, extended, proposed.bboxes, sample.gt_instances.bboxes)
                else:
                    sampling = sampler.sample(copy.copy(assigned), priors, sample.gt_instances, feats=feats)
                head_samplings.append(sampling)
        return samplings

    def _forward_stage(self, stage: int, features: Sequence[Tensor], rois: Tensor) -> dict[str, Tensor]:
        pooled = self.pool(stage, features, rois)
        heads = self.get_heads(stage) if self.inference == "both" else self.get_heads(stage)[:1]
        logits, offsets = (torch.stack(part).float() for part in zip(*(head(pooled) for head in heads), strict=True))
        # The softmax of this log-sum is the mean of the heads' probabilities.
        merged = logits.log_softmax(-1).logsumexp(0) if len(heads) > 1 else logits[0]
        return {"cls_score": merged, "bbox_pred": offsets.mean(0), "bbox_feats": pooled}


@MODELS.register_module()
class DualRoIHead(DualHeads, StandardRoIHead):
    """``StandardRoIHead``, as in Faster and Mask R-CNN, with the settings of :class:`DualHeads`."""

    def select_stage(self, part: Any, stage: int) -> Any:
        return part

    def _bbox_forward(self, x: Sequence[Tensor], rois: Tensor) -> dict[str, Tensor]:
        return self._forward_stage(0, x, rois)

    def _compute_mask_loss(
        self, stage: int, features: Any, samplings: Any, pooled: Tensor, gt_instances: Any
    ) -> dict[str, Any]:
        return self.mask_loss(features, samplings, pooled, gt_instances)

    def _name_losses(self, stage: int, losses: dict[str, Tensor]) -> dict[str, Tensor]:
        return losses


@MODELS.register_module()
class DualCascadeRoIHead(DualHeads, CascadeRoIHead):
    """``CascadeRoIHead`` with the settings of :class:`DualHeads`."""

    def select_stage(self, part: Any, stage: int) -> Any:
        return part[stage]

    def _bbox_forward(self, stage: int, x: Sequence[Tensor], rois: Tensor) -> dict[str, Tensor]:
        return self._forward_stage(stage, x, rois)

    def _compute_mask_loss(
        self, stage: int, features: Any, samplings: Any, pooled: Tensor, gt_instances: Any
    ) -> dict[str, Any]:
        return self.mask_loss(stage, features, samplings, gt_instances)

    def _name_losses(self, stage: int, losses: dict[str, Tensor]) -> dict[str, Tensor]:
        weight = self.stage_loss_weights[stage]
        return {f"s{stage}.{name}": value * weight if "loss" in name else value for name, value in losses.items()}


@torch.no_grad()
def _refine_proposals(
    head_pass: HeadPass, samplings: Sequence[SamplingResult], samples: Sequence[DetDataSample]
) -> list[InstanceData] | None:
    """Regress a stage's RoIs into the next stage's proposals; ``None`` if there are no RoIs."""
    results = {
        "rois": head_pass.rois,
        "cls_score": head_pass.logits,
        "bbox_pred": head_pass.offsets,
        "bbox_targets": (head_pass.labels,),
    }
    return head_pass.head.refine_bboxes(samplings, results, [sample.metainfo for sample in samples])


def _check_head(head: Any) -> None:
    name = type(head).__name__
    if not isinstance(head, BBoxHead) or type(head).loss is not BBoxHead.loss or not (head.with_cls and head.with_reg):
        raise UsageError(f"noisy_det does not support {name}: it needs a BBoxHead that classifies and regresses.")
    loss = head.loss_cls
    if type(loss).__name__ != "CrossEntropyLoss" or loss.use_sigmoid or loss.use_mask:
        raise UsageError(f"noisy_det needs softmax CrossEntropyLoss in {name}, which has {type(loss).__name__}.")
