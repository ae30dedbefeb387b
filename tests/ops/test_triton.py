"""The Triton back end against the torch one: on CUDA if there is a GPU, and otherwise under Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from noisy_det.ops import multi_level_prroi_pool

pytest.importorskip("triton", minversion="3.5")
# The interpreter evaluates both branches of `tl.where` with NumPy.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SCALES = [1 / 2, 1 / 4, 1 / 8]
# Inside, across two borders, smaller than a cell, larger than the map, and on cell centres.
ROIS = [
    [0, 1.3, 0.7, 19.1, 12.2],
    [1, -3.2, 4.4, 5.3, 35.9],
    [1, 4.1, 4.2, 4.7, 4.6],
    [0, -9.3, -8.1, 50.2, 45.7],
    [1, 1, 3, 9, 7],
]
LEVELS = [0, 1, 0, 1, 0]  # The last level is unused.


def make_pyramid(channels=5, dtype=torch.float32, memory_format=torch.contiguous_format):
    maps = [torch.randn(2, channels, int(24 * scale), int(40 * scale)) for scale in SCALES]
    return [features.to(DEVICE, dtype, memory_format=memory_format).requires_grad_() for features in maps]


def make_rois(rows=ROIS):
    return torch.tensor(rows, dtype=torch.float32, device=DEVICE).reshape(-1, 5).requires_grad_()


def run_pooling(backend, pyramid, rois, levels=LEVELS, size=(2, 3), aligned=True):
    """Return the output, followed by the gradient of each input that requires one."""
    levels = torch.as_tensor(levels, dtype=torch.long, device=DEVICE)
    output = multi_level_prroi_pool(pyramid, rois, levels, size, SCALES[: len(pyramid)], aligned, backend)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    return [output, *torch.autograd.grad(output, [item for item in (rois, *pyramid) if item.requires_grad], upstream)]


def assert_backends_agree(*args, tolerance=1e-4, **kwargs):
    actual = run_pooling("triton", *args, **kwargs)
    expected = run_pooling("torch", *args, **kwargs)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    ("memory_format", "aligned"), [(torch.contiguous_format, True), (torch.channels_last, False)], ids=str
)
def test_output_and_gradients_match_reference(memory_format, aligned):
    assert_backends_agree(make_pyramid(memory_format=memory_format), make_rois(), aligned=aligned)


def test_multiple_channel_and_bin_blocks_match_reference():
    assert_backends_agree(make_pyramid(channels=130), make_rois(ROIS[:1]), [1], size=(9, 8))


def test_single_level_with_strided_inputs_matches_reference():
    assert_backends_agree([make_pyramid()[0][..., ::2]], make_rois().T.contiguous().T, [0] * len(ROIS))


def test_feature_and_box_gradients_are_optional():
    assert_backends_agree(make_pyramid(), make_rois().detach())
    assert_backends_agree([features.detach() for features in make_pyramid()], make_rois())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_matches_reference(dtype):
    assert_backends_agree(make_pyramid(dtype=dtype), make_rois(), tolerance=torch.finfo(dtype).eps)


def test_degenerate_and_non_finite_boxes_give_zeros():
    boxes = [[2, 2, 2, 5], [5, 5, 2, 2], [90, 90, 99, 99], [-50, -50, -40, -40], [1e30, 1, 2e30, 3]]
    boxes += [[torch.nan, 1, 3, 3], [1, 1, 3, torch.inf], [-torch.inf, 1, 3, 3]]
    for result in run_pooling("triton", make_pyramid(), make_rois([[0, *box] for box in boxes]), [0] * len(boxes)):
        assert not result.any()


def test_empty_rois_give_zero_feature_gradients():
    output, _, *grads = run_pooling("triton", make_pyramid(), make_rois([]), [])
    assert output.shape == (0, 5, 2, 3)
    assert not any(grad.any() for grad in grads)


def test_index_out_of_range_gives_nan():
    rois = make_rois([[image, 1, 1, 5, 5] for image in (-1, 2, 0, 0)])
    output, *grads = run_pooling("triton", make_pyramid(), rois, [0, 0, -1, 3])
    assert output.isnan().all()
    assert not any(grad.any() for grad in grads)


def test_float64_raises():
    with pytest.raises(ValueError, match=r"got torch\.float64"):
        run_pooling("triton", make_pyramid(dtype=torch.float64), make_rois())


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_concurrent_rois_match_reference():
    corners = torch.rand(2000, 2) * 30 - 5
    rois = torch.cat([torch.randint(2, (2000, 1)), corners, corners + 4 + torch.rand(2000, 2) * 20], 1)
    arguments = make_pyramid(channels=256), make_rois(rois.tolist()), torch.randint(3, (2000,))
    assert_backends_agree(*arguments, size=7, tolerance=1e-3)


@pytest.mark.slow
def test_kernels_compile_for_hopper(tmp_path):
    """The compiler and the interpreter cannot share a process."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, Path(__file__).with_name("compile_kernels.py")], env=environment, check=True)
    assembly = {path.stem: path.read_text() for path in tmp_path.glob("*/*.ptx")}
    assert set(assembly) == {path.stem for path in tmp_path.glob("*/*.cubin")} == {"forward_kernel", "backward_kernel"}
    assert all(".target sm_90" in text and "mma" in text for text in assembly.values())
