"""Test and benchmark the package on a GPU. A step whose result is stored for the current code is skipped."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

import record
import speed
from timing import run_in_new_process

TEST_DIRECTORIES = ("tests/ops", "tests/features", "tests/plugins")


def run_tests(args: argparse.Namespace) -> None:
    if missing := [name for name in TEST_DIRECTORIES if not any((record.ROOT / name).rglob("test_*.py"))]:
        sys.exit(f"There are no tests in {', '.join(missing)}.")
    if args.dry_run:
        return
    marker_path = args.work_dir / "tests_passed"
    if not marker_path.exists():
        options = ["-q", "-rs", "--tb=short", "-m", "not slow", "-n", str(args.jobs)]
        subprocess.run([sys.executable, "-m", "pytest", *options, *TEST_DIRECTORIES], cwd=record.ROOT, check=True)
        marker_path.touch()


def run_speed_benchmark(part: str, args: argparse.Namespace) -> None:
    if args.dry_run:
        print(import_module(f"speed_{part}").measure(dry_run=True)[0])
    elif not record.is_current(record.load(f"gpu_{part}")):
        speed.run_part(part)


def run_benchmark(name: str, args: argparse.Namespace) -> None:
    import_module(f"gpu_{name}").run(args)


STEPS: dict[str, Callable[[argparse.Namespace], None]] = {
    "tests": run_tests,
    "pooling": partial(run_speed_benchmark, "pooling"),
    "detector": partial(run_speed_benchmark, "detector"),
    "clean": partial(run_benchmark, "clean"),
    "voc": partial(run_benchmark, "voc"),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu.sh", description=__doc__)
    parser.add_argument("steps", nargs="*", default=list(STEPS), help=f"out of {', '.join(STEPS)} (default: all)")
    parser.add_argument("--data-root", type=Path, default=Path("data/VOCdevkit"), help="(default: %(default)s)")
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/gpu"), help="(default: %(default)s)")
    parser.add_argument("--jobs", type=int, default=1, help="test processes, or VOC runs, at a time (default: 1)")
    parser.add_argument("--dry-run", action="store_true", help="use tiny workloads on any device, and store no result")
    clean = parser.add_argument_group("the clean step")
    clean.add_argument("--images", type=int, default=5000, help="the image count on the GPU (default: %(default)s)")
    clean.add_argument("--cpu-images", type=int, default=500, help="the count on both devices (default: %(default)s)")
    clean.add_argument("--backbone", help="a file of DINOv2-small's weights (default: the Hugging Face cache)")
    voc = parser.add_argument_group("the voc step")
    voc.add_argument("--cfg-options", nargs="+", default=[], metavar="KEY=VALUE", help="changes to all five configs")
    args = parser.parse_args()
    if unknown := set(args.steps) - STEPS.keys():
        parser.error(f"no step is named {', '.join(sorted(unknown))}")
    if {"clean", "voc"} & set(args.steps) and not (args.data_root / "VOC2007").is_dir():
        parser.error(f"--data-root {args.data_root} has no VOC2007 directory")
    return args


def main() -> None:
    args = parse_arguments()
    if not args.dry_run and run_in_new_process(record.describe_origin)["gpu"] == "none":
        sys.exit("torch sees no GPU. Pass --dry-run to check the script on a CPU.")
    args.data_root = args.data_root.resolve()
    args.work_dir = (args.work_dir / ("dry_run" if args.dry_run else record.compute_code_digest())).resolve()
    args.work_dir.mkdir(parents=True, exist_ok=True)
    for name, run_step in STEPS.items():
        if name in args.steps:
            print(f"Step: {name}")
            run_step(args)


if __name__ == "__main__":
    main()
