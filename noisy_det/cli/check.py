"""Count a data set's images, classes and boxes, and list the defects that need no model."""

import json
import sys
from argparse import ArgumentParser, Namespace

from .arguments import add_data_arguments


def add_arguments(parser: ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--all", action="store_true", help="list every defect, not a few of each kind")
    parser.add_argument("--decode", action="store_true", help="decode every image, to find damage inside the files")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")
    parser.add_argument("--strict", action="store_true", help="exit with 1 if there is a defect")


def run(args: Namespace) -> None:
    from ..data.validation.inspection import MAX_EXAMPLES, check

    inspection = check(args.data, args.split, args.images, args.format, args.decode)
    if args.json:
        text = json.dumps(inspection.to_dict(), indent=1)
    else:
        text = inspection.format_text(None if args.all else MAX_EXAMPLES)
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    finally:  # The exit status must be set even if the output pipe was closed early.
        if args.strict and inspection.defects:
            sys.exit(1)
