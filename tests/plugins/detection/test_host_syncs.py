"""Operator calls and host synchronisations of a training step and of ``annotate``, counted on the CPU."""

import copy

import numpy as np
import pytest
import torch
from counting import OperatorCounter
from helpers import build_detector, load_stock_model, make_batch
from mmdet.apis import inference_detector
from mmdet.models.task_modules import MaxIoUAssigner, RandomSampler
from mmengine.structures import InstanceData

from noisy_det.plugins.detection.convert import to_dual_head
from noisy_det.plugins.detection.hooks import CABBCHook, SoftLabelHook
from noisy_det.plugins.detection.inference import detect_in_images
from noisy_det.plugins.detection.monitor import CorrectionMonitor
from noisy_det.plugins.detection.noisy_dataset import GroundTruth
from noisy_det.plugins.detection.selection import resample_rois
from noisy_det.plugins.engine.config_files import load_config

BOXES = [[8, 8, 40, 44], [30, 20, 60, 60]]
GROUND_TRUTH = {"a": GroundTruth(np.array(BOXES), np.array(BOXES) + 1, np.array([1, 2]), np.arange(2))}


def count_calls(function, *args):
    torch.manual_seed(0)
    with OperatorCounter() as counter:
        function(*args)
    return counter


def build_small_model():
    model = load_stock_model("faster")
    model.roi_head.bbox_roi_extractor = to_dual_head(model.roi_head).bbox_roi_extractor
    model.roi_head.bbox_roi_extractor.backend = "torch"
    return model


def build_corrected_detector():
    detector = build_detector(build_small_model(), CABBCHook(warmup=0), SoftLabelHook(warmup=0))
    detector.monitor = CorrectionMonitor(GROUND_TRUTH)
    return detector


def test_correction_adds_no_sync_per_image_or_box():
    stock = build_detector(build_small_model())
    corrected = build_corrected_detector()
    corrected.load_state_dict(stock.state_dict(), strict=False)  # The RPN's count depends on its proposals.

    def count_added_syncs(boxes):
        batch = make_batch(boxes)
        ours = count_calls(lambda: (corrected.loss(*batch), corrected.monitor.compute_means()))
        return ours.sync_count - count_calls(stock.loss, *batch).sync_count

    added_count = count_added_syncs([BOXES])
    assert count_added_syncs([BOXES] * 4) == added_count
    assert count_added_syncs([BOXES * 5]) == added_count


def test_monitor_calls_do_not_depend_on_image_count():
    detector = build_corrected_detector()
    counts = []
    for image_count in (1, 4):
        inputs, samples = make_batch([BOXES] * image_count)
        _, annotations = detector.correct(inputs, samples)
        monitor = CorrectionMonitor(GROUND_TRUTH)
        assert count_calls(monitor.record, samples, annotations, annotations).operator_count == 0
        counter = count_calls(monitor.compute_means)
        counts.append((counter.operator_count, counter.sync_count))
    assert counts[0] == counts[1]


@pytest.mark.parametrize("add_gt_as_proposals", [True, False])
def test_resampling_is_uniform_and_has_no_sync(add_gt_as_proposals):
    gt_instances = InstanceData(bboxes=torch.tensor([[0.0, 0, 10, 10]]), labels=torch.tensor([3]))
    widths = torch.tensor([10.0] * 6 + [4] * 3 + [1] * 8)  # Positive, ignored and negative proposals.
    proposals = InstanceData(priors=torch.stack([0 * widths, 0 * widths, widths, 0 * widths + 10], 1))
    assigned = MaxIoUAssigner(0.5, 0.3, match_low_quality=False).assign(proposals, gt_instances)
    first = RandomSampler(8, 0.25, add_gt_as_proposals=add_gt_as_proposals).sample(assigned, proposals, gt_instances)
    arguments = first, assigned, proposals.priors, gt_instances.bboxes
    assert count_calls(resample_rois, *arguments).sync_count == 0

    draws = [resample_rois(*arguments) for _ in range(400)]
    indices = torch.cat([torch.cat([draw.pos_inds, draw.neg_inds]) for draw in draws])
    positive_count = 6 + add_gt_as_proposals
    expected = [2 / positive_count] * positive_count + [0] * 3 + [6 / 8] * 8
    assert (indices.bincount() / len(draws)).tolist() == pytest.approx(expected, abs=0.09)
    for draw in draws:
        assert torch.equal(draw.pos_priors, first.pos_priors) and torch.equal(draw.neg_priors, first.neg_priors)
        assert torch.equal(draw.pos_is_gt.bool(), (draw.pos_inds == 0) & add_gt_as_proposals)


@pytest.fixture
def demo_detector():
    cfg = load_config("demo/uncorrected")
    detector = build_detector(copy.deepcopy(cfg.model)).eval()
    detector.cfg = cfg
    return detector


def test_batched_inference_matches_mmdet_for_mixed_shapes(demo_detector):
    rng = np.random.default_rng(0)
    images = [rng.integers(256, size=(48, 64 + 16 * (index % 2), 3), dtype=np.uint8) for index in range(5)]
    results = list(detect_in_images(demo_detector, range(5), lambda index: (str(index), images[index]), 0.1))
    assert [(image.name, image.size) for image, _ in results] == [(str(i), images[i].shape[1::-1]) for i in range(5)]
    for pixels, (image, scores) in zip(images, results, strict=True):
        expected = inference_detector(demo_detector, pixels).pred_instances
        expected = expected[expected.scores >= 0.1]
        assert scores and scores == pytest.approx(expected.scores.tolist(), abs=1e-5)
        assert image.boxes[0] == pytest.approx(expected.bboxes[0].numpy(), abs=1e-3)
        assert image.labels[0] == expected.labels[0]


def test_batched_inference_adds_no_sync_per_image(demo_detector):
    pixels = np.zeros((48, 64, 3), np.uint8)
    test_step = demo_detector.test_step
    batches = []
    demo_detector.test_step = lambda batch: batches.append(batch) or test_step(batch)

    def count_added_syncs(image_count):
        detections = detect_in_images(demo_detector, range(image_count), lambda _: ("a", pixels), 0)
        total_count = count_calls(list, detections).sync_count
        assert len(batches[-1]["inputs"]) == image_count
        return total_count - count_calls(torch.no_grad()(test_step), batches[-1]).sync_count

    assert count_added_syncs(8) == count_added_syncs(1)
