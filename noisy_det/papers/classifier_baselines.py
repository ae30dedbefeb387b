"""The losses of the classification baselines. Shapes: B images, C classes."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy


def compute_co_teaching_loss(first: Tensor, second: Tensor, labels: Tensor, drop_fraction: float) -> Tensor:
    """Each network's ``(B, C)`` logits learn from the samples on which the other one's loss is smallest."""
    losses = torch.stack([cross_entropy(logits, labels, reduction="none") for logits in (first, second)])
    kept = losses.detach().topk(max(round((1 - drop_fraction) * len(labels)), 1), largest=False).indices
    return losses.gather(1, kept.flip(0)).mean(1).sum()


def compute_abstention_loss(logits: Tensor, labels: Tensor, alpha: float | None) -> Tensor:
    """DAC's loss on ``(B, C + 1)`` logits whose last is "abstain". Without ``alpha``, as in the warm-up, plain loss."""
    losses = cross_entropy(logits[:, :-1], labels, reduction="none")
    if alpha is None:
        return losses.mean()
    log_answer = logits[:, :-1].logsumexp(1) - logits.logsumexp(1)
    return (log_answer.exp() * losses - alpha * log_answer).mean()
