from importlib.util import find_spec

import pytest
import torch
from torch.nn.functional import grid_sample, pad

from noisy_det.ops import PrRoIPool, multi_level_prroi_pool, prroi_pool

NO_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
NO_NUMBA = pytest.mark.skipif(not find_spec("numba"), reason="needs Numba")
# Inside, across two borders, smaller than a cell, and larger than the map.
ROIS = [[0, 1.3, 0.7, 9.1, 6.2], [1, -3.2, 4.4, 5.3, 15.9], [1, 4.1, 4.2, 4.7, 4.6], [0, -9.3, -8.1, 30.2, 25.7]]


@pytest.fixture(
    params=[
        ("torch", "cpu"),
        pytest.param(("numba", "cpu"), marks=NO_NUMBA),
        pytest.param(("torch", "cuda"), marks=NO_CUDA),
    ],
    ids="-".join,
)
def pool(request):
    backend, device = request.param
    return lambda features, rois, *args, **kwargs: prroi_pool(
        features.to(device), rois.to(device), *args, backend=backend, **kwargs
    ).cpu()


def make_inputs(dtype=torch.float64, channels=3):
    features = torch.randn(2, channels, 6, 7, dtype=dtype, requires_grad=True)
    return features, torch.tensor(ROIS, dtype=dtype, requires_grad=True)


def integrate_numerically(features, roi, size, scale, shift, points=300):
    """Average many bilinear samples of each bin."""
    image = int(roi[0])
    x1, y1, x2, y2 = roi[1:] * scale - shift
    padded = pad(features[image : image + 1], (1, 1, 1, 1))
    ys, xs = (
        (low + (torch.arange(bins * points) + 0.5) / (bins * points) * (high - low) + 1) / (cells - 1) * 2 - 1
        for low, high, bins, cells in ((y1, y2, size[0], padded.shape[2]), (x1, x2, size[1], padded.shape[3]))
    )
    grid = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), -1)[None].double()
    return torch.nn.functional.avg_pool2d(grid_sample(padded, grid, align_corners=True), points)[0]


@pytest.mark.parametrize(
    ("values", "corner", "expected", "gradient"),
    [
        ([[1, 2], [3, 4]], 1, [1.75, 2.25, 2.75, 3.25], [2, 4, 2, 4]),
        (
            [[1, 2, 5, 6], [3, 4, 7, 8], [9, 10, 13, 14], [11, 12, 15, 16]],
            3,
            [3.75, 6.9167, 10.0833, 13.25],
            [3.3333, 6.6667, 3.3333, 6.6667],
        ),
    ],
)
def test_reference_values(pool, values, corner, expected, gradient):
    rois = torch.tensor([[0.0, 0, 0, corner, corner]], requires_grad=True)
    out = pool(torch.tensor([[values]]).float(), rois, 2, aligned=False)
    out.sum().backward()
    assert out.flatten().tolist() == pytest.approx(expected, abs=1e-4)
    assert rois.grad[0].tolist() == pytest.approx([0, *gradient], abs=1e-4)


@pytest.mark.parametrize("aligned", [True, False])
def test_matches_numerical_integral(pool, aligned):
    features, rois = make_inputs()
    expected = torch.stack([integrate_numerically(features, roi, (2, 3), 0.5, 0.5 * aligned) for roi in rois])
    torch.testing.assert_close(pool(features, rois, (2, 3), 0.5, aligned), expected, atol=2e-4, rtol=0)


def test_gradients_of_features_and_boxes(pool):
    features, rois = make_inputs()
    index = rois.detach()[:, :1]
    boxes = rois.detach()[:, 1:].requires_grad_()
    function = lambda f, b: pool(f, torch.cat([index, b], 1), (2, 3), 0.5)  # noqa: E731
    assert torch.autograd.gradcheck(function, (features, boxes), nondet_tol=1e-12)


def test_empty_rois_give_zero_feature_gradient(pool):
    features, _ = make_inputs()
    out = pool(features, torch.zeros(0, 5), 7)
    out.sum().backward()
    assert out.shape == (0, 3, 7, 7)
    assert not features.grad.any()


@pytest.mark.parametrize("box", [[2, 2, 2, 5], [3, 3, 3, 3], [5, 5, 2, 2], [40, 40, 50, 50], [-50, -50, -40, -40]])
def test_degenerate_and_outside_boxes_give_zeros(pool, box):
    features, _ = make_inputs()
    rois = torch.tensor([[0.0, *box]], requires_grad=True)
    out = pool(features, rois, 3)
    out.sum().backward()
    assert not out.any()
    assert not rois.grad.any()
    assert not features.grad.any()


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf"), 1e30])
def test_non_finite_box_does_not_affect_others(pool, value):
    features, rois = make_inputs(torch.float32)
    extreme = torch.tensor([[0, value, 1, 3, 3], [0, 1, 1, 3, value]])
    torch.testing.assert_close(pool(features, torch.cat([rois, extreme]), 2)[:4], pool(features, rois, 2))


