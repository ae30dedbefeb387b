import pytest
import torch
from torch.nn.functional import pad

from noisy_det.corrector.boxes.networks.config import FeatureConfig
from noisy_det.corrector.boxes.networks.likelihood import (
    build_search_fractions,
    compute_box_posterior,
    compute_edge_log_likelihood,
)
from noisy_det.corrector.boxes.networks.proposal_network import ProposalNetwork, ProposalShape
from noisy_det.corrector.boxes.networks.tiles import TileBoxes

CONFIG = FeatureConfig()
BOXES = torch.tensor([[1, 1, 4, 5], [0, 2, 3, 6.0]])
TILE_SIZES = torch.tensor([[7, 6.0]])
LOOSE_FRACTIONS = build_search_fractions(torch.tensor(CONFIG.noise.levels), CONFIG.noise)


@pytest.fixture
def network():
    torch.manual_seed(0)
    return ProposalNetwork(ProposalShape(8, 2, 3, 0.05), CONFIG).eval()


def compute_posterior_mean(network, features, level_fractions):
    given = TileBoxes.build(torch.tensor([0, 0]), BOXES, torch.tensor([0, 1]), TILE_SIZES, tolerance=0.1)
    posterior = compute_box_posterior(
        network, network(features, TILE_SIZES, torch.tensor([0])), given, level_fractions, CONFIG
    )
    return posterior.compute_mean_boxes(posterior.level_log_joint.softmax(1))


@pytest.mark.parametrize("half_width", [0.0, 0.5, 3.0])
def test_edge_density_is_normalized_and_clipped_edge_takes_tail(half_width):
    offsets = torch.linspace(-12, 12, 4801).double()
    scales = torch.tensor([half_width, 0.4]).double()
    mass = compute_edge_log_likelihood(offsets, *scales, torch.tensor(False)).exp() * 0.005
    assert float(mass.sum()) == pytest.approx(1, abs=1e-4)
    tail = compute_edge_log_likelihood(offsets, *scales, torch.tensor(True)).exp()
    assert torch.allclose(tail, mass.flip(0).cumsum(0).flip(0), atol=3e-3)


def test_posterior_moves_only_loose_boxes(network):
    features = torch.randn(1, 6, 7, 8)
    assert torch.allclose(compute_posterior_mean(network, features, torch.eye(6)[0]), BOXES)
    assert (compute_posterior_mean(network, features, LOOSE_FRACTIONS) - BOXES).abs().max() > 0.05


def test_posterior_ignores_padding(network):
    features = torch.randn(1, 6, 7, 8)
    padded = compute_posterior_mean(network, pad(features, (0, 0, 0, 3, 0, 2)), LOOSE_FRACTIONS)
    assert torch.allclose(compute_posterior_mean(network, features, LOOSE_FRACTIONS), padded, atol=1e-3)
