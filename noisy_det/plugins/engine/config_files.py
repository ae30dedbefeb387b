"""Locate, load, validate and traverse mmengine configs."""

import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...utils.errors import UsageError

if TYPE_CHECKING:
    from mmengine.config import Config

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
# Inside the package in a wheel, and beside it in a checkout.
CONFIG_DIRECTORY = (
    _PACKAGE_DIRECTORY / "configs"
    if (_PACKAGE_DIRECTORY / "configs").is_dir()
    else _PACKAGE_DIRECTORY.parent / "configs"
)
# The keys that the runners read, whether or not a config sets them.
TOP_LEVEL_KEYS = (
    *(f"{split}_{part}" for split in ("train", "val", "test") for part in ("cfg", "dataloader", "evaluator")),
    *("auto_scale_lr", "compile", "custom_hooks", "custom_imports", "default_hooks", "experiment_name", "load_from"),
    *("find_unused_parameters", "log_level", "log_processor", "model_wrapper_cfg", "optim_wrapper", "param_scheduler"),
    *("randomness", "resume", "runner_type", "visualizer", "work_dir"),
    *("box_noise", "data_root", "label_noise", "more_noise", "noise", "noise_seed"),
)


def list_shipped_configs() -> list[str]:
    names = (path.relative_to(CONFIG_DIRECTORY).with_suffix("").as_posix() for path in CONFIG_DIRECTORY.rglob("*.py"))
    return sorted(name for name in names if not name.startswith("_"))


def find_config(name: str) -> Path:
    """Return the file ``name``, or else the shipped config of that name, such as ``fast/voc_dual_head``."""
    for path in (Path(name), CONFIG_DIRECTORY / f"{name.removeprefix('configs/').removesuffix('.py')}.py"):
        if path.is_file():
            return path
    raise UsageError(f"'{name}' is neither a file nor one of the shipped configs: {', '.join(list_shipped_configs())}.")


def load_config(name: str, options: Sequence[str] = ()) -> "Config":
    """Load a config and apply ``KEY=VALUE`` options as ``--cfg-options`` does."""
    from mmengine.config import Config

    return apply_options(Config.fromfile(find_config(name)), options)


def apply_options(cfg: "Config", options: Sequence[str]) -> "Config":
    from argparse import ArgumentParser

    from mmengine.config import DictAction

    if malformed := [option for option in options if "=" not in option]:
        raise UsageError(f"--cfg-options takes KEY=VALUE, got '{malformed[0]}'.")
    parser = ArgumentParser()
    parser.add_argument("options", nargs="*", action=DictAction)
    changes = parser.parse_args(options).options or {}
    check_option_keys(cfg, changes)
    cfg.merge_from_dict(changes)
    return cfg


def format_config(cfg: "Config") -> str:
    """Return a config's source, in which no class name or path can be taken for one of mmengine's ``{{templates}}``."""
    return re.sub(r"(?<=\{)\{", r"\\x7b", cfg.pretty_text)


def check_option_keys(cfg: "Config", keys: Iterable[str]) -> None:
    """Reject an unknown key that resembles an existing one. A node with a ``type`` validates its keys when built."""
    for key in keys:
        node: Any = dict.fromkeys(TOP_LEVEL_KEYS) | dict(cfg)
        for part in key.split("."):
            if isinstance(node, list | tuple):
                if not part.isdecimal() or int(part) >= len(node):
                    raise UsageError(f"{key}: '{part}' is not an index of a list of length {len(node)}.")
                node = node[int(part)]
            elif isinstance(node, dict) and part in node:
                node = node[part]
            elif isinstance(node, dict) and "type" not in node and (matches := get_close_matches(part, node, 1, 0.8)):
                raise UsageError(f"{key}: the config has no '{part}'. Did you mean '{matches[0]}'?")
            else:
                break


def get_custom_imports(cfg: "Config") -> list[str]:
    """Return the modules in ``custom_imports``, where a single one may be given as a string."""
    imports = cfg.get("custom_imports", {}).get("imports", [])
    return [imports] if isinstance(imports, str) else list(imports)


def get_type_name(node: Any) -> str:
    """Return a config node's type without its scope, whether it is given as a name or as a class."""
    return getattr(node["type"], "__name__", node["type"]).rpartition(".")[2]


def find_nodes(node: Any, key: str) -> Iterator[Any]:
    """Yield each node of a config that has ``key``, outermost first."""
    if hasattr(node, "items"):
        if key in node:
            yield node
        node = [child for _, child in node.items()]
    for child in node if isinstance(node, list) else ():
        yield from find_nodes(child, key)
