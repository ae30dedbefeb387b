"""The optimisation of an auxiliary network: that of the run's network, on a schedule of another length."""

from typing import Any, NamedTuple

from ..engine.config_files import get_type_name

# Each scheduler that can warm up, with the key of its first factor and mmengine's default for that.
WARMUP_SCHEDULERS = {
    "LinearLR": ("start_factor", 1 / 3),
    "ConstantLR": ("factor", 1 / 3),
    "QuadraticWarmupLR": ("", 0.0),
}


class Optimisation(NamedTuple):
    """An ``optim_wrapper`` config, and a rate that rises from ``start_factor`` over the first ``warmup`` steps."""

    wrapper: dict[str, Any]
    warmup: float = 0
    start_factor: float = 1.0

    @classmethod
    def from_config(cls, cfg: Any, steps_per_epoch: int) -> "Optimisation":
        # Gradients that were still being summed at the end of an epoch would be lost by resuming.
        wrapper = {key: value for key, value in cfg.optim_wrapper.items() if key != "accumulative_counts"}
        schedulers = cfg.get("param_scheduler") or []
        for scheduler in [schedulers] if isinstance(schedulers, dict) else schedulers:
            if get_type_name(scheduler) in WARMUP_SCHEDULERS and not scheduler.get("begin") and "end" in scheduler:
                factor = scheduler.get(*WARMUP_SCHEDULERS[get_type_name(scheduler)])
                if factor < scheduler.get("end_factor", 1):
                    return cls(
                        wrapper, scheduler["end"] * (steps_per_epoch if scheduler.get("by_epoch", True) else 1), factor
                    )
        return cls(wrapper)

    @property
    def is_plain(self) -> bool:
        """Whether it is only an optimiser, with no warm-up, clipping or mixed precision."""
        kind = get_type_name({"type": "OptimWrapper"} | self.wrapper)
        extra_keys = {key for key, value in self.wrapper.items() if value} - {"type", "optimizer", "_scope_"}
        return not self.warmup and not extra_keys and kind == "OptimWrapper"

    def limit_warmup(self, step_count: int) -> "Optimisation":
        """Limit the warm-up to a third of ``step_count``."""
        return self._replace(warmup=min(self.warmup, step_count // 3))

    def replace_optimizer(self, optimizer: dict[str, Any], same_network: bool) -> "Optimisation":
        """Swap the optimiser. Settings for single parameters hold only for the network that they name."""
        dropped_keys = () if same_network else ("paramwise_cfg", "constructor")
        kept = {key: value for key, value in self.wrapper.items() if key not in dropped_keys}
        return self._replace(wrapper=kept | {"optimizer": optimizer})

    def get_rate_factor(self, step: int) -> float:
        return self.start_factor + (1 - self.start_factor) * step / self.warmup if step < self.warmup else 1.0
