"""An epoch of CNN-4 on images in memory, beside a bare PyTorch loop and stock mmpretrain, and P-LC's correction."""

import tempfile
import uuid
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.device import get_device
from mmengine.registry import DATASETS
from mmpretrain.datasets import BaseDataset
from timing import Table, format_comparison, measure_seconds

from noisy_det.plugins.classification.runner import NoisyClsRunner
from noisy_det.plugins.engine.config_files import load_config

STOCK = "Stock mmpretrain"
BARE = "Bare PyTorch loop"
OURS = "Ours"
CASES = {"3,000 images": (3000, 5), "60,000 images": (60_000, 1)}


@DATASETS.register_module()
class RecordsInMemory(BaseDataset):
    """Serves arrays as mmpretrain's MNIST class does."""

    def __init__(self, count: int, **kwargs: Any) -> None:
        self.count = count
        super().__init__("", metainfo={"classes": list("0123456789")}, **kwargs)

    def load_data_list(self) -> list[dict[str, Any]]:
        return [
            {"img": image, "gt_label": int(label)} for image, label in zip(*generate_digits(self.count), strict=True)
        ]


def generate_digits(count: int) -> tuple[Any, Any]:
    return np.random.default_rng(0).integers(256, size=(count, 28, 28), dtype=np.uint8), np.arange(count) % 10


def build_runner(root: str, count: int, stock: bool = False) -> Any:
    cfg = load_config(
        "plc/mnist_idn40", [f"data_root={root}", f"work_dir={root}/{uuid.uuid4().hex}", "log_level=ERROR"]
    )
    cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
    cfg.default_hooks.checkpoint = None
    cfg.noise.update(kind="symmetric")
    if stock:
        head = {"type": "LinearClsHead", "num_classes": 10, "in_channels": 500}
        cfg.model = {"type": "ImageClassifier", "backbone": {"type": "CNN4"}, "head": head}
        cfg.data_preprocessor = {"mean": [33.3], "std": [78.6]}
        cfg.train_dataloader.dataset = {"type": "RecordsInMemory", "count": count, "pipeline": [{"type": "PackInputs"}]}
        cfg.train_dataloader.collate_fn = {"type": "default_collate"}
    runner = NoisyClsRunner.from_cfg(cfg)
    runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
    return runner


def run_bare_epoch(runner: Any) -> None:
    model = runner.model
    optimizer = runner.optim_wrapper.optimizer
    data = runner.train_dataloader.dataset
    images = (data.images.to(get_device()).permute(0, 3, 1, 2) - 33.3) / 78.6
    labels = data.labels.to(get_device())
    for rows in torch.randperm(len(labels)).split(64):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
        optimizer.step()


def measure() -> tuple[dict[str, Any], dict[str, Any]]:
    times: Table = {STOCK: {}, BARE: {}, OURS: {}}
    correction = {}
    for name, (count, repeats) in CASES.items():
        with tempfile.TemporaryDirectory() as root:
            for kind, array in zip(("images-idx3", "labels-idx1"), generate_digits(count), strict=True):
                header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
                Path(root, f"train-{kind}-ubyte").write_bytes(header + array.astype(np.uint8).tobytes())
            for variant in times:
                runner = build_runner(root, count, stock=variant == STOCK)
                if variant == OURS:
                    correction[name] = measure_seconds(partial(runner.call_hook, "before_train"), 1, 0)
                else:
                    runner._hooks = [
                        hook for hook in runner.hooks if not hook.__module__.endswith(("plc_hook", "noise_hook"))
                    ]
                    runner.call_hook("before_train")
                epoch = partial(run_bare_epoch, runner) if variant == BARE else runner.train_loop.run_epoch
                times[variant][name] = measure_seconds(epoch, repeats, warm_up=repeats > 1)
    rows = format_comparison(times, (STOCK,))
    rows.append(["Ours over the bare loop", *(f"{times[OURS][name] / times[BARE][name]:.2f}" for name in CASES)])
    rows.append(["P-LC's student, teacher and vote", *(f"{value:.1f} s" for value in correction.values())])
    return {"epoch": times, "plc": correction}, {"classifier": rows}
