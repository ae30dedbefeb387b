"""Run a long computation on rank 0 while the other ranks wait."""

from collections.abc import Callable
from typing import TypeVar

from ...utils.distributed import ProcessGroup, suspend_process_group
from .reporting import redirect_to_runner_log

Result = TypeVar("Result")


def run_on_rank_zero(work: Callable[[], Result]) -> Result:
    """Call this on every rank. Each receives rank 0's result of ``work``, so no shared file system is needed."""

    def run_in_isolation() -> Result:
        with suspend_process_group(), redirect_to_runner_log():
            return work()

    return ProcessGroup.from_default_group().run_on_rank_zero(run_in_isolation)
