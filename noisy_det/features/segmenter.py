"""A promptable segmenter, which predicts masks from an image and box or point prompts."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..data.masks.encoding import INSTALL_HINT, Array, Size, Window, has_masks_extra
from ..data.records import ImageBoxes
from ..utils.batching import copy_to_device, copy_to_host, map_batched, map_threaded
from ..utils.devices import Device, choose_device, cpu_has_bfloat16
from ..utils.errors import UsageError
from ..utils.messages import logger
from .backbone import IMAGENET_MEAN, IMAGENET_STD, map_image_batches, pad_maps
from .cache import FeatureCache, compute_cache_key, get_cache_directory
from .hub import fetch_hub_file
from .sam import BOTTOM_RIGHT, FOREGROUND, TOP_LEFT, Crops, Sam, pack_cells

HUB_NAME = "facebook/sam2.1-hiera-tiny"
WEIGHTS_FILE = "model.safetensors"
NONE = "none"
IMPLEMENTATION_VERSION = 2  # Increment it when a change to the code changes the features or the predictions.
CACHE_DTYPE = torch.float16
STRIDE = 16
FEATURE_CHANNELS = {4: 32, 8: 64, 16: 256}  # By stride.
TRAINING_GRID_SIZE = 64  # SAM was trained on 1024 x 1024 pixels.
# The cells of all prompts in one decoder call.
CPU_BATCH_CELLS = 4_000
ACCELERATOR_BATCH_CELLS = 100_000
# An accelerator decodes crops together if their sides are in the same multiple of this. A CPU does not pay for padding.
ACCELERATOR_CROP_STEP = 16


@dataclass(frozen=True)
class SamConfig:
    """How inference departs from SAM's 1024 x 1024 input and whole-image decoding, for speed.

    Attributes:
        long_side: The encoder's input size along the longer side of an image. Both sides are multiples of 224, so that
            no attention window of Hiera is padded.
        short_side: The same along the shorter side, and along both sides of an image that is no larger than this.
        context_cells: The number of cells that the decoder's crop adds to the width and height of the window.
        crop_multiple: A crop's sides are multiples of this many cells, since each new size compiles new kernels.
        small_object_cells: Below this area in cells, positions are encoded at the cell pitch of SAM's training, which
            segments such objects better.
    """

    long_side: int = 672
    short_side: int = 448
    context_cells: int = 2
    crop_multiple: int = 4
    small_object_cells: float = 4.0

    def get_input_size(self, image_size: Size) -> tuple[int, int]:
        """Return the width and height that an image is resized to."""
        width, height = image_size
        if max(width, height) <= self.short_side:
            return self.short_side, self.short_side
        return (self.long_side, self.short_side) if width >= height else (self.short_side, self.long_side)


class MaskPredictions(NamedTuple):
    """Four masks for each of P prompts: the single-mask output, which suits a box, and three multimask outputs.

    Attributes:
        logits: ``(P, 4, h, w)`` on the CPU, positive inside the object.
        scores: ``(P, 4)`` the predicted IoU.
        extent: The xyxy part of the image that the logits cover.
    """

    logits: Tensor
    scores: Tensor
    extent: Sequence[float]


MaskPredictor = Callable[[Array, Window], MaskPredictions]
"""Takes ``(P, 4)`` xyxy prompts and the window that the masks must cover. A box of size zero is a point prompt."""


class MaskQuery(NamedTuple):
    """The arguments for one call of ``predictor``."""

    predictor: MaskPredictor
    boxes: Array
    window: Window


class Segmenter:
    """The interface of a promptable segmenter. ``identity`` changes whenever the predictions would."""

    identity: str
    device = torch.device("cpu")

    def encode_image(self, pixels: Array, size: Size) -> MaskPredictor:
        """Encode ``(H, W, 3)`` RGB bytes. The coordinates of prompts refer to an image of ``size``."""
        raise NotImplementedError

    def encode_images(self, images: Sequence[Array], sizes: Sequence[Size]) -> list[MaskPredictor]:
        """As :meth:`encode_image`, for a subclass to batch."""
        return [self.encode_image(pixels, size) for pixels, size in zip(images, sizes, strict=True)]

    def predict_masks(self, queries: Sequence[MaskQuery]) -> list[MaskPredictions]:
        """Answer queries about any images that this segmenter has encoded, for a subclass to batch."""
        return [query.predictor(query.boxes, query.window) for query in queries]


SegmenterLike = str | Path | Segmenter | None


def load_segmenter(
    images: Sequence[ImageBoxes], given: SegmenterLike = None, device: Device = None
) -> Segmenter | None:
    """Return the segmenter that corrects the masks of ``images``, or ``None`` if they cannot be corrected."""
    if str(given) == NONE or not any(image.masks for image in images):
        return None
    if not has_masks_extra():
        logger.warning(f"Masks, and the boxes around them, stay as they are. To correct them, run: {INSTALL_HINT}")
        return None
    return open_segmenter(given, device)


def open_segmenter(given: SegmenterLike = None, device: Device = None) -> Segmenter | None:
    """Return a segmenter, or ``None`` if ``given`` is ``"none"`` or the download fails.

    Args:
        given: The file or directory of SAM 2.1 tiny's weights, a :class:`Segmenter`, or ``"none"``. By default the
            weights are downloaded.
        device: By default the first available of CUDA, MPS and the CPU.
    """
    if isinstance(given, Segmenter):
        return given
    if str(given) == NONE:
        return None
    path = Path(given).expanduser() if given else _download_weights()
    return SamSegmenter(path / WEIGHTS_FILE if path.is_dir() else path, device) if path else None


@dataclass(frozen=True)
class _SamPredictor:
    """An encoded image: its ``(h, w, C)`` packed cells, and the size that prompts refer to."""

    segmenter: "SamSegmenter"
    cells: Tensor
    size: Size

    def __call__(self, boxes: Array, window: Window) -> MaskPredictions:
        return self.segmenter.predict_masks([MaskQuery(self, boxes, window)])[0]


class _CroppedQuery(NamedTuple):
    """A query in the decoder's terms. Positions are fractions of the image size that the decoder is to assume.

    Attributes:
        cells: ``(h, w, C)`` around the window.
        first_centre: x and y of the top left cell.
        cell_pitch: The distance between cells along x and y.
        corners: ``(P, 2, 2)`` of the prompts.
        extent: The xyxy part of the image that ``cells`` cover, in pixels.
    """

    cells: Tensor
    first_centre: Array
    cell_pitch: Array
    corners: Array
    extent: list[float]


class SamSegmenter(Segmenter):
    """SAM 2.1 tiny. Its image features are cached on disk, beside those of the backbones."""

    def __init__(self, weights: Path, device: Device = None, config: SamConfig | None = None) -> None:
        self.device = choose_device(device)
        self.config = config or SamConfig()
        self._dtype = torch.bfloat16 if self.device.type == "cpu" and cpu_has_bfloat16() else torch.float32
        try:
            self._network = Sam.from_checkpoint(load_file(weights), self.device, self._dtype)
        except (OSError, SafetensorError, KeyError, RuntimeError) as error:
            message = f"Cannot load the segmenter: {weights} is not the {WEIGHTS_FILE} of {HUB_NAME}."
            raise UsageError(message) from error
        digest = hashlib.sha256(weights.read_bytes())
        digest.update(f"{IMPLEMENTATION_VERSION} {self.config}".encode())
        self.identity = f"{HUB_NAME} {digest.hexdigest()[:16]}"
        self._cache = FeatureCache(get_cache_directory(), f"{self.identity} {self._dtype}")

    def encode_image(self, pixels: Array, size: Size) -> MaskPredictor:
        return self.encode_images([pixels], [size])[0]

    def encode_images(self, images: Sequence[Array], sizes: Sequence[Size]) -> list[MaskPredictor]:
        def resize_image(index: int) -> Array:
            input_size = self.config.get_input_size(sizes[index])
            return np.array(Image.fromarray(images[index]).resize(input_size, Image.Resampling.BILINEAR))

        def extract_missing(indices: list[int]) -> list[Tensor]:
            inputs = [torch.from_numpy(resized[index]).permute(2, 0, 1) for index in indices]
            return map_image_batches(self._extract_features, inputs, self.device)

        resized = map_threaded(resize_image, range(len(images)))
        features = self._cache.load_or_compute(map_threaded(compute_cache_key, resized), extract_missing)
        return [self._create_predictor(*pair) for pair in zip(features, sizes, strict=True)]

    def predict_masks(self, queries: Sequence[MaskQuery]) -> list[MaskPredictions]:
        """Decode only the cells around each window, which for a small object is ten times as fast."""
        is_cpu = self.device.type == "cpu"
        step = 1 if is_cpu else ACCELERATOR_CROP_STEP
        return map_batched(
            self._decode_batch,
            [self._crop_query(query) for query in queries],
            get_shape=lambda query: tuple(math.ceil(side / step) for side in query.cells.shape[:2]),
            get_cost=lambda query: len(query.corners) * query.cells.shape[:2].numel(),
            max_cost=CPU_BATCH_CELLS if is_cpu else ACCELERATOR_BATCH_CELLS,
        )

    @torch.no_grad()
    def _extract_features(self, images: Tensor) -> Tensor:
        """Return the flattened feature maps of each of ``(N, 3, H, W)`` images, as they are cached."""
        mean, std = copy_to_device(torch.tensor([IMAGENET_MEAN, IMAGENET_STD]), self.device)[..., None, None]
        normalised = ((images / 255 - mean) / std).to(self._dtype, memory_format=torch.channels_last)
        feature_maps = self._network.encode_images(normalised)
        return torch.cat([feature_map.flatten(1) for feature_map in feature_maps], 1).to(CACHE_DTYPE)

    def _create_predictor(self, features: Tensor, size: Size) -> MaskPredictor:
        width, height = self.config.get_input_size(size)
        shapes = [(height // stride, width // stride, channels) for stride, channels in FEATURE_CHANNELS.items()]
        parts = copy_to_device(features, self.device).split([math.prod(shape) for shape in shapes])
        cells = pack_cells([part.view(shape) for part, shape in zip(parts, shapes, strict=True)])
        return _SamPredictor(self, cells.to(self._dtype), size)

    def _crop_query(self, query: MaskQuery) -> _CroppedQuery:
        image = cast(_SamPredictor, query.predictor)
        grid_size = np.array(image.cells.shape[1::-1])
        cell_size = image.size / grid_size
        left, top, right, bottom = crop = self._select_crop(np.reshape(query.window, (2, 2)) / cell_size, grid_size)
        corners = query.boxes.reshape(-1, 2, 2) / cell_size + 0.5 / STRIDE  # SAM shifts prompts by half an input pixel.
        is_small = np.prod(corners[0, 1] - corners[0, 0]) < self.config.small_object_cells
        pitch = np.ones(2) / (TRAINING_GRID_SIZE if is_small else grid_size)
        return _CroppedQuery(
            cells=image.cells[top:bottom, left:right],
            first_centre=np.array([left + 0.5, top + 0.5]) * pitch,
            cell_pitch=pitch,
            corners=corners * pitch,
            extent=(np.tile(cell_size, 2) * crop).tolist(),
        )

    @torch.no_grad()
    def _decode_batch(self, queries: Sequence[_CroppedQuery]) -> list[MaskPredictions]:
        """Decode boxes and points in separate calls, because their numbers of tokens differ."""
        crops = self._pad_crops(queries)
        prompt_counts = [len(query.corners) for query in queries]
        crop_indices = np.repeat(np.arange(len(queries)), prompt_counts)
        corners = np.concatenate([query.corners for query in queries]).astype(np.float32)
        is_point = (corners[:, 0] == corners[:, 1]).all(1)
        outputs = []
        for rows, labels in ((~is_point, [TOP_LEFT, BOTTOM_RIGHT]), (is_point, [FOREGROUND])):
            if rows.any():
                prompts = crop_indices[rows], corners[rows, : len(labels)], np.array(labels)
                outputs.append(self._network.decode_masks(crops, *map(self._copy_array, prompts)))
        prompt_order = self._copy_array(is_point.argsort(kind="stable").argsort())
        logits, scores = copy_to_host([torch.cat(parts)[prompt_order] for parts in zip(*outputs, strict=True)])
        predictions = []
        for query, padded, ious in zip(queries, logits.split(prompt_counts), scores.split(prompt_counts), strict=True):
            height, width = (side * STRIDE // min(FEATURE_CHANNELS) for side in query.cells.shape[:2])
            predictions.append(MaskPredictions(padded[..., :height, :width], ious, query.extent))
        return predictions

    def _pad_crops(self, queries: Sequence[_CroppedQuery]) -> Crops:
        cells = pad_maps([query.cells for query in queries], self.device)
        positions = np.stack(np.meshgrid(np.arange(cells.shape[2]), np.arange(cells.shape[1])), 2)
        centres = np.array([query.first_centre + positions * query.cell_pitch for query in queries], np.float32)
        is_padding = np.array([(positions >= query.cells.shape[1::-1]).any(2) for query in queries])
        return Crops(cells, self._copy_array(centres), self._copy_array(is_padding))

    def _copy_array(self, array: Array) -> Tensor:
        return copy_to_device(torch.from_numpy(array), self.device)

    def _select_crop(self, corners: Array, grid_size: Array) -> list[int]:
        """Return the xyxy cells to decode, for a window with ``(2, 2)`` corners in cells."""
        multiple = self.config.crop_multiple
        sides = multiple * np.ceil((corners[1] - corners[0] + self.config.context_cells) / multiple)
        sides = sides.clip(multiple, grid_size)
        start = (corners.mean(0) - sides / 2).round().clip(0, grid_size - sides)
        return np.concatenate([start, start + sides]).astype(int).tolist()


def _download_weights() -> Path | None:
    try:
        return fetch_hub_file(HUB_NAME, WEIGHTS_FILE)
    except UsageError as error:
        logger.warning(f"No segmenter is used. {error} Download it elsewhere, and pass that file as the segmenter.")
        return None
