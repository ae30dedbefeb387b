"""A two-stage detector that corrects each mini-batch's annotations before it learns from them."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import torch
from mmdet.models.detectors import TwoStageDetector
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.config import ConfigDict
from mmengine.structures import InstanceData
from torch import Tensor, nn

from ...ops.sparse_conv import SparseGradientConv2d
from ...papers.batch import Annotations
from ...utils.devices import disable_autocast
from ...utils.errors import UsageError
from ..engine.config_files import get_type_name
from .convert import SUPPORTED_MODELS_MESSAGE, to_dual_head
from .head_loss import HeadPass
from .judge import HeadJudge
from .monitor import CorrectionMonitor
from .selection import find_true_indices
from .step import Corrector, Step

_STOCK_ARGUMENTS = {"backbone", "neck", "rpn_head", "train_cfg", "test_cfg", "data_preprocessor", "init_cfg"}


@MODELS.register_module()
class NoiseResistantRCNN(TwoStageDetector):
    """Faster, Mask or Cascade R-CNN that trains on the annotations as its hooks correct them.

    It takes the stock detector's config unchanged, and substitutes the dual RoI head and PrRoIPool.

    Args:
        expected_hooks: Training stops unless each of these is in ``custom_hooks``. A child config's list replaces
            its base's silently, and that must not lead to an uncorrected run.
        channels_last: Run the backbone in channels-last memory, which is faster for most convolutional ones. On a
            CPU, the RPN's backward pass then also skips the anchors that were not sampled.
    """

    def __init__(
        self,
        roi_head: ConfigDict | None = None,
        expected_hooks: Sequence[str] = ("CABBCHook", "SoftLabelHook"),
        channels_last: bool = False,
        **kwargs: Any,
    ) -> None:
        for key in sorted(kwargs.keys() - _STOCK_ARGUMENTS, key=lambda key: key != "bbox_head"):
            name = (
                get_type_name(kwargs[key]) if isinstance(kwargs[key], dict) and "type" in kwargs[key] else kwargs[key]
            )
            raise UsageError(f"{SUPPORTED_MODELS_MESSAGE}, and does not support a model with {key}={name}.")
        if roi_head is None or kwargs.get("rpn_head") is None:
            raise UsageError(
                f"{SUPPORTED_MODELS_MESSAGE}, and does not support a model without an rpn_head and a roi_head."
            )
        super().__init__(roi_head=to_dual_head(roi_head), **kwargs)
        self.expected_hooks = [expected_hooks] if isinstance(expected_hooks, str) else list(expected_hooks)
        self.channels_last = channels_last
        self.hooks: list[Corrector] = []
        self.monitor = CorrectionMonitor({})  # Holds the ground truth, so hooks and steps must not reference it.
        if channels_last:
            SparseGradientConv2d.replace_in(self.rpn_head)
        self.rpn_head.register_forward_hook(_outputs_to_float32)

    def extract_feat(self, batch_inputs: Any) -> tuple[Tensor, ...]:
        if not self.channels_last:
            return super().extract_feat(batch_inputs)
        features = super().extract_feat(batch_inputs.contiguous(memory_format=torch.channels_last))
        # The mask branch pools with mmcv's RoIAlign, which assumes the default layout and does not check.
        return tuple(level.contiguous() for level in features) if self.roi_head.with_mask else features

    def loss(self, batch_inputs: Any, batch_data_samples: list[DetDataSample]) -> dict[str, Any]:
        self.check_hooks()
        step, annotations = self.correct(batch_inputs, batch_data_samples)
        samples = _with_annotations(batch_data_samples, annotations)

        rpn_samples = [_with_instances(sample, _to_class_agnostic(sample.gt_instances)) for sample in samples]
        proposal_cfg = self.train_cfg.get("rpn_proposal", self.test_cfg.rpn)
        rpn_losses, proposals = self.rpn_head.loss_and_predict(step.judge.features, rpn_samples, proposal_cfg)
        losses = {
            f"rpn_{key}" if "loss" in key and "rpn" not in key else key: value for key, value in rpn_losses.items()
        }

        def adjust(head_pass: HeadPass) -> None:
            for hook in self.hooks:
                if hook.active:
                    hook.adjust(head_pass, annotations, step)

        return losses | self.roi_head.compute_corrected_losses(step.judge, proposals, samples, annotations, adjust)

    def correct(self, inputs: Any, samples: Sequence[DetDataSample]) -> tuple[Step, Annotations]:
        """Extract a batch's features, and pass its annotations through the hooks."""
        # Gathering copies from the host, which would wait for the backbone if that were queued first.
        given = _gather_annotations(samples, self.roi_head.get_heads(0)[0].num_classes)
        step = Step(inputs, samples, HeadJudge(self.roi_head, self.extract_feat(inputs)))
        annotations = given
        hooks = [hook for hook in self.hooks if hook.active]
        if hooks and len(given.boxes):
            # In half precision the box gradient would underflow, since no loss scale protects it.
            with _eval_mode(self.roi_head), torch.no_grad(), disable_autocast(given.boxes.device):
                for hook in hooks:
                    annotations = hook.correct(annotations, step)
            self.monitor.record(samples, given, annotations)
        return step, annotations

    def check_hooks(self) -> None:
        attached = {hook_class.__name__ for hook in self.hooks for hook_class in type(hook).__mro__}
        if missing := [name for name in self.expected_hooks if name not in attached]:
            raise UsageError(
                f"{' and '.join(missing)} must be in custom_hooks, or this run would train without that correction. "
                "A config's custom_hooks replaces its base's, so repeat them there. "
                "To leave a hook out on purpose, also remove it from model.expected_hooks."
            )


