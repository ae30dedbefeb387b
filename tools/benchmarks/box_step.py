"""Measure what one CA-BBC step does to the boxes, on short trainings of the fast recipe at 40% + 40%."""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import record
import torch
from mmdet.registry import MODELS
from torch import Tensor
from torch.nn.functional import cosine_similarity, gelu

from noisy_det.corrector.box_ops import compute_edge_scales, compute_paired_iou
from noisy_det.papers import dual_head
from noisy_det.papers.batch import Annotations
from noisy_det.plugins.detection import NoisyDetRunner
from noisy_det.plugins.detection.frozen_vit import ProjectionNeck
from noisy_det.plugins.detection.noisy_dataset import get_ground_truth
from noisy_det.plugins.engine.config_files import load_config

CONFIG = "fast/voc_dual_head"
TRAIN_IMAGE_COUNT = 1250
MEASURED_IMAGE_COUNT = 400
TEST_IMAGE_COUNT = 600
WARM_UP = ["train_cfg.max_epochs=3", "custom_hooks.0.warmup=1", "custom_hooks.1.warmup=1"]
FINER = [
    "model.neck.type=FinerNeck",
    "model.rpn_head.anchor_generator.strides=[7]",
    "model.rpn_head.anchor_generator.scales=[5,10,20,40]",
    "model.roi_head.bbox_roi_extractor.featmap_strides=[7]",
]
# Each checkpoint's directory, options and epoch, and whether dropout is on while it scores boxes, as it is in training.
CHECKPOINTS = {
    "End of the warm-up": ("whole", [], 3, True),
    "The same, judged without dropout": ("whole", [], 3, False),
    "The same, trained with annotations as proposals": (
        "proposals",
        [*WARM_UP, "model.train_cfg.rcnn.sampler.add_gt_as_proposals=True"],
        3,
        True,
    ),
    "The same, with class-specific regression": (
        "specific",
        [*WARM_UP, "model.roi_head.bbox_head.reg_class_agnostic=False"],
        3,
        True,
    ),
    "The same, with a trained level at stride 7": ("finer", [*WARM_UP, *FINER], 3, True),
    "End of training": ("whole", [], 8, True),
}
# The five corrected epochs, each from the same warm-up.
TRAININGS = {
    "No box step": ("no_step", ["custom_hooks.0.step_size=0"]),
    "The fast recipe's step": ("whole", []),
    "Objectness alone, scaled by size": (
        "scaled",
        ["custom_hooks.0.step_size=1", "custom_hooks.0.step_unit=box", "custom_hooks.0.discrepancy_weight=0"],
    ),
}
PIXEL_STEPS = (200, 2000, 6000, 20_000)
RELATIVE_STEPS = (0.03, 0.1, 0.3, 1.0)
COLUMNS = {
    "Cosine, discrepancy": "cosine of discrepancy",
    "Cosine, objectness": "cosine of objectness",
    "α = 200": "pixel step 200",  # noqa: RUF001
    "α = 6000": "pixel step 6000",  # noqa: RUF001
    "Scaled by size": "relative step 0.3",
    "Objectness alone, scaled by size": "objectness alone, relative step 1",
    "Eq. 6 alone": "refinement",
    "α = 6000, then Eq. 6": "pixel step 6000, refinement",  # noqa: RUF001
    "Objectness, then Eq. 6": "objectness alone, relative step 1, refinement",
}


@MODELS.register_module()
class FinerNeck(ProjectionNeck):
    """Learn where in its patch each feature lies: a cell's channels also give its four quarters."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels)
        quarters = torch.nn.Sequential(torch.nn.Conv2d(in_channels, 4 * out_channels, 1), torch.nn.PixelShuffle(2))
        quarters[0].weight.data = self.project.weight.data.repeat_interleave(4, 0)
        self.project = quarters  # type: ignore[assignment]

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor]:
        projected = self.project(self.dropout(maps[0]).float())
        return (projected + self.mix(gelu(projected)),)


def get_trained_runner(work_dir: Path, options: list[str], epoch: int) -> Any:
    """Return a runner whose model has the weights of an epoch, after training if they are not there yet."""
    overrides = ["train_dataloader.batch_size=4", "default_hooks.checkpoint.max_keep_ckpts=8", f"work_dir={work_dir}"]
    overrides += ["optim_wrapper.type=AmpOptimWrapper", "val_cfg=None", "val_dataloader=None", "val_evaluator=None"]
    runner = NoisyDetRunner.from_cfg(load_config(CONFIG, [*options, *overrides]))
    if not (checkpoint := work_dir / f"epoch_{epoch}.pth").exists():
        runner.train()
    runner.load_checkpoint(str(checkpoint))
    runner.model.hooks = []
    runner.model.expected_hooks = []
    return runner


def compute_gradients(given: Annotations, judge: Any) -> tuple[Tensor, Tensor]:
    """Return the gradients of Eq. 2's discrepancy term and of its weighted objectness term."""
    with torch.enable_grad():
        boxes = given.boxes.clone().requires_grad_()
        probs = judge(boxes, given.image).logits.softmax(-1)
        terms = (dual_head.compute_box_objective(probs, *weights).sum() for weights in ((0, 1), (0.1, 0)))
        discrepancy, objectness = (torch.autograd.grad(term, boxes, retain_graph=True)[0] for term in terms)
    return discrepancy, objectness


