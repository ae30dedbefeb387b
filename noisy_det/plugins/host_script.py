"""Run the host framework's ``train.py`` or ``test.py``, so that the flags are those of the installed version."""

import re
import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from ..utils.errors import UsageError
from .engine.config_files import check_option_keys, find_config, list_shipped_configs, load_config
from .mmpretrain_multimodal import disable_incompatible_models
from .stacks import check_one_stack

HOSTS = {
    "mmdet": ("noisy_det.plugins.detection", "NoisyDetRunner"),
    "mmpretrain": ("noisy_det.plugins.classification", "NoisyClsRunner"),
}


def _detect_host(argv: Sequence[str]) -> str:
    """Return the framework, ``mmdet`` or ``mmpretrain``, of the config in ``argv``."""
    from mmengine.config import Config

    for argument in argv:
        if (argument.endswith(".py") and "=" not in argument) or argument in list_shipped_configs():
            cfg = Config.fromfile(find_config(argument), import_custom_modules=False).to_dict()
            # A config that uses read_base has no scope, and imports its model's class.
            scope = cfg.get("default_scope") or str(cfg.get("model", {}).get("type")).partition(".")[0]
            return "mmpretrain" if scope == "mmpretrain" else "mmdet"
    return "mmdet" if find_spec("mmdet") else "mmpretrain"


def run_host_script(name: str, argv: Sequence[str]) -> None:
    check_one_stack()
    disable_incompatible_models()
    host = _detect_host(argv)
    components, runner_type = HOSTS[host]
    import_module(components)
    spec = spec_from_file_location(
        f"{host}_{name}", Path(import_module(host).__path__[0]) / ".mim" / "tools" / f"{name}.py"
    )
    assert spec and spec.loader
    script: Any = module_from_spec(spec)
    spec.loader.exec_module(script)

    original_argv = sys.argv
    sys.argv = [f"noisy-det {name}", *argv]
    try:
        args = script.parse_args()
    finally:
        sys.argv = original_argv
    _complete_arguments(args, runner_type)
    script.parse_args = lambda: args
    try:
        script.main()
    except TypeError as error:
        unknown = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        keys = [key for key in args.cfg_options if unknown and unknown[1] in key.split(".")]
        if not keys:
            raise
        raise UsageError(f"{keys[0]} is not a valid setting: {error}.") from error
    _destroy_process_group()


def _destroy_process_group() -> None:
    """The host's script leaves the group open, and a Gloo thread that is still running at exit can abort it."""
    from torch import distributed

    if distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()


def _complete_arguments(args: Namespace, runner_type: str) -> None:
    """Check the host script's arguments against the config, and add the config's path and ``runner_type``."""
    from .engine.runner import DATA_KEYS, DATA_ROOT

    cfg = load_config(args.config)
    options = args.cfg_options or {}
    check_option_keys(cfg, options)
    if "data_root" in options and not any(DATA_ROOT in str(cfg.get(key)) for key in DATA_KEYS):
        raise UsageError(
            f"data_root=... would change nothing, because {args.config} does not use '{DATA_ROOT}'. "
            "Set train_dataloader.dataset.data_root, and the same key of the other data loaders."
        )
    args.config = str(find_config(args.config))
    args.cfg_options = {"runner_type": cfg.get("runner_type", runner_type)} | options
    work_dir = args.work_dir or options.get("work_dir") or cfg.get("work_dir") or f"work_dirs/{Path(args.config).stem}"
    # With nothing to resume from, the script would still drop the config's load_from, and so the pretrained weights.
    if getattr(args, "resume", None) == "auto" and not Path(work_dir, "last_checkpoint").exists():
        args.resume = None
