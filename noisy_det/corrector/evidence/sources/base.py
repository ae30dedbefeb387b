"""The interface that every source of evidence implements: boxes with scores, image by image."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....data.records import Array, ImageBoxes
from ....features.cache import FeatureCache, compute_cache_key, get_cache_directory
from ....features.maps import MAX_DECODED_PIXELS
from ....utils.batching import map_threaded, prefetch_results, split_by_cost
from ... import SOURCE_VERSION
from ...config import compute_digest
from ...structures import Boxes

CPU_BATCH_SIZE = 4
ACCELERATOR_BATCH_SIZE = 128


class Detections(NamedTuple):
    """P boxes: ``(P,)`` image indices, ``(P, 4)`` xyxy in pixels, ``(P,)`` class indices and scores in [0, 1]."""

    image: Tensor
    boxes: Tensor
    labels: Tensor
    scores: Tensor

    @classmethod
    def from_rows(cls, index: int, rows: Tensor) -> "Detections":
        """Convert one image's ``(P, 6)`` rows of a box, a score and a class index."""
        boxes, scores, labels = rows.split([4, 1, 1], 1)
        return cls(torch.full((len(rows),), index), boxes, labels.flatten().long(), scores.flatten())


class ImageQuery(NamedTuple):
    """The arguments of :meth:`EvidenceSource.detect`."""

    image_index: int
    image: ImageBoxes
    prompts: Boxes


class DecodedQuery(NamedTuple):
    """A query with its ``(H, W, 3)`` pixels, and the cache key of its result."""

    query: ImageQuery
    pixels: Array
    key: str


class EvidenceSource:
    """A model that says where objects are. Its class indices need not be the data set's.

    Attributes:
        name: For messages and the summary.
        is_costly: Whether it runs a network, and is therefore probed on a sample first.
        is_prompted: Whether it answers only about the boxes that it is given, and does not search the image.
    """

    name: str
    is_costly = False
    is_prompted = False

    def detect(self, index: int, image: ImageBoxes, prompts: Boxes) -> Detections:
        """Return the objects in the ``image`` at ``index``. ``prompts`` are its boxes that are in question."""
        raise NotImplementedError

    def detect_all(self, queries: Iterable[ImageQuery]) -> Iterator[Detections]:
        """Yield :meth:`detect` of each query, in order."""
        return (self.detect(*query) for query in queries)


class NetworkSource(EvidenceSource):
    """Runs a network on batches of images, which worker threads decode. Its rows are cached by their inputs.

    Args:
        device: The network's, which sets the batch size.
        identity: Whatever else shapes the rows.
    """

    is_costly = True

    def __init__(self, device: torch.device, *identity: object) -> None:
        self._batch_size = CPU_BATCH_SIZE if device.type == "cpu" else ACCELERATOR_BATCH_SIZE
        self._cache = FeatureCache(get_cache_directory(), compute_digest(SOURCE_VERSION, *identity))

    def detect(self, index: int, image: ImageBoxes, prompts: Boxes) -> Detections:
        (detections,) = self.detect_all([ImageQuery(index, image, prompts)])
        return detections

    def detect_all(self, queries: Iterable[ImageQuery]) -> Iterator[Detections]:
        def get_batch_fraction(query: ImageQuery) -> float:
            return max(1 / self._batch_size, math.prod(query.image.size) / MAX_DECODED_PIXELS)

        batches = split_by_cost(queries, get_batch_fraction, max_cost=1)
        for batch in prefetch_results(lambda batch: map_threaded(self._decode_query, batch), batches, lookahead=1):
            yield from self._detect_batch(batch)

    def compute_rows(self, batch: Sequence[DecodedQuery]) -> list[Tensor]:
        """Return each image's rows for :meth:`convert_rows`, on the CPU."""
        raise NotImplementedError

    def convert_rows(self, decoded: DecodedQuery, rows: Tensor) -> Detections:
        raise NotImplementedError

    def _decode_query(self, query: ImageQuery) -> DecodedQuery:
        pixels = query.image.read_pixels()
        prompts = [query.prompts.boxes.numpy(), np.array(query.image.size, float)] if self.is_prompted else []
        return DecodedQuery(query, pixels, compute_cache_key(pixels, *prompts))

    def _detect_batch(self, batch: Sequence[DecodedQuery]) -> list[Detections]:
        keys = [decoded.key for decoded in batch]
        tables = self._cache.load_or_compute(keys, lambda missing: self.compute_rows([batch[row] for row in missing]))
        return [self.convert_rows(decoded, rows) for decoded, rows in zip(batch, tables, strict=True)]
