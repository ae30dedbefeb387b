"""The runner of the classification configs."""

from typing import Any

from mmengine.registry import RUNNERS

from ..engine.runner import BaseRunner


@RUNNERS.register_module()
class NoisyClsRunner(BaseRunner):
    """Also apply the config's top-level ``noise``: the arguments of ``LabelNoiseHook``."""

    host = "mmpretrain"

    def __init__(self, *, cfg: Any, **kwargs: Any) -> None:
        if noise := cfg.get("noise"):
            kwargs["custom_hooks"] = [{"type": "LabelNoiseHook", **noise}, *(kwargs.get("custom_hooks") or [])]
        super().__init__(cfg=cfg, **kwargs)
