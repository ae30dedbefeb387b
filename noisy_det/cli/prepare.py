"""Download and extract a public data set, or generate the tutorial's images of shapes."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

SHAPES = "shapes"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", choices=["voc", "coco", "mnist", "fashion-mnist", "svhn", SHAPES], help="the data set")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("data"),
        metavar="DIR",
        help="the parent directory of all data sets (default: data)",
    )
    parser.add_argument("--mirror", metavar="URL", help="download the same files from this URL")


def run(args: Namespace) -> None:
    if args.name == SHAPES:
        from ..demo.example import write_example_dataset

        print(f"Ready: {write_example_dataset(args.out / SHAPES)}")
        return
    from ..data.io.download import prepare

    print(f"Ready: data_root={prepare(args.name, args.out, args.mirror)}")
