import torch
from torch.nn.functional import normalize

from noisy_det.features import neighbours
from noisy_det.features.neighbours import find_nearest_neighbours


def test_neighbours_exclude_query_among_equal_rows():
    indices = find_nearest_neighbours(normalize(torch.ones(6, 3)), 3).indices
    assert indices.shape == (6, 3)
    assert (indices != torch.arange(6)[:, None]).all()


def test_cluster_search_matches_exact_search(monkeypatch):
    rows = normalize(torch.randn(40, 24)[torch.randint(40, (12_000,))] + 0.5 * torch.randn(12_000, 24))
    queries = rows[:500] + 0.05
    expected = find_nearest_neighbours(rows, 5, queries).indices
    monkeypatch.setattr(neighbours, "MAX_EXACT_ROWS", 0)
    assert (find_nearest_neighbours(rows, 5, queries).indices == expected).float().mean() > 0.97
    assert find_nearest_neighbours(rows, 5, rows[:0]).indices.shape == (0, 5)
