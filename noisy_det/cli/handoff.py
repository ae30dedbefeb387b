"""Write an audit's suspect images, with the proposals, as a task for CVAT or Label Studio."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..audit import SHORTLIST_CONFIDENCE
from .apply import add_audit_arguments


def add_arguments(parser: ArgumentParser) -> None:
    add_audit_arguments(parser)
    add = parser.add_argument
    add("--to", choices=["cvat", "label-studio"], required=True)
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty directory")
    add("--most", type=int, default=200, metavar="N", help="the number of images, most suspect first (default: 200)")
    add(
        "--confidence",
        type=float,
        default=SHORTLIST_CONFIDENCE,
        help="the lowest confidence of a finding to review (default: %(default)s)",
    )


def run(args: Namespace) -> None:
    from ..audit.audit import load_audit
    from ..audit.handoff.export_task import TOOLS, export_task
    from ..audit.storage.state import load_original_dataset

    dataset = load_original_dataset(args.directory, args.data, args.images)
    dataset.require_images()
    count = export_task(
        load_audit(args.directory, dataset), args.directory, args.out, args.to, args.most, args.confidence
    )
    print(f"Wrote {count} images to {args.out}.\n{TOOLS[args.to].NEXT_STEPS}")
    print(f"Then run `noisy-det apply {args.directory} FILE` with the export.")
