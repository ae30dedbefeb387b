"""One image's frozen features beside plain timm."""

import copy
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from mmengine.device import get_device
from safetensors.torch import save_file
from timing import Table, format_comparison, measure_seconds

from noisy_det.features.cache import flush_cache_writes
from noisy_det.features.networks import DEFAULT_MODEL, TimmBackbone

SIZES = {"224 x 168": (168, 224), "448 x 336": (336, 448), "896 x 672": (672, 896)}
TIMM = "timm, float32"
HALF = "timm, bfloat16"


@torch.no_grad()
def measure_extraction() -> Table:
    network = timm.create_model(DEFAULT_MODEL, dynamic_img_size=True).eval().to(get_device())
    half = copy.deepcopy(network).bfloat16()
    with tempfile.TemporaryDirectory() as root:
        save_file(network.state_dict(), weights := Path(root, "weights.safetensors"))
        backbone = TimmBackbone(checkpoint=str(weights), cache_dir=root).to(get_device())
        variants: dict[str, Any] = {
            TIMM: lambda size: network.forward_features(torch.randn(1, 3, *size, device=get_device())),
            HALF: lambda size: half.forward_features(torch.randn(1, 3, *size, device=get_device()).bfloat16()),
            "Ours, into the cache": lambda size: backbone.load_maps(
                [torch.randint(256, (3, *size), dtype=torch.uint8)]
            ),
            "Ours, from the cache": lambda size: backbone.load_maps([torch.zeros(3, *size, dtype=torch.uint8)])[
                0
            ].sum(),
        }
        times = {
            variant: {name: measure_seconds(partial(work, size)) for name, size in SIZES.items()}
            for variant, work in variants.items()
        }
        flush_cache_writes()
    return times


def measure() -> tuple[dict[str, Any], dict[str, Any]]:
    features = measure_extraction()
    return {"features": features}, {"features": format_comparison(features, (TIMM, HALF), "ms")}
