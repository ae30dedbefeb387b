"""Add reviewers' decisions to an audit, and bring its corrected data set up to date."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from .arguments import add_segmenter_argument


def add_audit_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="what `noisy-det clean` wrote")
    parser.add_argument("--data", type=Path, help="the original data set, if it has moved")
    parser.add_argument("--images", type=Path, metavar="DIR", help="its images' directory, if that has moved")


def add_arguments(parser: ArgumentParser) -> None:
    add_audit_arguments(parser)
    sources = "the page's downloads, filled-in tables, lists of checked annotations, or exports of a hand-off"
    parser.add_argument("decisions", type=Path, nargs="*", metavar="FILE", help=sources)
    parser.add_argument("--finished", action="store_true", help="take unchanged images of a CVAT export as checked")
    add_segmenter_argument(parser)


def run(args: Namespace) -> None:
    from ..api.applying import apply

    apply(args.directory, args.decisions, args.data, args.images, args.finished, args.segmenter)
