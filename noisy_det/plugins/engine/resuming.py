"""Hooks with which an interrupted run resumes from its last epoch, and gives the result of an uninterrupted run."""

from collections import deque
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from mmengine.device import get_device
from mmengine.dist import is_main_process
from mmengine.fileio import LocalBackend
from mmengine.hooks import CheckpointHook, Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner, set_random_seed

from ...utils.output import replace_file, stage_replacement

FORMAT_VERSION = 1


@HOOKS.register_module()
class WholeCheckpointHook(CheckpointHook):
    """Write checkpoints atomically, so that a complete one is on disk at every moment.

    mmengine's hook deletes old checkpoints before it writes the new one, and writes that and ``last_checkpoint`` in
    place.
    """

    def _save_checkpoint_with_step(self, runner: Runner, step: int, meta: dict[str, Any]) -> None:
        meta = meta | {"noisy_det_format": FORMAT_VERSION}
        if not isinstance(self.file_backend, LocalBackend):
            return super()._save_checkpoint_with_step(runner, step, meta)
        expired_steps: list[int] = []
        if self.max_keep_ckpts > 0:
            steps: list[int] = [*(old_step for old_step in self.keep_ckpt_ids if old_step != step), step]
            expired_steps = steps[: -self.max_keep_ckpts]
            self.keep_ckpt_ids: deque[int] = deque(steps, self.max_keep_ckpts)
            runner.message_hub.update_info("keep_ckpt_ids", list(self.keep_ckpt_ids))
        path = Path(self.out_dir, self.filename_tmpl.format(step))
        self.last_ckpt = str(path)
        runner.message_hub.update_info("last_ckpt", self.last_ckpt)
        if not is_main_process():
            return None
        path.parent.mkdir(parents=True, exist_ok=True)
        for stale_path in path.parent.glob(f".{path.name}.*.partial"):
            stale_path.unlink()
        with stage_replacement(path) as temporary_path:
            save_options = {"save_optimizer": self.save_optimizer, "save_param_scheduler": self.save_param_scheduler}
            runner.save_checkpoint(
                str(path.parent), temporary_path.name, meta=meta, by_epoch=self.by_epoch, **save_options, **self.args
            )
        replace_file(Path(runner.work_dir, "last_checkpoint"), self.last_ckpt.encode("utf-8", "surrogateescape"))
        for old_step in expired_steps:
            Path(self.out_dir, self.filename_tmpl.format(old_step)).unlink(missing_ok=True)
        return None


class EpochSeedHook(Hook):
    """Seed each epoch from the run's seed, the rank and the epoch number."""

    priority = "HIGHEST"

    def before_train_epoch(self, runner: Runner) -> None:
        seed = int(np.random.SeedSequence([runner.seed, runner.rank, runner.epoch]).generate_state(1)[0] >> 1)
        set_random_seed(seed)
        loader = runner.train_dataloader
        if "seed" in getattr(loader.worker_init_fn, "keywords", {}):
            loader.worker_init_fn = partial(loader.worker_init_fn, seed=seed)
            if get_device() == "cpu":  # GPU reductions are not deterministic, so persistent workers are kept there.
                loader._iterator = None
