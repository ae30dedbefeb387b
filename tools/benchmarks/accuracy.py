"""Run the experiments of some tables, then rewrite the tables and plots of docs/results.md.

A run whose stored result has the current settings and code is skipped, and an interrupted one resumes.
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import accuracy_report
import record
from experiments import RUNS, TABLES, Run
from filelock import FileLock

from noisy_det.data.io.names import read_names
from noisy_det.plugins.engine.config_files import load_config

CURVES = ("discrepancy", "moved", "relabelled", "rejected", "given_iou", "iou", "given_label_acc", "label_acc")


def compute_fingerprint(name: str) -> str:
    """Digest a run's evaluated config, and that of the run it builds on."""
    run = RUNS[name]
    parent = run.weights_of or run.annotator
    settings = load_config(run.config, run.options).to_dict(), parent and compute_fingerprint(parent)
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]


class Benchmark:
    def __init__(self, data_root: Path, work_dir: Path, threads: int, amp: bool) -> None:
        self.data_root = data_root
        self.work_dir = work_dir
        self.threads = threads
        self.amp = amp

    def ensure_result(self, name: str, need_weights: bool = False) -> Path:
        """Execute a run unless its result is stored, and return its work directory."""
        digest = compute_fingerprint(name)
        directory = self.work_dir / f"{name}-{digest}"
        directory.mkdir(parents=True, exist_ok=True)
        with FileLock(directory / "lock"):
            result = record.load(name) or {}
            stored = result.get("fingerprint") == digest and record.is_current(result)
            if not stored or (need_weights and not (directory / "finished").exists()):
                print(f"Running {name} in {directory}", flush=True)
                record.save(name, {"fingerprint": digest} | self.execute(name, directory))
                (directory / "finished").touch()
        return directory

    def execute(self, name: str, directory: Path) -> dict[str, Any]:
        run = RUNS[name]
        origin = record.describe_origin()
        options = ["--cfg-options", f"data_root={self.data_root}", *run.options]
        if run.annotator:
            options.append(f"train_dataloader.dataset.ann_file={self.annotate(run.annotator)}")
        weights = get_last_checkpoint(self.ensure_result(run.weights_of, need_weights=True)) if run.weights_of else None

        resumed = (directory / "last_checkpoint").exists()
        start = time.perf_counter()
        if not weights:
            flags = ["--resume", "--amp"] if self.amp else ["--resume"]
            self.run_command(directory, "train", run.config, "--work-dir", directory, *flags, *options)
        log = read_log(directory)
        if weights or "pascal_voc/AP50" not in log[-1]:
            log.append(self.score(run, weights or get_last_checkpoint(directory), directory, options))

        cfg = load_config(run.config, run.options)
        epochs = {entry["epoch"]: entry for entry in log if "moved" in entry}  # An epoch's last entry has its means.
        return origin | {
            "config": run.config,
            "options": run.options,
            "hooks": cfg.get("custom_hooks", []),
            "seed": cfg.randomness.seed,
            "noise_seed": cfg.noise_seed,
            "amp": self.amp,
            "threads": self.threads,
            "minutes": None if resumed else round((time.perf_counter() - start) / 60, 1),
            "mAP50": round(100 * log[-1]["pascal_voc/AP50"], 1),
            "mAP75": round(100 * log[-1]["pascal_voc/AP75"], 1),
            "correction": {
                key: round(value, 4)
                for entry in log
                if "changed" in entry
                for key, value in entry.items()
                if key != "step"
            },
            "epochs": list(epochs),
            "curves": {
                key: curve
                for key in CURVES
                if (curve := [round(entry[key], 4) for entry in epochs.values() if key in entry])
            },
        }

    def score(self, run: Run, weights: str, directory: Path, options: list[str]) -> dict[str, Any]:
        arguments = [run.config, weights, *options]
        if run.exported is not None:
            out = directory / "exported"
            if not out.exists():
                self.run_command(directory, "export", *arguments, "--out", out)
            changes = ["--cfg-options", *run.exported] if run.exported else []
            arguments = [str(out / "config.py"), str(out / "model.pth"), *changes]
        self.run_command(directory, "test", *arguments, "--work-dir", directory)
        return json.loads(max(directory.glob("*/*.json")).read_text())

    def annotate(self, name: str) -> Path:
        directory = self.ensure_result(name, need_weights=True)
        config = RUNS[name].config
        year = self.data_root / "VOC2007"
        annotation_path = directory / "machine.json"
        list_path = directory / "rest.txt"
        with FileLock(directory / "lock"):
            if not annotation_path.exists():
                training_count = load_config(config).train_dataloader.dataset.indices
                list_path.write_text("\n".join(read_names(year / "ImageSets/Main/train.txt")[training_count:]))
                arguments = (
                    config,
                    get_last_checkpoint(directory),
                    year / "JPEGImages",
                    "--only",
                    list_path,
                    "--out",
                    annotation_path,
                )
                self.run_command(directory, "annotate", *arguments)
        return annotation_path

    def run_command(self, directory: Path, *arguments: object) -> None:
        command = [sys.executable, "-c", "from noisy_det.cli import main; main()", *map(str, arguments)]
        environment = os.environ | {"OMP_NUM_THREADS": str(self.threads)}
        with (directory / "output.txt").open("a") as output:
            if subprocess.run(command, env=environment, stdout=output, stderr=output).returncode:
                sys.exit(f"noisy-det {arguments[0]} failed: see {output.name}")


def get_last_checkpoint(directory: Path) -> str:
    return (directory / "last_checkpoint").read_text().strip()


def read_log(directory: Path) -> list[dict[str, Any]]:
    files = sorted(directory.glob("*/vis_data/scalars.json"))
    return [json.loads(line) for path in files for line in path.read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        help=f"all, tables ({', '.join(TABLES)}) or single runs; without any, only the tables and plots are rewritten",
    )
    parser.add_argument("--data-root", type=Path, default=Path("data/VOCdevkit"))
    parser.add_argument("--work-dir", type=record.create_work_directory, default="work_dirs/benchmarks")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time (default: 2)")
    parser.add_argument("--threads", type=int, default=1, help="for each run (default: 1)")
    parser.add_argument("--amp", action="store_true", help="train in mixed precision")
    args = parser.parse_args()

    groups = {name: [name] for name in RUNS} | {name: [row.run for row in rows] for name, rows in TABLES.items()}
    groups["all"] = list(RUNS)
    if unknown := set(args.names) - groups.keys():
        parser.error(f"no table or run is named {', '.join(sorted(unknown))}")
    benchmark = Benchmark(args.data_root.resolve(), args.work_dir, args.threads, args.amp)
    with ProcessPoolExecutor(args.jobs) as pool:
        list(pool.map(benchmark.ensure_result, dict.fromkeys(run for name in args.names for run in groups[name])))
    with FileLock(args.work_dir / "publishing"):
        accuracy_report.publish()


if __name__ == "__main__":
    main()
