"""The port of SAM 2.1 against transformers' implementation, on random weights.

transformers breaks the import of mmpretrain, so run this file in an environment without OpenMMLab packages:
``pytest --noconftest tests/features/test_sam.py``.
"""

import copy

import numpy as np
import pytest
import torch
from counting import OperatorCounter
from safetensors.torch import save_file
from simulated_mps import MPS, SimulatedMPS

from noisy_det.features import segmenter
from noisy_det.features.backbone import IMAGENET_MEAN, IMAGENET_STD
from noisy_det.features.cache import FeatureCache
from noisy_det.features.sam import _Attention, _replace_unstable_masks
from noisy_det.features.segmenter import MaskQuery, SamConfig, SamSegmenter

SIDE = 224
PIXELS = np.random.default_rng(0).integers(0, 256, (SIDE, SIDE, 3), np.uint8)
BOX = [30.0, 41.0, 150.0, 190.0]
POINT = [100.0, 77.0]
TOLERANCE = 1e-4  # Both run in float32, with sums in different orders.


@pytest.fixture(scope="module")
def reference():
    transformers = pytest.importorskip("transformers", minversion="4.56")
    config = transformers.Sam2Config(
        vision_config={"backbone_feature_sizes": [[SIDE // stride] * 2 for stride in (4, 8, 16)]},
        prompt_encoder_config={"image_size": SIDE},
    )
    torch.manual_seed(0)
    model = transformers.Sam2Model(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        # With the default initialisation, biases are zero and the output hardly depends on the prompt.
        if parameter.ndim == 2 and name.startswith(("mask_decoder", "prompt_encoder")):
            parameter.normal_(std=1 if "embed" in name or "token." in name else parameter.shape[1] ** -0.5)
        else:
            parameter.add_(0.02 * torch.randn_like(parameter))
    frequencies = model.prompt_encoder.shared_embedding.positional_embedding
    model.shared_image_embedding.positional_embedding.copy_(frequencies)  # The published weights tie the two.
    return model


@pytest.fixture(scope="module")
def predict(reference, tmp_path_factory):
    """The port's predictor for ``PIXELS``."""
    directory = tmp_path_factory.mktemp("sam")
    save_file(reference.state_dict(), directory / "model.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NOISY_DET_CACHE", str(directory))
        patch.setattr(segmenter, "cpu_has_bfloat16", lambda: False)
        patch.setattr(segmenter, "CACHE_DTYPE", torch.float32)
        sam = SamSegmenter(directory / "model.safetensors", "cpu", SamConfig(long_side=SIDE, short_side=SIDE))
        predict = sam.encode_image(PIXELS, (SIDE, SIDE))
    (directory / "model.safetensors").unlink()
    return predict


@pytest.fixture(scope="module")
def predictions(predict):
    return predict(np.array([BOX, POINT * 2]), (0, 0, SIDE, SIDE))


@pytest.mark.parametrize(
    ("row", "prompt"), [(0, {"input_boxes": torch.tensor([[BOX]])}), (1, {"input_points": torch.tensor([[[POINT]]])})]
)
def test_predictions_match_transformers(reference, predictions, row, prompt):
    image = (torch.from_numpy(PIXELS) / 255 - torch.tensor(IMAGENET_MEAN)) / torch.tensor(IMAGENET_STD)
    embeddings = reference.get_image_embeddings(image.permute(2, 0, 1)[None])
    outputs = [reference(image_embeddings=embeddings, multimask_output=flag, **prompt) for flag in (False, True)]
    expected_logits = torch.cat([output.pred_masks[0, 0] for output in outputs])
    expected_scores = torch.cat([output.iou_scores[0, 0] for output in outputs])
    torch.testing.assert_close(predictions.logits[row], expected_logits, atol=TOLERANCE, rtol=0)
    torch.testing.assert_close(predictions.scores[row], expected_scores, atol=TOLERANCE, rtol=0)


def build_queries(predict, count):
    """Return queries with windows of many sizes, each with a point between two boxes."""
    windows = [(3 * row, 2 * row, 30 + 12 * row, SIDE - 14 * row) for row in range(count)]
    return [MaskQuery(predict, np.array([window, POINT * 2, BOX], float), window) for window in windows]


def test_padded_batch_equals_single_queries(predict):
    queries = build_queries(predict, 12)
    sam = predict.segmenter
    cropped = [sam._crop_query(query) for query in queries]
    assert len({query.cells.shape for query in cropped}) > 2
    for query, batched in zip(queries, sam._decode_batch(cropped), strict=True):
        single = predict(query.boxes, query.window)
        torch.testing.assert_close(batched[:2], single[:2], atol=TOLERANCE, rtol=0)
        assert batched.extent == single.extent


@pytest.mark.skipif(torch.__version__ < "2.2", reason="the simulation loses track of tensors in old torch")
def test_prompts_share_decoder_calls_on_a_device(predict, tmp_path):
    sam = copy.copy(predict.segmenter)
    sam._network = copy.deepcopy(sam._network)
    sam._cache = FeatureCache(tmp_path, "device")
    sam.device = MPS
    with SimulatedMPS():
        sam._network.to(MPS)
        queries = build_queries(sam.encode_image(PIXELS, (SIDE, SIDE)), 12)
        with OperatorCounter() as single:
            sam.predict_masks(queries[:1])
        with OperatorCounter() as batched:
            results = sam.predict_masks(queries)
    assert batched.operator_count < 2 * single.operator_count and batched.sync_count <= 1
    torch.testing.assert_close(results[5].scores, predict(*queries[5][1:]).scores, atol=0.02, rtol=0)


def test_unstable_mask_falls_back_to_best_multimask_output():
    logits = torch.tensor([[5.0, 1, 2, 3], [0.01, 1, 2, 3]])[..., None, None].repeat(1, 1, 4, 4)
    logits, scores = _replace_unstable_masks(logits, torch.tensor([[0.9, 0.2, 0.7, 0.3]] * 2))
    assert logits[:, 0, 0, 0].tolist() == [5, 2]
    assert scores[:, 0].tolist() == pytest.approx([0.9, 0.7])


def test_folded_attention_equals_plain_attention():
    attention = _Attention(128)
    tokens, token_values = torch.randn(2, 3, 9, 256)
    cells, cell_values = torch.randn(2, 3, 40, 256)
    is_padding = (torch.arange(40) >= 30).expand(3, -1)
    torch.testing.assert_close(
        attention.attend_to_cells(tokens, cells, cell_values, is_padding),
        attention(tokens, cells[:, :30], cell_values[:, :30]),
    )
    torch.testing.assert_close(
        attention.attend_to_tokens(cells, tokens, token_values), attention(cells, tokens, token_values)
    )
