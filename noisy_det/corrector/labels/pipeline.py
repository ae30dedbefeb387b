"""Estimate the true classes of a classification data set from the embeddings of its images."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ...data.records import Array, ImageBoxes, concatenate_annotations
from ...data.results.estimates import TOP_CLASSES, Estimates
from ...features.embeddings import ImageDescriptors, normalize_embeddings
from ...utils.messages import logger
from ..images.duplicates import find_first_occurrences
from ..serialization import move_model
from ..statistics.linear import fit_logistic_regression
from ..statistics.prior import estimate_logit_shift
from ..structures import move_to_device
from .config import LABEL_CONFIG, LabelConfig
from .model import LabelEstimates, LabelModel, fit_label_model

MAX_LIST_WIDTH = 200


class ImageLabelEstimates(NamedTuple):
    """Estimates for N images and C classes, on the CPU.

    Attributes:
        posterior: ``(N, C)``, with a row of zeros where the label could not be evaluated.
        is_review_only: ``(N,)`` marks the class changes that may be suggested but not applied.
    """

    posterior: Tensor
    is_review_only: Tensor


class ImageLabelModel(NamedTuple):
    """The fitted label model of a classification set, on the CPU.

    Attributes:
        config: That it was fitted with.
        model: Whose classes are the ``known_labels``.
        known_labels: The ascending indices of the classes that had an image.
        base_rate: The mean probability of a wrong label on the training set.
        training_rows: The images whose embeddings were the population of :func:`normalize_embeddings`.
    """

    config: LabelConfig
    model: LabelModel
    known_labels: Tensor
    base_rate: float
    training_rows: Tensor

    def predict(self, embeddings: Tensor, labels: Tensor, population: Tensor, class_count: int) -> ImageLabelEstimates:
        """Evaluate the ``(N,)`` ``labels`` of new images at their own error rate. An unknown class is not evaluated.

        ``population`` has the embeddings of the ``training_rows``, and ``class_count`` is C.
        """
        is_known = torch.isin(labels, self.known_labels)
        result = ImageLabelEstimates(torch.zeros(len(labels), class_count), torch.zeros_like(is_known))
        if not is_known.any():
            return result
        features = normalize_embeddings(embeddings[is_known], population)
        labels = torch.searchsorted(self.known_labels, labels[is_known])
        wrong_class = _compute_error_probability(self.model.predict(features, labels, self.config), labels)
        model = self.model.shift_error_odds(estimate_logit_shift(wrong_class, self.base_rate))
        estimates = model.predict(features, labels, self.config)
        result.posterior[is_known] = self.expand_posterior(estimates.posterior, labels, class_count)
        result.is_review_only[is_known] = estimates.is_review_only
        return result

    def expand_posterior(self, posterior: Tensor, labels: Tensor, class_count: int) -> Tensor:
        """Add columns for the unknown classes, and zero the rows of a class that is separable from no other."""
        is_evaluated = self.model.constraints.is_inseparable.sum(1) < len(self.known_labels) - 1
        expanded = torch.zeros(len(labels), class_count)
        expanded[:, self.known_labels] = posterior * is_evaluated[labels, None]
        return expanded


def estimate_image_labels(*arguments: Any, **options: Any) -> ImageLabelEstimates:
    """Return the estimates of :func:`fit_image_label_model`, without the model."""
    _, estimates = fit_image_label_model(*arguments, **options)
    return estimates


def fit_image_label_model(
    descriptors: ImageDescriptors,
    labels: Tensor,
    trusted: Tensor,
    copy_groups: Tensor,
    class_names: Sequence[str],
    device: torch.device | str = "cpu",
    config: LabelConfig = LABEL_CONFIG,
) -> tuple[ImageLabelModel | None, ImageLabelEstimates]:
    """Fit a label model to N images, and warn about the classes whose labels it will not change.

    Args:
        descriptors: Of the images.
        labels: ``(N,)`` indices into ``class_names``.
        trusted: ``(N,)`` marks the labels that are known to be right.
        copy_groups: ``(N,)`` equal for copies. Copies with one label count once, or they would confirm each other.
        class_names: Of the C classes.
        device: On which the model is fitted.
        config: The tunable values.
    """
    keys = (copy_groups * len(class_names) + labels) * 2 + trusted
    rows, inverse = find_first_occurrences(keys).unique(return_inverse=True)
    if len(rows) < config.min_image_count:
        logger.warning(
            f"Evaluated no labels: {config.min_image_count} distinct images are required, and there are {len(rows)}."
        )
        return None, ImageLabelEstimates(torch.zeros(len(labels), len(class_names)), torch.zeros_like(trusted))
    class_indices, labels = labels[rows].unique(return_inverse=True)
    statistics = descriptors.camera_statistics
    model, estimates = fit_label_model(
        normalize_embeddings(descriptors.embeddings)[rows].to(device),
        labels.to(device),
        len(class_indices),
        trusted[rows].to(device),
        camera_statistics=statistics[rows].to(device) if statistics.numel() else None,
        config=config,
    )
    model = move_model(model, torch.device("cpu"))
    estimates = move_to_device(estimates, "cpu")
    used_names = [class_names[index] for index in class_indices.tolist()]
    _warn_about_inseparable_classes(model.constraints.is_inseparable, used_names)
    warn_about_review_only(model, used_names)
    base_rate = float(_compute_error_probability(estimates, labels)[~trusted[rows]].mean().nan_to_num())
    fitted = ImageLabelModel(config, model, class_indices, base_rate, torch.arange(len(trusted)))
    posterior = fitted.expand_posterior(estimates.posterior, labels, len(class_names))
    return fitted, ImageLabelEstimates(posterior[inverse], estimates.is_review_only[inverse])


def build_label_estimates(images: Sequence[ImageBoxes], posterior: Tensor) -> Estimates:
    """Convert an ``(N, C)`` posterior on the CPU, whose rows of zeros were not evaluated."""
    estimates = Estimates.unjudged(images)
    is_evaluated = posterior.any(1)
    _, _, labels = concatenate_annotations(images)
    evaluated_labels = torch.as_tensor(labels)[is_evaluated]
    class_indices = np.arange(posterior.shape[1])
    store_class_posterior(estimates, is_evaluated.numpy(), posterior[is_evaluated], evaluated_labels, class_indices)
    return estimates


def store_class_posterior(
    estimates: Estimates, is_evaluated: Array, posterior: Tensor, labels: Tensor, class_indices: Array
) -> None:
    """Fill the class columns of the rows in ``is_evaluated``. ``class_indices`` maps columns to data set classes."""
    probabilities, classes = posterior.topk(min(TOP_CLASSES, posterior.shape[1]))
    estimates.judged = is_evaluated
    estimates.top_probabilities[is_evaluated, : classes.shape[1]] = probabilities.cpu().numpy()
    estimates.top_classes[is_evaluated, : classes.shape[1]] = class_indices[classes.cpu().numpy()]
    estimates.wrong_class[is_evaluated] = (1 - posterior.gather(1, labels[:, None]).squeeze(1)).cpu().numpy()


def fit_linear_head(tokens: Tensor, labels: Tensor, class_count: int) -> dict[str, Tensor]:
    """Train a linear classifier on class tokens, and return the state dict of timm's ``model.head``."""
    penalty = 10 * float(tokens.var(0, correction=0).mean())
    model = fit_logistic_regression(tokens, one_hot(labels, class_count).to(tokens), penalty)
    return {"weight": model.weight.T.contiguous().cpu(), "bias": model.bias.cpu()}


