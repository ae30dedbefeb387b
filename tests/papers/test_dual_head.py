import pytest
import torch

from noisy_det.papers import dual_head
from noisy_det.papers.batch import Annotations, HeadOutputs


def make_annotations(boxes, labels, extent=(800, 600)):
    count = len(boxes)
    return Annotations(
        boxes=torch.tensor(boxes).float(),
        probs=torch.eye(2)[labels],
        image=torch.zeros(count, dtype=torch.long),
        extent=torch.tensor([extent] * count).float(),
        kept=torch.ones(count, dtype=torch.bool),
    )


class FakeJudge:
    """Heads whose probabilities ``(H, N, 3)`` are a given function of the boxes, and whose offsets are pixels."""

    def __init__(self, probs, offsets=None):
        self.probs = probs
        self.offsets = offsets

    def __call__(self, boxes, image):
        return HeadOutputs(self.probs(boxes).log(), self.offsets)

    def decode(self, boxes, offsets):
        return boxes + offsets


def test_discrepancy_and_objective():
    probs = torch.tensor([[[0.6, 0.1, 0.3]], [[0.2, 0.3, 0.5]]])
    assert dual_head.compute_discrepancy(probs).item() == pytest.approx(0.4**2 + 0.2**2 + 0.2**2)
    assert dual_head.compute_box_objective(probs, 0.1).item() == pytest.approx(0.24 + 0.1 * 0.8)
    assert dual_head.compute_box_objective(probs, 0.1, discrepancy_weight=0).item() == pytest.approx(0.08)


def test_sharpening():
    probs = torch.tensor([[0.75, 0.25, 0.0]])
    assert dual_head.sharpen_probs(probs, 0.5)[0].tolist() == pytest.approx([0.9, 0.1, 0])
    assert dual_head.sharpen_probs(probs, 1)[0].tolist() == pytest.approx([0.75, 0.25, 0])
    assert dual_head.sharpen_probs(probs, 0.001)[0].tolist() == [1, 0, 0]


@pytest.mark.parametrize(("extent", "step"), [((800, 600), 1.0), ((400, 300), 0.25)])
def test_box_step_scales_with_gradient_and_image_area(extent, step):
    def probs(boxes):
        first = boxes[:, 0] / 100
        second = torch.full((1,), 0.2)
        return torch.stack([torch.stack([0.9 - bg, torch.full((1,), 0.1), bg], 1) for bg in (first, second)])

    # With x1 = 50, L = 2 (x1 / 100 - 0.2)^2 + 0.1 (x1 / 100 + 0.2) has the slope 0.012 + 0.001.
    given = make_annotations([[50, 10, 90, 60]], [0], extent)
    result = dual_head.correct_boxes(given, FakeJudge(probs), 200, 0.1, 1, 0.9, 1)
    assert result.boxes[0].tolist() == pytest.approx([50 - step * 200 * 0.013, 10, 90, 60])
    assert result.discrepancy.item() == pytest.approx(0.18)
    assert not result.boxes.requires_grad
    assert given.boxes[0, 0] == 50


@pytest.mark.parametrize("scale", [1, 8])
def test_box_unit_step_is_scale_invariant(scale):
    def probs(boxes):
        background = boxes[:, 0] / (100 * scale)
        return torch.stack([0.9 - background, torch.full((1,), 0.1), background], 1).expand(2, 1, 3)

    given = make_annotations([[50 * scale, 10 * scale, 90 * scale, 60 * scale]], [0])
    result = dual_head.correct_boxes(given, FakeJudge(probs), 1, 0.1, 0, 1, 1, "box")
    assert (result.boxes[0] / scale).tolist() == pytest.approx([50 - 40**2 * 0.002, 10, 90, 60])


def test_rejection_requires_both_heads():
    background = torch.tensor([[0.95, 0.95, 0.5], [0.91, 0.89, 0.5]])
    judge = FakeJudge(lambda _: torch.stack([(1 - background) / 2, (1 - background) / 2, background], 2))
    result = dual_head.correct_boxes(make_annotations([[0, 0, 9, 9]] * 3, [0] * 3), judge, 0, 0.1, 1, 0.9, 0.5)
    assert result.kept.tolist() == [False, True, True]


def test_rejection_is_disabled_above_limit():
    background = torch.tensor([[0.99, 0.99, 0.1]] * 2)
    assert not dual_head.find_false_positives(background, 0.9, max_fraction=0.5).any()
    assert dual_head.find_false_positives(background, 0.9, max_fraction=1).tolist() == [True, True, False]


def test_soft_label_excludes_background_and_selects_offsets():
    # Without background the heads say (0.1, 0.9) and (0.1, 0.9); with the given class 0 that averages (0.4, 0.6).
    probs = torch.tensor([[[0.05, 0.45, 0.5]], [[0.08, 0.72, 0.2]]])
    offsets = torch.tensor([[[[99.0] * 4, [2, 0, 4, 0]]], [[[99.0] * 4, [6, 0, 8, -4]]]])
    given = make_annotations([[10, 10, 50, 50]], [0])
    result = dual_head.correct_labels(given, FakeJudge(lambda _: probs, offsets), temperature=0.5, refinement=0.5)
    assert result.probs[0].tolist() == pytest.approx([16 / 52, 36 / 52])
    assert result.boxes[0].tolist() == [12, 10, 53, 49]


def test_with_boxes_keeps_boxes_valid():
    given = make_annotations([[10, 10, 50, 50]] * 4, [0] * 4, extent=(100, 60))
    moved = torch.tensor([[-5, 5, 120, 70], [30, 10, 20, 50], [float("nan"), 1, 9, 9], [110, 10, 130, 50]])
    assert given.with_boxes(moved).boxes.tolist() == [[0, 5, 100, 60]] + [[10, 10, 50, 50]] * 3


@pytest.mark.parametrize("sharpness", [0, 0.002])
def test_search_follows_objectness(sharpness):
    true_boxes = torch.tensor([[100.0, 100, 200, 200], [400, 300, 500, 400]])

    def probs(boxes):
        objectness = 0.9 * (-sharpness * torch.cdist(boxes, true_boxes).amin(1).square()).exp()
        return torch.stack([objectness, torch.zeros_like(objectness), 1 - objectness], 1).expand(2, -1, 3)

    given = make_annotations([[115, 90, 190, 215], [385, 310, 515, 390]], [0, 1])
    boxes = dual_head.search_boxes(given, FakeJudge(probs), 200).boxes
    torch.testing.assert_close(boxes, true_boxes if sharpness else given.boxes, atol=6 if sharpness else 1e-3, rtol=0)
