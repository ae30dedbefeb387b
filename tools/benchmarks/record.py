"""Store benchmark results with their origin, and publish them as tables in the manual."""

import hashlib
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock

ROOT = Path(__file__).resolve().parents[2]
RESULTS = ROOT / "docs" / "results"
MEASURED = "noisy_det", "configs"
PAGES = sorted((ROOT / "docs").glob("*.md"))


def _git(*args: str) -> str:
    return subprocess.run(["git", *args], cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()


@cache
def compute_code_digest() -> str:
    """Digest the package and the configs. Uncommitted changes are refused, since they are not reproducible."""
    if changed := _git("status", "--porcelain", *MEASURED):
        sys.exit(f"Commit these before measuring:\n{changed}")
    return hashlib.sha256(_git("rev-parse", *(f"HEAD:{path}" for path in MEASURED)).encode()).hexdigest()[:12]


def is_current(result: dict[str, Any] | None) -> bool:
    return (result or {}).get("code") == compute_code_digest()


def create_work_directory(directory: str) -> Path:
    """Return a subdirectory for the current code, so that the outputs of other commits are not reused."""
    (path := Path(directory).resolve() / compute_code_digest()).mkdir(parents=True, exist_ok=True)
    return path


def describe_origin() -> dict[str, str]:
    """Return the code that runs, and the hardware."""
    import torch

    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return {
        "commit": _git("rev-parse", "--short", "HEAD"),
        "code": compute_code_digest(),
        "cpu": model[1] if model else platform.processor(),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else "none",
        "torch": str(torch.__version__),
        "threads": str(torch.get_num_threads()),
    }


def save(name: str, result: dict[str, Any]) -> None:
    partial = RESULTS / f"{name}.partial"
    partial.write_text(json.dumps(result, indent=1) + "\n")
    partial.replace(RESULTS / f"{name}.json")


def load(name: str) -> dict[str, Any] | None:
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def publish(name: str, rows: list[list[str]]) -> None:
    """Replace the table between a page's ``<!-- name -->`` and ``<!-- end -->``. Row 0 is its header."""
    table = "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])
    for page in PAGES:
        pattern = rf"(?s)(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
        if re.search(pattern, text := page.read_text()):
            page.write_text(re.sub(pattern, lambda _: table + "\n", text, count=1))
    print(table, end="\n\n")


def run_noisy_det(*arguments: object, **environment: str) -> float:
    return measure_minutes(Path(sys.executable).parent / "noisy-det", *arguments, **environment)


def measure_minutes(*command: object, **environment: str) -> float:
    """Run a command, and return how long it took."""
    start = time.perf_counter()
    subprocess.run(list(map(str, command)), env=os.environ | environment, check=True)
    return round((time.perf_counter() - start) / 60, 1)


def update(name: str, key: str, result: dict[str, Any]) -> None:
    """Store one entry of a result file, with its origin."""
    entry = describe_origin() | result
    with FileLock(Path(tempfile.gettempdir()) / "noisy_det_results.lock"):  # Benchmarks may run side by side.
        save(name, (load(name) or {}) | {key: entry})
