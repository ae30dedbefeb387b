"""Measure label correction on MNIST and Fashion-MNIST.

A run whose result is stored is skipped.
"""

import argparse
import json
import shutil
import sys
from pathlib import Path
from typing import Any, NamedTuple

import record

EPOCHS = 10
# Accuracy and noise estimate from the paper's Tables 1 and 2, by nominal rate.
PAPER = {
    "mnist": {20: (94.8, 13.4), 30: (94.3, 22.6), 40: (93.7, 31.9), 50: (93.1, 41.7)},
    "fashion_mnist": {20: (83.6, 8.1), 30: (82.6, 12.2), 40: (80.9, 18.0), 50: (79.8, 25.1)},
}
TITLES = {"mnist": "MNIST", "fashion_mnist": "Fashion-MNIST"}
# Each is the adaptive config, and so has its augmentation and schedule, with another method instead of ours.
METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "adaptive": ("Ours", {}),
    "no_trusted": ("Ours, no trusted images", {"noise.trusted": 0}),
    "cross_entropy": ("Cross-entropy", {"custom_hooks": "[]"}),
    "trusted_only": ("Trusted images alone", {"custom_hooks.0.type": "TrustedOnlyHook"}),
    "co_teaching": (
        "Co-teaching",
        {"custom_hooks": "[]", "model.type": "CoTeachingClassifier", "model.ramp_epochs": 2},
    ),
    "dac": ("DAC", {"custom_hooks.0.type": "DACHook", "custom_hooks.0.epochs": EPOCHS, "custom_hooks.0.warmup": 2}),
    "seal": ("SEAL", {"custom_hooks.0.type": "SEALHook", "custom_hooks.0.epochs": EPOCHS, "custom_hooks.0.rounds": 3}),
    "cleanlab": ("cleanlab", {"custom_hooks": "[]"}),
}


class Run(NamedTuple):
    method: str
    data: str
    rate: int
    variant: str = ""

    @property
    def name(self) -> str:
        return "_".join(str(part) for part in self if part != "")

    def get_settings(self) -> tuple[str, dict[str, Any]]:
        if self.method == "plc":
            config = f"plc/{self.data}_idn{self.rate}"
            options = {}
        else:
            config = f"plc/{self.data}_adaptive"
            options = dict(METHODS[self.method][1])
            options["noise.rate"] = (self.rate + 2 * bool(self.rate)) / 100
        if self.method == "co_teaching":
            options["model.noise_rate"] = round(0.98 * options["noise.rate"], 3)
        if self.variant == "published":
            options |= {"noise.kind": "file", "noise.file": "{published}/dependent0.4.csv"}
        elif self.variant:
            options |= dict.fromkeys(("noise.seed", "randomness.seed"), self.variant.removeprefix("seed"))
        return config, options | {"train_cfg.max_epochs": EPOCHS}

    def load_result(self) -> dict[str, Any] | None:
        return record.load(f"labels_{self.name}")


THREE_SEEDS = {"mnist": (40,), "fashion_mnist": (30, 40, 50)}
BASELINES = ("no_trusted", "co_teaching", "seal", "cleanlab")
RUNS = {
    run.name: run
    for data in PAPER
    for run in (
        *(Run(method, data, rate) for method in ("plc", "adaptive") for rate in PAPER[data]),
        *(Run("plc", data, rate, seed) for rate in THREE_SEEDS[data] for seed in ("seed1", "seed2")),
        *(Run(method, data, 40) for method in METHODS),
        *(Run(method, data, 20) for method in BASELINES),
        *(Run(method, data, 0) for method in ("adaptive", "no_trusted", "cross_entropy")),
        *(Run(method, "mnist", 40, "published") for method in ("plc", "adaptive", "cross_entropy")),
    )
}


def run_training(run: Run, args: argparse.Namespace) -> dict[str, Any]:
    config, options = run.get_settings()
    work_directory = args.work_dir / run.name
    settings = [f"{key}={value}".format(published=args.published) for key, value in options.items()]
    settings += [f"data_root={getattr(args, run.data)}", f"work_dir={work_directory}"]
    shutil.rmtree(work_directory, ignore_errors=True)
    if run.method == "cleanlab":
        minutes = record.measure_minutes(
            sys.executable, Path(__file__).with_name("clean_learning.py"), config, *settings
        )
    else:
        minutes = record.run_noisy_det("train", config, "--amp", "--cfg-options", *settings)
    accuracy = json.loads(max(work_directory.glob("*/vis_data/scalars.json")).read_text().splitlines()[-1])[
        "accuracy/top1"
    ]
    noise = json.loads(path.read_text()) if (path := work_directory / "noise_estimate.json").exists() else {}
    scores = {key: round(100 * value, 1) for key, value in noise.items()}
    return {"config": config, "options": options, "minutes": minutes, "accuracy": round(accuracy, 2)} | scores


def format_cell(run: Run, key: str = "accuracy") -> str:
    if key not in (result := run.load_result() or {}):
        return ""
    return f"[{result[key]:.2f}](results/labels_{run.name}.json)" if key == "accuracy" else f"{result[key]:.1f}"


def publish_tables() -> None:
    rows = [["Data", "Wrong, %", "P-LC", "Paper's", "Ours", "P-LC's estimate", "Paper's", "Our estimate"]]
    rows[0].append("Our labels right")
    settings = [(data, rate, "") for data in PAPER for rate in PAPER[data]]
    for data, rate, variant in [*settings, ("mnist", 40, "published")]:
        plc, ours = (Run(method, data, rate, variant) for method in ("plc", "adaptive"))
        seeds = [format_cell(plc._replace(variant=seed)) for seed in ("seed1", "seed2") if not variant]
        accuracy, estimate = map(str, PAPER[data][rate])
        rows.append(
            [
                *(TITLES[data] + ", published labels" * bool(variant), format_cell(plc, "injected_noise")),
                *(", ".join(filter(None, [format_cell(plc), *seeds])), accuracy, format_cell(ours)),
                *(
                    format_cell(plc, "estimated_noise"),
                    estimate,
                    format_cell(ours, "estimated_noise"),
                    format_cell(ours, "label_acc"),
                ),
            ]
        )
    record.publish("classification", rows)

    columns = [(data, rate) for data in PAPER for rate in (0, 20, 40)]
    rows = [["Method", *(f"{TITLES[data]} {rate}%" for data, rate in columns), "Minutes, MNIST 40%"]]
    for method, title in {"plc": "P-LC", **{name: title for name, (title, _) in METHODS.items()}}.items():
        cells = [format_cell(Run(method, *column)) for column in columns]
        rows.append([title, *cells, format_cell(Run(method, "mnist", 40), "minutes")])
    record.publish("classification_methods", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*RUNS], help=f"out of {', '.join(RUNS)}")
    parser.add_argument("--mnist", type=Path, default=Path("data/mnist"))
    parser.add_argument("--fashion-mnist", type=Path, default=Path("data/fashion-mnist"))
    parser.add_argument("--published", type=Path, default=Path("data/mnist-idn"), help="Chen et al.'s noisy labels")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/classification"))
    args = parser.parse_args()
    for name in args.names:
        if not record.is_current(record.load(f"labels_{name}")):
            record.save(f"labels_{name}", record.describe_origin() | run_training(RUNS[name], args))
    publish_tables()


if __name__ == "__main__":
    main()
