"""An accelerator is kept busy only if operator calls and host synchronisations are per batch, not per image."""

import numpy as np
import pytest
import timm
import torch
from counting import OperatorCounter

from noisy_det.data.records import ImageBoxes
from noisy_det.features.embeddings import extract_image_descriptors
from noisy_det.features.networks import ModuleBackbone
from noisy_det.features.pyramid import Pyramid
from noisy_det.utils.progress import hide_progress

IMAGE_COUNT = 16
PIXELS = np.random.default_rng(0).integers(256, size=(IMAGE_COUNT, 48, 64, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def backbone():
    """It has the default backbone's depth, and so its operator calls."""
    network = timm.create_model("vit_small_patch14_dinov2", img_size=56, embed_dim=24, dynamic_img_size=True)
    backbone = ModuleBackbone(network)
    backbone.extract_maps([torch.zeros(3, 56, 56, dtype=torch.uint8)])
    return backbone


def count_calls(work):
    """Return the counters of ``work`` for one image and for all."""
    work(1)
    counters = OperatorCounter(), OperatorCounter()
    for counter, image_count in zip(counters, (1, IMAGE_COUNT), strict=True):
        with counter:
            work(image_count)
    return counters


def test_counter_detects_synchronisation():
    values = torch.arange(4)
    with OperatorCounter() as counter:
        values + 1
    assert (counter.operator_count, counter.sync_count) == (1, 0)
    with OperatorCounter() as counter:
        values[values > 1].unique().sum().item()
        values.cpu()
        values.tolist()
    assert counter.sync_count == 5


def test_pyramid_batch_costs_a_tenth_of_the_calls_and_one_synchronisation(backbone):
    images = [ImageBoxes.from_rows("a", (64, 48), [((0, 0, 40, 40), 0, False)], pixels=pixels) for pixels in PIXELS]
    pyramid = Pyramid(images, backbone, 56)
    pyramid.fit_projection([0], hide_progress)

    def sample_images(image_count):
        indices = torch.arange(image_count)
        for batch in pyramid.iterate_batches(pyramid.split_batches(range(image_count))):
            levels = pyramid.choose_levels(indices, torch.full((image_count,), 40.0))
            pyramid.sample_features(indices, levels, torch.ones(image_count, 9, 2))
            pyramid.sample_pixels(indices, *torch.ones(2, image_count, 3))
            for index in batch:
                pyramid.evict_image(index)

    single, batched = count_calls(sample_images)
    assert batched.operator_count / IMAGE_COUNT < single.operator_count / 10
    assert batched.sync_count == 1


def test_embedding_batch_costs_a_tenth_of_the_calls_and_no_extra_synchronisation(backbone):
    single, batched = count_calls(lambda count: extract_image_descriptors(PIXELS.__getitem__, count, backbone, 56))
    assert batched.operator_count / IMAGE_COUNT < single.operator_count / 10
    assert batched.sync_count == single.sync_count <= 1
