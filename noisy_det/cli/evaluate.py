"""Score your model's predictions on the given and on the corrected labels."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..utils.errors import UsageError
from .apply import add_audit_arguments


def add_arguments(parser: ArgumentParser) -> None:
    add_audit_arguments(parser)
    add = parser.add_argument
    add(
        "--predictions",
        type=Path,
        required=True,
        metavar="FILE",
        help="a detector's results, such as COCO JSON or YOLO text files, or a classifier's as CSV, JSON or .npy",
    )
    add("--split", metavar="A,B", help="the splits to score (default: all that have predictions)")
    add("--classes", type=Path, metavar="FILE", help="the model's class names, one on each line, in its order")
    add("--out", type=Path, metavar="FILE", help="a new file to save the whole result in, as JSON")


def run(args: Namespace) -> None:
    from ..api.evaluating import evaluate
    from ..audit.evaluation.text import format_evaluation
    from ..utils.output import replace_file

    if args.out and args.out.exists():
        raise UsageError(f"{args.out} already exists. Name a new file with --out.")
    evaluation = evaluate(
        args.directory, args.predictions, split=args.split, classes=args.classes, data=args.data, images=args.images
    )
    if args.out:
        args.out.parent.mkdir(parents=True, exist_ok=True)
        replace_file(args.out, json.dumps(evaluation, indent=1).encode())
    print(format_evaluation(evaluation))
