"""Annotate a directory of images with a trained detector, as COCO JSON."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..plugins.engine.config_files import load_config
from ..utils.errors import UsageError, check_range
from ..utils.output import stage_output
from .arguments import add_model_arguments


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("images", type=Path, help="a directory of images, searched recursively")
    parser.add_argument("--out", type=Path, required=True, metavar="FILE", help="a new JSON file")
    parser.add_argument(
        "--only", type=Path, metavar="LIST", help="a text file of the image names to annotate, one per line"
    )
    parser.add_argument("--score-thr", type=float, default=0.5, help="the lowest score to keep (default: 0.5)")


def run(args: Namespace) -> None:
    from rich.progress import track

    from ..data.formats.coco import write_coco
    from ..data.io.names import find_images
    from ..plugins.detection.inference import detect_in_files, load_detector

    threshold = check_range("--score-thr", args.score_thr, 0, 1)
    if args.out.resolve().is_relative_to(args.images.resolve()):
        raise UsageError(f"--out is inside {args.images}, which is the input. Choose a path outside it.")
    names = find_images(args.images, args.only)
    with stage_output(args.out) as path:
        detector = load_detector(load_config(args.config, args.cfg_options), args.checkpoint)
        detections = detect_in_files(detector, [args.images / name for name in names], threshold)
        images = ((name, *result) for name, result in zip(track(names, "Annotating"), detections, strict=True))
        write_coco(path, detector.dataset_meta["classes"], images, about="Model-labelled by noisy-det annotate")
    print(f"Wrote the annotations of {len(names)} images to {args.out}")
