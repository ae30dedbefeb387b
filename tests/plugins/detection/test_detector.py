import copy
from dataclasses import replace

import pytest
import torch
from helpers import STOCK_CONFIGS, build_detector, load_stock_model, make_batch

from noisy_det.plugins.detection.baseline_hooks import CoTeachingHook, OAMILHook
from noisy_det.plugins.detection.convert import to_dual_head
from noisy_det.plugins.detection.hooks import CABBCHook, CorrectionHook, SoftLabelHook
from noisy_det.utils.errors import UsageError


class EditHook(CorrectionHook):
    """Apply a given function, and keep each head's pass."""

    def __init__(self, edit=lambda annotations: annotations):
        super().__init__(warmup=0)
        self.edit = edit
        self.passes = []

    def correct(self, annotations, step):
        return self.edit(annotations)

    def adjust(self, head_pass, annotations, step):
        self.passes.append(head_pass)


def make_paper_hooks():
    return SoftLabelHook(warmup=0), CABBCHook(warmup=0)


def compute_losses(detector, *boxes):
    torch.manual_seed(0)
    return detector.loss(*make_batch(*boxes))


@pytest.mark.parametrize(
    ("name", "changes"),
    [*((name, {}) for name in STOCK_CONFIGS), ("faster", {"roi_head.bbox_head.reg_class_agnostic": True})],
)
def test_losses_without_hooks_match_mmdet(name, changes):
    model = load_stock_model(name, **changes)
    model.roi_head.bbox_roi_extractor = to_dual_head(model.roi_head).bbox_roi_extractor
    stock = build_detector(copy.deepcopy(model))
    model.roi_head.num_heads = 1
    detector = build_detector(model, expected_hooks=[])
    detector.load_state_dict(stock.state_dict())
    torch.testing.assert_close(compute_losses(detector), compute_losses(stock))


def test_rpn_and_heads_receive_corrected_boxes(monkeypatch):
    hook = EditHook(lambda given: replace(given.with_boxes(given.boxes + 2), kept=torch.tensor([False, True, True])))
    detector = build_detector(load_stock_model("mask"), hook)
    seen = []
    original = detector.rpn_head.loss_by_feat
    monkeypatch.setattr(detector.rpn_head, "loss_by_feat", lambda *args: seen.extend(args[2]) or original(*args))
    inputs, samples = make_batch()
    detector.loss(inputs, samples)

    corrected = torch.tensor([[10.0, 10, 42, 46], [32, 22, 62, 62], [6, 26, 52, 58]])
    assert [instances.bboxes.tolist() for instances in seen] == [[box] for box in corrected[1:].tolist()]
    assert len(hook.passes) == 2
    for head_pass in hook.passes:
        assert set(head_pass.annotation_indices.tolist()) == {1, 2}
        decoded = head_pass.head.bbox_coder.decode(
            head_pass.rois[head_pass.positive, 1:], head_pass.box_targets[head_pass.positive]
        )
        torch.testing.assert_close(decoded, corrected[head_pass.annotation_indices])
    assert samples[0].gt_instances.bboxes.tolist() == [[8, 8, 40, 44], [30, 20, 60, 60]]


def test_class_loss_is_linear_in_soft_label():
    hook = EditHook()
    detector = build_detector(load_stock_model("faster"), hook)

    def compute_class_loss(class_probs):
        probs = torch.zeros(3, 80)
        probs[:, :2] = torch.tensor(class_probs)
        hook.edit = lambda given: replace(given, probs=probs)
        return compute_losses(detector)["loss_cls"].item()

    first = compute_class_loss([1.0, 0])
    second = compute_class_loss([0.0, 1])
    assert first != pytest.approx(second)
    assert compute_class_loss([0.7, 0.3]) == pytest.approx(0.7 * first + 0.3 * second)


def test_weights_apply_per_head():
    weights = torch.tensor([[0.0] * 3, [1.0] * 3])
    hook = EditHook()
    detector = build_detector(load_stock_model("faster"), hook)
    plain = compute_losses(detector)
    hook.edit = lambda given: replace(given, class_weight=weights, box_weight=weights)
    weighted = compute_losses(detector)
    assert weighted["loss_bbox"] == 0 < plain["loss_bbox"]
    assert weighted["loss_cls"] < plain["loss_cls"]
    assert weighted["second.loss_cls"] == plain["second.loss_cls"]


