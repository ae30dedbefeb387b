"""Time each component and its alternatives in the same run, and rewrite the tables of docs/speed.md.

It uses the GPU if there is one. ``pooling`` includes mmcv's kernels if mmcv has compiled ops.
"""

import argparse
from importlib import import_module

import record
from timing import run_in_new_process

PARTS = ("pooling", "detector", "classifier", "features", "corrector", "files")


def measure_part(part: str) -> tuple[dict, dict]:
    return import_module(f"speed_{part}").measure()


def run_part(part: str) -> None:
    # A child starts with its parent's peak memory, so this process imports nothing large.
    origin = run_in_new_process(record.describe_origin)
    measured, tables = run_in_new_process(measure_part, part)
    prefix = "speed" if origin["gpu"] == "none" else "gpu"
    record.save(f"{prefix}_{part}", origin | measured)
    for name, rows in tables.items():
        record.publish(f"{prefix}_{name}", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"out of {', '.join(PARTS)}")
    for part in parser.parse_args().parts:
        run_part(part)


if __name__ == "__main__":
    main()
