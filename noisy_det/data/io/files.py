"""Read and compare input files."""

import hashlib
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO

from ...utils.errors import UsageError

MAX_FILE_BYTES = 4 * 10**9
PARSED_SIZE_RATIO = 5  # Parsed JSON takes at least this many times its file's size.
MIN_MEMORY_CHECK_BYTES = 10**7
SAMPLE_BYTES = 4096


def read_bytes(path: Path) -> bytes:
    """Read an annotation file, unless it is too large. The system would kill the process with no message."""
    if (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise UsageError(f"it has {size / 1e9:.1f} GB, and the limit is {MAX_FILE_BYTES // 10**9} GB")
    if size > MIN_MEMORY_CHECK_BYTES and PARSED_SIZE_RATIO * size > (memory := _get_memory_limit()):
        raise UsageError(f"its {size / 1e9:.1f} GB are too much for {memory / 1e9:.1f} GB of memory. Split it")
    return path.read_bytes()


def read_text(path: Path) -> str:
    return read_bytes(path).decode("utf-8-sig")


def get_utf8_codec(content: bytes) -> str:
    """Return the codec that reads UTF-8 text and writes it back with or without its byte order mark."""
    return "utf-8-sig" if content.startswith(b"\xef\xbb\xbf") else "utf-8"


def detect_newline(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\r" if "\r" in text and "\n" not in text else "\n"


def digest_files(files: Sequence[Path]) -> str:
    """Digest the files' contents, whatever their names."""
    with ThreadPoolExecutor() as pool:
        checksums = list(pool.map(lambda file: zlib.crc32(file.read_bytes()) if file.is_file() else -1, files))
    return hashlib.sha256(str(checksums).encode()).hexdigest()[:12]


def group_identical_files(samples: Mapping[str, Hashable]) -> list[list[str]]:
    """Group the files that have the same bytes. Only those whose ``samples`` agree are read."""
    return [part for group in _group_equal(samples, samples.__getitem__) for part in _group_equal(group, _digest_file)]


def compute_sample_checksum(file: IO[bytes]) -> tuple[int, int]:
    """Return an open file's size, and a checksum of its start and its middle."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    start = zlib.crc32(file.read(SAMPLE_BYTES))
    file.seek(size // 2)
    return size, zlib.crc32(file.read(SAMPLE_BYTES), start)


def _group_equal(files: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    groups = defaultdict(list)
    for file in files:
        groups[key(file)].append(file)
    return [group for group in groups.values() if len(group) > 1]


def _digest_file(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return hashlib.sha256(file.read()).digest()


def _get_memory_limit() -> float:
    """Return the machine's memory or the container's limit in bytes, or infinity if neither is known."""
    limits = [float("inf")]
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    return min(limits)
