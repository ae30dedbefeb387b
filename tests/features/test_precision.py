import pytest
import timm
import torch
from torch.nn.functional import scaled_dot_product_attention

from noisy_det.features import precision
from noisy_det.features.networks import load_backbone

CPU = torch.device("cpu")


@pytest.mark.parametrize("max_scores", [1, 20, 80, 1000])
def test_unfused_attention_equals_torch(monkeypatch, max_scores):
    monkeypatch.setattr(precision, "MAX_ATTENTION_SCORES", max_scores)
    inputs = torch.randn(2, 3, 5, 4), torch.randn(2, 3, 7, 4), torch.randn(2, 3, 7, 6)
    torch.testing.assert_close(precision.compute_unfused_attention(*inputs), scaled_dot_product_attention(*inputs))


def test_unfused_attention_is_accurate_with_offset_keys():
    torch.manual_seed(0)
    inputs = [(torch.randn(1, 2, 50, 16) + shift).bfloat16() for shift in (2, 20, 0)]
    exact = scaled_dot_product_attention(*(tensor.float() for tensor in inputs))
    assert (precision.compute_unfused_attention(*inputs) - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("settings", [{"is_causal": True}, {"scale": 3.0}, {"attn_mask": torch.eye(5).bool()}])
def test_non_default_attention_is_unchanged(settings):
    inputs = torch.randn(3, 1, 2, 5, 4)
    expected = scaled_dot_product_attention(*inputs, **settings)
    with precision._UnfusedAttention():
        assert torch.equal(scaled_dot_product_attention(*inputs, **settings), expected)


def test_half_precision_matches_float32_and_keeps_weights(monkeypatch):
    module = timm.create_model("vit_tiny_patch16_224", embed_dim=24, depth=2, num_heads=2)
    images = torch.randint(256, (2, 3, 48, 64), dtype=torch.uint8)
    maps = []
    for dtype in (None, torch.bfloat16):
        monkeypatch.setattr(precision, "get_half_dtype", lambda _, dtype=dtype: dtype)
        backbone = load_backbone(module, CPU)
        maps.append(backbone.extract_features(images).maps)
        assert {tensor.dtype for tensor in backbone.network.parameters()} == {torch.float32}
    assert 0 < (maps[1] - maps[0]).norm() < 0.02 * maps[0].norm()


@pytest.mark.parametrize(("generation", "dtype"), [(7, torch.float16), (8, torch.bfloat16)])
def test_gpu_gets_native_half_dtype(monkeypatch, generation, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (generation, 0))
    assert precision.get_half_dtype.__wrapped__(torch.device("cuda")) == dtype
    assert precision.get_half_dtype(torch.device("mps")) is None
