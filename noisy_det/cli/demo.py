"""Train with and without correction on generated scenes, compare, and review the corrections."""

import tempfile
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..utils.errors import UsageError, check_range


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("work_dirs"), metavar="DIR", help="gets a new demo-* subdirectory"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the scenes, the noise and the training")
    parser.add_argument("--cfg-options", nargs="+", default=[], metavar="KEY=VALUE", help="changes to both configs")


def run(args: Namespace) -> None:
    check_range("--seed", args.seed, 0, 2**31)
    directory = _create_run_directory(args.out)
    print("Drawing scenes, then giving 40% of their objects a wrong class and all of them a loose box.", flush=True)
    from ..demo.comparison import FIGURE_NAME, compare_detectors

    scores = compare_detectors(directory, args.seed, args.cfg_options)
    print(f"\n{'On clean test scenes':<22}  mAP50  mAP75")
    for name, (map50, map75) in scores.items():
        print(f"  {name:<20}{map50:7.1f}{map75:7.1f}")
    print(f"\nBoxes before and after correction: {directory / FIGURE_NAME}")
    print("\nNow as `noisy-det clean` would, on a copy with wrong, loose, spurious and missing boxes.", flush=True)
    from ..demo.review import run_review_demo

    print(f"Review page: {run_review_demo(directory, args.seed)}")


def _create_run_directory(parent: Path) -> Path:
    """Create a directory with a new name, so that no write of the demo can meet an existing file or link."""
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return Path(tempfile.mkdtemp(prefix="demo-", dir=parent))
    except OSError as error:
        raise UsageError(f"Cannot create a directory in --out {parent}: {error.strerror}.") from error
