"""Pass messages and progress between a runner and the rest of the package."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from mmengine.hooks import Hook
from mmengine.logging import MMLogger
from mmengine.runner import Runner

from ...utils.messages import redirect_logging


class _RunnerLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        MMLogger.get_current_instance().log(record.levelno, record.getMessage())


def redirect_to_runner_log() -> AbstractContextManager[None]:
    """Send the package's messages to the current runner's log."""
    return redirect_logging(_RunnerLogHandler())


class ProgressHook(Hook):
    """Call ``report`` after each step, with the completed fraction of the training."""

    def __init__(self, report: Callable[[float], object]) -> None:
        self.report = report

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        self.report((runner.iter + 1) / runner.max_iters)
