"""The maths of P-LC ("Pseudo-Label Correction for Instance-Dependent Noise Using Teacher-Student Framework").

Shapes: N images, M of them trusted; E embedding channels; C classes.
"""

import torch
from torch import Tensor


def draw_class_members(labels: Tensor, classes: Tensor, excluded: Tensor | None = None) -> Tensor:
    """For each entry of ``classes``, draw a row of ``labels`` with that class, except its row in ``excluded``."""
    order = labels.argsort(stable=True)
    counts = labels.bincount()
    start = (counts.cumsum(0) - counts)[classes]
    index = start + (torch.rand(classes.shape) * (counts[classes] - int(excluded is not None))).long()
    return order[index if excluded is None else index + (index >= order.argsort()[excluded])]


def draw_triplets(labels: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Eq. 1: for each anchor, another image of its class and an image of another class."""
    order = labels.argsort(stable=True)
    counts = labels.bincount()
    anchor_labels = labels[anchors]
    index = (
        counts.cumsum(0)[anchor_labels]
        + (torch.rand(anchor_labels.shape) * (len(labels) - counts[anchor_labels])).long()
    )
    return draw_class_members(labels, anchor_labels, excluded=anchors), order[index % len(labels)]


def compute_triplet_loss(anchor: Tensor, positive: Tensor, negative: Tensor, margin: float) -> Tensor:
    """Eq. 3, as a mean."""
    return (_compute_distance(anchor, positive) - _compute_distance(anchor, negative) + margin).relu().mean()


def vote_on_labels(embeddings: Tensor, given: Tensor, pseudo: Tensor, trusted: Tensor, vote_count: int) -> Tensor:
    """Eq. 5: take the pseudo label where most draws put the image nearer to a trusted one of that class.

    Args:
        embeddings: ``(N, E)`` the teacher's.
        given: ``(N,)`` labels. A tied vote keeps them, and so does a trusted image.
        pseudo: ``(N,)`` the student's labels.
        trusted: ``(N,)`` marks.
        vote_count: Draws for each image.
    """
    examples = embeddings[trusted]
    wins = torch.zeros_like(given)
    for _ in range(vote_count):
        of_pseudo, of_given = (examples[draw_class_members(given[trusted], labels)] for labels in (pseudo, given))
        wins += _compute_distance(embeddings, of_pseudo) <= _compute_distance(embeddings, of_given)
    return torch.where((2 * wins > vote_count) & ~trusted, pseudo, given)


def _compute_distance(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).square().sum(-1)
