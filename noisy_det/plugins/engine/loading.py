"""Decode images for training exactly as the corrector decodes them."""

from pathlib import Path
from typing import Any

import numpy as np
from mmcv.transforms import TRANSFORMS, LoadImageFromFile

from ...data.io.images import decode_image
from ...data.records import Array
from .config_files import get_type_name


def read_bgr(path: Path, size: tuple[float, float] | None = None) -> Array:
    """:func:`noisy_det.data.io.images.decode_image`, in BGR channel order."""
    return np.ascontiguousarray(decode_image(path, size)[..., ::-1])


@TRANSFORMS.register_module()
class LoadImageAsJudged(LoadImageFromFile):
    """``LoadImageFromFile`` with the corrector's decoding of 16-bit, float, transparent and EXIF-rotated images.

    If the config sets a ``color_type`` or a storage back end, mmcv decodes the image.
    """

    def transform(self, results: dict[str, Any]) -> dict[str, Any] | None:
        path = str(results["img_path"])
        if self.color_type != "color" or self.backend_args or self.file_client_args or "://" in path:
            return super().transform(results)
        pixels = read_bgr(Path(path), (results["width"], results["height"]) if "width" in results else None)
        pixels = pixels.astype(np.float32) if self.to_float32 else pixels
        return results | {"img": pixels, "img_shape": pixels.shape[:2], "ori_shape": pixels.shape[:2]}


def replace_image_loader(pipeline: Any) -> list[Any]:
    """Return a pipeline's config with :class:`LoadImageAsJudged` in place of the stock loader."""

    def is_stock_loader(step: Any) -> bool:
        return isinstance(step, dict) and get_type_name(step) == "LoadImageFromFile"

    return [{**step, "type": LoadImageAsJudged.__name__} if is_stock_loader(step) else step for step in pipeline]
