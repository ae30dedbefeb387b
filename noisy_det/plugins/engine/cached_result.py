"""Compute an expensive result once before training, cache it, and give it to every rank."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ...data.io.files import digest_files
from ...utils.messages import logger
from ...utils.output import replace_file
from .config_files import find_nodes
from .ranks import run_on_rank_zero


class CachedResultHook(Hook):
    """A hook whose result is cached in the work directory and in each checkpoint.

    The result is reused only for the same key, recipe and version. The exception is a resumed run, which continues
    with the result that its weights were trained on, even if an earlier version computed it.
    """

    checkpoint_key = "noisy_det_estimates"

    def __init__(self) -> None:
        self._stored: dict[str, Any] = {}

    def get_or_compute(
        self,
        runner: Runner,
        key: str,
        recipe: object,
        version: int,
        compute: Callable[[str], bytes],
        prepare: Callable[[], object] | None = None,
    ) -> bytes:
        """Return the stored result, or else compute and store it.

        Args:
            runner: Provides the work directory and the resume flag.
            key: A digest of the data and the hook's settings.
            recipe: Other JSON-serialisable inputs of the result. Weights files that it names are hashed by content.
            version: The algorithm's version.
            compute: Receives a name derived from those three, and may store ``phase-NAME.*`` files under it.
            prepare: Called on every rank before rank 0 computes, if no result is cached.
        """
        keys = key, key.partition("-")[0]  # The earliest results have no digest of the images.
        expected: dict[str, Any] = {"fingerprint": key, "recipe": _digest_recipe(recipe), "version": version}
        stored: dict[str, Any] = {"recipe": expected["recipe"], "version": 1} | self._stored
        has_same_inputs = stored.get("fingerprint") in keys and stored["recipe"] == expected["recipe"]
        is_in_checkpoint = has_same_inputs and (stored["version"] == version or runner._resume)

        work_directory = Path(runner.work_dir)
        name = f"{key}-{expected['recipe']}-v{version}"
        legacy_names = keys if version == 1 else ()

        def is_cached() -> bool:
            paths = (self._get_path(work_directory, candidate) for candidate in (name, *legacy_names))
            return is_in_checkpoint or any(path.exists() for path in paths)

        def get_result() -> tuple[bytes, int]:
            if not is_in_checkpoint:
                return self._read_or_compute(work_directory, name, legacy_names, compute), version
            if stored["version"] != version:
                logger.info("Resuming with the checkpoint's corrections, which another noisy-det version computed.")
            return stored["content"].cpu().numpy().tobytes(), stored["version"]

        if prepare and not run_on_rank_zero(is_cached):
            prepare()
        content, expected["version"] = run_on_rank_zero(get_result)
        self._stored = expected | {"content": torch.frombuffer(bytearray(content), dtype=torch.uint8)}
        return content

    def _get_path(self, directory: Path, name: str) -> Path:
        return directory / f"{self.checkpoint_key.removeprefix('noisy_det_')}-{name}.safetensors"

    def _read_or_compute(
        self, directory: Path, name: str, legacy_names: Sequence[str], compute: Callable[[str], bytes]
    ) -> bytes:
        """Files under ``legacy_names``, which include no recipe, are renamed by the first run that finds them."""
        path = self._get_path(directory, name)
        with FileLock(path.with_suffix(".lock")):
            for legacy_name in legacy_names:
                for file in (
                    *directory.glob(self._get_path(directory, legacy_name).name),
                    *directory.glob(f"phase-{legacy_name}.*"),
                ):
                    file.replace(file.with_name(file.name.replace(legacy_name, name)))
            if not path.exists():
                replace_file(path, compute(name))
            return path.read_bytes()

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        checkpoint[self.checkpoint_key] = self._stored

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        self._stored = checkpoint.get(self.checkpoint_key, {})


def _digest_recipe(recipe: object) -> str:
    normalized = json.loads(json.dumps(recipe, default=str))
    weights = [
        Path(str(node["checkpoint"]).removeprefix("safetensors://")) for node in find_nodes(normalized, "checkpoint")
    ]
    return hashlib.sha256(json.dumps([normalized, digest_files(weights)], sort_keys=True).encode()).hexdigest()[:8]


def get_file_sizes(files: Iterable[Path]) -> list[int]:
    return [file.stat().st_size if file.is_file() else -1 for file in files]


def append_content_digest(key: str, files: Sequence[Path]) -> str:
    """Append a digest of the files' contents to ``key``. It does not depend on their paths."""
    return f"{key}-{digest_files(files)}" if files else key


def get_config_seed(runner: Runner) -> int:
    """Return the config's seed. A seed that the runner generated would change on a restart."""
    return runner.cfg.get("randomness", {}).get("seed") or 0


def restart_workers(runner: Runner) -> None:
    """Restart an iteration-based loop's workers, which hold copies of the data set from before it was edited."""
    loop = runner.train_loop
    if hasattr(loop, "dataloader_iterator"):
        loop.dataloader._iterator = None
        loop.dataloader_iterator = type(loop.dataloader_iterator)(loop.dataloader)


def log_values(runner: Runner, title: str, values: dict[str, Any]) -> None:
    values = {name: float(value) for name, value in values.items() if value is not None}
    runner.logger.info(f"{title}: " + "  ".join(f"{name}: {value:.3f}" for name, value in values.items()))
    runner.visualizer.add_scalars(values, file_path=f"{runner.timestamp}.json")
