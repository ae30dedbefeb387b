import numpy as np
import pytest
import torch

from noisy_det.corrector.box_ops import compute_paired_iou
from noisy_det.corrector.consensus.config import CONSENSUS_CONFIG
from noisy_det.corrector.consensus.pipeline import merge_boxes, merge_classes
from noisy_det.corrector.consensus.votes import match_objects
from noisy_det.data.records import ImageBoxes

BOX = np.array([10.0, 10, 50, 50])
IMAGE_COUNT = 200


def make_image(*boxes, label=0, is_ignored=False):
    return ImageBoxes.from_rows("image", (400, 400), [(box, label, is_ignored) for box in boxes])


def match(*labellings):
    return match_objects([dict(enumerate(images)) for images in labellings], CONSENSUS_CONFIG)


def test_object_has_one_vote_per_labelling():
    objects = match([make_image(BOX + 4, BOX)], [make_image(BOX, label=1)], [make_image(BOX + 200)])
    assert objects.count_votes().tolist() == [1, 2, 1]


def test_ignored_annotation_abstains():
    objects = match([make_image(BOX)], [make_image(BOX, is_ignored=True)], [make_image()])
    assert objects.is_covered.tolist() == [[True, False, True]]


def test_reliable_labelling_outweighs_two_unreliable_ones():
    generator = np.random.default_rng(0)
    truth = generator.integers(4, size=600)
    answers = [
        np.where(generator.random(600) < error_rate, generator.integers(4, size=600), truth)
        for error_rate in (0.7, 0.7, 0.7, 0.7, 0.02)
    ]
    objects = match(*([make_image(BOX, label=label) for label in labels] for labels in answers))
    majority = (np.array(answers)[..., None] == np.arange(4)).sum(0).argmax(1)
    error_rate = (merge_classes(objects, 4).classes.argmax(1).numpy() != truth).mean()
    assert error_rate < (majority != truth).mean() / 2


def test_fusion_follows_precise_labellings():
    generator = np.random.default_rng(0)
    boxes = [BOX + generator.normal(0, deviation, (IMAGE_COUNT, 4)) for deviation in (3, 0.5, 1)]
    images = [list(map(make_image, labelling)) for labelling in boxes]
    fused = merge_boxes(images[0], match(*images), 1).geometry.boxes.numpy()
    assert np.abs(fused - BOX).mean() < np.abs(np.mean(boxes, 0) - BOX).mean() * 0.6


@pytest.mark.parametrize("has_object", [True, False])
def test_appearance_decides_presence_between_two_labellings(has_object):
    """A box's embedding is its IoU with the nearest true object."""
    disputed_box = BOX + 200
    true_boxes = torch.as_tensor(np.array([BOX, disputed_box] if has_object else [BOX]))
    first = [make_image(BOX)] * IMAGE_COUNT
    second = [make_image(BOX, disputed_box)] * 20 + first[20:]

    def embed(boxes):
        iou = compute_paired_iou(boxes.boxes[:, None], true_boxes).amax(1, keepdim=True).float()
        return iou + 0.1 * torch.randn(len(iou), 4)

    torch.manual_seed(0)
    consensus = merge_boxes(first, match(first, second), 1, embed, torch.ones(IMAGE_COUNT, dtype=torch.bool))
    assert (consensus.presence[consensus.disagreements.presence] > 0.5).tolist() == [has_object] * 20
