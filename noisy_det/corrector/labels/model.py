"""Estimate true classes from fixed features and noisy labels, with no clean labels and no known noise rate.

Two classifiers score each example without its label, and a noise model is fitted to their scores and the labels. The
classifiers are then fitted again to the posterior, as in expectation maximization.

Shapes: N examples, D features, C classes.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from ..structures import select_rows
from . import identifiability
from .classifiers import Classifiers, ClassifierTrainer, ClassScores
from .config import LABEL_CONFIG, LabelConfig
from .margins import MarginDistribution
from .noise_model import NoiseModel, Observations, fit_noise_model


class LabelEstimates(NamedTuple):
    """Estimates of the true classes.

    Attributes:
        posterior: ``(N, C)`` given the features and the label.
        prior: ``(N, C)`` given the features.
        is_review_only: ``(N,)`` marks the class changes that may be suggested but not applied.
    """

    posterior: Tensor
    prior: Tensor
    is_review_only: Tensor


class ClassConstraints(NamedTuple):
    """Limits on the changes between classes.

    Attributes:
        is_inseparable: ``(C, C)`` marks the pairs that the features do not separate. No label changes within them.
        is_parent: ``(C, C)`` marks a parent class (row) of a child class (column).
        is_confounded: A scalar. Whether a nuisance variable explains the features as well as the classes do.
    """

    is_inseparable: Tensor
    is_parent: Tensor
    is_confounded: Tensor


class LabelModel(NamedTuple):
    """A fitted label corrector. Its methods take the ``config`` that :func:`fit_label_model` was given."""

    classifiers: Classifiers
    margins: MarginDistribution
    noise: NoiseModel
    constraints: ClassConstraints

    def predict(self, features: Tensor, labels: Tensor, config: LabelConfig = LABEL_CONFIG) -> LabelEstimates:
        """Estimate the true classes of new rows from their ``(N, D)`` features and ``(N,)`` labels."""
        scores = self.classifiers.predict(features, config.classifiers)
        return self.estimate_from_scores(scores, labels, torch.zeros_like(labels, dtype=torch.bool), config)

    def estimate_from_scores(
        self, scores: ClassScores, labels: Tensor, trusted: Tensor, config: LabelConfig
    ) -> LabelEstimates:
        """Apply the noise model and the constraints to scores that were computed without ``labels``."""
        class_count = len(self.constraints.is_inseparable)
        targets = one_hot(labels, class_count).float()
        if self.constraints.is_inseparable.sum() == class_count * (class_count - 1):
            return LabelEstimates(targets, torch.full_like(targets, 1 / class_count), torch.zeros_like(trusted))
        observations = Observations(*scores, labels, self.margins.rank_difficulty(scores), trusted)
        posterior = _compute_posterior(self.noise, observations, self.constraints.is_inseparable, config)
        proposed = posterior.argmax(1)
        is_ambiguous = identifiability.find_ambiguous_pairs(self.constraints.is_parent)[labels, proposed]
        is_review_only = (proposed != labels) & (is_ambiguous | self.constraints.is_confounded)
        return LabelEstimates(posterior, self.noise.compute_log_prior(scores).exp(), is_review_only)

    def shift_error_odds(self, shift: float) -> "LabelModel":
        """Return the model with ``shift`` added to the log odds of a wrong label."""
        return self._replace(noise=self.noise._replace(error_log_odds=self.noise.error_log_odds + shift))

    def state_dict(self) -> dict[str, Tensor]:
        """Return contiguous copies of all tensors, as safetensors requires them."""
        return {
            f"{part_name}.{name}": tensor.clone(memory_format=torch.contiguous_format)
            for part_name, part in self._asdict().items()
            for name, tensor in part._asdict().items()
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> "LabelModel":
        parts: dict[str, Any] = {
            part_name: part_type(*(state[f"{part_name}.{name}"] for name in part_type._fields))
            for part_name, part_type in get_type_hints(cls).items()
        }
        return cls(**parts)


def fit_label_model(
    features: Tensor,
    labels: Tensor,
    class_count: int,
    trusted: Tensor | None = None,
    spurious_probability: Tensor | None = None,
    image_indices: Tensor | None = None,
    camera_statistics: Tensor | None = None,
    config: LabelConfig = LABEL_CONFIG,
) -> tuple[LabelModel, LabelEstimates]:
    """Return the fitted model, and the leave-one-out estimates of its training rows.

    Args:
        features: ``(N, D)``.
        labels: ``(N,)`` from 0 to ``class_count - 1``.
        class_count: C.
        trusted: ``(N,)`` marks the labels that are known to be right. They keep their class.
        spurious_probability: ``(N,)`` that an example is of no class. Above 0.5 the noise model ignores its label.
        image_indices: ``(N,)`` the image of each box. Boxes of one image share the camera.
        camera_statistics: ``(N, S)`` for whole images, from ``ImageDescriptors``.
        config: The tunable values.
    """
    trusted = torch.zeros_like(labels, dtype=torch.bool) if trusted is None else trusted
    is_real = torch.ones_like(trusted)
    if spurious_probability is not None and (spurious_probability <= 0.5).any():
        is_real = spurious_probability <= 0.5
    targets = one_hot(labels, class_count).float()
    if class_count < 2 or len(labels) < 2:
        return _make_identity_model(features, class_count), LabelEstimates(targets, targets, torch.zeros_like(trusted))

    trainer = ClassifierTrainer(features, config.classifiers)
    classifiers, scores = trainer.fit(targets)
    label_scores = (scores.linear + scores.local)[is_real]  # Later rounds would test the posterior against itself.
    is_inseparable = identifiability.find_inseparable_pairs(label_scores, targets[is_real], config.identifiability)
    for round_number in range(1, config.round_count + 1):
        margins = MarginDistribution.fit(scores)
        observations = Observations(*scores, labels, margins.rank_difficulty(scores), trusted)
        noise = fit_noise_model(select_rows(observations, is_real), config.noise_model)
        posterior = _compute_posterior(noise, observations, is_inseparable, config)
        if round_number < config.round_count:
            classifiers, scores = trainer.fit(posterior)

    confidence, predicted = noise.compute_log_prior(scores).exp()[is_real].max(1)
    if confidence.mean() < config.min_confidence:
        is_inseparable = torch.ones_like(is_inseparable).fill_diagonal_(False)
    is_parent = identifiability.find_parent_classes(label_scores, targets[is_real], config.identifiability)
    camera_groups = None
    if image_indices is not None:
        camera_groups = identifiability.predict_from_same_image(predicted, image_indices[is_real])
    elif camera_statistics is not None:
        camera_groups = identifiability.predict_from_camera_statistics(predicted, camera_statistics[is_real])
    is_confounded = bool((posterior.argmax(1) != labels).any()) and identifiability.is_confounded(
        select_rows(observations, is_real), predicted, camera_groups, is_parent, config.identifiability
    )
    constraints = ClassConstraints(is_inseparable, is_parent, trusted.new_tensor(is_confounded))
    model = LabelModel(classifiers, margins, noise, constraints)
    return model, model.estimate_from_scores(scores, labels, trusted, config)


def _compute_posterior(
    noise: NoiseModel, observations: Observations, is_inseparable: Tensor, config: LabelConfig
) -> Tensor:
    """Apply Bayes' rule. The mass of a class that is inseparable from the label goes to the label, as all does if
    the label is trusted.
    """
    posterior = normalize(noise.compute_joint(observations, config.noise_model), p=1, eps=1e-30)
    posterior.masked_fill_(is_inseparable[observations.labels] | observations.trusted[:, None], 0)
    return posterior.scatter_add_(1, observations.labels[:, None], (1 - posterior.sum(1, keepdim=True)).relu())


def _make_identity_model(features: Tensor, class_count: int) -> LabelModel:
    """Return a model that keeps every label, for one class or one example."""
    vector = features.new_zeros(class_count, dtype=torch.float)
    mean = vector.new_zeros(features.shape[1])
    scalar = vector.sum()
    is_other_class = ~torch.eye(class_count, dtype=torch.bool, device=features.device)
    return LabelModel(
        Classifiers(mean, mean, mean[:, None], vector[None], scalar.view(1, 1), vector[None], vector),
        MarginDistribution(vector, vector, vector),
        NoiseModel(scalar, vector, vector, vector, scalar, is_other_class.float()),
        ClassConstraints(is_other_class, torch.zeros_like(is_other_class), scalar.bool()),
    )
