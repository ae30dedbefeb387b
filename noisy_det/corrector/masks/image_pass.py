"""One pass of the segmenter over images, in batches. Results are cached by image, so an interrupted pass resumes."""

import math
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...data.records import Array, ImageBoxes
from ...features.cache import FeatureCache, compute_cache_key, get_cache_directory
from ...features.maps import MAX_DECODED_PIXELS
from ...features.segmenter import MaskPredictor, Segmenter
from ...utils.batching import map_threaded, prefetch_results, split_by_cost
from .. import ALGORITHM_VERSION
from ..config import compute_digest
from ..serialization import deserialize, serialize

BATCH_SIZE = 4
Result = TypeVar("Result")


class ImagePass(Generic[Result]):
    """Applies a function to encoded images.

    Args:
        images: The data set.
        segmenter: Encodes the images whose results are not cached.
        result_type: The annotation by which a cached result is decoded.
        process_image: Takes an image's index, its pixels and its predictor.
        describe_inputs: Takes an image's index, and returns plain values for all that its result depends on, besides
            the image's pixels and annotations and the segmenter.
    """

    def __init__(
        self,
        images: Sequence[ImageBoxes],
        segmenter: Segmenter,
        result_type: type[Result],
        process_image: Callable[[int, Array, MaskPredictor], Result],
        describe_inputs: Callable[[int], object],
    ) -> None:
        self._images = images
        self._segmenter = segmenter
        self._result_type = result_type
        self._process_image = process_image
        self._describe_inputs = describe_inputs
        self._cache = FeatureCache(get_cache_directory(), compute_digest(ALGORITHM_VERSION, segmenter.identity))

    def iterate_results(self, indices: Sequence[int]) -> Iterator[Result]:
        def get_batch_fraction(index: int) -> float:
            return max(1 / BATCH_SIZE, math.prod(self._images[index].size) / MAX_DECODED_PIXELS)

        batches = split_by_cost(indices, get_batch_fraction, max_cost=1)
        decoded = prefetch_results(lambda batch: map_threaded(self._decode_image, batch), batches, lookahead=1)
        for batch, pairs in zip(batches, decoded, strict=True):
            pixels, keys = zip(*pairs, strict=True)
            for content in self._load_or_process(batch, pixels, keys):
                yield deserialize(content.numpy().tobytes(), self._result_type)

    def _decode_image(self, index: int) -> tuple[Array, str]:
        """Return an image's pixels, and the cache key of its result."""
        image = self._images[index]
        pixels = image.read_pixels()
        masks = np.frombuffer(pickle.dumps(image.masks), np.uint8)
        content_key = compute_cache_key(pixels, image.boxes, image.labels, image.is_ignored, masks)
        return pixels, compute_digest(content_key, index, image.size, self._describe_inputs(index))

    def _load_or_process(self, indices: Sequence[int], pixels: Sequence[Array], keys: Sequence[str]) -> list[Tensor]:
        def process_missing(rows: list[int]) -> list[Tensor]:
            sizes = [self._images[indices[row]].size for row in rows]
            predictors = self._segmenter.encode_images([pixels[row] for row in rows], sizes)
            results = (
                self._process_image(indices[row], pixels[row], predictor)
                for row, predictor in zip(rows, predictors, strict=True)
            )
            return [torch.frombuffer(bytearray(serialize(result)), dtype=torch.uint8) for result in results]

        return self._cache.load_or_compute(keys, process_missing)
