"""Errors in the user's input, which the command line prints without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class UsageError(ValueError):
    """A config, argument or input file is wrong."""


def check_range(name: str, value: float, low: float, high: float = float("inf")) -> float:
    """Return ``value`` if it is a number in ``[low, high]``, and raise ``UsageError`` otherwise."""
    if not isinstance(value, int | float) or not low <= value <= high:
        bounds = f"of at least {low}" if high == float("inf") else f"from {low} to {high}"
        raise UsageError(f"{name} must be a number {bounds}, got {value!r}.")
    return value


def check_version(stored: int, supported: int) -> None:
    if stored > supported:
        raise UsageError(f"it has format {stored}, which needs a newer noisy-det")


@contextmanager
def wrap_read_errors(source: str) -> Iterator[None]:
    """Convert the exceptions that a malformed file causes to a ``UsageError`` that names ``source``."""
    try:
        yield
    except KeyError as error:
        raise UsageError(f"Cannot read {source}: the field {error} is missing.") from error
    except RecursionError as error:
        raise UsageError(f"Cannot read {source}: it is nested too deeply.") from error
    except MemoryError as error:
        raise UsageError(f"Cannot read {source}: it is too large for the memory.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"Cannot read {source}: it is not UTF-8 text. Save it as UTF-8.") from error
    except (OSError, ValueError, TypeError, SyntaxError, AttributeError, EOFError, OverflowError) as error:
        if isinstance(error, UsageError) and str(error).startswith("Cannot read "):  # An inner source is more exact.
            raise
        raise UsageError(f"Cannot read {source}: {error}.") from error
