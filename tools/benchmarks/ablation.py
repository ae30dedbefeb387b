"""Ablate the box corrector's rules, on injected and on real errors.

The networks are trained once for each trial, with the inputs and the cache that ``noisy-det clean`` uses. A variant
and a seed then fit only the scoring models. Each result is saved at once, so an interrupted run resumes.
"""

import argparse
import json
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from error_scores import Edit, apply_edit, get_rows, score_run
from error_sets import REAL_SETS, SETS, Trial, load_trial, write_coco
from real_error_scores import score_kinds
from torch import Tensor

from noisy_det import data
from noisy_det.api.usable_subset import UsableSubset
from noisy_det.audit import THRESHOLD
from noisy_det.audit.findings import list_findings
from noisy_det.corrector.boxes.config import BoxConfig
from noisy_det.corrector.boxes.decision import fit_scoring_models
from noisy_det.corrector.boxes.networks.features import DatasetFeatures
from noisy_det.corrector.boxes.networks.inference import (
    build_image_records,
    extract_dataset_features,
    load_or_train_networks,
)
from noisy_det.corrector.boxes.networks.training import CorrectionContext
from noisy_det.corrector.boxes.pipeline import build_estimates, select_annotations
from noisy_det.corrector.serialization import deserialize, serialize
from noisy_det.data.records import ImageBoxes
from noisy_det.data.results.estimates import Estimates
from noisy_det.data.validation.inspection import find_defects
from noisy_det.features.backbone import Backbone
from noisy_det.features.maps import RESOLUTIONS
from noisy_det.features.networks import load_backbone
from noisy_det.features.pyramid import Pyramid
from noisy_det.noise import BoxNoise
from noisy_det.utils.distributed import SINGLE_PROCESS
from noisy_det.utils.output import replace_file
from noisy_det.utils.progress import hide_progress

CPU = torch.device("cpu")
HOOK_THRESHOLD = 0.5
HEAVY_NOISE = {
    "heavy": BoxNoise(label_noise=0.4, box_noise=0.4),
    "spurious": BoxNoise(box_noise=0.1, spurious=0.25),
}
TRIALS = [
    *SETS,
    *(f"{name}_real" for name in REAL_SETS),
    *(f"{name}_{variant}" for name in ("voc", "bccd") for variant in (*HEAVY_NOISE, "clean")),
]
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    **{f"no_{rule}": {f"rules.{rule}": False} for rule in vars(BoxConfig().rules)},
    "no_severity_tilt": {"classifier.calibration.severity_tilt": 0.0},
    "no_severity_cutoffs": {"classifier.calibration.severity_cutoffs": (2.0,)},
    "no_invisible_fraction": {"invisible_fraction": 0.0},
}


class FeaturePass(NamedTuple):
    features: DatasetFeatures
    folds: Tensor
    skill: float


def override_config(config: Any, overrides: dict[str, Any]) -> Any:
    """Return a copy of a nested dataclass with the values at some dotted paths replaced."""
    for path, value in overrides.items():
        name, _, rest = path.partition(".")
        config = replace(config, **{name: override_config(getattr(config, name), {rest: value}) if rest else value})
    return config


def build_trial(root: Path, name: str, max_images: int | None) -> Trial:
    """Build a trial of ``error_sets``, or ``SET_heavy`` or ``SET_spurious``, on its first ``max_images`` images."""
    source, _, variant = name.partition("_")
    built = load_trial(root, f"{source}_clean" if variant in HEAVY_NOISE else name)
    truth = built.truth[:max_images]
    given = built.given[:max_images]
    if variant in HEAVY_NOISE:
        edits = HEAVY_NOISE[variant].apply(truth, len(built.classes))
        given = [image.apply_edit(edit) for image, edit in zip(truth, edits, strict=True)]
    return Trial(built.classes, truth, given, faults=0)


def select_usable_subset(built: Trial, path: Path) -> UsableSubset:
    """Read the given annotations back from a COCO file, and ignore the defective ones, as the command does."""
    write_coco(path, built.classes, built.given)
    dataset = data.load(path, images=built.given[0].file.parent)
    return UsableSubset(dataset.images, list(range(len(dataset))), find_defects(dataset))


def extract_features(images: list[ImageBoxes], backbone: Backbone, steps: int | None) -> FeaturePass:
    config = BoxConfig()
    pyramid = Pyramid(images, backbone, RESOLUTIONS[0])
    annotations = select_annotations(images, config, pyramid.device).annotations
    context = CorrectionContext(pyramid, annotations, config.features, steps, 0, hide_progress, SINGLE_PROCESS)
    records = build_image_records(context)
    networks = load_or_train_networks(context, records)
    extracted = networks and extract_dataset_features(context, records, networks)
    if not (networks and extracted):
        raise ValueError("The trial has no box that the networks can be trained on.")
    return FeaturePass(*extracted, networks.state.skill)


