"""Select the images of an audit that are most worth correcting by hand, as a reference for the next run."""

from argparse import ArgumentParser, Namespace

from ..audit import SAMPLE_SIZE
from ..utils.output import escape_undecodable
from .apply import add_audit_arguments


def add_arguments(parser: ArgumentParser) -> None:
    add_audit_arguments(parser)
    parser.add_argument(
        "--count", type=int, default=SAMPLE_SIZE, metavar="N", help="the number of images (default: %(default)s)"
    )


def run(args: Namespace) -> None:
    from ..audit.sample_files import sample
    from ..audit.storage.layout import PAGE, SAMPLE_TABLE

    names = sample(args.directory, args.count, args.data, args.images)
    print(*map(escape_undecodable, names), sep="\n")
    print(
        f"\nWrote this list to {args.directory / SAMPLE_TABLE}. Correct every listed image completely, even if it "
        "looks right, in one of two ways:\n"
        "  In your annotation tool. Export those images, and run `noisy-det clean DATA --reference PATH`.\n"
        f"  In {args.directory / PAGE}. Click Show the sample, and mark each image complete. Then run\n"
        f"  `noisy-det apply {args.directory} decisions.json` and `noisy-det clean DATA --verified {args.directory}`."
    )
