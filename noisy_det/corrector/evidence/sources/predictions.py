"""The results of the user's detector, read from a file."""

import numpy as np
import torch

from ....data.records import ImageBoxes
from ....data.results.predictions import Predictions
from ...structures import Boxes
from .base import Detections, EvidenceSource


class PredictionSource(EvidenceSource):
    name = "predictions"

    def __init__(self, predictions: Predictions) -> None:
        self._image = predictions.image
        self._rows = torch.tensor(np.column_stack([predictions.boxes, predictions.scores, predictions.labels])).float()

    def detect(self, index: int, image: ImageBoxes, prompts: Boxes) -> Detections:
        start, stop = np.searchsorted(self._image, [index, index + 1])
        return Detections.from_rows(index, self._rows[start:stop])
