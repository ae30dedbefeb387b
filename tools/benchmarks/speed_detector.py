"""A training step and inference of the paper's Faster R-CNN, beside stock mmdet's."""

import copy
import io
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import Any, NamedTuple

from timing import Table, format_comparison, get_peak_memory_gb, has_compiled_mmcv, measure_seconds, run_in_new_process

STOCK = "Stock mmdet"
OURS = "Ours"
AMP = "Ours, `--amp`"
PLAIN = "Ours, one head and no correction"
NARROW_MODEL_OPTIONS = (
    "model.backbone.base_channels=4",
    "model.backbone.stem_channels=4",
    "model.neck.in_channels=[16,32,64,128]",
    "model.roi_head.bbox_head.fc_out_channels=16",
    "model.train_cfg.rpn_proposal.max_per_img=20",
    "model.test_cfg.rpn.max_per_img=20",
)


class Case(NamedTuple):
    images: int
    size: tuple[int, int]
    boxes: int
    classes: int
    elongation: float = 2
    cpu_repeats: int = 4
    options: tuple[str, ...] = ()


CASES = {
    "VOC: 2 images of 600 x 800": Case(2, (600, 800), 3, 20),
    "1 image of 300 x 400": Case(1, (300, 400), 3, 20),
    "2 images, 500 thin boxes each, 1,200 classes": Case(2, (600, 800), 500, 1200, 30, cpu_repeats=1),
}
DRY_RUN_CASES = {"A narrow model": Case(1, (64, 64), 3, 20, cpu_repeats=1, options=NARROW_MODEL_OPTIONS)}


def measure(dry_run: bool = False) -> tuple[dict[str, Any], dict[str, Any]]:
    steps: Table = {}
    inference: Table = {}
    memory = {}
    for variant in (STOCK, OURS, AMP, PLAIN):
        result = measure_variant(variant, DRY_RUN_CASES) if dry_run else run_in_new_process(measure_variant, variant)
        steps[variant], memory[variant], inference[variant] = result
    inference = {variant: times for variant, times in inference.items() if times}
    unit = "ms" if max(steps[STOCK].values()) < 1 else "s"
    rows = format_comparison(steps, (STOCK,), unit)
    memory_cells = ["Peak memory, VOC", *map("{} GB".format, memory.values())]
    rows = [[*row, cell] for row, cell in zip(rows, memory_cells, strict=True)]
    measured = {"compiled_mmcv": has_compiled_mmcv(), "step": steps, "peak_gb": memory, "inference": inference}
    return measured, {"step": rows, "inference": format_comparison(inference, (STOCK,), unit)}


def measure_variant(variant: str, cases: dict[str, Case] = CASES) -> tuple[dict[str, float], float, dict[str, float]]:
    steps = {}
    inference = {}
    memory = 0.0
    for name, case in cases.items():
        step, predict = build_workloads(variant, case)
        steps[name] = measure_workload(step, case.cpu_repeats)
        memory = memory or get_peak_memory_gb()
        if variant in (STOCK, OURS):
            inference[name] = measure_workload(predict, min(case.cpu_repeats, 2))
    return steps, memory, inference


def measure_workload(work: Callable[[], object], cpu_repeats: int) -> float:
    import torch

    if torch.cuda.is_available():
        return measure_seconds(work, repeats=30, warm_up=5)
    return measure_seconds(work, cpu_repeats)


def build_workloads(variant: str, case: Case) -> tuple[Any, Any]:
    import torch

    from noisy_det.plugins.detection.convert import to_stock_model
    from noisy_det.plugins.engine.config_files import load_config
    from noisy_det.plugins.engine.runner import CpuAmpOptimWrapper

    # isort: split
    from mmdet.registry import HOOKS, MODELS
    from mmengine.device import get_device
    from mmengine.optim import AmpOptimWrapper, OptimWrapper
    from mmengine.registry import init_default_scope

    init_default_scope("mmdet")
    torch.manual_seed(0)
    options = ["model.backbone.init_cfg=None", f"model.roi_head.bbox_head.num_classes={case.classes}", *case.options]
    if variant == PLAIN:
        options += ["model.roi_head.num_heads=1", "model.expected_hooks=[]"]
    cfg = load_config("voc_noise40_40", options)
    model = MODELS.build(to_stock_model(cfg.model) if variant == STOCK else cfg.model)
    with redirect_stdout(io.StringIO()):
        model.init_weights()
    model.to(get_device())
    for hook in cfg.custom_hooks if variant in (OURS, AMP) else ():
        HOOKS.build(dict(hook, warmup=0)).attach(model)
    optimizer = torch.optim.SGD(
        [parameter for parameter in model.parameters() if parameter.requires_grad], 1e-6, 0.9, weight_decay=1e-4
    )
    amp = CpuAmpOptimWrapper if get_device() == "cpu" else AmpOptimWrapper
    wrapper = (amp if variant == AMP else OptimWrapper)(optimizer=optimizer)

    batch = make_batch(case)

    def copy_batch() -> dict[str, Any]:
        return batch | {"data_samples": copy.deepcopy(batch["data_samples"])}

    def predict() -> None:
        with torch.no_grad():
            model.eval().test_step(copy_batch())

    return lambda: model.train().train_step(copy_batch(), wrapper), predict


def make_batch(case: Case) -> dict[str, Any]:
    import torch
    from mmdet.structures import DetDataSample
    from mmengine.structures import InstanceData
    from speed_pooling import generate_boxes

    samples = []
    for _ in range(case.images):
        meta = {"img_shape": case.size, "ori_shape": case.size, "scale_factor": (1.0, 1.0), "img_path": ""}
        samples.append(DetDataSample(metainfo=meta))
        boxes = generate_boxes(case.boxes, case.size, case.elongation)
        labels = torch.randint(case.classes, (case.boxes,))
        samples[-1].gt_instances = InstanceData(bboxes=boxes, labels=labels)
    return {
        "inputs": list(torch.randint(256, (case.images, 3, *case.size), dtype=torch.uint8)),
        "data_samples": samples,
    }
