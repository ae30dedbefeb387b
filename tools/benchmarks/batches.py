"""Compare ``clean --from-audit`` on batches of 25 new images with a full rerun: the errors removed, and the time."""

import argparse
import os
import resource
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import record
from clean_runs import Run, run_clean
from error_scores import Rows, count_errors, get_rows
from error_sets import TITLES, Trial, add_trial_arguments, load_trial

BATCH_SIZE = 25


def select_images(inputs: Trial, rows: slice, directory: Path) -> Trial:
    """Copy some images into a directory that has no others, since ``clean`` lists and copies all that it finds."""
    (directory / "images").mkdir(parents=True, exist_ok=True)
    given = [image._replace(file=Path(shutil.copy(image.file, directory / "images"))) for image in inputs.given[rows]]
    return inputs._replace(truth=inputs.truth[rows], given=given)


def clean_images(inputs: Trial, rows: slice, directory: Path, *flags: object) -> Run:
    return run_clean(select_images(inputs, rows, directory), directory, *flags)


def time_cold_run(inputs: Trial, rows: slice, directory: Path, *flags: object) -> dict[str, float]:
    """Time the command, start-up included, with an empty cache of features. The pretrained weights are on disk."""
    with tempfile.TemporaryDirectory(dir=directory) as name:
        selected = select_images(inputs, rows, Path(name))
        cpu_start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        start = time.perf_counter()
        with mock.patch.dict(os.environ, NOISY_DET_CACHE=f"{name}/cache"):
            run_clean(selected, Path(name), *flags)
        cpu_seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - cpu_start
        return {"seconds": round(time.perf_counter() - start, 1), "cpu_seconds": round(cpu_seconds, 1)}


def measure_accuracy(inputs: Trial, old_count: int, directory: Path, flags: Sequence[str]) -> dict[str, Any]:
    """Count the errors in the images after ``old_count``: as given, after a run on each batch, and after a rerun."""
    batch_flags = *flags, "--from-audit", directory / "old/out"
    starts = range(old_count, len(inputs.given), BATCH_SIZE)
    runs = [
        clean_images(inputs, slice(start, start + BATCH_SIZE), directory / f"batch{start}", *batch_flags)
        for start in starts
    ]
    written: dict[str, list[Rows]] = {
        "given": list(map(get_rows, inputs.given[old_count:])),
        "batches": [rows for run in runs for rows in run.written],
        "rerun": clean_images(inputs, slice(None), directory / "rerun", *flags).written[old_count:],
    }
    return {"errors": {name: count_errors(images, inputs.truth[old_count:]) for name, images in written.items()}}


def measure_times(inputs: Trial, old_count: int, directory: Path, flags: Sequence[str]) -> dict[str, Any]:
    stop = old_count + BATCH_SIZE
    return {
        "batch": time_cold_run(
            inputs, slice(old_count, stop), directory, *flags, "--from-audit", directory / "old/out"
        ),
        "rerun": time_cold_run(inputs, slice(stop), directory, *flags),
    }


def publish(results: dict[str, Any]) -> None:
    accuracy_rows = [["Set", "Old images", "New images", "Errors in them", "Removed, batches", "Removed, full rerun"]]
    time_rows = [["Set", "Old images", "Batch", "Full rerun", "Ratio"]]
    for result in results.values():
        head = [" ".join([TITLES[result["set"]], *result["flags"]]), str(result["old_images"])]
        if errors := result.get("errors"):
            removed = [f"{1 - errors[name] / errors['given']:.0%}" for name in ("batches", "rerun")]
            accuracy_rows.append([*head, str(result["new_images"]), str(errors["given"]), *removed])
        else:
            batch_seconds, rerun_seconds = (result[name]["seconds"] for name in ("batch", "rerun"))
            cells = f"{batch_seconds:.0f} s", f"{rerun_seconds:.0f} s", f"{batch_seconds / rerun_seconds:.3f}"
            time_rows.append([*head, *cells])
    record.publish("batch accuracy", accuracy_rows)
    record.publish("batch time", time_rows)


def main() -> None:
    measures = {"accuracy": measure_accuracy, "time": measure_times}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    add_trial_arguments(parser, ["voc"])
    parser.add_argument("--batch-count", type=int, default=4, help="the batches to hold out (default: %(default)s)")
    parser.add_argument("--no-sources", action="store_true", help="use no pretrained detector or segmenter")
    args = parser.parse_args()
    flags = ["--detector", "none", "--segmenter", "none"] if args.no_sources else []
    for name in args.names:
        inputs = load_trial(args.data, name)
        new_count = args.batch_count * BATCH_SIZE
        old_count = len(inputs.given) - new_count
        key = f"{name}_no_sources" if args.no_sources else name
        directory = args.work_dir / f"batches_{key}_{old_count}"
        clean_images(inputs, slice(old_count), directory / "old", *flags)
        description = {"set": name, "flags": flags, "old_images": old_count, "new_images": new_count}
        result = measures[args.measure](inputs, old_count, directory, flags)
        record.update("batches", f"{key}_{args.measure}", description | result)
    publish(record.load("batches") or {})


if __name__ == "__main__":
    main()
