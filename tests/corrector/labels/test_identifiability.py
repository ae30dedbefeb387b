import numpy as np
import pytest
import torch
from PIL import Image

from noisy_det import Dataset, find
from noisy_det.corrector.labels.model import fit_label_model
from noisy_det.demo.review import PixelPatches


def make_camera_set(camera_count=2, class_count=2, minority_rate=0.1, row_count=600, deviation=1.0):
    """Return features that encode only the camera, and labels that mostly follow it."""
    cameras = torch.arange(row_count) % camera_count
    offsets = torch.randint(1, class_count, (row_count,)) * (torch.rand(row_count) < minority_rate)
    features = torch.randn(camera_count, 32)[cameras] + deviation * torch.randn(row_count, 32)
    return features, (cameras + offsets) % class_count


def find_in_embeddings(features, labels, **settings):
    return find(Dataset.from_arrays(None, labels.numpy(), embeddings=features.numpy()), **settings)


def get_edited_labels(audit):
    return torch.tensor([int(audit.dataset.classes[edit.labels[0]]) for edit in audit.edits()])


@pytest.mark.parametrize(
    ("camera_count", "class_count", "minority_rate", "deviation"),
    [(2, 2, 0.1, 1), (2, 2, 0.03, 1), (2, 2, 0.1, 2), (3, 3, 0.2, 1), (4, 4, 0.1, 1), (8, 2, 0.25, 1), (2, 7, 0.1, 1)],
)
def test_camera_clusters_give_only_suggestions(camera_count, class_count, minority_rate, deviation, caplog):
    features, labels = make_camera_set(camera_count, class_count, minority_rate, deviation=deviation)
    audit = find_in_embeddings(features, labels)
    assert torch.equal(get_edited_labels(audit), labels)
    assert audit.findings
    assert "nuisance variable" in caplog.text


def test_clean_clusters_give_no_warning(caplog):
    find_in_embeddings(*make_camera_set(minority_rate=0))
    assert "suggested" not in caplog.text


def test_trusted_labels_reject_nuisance_hypothesis():
    features, labels = make_camera_set(minority_rate=0.2)
    trusted = torch.arange(600) < 60
    assert fit_label_model(features, labels, 2, trusted)[0].constraints.is_confounded
    labels[:60] = torch.arange(60) % 2
    assert not fit_label_model(features, labels, 2, trusted)[0].constraints.is_confounded


def test_errors_on_hard_examples_reject_nuisance_hypothesis():
    truth = torch.arange(3000) % 2
    features = torch.randn(3000, 16)
    distance = 3 + features[:, 0]
    features[:, 0] = distance * (2 * truth - 1)
    labels = truth ^ (torch.rand(3000) < (1.5 - 1.3 * distance).sigmoid())
    _, estimates = fit_label_model(features, labels, 2)
    assert (estimates.posterior.argmax(1) != labels).sum() > 100
    assert not estimates.is_review_only.any()


@pytest.mark.parametrize("images_mix_clusters", [False, True])
def test_boxes_of_one_image_share_the_camera(images_mix_clusters):
    features, labels = make_camera_set()
    rows = torch.arange(600)
    image_indices = torch.randint(100, (600,)) if images_mix_clusters else rows // 12 * 2 + rows % 2
    _, estimates = fit_label_model(features, labels, 2, image_indices=image_indices)
    assert estimates.is_review_only.any() != images_mix_clusters


@pytest.mark.parametrize("is_colour_cast", [False, True])
def test_colour_cast_is_nuisance_and_object_colour_is_not(is_colour_cast):
    groups = np.arange(120) % 2
    labels = groups ^ (np.arange(120) < 12)
    textures = np.random.default_rng(0).integers(90, size=(120, 6, 6, 3), dtype=np.uint8)
    images = np.stack([Image.fromarray(texture).resize((36, 36), Image.Resampling.BICUBIC) for texture in textures])
    area = slice(None) if is_colour_cast else slice(10, 26)
    images[:, area, area] += (140 * np.eye(3)[groups, None, None]).astype(np.uint8)
    audit = find(Dataset.from_arrays(images, labels), backbone=PixelPatches(), resolution=56)
    assert get_edited_labels(audit).tolist() == list(labels if is_colour_cast else groups)
    assert len(audit.findings) >= 12


@pytest.mark.parametrize(
    ("child_count", "parent_rate", "has_exclusive_child"),
    [(6, 0.7, False), (6, 0.3, False), (2, 0.8, False), (3, 0.7, True)],
)
def test_parent_class_gives_only_suggestions(child_count, parent_rate, has_exclusive_child, caplog):
    truth = torch.arange(1500) % 10
    features = torch.randn(10, 32)[truth] + torch.randn(1500, 32)
    is_coarse = (truth < child_count) & (torch.rand(1500) < parent_rate) | (truth == child_count) & has_exclusive_child
    labels = torch.where(is_coarse, 10, truth)
    audit = find_in_embeddings(features, labels)
    assert torch.equal(get_edited_labels(audit), labels)
    assert "'10' may be only suggested" in caplog.text


@pytest.mark.parametrize("rate", [0.1, 0.4])
def test_symmetric_noise_in_many_classes_is_applied(rate):
    _, estimates = fit_label_model(*make_camera_set(8, 8, rate, 1200), 8)
    assert not estimates.is_review_only.any()
