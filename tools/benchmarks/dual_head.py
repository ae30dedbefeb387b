"""Train variants of the paper's method on the fast recipe, for docs/dual-head.md. Up-to-date runs are skipped."""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import record
from experiments import DUAL, get_epoch_options, get_noise_options, get_seed_options
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

from noisy_det.papers.batch import Annotations
from noisy_det.plugins.detection import NoisyDetRunner
from noisy_det.plugins.detection.hooks import SoftLabelHook
from noisy_det.plugins.detection.step import Step
from noisy_det.plugins.engine.config_files import load_config

WARM_EPOCHS = 3


class Variant(NamedTuple):
    """``recipe`` holds from the first step, and ``method`` acts after the warm-up, which variants then share."""

    method: tuple[str, ...] = ()
    recipe: tuple[str, ...] = ()
    flips: bool = False


NO_STEP = ("custom_hooks.0.step_size=0",)
SEARCH = ("custom_hooks.0.search_pairs=8",)
LONGER = *get_epoch_options(12), "custom_hooks.0.warmup=0.25", "custom_hooks.1.warmup=0.25"
SEEDS = {"": (), "_seed1": get_seed_options(1), "_seed2": get_seed_options(2)}
VARIANTS = {
    **{f"no_step{suffix}": Variant(NO_STEP, options) for suffix, options in SEEDS.items()},
    **{f"search{suffix}": Variant(SEARCH, options) for suffix, options in SEEDS.items()},
    "twice": Variant((*NO_STEP, "custom_hooks.1.type=RefineTwiceHook")),
    "overlap": Variant(tuple(f"model.train_cfg.rcnn.assigner.{key}_iou_thr=0.4" for key in ("pos", "neg"))),
    "search_longer": Variant(SEARCH, LONGER),
    "search_flips": Variant(SEARCH, flips=True),
    "clean": Variant((*NO_STEP, "custom_hooks.1.refinement=0"), get_noise_options(0)),
}
TITLES = {
    "no_step": "No box step",
    "search": "The search in place of the gradient step",
    "search_longer": "The same, with nine corrected epochs for five",
    "search_flips": "The search, with flips",
    "twice": "No box step, and Eq. 6 applied twice",
    "overlap": "The gradient step, with RoIs positive from an IoU of 0.4",
    "clean": "Clean annotations, with no box step and no refinement",
}


@HOOKS.register_module()
class RefineTwiceHook(SoftLabelHook):
    """Apply Eq. 6 again, at the box that it gave."""

    def correct(self, annotations: Annotations, step: Step) -> Annotations:
        refined = super().correct(annotations, step)
        return refined.with_boxes(super().correct(refined, step).boxes)


class _WarmupFinished(Exception):
    pass


class _StopAfterWarmupHook(Hook):
    def before_train_epoch(self, runner: Any) -> None:
        if runner.epoch == WARM_EPOCHS:
            raise _WarmupFinished


def build_runner(variant: Variant, directory: Path, args: argparse.Namespace, *overrides: str) -> Any:
    options = [f"data_root={args.data_root}", f"work_dir={directory}", "optim_wrapper.type=AmpOptimWrapper"]
    options += ["val_cfg=None", "val_dataloader=None", "val_evaluator=None"]
    cfg = load_config(DUAL, [*options, *variant.recipe, *overrides])
    if variant.flips:
        cfg.train_dataloader.dataset.pipeline.insert(-1, {"type": "RandomFlip", "prob": 0.5})
    return NoisyDetRunner.from_cfg(cfg)


def warm_up(variant: Variant, args: argparse.Namespace) -> Path:
    """Train until the hooks would start, unless another variant has."""
    directory = args.work_dir / "-".join(
        ["warm", Path(DUAL).name, *variant.recipe, *(["flips"] if variant.flips else [])]
    )
    if not (checkpoint := directory / f"epoch_{WARM_EPOCHS}.pth").exists():
        runner = build_runner(variant, directory, args, "resume=True")
        runner.register_hook(_StopAfterWarmupHook())
        with suppress(_WarmupFinished):
            runner.train()
    return checkpoint


def run(name: str, args: argparse.Namespace) -> dict[str, Any]:
    variant = VARIANTS[name]
    directory = args.work_dir / name
    start = [] if (directory / "last_checkpoint").exists() else [f"load_from={warm_up(variant, args)}"]
    runner = build_runner(variant, directory, args, "resume=True", *start, *variant.method)
    runner.train()
    annotations = {key: round(float(value), 3) for key, value in runner.model.monitor.compute_means().items()}
    metrics = runner.test()
    scores = {f"mAP{iou}": round(100 * metrics[f"pascal_voc/AP{iou}"], 1) for iou in (50, 75)}
    return record.describe_origin() | variant._asdict() | scores | annotations


def publish() -> None:
    stored = record.load("dual_head_variants") or {}
    rows = [["Variant", "mAP50, seeds 0 to 2", "mAP75", "Box IoU"]]
    for name, title in TITLES.items():
        if any(runs := [stored.get(name + suffix, {}) for suffix in SEEDS]):
            cells = (", ".join(str(run.get(key, "-")) for run in runs) for key in ("mAP50", "mAP75", "iou"))
            rows.append([title, *cells])
    record.publish("dual_head_variants", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*VARIANTS], help=f"out of {', '.join(VARIANTS)}")
    parser.add_argument("--data-root", type=Path, default=Path("data/VOCdevkit"))
    parser.add_argument("--work-dir", type=record.create_work_directory, default="work_dirs/benchmarks/dual_head")
    args = parser.parse_args()
    for name in args.names:
        if not record.is_current((record.load("dual_head_variants") or {}).get(name)):
            result = run(name, args)
            record.save("dual_head_variants", (record.load("dual_head_variants") or {}) | {name: result})
    publish()


if __name__ == "__main__":
    main()
