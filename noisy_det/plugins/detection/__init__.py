"""Components for mmdet. Importing this package registers them."""

from ..mmpretrain_multimodal import disable_incompatible_models
from . import mmcv_ops

mmcv_ops.install()
disable_incompatible_models()

from ..engine import loading  # noqa: E402
from . import adaptive_hook, baseline_hooks, detector, frozen_vit, hooks, noisy_dataset, roi_head, runner, weights  # noqa: E402
from .runner import NoisyDetRunner  # noqa: E402

__all__ = [
    "NoisyDetRunner",
    "adaptive_hook",
    "baseline_hooks",
    "detector",
    "frozen_vit",
    "hooks",
    "loading",
    "noisy_dataset",
    "roi_head",
    "runner",
    "weights",
]
