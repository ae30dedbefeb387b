"""A replacement for ``mmcv._ext``, for an mmcv that was installed without its compiled ops.

NMS, RoIAlign and focal loss come from torchvision. Signatures are mmcv's, which pass their outputs in.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
import torchvision
from torch import Tensor

MODULE_NAME = "mmcv._ext"


def install() -> None:
    """Install the replacement unless mmcv has compiled ops. Must run before ``mmcv.ops`` is imported."""
    if MODULE_NAME not in sys.modules and find_spec(MODULE_NAME) is None:
        module = _FallbackModule(MODULE_NAME)
        module.__spec__ = ModuleSpec(MODULE_NAME, loader=None)
        for op in (nms, roi_align_forward, roi_align_backward, sigmoid_focal_loss_forward, sigmoid_focal_loss_backward):
            setattr(module, op.__name__, op)
        sys.modules[MODULE_NAME] = module


class _FallbackModule(ModuleType):
    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("__"):
            raise AttributeError(name)
        # mmcv checks for every op when it is imported, so a missing one may fail only when it is called.
        return lambda *args, **kwargs: _raise_missing_op(name)


def _raise_missing_op(op: str) -> None:
    raise NotImplementedError(
        f"The op '{op}' needs an mmcv with compiled ops, and this one has none. Install one in place of it, "
        "for example with `mim install mmcv` or from conda-forge."
    )


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = boxes.float()
    if offset:
        boxes = boxes + boxes.new_tensor([0, 0, offset, offset])
    return torchvision.ops.nms(boxes, scores.float(), iou_threshold)


def roi_align_forward(features: Tensor, rois: Tensor, output: Tensor, *_argmax: Tensor, **cfg: Any) -> None:
    if cfg["pool_mode"] == 0:
        _raise_missing_op("roi_align with pool_mode='max'")
    size = cfg["aligned_height"], cfg["aligned_width"]
    features = _promote_to_float32(features)
    rois = _promote_to_float32(rois)
    output.copy_(
        torchvision.ops.roi_align(features, rois, size, cfg["spatial_scale"], cfg["sampling_ratio"], cfg["aligned"])
    )


def roi_align_backward(grad: Tensor, rois: Tensor, _y: Tensor, _x: Tensor, grad_features: Tensor, **cfg: Any) -> None:
    size = cfg["aligned_height"], cfg["aligned_width"]
    settings = cfg["spatial_scale"], *size, *grad_features.shape, cfg["sampling_ratio"], cfg["aligned"]
    grad_features.copy_(
        torch.ops.torchvision._roi_align_backward(_promote_to_float32(grad), _promote_to_float32(rois), *settings)
    )


def sigmoid_focal_loss_forward(logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, **cfg: float) -> None:
    output.copy_(_compute_focal_loss(logits, labels, weight, **cfg))


def sigmoid_focal_loss_backward(logits: Tensor, labels: Tensor, weight: Tensor, grad: Tensor, **cfg: float) -> None:
    with torch.enable_grad():
        logits = logits.detach().requires_grad_()
        grad.copy_(torch.autograd.grad(_compute_focal_loss(logits, labels, weight, **cfg).sum(), logits)[0])


def _compute_focal_loss(logits: Tensor, labels: Tensor, weight: Tensor, gamma: float, alpha: float) -> Tensor:
    targets = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
    loss = torchvision.ops.sigmoid_focal_loss(logits, targets.to(logits.dtype), alpha, gamma)
    return loss * weight[labels, None] if weight.numel() else loss


def _promote_to_float32(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
