"""The ``noisy-det`` command. Each subcommand's module defers its slow imports until it runs."""

import argparse
import errno
import logging
import os
import sys
from collections.abc import Sequence

from .. import __version__
from ..plugins import host_script
from ..plugins.stacks import format_install_hint
from ..utils.errors import UsageError
from ..utils.messages import redirect_logging
from . import annotate, apply, check, clean, corrupt, demo, evaluate, export, handoff, merge, prepare, sample

COMMANDS = {
    "check": check,
    "clean": clean,
    "merge": merge,
    "apply": apply,
    "evaluate": evaluate,
    "sample": sample,
    "handoff": handoff,
    "demo": demo,
    "export": export,
    "annotate": annotate,
    "corrupt": corrupt,
    "prepare": prepare,
}
HOST_SCRIPTS = {
    "train": "Train a model, with mmdet's or mmpretrain's flags.",
    "test": "Evaluate a checkpoint, with mmdet's or mmpretrain's flags.",
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    try:
        if argv and argv[0] in HOST_SCRIPTS:
            host_script.run_host_script(argv[0], argv[1:])
        else:
            args = build_parser().parse_args(argv)
            with redirect_logging(logging.StreamHandler()):
                COMMANDS[args.command].run(args)
    except UsageError as error:
        sys.exit(f"noisy-det: {error}")
    except BrokenPipeError:  # The reader closed the pipe, as ``head`` does.
        pass
    except MemoryError:
        sys.exit("noisy-det: There is not enough memory for this data set. Split it, or use a larger machine.")
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS):
            raise
        sys.exit(f"noisy-det: {error.strerror}" + (f": {error.filename}." if error.filename else "."))
    except ModuleNotFoundError as error:
        name = error.name or str(error).partition(" ")[0]  # mmengine names it only in the text.
        if name not in ("torch", "torchvision", "mmengine", "mmcv", "mmdet", "mmpretrain"):
            raise
        sys.exit(f"noisy-det: {name} is not installed. {format_install_hint(name)}")
    except ImportError as error:
        if "libGL" not in str(error):
            raise
        sys.exit("noisy-det: OpenCV needs libGL. Install that, or replace opencv-python by opencv-python-headless.")
    finally:
        _flush_output()


def _flush_output() -> None:
    """Keep Python from reporting a closed pipe as it exits."""
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="noisy-det", description="Find, correct and train on partly wrong annotations."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in HOST_SCRIPTS.items():
        commands.add_parser(name, help=summary)
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return parser
