"""Correct labels from a frozen backbone's features, with or without trusted images."""

from pathlib import Path
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.registry import HOOKS
from torch import Tensor

from ... import corrector
from ...corrector.images.duplicates import find_duplicates
from ...corrector.labels.pipeline import estimate_image_labels
from ...data.io.images import convert_to_rgb, decode_image
from ...data.records import Array
from ...features.embeddings import extract_image_descriptors
from ...features.networks import TimmBackbone
from ...utils.distributed import ProcessGroup
from ...utils.errors import check_range
from ...utils.progress import hide_progress, show_progress
from ..engine.reporting import redirect_to_runner_log
from .label_hook import LabelHook
from .training_set import TrainingSet

# Above one half, so that the given label is trained on, while the audit still lists the other class as a suggestion.
REVIEW_ONLY_LABEL_WEIGHT = 0.51


@HOOKS.register_module()
class AdaptiveLabelHook(LabelHook):
    """Evaluate the labels as ``noisy-det clean`` does, and train on each image's most probable class.

    Args:
        backbone: Arguments for :class:`noisy_det.features.networks.TimmBackbone`.
        trusted: As for :class:`LabelHook`.
        audit: As for :class:`LabelHook`.
        resolution: The side of the backbone's square input, by default 224. Less is faster, and less accurate.
    """

    def __init__(
        self,
        backbone: dict[str, Any] | None = None,
        trusted: str | None = None,
        audit: bool = False,
        resolution: int | None = None,
    ) -> None:
        self.resolution = resolution and int(check_range("resolution", resolution, 16, 2048))
        super().__init__(trusted, audit, backbone=dict(backbone or {}))

    def get_recipe(self, data: TrainingSet) -> object:
        return self.settings, self.resolution

    def get_version(self, data: TrainingSet) -> int:
        return corrector.ALGORITHM_VERSION

    def prepare(self, data: TrainingSet) -> None:
        def read_image(row: int) -> Array:
            if data.files:
                return decode_image(data.files[row])
            if data.in_memory:
                return convert_to_rgb(data.dataset.images[row].numpy())
            return convert_to_rgb(data.get_stored_pixels(row))[..., ::-1]

        backbone = TimmBackbone(**self.settings["backbone"]).to(get_device())
        process_group = ProcessGroup.from_default_group()
        track = hide_progress if process_group.rank else show_progress
        with redirect_to_runner_log():
            self._descriptors = extract_image_descriptors(
                read_image, len(data.labels), backbone, self.resolution, track, process_group
            )

    def correct(self, data: TrainingSet, scratch: Path) -> Tensor:
        copy_groups = find_duplicates(self._descriptors).picture
        with redirect_to_runner_log():
            posterior, is_review_only = estimate_image_labels(
                self._descriptors, data.labels, data.trusted, copy_groups, data.classes
            )
        posterior = torch.where(posterior.any(1, keepdim=True), posterior, data.targets)
        return posterior.lerp(data.targets, REVIEW_ONLY_LABEL_WEIGHT * is_review_only[:, None])
