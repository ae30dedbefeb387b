"""mmengine's runner, plus ``data_root``, early checks, exact resuming, and mixed precision and DDP on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from mmengine.device import get_device
from mmengine.dist import master_only
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from mmengine.runner import Runner
from torch import nn

from ...utils.errors import UsageError
from ...utils.output import replace_file
from .config_files import format_config, get_type_name
from .preflight import check_images, check_training_data, wrap_dataset_errors
from .resuming import EpochSeedHook

DATA_ROOT = "{data_root}"
DATA_KEYS = ("train_dataloader", "val_dataloader", "test_dataloader", "val_evaluator", "test_evaluator")


class BaseRunner(Runner):
    """Replace the text ``{data_root}`` in data loaders and evaluators, after ``--cfg-options`` is applied."""

    host: str

    def __init__(self, *, cfg: Any, **kwargs: Any) -> None:
        if not cfg.get(
            "default_scope"
        ):  # A config that uses read_base has none, and could not resolve registered names.
            cfg["default_scope"] = self.host
            kwargs["default_scope"] = self.host
        for key in DATA_KEYS:
            kwargs[key] = fill_data_root(kwargs.get(key), cfg.get("data_root"))
        hooks = dict(kwargs.get("default_hooks") or {})
        checkpoint = hooks.get("checkpoint", {"type": "CheckpointHook", "interval": 1})
        if isinstance(checkpoint, dict) and get_type_name(checkpoint) == "CheckpointHook":
            hooks["checkpoint"] = {**checkpoint, "type": "mmengine.WholeCheckpointHook"}
        kwargs["default_hooks"] = hooks
        super().__init__(cfg=cfg, **kwargs)
        self.register_hook(EpochSeedHook())

    @staticmethod
    def build_dataloader(dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        with wrap_dataset_errors(dataloader):
            loader = Runner.build_dataloader(dataloader, *args, **kwargs)
        check_images(loader.dataset, dataloader)
        return loader

    def build_train_loop(self, loop: Any) -> Any:
        train_loop = super().build_train_loop(loop)
        check_training_data(train_loop.dataloader.dataset, self.cfg.get("model"))
        return train_loop

    @master_only
    def dump_config(self) -> None:
        path = Path(self.work_dir, Path(self.cfg.filename or f"{self.timestamp}.py").name)
        text = format_config(self.cfg) if path.suffix == ".py" else self.cfg.dump()
        replace_file(path, text.encode())

    @master_only
    def save_checkpoint(self, out_dir: str, filename: str, *args: Any, **kwargs: Any) -> None:
        # mmengine writes in place, which would follow a link. CheckpointHook's save_best comes through here.
        Path(out_dir, filename).unlink(missing_ok=True)
        super().save_checkpoint(out_dir, filename, *args, **kwargs)

    def load_or_resume(self) -> None:
        # mmengine reads this file in the locale's encoding, and cannot follow a work directory that has moved.
        pointer_path = Path(self.work_dir, "last_checkpoint")
        if self._resume and not self._load_from and pointer_path.is_file():
            stored_path = pointer_path.read_text("utf-8", "surrogateescape").strip()
            local_path = pointer_path.with_name(PureWindowsPath(stored_path).name)  # Splits at either kind of slash.
            self._load_from: str | None = (
                stored_path if Path(stored_path).is_file() or not local_path.is_file() else str(local_path)
            )
        super().load_or_resume()

    def setup_env(self, env_cfg: dict[str, Any]) -> None:
        # mmengine's initialisation selects a CUDA device whatever the back end.
        if self.launcher == "pytorch" and get_device() == "cpu" and not torch.distributed.is_initialized():
            torch.distributed.init_process_group("gloo")
        super().setup_env(env_cfg)

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        if self.distributed and get_device() == "cpu":
            find_unused = self.cfg.get("find_unused_parameters", False)
            defaults = {"broadcast_buffers": False, "find_unused_parameters": find_unused}
            model_wrapper_cfg = {**(model_wrapper_cfg or defaults), "device_ids": None}
        return super().wrap_model(model_wrapper_cfg, model)

    def build_optim_wrapper(self, optim_wrapper: Any) -> Any:
        return super().build_optim_wrapper(adapt_optim_wrapper(optim_wrapper))


def adapt_optim_wrapper(wrapper: Any) -> Any:
    """If the device is a CPU, replace ``AmpOptimWrapper`` in an ``optim_wrapper`` config by its CPU equivalent."""
    uses_amp = isinstance(wrapper, dict) and "type" in wrapper and get_type_name(wrapper) == "AmpOptimWrapper"
    if not uses_amp or get_device() != "cpu":
        return wrapper
    settings = {key: value for key, value in wrapper.items() if key not in ("loss_scale", "dtype")}
    return settings | {"type": "CpuAmpOptimWrapper"}


@OPTIM_WRAPPERS.register_module()
class CpuAmpOptimWrapper(OptimWrapper):
    """Run the forward pass in bfloat16, which has float32's range and so needs no loss scale."""

    @contextmanager
    def optim_context(self, model: nn.Module) -> Iterator[None]:
        with super().optim_context(model), torch.autocast("cpu", torch.bfloat16):
            yield


def fill_data_root(node: Any, data_root: object) -> Any:
    """Copy part of a config, with ``{data_root}`` replaced in its strings.

    A list entry of type ``None`` is dropped, which lets ``--cfg-options`` remove one of several data sets.
    """
    if isinstance(node, dict):
        return type(node)(
            {key: value if key == "metainfo" else fill_data_root(value, data_root) for key, value in node.items()}
        )
    if isinstance(node, list):
        entries = (value for value in node if not (isinstance(value, dict) and value.get("type", "") is None))
        return [fill_data_root(value, data_root) for value in entries]
    if isinstance(node, str) and DATA_ROOT in node:
        if data_root is None:
            raise UsageError(f"The config uses {DATA_ROOT} but sets no data_root.")
        return node.replace(DATA_ROOT, str(data_root))
    return node
