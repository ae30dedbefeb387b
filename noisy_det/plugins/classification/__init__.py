"""Components for mmpretrain. Importing this package registers them.

They use mmengine's root registries, the parents of mmpretrain's, so a detection run need not import mmpretrain.
"""

from ..mmpretrain_multimodal import disable_incompatible_models

disable_incompatible_models()

from . import (  # noqa: E402
    adaptive_hook,
    arrays,
    baselines,
    classifiers,
    image_files,
    networks,
    noise_hook,
    plc_hook,
    runner,
    self_correction_hook,
)
from .runner import NoisyClsRunner  # noqa: E402

__all__ = [
    "NoisyClsRunner",
    "adaptive_hook",
    "arrays",
    "baselines",
    "classifiers",
    "image_files",
    "networks",
    "noise_hook",
    "plc_hook",
    "runner",
    "self_correction_hook",
]
