import pytest
import torch
from mmengine.runner import CheckpointLoader
from safetensors.torch import load_file, save_file

from noisy_det.features.cache import flush_cache_writes
from noisy_det.plugins.detection import weights
from noisy_det.plugins.detection.frozen_vit import FrozenViT


@pytest.fixture
def backbone(vit_weights, tmp_path):
    settings = dict(model_name="vit_small_patch14_dinov2.lvd142m", checkpoint=str(vit_weights), cache_dir=str(tmp_path))
    return lambda **changes: FrozenViT(**settings | changes)


def make_image(height=28, width=40):
    return torch.randint(256, (3, height, width), dtype=torch.uint8)


def test_cache_hit_does_not_load_network(backbone):
    images = [make_image(), make_image(42, 14)]
    second = backbone()
    (expected,) = backbone()(images)
    assert expected.shape == (2, 768, 3, 3)
    assert torch.equal(second(images)[0], expected)
    assert "network" not in vars(second.frozen)
    assert torch.equal(backbone(cache=False)(images[:1])[0], expected[:1, :, :2])
    assert not second.state_dict()


def test_cache_key_covers_image_and_extractor(backbone, vit_weights, tmp_path):
    first = make_image()
    other_weights = tmp_path / "other.weights.safetensors"
    changed = first.clone()
    changed[0, 0, 0] ^= 1
    save_file({name: tensor * 2 for name, tensor in load_file(vit_weights).items()}, other_weights)
    backbone()([first, first.clone(), changed, first.view(3, 40, 28)])
    backbone(blocks=[0, 1])([first])
    backbone(checkpoint=str(other_weights))([first])
    flush_cache_writes()
    assert len(list(tmp_path.glob("features-*/*/*"))) == 5


def test_truncated_cache_entry_is_rebuilt(backbone, tmp_path):
    images = [make_image()]
    expected = backbone()(images)[0]
    flush_cache_writes()
    (entry,) = tmp_path.rglob("*.safetensors")
    content = entry.read_bytes()
    entry.write_bytes(content[:-100])
    assert torch.equal(backbone()(images)[0], expected)
    flush_cache_writes()
    assert entry.read_bytes() == content


def test_cache_miss_preserves_rng_state(backbone):
    images = [make_image()]
    state = torch.get_rng_state()
    backbone()(images)
    assert torch.equal(torch.get_rng_state(), state)


def test_hub_and_safetensors_checkpoint_schemes(tmp_path, monkeypatch):
    (tmp_path / "owner/net").mkdir(parents=True)
    save_file({"weight": torch.ones(2)}, tmp_path / "owner/net/model.safetensors")
    monkeypatch.setattr(weights, "hf_hub_download", lambda repo, name: tmp_path / repo / name)
    for name in ("hf-hub://owner/net", f"safetensors://{tmp_path}/owner/net/model.safetensors"):
        assert CheckpointLoader.load_checkpoint(name)["weight"].tolist() == [1, 1]
