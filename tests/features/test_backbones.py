import cv2
import mmcv
import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from noisy_det.corrector.boxes.networks.config import FeatureConfig
from noisy_det.corrector.boxes.networks.tiles import ImageTiles
from noisy_det.data.records import ImageBoxes
from noisy_det.features.backbone import Backbone, Features, Spec
from noisy_det.features.cache import FeatureCache
from noisy_det.features.maps import choose_resolution
from noisy_det.features.networks import load_backbone
from noisy_det.features.pyramid import Pyramid
from noisy_det.features.resize import compute_resized_size, resize_image
from noisy_det.utils.devices import choose_device
from noisy_det.utils.errors import UsageError
from noisy_det.utils.progress import hide_progress

SMALL_VIT = dict(embed_dim=24, depth=4, num_heads=2)
MODULES = {
    "patch 14": (lambda: timm.create_model("vit_small_patch14_dinov2", img_size=56, **SMALL_VIT), 14, 48),
    "patch 16": (lambda: timm.create_model("vit_tiny_patch16_224", **SMALL_VIT), 16, 48),
    "ConvNet": (lambda: timm.create_model("convnext_atto", dims=(4, 4, 8, 16)), 16, 24),
    "plain": (lambda: nn.Conv2d(3, 5, 8, 8), 8, 5),
}


def draw_images(count=2, height=50, width=90):
    return torch.randint(256, (count, 3, height, width), dtype=torch.uint8)


def test_resize_equals_opencv():
    rng = np.random.default_rng(0)
    for height, width, *size in [(64, 64, 32, 32), (1, 9, 4, 3), (5, 5, 5, 5), *rng.integers(1, 200, (40, 4)).tolist()]:
        pixels = rng.integers(0, 256, (height, width, 3), np.uint8)
        assert np.array_equal(resize_image(pixels, size), cv2.resize(pixels, size))
        assert compute_resized_size((width, height), 448) == mmcv.rescale_size((width, height), (448, 448))


@pytest.mark.parametrize("name", MODULES)
def test_backbone_spec_matches_features_and_tiles(name):
    build, stride, width = MODULES[name]
    module = build()
    backbone = load_backbone(module, "cpu")
    batch = draw_images()
    assert (backbone.stride, backbone.width) == (stride, width)
    output = backbone.extract_features(batch)
    assert output.maps.shape == (2, -(-50 // stride), -(-90 // stride), width)
    torch.testing.assert_close(backbone.load_maps([batch[1]])[0].float(), output.maps[1], atol=0.1, rtol=0.05)
    torch.testing.assert_close(backbone.embed(batch), output.embeddings)
    assert backbone.extract_features(batch, [0]).maps.shape[-1] <= width
    assert module.training and all(parameter.requires_grad for parameter in module.parameters())

    pixels = [np.zeros((*size[::-1], 3), np.uint8) for size in ((200, 100), (8000, 8))]
    records = [ImageBoxes.from_rows("a", array.shape[1::-1], [], pixels=array) for array in pixels]
    (pyramid := Pyramid(records, backbone, 224)).fit_projection([0, 1], hide_progress)
    tiles = ImageTiles(pyramid, [0, 1], FeatureConfig())
    assert (tiles.scale[0] * 200).tolist() == pytest.approx([tiles.load_features([0]).shape[2]] * 4)
    assert tiles.load_features([1]).shape[1:3] == (1, 224 // stride)


def test_transformer_uses_its_rgb_normalization():
    module = MODULES["patch 16"][0]().eval()
    batch = draw_images(1, 224, 224)
    batch[:, 0] = 255
    tokens = module.forward_features(batch / 127.5 - 1)
    expected = torch.stack([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    torch.testing.assert_close(load_backbone(module, "cpu").embed(batch), expected, atol=0.05, rtol=0.05)


def test_weights_file_needs_model_name(tmp_path):
    module = timm.create_model("resnet10t")
    batch = draw_images()
    save_file(module.state_dict(), file := tmp_path / "weights.safetensors")
    named = load_backbone(f"resnet10t={file}")
    given = load_backbone(module)
    assert torch.equal(named.extract_features(batch).maps, given.extract_features(batch).maps)
    assert load_backbone("resnet10t").spec == named.spec
    with pytest.raises(UsageError, match="NAME=FILE"):
        load_backbone(file)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), r"it gives \[\(1, 3\)\]"),
        (nn.AdaptiveAvgPool2d(7), "fixed stride"),
        (nn.AvgPool2d(56), "too coarse"),
        (nn.Conv2d(1, 4, 8, 8), "cannot serve"),
        ("no_such_model", "neither a file nor a timm name"),
        ("some/directory", "neither a file nor a timm name"),
        ("absent.safetensors", "does not exist"),
        (3, "not a int"),
    ],
)
def test_unsuitable_backbone_is_rejected(given, message):
    with pytest.raises(UsageError, match=message):
        load_backbone(given)


@pytest.mark.parametrize(("gpus", "mps", "default"), [(2, True, "cuda"), (0, True, "mps"), (0, False, "cpu")])
def test_choose_device_prefers_accelerator_and_rejects_absent(monkeypatch, gpus, mps, default):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert (choose_device().type, choose_device("cpu").type) == (default, "cpu")
    for absent in (f"cuda:{gpus}", "gpu", "cuda:x"):
        with pytest.raises(UsageError, match="There is no device"):
            choose_device(absent)


def test_uncached_images_are_batched_by_shape(tmp_path):
    batches = []

    class Counting(Backbone):
        spec = Spec(1, 3)
        cache = FeatureCache(tmp_path, "counting")

        def extract_features(self, images, blocks=None):
            batches.append(len(images))
            return Features(images.float().permute(0, 2, 3, 1), torch.empty(0))

    backbone = Counting()
    given = [draw_images(1, side, 8)[0] for side in (4, 6, 4, 4, 6)]
    backbone.load_maps([given[2]])
    for _ in range(2):
        for image, features in zip(given, backbone.load_maps(given), strict=True):
            assert torch.equal(features, image.permute(1, 2, 0).bfloat16())
    assert batches == [1, 2, 2]


@pytest.mark.parametrize(
    ("size", "side", "expected"), [(2000, 400, 448), (2000, 100, 672), (2000, 20, 896), (300, 5, 448)]
)
def test_resolution_rises_for_small_objects(size, side, expected):
    image = ImageBoxes.from_rows("a", (size, size), [((0, 0, side, side), 0, False)])
    assert choose_resolution([image], 14) == expected
