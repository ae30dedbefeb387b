"""The two correction steps of "Towards Noise-resistant Object Detection with Noisy Annotations"."""

from dataclasses import replace

import torch
from torch import Tensor

from .batch import Annotations, Judge

# The step size is in pixels on a gradient that is per pixel, so an equal relative step needs it to grow with the
# image's area. Its nominal value holds for the paper's usual VOC input.
REFERENCE_AREA = 600 * 800
SEARCH_JITTER_STD = 0.15  # Of each edge, as a fraction of the box's side.
SEARCH_OBJECTNESS_POWER = 6


def compute_discrepancy(probs: Tensor) -> Tensor:
    """Eq. 1: the squared distance ``(N,)`` between two heads' predictions ``(H, N, C + 1)``; zero for one head."""
    return (probs[0] - probs[-1]).square().sum(-1)


def compute_box_objective(probs: Tensor, objectness_weight: float, discrepancy_weight: float = 1.0) -> Tensor:
    """Eq. 2: a loss ``(N,)`` that is low where the heads agree and their background probabilities are low."""
    return discrepancy_weight * compute_discrepancy(probs) + objectness_weight * probs[..., -1].sum(0)


def find_false_positives(background: Tensor, threshold: float, max_fraction: float) -> Tensor:
    """Mark ``(N,)`` the boxes whose background scores ``(H, N)`` all exceed the threshold, or none if too many do.

    Early in training the heads predict background everywhere. Rejecting all those boxes would leave no positives.
    """
    is_rejected = (background > threshold).all(0)
    return is_rejected & (is_rejected.float().mean() <= max_fraction)


def compute_soft_labels(head_probs: Tensor, given: Tensor) -> Tensor:
    """Eq. 4: average the heads' probabilities ``(H, N, C)`` with the given labels ``(N, C)``."""
    return (head_probs.sum(0) + given) / (len(head_probs) + 1)


def sharpen_probs(probs: Tensor, temperature: float) -> Tensor:
    """Eq. 5: raise distributions to the power ``1 / temperature``, in log space so that none underflows."""
    return (probs.log() / temperature).softmax(-1)


def correct_boxes(
    annotations: Annotations,
    judge: Judge,
    step_size: float,
    objectness_weight: float,
    discrepancy_weight: float,
    reject_above: float,
    reject_limit: float,
    step_unit: str = "pixel",
) -> Annotations:
    """CA-BBC (Eq. 3): take one gradient step on each box, and reject those that every head classifies as background.

    With ``step_unit="box"`` the step is taken in coordinates that are fractions of the box's sides.
    """
    with torch.set_grad_enabled(step_size > 0):
        boxes = annotations.boxes.detach().requires_grad_(step_size > 0)
        probs = judge(boxes, annotations.image).logits.softmax(-1)
        if step_size > 0:
            (gradient,) = torch.autograd.grad(
                compute_box_objective(probs, objectness_weight, discrepancy_weight).sum(), boxes
            )
            if step_unit == "box":
                step = step_size * (annotations.boxes[:, 2:] - annotations.boxes[:, :2]).tile(2).square()
            else:
                step = step_size * annotations.extent.prod(1, keepdim=True) / REFERENCE_AREA
            annotations = annotations.with_boxes(annotations.boxes - step * gradient)
    probs = probs.detach()
    is_rejected = find_false_positives(probs[..., -1], reject_above, reject_limit)
    return replace(annotations, kept=annotations.kept & ~is_rejected, discrepancy=compute_discrepancy(probs))


def search_boxes(annotations: Annotations, judge: Judge, pair_count: int) -> Annotations:
    """Not in the paper: move each box to the mean of jittered copies, weighted by their objectness.

    The gradient at a single box is noisy. The copies are antithetic pairs, so a box does not move if the objectness is
    constant around it.
    """
    boxes = annotations.boxes[:, None]
    sides = (boxes[..., 2:] - boxes[..., :2]).tile(2)
    shifts = SEARCH_JITTER_STD * torch.randn(len(boxes), pair_count, 4, device=boxes.device) * sides
    copies = boxes + torch.cat([shifts, -shifts], 1)
    logits = judge(copies.flatten(0, 1), annotations.image.repeat_interleave(2 * pair_count)).logits
    objectness = 1 - logits.softmax(-1)[..., -1].mean(0).view(-1, 2 * pair_count, 1)
    return annotations.with_boxes(((SEARCH_OBJECTNESS_POWER * (objectness + 1e-3).log()).softmax(1) * copies).sum(1))


def correct_labels(annotations: Annotations, judge: Judge, temperature: float, refinement: float) -> Annotations:
    """Soften and sharpen the labels (Eq. 4, 5), then refine each box as its new class (Eq. 6)."""
    outputs = judge(annotations.boxes, annotations.image)
    probs = sharpen_probs(compute_soft_labels(outputs.logits[..., :-1].softmax(-1), annotations.probs), temperature)
    offsets = outputs.select_offsets(probs.argmax(1)).mean(0)
    refined = annotations.with_boxes(judge.decode(annotations.boxes, refinement * offsets))
    if annotations.discrepancy is None:
        refined = replace(refined, discrepancy=compute_discrepancy(outputs.logits.softmax(-1)))
    return replace(refined, probs=probs)
