"""The runner that mmdet's scripts build when a config says ``runner_type='NoisyDetRunner'``."""

from typing import Any
from weakref import WeakSet

from mmengine.registry import RUNNERS  # The root registry is the only one that mmdet's train.py looks in.
from mmengine.runner import Runner

from ...utils.errors import UsageError
from ..engine.ranks import run_on_rank_zero
from ..engine.runner import BaseRunner
from .class_names import check_class_names
from .noisy_dataset import with_noise
from .workers import set_worker_context

_CHECKED_RUNNERS: WeakSet[Runner] = WeakSet()


@RUNNERS.register_module()
class NoisyDetRunner(BaseRunner):
    """Also corrupt the training data, and only that, by the config's top-level keys.

    They are ``label_noise``, ``box_noise``, ``noise_seed``, and ``more_noise`` with other fields of ``BoxNoise``.
    """

    host = "mmdet"

    def __init__(self, *, cfg: Any, **kwargs: Any) -> None:
        if (loader := kwargs.get("train_dataloader")) and (noise := _get_noise_settings(cfg)):
            kwargs["train_dataloader"] = {**loader, "dataset": with_noise(loader["dataset"], **noise)}
        super().__init__(cfg=cfg, **kwargs)

    @staticmethod
    def build_dataloader(*args: Any, **kwargs: Any) -> Any:
        loader = BaseRunner.build_dataloader(*args, **kwargs)
        set_worker_context(loader)
        return loader

    def build_train_loop(self, loop: Any) -> Any:
        return _check_loop_class_names(super().build_train_loop(loop))

    def build_val_loop(self, loop: Any) -> Any:
        return _check_loop_class_names(super().build_val_loop(loop))

    def build_test_loop(self, loop: Any) -> Any:
        return _check_loop_class_names(super().build_test_loop(loop))


def _check_loop_class_names(loop: Any) -> Any:
    run_on_rank_zero(lambda: check_class_names(loop.dataloader.dataset))
    return loop


def check_runner(runner: Runner) -> None:
    """Run :class:`NoisyDetRunner`'s checks for a hook that runs under another runner."""
    if isinstance(runner, NoisyDetRunner) or runner in _CHECKED_RUNNERS:
        return
    _CHECKED_RUNNERS.add(runner)
    _check_loop_class_names(runner.train_loop)
    if _get_noise_settings(runner.cfg):
        raise UsageError("label_noise and box_noise take effect only with runner_type='NoisyDetRunner' in the config.")


def _get_noise_settings(cfg: Any) -> dict[str, Any]:
    rates = {key: cfg.get(key, 0) for key in ("label_noise", "box_noise")} | dict(cfg.get("more_noise", {}))
    return rates | {"seed": cfg.get("noise_seed", 0)} if any(rates.values()) else {}
