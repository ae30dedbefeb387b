"""Start data loader workers where they are not forked, as on Windows.

A new interpreter unpickles its data set, and so imports mmdet, before any config has imported this package. With an
mmcv that lacks compiled ops, that fails. It unpickles its process first, though, whose class is defined here.
"""

import multiprocessing
from multiprocessing.context import SpawnContext, SpawnProcess
from typing import Any


class _Worker(SpawnProcess):
    pass


class _Context(SpawnContext):
    Process = _Worker


def set_worker_context(loader: Any) -> None:
    """Make ``loader``'s workers import this package before they unpickle their data set."""
    if loader.num_workers and not loader.multiprocessing_context and multiprocessing.get_start_method() != "fork":
        loader.multiprocessing_context = _Context()
