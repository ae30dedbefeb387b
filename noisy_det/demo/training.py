"""One of the demo's training runs."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from ..plugins.detection.runner import NoisyDetRunner
from ..plugins.engine.config_files import load_config
from ..plugins.engine.reporting import ProgressHook
from .figure import draw_corrections


def train_detector(
    config: str,
    figure_path: Path,
    data_root: Path,
    work_dir: Path,
    seed: int,
    options: Sequence[str],
    report_progress: Callable[[float], None],
) -> list[float]:
    """Train on the scenes in ``data_root``, and return mAP50 and mAP75 in percent."""
    torch.set_num_threads(1)
    cfg = load_config(config, [f"noise_seed={seed}", f"randomness.seed={seed}", *options])
    cfg.data_root = str(data_root)
    cfg.work_dir = str(work_dir)
    runner = NoisyDetRunner.from_cfg(cfg)
    runner.register_hook(ProgressHook(report_progress))
    detector = runner.train()
    if detector.hooks:
        draw_corrections(detector, runner.train_dataloader, figure_path)
    return [100 * runner.message_hub.get_scalar(f"val/pascal_voc/AP{iou}").current() for iou in (50, 75)]
