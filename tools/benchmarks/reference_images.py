"""Measure what 20 corrected images gain on the other images of the real pairs, and whether the intervals hold."""

import argparse
import csv
from pathlib import Path
from typing import Any

import numpy as np
import record
import torch
from clean_runs import run_clean
from error_scores import classify_edit, get_rows
from error_sets import TITLES, Trial, add_trial_arguments, load_trial, write_coco
from real_error_scores import is_loose, match_given_boxes

from noisy_det.audit.findings import LOOSE_BOX, MISSING
from noisy_det.corrector.evidence.pipeline import Annotations
from noisy_det.corrector.reference.comparison import Reference, compare_with_reference
from noisy_det.corrector.reference.rates import estimate_rates
from noisy_det.data.results.estimates import Estimates

PAIRS = "kitti", "nwpu"
REFERENCE_COUNT = 20
COVERAGE_DRAWS = 1000


def read_sample(inputs: Trial, directory: Path) -> list[int]:
    """Return the images that ``noisy-det sample`` picks from a run without a reference."""
    run_clean(inputs, directory)
    record.run_noisy_det("sample", directory / "out", "--count", REFERENCE_COUNT)
    lines = csv.DictReader((directory / "out/sample.csv").read_text("utf-8-sig").splitlines())
    names = {Path(line["image"]).stem for line in lines}
    return [index for index, image in enumerate(inputs.given) if image.name in names]


def measure_gain(inputs: Trial, indices: list[int], directory: Path) -> dict[str, int]:
    """Give the key's annotations of ``indices`` to the command, and score what it writes for the other images."""
    directory.mkdir(parents=True, exist_ok=True)
    write_coco(directory / "reference.json", inputs.classes, [inputs.truth[index] for index in indices])
    run = run_clean(inputs, directory, "--reference", directory / "reference.json")
    others = sorted(set(range(len(inputs.given))) - set(indices))

    def count_loose(images: list[dict[Any, Any]]) -> int:
        boxes = [np.reshape([box for box, _ in images[index].values()], (-1, 4)) for index in others]
        given = [inputs.given[0]._replace(boxes=rows, is_ignored=np.zeros(len(rows), bool)) for rows in boxes]
        iou = match_given_boxes(inputs._replace(given=given, truth=[inputs.truth[index] for index in others]))
        return int(is_loose(np.array(list(iou.values()))).sum())

    applied = [edit for edit in run.edits if edit.applied and edit.image not in indices]
    return {
        "loose_before": count_loose(list(map(get_rows, inputs.given))),
        "loose_after": count_loose(run.written),
        "applied": len(applied),
        "harmful": sum(classify_edit(inputs, edit)[1] for edit in applied),
    }


def measure_coverage(inputs: Trial) -> dict[str, dict[str, float]]:
    """Draw the random half of a sample many times. Its intervals depend on no model, so none is run."""
    annotations = Annotations.select(inputs.given, Estimates.unjudged(inputs.given))
    everything = range(len(inputs.truth))
    comparison = compare_with_reference(
        annotations.given, annotations.ignored, Reference(dict(enumerate(inputs.truth)), ())
    )
    true_rates = estimate_rates(comparison, everything)
    rng = np.random.default_rng(0)
    draws = [
        estimate_rates(comparison, rng.choice(everything, REFERENCE_COUNT // 2, False).tolist())
        for _ in range(COVERAGE_DRAWS)
    ]
    results = {}
    for kind in (LOOSE_BOX, MISSING):
        _, low, high = torch.tensor([rates[kind] for rates in draws if kind in rates]).unbind(1)
        is_covered = (low <= true_rates[kind].value) & (true_rates[kind].value <= high)
        results[kind] = {
            "coverage": round(float(is_covered.float().mean()), 3),
            "width": round(float((high - low).mean()), 3),
        }
    return results


def publish(results: dict[str, Any]) -> None:
    def format_gain(runs: list[dict[str, int]]) -> str:
        if not runs:
            return "not run"
        totals = {key: sum(run[key] for run in runs) for key in runs[0]}
        gone = 1 - totals["loose_after"] / totals["loose_before"]
        return f"{gone:.0%} gone; {totals['harmful']} of {totals['applied']} edits harmful"

    rows = [
        [
            TITLES[name],
            format_gain([result["sample"]]),
            format_gain(result["random"]),
            *("{coverage:.0%}, {width:.0%} wide".format(**interval) for interval in result["intervals"].values()),
        ]
        for name, result in results.items()
    ]
    header = ["Set", "Images from `sample`", "Random images, all draws", "Coverage, loose", "Coverage, missing"]
    record.publish("reference_images", [header, *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_trial_arguments(parser, PAIRS)
    parser.add_argument("--draws", type=int, default=2, help="of random reference images")
    args = parser.parse_args()
    for name in args.names:
        inputs = load_trial(args.data, f"{name}_real")
        directory = args.work_dir / f"{name}_real"
        draws = [
            np.random.default_rng(seed).choice(len(inputs.given), REFERENCE_COUNT, False) for seed in range(args.draws)
        ]
        result = {
            "sample": measure_gain(inputs, read_sample(inputs, directory / "default"), directory / "sample"),
            "random": [
                measure_gain(inputs, draw.tolist(), directory / f"random{seed}") for seed, draw in enumerate(draws)
            ],
            "intervals": measure_coverage(inputs),
        }
        record.update("reference_images", name, result)
    publish(record.load("reference_images") or {})


if __name__ == "__main__":
    main()
