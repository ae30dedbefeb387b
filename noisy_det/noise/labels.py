"""Corrupt the labels of a classification data set. Shapes: N images; C classes."""

import numpy as np

from ..data.records import Array
from ..utils.errors import UsageError


def draw_trusted(labels: Array, num_classes: int, fraction: float, rng: np.random.Generator) -> Array:
    """Mark a ``fraction`` of the images, equally many of each class as far as it has them."""
    is_trusted = np.zeros(len(labels), bool)
    count_per_class = round(fraction * len(labels) / num_classes)
    for label in range(num_classes):
        is_trusted[rng.permutation(np.flatnonzero(labels == label))[:count_per_class]] = True
    return is_trusted


def add_instance_dependent_noise(labels: Array, scores: Array, rate: float) -> Array:
    """Give the images whose best wrong class has the highest of the ``(N, C)`` ``scores`` that class (Chen et al.)."""
    wrong_scores = np.where(np.arange(scores.shape[1]) == labels[:, None], -np.inf, scores)
    flipped = np.argsort(-wrong_scores.max(1), kind="stable")[: round(rate * len(labels))]
    noisy = labels.copy()
    noisy[flipped] = wrong_scores.argmax(1)[flipped]
    return noisy


def add_symmetric_noise(labels: Array, num_classes: int, rate: float, rng: np.random.Generator) -> Array:
    """Give exactly ``rate`` of the images another class, chosen uniformly."""
    flipped = rng.permutation(len(labels))[: round(rate * len(labels))]
    noisy = labels.copy()
    noisy[flipped] = (labels[flipped] + rng.integers(1, num_classes, len(flipped))) % num_classes
    return noisy


def add_class_conditional_noise(labels: Array, mistaken_for: Array, rate: float, rng: np.random.Generator) -> Array:
    """Give exactly ``rate`` of the images of class ``c`` the class ``mistaken_for[c]``."""
    if not np.isin(mistaken_for, np.arange(len(mistaken_for))).all():
        raise UsageError(f"mistaken_for must hold a class index for each class, got {mistaken_for.tolist()}.")
    noisy = labels.copy()
    for label, wrong_label in enumerate(mistaken_for):
        members = rng.permutation(np.flatnonzero(labels == label))
        noisy[members[: round(rate * len(members))]] = wrong_label
    return noisy
