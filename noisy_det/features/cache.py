"""Features on disk, keyed by what they were computed from, so that any run may share them."""

import hashlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from ..data.records import Array
from ..utils.batching import copy_to_host
from ..utils.errors import wrap_read_errors
from ..utils.messages import logger
from ..utils.output import replace_file

FORMAT_VERSION = 1
DEFAULT_BUDGET_GB = 20
RECOUNT_INTERVAL = 200
WRITER_THREAD_COUNT = 4
MAX_PENDING_BYTES = 256 << 20


def get_cache_directory() -> Path:
    """``$NOISY_DET_CACHE``, or else ``noisy_det`` in the user's cache directory."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("NOISY_DET_CACHE") or user_cache / "noisy_det").expanduser()


def get_cache_budget() -> float:
    """``$NOISY_DET_CACHE_GB``, in bytes."""
    with wrap_read_errors("NOISY_DET_CACHE_GB"):
        return 1e9 * float(os.environ.get("NOISY_DET_CACHE_GB") or DEFAULT_BUDGET_GB)


def compute_cache_key(*arrays: Array) -> str:
    """Return a digest of the shapes and contents of ``arrays``."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(str(array.shape).encode())
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()


class _BackgroundWriter:
    """Writes files atomically on worker threads. The interpreter waits for them before it exits."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(WRITER_THREAD_COUNT, "cache-writer")
        self._condition = threading.Condition()
        self._pending_sizes: dict[Path, int] = {}
        self._failed_directories: set[Path] = set()

    def submit_write(self, path: Path, content: bytes) -> None:
        """Block only while ``path`` or ``MAX_PENDING_BYTES`` are queued."""
        with self._condition:
            self._condition.wait_for(
                lambda: path not in self._pending_sizes and sum(self._pending_sizes.values()) < MAX_PENDING_BYTES
            )
            self._pool.submit(self._write_file, path, content)
            self._pending_sizes[path] = len(content)

    def wait_for_writes(self, path: Path | None = None) -> None:
        """Block until ``path``, or by default every queued file, is written."""
        with self._condition:
            self._condition.wait_for(lambda: path not in self._pending_sizes if path else not self._pending_sizes)

    def _write_file(self, path: Path, content: bytes) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, content)
        except Exception as error:  # No caller reads the future, so the log is the only way to report it.
            with self._condition:
                is_first_failure = path.parent not in self._failed_directories
                self._failed_directories.add(path.parent)
            if is_first_failure:
                logger.warning(f"Writing to the cache failed, so features will be computed again. {error}")
        finally:
            with self._condition:
                del self._pending_sizes[path]
                self._condition.notify_all()


@cache
def _get_writer(process_id: int) -> _BackgroundWriter:
    """Return the writer of one process. A forked process does not inherit the threads of its parent's."""
    return _BackgroundWriter()


def flush_cache_writes() -> None:
    """Block until every entry that this process has stored is on disk."""
    _get_writer(os.getpid()).wait_for_writes()


class FeatureCache:
    """One safetensors file for each distinct image, in one directory for each distinct extractor.

    All of them together stay within :func:`get_cache_budget`. Entries that were last used before this run are
    evicted, oldest first. Where that is not enough, or the disk is full, features are recomputed on every use.
    Entries are written in the background, and appear under their names only when they are complete.

    Args:
        root: Directory that holds all caches.
        extractor: Text that changes whenever the features of an unchanged image would.
    """

    def __init__(self, root: Path, extractor: str) -> None:
        self.directory = root / f"features-v{FORMAT_VERSION}" / hashlib.sha256(extractor.encode()).hexdigest()[:16]
        self._start_time = time.time()
        self._free_bytes = 0.0
        self._store_count = 0
        self._stale: list[tuple[float, int, Path]] = []

    def load_or_compute(self, keys: Sequence[str], compute: Callable[[list[int]], Sequence[Tensor]]) -> list[Tensor]:
        """Return the entry of each key. One call of ``compute`` receives the indices of the missing or damaged ones.

        Loaded entries are on the CPU, and computed ones stay on their device.
        """
        found = {index: features for index, features in enumerate(map(self.load, keys)) if features is not None}
        if missing := [index for index in range(len(keys)) if index not in found]:
            computed = compute(missing)
            found.update(zip(missing, computed, strict=True))
            for index, features in zip(missing, copy_to_host(computed), strict=True):
                self.store(keys[index], features)
        return [found[index] for index in range(len(keys))]

    def load(self, key: str) -> Tensor | None:
        path = self._get_path(key)
        _get_writer(os.getpid()).wait_for_writes(path)
        try:
            features = load_file(path)["features"]
        except (OSError, SafetensorError, KeyError):
            return None
        with suppress(OSError):
            os.utime(path)
        return features

    def store(self, key: str, features: Tensor) -> None:
        content = save({"features": features.contiguous()})
        if self._reserve_space(len(content)):
            _get_writer(os.getpid()).submit_write(self._get_path(key), content)

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{key[:32]}.safetensors"

    def _reserve_space(self, size: int) -> bool:
        # Other runs may be filling the cache too. The interval grows with the number of entries to count.
        if self._store_count >= max(RECOUNT_INTERVAL, len(self._stale) // 4) or not self._store_count:
            self._count_entries()
        self._store_count += 1
        while self._free_bytes < size and self._stale:
            _, freed, path = self._stale.pop()
            with suppress(OSError):
                if path.stat().st_mtime < self._start_time:
                    path.unlink()
                    self._free_bytes += freed
        fits = self._free_bytes >= size
        if fits:
            self._free_bytes -= size
        return fits

    def _count_entries(self) -> None:
        """Measure the free space. The temporary files of killed runs count too, so that they are evicted."""
        flush_cache_writes()
        entries = []
        root = self.directory.parent
        for path in chain(root.glob("*/*.safetensors"), root.glob("*/.*.partial")):
            with suppress(OSError):  # Another run may have renamed or evicted it.
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        self._store_count = 0
        self._free_bytes = get_cache_budget() - sum(size for _, size, _ in entries)
        self._stale = sorted(entries, reverse=True)
