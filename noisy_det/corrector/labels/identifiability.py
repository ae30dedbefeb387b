"""Statistical tests for cases in which a disagreement between features and labels need not be an error.

Shapes: N examples, C classes.
"""

import math

import torch
from scipy.stats import hypergeom, norm
from torch import Tensor
from torch.nn.functional import one_hot

from ..statistics.linear import fit_logistic_regression
from .config import IdentifiabilityConfig
from .noise_model import Observations


def find_inseparable_pairs(scores: Tensor, targets: Tensor, config: IdentifiabilityConfig) -> Tensor:
    """Return a ``(C, C)`` mask of the class pairs whose score difference does not predict the label (a t-test).

    ``scores`` are ``(N, C)`` leave-one-out scores, and ``targets`` the one-hot labels.
    """
    counts = targets.sum(0)[:, None].clamp(min=1)
    margins = (scores * targets).sum(1, keepdim=True) - scores
    means = targets.T @ margins / counts
    squares = (targets.T @ margins.square() - counts * means.square()).relu()
    variance = (squares + squares.T) / (counts + counts.T - 2).clamp(min=1) * (1 / counts + 1 / counts.T)
    return (means + means.T <= config.min_z_score * variance.sqrt() + 1e-6).fill_diagonal_(False)


def find_parent_classes(scores: Tensor, targets: Tensor, config: IdentifiabilityConfig) -> Tensor:
    """Return a ``(C, C)`` mask of the classes (rows) whose region of the feature space contains another's (columns).

    Label noise is identifiable only if each class has a region in which no other label is as typical. A class's
    region is the set of top-scoring examples that predicts its label with the highest F-score, in which precision has
    twice the weight of recall. ``scores`` are ``(N, C)``, and ``targets`` the one-hot labels.
    """
    regions = torch.stack([_find_class_region(*columns) for columns in zip(scores.T, targets.T, strict=True)], 1)
    regions = regions.to(targets)
    region_sizes = regions.sum(0)
    label_counts = targets.T @ regions
    is_contained = regions.T @ regions > region_sizes / 2
    is_frequent = label_counts >= config.min_parent_fraction * region_sizes
    # The top scores of a class with few examples can be a region by coincidence.
    expected_counts = targets.mean(0) * region_sizes
    is_significant = label_counts.diag() - expected_counts > config.min_z_score * label_counts.diag().sqrt()
    is_parent = (is_contained & is_frequent & is_significant).fill_diagonal_(False)
    return is_parent & ~(is_parent.T & (region_sizes[:, None] < region_sizes))


def find_ambiguous_pairs(is_parent: Tensor) -> Tensor:
    """Return a symmetric ``(C, C)`` mask of the class pairs between which both labels may be right.

    A class with several children may have more that were too small to detect, so it is paired with every class.
    """
    is_ambiguous = is_parent | (is_parent.sum(1, keepdim=True) > 1)
    return is_ambiguous | is_ambiguous.T


def is_confounded(
    observations: Observations,
    predicted: Tensor,
    camera_groups: Tensor | None,
    is_parent: Tensor,
    config: IdentifiabilityConfig,
) -> bool:
    """Return whether a nuisance variable, with all labels right, explains the data as well as label noise does.

    Under that hypothesis the features form a few clusters, such as cameras, and a label depends on the features only
    through its cluster. It is rejected by any observation that a nuisance variable would not produce.

    Args:
        observations: The labels and their difficulty.
        predicted: ``(N,)`` the most probable class given the features, which is the cluster.
        camera_groups: ``(N,)`` the cluster as predicted from the camera alone, -1 where unknown; or None.
        is_parent: From :func:`find_parent_classes`. Classes that share a region count as one cluster.
        config: The limits of the tests.
    """
    classes = predicted.unique()
    cluster_count = (~(is_parent | is_parent.T)[classes][:, classes].tril().any(1)).sum()
    disagrees = predicted != observations.labels
    return not (
        cluster_count > config.max_cluster_count
        or _depends_on_difficulty(disagrees, observations.difficulty, config)
        or _is_rare_among_trusted(disagrees, observations.trusted, config)
        or (camera_groups is not None and compute_kappa(predicted, camera_groups) < config.min_camera_agreement)
    )


def predict_from_same_image(predicted: Tensor, image_indices: Tensor) -> Tensor:
    """Return the ``predicted`` class of the previous box in each box's image, and -1 for an image's first box."""
    order = image_indices.argsort(stable=True)
    has_previous = image_indices[order].diff() == 0
    result = torch.full_like(predicted, -1)
    result[order[1:][has_previous]] = predicted[order[:-1][has_previous]]
    return result


def predict_from_camera_statistics(predicted: Tensor, statistics: Tensor) -> Tensor:
    """Return the ``predicted`` classes as a logistic regression on ``(N, S)`` camera statistics reproduces them."""
    standardized = (statistics - statistics.mean(0)) / statistics.std(0).clamp(min=1e-3)
    model = fit_logistic_regression(standardized, one_hot(predicted).to(standardized), penalty=0.1)
    return model.predict(standardized).argmax(1)


def compute_kappa(first: Tensor, second: Tensor) -> float:
    """Return Cohen's kappa over the rows where ``second`` is known, and 1 if those rows all have one class."""
    pairs = torch.stack([first, second])[:, second >= 0].cpu()
    if len(pairs.unique()) < 2:
        return 1.0
    first_frequency, second_frequency = one_hot(pairs).float().mean(1)
    return float(1 - (pairs.diff(dim=0) != 0).float().mean() / (1 - first_frequency @ second_frequency))


def _find_class_region(scores: Tensor, is_labelled: Tensor) -> Tensor:
    sorted_scores, order = scores.sort(descending=True)
    sizes = torch.arange(1, len(scores) + 1, device=scores.device)
    return scores >= sorted_scores[(is_labelled[order].cumsum(0) / (sizes + is_labelled.sum() / 2)).argmax()]


def _depends_on_difficulty(disagrees: Tensor, difficulty: Tensor, config: IdentifiabilityConfig) -> bool:
    """Test whether the easiest third has at most half as many disagreements as the middle third.

    The hardest third is left out, since overlapping cameras also disagree more at their boundary.
    """
    easy_count = int((disagrees & (difficulty < -1 / 6)).sum())
    middle_count = int((disagrees & (difficulty.abs() <= 1 / 6)).sum())
    z_score = (middle_count - easy_count) / math.sqrt(max(middle_count + easy_count, 1))
    return z_score > config.min_z_score and middle_count > 2 * easy_count


def _is_rare_among_trusted(disagrees: Tensor, trusted: Tensor, config: IdentifiabilityConfig) -> bool:
    """Test whether trusted labels disagree less often than the others (Fisher's exact test)."""
    p_value = hypergeom.cdf(int(disagrees[trusted].sum()), len(trusted), int(disagrees.sum()), int(trusted.sum()))
    return bool(p_value < norm.sf(config.min_z_score))