def test_output_is_independent_of_memory_layout(pool):
    features, rois = make_inputs()
    expected = pool(features, rois, 3)
    for other in (features.contiguous(memory_format=torch.channels_last), features.repeat_interleave(2, 3)[..., ::2]):
        torch.testing.assert_close(pool(other, rois.T.contiguous().T, 3), expected)


def test_autocast_keeps_coordinates_exact(pool):
    features = torch.randn(1, 2, 4, 1100).bfloat16().requires_grad_()
    rois = torch.tensor([[0, 1025.3, 0.5, 1027.1, 3]], requires_grad=True)  # bfloat16 has steps of 8 here.
    with torch.autocast("cpu", torch.bfloat16):
        out = pool(features, rois, 2)
    out.sum().backward()
    assert torch.equal(out, pool(features.float(), rois, 2).bfloat16())
    assert (features.grad.dtype, rois.grad.dtype) == (torch.bfloat16, torch.float32)


def pool_random_pyramid(backend, device="cpu"):
    torch.manual_seed(0)
    pyramid = [
        torch.randn(2, 72, 64 // stride, 80 // stride, device=device, requires_grad=True) for stride in (2, 4, 8)
    ]
    corners = torch.rand(500, 2) * 70 - 5
    rois = torch.cat([torch.randint(2, (500, 1)), corners, corners + 1 + torch.rand(500, 2) * 40], 1).to(device)
    rois.requires_grad_()
    levels = torch.randint(2, (500,)).to(device)  # The last level stays unused.
    out = multi_level_prroi_pool(pyramid, rois, levels, 7, [1 / 2, 1 / 4, 1 / 8], backend=backend)
    return [out, *torch.autograd.grad(out, [rois, *pyramid], torch.randn(out.shape).to(device))], (
        pyramid,
        rois,
        levels,
    )


@pytest.mark.parametrize("seed", range(12))
def test_pooling_is_additive_symmetric_and_linear(pool, seed):
    torch.manual_seed(seed)
    height, width, channels, rows, columns = torch.randint(1, 9, (5,)).mul(torch.tensor([5, 5, 3, 1, 1])).tolist()
    features = torch.randn(2, channels, height, width, dtype=torch.float64)
    features = features.contiguous(memory_format=torch.channels_last) if seed % 2 else features
    corners = (torch.rand(6, 2, 2, dtype=torch.float64) * 1.6 - 0.3) * torch.tensor([width, height])
    rois = torch.cat([torch.randint(2, (6, 1)), corners.sort(1).values.flatten(1)], 1)
    fine = pool(features.requires_grad_(), rois, (2 * rows, 2 * columns))
    torch.testing.assert_close(torch.nn.functional.avg_pool2d(fine, 2), pool(features, rois, (rows, columns)))
    mirrored = torch.stack([rois[:, 0], width - rois[:, 3], rois[:, 2], width - rois[:, 1], rois[:, 4]], 1)
    torch.testing.assert_close(pool(features.flip(3), mirrored, (2 * rows, 2 * columns)).flip(3), fine)
    upstream = torch.randn_like(fine)
    (gradient,) = torch.autograd.grad(fine, features, upstream)
    torch.testing.assert_close((gradient * features).sum(), (upstream * fine).sum())


def test_boxes_pool_from_assigned_level():
    (out, *_), (pyramid, rois, levels) = pool_random_pyramid("torch")
    for level, scale in enumerate([1 / 2, 1 / 4]):
        torch.testing.assert_close(out[levels == level], PrRoIPool(7, scale)(pyramid[level], rois[levels == level]))


@NO_NUMBA
@pytest.mark.parametrize("threads", [1, 3])
def test_numba_agrees_with_torch(monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.testing.assert_close(pool_random_pyramid("numba")[0], pool_random_pyramid("torch")[0], atol=1e-3, rtol=1e-3)


@NO_CUDA
def test_mmcv_kernel_agrees_with_torch():
    if not find_spec("mmcv._ext").origin:
        pytest.skip("needs mmcv's compiled ops")
    expected = pool_random_pyramid("torch", "cuda")[0]
    actual = pool_random_pyramid("mmcv", "cuda")[0]
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(rois=torch.zeros(3, 4)), r"got \(3, 4\)"),
        (dict(rois=torch.tensor([[2.0, 0, 0, 1, 1]])), "Roi 0 has an image or level index out of range"),
        (dict(features=torch.zeros(3, 4, 4)), "must be"),
        (dict(output_size=0), "positive"),
        (dict(backend="mmcv"), "needs cuda"),
        (dict(backend="fast"), "got 'fast'"),
    ],
)
def test_invalid_input_raises(change, message):
    features, rois = make_inputs()
    with pytest.raises(ValueError, match=message):
        prroi_pool(**dict(features=features, rois=rois, output_size=2) | change)