def test_heads_have_independent_weights_and_samples():
    stock = build_detector(load_stock_model("faster"))
    hook = EditHook()
    detector = build_detector(load_stock_model("faster", **{"train_cfg.rcnn.sampler.num": 8}), hook)
    detector.init_weights()
    missing, unexpected = detector.load_state_dict(stock.state_dict(), strict=False)
    assert not unexpected
    assert all(".second_bbox_head." in name for name in missing)
    first, second = detector.roi_head.get_heads(0)
    assert torch.equal(first.fc_cls.weight, stock.roi_head.bbox_head.fc_cls.weight)
    assert not torch.allclose(first.fc_cls.weight, second.fc_cls.weight)
    compute_losses(detector)
    assert not torch.equal(hook.passes[0].rois, hook.passes[1].rois)


def test_inference_uses_first_head_or_mean():
    detector = build_detector(load_stock_model("faster"), expected_hooks=[]).eval()
    features = detector.extract_feat(make_batch()[0])
    rois = torch.tensor([[0.0, 5, 5, 40, 50]])
    head = detector.roi_head
    (logits1, offsets1), (logits2, offsets2) = (
        bbox_head(head.pool(0, features, rois)) for bbox_head in head.get_heads(0)
    )
    assert torch.equal(head._bbox_forward(features, rois)["cls_score"], logits1)
    head.inference = "both"
    merged = head._bbox_forward(features, rois)
    torch.testing.assert_close(merged["cls_score"].softmax(1), (logits1.softmax(1) + logits2.softmax(1)) / 2)
    torch.testing.assert_close(merged["bbox_pred"], (offsets1 + offsets2) / 2)


@pytest.mark.parametrize("name", STOCK_CONFIGS)
@pytest.mark.parametrize("case", ["ordinary", "no boxes", "all rejected", "bfloat16"])
def test_all_parameters_have_finite_gradients(name, case):
    hooks = [CABBCHook(warmup=0, reject_above=0, reject_limit=1)] if case == "all rejected" else make_paper_hooks()
    detector = build_detector(load_stock_model(name), *hooks, channels_last=True)
    with torch.autocast("cpu", torch.bfloat16, enabled=case == "bfloat16"):
        losses = compute_losses(detector, ([], [])) if case == "no boxes" else compute_losses(detector)
    detector.parse_losses(losses)[0].backward()
    for parameter_name, parameter in detector.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), parameter_name


def test_correction_preserves_gradients_and_batch_statistics():
    head = {"roi_head.bbox_head.type": "Shared4Conv1FCBBoxHead", "roi_head.bbox_head.norm_cfg": dict(type="BN")}
    detector = build_detector(load_stock_model("faster", **head), *make_paper_hooks())
    before = copy.deepcopy(detector.state_dict())
    _, corrected = detector.correct(*make_batch())
    torch.testing.assert_close(detector.state_dict(), before)
    assert all(parameter.grad is None for parameter in detector.parameters())
    assert not corrected.boxes.requires_grad
    assert detector.roi_head.bbox_head.training
    assert [type(hook) for hook in detector.hooks] == [CABBCHook, SoftLabelHook]


def test_oa_mil_changes_targets_and_adds_loss():
    plain = build_detector(load_stock_model("faster"), expected_hooks=[])
    mil = copy.deepcopy(plain)
    OAMILHook(exponent=0, warmup=0).attach(mil)
    before = compute_losses(plain)
    after = compute_losses(mil)
    assert after["loss_cls"] == before["loss_cls"]
    assert after["loss_bbox"] != before["loss_bbox"]
    assert after["loss_selector"].item() == pytest.approx(0.1 * (1 - 1 / 81), abs=0.002)


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        ("retinanet/retinanet_r50_fpn_1x_coco.py", {}, "RetinaHead"),
        ("grid_rcnn/grid-rcnn_r50_fpn_gn-head_2x_coco.py", {}, "GridRoIHead"),
        ("groie/faste-rcnn_r50_fpn_groie_1x_coco.py", {}, "GenericRoIExtractor"),
        (
            "faster",
            {"roi_head.bbox_head.loss_cls": dict(_delete_=True, type="SeesawLoss", num_classes=80)},
            "SeesawLoss",
        ),
    ],
)
def test_unsupported_model_is_rejected(config, changes, message):
    with pytest.raises(UsageError, match=message):
        build_detector(load_stock_model(config, **changes), expected_hooks=[])


def test_hook_rejects_incompatible_model():
    with pytest.raises(UsageError, match="the model is FasterRCNN"):
        CABBCHook().attach(build_detector(load_stock_model("faster")))
    with pytest.raises(UsageError, match="num_heads=2"):
        build_detector(load_stock_model("faster", **{"roi_head.num_heads": 1}), CoTeachingHook(0.4))
