"""Compare new images with those of an earlier data set, whose files are no longer needed.

Shapes: K known images; N new images; D channels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ...features.embeddings import ImageDescriptors, normalize_embeddings
from ...features.neighbours import find_nearest_neighbours
from .config import DUPLICATE_CONFIG
from .registration import compute_layout_descriptors, compute_match_confidence

NEIGHBOUR_COUNT = 3
MAX_QUERY_COUNT = 2000
FAMILIAR_QUANTILE = 0.05
MIN_RELATIVE_SIMILARITY = 0.7


class Copies(NamedTuple):
    """``(N,)`` columns: the known image that each new one matches best, and the confidence that it is a copy of it."""

    indices: Tensor
    confidence: Tensor


class KnownImages(NamedTuple):
    """The descriptors of K images.

    Attributes:
        names: Of the images.
        splits: Their names, or empty strings.
        descriptors: With a backbone's embeddings in bfloat16.
        low_similarity: A low quantile of the images' similarity to their nearest other scenes.
    """

    names: list[str]
    splits: list[str]
    descriptors: ImageDescriptors
    low_similarity: float

    @classmethod
    def build(
        cls, names: Sequence[str], splits: Sequence[str], descriptors: ImageDescriptors, scenes: Tensor
    ) -> "KnownImages":
        """``scenes`` is ``(K,)`` the index of the first image of each image's group of copies or frames."""
        tokens = _get_unit_tokens(descriptors)[scenes.unique()]
        neighbours = find_nearest_neighbours(tokens, NEIGHBOUR_COUNT + 1, tokens[:: len(tokens) // MAX_QUERY_COUNT + 1])
        similarity = neighbours.similarity[:, 1:].mean(1).nan_to_num()  # A query's nearest row is its own.
        if descriptors.thumbnails.numel():  # A user's embeddings may have an offset that needs all their digits.
            descriptors = descriptors._replace(embeddings=descriptors.embeddings.bfloat16())
        return cls(list(names), list(splits), descriptors, float(similarity.quantile(FAMILIAR_QUANTILE)))

    def score_unfamiliarity(self, descriptors: ImageDescriptors) -> Tensor:
        """Return the ``(N,)`` confidence that a new image is far less similar to the known ones than they are."""
        tokens = _get_unit_tokens(self.descriptors)
        similarity = find_nearest_neighbours(tokens, NEIGHBOUR_COUNT, _get_unit_tokens(descriptors)).similarity.mean(1)
        return 1 / (1 + (similarity.relu() / max(MIN_RELATIVE_SIMILARITY * self.low_similarity, 1e-6)) ** 4)

    def find_copies(self, descriptors: ImageDescriptors) -> Copies:
        """Match by equal pixels and, with thumbnails, by registering the nearest known images."""
        sorted_digests, order = self.descriptors.digests.sort()
        positions = torch.searchsorted(sorted_digests, descriptors.digests).clamp(max=len(order) - 1)
        is_exact = sorted_digests[positions] == descriptors.digests
        if not descriptors.thumbnails.numel():
            return Copies(order[positions], is_exact.float())
        indices, confidence = self._register_nearest(descriptors)
        return Copies(order[positions].where(is_exact, indices), confidence.masked_fill(is_exact, 1))

    def _register_nearest(self, descriptors: ImageDescriptors) -> Copies:
        config = DUPLICATE_CONFIG
        known_count = len(self.names)
        population = self.descriptors.embeddings.float()
        known, new = (normalize_embeddings(rows, population) for rows in (population, descriptors.embeddings))
        thumbnails = torch.cat([self.descriptors.thumbnails, descriptors.thumbnails])
        layouts = compute_layout_descriptors(thumbnails, config.registration)
        by_embedding = find_nearest_neighbours(known, config.candidate_count, new)
        by_layout = find_nearest_neighbours(layouts[:known_count], 1, layouts[known_count:])
        candidates = torch.cat([by_embedding.indices, by_layout.indices], 1)
        queries = torch.arange(known_count, len(thumbnails))[:, None].expand_as(candidates)
        pairs = torch.stack([candidates.flatten(), queries.flatten()], 1)
        confidence, best = compute_match_confidence(thumbnails, pairs, config.registration).view_as(candidates).max(1)
        return Copies(candidates.gather(1, best[:, None]).flatten(), confidence)


def _get_unit_tokens(descriptors: ImageDescriptors) -> Tensor:
    """The class tokens are not centred, so that a set of very similar images stands apart from all others."""
    return normalize(descriptors.embeddings[:, 0].float())
