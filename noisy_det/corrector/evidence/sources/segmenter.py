"""A promptable segmenter, whose mask for a box shows where the object's edges are."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ....data.records import Array
from ....features.segmenter import MaskPredictions, MaskPredictor, MaskQuery, Segmenter
from ....utils.batching import split_by_cost
from ...box_ops import clip_boxes, compute_box_sizes
from .base import DecodedQuery, Detections, ImageQuery, NetworkSource

WINDOW_MARGIN = 0.3  # Of the prompt's side, on each side.
UPSAMPLING = 3
PROMPT_BATCH_SIZE = 512


class SegmenterSource(NetworkSource):
    """The score is the square of the IoU that the segmenter predicts, which is seldom below 0.5 even on texture."""

    name = "segmenter"
    is_prompted = True

    def __init__(self, segmenter: Segmenter) -> None:
        super().__init__(segmenter.device, segmenter.identity)
        self.segmenter = segmenter

    def compute_rows(self, batch: Sequence[DecodedQuery]) -> list[Tensor]:
        prompted = [decoded for decoded in batch if len(decoded.query.prompts.boxes)]
        predictors = self.segmenter.encode_images(
            [decoded.pixels for decoded in prompted], [decoded.query.image.size for decoded in prompted]
        )
        queries = [
            query
            for decoded, predictor in zip(prompted, predictors, strict=True)
            for query in _build_mask_queries(decoded.query, predictor)
        ]
        rows = [
            _measure_mask(query.boxes[0], predictions)
            for chunk in split_by_cost(queries, lambda _: 1, PROMPT_BATCH_SIZE)
            for query, predictions in zip(chunk, self.segmenter.predict_masks(chunk), strict=True)
        ]
        return list(torch.tensor(rows).float().view(-1, 5).split([len(item.query.prompts.boxes) for item in batch]))

    def convert_rows(self, decoded: DecodedQuery, rows: Tensor) -> Detections:
        return Detections.from_rows(decoded.query.image_index, torch.column_stack([rows, decoded.query.prompts.labels]))


def _build_mask_queries(query: ImageQuery, predictor: MaskPredictor) -> Iterator[MaskQuery]:
    size = torch.tensor(query.image.size).float()
    boxes = clip_boxes(query.prompts.boxes, size)
    margins = WINDOW_MARGIN * compute_box_sizes(boxes)
    windows = clip_boxes(boxes + torch.cat([-margins, margins], 1), size).round().long().numpy()
    for box, window in zip(boxes.double().numpy(), windows.tolist(), strict=True):
        yield MaskQuery(predictor, box[None], tuple(window))


def _measure_mask(prompt: Array, predictions: MaskPredictions) -> list[float]:
    """Return the box of the predicted mask, and its score. An empty mask has the box ``prompt`` and the score 0."""
    logits, predicted_ious, extent = predictions
    mask = interpolate(logits[:, :1], scale_factor=UPSAMPLING, mode="bilinear").numpy()[0, 0] > 0
    columns, rows = (np.flatnonzero(mask.any(axis)) for axis in (0, 1))
    if not len(rows):
        return [*prompt, 0.0]
    origin, end = np.reshape(extent, (2, 2))
    corners = np.array([[columns[0], rows[0]], [columns[-1] + 1, rows[-1] + 1]])
    box = corners * (end - origin) / mask.shape[::-1] + origin
    return [*box.flatten(), predicted_ious.numpy()[0, 0].clip(0, 1) ** 2]