def evaluate_steps(given: Annotations, judge: Any, true_boxes: Tensor) -> dict[str, Tensor]:
    """Return each box's change in IoU under each kind of step, and how well each term points at the true box."""
    discrepancy, objectness = compute_gradients(given, judge)
    area = given.extent.prod(1, keepdim=True) / dual_head.REFERENCE_AREA
    squares = compute_edge_scales(given.boxes) ** 2
    steps = {f"pixel step {size}": size * area * (discrepancy + objectness) for size in PIXEL_STEPS}
    steps |= {f"relative step {size:g}": size * squares * (discrepancy + objectness) for size in RELATIVE_STEPS}
    steps |= {
        f"objectness alone, relative step {10 * size:g}": 10 * size * squares * objectness for size in RELATIVE_STEPS
    }
    moved = {name: given.with_boxes(given.boxes - step) for name, step in steps.items()}
    for name, start in {"": given, **{f"{name}, ": annotations for name, annotations in moved.items()}}.items():
        moved[f"{name}refinement"] = dual_head.correct_labels(start, judge, temperature=0.4, refinement=0.75)
    before = compute_paired_iou(given.boxes, true_boxes)
    values = {"given IoU": before} | {
        name: compute_paired_iou(annotations.boxes, true_boxes) - before for name, annotations in moved.items()
    }
    terms = {"discrepancy": discrepancy, "objectness": objectness}
    return values | {
        f"cosine of {name}": cosine_similarity(term, given.boxes - true_boxes) for name, term in terms.items()
    }


@torch.no_grad()
def measure(runner: Any, dropout: bool) -> dict[str, float]:
    loader = runner.train_dataloader
    detector = runner.model.eval()
    values = defaultdict(list)
    detector.neck.train(dropout)
    detector.monitor.ground_truth = get_ground_truth(loader.dataset)
    torch.manual_seed(0)
    for index in range(MEASURED_IMAGE_COUNT):
        batch = detector.data_preprocessor(loader.collate_fn([loader.dataset[index]]))
        step, given = detector.correct(batch["inputs"], batch["data_samples"])
        true_boxes, labels = detector.monitor.match_ground_truth(batch["data_samples"][0])
        for name, value in evaluate_steps(given, step.judge, true_boxes).items():
            values[name].append(value[labels >= 0])
    means = {name: round(float(torch.cat(parts).mean()), 4) for name, parts in values.items()}
    return means | {"boxes": sum(map(len, values["given IoU"]))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-root", type=Path, default=Path("data/VOCdevkit"))
    parser.add_argument("--work-dir", type=record.create_work_directory, default="work_dirs/benchmarks/box_step")
    parser.add_argument("--only", nargs="+", help="the directories of the rows to measure, such as whole or finer")
    args = parser.parse_args()
    data = [f"data_root={args.data_root}"]
    for split, loader, count in (("train", "train", TRAIN_IMAGE_COUNT), ("val", "test", TEST_IMAGE_COUNT)):
        names = (args.data_root / f"VOC2007/ImageSets/Main/{split}.txt").read_text().split()[:count]
        (listing := args.work_dir.absolute() / f"{split}.txt").write_text("\n".join(names))
        data.append(f"{loader}_dataloader.dataset.ann_file={listing}")
    stored: Any = {"checkpoints": {}, "trainings": {}} | (record.load("box_step") or {})
    steps = stored["checkpoints"]
    scores = stored["trainings"]
    for name, (directory, options, epoch, dropout) in CHECKPOINTS.items():
        if directory in (args.only or [directory]) and not record.is_current(steps.get(name)):
            steps[name] = record.describe_origin() | measure(
                get_trained_runner(args.work_dir / directory, [*data, *options], epoch), dropout
            )
            record.save("box_step", stored)
    warmup_options = ["resume=True", f"load_from={args.work_dir / 'whole/epoch_3.pth'}"]
    for name, (directory, options) in TRAININGS.items():
        if directory in (args.only or [directory]) and not record.is_current(scores.get(name)):
            metrics = get_trained_runner(args.work_dir / directory, [*data, *warmup_options, *options], 8).test()
            scores[name] = record.describe_origin() | {
                f"mAP{iou}": round(100 * metrics[f"pascal_voc/AP{iou}"], 1) for iou in (50, 75)
            }
            record.save("box_step", stored)
    rows = [[name, *(f"{steps[name][key]:+.3f}" for key in COLUMNS.values())] for name in CHECKPOINTS]
    record.publish("box_step", [["Checkpoint", *COLUMNS], *rows])
    rows = [[name, str(scores[name]["mAP50"]), str(scores[name]["mAP75"])] for name in TRAININGS]
    record.publish("box_step_training", [["Box step", "mAP50", "mAP75"], *rows])


if __name__ == "__main__":
    main()
