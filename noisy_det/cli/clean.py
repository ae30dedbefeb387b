"""Find and correct a data set's wrong annotations, and write a page to review them on."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from pathlib import Path

from ..audit import THRESHOLD
from .arguments import add_data_arguments, add_segmenter_argument

GATE_EXIT_STATUSES = {"failed": 3, "inconclusive": 4}


def add_arguments(parser: ArgumentParser) -> None:
    add_data_arguments(parser)
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="a new or empty directory")
    add("--from-audit", type=Path, metavar="DIR", help="judge by that audit's models and decisions, and train nothing")
    add(
        "--max-error-rate",
        type=float,
        metavar="RATE",
        help="exit with status 3 if the error rate is over RATE, and with 4 if that cannot be decided",
    )
    add("--group-by", metavar="FIELD", help="report error rates by annotator, directory, or any column or field")
    add(
        "--threshold",
        type=float,
        default=THRESHOLD,
        help="the confidence from which a correction is applied (default: %(default)s)",
    )
    add(
        "--verified",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="decision files, an earlier audit's directory, or a CSV of annotations to keep",
    )
    add(
        "--predictions",
        type=Path,
        metavar="FILE",
        help="your detector's results, such as COCO JSON or a directory of YOLO text files",
    )
    add("--reference", type=Path, metavar="PATH", help="complete, correct annotations of some images, in any format")
    add("--link", action="store_true", help="make the copy's images hard links, which an edit changes in both places")
    add("--no-model", dest="model", action="store_false", help="do not train a model on the corrected set")
    add(
        "--compare",
        action="store_true",
        help="also train on the uncorrected set, and score both on the validation split",
    )
    add("--config", help="the detector to train (default: the fast recipe)")
    add("--cfg-options", nargs="+", default=[], metavar="KEY=VALUE", help="changes to that config")
    add("--resolution", type=int, help="the long side that images are scored at (default: by the boxes' sizes)")
    add("--backbone", help="a timm name, a file of DINOv2-small's weights, or NAME=FILE (default: DINOv2-small)")
    add("--detector", metavar="NAME", help="a Hugging Face model, a directory, or 'none' (default: DETR, if it helps)")
    add_segmenter_argument(parser)
    add("--device", help="such as cpu, cuda:1 or mps (default: CUDA, else MPS, else the CPU)")
    add("--seed", type=int, default=0)
    add("--resume", action="store_true", help="finish an interrupted run")


def run(args: Namespace) -> None:
    from ..api.cleaning import clean
    from ..audit.batch import format_batch
    from ..audit.gate import format_gate
    from ..audit.summary import format_summary
    from ..utils.distributed import join_process_group
    from ..utils.messages import logger

    with join_process_group() as process_group:
        logger.disabled = bool(process_group.rank)  # All would say the same.
        summary = clean(
            **{name: value for name, value in vars(args).items() if name != "command"}, process_group=process_group
        )
    if process_group.rank:
        return
    title = "Corrected data set" if summary["edits"] else "Unchanged copy"
    lines = ["", f"{title}: {args.out / 'dataset'}", f"Review page: {args.out / 'report.html'}", ""]
    lines.append(format_summary(summary))
    if "batch" in summary:
        lines += ["", *format_batch(summary["batch"])]
    if args.max_error_rate is None:
        print("\n".join(lines))
        return
    with suppress(BrokenPipeError):  # The exit status must not depend on whether the output is read.
        print("\n".join([*lines, "", *format_gate(summary["gate"])]))
    if status := GATE_EXIT_STATUSES.get(summary["gate"]["status"]):
        sys.exit(status)
