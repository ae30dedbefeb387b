"""Train a detector on corrected annotations, with the fast recipe or the user's config."""

import contextlib
import copy
import io
import math
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.config import Config
from mmengine.device import get_device
from mmengine.hooks import Hook
from mmengine.runner import Runner
from PIL import Image

from ...data.formats.coco import write_coco
from ...data.io.images import is_image
from ...data.records import Array, EditedBoxes, ImageBoxes
from ...features.backbone import Backbone
from ...features.networks import TimmBackbone
from ...utils.devices import cpu_has_bfloat16
from ...utils.errors import UsageError
from ...utils.output import create_output_directory, replace_file, stage_replacement
from ...utils.progress import show_progress
from ..engine.config_files import (
    apply_options,
    find_nodes,
    format_config,
    get_custom_imports,
    get_type_name,
    load_config,
)
from ..engine.loading import replace_image_loader
from .inference import detect_in_images, load_detector
from .runner import NoisyDetRunner

FAST_RECIPE = "fast/voc_uncorrected"


class DetectorRecipe:
    """A detector config adapted to a data set. The constructor validates it, before any long computation starts.

    Args:
        config: The user's config, whose schedule is kept. The default is the fast recipe, with a schedule that
            depends on ``count``.
        options: As for ``--cfg-options``.
        count: The number of training images.
        resolution: The fast recipe's long image side.
        backbone: Replaces the fast recipe's backbone if it is a ``TimmBackbone``.
        seed: The training seed.
    """

    def __init__(
        self, config: str | None, options: Sequence[str], count: int, resolution: int, backbone: Backbone, seed: int
    ) -> None:
        cfg = load_config(config or FAST_RECIPE)
        if not config:
            _adapt_fast_recipe(cfg, count, resolution, backbone)
        cfg.randomness = {**cfg.get("randomness", {}), "seed": seed}
        self.cfg = apply_options(cfg, options)
        self.device = backbone.device
        self.resolution = resolution
        self.pipeline = next(find_nodes(cfg.train_dataloader, "pipeline")).pipeline
        if (
            any(step.get("with_mask") for step in self.pipeline)
            or len(list(find_nodes(cfg.train_dataloader, "pipeline"))) > 2
        ):
            raise UsageError(
                f"{config} needs masks or a custom data set. Add AdaptiveCorrectionHook(audit=True) to it instead."
            )

    def run(self, directory: Path, classes: Sequence[str], images: Sequence[tuple[ImageBoxes, EditedBoxes]]) -> None:
        """Train or resume, and write ``config.py`` and ``model.pth`` to ``directory``."""
        if (directory / "model.pth").exists():
            return
        annotation_path = (directory / "train.json").absolute()
        if not annotation_path.exists():
            self._write_annotations(annotation_path, classes, images)
        cfg = self._build_config(annotation_path, classes)
        cfg.work_dir = str(create_output_directory(directory, "training"))
        cfg.visualizer.name = uuid.uuid4().hex
        if Path(cfg.work_dir, "last_checkpoint").exists():
            cfg.resume = True
            cfg.load_from = None

        with contextlib.redirect_stdout(io.StringIO()):  # The runner also writes its output to its log file.
            runner = NoisyDetRunner.from_cfg(cfg)
            runner.model.to(self.device)
            runner.register_hook(_ProgressBarHook())
            runner.train()
            cfg.resume = False
            replace_file(directory / "config.py", format_config(cfg).encode())
            with stage_replacement(directory / "model.pth") as path:
                runner.save_checkpoint(str(path.parent), path.name, save_optimizer=False, save_param_scheduler=False)

    def _write_annotations(
        self, path: Path, classes: Sequence[str], images: Sequence[tuple[ImageBoxes, EditedBoxes]]
    ) -> None:
        rows = (
            (str(_ensure_image_file(image, path.parent, index)), _apply_edit(image, edit), None)
            for index, (image, edit) in enumerate(images)
            if min(image.size) * self.resolution >= max(image.size)  # Otherwise the short side is resized to 0.
        )
        with stage_replacement(path) as temporary_path:
            write_coco(temporary_path, classes, rows, about="Corrected by noisy-det clean")

    def _build_config(self, annotation_path: Path, classes: Sequence[str]) -> Config:
        """Return a copy of the config that trains on ``annotation_path``, without validation, noise or correction."""
        cfg = copy.deepcopy(self.cfg)
        dataset = {
            "type": "CocoDataset",
            "ann_file": str(annotation_path),
            "data_prefix": {"img": ""},
            "metainfo": {"classes": list(classes)},
        }
        cfg.train_dataloader.dataset = dataset | {"pipeline": replace_image_loader(self.pipeline)}
        test_pipeline = next(find_nodes(cfg.test_dataloader, "pipeline")).pipeline
        cfg.test_dataloader.dataset = dataset | {"pipeline": replace_image_loader(test_pipeline), "test_mode": True}
        cfg.test_evaluator = {"type": "VOCMetric"}
        cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
        for node in find_nodes(cfg.model, "num_classes"):
            node.num_classes = len(classes)
        for key in ("label_noise", "box_noise", "more_noise"):
            cfg.pop(key, None)
        cfg.custom_hooks = [
            hook for hook in cfg.get("custom_hooks", []) if get_type_name(hook) != "AdaptiveCorrectionHook"
        ]
        cfg.custom_imports = {"imports": list(dict.fromkeys(["noisy_det", *get_custom_imports(cfg)]))}
        return cfg

    def predict(self, directory: Path, images: Sequence[ImageBoxes]) -> list[tuple[ImageBoxes, list[float]]]:
        """Return the boxes that the model in ``directory`` finds in each image, and their scores."""
        detector = load_detector(load_config(str(directory / "config.py")), str(directory / "model.pth")).to(
            self.device
        )
        return list(detect_in_images(detector, show_progress(images, "Scoring the model"), _read_named_bgr, 0))


