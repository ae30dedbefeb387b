"""One interface to a run's training data, whether it is in memory or goes through an mmpretrain pipeline."""

import copy
import hashlib
import json
import math
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from mmengine.dataset import Compose
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner
from torch import Tensor
from torch.nn.functional import one_hot
from torch.utils.data import DataLoader

from ...data.formats.label_values import find_unlabelled_markers
from ...data.io.names import read_names
from ...utils.errors import UsageError
from ..engine.cached_result import append_content_digest, get_file_sizes
from ..engine.config_files import find_nodes
from ..engine.loading import replace_image_loader
from .arrays import ArrayDataset
from .image_files import LabelledImages

HOLD_OUT_INTERVAL = 3


class TrainingSet:
    """The N labelled images of the innermost training data set. Nothing in it leads to the runner or the true labels.

    An image is unlabelled if its label is negative or its class name is a marker such as ``-1``.

    Attributes:
        labels: ``(N,)`` the current training labels.
        trusted: ``(N,)`` marks the labels that are known to be right.
        record_indices: ``(N,)`` each image's index in the data set.
        is_class: ``(C,)`` is false for the markers in ``classes``.
        cfg: The run's config.
        files: Each image's path, unless the data set is in memory.
    """

    def __init__(self, runner: Runner) -> None:
        self.cfg = runner.cfg
        self.loader = runner.train_dataloader
        self.dataset = _unwrap_dataset(self.loader.dataset)
        self.preprocessor = (runner.model.module if is_model_wrapper(runner.model) else runner.model).data_preprocessor
        self.batch_size: int = self.loader.batch_size or self.loader.batch_sampler.batch_size
        self.in_memory = isinstance(self.dataset, ArrayDataset)
        records = [] if self.in_memory else self._list_records()
        labels = self.dataset.labels if self.in_memory else torch.tensor([int(row["gt_label"]) for row in records])
        self.classes = list(self.dataset.metainfo.get("classes") or map(str, range(int(labels.max()) + 1)))
        if labels.max() >= len(self.classes):
            index = int(labels.argmax())
            name = records[index].get("img_path", f"Image {index}")
            raise UsageError(f"{name} has the label {labels[index]}, outside 0 to {len(self.classes) - 1}.")
        markers = set() if self.in_memory else find_unlabelled_markers(set(map(str, self.classes)))
        self.is_class = torch.tensor([str(name) not in markers for name in self.classes], dtype=torch.bool)
        if not (labels >= 0).any():
            raise UsageError(f"All {len(labels)} training images are unlabelled: their labels are negative.")
        (self.record_indices,) = torch.where((labels >= 0) & self.is_class[labels.clamp(min=0)])
        self.unlabelled_count = len(labels) - len(self.record_indices)
        self.labels: Tensor = labels[self.record_indices]
        records = [records[index] for index in self.record_indices.tolist()] if records else []
        self.files = [Path(record["img_path"]) for record in records if "img_path" in record]
        is_trusted = [record.get("trusted", False) for record in records] or [False] * len(self.labels)
        self.trusted: Tensor = getattr(self.dataset, "trusted_marks", torch.tensor(is_trusted))

    @property
    def targets(self) -> Tensor:
        """The ``(N, C)`` one-hot labels."""
        return one_hot(self.labels, len(self.classes)).float()

    def get_stored_pixels(self, row: int) -> Any:
        """Return the BGR array of an mmpretrain data set that holds its images in memory, as its CIFAR does."""
        return self.dataset.get_data_info(int(self.record_indices[row]))["img"]

    def mark_trusted(self, list_path: str) -> None:
        """Mark the images that the text file ``list_path`` names, each by a suffix of its path."""
        rows_by_suffix: dict[tuple[str, ...], list[int]] = {}
        for row, file in enumerate(self.files):
            for start in range(len(file.parts)):
                rows_by_suffix.setdefault(file.parts[start:], []).append(row)
        for name in read_names(Path(list_path)):
            if len(matches := rows_by_suffix.get(Path(name.replace("\\", "/")).parts, [])) != 1:
                raise UsageError(f"{list_path} names '{name}', which matches {len(matches)} training images.")
            self.trusted[matches[0]] = True

    def require_trusted(self, min_count: int) -> None:
        counts = self.labels[self.trusted].bincount(minlength=len(self.classes))
        for name, count, is_class in zip(self.classes, counts, self.is_class, strict=True):
            if is_class and count < min_count:
                raise UsageError(f"The class '{name}' has {count} trusted images, and needs at least {min_count}.")

    def list_trusted_by_class(self) -> Tensor:
        (rows,) = torch.where(self.trusted)
        return rows[self.labels[rows].argsort(stable=True)]

    def split_trusted(self) -> tuple[Tensor, Tensor]:
        """Return a stratified split of the trusted rows: those to train on, and those to hold out."""
        rows = self.list_trusted_by_class()
        is_held_out = torch.arange(len(rows)) % HOLD_OUT_INTERVAL == 0
        return rows[~is_held_out], rows[is_held_out]

    def compute_key(self, *settings: object) -> str:
        """Return a digest of the data and ``settings``."""
        description = [settings, [file.parts[-2:] for file in self.files], get_file_sizes(self.files)]
        digest = hashlib.sha256(json.dumps(description, default=str).encode())
        for tensor in (self.labels, self.trusted, *([self.dataset.images] if self.in_memory else [])):
            digest.update(tensor.numpy().tobytes())
        return append_content_digest(digest.hexdigest()[:20], self.files)

    def get_input_settings(self) -> list[object]:
        """Return the settings that determine the batches of :meth:`iter_inputs`."""
        if self.in_memory:
            return [self.batch_size, *(getattr(self.dataset, name) for name in ("shift", "flip", "turn", "zoom"))]
        pipelines = [node["pipeline"] for node in find_nodes(self.cfg.get("train_dataloader"), "pipeline")]
        return [self.batch_size, pipelines, self._get_validation_pipeline(), self.cfg.get("data_preprocessor")]

    def compute_pixel_checksum(self) -> int:
        """Return a checksum of :meth:`get_stored_pixels`, or 0 where :meth:`compute_key` covers the pixels."""
        rows = range(0 if self.files or self.in_memory else len(self.labels))
        return sum((row + 1) * zlib.crc32(self.get_stored_pixels(row).tobytes()) for row in rows)

    def count_steps(self, epoch_count: int, image_count: int | None = None) -> int:
        return epoch_count * math.ceil((image_count or len(self.labels)) / self.batch_size)

    def shuffle_into_batches(self, rows: Tensor) -> tuple[Tensor, ...]:
        """Split ``rows`` into an epoch's batches. A last batch of one is dropped, since batch norm rejects it."""
        batches = rows[torch.randperm(len(rows))].split(self.batch_size)
        return batches[:-1] if len(batches) > 1 and len(batches[-1]) == 1 else batches

    def iter_inputs(self, batches: Sequence[Tensor], augment: bool) -> Iterator[Tensor]:
        """Yield each batch of rows as the model's input. Without ``augment``, the validation pipeline is used."""
        loader: Any = ({"inputs": self.dataset.get_pixels(rows, augment)} for rows in batches)
        if not self.in_memory:
            dataset = copy.copy(self.dataset)
            if not augment and (pipeline := self._get_validation_pipeline()):
                is_ours = isinstance(dataset, LabelledImages)
                dataset.pipeline = Compose(replace_image_loader(pipeline) if is_ours else pipeline)
            sampler = [self.record_indices[rows].tolist() for rows in batches]
            settings = {"num_workers": self.loader.num_workers, "collate_fn": self.loader.collate_fn}
            loader = DataLoader(dataset, batch_sampler=sampler, **settings)
        for batch in loader:
            yield self.preprocessor({"inputs": batch["inputs"]}, False)["inputs"]

    def set_labels(self, labels: Tensor) -> None:
        """Replace the training labels. Workers that have started see them only after ``restart_workers``."""
        self.labels = labels
        if self.in_memory:
            self.dataset.labels = labels
            return
        records = self._list_records()
        for index, label in zip(self.record_indices.tolist(), labels.tolist(), strict=True):
            records[index]["gt_label"] = label
        self.dataset.data_list = records
        if self.dataset.serialize_data:
            self.dataset.data_bytes, self.dataset.data_address = self.dataset._serialize_data()

    def _list_records(self) -> list[dict[str, Any]]:
        return [self.dataset.get_data_info(index) for index in range(len(self.dataset))]

    def _get_validation_pipeline(self) -> Any:
        loader = self.cfg.get("val_dataloader") or self.cfg.get("test_dataloader")
        return next((node["pipeline"] for node in find_nodes(loader, "pipeline")), None)


def _unwrap_dataset(dataset: Any) -> Any:
    while hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    if hasattr(dataset, "datasets"):
        raise UsageError("Label correction takes one data set, not a ConcatDataset. List all images in one CSV.")
    return dataset
