"""A pretrained object detector from Hugging Face's transformers."""

import math
from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.io.files import digest_files
from ..utils.batching import copy_to_device, copy_to_host, map_batched, map_threaded
from ..utils.devices import Device, choose_device
from ..utils.errors import UsageError
from ..utils.messages import logger
from .backbone import get_batch_pixels
from .hub import fetch_hub_file
from .segmenter import NONE

DEFAULT_DETECTOR = "facebook/detr-resnet-50"
MODEL_FILES = "config.json", "preprocessor_config.json", "model.safetensors"
INSTALL_HINT = 'pip install ".[detector]" in the noisy-det checkout'


class ScaledImage(NamedTuple):
    """``(3, H, W)`` RGB bytes, and the factor to resize them by."""

    pixels: Tensor
    scale: float

    @property
    def scaled_shape(self) -> tuple[int, ...]:
        return tuple(max(round(side * self.scale), 1) for side in self.pixels.shape[1:])


class Detector:
    """The interface of a detector. ``identity`` changes whenever its detections would."""

    identity: str
    device = torch.device("cpu")

    def detect(self, pixels: Tensor, scale: float, min_score: float) -> Tensor:
        """Detect objects in ``(3, H, W)`` RGB bytes, which are first resized by ``scale``.

        Returns:
            ``(P, 6)`` on the CPU: x1, y1, x2, y2 in the pixels of the input, the score and the class index.
        """
        raise NotImplementedError

    def detect_all(self, images: Sequence[ScaledImage], min_score: float) -> list[Tensor]:
        """As :meth:`detect`, for a subclass to batch."""
        return [self.detect(*image, min_score) for image in images]


DetectorLike = str | Path | Detector | None


def open_detector(given: DetectorLike = None, device: Device = None) -> Detector | None:
    """Return a detector, or ``None`` if ``given`` is ``"none"`` or the default one is unavailable.

    Args:
        given: The name of an object-detection model on the Hugging Face hub, a directory that holds one, a
            :class:`Detector`, or ``"none"``. By default DETR is downloaded.
        device: By default the first available of CUDA, MPS and the CPU.
    """
    if isinstance(given, Detector):
        return given
    if str(given) == NONE:
        return None
    if not find_spec("transformers"):
        if given:
            raise UsageError(f"The detector '{given}' needs transformers. Run {INSTALL_HINT}.")
        logger.warning(f"No pretrained detector is used, so skipped objects are harder to find. Run {INSTALL_HINT}.")
        return None
    try:
        return TransformersDetector(str(given or DEFAULT_DETECTOR), device)
    except UsageError as error:
        if given:
            raise
        logger.warning(f"No pretrained detector is used. {error}")
        return None


class TransformersDetector(Detector):
    """Any model that ``AutoModelForObjectDetection`` loads. The weights are read when they are first needed."""

    def __init__(self, name: str, device: Device = None) -> None:
        self.device = choose_device(device)
        self.directory = Path(name).expanduser() if Path(name).expanduser().exists() else _download_model(name)
        weight_files = sorted([*self.directory.glob("*.safetensors"), *self.directory.glob("*.bin")])
        if not (weight_files and (self.directory / "config.json").is_file()):
            raise UsageError(f"The detector '{name}' is not a directory with a config.json and a model's weights.")
        self.identity = digest_files([*weight_files, self.directory / "config.json"])

    def detect(self, pixels: Tensor, scale: float, min_score: float) -> Tensor:
        return self.detect_all([ScaledImage(pixels, scale)], min_score)[0]

    def detect_all(self, images: Sequence[ScaledImage], min_score: float) -> list[Tensor]:
        """Only inputs of equal size share a batch, since padding would change the detections."""
        return map_batched(
            lambda batch: self._detect_batch(batch, min_score),
            images,
            get_shape=lambda image: image.scaled_shape if self._is_resizable else image.pixels.shape,
            get_cost=lambda image: math.prod(image.scaled_shape),
            max_cost=get_batch_pixels(self.device),
        )

    @property
    def _is_resizable(self) -> bool:
        """A model with a fixed input size keeps it. The size of its tiles then sets the scale alone."""
        processor, _ = self._components
        return bool(processor.size.get("shortest_edge"))

    @torch.inference_mode()
    def _detect_batch(self, images: Sequence[ScaledImage], min_score: float) -> list[Tensor]:
        processor, model = self._components

        def preprocess_image(image: ScaledImage) -> Any:
            height, width = image.scaled_shape
            settings = {"size": {"height": height, "width": width}} if self._is_resizable else {}
            return processor([image.pixels], return_tensors="pt", **settings)

        parts = map_threaded(preprocess_image, images)
        inputs = {name: torch.cat([copy_to_device(part[name], self.device) for part in parts]) for name in parts[0]}
        inputs["pixel_values"] = inputs["pixel_values"].contiguous(memory_format=torch.channels_last)
        outputs = model(**inputs)
        # Post-processing selects rows image by image, which on a device would synchronise each time.
        outputs.logits, outputs.pred_boxes = copy_to_host([outputs.logits, outputs.pred_boxes])
        sizes = [tuple(image.pixels.shape[1:]) for image in images]
        results = processor.post_process_object_detection(outputs, min_score, sizes)
        return [torch.column_stack([result["boxes"], result["scores"], result["labels"]]).float() for result in results]

    @cached_property
    def _components(self) -> tuple[Any, Any]:
        from transformers import AutoImageProcessor, AutoModelForObjectDetection
        from transformers.utils import logging

        verbosity = logging.get_verbosity()
        has_progress_bar = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()
        logging.set_verbosity_error()  # It would list unused buffers. Missing weights are checked below.
        try:
            processor = AutoImageProcessor.from_pretrained(self.directory)
            model, report = AutoModelForObjectDetection.from_pretrained(
                self.directory, dtype=torch.float32, use_kernels=False, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise UsageError(f"Cannot load {self.directory} as an object detector: {error}") from error
        finally:
            logging.set_verbosity(verbosity)
            if has_progress_bar:
                logging.enable_progress_bar()
        if report["missing_keys"]:
            raise UsageError(f"The detector in {self.directory} lacks weights, such as {min(report['missing_keys'])}.")
        return processor, model.eval().to(self.device, memory_format=torch.channels_last)


def _download_model(name: str) -> Path:
    """Return the directory of a hub model in the local cache."""
    return [fetch_hub_file(name, file_name) for file_name in MODEL_FILES][-1].parent
