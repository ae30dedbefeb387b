"""Translate a model config between mmdet's stock components and the dual-head ones."""

import copy
from collections.abc import Callable
from typing import Any

from mmengine.config import ConfigDict

from ...utils.errors import UsageError
from ..engine.config_files import get_type_name

DUAL_HEAD_TYPES = {"StandardRoIHead": "DualRoIHead", "CascadeRoIHead": "DualCascadeRoIHead"}
STOCK_HEAD_TYPES = {dual: stock for stock, dual in DUAL_HEAD_TYPES.items()}
SUPPORTED_MODELS_MESSAGE = "noisy_det corrects Faster, Mask and Cascade R-CNN"


def to_dual_head(roi_head: ConfigDict) -> ConfigDict:
    """Give a stock RoI head a second bbox head, and PrRoIPool in place of RoIAlign."""
    name = get_type_name(roi_head)
    if name not in DUAL_HEAD_TYPES | STOCK_HEAD_TYPES:
        raise UsageError(f"{SUPPORTED_MODELS_MESSAGE}, and does not support {name}.")
    roi_head = ConfigDict(copy.deepcopy(roi_head))
    roi_head.type = DUAL_HEAD_TYPES.get(name, name)
    roi_head.bbox_roi_extractor = _convert_extractors(_to_prroi, roi_head.bbox_roi_extractor)
    return roi_head


def to_stock_model(model: ConfigDict) -> ConfigDict:
    """Return the stock detector that has this one's first head, and RoIAlign."""
    model = copy.deepcopy(model)
    for key in ("expected_hooks", "channels_last"):
        model.pop(key, None)
    model.roi_head = to_dual_head(model.roi_head)
    roi_head = model.roi_head
    for key in ("num_heads", "inference"):
        roi_head.pop(key, None)
    roi_head.type = STOCK_HEAD_TYPES[roi_head.type]
    roi_head.bbox_roi_extractor = _convert_extractors(_to_roi_align, roi_head.bbox_roi_extractor)
    if roi_head.type == "CascadeRoIHead":
        model.type = "CascadeRCNN"
    else:
        model.type = "MaskRCNN" if roi_head.get("mask_head") else "FasterRCNN"
    return model


def _convert_extractors(convert: Callable[[ConfigDict], ConfigDict], extractors: Any) -> Any:
    return [convert(extractor) for extractor in extractors] if isinstance(extractors, list) else convert(extractors)


def _to_prroi(extractor: ConfigDict) -> ConfigDict:
    name = get_type_name(extractor)
    if name == "PrRoIExtractor":
        return extractor
    if name != "SingleRoIExtractor" or (name := get_type_name(extractor.roi_layer)) != "RoIAlign":
        raise UsageError(f"noisy_det replaces SingleRoIExtractor's RoIAlign with PrRoIPool, and cannot replace {name}.")
    layer = extractor.pop("roi_layer")
    if layer.get("pool_mode", "avg") != "avg":
        raise UsageError("noisy_det cannot replace RoIAlign with pool_mode='max': PrRoIPool averages.")
    extractor.update(type="PrRoIExtractor", output_size=layer.output_size, aligned=layer.get("aligned", True))
    return extractor


def _to_roi_align(extractor: ConfigDict) -> ConfigDict:
    extractor.pop("backend", None)
    layer = {"output_size": extractor.pop("output_size", 7), "aligned": extractor.pop("aligned", True)}
    extractor.update(type="SingleRoIExtractor", roi_layer={"type": "RoIAlign", "sampling_ratio": 0, **layer})
    return extractor