def warn_about_review_only(model: LabelModel, names: Sequence[str]) -> None:
    """Log why ``model`` only suggests some class changes. ``names`` has one for each of its classes."""
    if model.constraints.is_confounded:
        logger.warning(
            "Class changes are only suggested: the features form a few clusters, and nothing shows that these are the "
            "classes rather than a nuisance variable such as the camera. In that case the given labels are right. "
            "Review the suggestions, and accept them if the labels are wrong."
        )
    is_parent = model.constraints.is_parent.cpu()
    for parent in is_parent.any(1).nonzero().flatten().tolist():
        children = ", ".join(names[child] for child in is_parent[parent].nonzero().flatten().tolist())
        logger.warning(
            f"Class changes to and from '{names[parent]}' may be only suggested: it may be a parent class of "
            f"{textwrap.shorten(children, MAX_LIST_WIDTH)}, so that both labels are right."
        )


def _compute_error_probability(estimates: LabelEstimates, labels: Tensor) -> Tensor:
    return 1 - estimates.posterior.gather(1, labels[:, None]).flatten()


def _warn_about_inseparable_classes(is_inseparable: Tensor, class_names: Sequence[str]) -> None:
    pairs = [f"{class_names[first]} and {class_names[second]}" for first, second in is_inseparable.triu().nonzero()]
    if len(class_names) < 2:
        logger.warning("Evaluated no labels: all images have the same class.")
    elif len(pairs) == math.comb(len(class_names), 2):
        logger.warning(
            "Evaluated no labels: the features do not separate the classes. Try another backbone, or embeddings from "
            "a model of this domain."
        )
    elif pairs:
        listed = textwrap.shorten("; ".join(pairs), MAX_LIST_WIDTH)
        logger.warning(f"No label changes within {len(pairs)} class pairs that the features do not separate: {listed}.")
