"""The true classes, by the model of Dawid and Skene (1979) with a prior from the images.

A labelling has an error rate for each true class. The distribution of the wrong labels is shared, so that a labelling
of few images needs few parameters. Annotators make the same errors on hard images, so a repeated label counts less than
an independent one, as in a Polya urn.

Shapes: M objects, V votes, K labellings, C classes.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from ..labels.config import LABEL_CONFIG
from ..labels.model import fit_label_model
from .config import ConsensusConfig
from .votes import MatchedObjects, sum_by_index

EPSILON = 1e-9
INITIAL_UNINFORMATIVE_RATE = 0.05


def estimate_classes(
    objects: MatchedObjects, class_count: int, weights: Tensor, prior: Tensor | None, config: ConsensusConfig
) -> Tensor:
    """Return the ``(M, C)`` posterior of the true classes.

    Args:
        objects: With labels from 0 to ``class_count - 1``.
        class_count: C.
        weights: ``(M,)`` the probability that each object exists.
        prior: ``(M, C)`` given the image alone, with a row of zeros where there is none.
        config: The tunable values.
    """
    vote_counts = objects.count_votes_by_class(class_count)
    posterior = normalize(vote_counts, p=1)
    if class_count == 1:
        return posterior
    prior = torch.zeros_like(posterior) if prior is None else prior
    has_prior = prior.any(1, keepdim=True)
    has_several_votes = objects.count_votes() > 1
    # A vote with nothing to be compared with says nothing about its labelling.
    fit_weights = weights[:, None] * (has_several_votes[:, None] | has_prior)
    test_weights = weights * (has_several_votes & prior.any(1))
    uninformative_rate = INITIAL_UNINFORMATIVE_RATE
    for _ in range(config.iteration_count):
        frequency = normalize(weights @ posterior + 1, p=1, dim=0)
        mixed_prior = torch.where(has_prior, prior.lerp(frequency, uninformative_rate), frequency)
        posterior = (mixed_prior.log() + _compute_log_likelihood(objects, posterior * fit_weights, config)).softmax(1)
        # Labellings that agree against the images show how often the features say nothing about the class.
        is_uninformative = (posterior * uninformative_rate * frequency / mixed_prior).sum(1)
        uninformative_rate = float((test_weights @ is_uninformative + 1) / (test_weights.sum() + config.prior_count))
    is_undisputed = (vote_counts > 0).sum(1, keepdim=True) == 1
    override_odds = config.override_probability / (1 - config.override_probability)
    return normalize(torch.where(is_undisputed & (vote_counts > 0), override_odds * posterior, posterior), p=1)


def predict_class_prior(
    objects: MatchedObjects,
    rows: Tensor,
    features: Tensor,
    posterior: Tensor,
    weights: Tensor,
    **nuisance_variables: Any,
) -> Tensor:
    """Return each object's ``(M, C)`` class distribution given its features, predicted without its own label.

    Args:
        objects: The votes.
        rows: ``(M,)`` marks the objects that have features. The others get a row of zeros.
        features: One row for each of ``rows``.
        posterior: ``(M, C)`` by the votes alone.
        weights: ``(M,)`` the probability that each object exists.
        **nuisance_variables: ``image_indices`` or ``camera_statistics``, as for ``fit_label_model``.
    """
    prior = torch.zeros_like(posterior)
    labels = posterior[rows].argmax(1)
    # Ties are left out: however they were broken, similar objects with the same tie would confirm each other.
    vote_counts = objects.count_votes_by_class(posterior.shape[1])[rows]
    is_training = 2 * vote_counts.gather(1, labels[:, None])[:, 0] > vote_counts.sum(1)
    class_indices, training_labels = labels[is_training].unique(return_inverse=True)
    if len(training_labels) < LABEL_CONFIG.min_image_count or len(class_indices) < 2:
        return prior
    model, estimates = fit_label_model(
        features[is_training],
        training_labels,
        len(class_indices),
        spurious_probability=1 - weights[rows][is_training],
        **{name: values[is_training] for name, values in nuisance_variables.items()},
    )
    indices = rows.nonzero()
    prior[indices[is_training], class_indices] = estimates.prior
    if not is_training.all():
        tie_estimates = model.predict(features[~is_training], torch.zeros_like(labels[~is_training]))
        prior[indices[~is_training], class_indices] = tie_estimates.prior
    if model.constraints.is_confounded:  # The features may show a nuisance variable, which a single vote cannot refute.
        prior[objects.count_votes() == 1] = 0
    return prior


def _compute_log_likelihood(objects: MatchedObjects, expected: Tensor, config: ConsensusConfig) -> Tensor:
    """Fit the error rates to the ``(M, C)`` ``expected`` true classes, and return the votes' ``(M, C)`` likelihood."""
    votes = objects.votes
    class_count = expected.shape[1]
    is_label = one_hot(votes.labels, class_count).bool()
    totals = expected[votes.object]
    errors = totals.masked_fill(is_label, 0)
    error_rates = _fit_error_rates(objects.sum_by_labelling(errors), objects.sum_by_labelling(totals), config)
    class_rates = (errors.sum(0) + 1) / (totals.sum(0) + config.prior_count)
    confusion = sum_by_index(errors, votes.labels, class_count) + config.prior_count / class_count
    wrong_label = normalize(confusion.fill_diagonal_(0), p=1, dim=0)[votes.labels]  # P(label | true class, an error).

    def compute_probability(rates: Tensor) -> Tensor:
        return torch.where(is_label, 1 - rates, rates * wrong_label) + EPSILON

    pooled_count = config.vote_concentration * compute_probability(class_rates)
    repeat_factor = 1 + _count_earlier_equal_votes(objects)[:, None] / pooled_count
    return objects.sum_by_object((compute_probability(error_rates[votes.labelling]) * repeat_factor).log())


def _fit_error_rates(errors: Tensor, totals: Tensor, config: ConsensusConfig) -> Tensor:
    """Shrink ``(K, C)`` rates towards the sum, in log odds, of the labelling's effect and the class's."""
    pooled_rate = float((errors.sum() + 1) / (totals.sum() + config.prior_count))

    def shrink_rates(error_counts: Tensor, total_counts: Tensor, target: Tensor | float) -> Tensor:
        return (error_counts + config.prior_count * target) / (total_counts + config.prior_count)

    labelling_logits = shrink_rates(errors.sum(1), totals.sum(1), pooled_rate).logit()
    class_logits = shrink_rates(errors.sum(0), totals.sum(0), pooled_rate).logit()
    target = (labelling_logits[:, None] + class_logits - math.log(pooled_rate / (1 - pooled_rate))).sigmoid()
    return shrink_rates(errors, totals, target)


def _count_earlier_equal_votes(objects: MatchedObjects) -> Tensor:
    first, second = objects.list_vote_pairs()
    labels = objects.votes.labels
    return second[(first < second) & (labels[first] == labels[second])].bincount(minlength=len(labels))
