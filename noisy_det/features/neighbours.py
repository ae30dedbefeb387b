"""Nearest neighbours by inner product, in memory that is linear in the number of rows.

Shapes: N rows to search, Q queries, D features, K neighbours.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

MAX_EXACT_ROWS = 20_000
CLUSTER_SIZE = 1000
PROBE_COUNT = 4
KMEANS_STEPS = 4
SAMPLES_PER_CLUSTER = 50
MAX_BLOCK_ELEMENTS = 1 << 23


class Neighbours(NamedTuple):
    """``(Q, K)`` columns, the nearest neighbour first."""

    similarity: Tensor
    indices: Tensor


def find_nearest_neighbours(rows: Tensor, count: int, queries: Tensor | None = None) -> Neighbours:
    """Find up to ``count`` of the unit ``rows`` for each query or, without ``queries``, for each row among the others.

    The search is exact up to ``MAX_EXACT_ROWS`` rows. Above that it uses an inverted file index: the rows are
    clustered, and a query searches its ``PROBE_COUNT`` nearest clusters.
    """
    if queries is not None:
        search = _search_exact if len(rows) <= MAX_EXACT_ROWS else _search_clusters
        return search(rows, min(count, len(rows)), queries)
    similarity, indices = find_nearest_neighbours(rows, count + 1, rows)
    # Among equal rows, the query itself need not be the first match.
    is_query = indices == torch.arange(len(rows), device=rows.device)[:, None]
    others = is_query.int().argsort(dim=1, stable=True)[:, :-1]
    return Neighbours(similarity.gather(1, others), indices.gather(1, others))


def _search_exact(rows: Tensor, count: int, queries: Tensor) -> Neighbours:
    blocks = [(block @ rows.T).topk(count) for block in queries.split(max(MAX_BLOCK_ELEMENTS // len(rows), 1))]
    return Neighbours(*map(torch.cat, zip(*blocks, strict=True)))


def _search_clusters(rows: Tensor, count: int, queries: Tensor) -> Neighbours:
    centroids = _fit_centroids(rows)
    occupied, assignments = _assign_clusters(rows, centroids).unique(return_inverse=True)
    probe_count = min(PROBE_COUNT, len(occupied))
    probes = _search_exact(centroids[occupied], probe_count, queries).indices.flatten()
    similarity = queries.new_full((len(probes), count), -torch.inf)
    indices = torch.zeros_like(similarity, dtype=torch.long)
    rows_by_cluster = _split_by_cluster(assignments, len(occupied))
    for members, probe_indices in zip(rows_by_cluster, _split_by_cluster(probes, len(occupied)), strict=True):
        found_count = min(count, len(members))
        found = _search_exact(rows[members], found_count, queries[probe_indices // probe_count])
        similarity[probe_indices, :found_count] = found.similarity
        indices[probe_indices, :found_count] = members[found.indices]
    similarity, best = similarity.view(len(queries), probe_count * count).topk(count)
    return Neighbours(similarity, indices.view(len(queries), probe_count * count).gather(1, best))


def _fit_centroids(rows: Tensor) -> Tensor:
    """Run spherical k-means on a strided sample."""
    sample = rows[:: CLUSTER_SIZE // SAMPLES_PER_CLUSTER]
    centroids = sample[::SAMPLES_PER_CLUSTER]
    for _ in range(KMEANS_STEPS):
        centroids = normalize(centroids.index_add(0, _assign_clusters(sample, centroids), sample))
    return centroids


def _assign_clusters(rows: Tensor, centroids: Tensor) -> Tensor:
    return _search_exact(centroids, 1, rows).indices.squeeze(1)


def _split_by_cluster(assignments: Tensor, cluster_count: int) -> tuple[Tensor, ...]:
    return assignments.argsort(stable=True).split(assignments.bincount(minlength=cluster_count).tolist())
