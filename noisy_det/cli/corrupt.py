"""Write a noisy copy of a dataset set's annotations, and its answer key."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..utils.errors import UsageError
from ..utils.output import replace_file, stage_output
from .arguments import add_data_arguments

KEY_NAME = "answer_key.json"
RATES = {
    "label_noise": "the fraction of annotations that get another class",
    "box_noise": "how far each box is perturbed, as a fraction of its size",
    "mask_noise": "the fraction of masks that are enlarged, truncated, shifted or moved to another object",
    "missing": "the fraction of annotations to remove",
    "spurious": "boxes to add, per annotation",
}


def add_arguments(parser: ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty directory")
    for name, description in RATES.items():
        parser.add_argument("--" + name.replace("_", "-"), type=float, default=0.0, metavar="RATE", help=description)
    parser.add_argument("--loose", type=float, default=1.0, metavar="RATE", help="the fraction of boxes to perturb")
    parser.add_argument("--box-model", choices=["corners", "centre_size"], default="corners", help="how boxes move")
    parser.add_argument("--similar", nargs="+", default=[], metavar="A,B", help="confuse only within these groups")
    parser.add_argument("--seed", type=int, default=0)


def run(args: Namespace) -> None:
    from ..data import load
    from ..data.records import DETECTION
    from ..noise import BoxNoise
    from ..noise.answer_key import build_answer_key

    rates = {name: getattr(args, name) for name in RATES}
    if not any(rates.values()):
        raise UsageError("Give at least one of --label-noise, --box-noise, --mask-noise, --missing and --spurious.")
    if args.data.name == KEY_NAME:
        raise UsageError(f"The answer key is written as {KEY_NAME}, so the input needs another name.")
    dataset = load(args.data, args.split, args.images, args.format)
    dataset.validate_output_directory(args.out)
    if dataset.task != DETECTION and any(rate for name, rate in rates.items() if name != "label_noise"):
        raise UsageError(f"{args.data} has no boxes, so only --label-noise applies.")
    similar = [_parse_class_group(group, dataset.classes) for group in args.similar]
    noise = BoxNoise(**rates, box_model=args.box_model, similar=similar, seed=args.seed, loose=args.loose)
    edits = noise.apply(dataset.images, len(dataset.classes))
    with stage_output(args.out) as directory:
        written = dataset.write(directory, edits, with_images=dataset.reader.name == "folders").path
        answer_key = build_answer_key(noise, dataset.classes, dataset.images, edits)
        replace_file(directory / KEY_NAME, json.dumps(answer_key).encode())
    path = args.out / written.relative_to(directory)
    count = sum(len(edit.labels) for edit in edits)
    print(f"Wrote {count} annotations of {len(edits)} images to {path}, and {KEY_NAME}")


def _parse_class_group(group: str, classes: list[str]) -> list[int]:
    names = [name.strip() for name in group.split(",")]
    if unknown := [name for name in names if name not in classes]:
        raise UsageError(f"--similar names '{unknown[0]}', but the classes are {', '.join(classes)}.")
    return [classes.index(name) for name in names]