def _read_named_bgr(image: ImageBoxes) -> tuple[str, Array]:
    return image.name, image.read_pixels()[..., ::-1].copy()


def _adapt_fast_recipe(cfg: Config, image_count: int, resolution: int, backbone: Backbone) -> None:
    epochs = min(max(math.ceil(2400 / image_count), 8), 30, math.ceil(160_000 / image_count))
    cfg.train_cfg.max_epochs = epochs
    cfg.param_scheduler[1].update(begin=epochs * 5 // 8, end=epochs)
    cfg.train_dataloader.batch_size = 8 if image_count >= 1000 else 4
    if isinstance(backbone, TimmBackbone):
        _set_backbone(cfg.model, backbone)
    if backbone.device.type == "cpu" and cpu_has_bfloat16():
        # The runner adapts AmpOptimWrapper to the CPU only if it sees no GPU.
        cfg.optim_wrapper.type = "AmpOptimWrapper" if get_device() == "cpu" else "CpuAmpOptimWrapper"
    for node in find_nodes(cfg, "scale"):
        node.scale = (resolution, resolution)


def _set_backbone(model: Any, backbone: TimmBackbone) -> None:
    weights = backbone.checkpoint and str(Path(backbone.checkpoint).absolute())
    model.backbone.update(model_name=backbone.name, checkpoint=weights, blocks=list(backbone.spec.blocks))
    model.neck.in_channels = backbone.width
    model.data_preprocessor.pad_size_divisor = backbone.stride
    anchors = model.rpn_head.anchor_generator
    anchors.scales = [scale * anchors.strides[0] / backbone.stride for scale in anchors.scales]
    anchors.strides = [backbone.stride]
    model.roi_head.bbox_roi_extractor.featmap_strides = [backbone.stride]


def _ensure_image_file(image: ImageBoxes, directory: Path, index: int) -> Path:
    """Return the absolute path of an image's file.

    An image in memory, or embedded in an annotation file, is saved as ``directory/images/INDEX.png``.
    """
    if image.pixels is None and is_image(image.file.name):
        return image.file.absolute()
    fallback_path = create_output_directory(directory, "images") / f"{index}.png"
    with stage_replacement(fallback_path) as path:
        Image.fromarray(image.read_pixels()).save(path, "PNG", compress_level=1)
    return fallback_path


def _apply_edit(image: ImageBoxes, edit: EditedBoxes) -> ImageBoxes:
    return image._replace(
        boxes=edit.boxes, labels=edit.labels, is_ignored=np.append(image.is_ignored, False)[edit.source]
    )


class _ProgressBarHook(Hook):
    def before_train(self, runner: Runner) -> None:
        self.steps = iter(show_progress(range(runner.max_iters - runner.iter), "Training the model"))
        next(self.steps, None)

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        next(self.steps, None)
