"""Load a trained detector and run it on image files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from mmcv.transforms import Compose
from mmdet.registry import MODELS
from mmdet.utils import get_test_pipeline_cfg
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.device import get_device
from mmengine.model import revert_sync_batchnorm
from mmengine.registry import init_default_scope
from mmengine.runner import CheckpointLoader

from ...data.records import Array, ImageBoxes
from ...utils.batching import copy_to_host, map_batched, prefetch_results
from ...utils.errors import UsageError, wrap_read_errors
from ..engine.loading import read_bgr

Source = TypeVar("Source")
Detections = tuple[ImageBoxes, list[float]]

WINDOW_SIZE = 64  # Consecutive images among which batches are formed.
MAX_BATCH_SIZE = 16
# These bound the memory of the activations.
MAX_CPU_BATCH_PIXELS = 1_000_000
MAX_GPU_BATCH_PIXELS = 4_000_000


class _Input(NamedTuple):
    name: str
    size: tuple[int, int]
    data: dict[str, Any]

    @property
    def shape(self) -> torch.Size:
        """The height and width after the pipeline."""
        return self.data["inputs"].shape[1:]


def load_detector(cfg: Config, checkpoint: str) -> Any:
    """Like ``init_detector``, but a checkpoint that does not fit is an error, and class names are never guessed."""
    init_default_scope(cfg.get("default_scope") or "mmdet")
    detector = revert_sync_batchnorm(MODELS.build(cfg.model))
    with wrap_read_errors(checkpoint):
        stored = CheckpointLoader.load_checkpoint(checkpoint, map_location="cpu")
        weights = stored["state_dict"]
        detector.dataset_meta = stored["meta"]["dataset_meta"]
    for name, tensor in detector.state_dict().items():
        if name not in weights or weights[name].shape != tensor.shape:
            raise UsageError(f"{checkpoint} does not fit the config: it has no {name} of shape {tuple(tensor.shape)}.")
    detector.load_state_dict(weights, strict=False)
    detector.cfg = cfg
    return detector.to(get_device()).eval()


def detect_in_files(detector: Any, paths: Iterable[Path], threshold: float) -> Iterator[Detections]:
    """Yield each image's boxes that score at least ``threshold``, and their scores."""
    return detect_in_images(detector, paths, lambda path: (path.stem, read_bgr(path)), threshold)


def detect_in_images(
    detector: Any, sources: Iterable[Source], read_image: Callable[[Source], tuple[str, Array]], threshold: float
) -> Iterator[Detections]:
    """As :func:`detect_in_files`. ``read_image`` runs on worker threads, and returns a name and BGR pixels."""
    _, *transforms = get_test_pipeline_cfg(detector.cfg)
    pipeline = Compose([{"type": "mmdet.LoadImageFromNDArray"}, *transforms])

    def prepare_input(source: Source) -> _Input:
        name, pixels = read_image(source)
        return _Input(name, pixels.shape[1::-1], pipeline({"img": pixels, "img_id": 0}))

    is_cpu = detector.data_preprocessor.device.type == "cpu"
    max_pixels = MAX_CPU_BATCH_PIXELS if is_cpu else MAX_GPU_BATCH_PIXELS
    inputs = prefetch_results(prepare_input, sources, WINDOW_SIZE)
    while window := list(islice(inputs, WINDOW_SIZE)):
        # A batch has images of one shape. Padding to a common shape would make an image's result depend on its batch.
        yield from map_batched(
            lambda batch: _detect_in_batch(detector, batch, threshold),
            window,
            get_shape=lambda item: item.shape,
            get_cost=lambda item: max(item.shape.numel(), max_pixels / MAX_BATCH_SIZE),
            max_cost=max_pixels,
        )


def _detect_in_batch(detector: Any, batch: Sequence[_Input], threshold: float) -> Iterator[Detections]:
    with torch.no_grad():
        samples = detector.test_step(pseudo_collate([item.data for item in batch]))
    predictions = [sample.pred_instances for sample in samples]
    tensors = [torch.cat([part[key] for part in predictions]).float() for key in ("bboxes", "labels", "scores")]
    boundaries = np.cumsum([len(part) for part in predictions])[:-1]
    columns = (np.split(tensor.numpy(), boundaries) for tensor in copy_to_host(tensors))
    for item, boxes, labels, scores in zip(batch, *columns, strict=True):
        is_kept = scores >= threshold
        rows = [(box, int(label), False) for box, label in zip(boxes[is_kept].tolist(), labels[is_kept], strict=True)]
        yield ImageBoxes.from_rows(item.name, item.size, rows), scores[is_kept].tolist()
