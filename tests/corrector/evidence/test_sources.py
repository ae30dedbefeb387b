import numpy as np
import pytest
import torch
from counting import OperatorCounter
from mask_fixtures import ColourSegmenter

from noisy_det.corrector.evidence.config import TilingConfig
from noisy_det.corrector.evidence.sources.base import ImageQuery
from noisy_det.corrector.evidence.sources.detector import DetectorSource, list_tiles
from noisy_det.corrector.evidence.sources.segmenter import SegmenterSource
from noisy_det.corrector.structures import Boxes
from noisy_det.data.records import ImageBoxes
from noisy_det.features.detector import Detector, ScaledImage, open_detector
from noisy_det.utils.errors import UsageError


def make_image(size, box):
    pixels = np.zeros((size[1], size[0], 3), np.uint8)
    pixels[box[1] : box[3], box[0] : box[2]] = 255
    return ImageBoxes.from_rows("a", size, [(box, 0, False)], pixels=pixels)


class BrightPixelDetector(Detector):
    identity = "bright pixels"

    def __init__(self):
        self.call_count = 0

    def detect(self, pixels, scale, min_score):
        self.call_count += 1
        y, x = pixels[0].nonzero().T
        return torch.tensor([[x.min(), y.min(), x.max() + 1, y.max() + 1, 0.9, 3]]) if len(x) else torch.zeros(0, 6)


@pytest.mark.parametrize("size", [(1, 1), (640, 480), (1242, 375), (300, 9000)])
def test_tiles_cover_the_image(size):
    is_covered = np.zeros(size[::-1], bool)
    for left, top, right, bottom in list_tiles(size, 2.0, TilingConfig()):
        assert max(right - left, bottom - top) * 2 <= TilingConfig().max_tile_side + 2
        is_covered[top:bottom, left:right] = True
    assert is_covered.all()


@pytest.mark.parametrize("left", range(400, 800, 45))
def test_small_object_is_found_whole_in_tiles(left):
    box = [left, 500, left + 30, 530]
    image = make_image((1200, 900), box)
    detector = BrightPixelDetector()
    source = DetectorSource(detector, [image], TilingConfig())
    detections = source.detect(0, image, None)
    assert source.zoom == 2 and len(detections.boxes) and all(row == box for row in detections.boxes.tolist())
    call_count = detector.call_count
    assert torch.equal(source.detect(0, image, None).boxes, detections.boxes) and detector.call_count == call_count


def test_segmenter_tightens_a_loose_prompt():
    prompts = Boxes(torch.tensor([4]), torch.tensor([[15.0, 25, 66, 70]]), torch.tensor([2]))
    detections = SegmenterSource(ColourSegmenter()).detect(4, make_image((96, 96), [20, 30, 60, 64]), prompts)
    assert detections.boxes[0].tolist() == pytest.approx([20, 30, 60, 64], abs=0.5)
    assert (detections.image.item(), detections.labels.item()) == (4, 2)


def test_batched_sources_answer_each_image_in_order():
    boxes = [[10 + index, 30, 60, 64 + index] for index in range(7)]
    images = [make_image((96 + index, 96), box) for index, box in enumerate(boxes)]
    counts = [1, 0, 2, 1, 3, 1, 1]
    queries = [
        ImageQuery(index, image, Boxes(labels + index, torch.tensor(boxes[index]).float().repeat(count, 1) + 2, labels))
        for index, (image, count) in enumerate(zip(images, counts, strict=True))
        for labels in [torch.zeros(count).long()]
    ]
    sources = SegmenterSource(ColourSegmenter()), DetectorSource(BrightPixelDetector(), images, TilingConfig(), 1.0)
    for source, expected_counts in zip(sources, (counts, [1] * 7), strict=True):
        source.detect(*queries[2])  # The batch then mixes cached and new results.
        for index, detections in enumerate(source.detect_all(queries)):
            assert detections.image.tolist() == [index] * expected_counts[index]
            assert ((detections.boxes - torch.tensor(boxes[index])).abs() <= 0.5).all()


def test_local_transformers_model_detects_in_input_pixels(tmp_path):
    transformers = pytest.importorskip("transformers", minversion="5")
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    sizes = dict(d_model=32, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=32, decoder_ffn_dim=32, num_queries=5)
    transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=backbone, **sizes)).save_pretrained(
        tmp_path
    )
    transformers.DetrImageProcessor().save_pretrained(tmp_path)
    detector = open_detector(tmp_path, "cpu")
    shapes = [(100, 400), (80, 90), (200, 800), (100, 400)]
    images = [ScaledImage(torch.randint(256, (3, *shape), dtype=torch.uint8), 200 / shape[1]) for shape in shapes]
    with OperatorCounter() as single:
        rows = detector.detect(*images[0], 0.0)
    for image, batched in zip(images, detector.detect_all(images, 0.0), strict=True):
        torch.testing.assert_close(batched, detector.detect(*image, 0.0), atol=1e-2, rtol=0)
    with OperatorCounter() as batch:
        detector.detect_all([images[0]] * 12, 0.0)
    assert batch.operators["conv2d"] == single.operators["conv2d"] > 0
    centres = (rows[:, :2] + rows[:, 2:4]) / 2
    # An untrained model puts its boxes near the middle.
    assert rows.shape == (5, 6) and centres.mean(0).tolist() == pytest.approx([200, 50], rel=0.4)


def test_unavailable_detector_is_an_error_only_if_named(tmp_path):
    assert open_detector("none") is None and open_detector() is None
    with pytest.raises(UsageError, match="detector"):
        open_detector(tmp_path)
    with pytest.raises(UsageError, match="nobody/nothing"):
        open_detector("nobody/nothing")
