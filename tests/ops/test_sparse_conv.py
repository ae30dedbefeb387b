import copy

import pytest
import torch
from torch import nn

from noisy_det.ops.sparse_conv import SparseGradientConv2d


@pytest.mark.parametrize("density", [0, 0.03, 1])
@pytest.mark.parametrize("amp", [False, True])
def test_outputs_and_gradients_match_conv2d(density, amp):
    dense = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Sequential(nn.Conv2d(8, 4, 1, bias=False)))
    sparse = copy.deepcopy(dense)
    SparseGradientConv2d.replace_in(sparse)
    assert type(sparse[0]) is type(sparse[2][0]) is SparseGradientConv2d
    features = torch.randn(2, 3, 19, 23, requires_grad=True)
    upstream = torch.randn(2, 4, 19, 23) * (torch.rand(2, 1, 19, 23) < density)
    upstream[:, 0, [0, -1], [0, -1]] = float(density > 0)
    results = []
    for network in (dense, sparse):
        with torch.autocast("cpu", torch.bfloat16, enabled=amp):
            out = network(features).float()
        results.append([out, *torch.autograd.grad(out, [features, *network.parameters()], upstream)])
    torch.testing.assert_close(*results, atol=0.05 if amp else 1e-4, rtol=0.03 if amp else 1e-4)


def test_unsupported_convolutions_are_not_replaced():
    others = [dict(stride=2, padding=1), dict(padding=0), dict(padding=1, groups=2), dict(padding="same")]
    network = nn.Sequential(*(nn.Conv2d(2, 2, 3, **settings) for settings in others))
    SparseGradientConv2d.replace_in(network)
    assert {type(layer) for layer in network} == {nn.Conv2d}
