"""Boxes without pixels, and sources that know the truth, for testing the evidence stage without a network."""

import numpy as np
import torch

from noisy_det.corrector.evidence.pipeline import weigh_evidence
from noisy_det.corrector.evidence.sources.base import Detections, EvidenceSource
from noisy_det.data.records import ImageBoxes
from noisy_det.data.results.estimates import Estimates

OBJECT_COUNT = 6


def make_truth(image_count=60, seed=0):
    """Each image has a row of six objects, of classes 0 and 1 in turn, with sides from 20 to 80 pixels."""
    rng = np.random.default_rng(seed)
    images = []
    for index in range(image_count):
        sides = rng.uniform(20, 80, OBJECT_COUNT)
        rows = [((150 * k + 30, 40, 150 * k + 30 + side, 40 + side), k % 2, False) for k, side in enumerate(sides)]
        images.append(ImageBoxes.from_rows(f"image{index}", (900, 200), rows))
    return images


def scale_boxes(boxes, factor):
    centres = np.tile((boxes[:, :2] + boxes[:, 2:]) / 2, 2)
    return centres + (boxes - centres) * np.reshape(factor, (-1, 1))


def select_annotations(image, is_kept):
    return image._replace(**{name: getattr(image, name)[is_kept] for name in ("boxes", "labels", "is_ignored")})


class NoisySource(EvidenceSource):
    """Detects the objects of ``images`` with a little noise, under class indices of its own."""

    name = "detector"

    def __init__(self, images, is_costly=False, noise=0.02, false_positive_count=0):
        self.images = images
        self.is_costly = is_costly
        self.noise = noise
        self.false_positive_count = false_positive_count
        self.calls = []

    def detect(self, index, image, prompts):
        self.calls.append(index)
        rng = np.random.default_rng(index)
        boxes = self.images[index].boxes
        boxes = boxes + rng.normal(0, self.noise, boxes.shape) * np.tile(boxes[:, 2:] - boxes[:, :2], 2)
        rows = np.column_stack([boxes, rng.uniform(0.9, 0.99, len(boxes)), 7 - self.images[index].labels])
        corners = np.tile(rng.uniform([0, 130], [800, 150], (self.false_positive_count, 2)), 2) + np.array(
            [0, 0, 40, 40]
        )
        scores = rng.beta(5, 3, len(corners))
        rows = np.vstack([rows, np.column_stack([corners, scores, np.full(len(corners), 7)])])
        return Detections.from_rows(index, torch.tensor(rows).float())


def embed_by_column(boxes):
    """The class of an object follows from its column."""
    is_odd = (boxes.boxes[:, 0] // 150 % 2).long()
    return torch.eye(4)[is_odd] + 0.05 * torch.randn(len(is_odd), 4, generator=torch.Generator().manual_seed(0))


def make_judged_estimates(images):
    """The estimates of a corrector that has scored every annotation and doubts none."""
    estimates = Estimates.unjudged(images)
    estimates.judged[:] = True
    return estimates


def weigh(images, *sources, estimates=None, **options):
    return weigh_evidence(images, estimates or make_judged_estimates(images), sources, embed_by_column, **options)
