import numpy as np
import torch
from counting import Counting
from PIL import Image

from noisy_det.features import resize
from noisy_det.features.embeddings import extract_image_descriptors
from noisy_det.features.networks import TimmBackbone


def test_small_images_are_enlarged_and_cached(vit_weights, tmp_path, monkeypatch):
    backbone = TimmBackbone(checkpoint=str(vit_weights), cache_dir=str(tmp_path))
    input_shapes = []
    monkeypatch.setattr(
        backbone, "embed", lambda batch: input_shapes.append(batch.shape) or torch.randn(len(batch), 2, 4)
    )
    images = np.random.default_rng(0).integers(256, size=(3, 32, 20, 3), dtype=np.uint8)
    first, again = (extract_image_descriptors(images.__getitem__, 3, backbone) for _ in range(2))
    assert input_shapes == [(3, 3, 224, 224)] and torch.equal(first.embeddings, again.embeddings)
    images[2, 0, 0] += 99
    assert not torch.equal(extract_image_descriptors(images.__getitem__, 3, backbone).embeddings, first.embeddings)


def test_adding_one_image_embeds_one_image(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(41, 20, 20, 3), dtype=np.uint8)
    before = extract_image_descriptors(images[1:].__getitem__, 40, Counting(tmp_path), 28)
    backbone = Counting(tmp_path)
    after = extract_image_descriptors(images.__getitem__, 41, backbone, 28)
    assert backbone.image_count == 1 and torch.equal(after.embeddings[1:], before.embeddings)


def test_three_lobe_enlargement_matches_pillow(monkeypatch):
    monkeypatch.setattr(resize, "LANCZOS_LOBES", 3)
    monkeypatch.setattr(resize, "_compute_lanczos_weights", resize._compute_lanczos_weights.__wrapped__)
    pixels = np.random.default_rng(0).integers(80, 170, (13, 22, 3), np.uint8)
    expected = np.array(Image.fromarray(pixels).resize((70, 70), Image.Resampling.LANCZOS), int)
    assert np.abs(resize.enlarge_image(pixels, 70).transpose(1, 2, 0) - expected).max() <= 1
