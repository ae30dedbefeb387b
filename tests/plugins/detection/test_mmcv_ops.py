from importlib.util import find_spec

import pytest
import torch
from mmcv import ops
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss

requires_fallback_ops = pytest.mark.skipif(bool(find_spec("mmcv._ext").origin), reason="mmcv has its compiled ops")


def test_nms():
    boxes = torch.tensor([[0.0, 0, 2, 2], [1, 0, 3, 2], [9, 9, 12, 12]])
    scores = torch.tensor([0.5, 0.9, 0.7])
    assert ops.nms(boxes, scores, 0.4)[1].tolist() == [1, 2, 0]  # The first two have an IoU of 1/3 ...
    assert ops.nms(boxes, scores, 0.4, offset=1)[1].tolist() == [1, 2]  # ... or of 1/2 with inclusive corners.


def test_roi_align_and_its_gradient():
    features = torch.tensor([[[[1.0, 2], [3, 4]]]], requires_grad=True)
    out = ops.roi_align(features, torch.tensor([[0.0, 0, 0, 2, 2]]), 1, 1.0, 1)
    out.backward(torch.full_like(out, 8))
    assert (out.item(), features.grad.flatten().tolist()) == (2.5, [2, 2, 2, 2])


@requires_fallback_ops
def test_focal_loss_and_its_gradient():
    logits = torch.randn(5, 3, requires_grad=True)
    labels = torch.tensor([0, 3, 2, 3, 1])
    actual = ops.sigmoid_focal_loss(logits, labels, 2.0, 0.25, None, "sum")
    expected = py_sigmoid_focal_loss(logits, torch.eye(4)[labels, :3], reduction="sum")
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, logits)) for loss in (actual, expected)))


@requires_fallback_ops
def test_missing_op_is_reported():
    with pytest.raises(NotImplementedError, match="'softnms' needs an mmcv with compiled ops"):
        ops.soft_nms(torch.ones(1, 4), torch.ones(1))
