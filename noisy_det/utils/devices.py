"""Device selection, and operations that work on CUDA, MPS and the CPU."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from .errors import UsageError

Device = str | torch.device | None


def choose_device(requested: Device = None) -> torch.device:
    """Return the ``requested`` device, or by default the first available of CUDA, MPS and the CPU."""
    device_counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    available = [device_type for device_type, count in device_counts.items() if count]
    device_type, _, index = str(requested or available[0]).lower().partition(":")
    if device_type not in available or (index and not (index.isdecimal() and int(index) < device_counts[device_type])):
        names = (
            f"{device_type}:0 to {device_type}:{device_counts[device_type] - 1}"
            if device_counts[device_type] > 1
            else device_type
            for device_type in available
        )
        raise UsageError(f"There is no device '{requested}' here. This torch can use: {', '.join(names)}.")
    return torch.device(device_type, int(index)) if index and device_type == "cuda" else torch.device(device_type)


def cpu_has_bfloat16() -> bool:
    """Native bfloat16 halves the time. Emulated, it is slower than float32."""
    return getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()


def disable_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Disable autocast on ``device``. Older torch versions raise an error for MPS even with ``enabled=False``."""
    return nullcontext() if device.type == "mps" else torch.autocast(device.type, enabled=False)


@contextmanager
def fork_seeded_rng(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the random number generators of the CPU and of ``device``, and restore their state on exit."""
    with torch.random.fork_rng(range(torch.cuda.device_count()) if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


def compute_principal_axes(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """Return ascending eigenvalues and their eigenvectors. They are on the CPU, because MPS has no float64."""
    return torch.linalg.eigh(covariance.cpu().double())
