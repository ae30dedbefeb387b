"""Export a trained detector as a stock mmdet config and checkpoint."""

from pathlib import Path
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.config import Config
from safetensors.torch import save_file

from ...utils.errors import UsageError
from ..engine.config_files import format_config, get_custom_imports, get_type_name
from ..engine.runner import DATA_KEYS, fill_data_root
from .adaptive_hook import AdaptiveCorrectionHook
from .convert import to_stock_model
from .detector import NoiseResistantRCNN
from .frozen_vit import FrozenViT
from .hooks import CorrectionHook
from .inference import load_detector

CONFIG_DIRECTORY_PLACEHOLDER = "<the directory of the exported config>"


def export_detector(cfg: Config, checkpoint: str, output_directory: Path) -> None:
    """Write ``config.py``, ``model.pth`` and, for a ``FrozenViT``, ``backbone.safetensors``."""
    detector = load_detector(cfg, checkpoint).cpu()
    if not isinstance(detector, NoiseResistantRCNN):
        raise UsageError(f"Only a NoiseResistantRCNN needs exporting, and this is a {type(detector).__name__}.")
    stock = _to_stock_config(cfg)
    if isinstance(detector.backbone, FrozenViT):
        save_file(detector.backbone.frozen.network.state_dict(), output_directory / "backbone.safetensors")
        stock.model.backbone.update(
            checkpoint=CONFIG_DIRECTORY_PLACEHOLDER + "/backbone.safetensors", cache=False, cache_dir=None
        )
    (output_directory / "config.py").write_text(
        format_config(stock).replace(CONFIG_DIRECTORY_PLACEHOLDER, "{{fileDirname}}"), "utf-8"
    )
    weights = {name: tensor for name, tensor in detector.state_dict().items() if ".second_bbox_head." not in name}
    torch.save({"meta": {"dataset_meta": detector.dataset_meta}, "state_dict": weights}, output_directory / "model.pth")


def _to_stock_config(cfg: Config) -> Config:
    training_keys = (
        "runner_type",
        "label_noise",
        "box_noise",
        "more_noise",
        "noise_seed",
        "work_dir",
        "load_from",
        "resume",
    )
    stock = Config({key: _to_stock_data(value) for key, value in cfg.to_dict().items() if key not in training_keys})
    stock.model = to_stock_model(stock.model)
    stock.default_scope = stock.get("default_scope") or "mmdet"
    stock.model.backbone.pop("init_cfg", None)
    for key in DATA_KEYS & stock.keys():
        stock[key] = fill_data_root(stock[key], cfg.get("data_root"))
    stock.custom_hooks = [hook for hook in stock.get("custom_hooks") or [] if not _is_correction_hook(hook)]
    stock.pop("custom_imports", None)
    imports = [name for name in get_custom_imports(cfg) if name.partition(".")[0] != "noisy_det"]
    if get_type_name(stock.model.backbone) == "FrozenViT":
        imports.append("noisy_det")
    if imports:
        stock.custom_imports = {"imports": imports}
    return stock


def _is_correction_hook(hook: dict[str, Any]) -> bool:
    return issubclass(HOOKS.get(hook["type"]) or object, CorrectionHook | AdaptiveCorrectionHook)


def _to_stock_data(node: Any) -> Any:
    """Unwrap each ``NoisyDataset``, and load images as mmdet does."""
    if isinstance(node, list):
        return [_to_stock_data(value) for value in node]
    if not isinstance(node, dict):
        return node
    if "type" in node and get_type_name(node) == "NoisyDataset":
        return _to_stock_data(node["dataset"])
    if "type" in node and get_type_name(node) == "LoadImageAsJudged":
        return node | {"type": "LoadImageFromFile"}
    return {key: _to_stock_data(value) for key, value in node.items()}
