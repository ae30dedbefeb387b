"""Score a source's detections as objects of the data set's classes.

Annotated and unannotated detections are scored by one formula, which nothing is trained to tell apart. It therefore
cannot learn that an object which annotators always skip is background.

Shapes: N annotations; P detections; C classes; D embedding channels.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ...features.neighbours import Neighbours, find_nearest_neighbours
from ..structures import Boxes
from .config import EvidenceConfig
from .sources.base import Detections

QUANTILE_COUNT = 64
MIN_FACTOR = 0.05  # No single doubt lowers the odds of a detection by more than this.


class Plausibility(NamedTuple):
    """``(P,)`` the most probable class of the data set, and the log odds of an object, up to a constant."""

    labels: Tensor
    logits: Tensor


class PlausibilityModel(NamedTuple):
    """The annotations that vote on a detection.

    Attributes:
        embeddings: ``(N, D)`` of unit length, in half precision.
        labels: ``(N,)``.
        similarity_mean: Of the detections' similarity to their nearest annotations.
        similarity_std: Likewise.
    """

    embeddings: Tensor
    labels: Tensor
    similarity_mean: Tensor
    similarity_std: Tensor

    @classmethod
    def fit(
        cls,
        annotations: Boxes,
        annotation_embeddings: Tensor,
        detections: Detections,
        embeddings: Tensor,
        class_weights: Tensor,
        config: EvidenceConfig,
    ) -> "tuple[PlausibilityModel, Plausibility]":
        """Also score the ``detections``, each without the annotations of its image."""
        references = normalize(annotation_embeddings).half()
        neighbours = find_nearest_neighbours(references.float(), config.neighbour_count, normalize(embeddings))
        # An annotated detection would find its own annotation, which an unannotated one cannot.
        is_voter = annotations.image[neighbours.indices] != detections.image[:, None]
        similarity = _average_similarity(neighbours, is_voter)
        model = cls(references, annotations.labels, similarity.nanmean(), similarity[is_voter.any(1)].std())
        return model, model._combine_votes(detections, neighbours, is_voter, class_weights, config)

    def predict(
        self, detections: Detections, embeddings: Tensor, class_weights: Tensor, config: EvidenceConfig
    ) -> Plausibility:
        """Score the ``detections`` of new images, from their ``(P, D)`` ``embeddings``."""
        neighbours = find_nearest_neighbours(self.embeddings.float(), config.neighbour_count, normalize(embeddings))
        is_voter = torch.ones_like(neighbours.indices, dtype=torch.bool)
        return self._combine_votes(detections, neighbours, is_voter, class_weights, config)

    def _combine_votes(
        self,
        detections: Detections,
        neighbours: Neighbours,
        is_voter: Tensor,
        class_weights: Tensor,
        config: EvidenceConfig,
    ) -> Plausibility:
        """Combine the source's score with the votes and similarity of the nearest annotations."""
        votes = torch.zeros(len(is_voter), class_weights.shape[1])
        votes.scatter_add_(1, self.labels[neighbours.indices], is_voter / is_voter.sum(1, keepdim=True).clamp(min=1))
        support, labels = (class_weights[detections.labels] * votes.clamp(min=MIN_FACTOR)).max(1)
        z_scores = (_average_similarity(neighbours, is_voter) - self.similarity_mean) / self.similarity_std
        logits = detections.scores.logit(1e-4) + support.log() + config.similarity_weight * z_scores.nan_to_num(0, 0, 0)
        return Plausibility(labels, logits)


def compute_rank_quantiles(population: Tensor) -> Tensor:
    return population.quantile((torch.arange(QUANTILE_COUNT) + 0.5) / QUANTILE_COUNT)


def compute_smooth_rank(values: Tensor, quantiles: Tensor) -> Tensor:
    """Return the fraction of the logits in ``quantiles`` below each value. It stays ordered beyond their range."""
    return (values[:, None] - quantiles).sigmoid().mean(1)


def _average_similarity(neighbours: Neighbours, is_voter: Tensor) -> Tensor:
    """A detection without a voter gets NaN."""
    return neighbours.similarity.where(is_voter, torch.nan).nanmean(1)
