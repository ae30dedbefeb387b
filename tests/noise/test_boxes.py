import numpy as np
import pytest
import torch
from torchvision.ops import box_iou

from noisy_det.data.records import ImageBoxes
from noisy_det.noise import BoxNoise
from noisy_det.utils.errors import UsageError

BOX = [400, 400, 500, 600]


def create_images(count=200, box=BOX):
    """Five ordinary objects of classes 0 to 4 in each image, and a difficult one."""
    rows = [(box, label, False) for label in range(5)] + [(box, 0, True)]
    return [ImageBoxes.from_rows(f"image{index}", (1000, 1000), rows) for index in range(count)]


def stack_field(edits, field):
    return np.stack([getattr(edit, field) for edit in edits])


def test_label_noise_is_exact_and_uniform():
    labels = stack_field(BoxNoise(label_noise=0.4).apply(create_images(2000), 5), "labels")
    assert (labels[:, :5] != np.arange(5)).sum() == 4000
    assert np.bincount(labels[:, 2]) / 2000 == pytest.approx([0.1, 0.1, 0.6, 0.1, 0.1], abs=0.03)


def test_corner_noise_range_and_mean_iou():
    boxes = stack_field(BoxNoise(box_noise=0.4).apply(create_images(), 5), "boxes")[:, :5].reshape(-1, 4)
    assert np.abs(boxes - BOX).max(0) == pytest.approx([40, 80, 40, 80], rel=0.01)
    assert box_iou(torch.tensor(boxes), torch.tensor([BOX])).mean().item() == pytest.approx(0.47, abs=0.015)


def test_centre_and_size_noise():
    boxes = stack_field(BoxNoise(box_noise=0.4, box_model="centre_size").apply(create_images(), 5), "boxes")[
        :, :5
    ].reshape(-1, 4)
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    sides = boxes[:, 2:] - boxes[:, :2]
    assert np.abs(centres - [450, 500]).max(0) == pytest.approx([40, 80], rel=0.01)
    assert np.abs(sides - [100, 200]).max(0) == pytest.approx([40, 80], rel=0.01)


def test_difficult_objects_are_untouched():
    for edit in BoxNoise(1, 0.4, missing=1).apply(create_images(5), 5):
        assert (edit.boxes.tolist(), edit.labels.tolist(), edit.source.tolist()) == ([BOX], [0], [5])


def test_missing_and_spurious_counts_are_exact():
    source = np.concatenate([edit.source for edit in BoxNoise(missing=0.1, spurious=0.25).apply(create_images(), 5)])
    assert ((source >= 0).sum(), (source < 0).sum()) == (1200 - 100, 250)


def test_label_noise_stays_within_similar_groups():
    labels = stack_field(BoxNoise(label_noise=0.3, similar=[[0, 1], [2, 3]]).apply(create_images(), 5), "labels")[:, :5]
    assert [set(column) for column in labels.T] == [{0, 1}, {0, 1}, {2, 3}, {2, 3}, {4}]
    assert (labels != np.arange(5)).sum() == 300


@pytest.mark.parametrize("box", [[0, 0, 1, 1], [999, 999, 1000, 1000], [0, 0, 1000, 1000], [5, 5, 5, 5]])
def test_boxes_stay_ordered_and_inside(box):
    for edit in BoxNoise(box_noise=1, spurious=0.5).apply(create_images(50, box), 5):
        boxes = edit.boxes[edit.source != 5]
        assert ((boxes >= 0) & (boxes <= 1000)).all()
        assert (boxes[:, 2:] - boxes[:, :2] > 0.999).all()


def test_noise_depends_only_on_seed_and_image_name():
    first = BoxNoise(0.4, 0.4).apply(create_images(), 5)
    for field in ("boxes", "labels"):
        assert (
            stack_field(BoxNoise(0.4, 0.4).apply(create_images()[::-1], 5)[::-1], field) == stack_field(first, field)
        ).all()
        assert (
            stack_field(BoxNoise(0.4, 0.4, seed=1).apply(create_images(), 5), field) != stack_field(first, field)
        ).any()
    assert (stack_field(BoxNoise(0, 0.4).apply(create_images(), 5), "boxes") == stack_field(first, "boxes")).all()


def test_box_noise_rejects_impossible_rates():
    with pytest.raises(UsageError, match=r"such as 0\.4 for 40%; got 40"):
        BoxNoise(label_noise=40)
    with pytest.raises(UsageError, match="only 400 have another class"):
        BoxNoise(label_noise=0.5, similar=[[0, 1]]).apply(create_images(), 5)
