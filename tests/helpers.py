"""Small models, batches and runs for the tests."""

import gc
import json
import subprocess
import sys
import uuid
from pathlib import Path
from types import FunctionType, ModuleType

import mmdet
import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.mask import BitmapMasks
from mmengine.config import Config
from mmengine.registry import RUNNERS, init_default_scope
from mmengine.structures import InstanceData

from noisy_det.plugins.engine.config_files import load_config

ROOT = Path(__file__).parents[1]
MMDET = Path(mmdet.__file__).parent / ".mim"
STOCK_CONFIGS = {
    "faster": "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
    "mask": "mask_rcnn/mask-rcnn_r50_fpn_1x_coco.py",
    "cascade": "cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py",
    "cascade_mask": "cascade_rcnn/cascade-mask-rcnn_r50_fpn_1x_coco.py",
}


def narrow_resnet(model):
    """Divide the width of a config's ResNet-50 by 16."""
    assert model.neck.in_channels == [256, 512, 1024, 2048]
    model.backbone.update(base_channels=4, stem_channels=4, init_cfg=None)
    model.neck.in_channels = [16, 32, 64, 128]


def load_stock_model(name, **changes):
    """One of mmdet's model configs, with a narrow backbone and few RoIs."""
    model = Config.fromfile(MMDET / "configs" / STOCK_CONFIGS.get(name, name)).model
    narrow_resnet(model)
    if "roi_head" in model:
        model.train_cfg.rpn_proposal.max_per_img = 20
        for head in model.roi_head.bbox_head if "cascade" in name else [model.roi_head.bbox_head]:
            head.fc_out_channels = 16
    cfg = Config(dict(model=model))
    cfg.merge_from_dict({f"model.{key}": value for key, value in changes.items()})
    return cfg.model


def build_detector(model, *hooks, **changes):
    """Build a detector; with hooks or changes, as a NoiseResistantRCNN."""
    init_default_scope("mmdet")
    if hooks or changes:
        model = model.copy()
        model.update(type="NoiseResistantRCNN", **dict(expected_hooks=[]) | changes)
    detector = MODELS.build(model)
    for hook in hooks:
        hook.attach(detector)
    return detector.train()


def make_batch(boxes=([[8, 8, 40, 44], [30, 20, 60, 60]], [[4, 24, 50, 56]])):
    samples = []
    for image_boxes in boxes:
        sample = DetDataSample(metainfo=dict(img_shape=(64, 64), pad_shape=(64, 64), scale_factor=(1, 1), img_path="a"))
        sample.gt_instances = InstanceData(
            bboxes=torch.tensor(image_boxes).float().view(-1, 4),
            labels=torch.arange(len(image_boxes)) + 1,
            masks=BitmapMasks(torch.ones(len(image_boxes), 64, 64, dtype=torch.uint8).numpy(), 64, 64),
        )
        samples.append(sample)
    return torch.randn(len(samples), 3, 64, 64, generator=torch.Generator().manual_seed(1)), samples


def get_demo_options(scenes, work_dir, epochs=1):
    """Return options that shorten a demo config to a few steps, with no warm-up."""
    return [
        f"data_root={scenes}",
        f"work_dir={work_dir}",
        f"train_cfg.max_epochs={epochs}",
        "train_cfg.val_interval=1",
        "default_hooks.logger.interval=1",
        "default_hooks.checkpoint.interval=1",
        "custom_hooks.0.warmup=0",
        "custom_hooks.1.warmup=0",
    ]


def load_demo_config(scenes, work_dir, *options, epochs=1):
    return load_config("demo/dual_head", [*get_demo_options(scenes, work_dir, epochs), *options])


def train(cfg):
    cfg.visualizer.name = uuid.uuid4().hex  # A process has one visualiser per name, bound to its first work_dir.
    runner = RUNNERS.build(cfg)
    runner.train()
    return runner


def read_logged_values(work_dir):
    """Return the last value of everything that a run logged."""
    lines = sorted(Path(work_dir).glob("*/vis_data/scalars.json"))[-1].read_text().splitlines()
    return {key: value for line in lines for key, value in json.loads(line).items()}


def run_python(*arguments, **kwargs):
    result = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **kwargs)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def read_directory_tree(root):
    return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def iter_reachable_tensors(*roots):
    """Yield each tensor or array reachable through attributes and containers, but not through module globals."""
    seen = {}
    queue = list(roots)
    while queue:
        if id(item := queue.pop()) not in seen and not isinstance(item, type | ModuleType | FunctionType):
            seen[id(item)] = item
            if isinstance(item, torch.Tensor | np.ndarray):
                yield item
            queue += gc.get_referents(item)
