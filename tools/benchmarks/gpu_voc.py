"""Train the paper's headline config and its variants on VOC 2007 ``train``, and score them on ``val``."""

import argparse
import hashlib
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import record
from speed_detector import NARROW_MODEL_OPTIONS

from noisy_det.plugins.detection.runner import NoisyDetRunner
from noisy_det.plugins.engine.config_files import load_config

RESULT_NAME = "gpu_voc"
OPTIONS = (
    "train_dataloader.dataset.datasets.0.ann_file=VOC2007/ImageSets/Main/train.txt",
    "train_dataloader.dataset.datasets.1.type=None",  # Drops VOC 2012.
    "test_dataloader.dataset.ann_file=VOC2007/ImageSets/Main/val.txt",
    "default_hooks.checkpoint.max_keep_ckpts=1",
    "randomness.seed=0",
    "resume=True",
)
DRY_RUN_OPTIONS = (
    "model.backbone.init_cfg=None",
    *NARROW_MODEL_OPTIONS,
    "train_cfg.max_epochs=1",
    "train_dataloader.dataset.datasets.0.indices=4",
    "train_dataloader.dataset.datasets.0.pipeline.2.scale=(64,64)",
    "test_dataloader.dataset.indices=2",
    "test_dataloader.dataset.pipeline.1.scale=(64,64)",
    *(f"{split}_dataloader.num_workers=0" for split in ("train", "test")),
    *(f"{split}_dataloader.persistent_workers=False" for split in ("train", "test")),
    "log_level=WARNING",
)


class Variant(NamedTuple):
    title: str
    config: str
    options: tuple[str, ...] = ()


VARIANTS = {
    "dual_head": Variant("Dual-head correction", "voc_noise40_40"),
    "no_cabbc": Variant("Two heads, no CA-BBC", "ablations/no_cabbc"),
    "uncorrected": Variant("Uncorrected", "baselines/uncorrected"),
    "clean": Variant("Clean annotations", "baselines/uncorrected", ("label_noise=0", "box_noise=0")),
    "adaptive": Variant("Adaptive", "voc_noise40_40_adaptive"),
}


def build_runner(name: str, args: argparse.Namespace) -> NoisyDetRunner:
    variant = VARIANTS[name]
    options = [*OPTIONS, *variant.options, *(DRY_RUN_OPTIONS if args.dry_run else ()), *args.cfg_options]
    cfg = load_config(variant.config, options)
    digest = hashlib.sha256(repr(options).encode()).hexdigest()[:8]
    cfg.update(data_root=str(args.data_root), work_dir=str(args.work_dir / f"{name}-{digest}"))
    cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None)  # Only the last checkpoint is scored.
    cfg.visualizer.name = name
    if name == "adaptive" and args.backbone:
        cfg.custom_hooks[0].backbone = {"checkpoint": args.backbone}
    if name == "adaptive" and args.dry_run:
        cfg.custom_hooks[0].update(resolution=84, detector="none", segmenter="none")
    return NoisyDetRunner.from_cfg(cfg)


def measure_variant(name: str, args: argparse.Namespace) -> dict[str, Any]:
    runner = build_runner(name, args)
    is_resumed = Path(runner.work_dir, "last_checkpoint").exists()
    start = time.perf_counter()
    runner.train()
    minutes = None if is_resumed else round((time.perf_counter() - start) / 60, 1)
    metrics = runner.test()
    return {
        "config": VARIANTS[name].config,
        "options": args.cfg_options,
        "jobs": args.jobs,
        "minutes": minutes,
        "last_epoch": {key: round(value, 4) for key, value in runner.model.monitor.compute_means().items()},
        **{f"mAP{iou}": round(100 * metrics[f"pascal_voc/AP{iou}"], 1) for iou in (50, 75)},
    }


def ensure_result(name: str, args: argparse.Namespace) -> dict[str, Any]:
    result = (record.load(RESULT_NAME) or {}).get(name, {})
    if not record.is_current(result) or result["options"] != args.cfg_options:
        result = measure_variant(name, args)
        record.update(RESULT_NAME, name, result)
    return result


def run(args: argparse.Namespace) -> None:
    if args.dry_run:
        for name in VARIANTS:
            print(name, measure_variant(name, args))
        return
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(partial(ensure_result, args=args), VARIANTS))
    rows = [
        [variant.title, str(result["mAP50"]), str(result["mAP75"])]
        for variant, result in zip(VARIANTS.values(), results, strict=True)
    ]
    record.publish(RESULT_NAME, [["Training", "mAP50", "mAP75"], *rows])
