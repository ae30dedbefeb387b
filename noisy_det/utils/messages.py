"""The package's logger. Warnings go to stderr by default; progress messages need a handler and the level INFO."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("noisy_det")


@contextmanager
def redirect_logging(handler: logging.Handler) -> Iterator[None]:
    """Send all messages to ``handler``, in place of the configured handlers."""
    handlers = logger.handlers
    level = logger.level
    propagate = logger.propagate
    logger.handlers = [handler]
    logger.propagate = False
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.propagate = propagate
        logger.setLevel(level)
