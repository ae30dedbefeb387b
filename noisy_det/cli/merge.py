"""Merge several labellings of the same images, and write a page to review their disagreements on."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..audit import MERGE_THRESHOLD


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "labellings",
        type=Path,
        nargs="+",
        metavar="DATA",
        help="two or more labellings in any formats, or one export with several annotations a task",
    )
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty directory")
    add("--images", type=Path, metavar="DIR", help="the image directory, if it is not found automatically")
    add("--format", metavar="A,B", help="the format of all labellings, or of each, if detection is ambiguous")
    add(
        "--threshold",
        type=float,
        default=MERGE_THRESHOLD,
        help="the confidence from which the first labelling is changed (default: %(default)s, which favours none)",
    )
    add("--link", action="store_true", help="make the copy's images hard links, which an edit changes in both places")
    add("--backbone", help="as for clean, or 'none' to merge without reading the images (default: DINOv2-small)")
    add("--resolution", type=int, help="the long side that images are read at")
    add("--device", help="such as cpu, cuda:1 or mps (default: CUDA, else MPS, else the CPU)")
    add("--seed", type=int, default=0)


def run(args: Namespace) -> None:
    from ..api.merging import merge

    audit = merge(**{name: value for name, value in vars(args).items() if name != "command"})
    print(f"\nMerged data set: {args.out / 'dataset'}\nReview page: {args.out / 'report.html'}\n\n{audit!r}")
