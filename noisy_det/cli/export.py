"""Write a trained detector as a stock mmdet config and checkpoint."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from ..plugins.engine.config_files import load_config
from ..utils.output import stage_output
from .arguments import add_model_arguments


def add_arguments(parser: ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="a new or empty directory")


def run(args: Namespace) -> None:
    from ..plugins.detection.export import export_detector

    with stage_output(args.out) as output_directory:
        output_directory.mkdir()
        export_detector(load_config(args.config, args.cfg_options), args.checkpoint, output_directory)
    print(f"Wrote {args.out / 'config.py'} and {args.out / 'model.pth'}")
