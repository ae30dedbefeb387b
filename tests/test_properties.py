"""What must hold for any input, on seeded random ones. The op and the box formats have theirs beside their tests."""

import numpy as np
import pytest
import torch

from noisy_det.corrector.boxes.networks.config import FeatureConfig
from noisy_det.corrector.boxes.networks.tiles import ImageTiles
from noisy_det.corrector.structures import Boxes
from noisy_det.data.records import ImageBoxes, concatenate_annotations
from noisy_det.demo.review import PixelPatches
from noisy_det.features.pyramid import Pyramid
from noisy_det.noise import BoxNoise
from noisy_det.noise import labels as label_noise

pytestmark = pytest.mark.parametrize("seed", range(8))


def draw_images(rng, count, min_scale=0.0):
    images = []
    for index in range(count):
        size = rng.integers(100, 300, 2)
        sides = np.maximum(size * rng.uniform(min_scale, 1, (rng.integers(5), 2)), 1)
        corners = (size - sides) * rng.choice([0, 0.37, 1], sides.shape)
        rows = [(box, rng.integers(3), False) for box in np.hstack([corners, corners + sides])]
        images.append(ImageBoxes.from_rows(str(index), size, rows))
    return images


def test_box_noise_gives_valid_boxes_and_exact_counts(seed):
    rng = np.random.default_rng(seed)
    images = draw_images(rng, 30)
    rates = rng.random(4).tolist()
    noise = BoxNoise(*rates, box_model=("corners", "centre_size")[seed % 2], seed=seed)
    edits = noise.apply(images, 3)
    total = sum(len(image.labels) for image in images)
    for image, (boxes, *_) in zip(images, edits, strict=True):
        assert (
            (boxes[:, 2:] > boxes[:, :2]).all()
            and (boxes >= 0).all()
            and (boxes[:, 2:] <= np.add(image.size, 1e-9)).all()
        )
    sources = np.concatenate([edit.source for edit in edits])
    assert (total - (sources >= 0).sum(), (sources < 0).sum()) == (round(rates[2] * total), round(rates[3] * total))


def test_label_noise_changes_exact_fraction(seed):
    rng = np.random.default_rng(seed)
    classes = int(rng.integers(2, 30))
    rate = rng.random()
    truth = rng.integers(classes, size=rng.integers(1, 300))
    scores = rng.random((len(truth), classes))
    for noisy in (
        label_noise.add_symmetric_noise(truth, classes, rate, rng),
        label_noise.add_instance_dependent_noise(truth, scores, rate),
    ):
        assert (noisy != truth).sum() == round(rate * len(truth)) and set(noisy) <= set(range(classes))


def test_tile_coordinates_round_trip(seed):
    rng = np.random.default_rng(seed)
    images = draw_images(rng, 30, min_scale=0.3)
    images = [
        image._replace(pixels=np.zeros((int(image.size[1]), int(image.size[0]), 3), np.uint8)) for image in images
    ]
    tiles = ImageTiles(Pyramid(images, PixelPatches(), int(rng.integers(200, 500))), range(30), FeatureConfig())
    image, boxes, labels = map(torch.as_tensor, concatenate_annotations(images))
    assigned, rows = tiles.assign_boxes(Boxes(image, boxes.float(), labels))
    assert sorted(rows.tolist()) == list(range(len(boxes)))
    assert tiles.convert_to_pixels(assigned.tile, assigned.boxes).numpy() == pytest.approx(
        boxes[rows].numpy(), abs=1e-3
    )
