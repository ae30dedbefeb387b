"""Arguments that several subcommands share."""

from argparse import ArgumentParser
from pathlib import Path


def add_model_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("config", help="a config file, or the name of a shipped one")
    parser.add_argument("checkpoint", help="its trained weights")
    parser.add_argument("--cfg-options", nargs="+", default=[], metavar="KEY=VALUE", help="changes to the config")


def add_data_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("data", type=Path, help="the data set's directory, or its annotation or settings file")
    parser.add_argument(
        "--images", type=Path, metavar="DIR", help="the image directory, if it is not found automatically"
    )
    parser.add_argument("--split", metavar="A,B", help="the splits to read, or all (default: the training split)")
    parser.add_argument(
        "--format",
        help="the format, if detection is ambiguous: coco, coco-results, voc, yolo, yolo-obb, yolo-pose, yolo-seg, "
        "cvat, label-studio, labelme, box-csv, label-csv or folders",
    )


def add_segmenter_argument(parser: ArgumentParser) -> None:
    description = "SAM 2.1 tiny's weights, or 'none' to use no segmenter (default: downloaded)"
    parser.add_argument("--segmenter", metavar="FILE", help=description)
