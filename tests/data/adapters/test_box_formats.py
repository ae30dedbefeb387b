import numpy as np
import pytest

from noisy_det.data.adapters.box_formats import DESCRIPTIONS, BoxFormat, infer_box_format
from noisy_det.utils.errors import UsageError

SIZE = (640, 480)


def encode_random_boxes(box_format, count=200):
    corners = np.sort(np.random.default_rng(0).uniform(size=(count, 2, 2)) * SIZE, 1).reshape(count, 4)
    return np.array([box_format.encode(box, SIZE) for box in corners]), np.tile(SIZE, (count, 1))


@pytest.mark.parametrize("is_normalized", [False, True])
@pytest.mark.parametrize("name", DESCRIPTIONS)
def test_decode_inverts_encode(name, is_normalized):
    box_format = BoxFormat(name, is_normalized)
    assert box_format.decode(box_format.encode((1, 20, 300, 400), SIZE), SIZE) == pytest.approx((1, 20, 300, 400))


@pytest.mark.parametrize(
    "box_format",
    [BoxFormat("xyxy"), BoxFormat("xywh"), BoxFormat("cxcywh"), BoxFormat("xywh", True), BoxFormat("cxcywh", True)],
)
def test_inference_tolerates_defective_boxes(box_format):
    values, sizes = encode_random_boxes(box_format)
    values[:4] *= 3
    assert infer_box_format(values, sizes) == box_format


def test_normalized_corners_are_ambiguous():
    values, sizes = encode_random_boxes(BoxFormat("yxyx", True))
    with pytest.raises(UsageError, match=r"box_format='xyxy'.*box_format='yxyx'"):
        infer_box_format(values, sizes)
    assert infer_box_format(values, sizes, "yxyx") == BoxFormat("yxyx", True)


@pytest.mark.parametrize(
    ("box", "name", "message"),
    [
        ([100, 100, 150, 150], None, "fit several"),
        ([900, 900, 950, 950], None, "50 of 50 boxes are empty or outside"),
        ([1, 2, 3, 4], "coco", "got 'coco'"),
    ],
)
def test_inference_errors(box, name, message):
    with pytest.raises(UsageError, match=message):
        infer_box_format(np.tile(box, (50, 1)), np.tile(SIZE, (50, 1)), name)
