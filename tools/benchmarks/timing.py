"""Time and memory measurements for the speed benchmarks."""

import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

Table = dict[str, dict[str, Any]]
NOISY_DET = Path(sys.executable).parent / "noisy-det"


def has_compiled_mmcv() -> bool:
    spec = find_spec("mmcv")
    return bool(spec and PathFinder.find_spec("_ext", spec.submodule_search_locations))


def measure_seconds(work: Callable[[], object], repeats: int = 3, warm_up: int = 1) -> float:
    """Return the median time of a call."""
    import torch

    times = []
    for _ in range(warm_up + repeats):
        start = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return round(statistics.median(times[warm_up:]), 6)


def measure_command(*arguments: object) -> tuple[float, float]:
    """Run a command, and return its CPU seconds and its peak memory in GB."""
    usage = _get_resource_usage(arguments, {})
    return round(usage.ru_utime + usage.ru_stime, 2), round(usage.ru_maxrss / 1e6, 2)


def measure_cpu_and_memory(*arguments: object, **environment: str) -> dict[str, float]:
    """Run a long command. CPU time is valid even on a busy machine."""
    usage = _get_resource_usage(arguments, environment)
    return {"cpu_minutes": round((usage.ru_utime + usage.ru_stime) / 60, 2), "peak_gb": round(usage.ru_maxrss / 1e6, 2)}


def _get_resource_usage(arguments: tuple[object, ...], environment: dict[str, str]) -> resource.struct_rusage:
    process = subprocess.Popen(list(map(str, arguments)), env=os.environ | environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, process.args)
    return usage


def run_in_new_process(work: Callable[..., Any], *arguments: object) -> Any:
    """Call a function in a new process, so that its peak memory is measured in isolation."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def get_peak_memory_gb() -> float:
    """Return this process's peak memory: on the GPU if it has used one."""
    torch = sys.modules.get("torch")
    on_gpu = torch.cuda.max_memory_allocated() if torch and torch.cuda.is_initialized() else 0
    return round(on_gpu / 1e9 or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 2)


def format_comparison(times: Table, baselines: tuple[str, ...], unit: str = "s") -> list[list[str]]:
    """Format seconds by variant and case, with each speed-up over the fastest baseline in brackets."""
    cases = list(next(iter(times.values())))

    def format_cell(variant: str, case: str) -> str:
        if (duration := times[variant].get(case)) is None:
            return ""
        text = f"{1000 * duration:,.{2 if duration < 0.01 else 1}f} ms" if unit == "ms" else f"{duration:.2f} s"
        speedup = min(times[baseline][case] for baseline in baselines) / duration
        return text if variant in baselines else f"{text} ({speedup:,.{2 if speedup < 10 else 0}f}x)"

    return [["", *cases], *([variant, *(format_cell(variant, case) for case in cases)] for variant in times)]