def _gather_annotations(samples: Sequence[DetDataSample], num_classes: int) -> Annotations:
    boxes = torch.cat([sample.gt_instances.bboxes for sample in samples]).float()
    labels = torch.cat([sample.gt_instances.labels for sample in samples])
    image = labels.new_tensor([index for index, sample in enumerate(samples) for _ in range(len(sample.gt_instances))])
    extent = boxes.new_tensor([sample.img_shape[1::-1] for sample in samples])[image]
    probs = nn.functional.one_hot(labels, num_classes).float()
    return Annotations(boxes, probs, image, extent, kept=torch.ones_like(image, dtype=torch.bool))


def _with_annotations(samples: Sequence[DetDataSample], annotations: Annotations) -> list[DetDataSample]:
    counts = [len(sample.gt_instances) for sample in samples]
    columns = (column.split(counts) for column in (annotations.boxes, annotations.labels, annotations.kept))
    is_kept = iter(annotations.kept.tolist())
    result = []
    for sample, boxes, labels, kept in zip(samples, *columns, strict=True):
        instances = InstanceData(**dict(sample.gt_instances.items(), bboxes=boxes, labels=labels))
        kept_count = sum(islice(is_kept, len(boxes)))
        if kept_count < len(boxes):
            instances = instances[find_true_indices(kept, kept_count)]
        result.append(_with_instances(sample, instances))
    return result


def _to_class_agnostic(instances: InstanceData) -> InstanceData:
    return InstanceData(bboxes=instances.bboxes, labels=torch.zeros_like(instances.labels))


def _with_instances(sample: DetDataSample, instances: InstanceData) -> DetDataSample:
    sample_copy = copy.copy(sample)
    sample_copy.gt_instances = instances
    return sample_copy


@contextmanager
def _eval_mode(module: nn.Module) -> Iterator[None]:
    """Disable dropout and batch statistics while annotations are scored."""
    training = module.training
    module.eval()
    try:
        yield
    finally:
        module.train(training)


def _outputs_to_float32(module: nn.Module, inputs: Any, outputs: Any) -> Any:
    """Under autocast, prevent ties between the RPN's scores and coarse quantisation of its boxes."""
    if isinstance(outputs, Tensor):
        return outputs.float()
    if isinstance(outputs, list | tuple):
        return type(outputs)(_outputs_to_float32(module, inputs, part) for part in outputs)
    return outputs
