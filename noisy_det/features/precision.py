"""Run a frozen network in 16 bits where the device has them natively.

Shapes: Q queries and K keys of D channels, for any number of images and heads.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ..utils.devices import cpu_has_bfloat16

MAX_ATTENTION_SCORES = 1 << 20
_DEFAULT_SETTINGS = {"attn_mask": None, "dropout_p": 0.0, "is_causal": False, "scale": None}


@cache
def get_half_dtype(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit type that is faster than float32 on a device, if there is one."""
    if device.type == "cuda":  # bfloat16 cannot overflow, but GPUs before Ampere only emulate it.
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    flags = Path("/proc/cpuinfo")  # torch 2.1 has the kernels, but cannot say whether the CPU runs them natively.
    is_native = cpu_has_bfloat16() or (flags.exists() and b"avx512_bf16" in flags.read_bytes())
    return torch.bfloat16 if device.type == "cpu" and is_native else None


def prepare_network(network: nn.Module, device: torch.device) -> nn.Module:
    """Return the network for :func:`autocast_to_half`: a copy with 16-bit weights, to save a cast in every pass."""
    if (dtype := get_half_dtype(device)) is None:
        return network.to(device)
    network = copy.deepcopy(network)
    for layer in network.modules():
        if type(layer) in (nn.Linear, nn.Conv2d):
            layer.to(dtype)
    return network.to(device)


@contextmanager
def autocast_to_half(device: torch.device) -> Iterator[None]:
    if (dtype := get_half_dtype(device)) is None:
        yield
        return
    # Intel's matrix units have a fused kernel of their own.
    is_fused = device.type != "cpu" or getattr(torch.cpu, "_is_amx_tile_supported", lambda: False)()
    with torch.autocast(device.type, dtype), nullcontext() if is_fused else _UnfusedAttention():
        yield


def compute_unfused_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attend by matrix products, which on a CPU in bfloat16 take under half the time of torch's fused kernel."""
    # The softmax ignores this shift. It keeps the scores small, where 8 bits of mantissa are enough.
    keys = keys - keys.mean(-2, keepdim=True)
    head_count = max(MAX_ATTENTION_SCORES // (queries.shape[-2] * keys.shape[-2]), 1)
    row_count = max(MAX_ATTENTION_SCORES // keys.shape[-2], 1)
    groups = (tensor.flatten(0, -3).split(head_count) for tensor in (queries * queries.shape[-1] ** -0.5, keys, values))
    parts = [
        ((block @ key.mT).softmax(-1) @ value).flatten(0, 1)
        for query, key, value in zip(*groups, strict=True)
        for block in query.split(row_count, 1)
    ]
    return torch.cat(parts).view(*queries.shape[:-1], -1)


class _UnfusedAttention(TorchFunctionMode):
    """Replaces the fused kernel in any network, in this thread only. Calls with a mask or other settings keep it."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention and _uses_default_settings(args, kwargs):
            return compute_unfused_attention(*args)
        return func(*args, **kwargs)


def _uses_default_settings(args: Sequence[Tensor], settings: dict[str, Any]) -> bool:
    is_default = all(
        not torch.is_tensor(value) and _DEFAULT_SETTINGS.get(key, ()) == value for key, value in settings.items()
    )
    return is_default and len(args) == 3 and args[0].dim() > 2 and len({tensor.shape[:-2] for tensor in args}) == 1
