"""Tensor functions of the detection baselines: Co-teaching, SD-LocNet, NOTE-RCNN and OA-MIL."""

import math

import torch
from torch import Tensor


def compute_co_teaching_weights(scores: Tensor, drop_fraction: float) -> Tensor:
    """Return binary weights ``(2, N)`` that select for each head the *other* head's small-loss boxes.

    Args:
        scores: ``(2, N)`` each head's probability of the given label.
        drop_fraction: The fraction of boxes with weight 0.
    """
    keep_count = math.ceil(round((1 - drop_fraction) * scores.shape[1], 6))
    return torch.zeros_like(scores).scatter_(1, scores.flip(0).topk(keep_count, dim=1).indices, 1.0)


def compute_reliability_weights(mean: Tensor, std: Tensor) -> Tensor:
    """SD-LocNet's weights ``(N,)``: high for a score with a high mean and a low deviation across epochs.

    A probability's deviation is at most 0.5. The weights average 1, so that they do not change the learning rate.
    """
    weight = mean * (1 - 2 * std).clamp(min=0) + 1e-6
    return weight / weight.mean()


def compute_distillation_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """The mean KL divergence of a student's predictions ``(R, C + 1)`` from a teacher's."""
    student = logits.log_softmax(-1)
    teacher = teacher_logits.log_softmax(-1)
    return torch.nn.functional.kl_div(student, teacher, reduction="sum", log_target=True) / max(len(logits), 1)


def select_instances(
    given: Tensor, candidates: Tensor, scores: Tensor, annotation_indices: Tensor, exponent: float, cap: float
) -> tuple[Tensor, Tensor]:
    """OA-MIL: blend each given box with the best-scoring candidate in its bag.

    Args:
        given: ``(N, 4)`` annotated boxes.
        candidates: ``(R, 4)`` regressed positive RoIs.
        scores: ``(R,)`` their probability of the annotated class.
        annotation_indices: ``(R,)`` the row of ``given`` to which each candidate is assigned.
        exponent: The best candidate's weight in the blend is its score to this power.
        cap: The upper bound of that weight.

    Returns:
        Each candidate's regression target ``(R, 4)``, and the best score of each bag that has a candidate.
    """
    bags, bag = annotation_indices.unique(return_inverse=True)
    in_bag = bag == torch.arange(len(bags), device=annotation_indices.device)[:, None]
    best_score, best = torch.where(in_bag, scores, -1).max(1)
    blend_weight = best_score.detach().pow(exponent).clamp(max=cap)[:, None]
    return torch.lerp(given[bags], candidates[best], blend_weight)[bag], best_score