def score_estimates(built: Trial, estimates: Estimates, name: str) -> dict[str, Any]:
    """Score at the threshold of ``clean``, or for heavy noise at that of the training hook."""
    threshold = HOOK_THRESHOLD if name.partition("_")[2] in HEAVY_NOISE else THRESHOLD
    edits = [Edit._make(finding[: len(Edit._fields)]) for finding in list_findings(built.given, estimates, threshold)]
    applied = [edit for edit in edits if edit.applied]
    images = [get_rows(image) for image in built.given]
    for edit in applied:
        images[edit.image] = apply_edit(images[edit.image], edit)
    scores = score_run(built, images, applied)
    result = {
        "errors": scores["errors"]["before"],
        "removed": scores["errors"]["before"] - scores["errors"]["after"],
        "applied": len(applied),
        "harmful": sum(scores["harmful"].values()),
    }
    if name.endswith("_real"):
        result["precision"] = {kind: row["average_precision"] for kind, row in score_kinds(built, edits).items()}
    return result


def run_trial(name: str, args: argparse.Namespace) -> None:
    built = build_trial(args.data, name, args.max_images)
    subset = select_usable_subset(built, args.work_dir / f"{name}.coco.json")
    features_path = args.work_dir / f"{name}.safetensors"
    if not features_path.exists():
        replace_file(features_path, serialize(extract_features(subset.images, load_backbone(), args.steps)))
    features, folds, skill = deserialize(features_path.read_bytes(), FeaturePass)
    print(f"{name}: the networks' skill is {skill:.3f}", flush=True)
    selection = select_annotations(subset.images, BoxConfig(), CPU)
    for seed, variant in product(args.seeds, args.variants):
        path = args.work_dir / f"{name}-{seed}-{variant}.json"
        if path.exists():
            continue
        config = override_config(BoxConfig(), VARIANTS[variant])
        torch.manual_seed(seed)
        fitted = fit_scoring_models(features, folds, selection.select_trusted(None), selection.ignored, config)
        estimates = (
            build_estimates(subset.images, selection, fitted[1]) if fitted else Estimates.unjudged(subset.images)
        )
        replace_file(path, json.dumps(score_estimates(built, subset.expand_estimates(estimates), name)).encode())


def collect_results(work_directory: Path) -> dict[str, dict[str, dict[str, Any]]]:
    """Return the results by trial, seed and variant."""
    results: dict[str, dict[str, dict[str, Any]]] = {}
    for path in sorted(work_directory.glob("*-*-*.json")):
        name, seed, variant = path.stem.split("-")
        results.setdefault(name, {}).setdefault(seed, {})[variant] = json.loads(path.read_text())
    return results


def format_table(results: dict[str, dict[str, dict[str, Any]]]) -> str:
    """Tabulate the errors removed, as mean and standard deviation over the seeds, and the mean of the harmful edits."""

    def format_cell(runs: list[dict[str, Any]]) -> str:
        if not runs:
            return "not run"
        removed = [100 * run["removed"] / max(run["errors"], 1) for run in runs]
        harmful = np.mean([run["harmful"] for run in runs])
        return f"{np.mean(removed):.1f} ± {np.std(removed):.1f}%, {harmful:.0f}"

    rows = [["Variant", *results], ["---"] * (1 + len(results))]
    for variant in VARIANTS:
        runs = [[run[variant] for run in seeds.values() if variant in run] for seeds in results.values()]
        rows.append([variant, *map(format_cell, runs)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", default=TRIALS, help=f"default: {', '.join(TRIALS)}")
    parser.add_argument("--data", type=Path, default=Path("data"), help="the directory that holds the data sets")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/ablation"), help="empty it after code changes")
    parser.add_argument("--variants", nargs="+", default=list(VARIANTS), choices=VARIANTS)
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--max-images", type=int, help="use only this many images of each trial")
    parser.add_argument("--steps", type=int, help="of each network's training")
    args = parser.parse_args()
    args.work_dir.mkdir(parents=True, exist_ok=True)
    for name in args.trials:
        run_trial(name, args)
    results = collect_results(args.work_dir)
    replace_file(args.work_dir / "ablation.json", json.dumps(results, indent=1).encode())
    print(format_table(results))


if __name__ == "__main__":
    main()
