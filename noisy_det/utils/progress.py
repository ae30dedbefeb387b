"""One progress display for a whole run: the stage, its current step, and an estimate of the time left."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from .messages import logger

ProgressTracker = Callable[[Sequence[Any], str], Iterable[Any]]
"""Takes the items of a step and its name, and yields the items."""

StageCosts = Mapping[str, float]
"""The names of a stage's steps, in order, with their expected durations. Only the ratios matter."""

LINE_INTERVAL_SECONDS = 60  # Between the lines of one step, where a line cannot be redrawn.
MIN_ESTIMATE_SECONDS = 3


class _Step(NamedTuple):
    stage_number: int
    name: str
    cost: float


class RunProgress:
    """The position of a run in its plan. A run may skip planned steps, and may have steps that are not planned."""

    def __init__(self, stages: Sequence[StageCosts], clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._stage_count = len(stages)
        self._pending = [_Step(number, *step) for number, stage in enumerate(stages, 1) for step in stage.items()]
        self._total_cost = sum(step.cost for step in self._pending)
        self._step = _Step(1, "", 0.0)
        self._step_start = clock()
        self._first_start: float | None = None
        self._earlier_cost = 0.0
        self.step_fraction = 0.0

    def start_step(self, name: str) -> None:
        self._earlier_cost += self._step.cost * self.step_fraction
        self._step_start = self._clock()
        self._first_start = self._step_start if self._first_start is None else self._first_start
        self.step_fraction = 0.0
        index = next((index for index, step in enumerate(self._pending) if step.name == name), None)
        if index is None:
            self._step = _Step(self._step.stage_number, name, 0.0)
        else:
            self._step, *self._pending = self._pending[index:]

    @property
    def overall_fraction(self) -> float:
        remaining_cost = self._step.cost * (1 - self.step_fraction) + sum(step.cost for step in self._pending)
        return 1 - remaining_cost / self._total_cost if self._total_cost else self.step_fraction

    def estimate_remaining_seconds(self) -> float | None:
        """Extrapolate the current step at its own speed, and the later ones at the speed of the run so far."""
        now = self._clock()
        if self._first_start is None or now - self._first_start < MIN_ESTIMATE_SECONDS:
            return None
        completed_cost = self._earlier_cost + self._step.cost * self.step_fraction
        remaining_cost = sum(step.cost for step in self._pending)
        seconds = 0.0
        if self.step_fraction:
            seconds = (now - self._step_start) * (1 / self.step_fraction - 1)
        else:
            remaining_cost += self._step.cost
        if completed_cost:
            return seconds + remaining_cost * (now - self._first_start) / completed_cost
        return seconds if self.step_fraction and not remaining_cost else None

    def format_step(self) -> str:
        prefix = f"Stage {self._step.stage_number} of {self._stage_count}: " if self._stage_count > 1 else ""
        return f"{prefix}{self._step.name}"

    def format_estimate(self) -> str:
        seconds = self.estimate_remaining_seconds()
        percentage = f"{self.overall_fraction:.0%}"
        return percentage if seconds is None else f"{percentage}, about {format_duration(seconds)} left"


def format_duration(seconds: float) -> str:
    if seconds < 55:
        return f"{max(round(seconds / 5), 1) * 5} s"
    return f"{round(seconds / 60)} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


class _Display:
    """Shows a run on stderr from its first step: as one live line on a terminal, and elsewhere as plain lines."""

    def __init__(self, progress: RunProgress, cleanup: ExitStack) -> None:
        self._progress = progress
        self._cleanup = cleanup
        self._is_live: bool | None = None
        self._line_time = 0.0

    def track_step(self, items: Sequence[Any], name: str) -> Iterator[Any]:
        if not len(items):
            return
        self._progress.start_step(name)
        if self._is_live is None:
            self._is_live = self._start_live_line()
        self._print_line()
        for count, item in enumerate(items, 1):
            yield item
            self._progress.step_fraction = count / len(items)
            if time.monotonic() - self._line_time >= LINE_INTERVAL_SECONDS:
                self._print_line()

    def _print_line(self) -> None:
        self._line_time = time.monotonic()
        if not self._is_live:
            print(f"{self._progress.format_step()} ({self._progress.format_estimate()})", file=sys.stderr, flush=True)

    def _start_live_line(self) -> bool:
        """Return whether stderr can redraw a line. A notebook cannot without a widget package."""
        from rich.console import Console
        from rich.live import Live

        console = Console(stderr=True, soft_wrap=True)  # Hard line breaks would split the paths in messages.
        if console.is_jupyter or not console.is_interactive:
            return False
        stderr = sys.stderr
        live = Live(
            console=console, transient=True, redirect_stdout=sys.stdout.isatty(), get_renderable=self._render_line
        )
        self._cleanup.enter_context(live)
        # Live replaces sys.stderr by a stream that prints above its line. Existing handlers still have the old one.
        for handler in (*logger.handlers, *logging.root.handlers):
            if isinstance(handler, logging.StreamHandler) and handler.stream is stderr:
                self._cleanup.callback(handler.setStream, stderr)
                handler.setStream(sys.stderr)
        return True

    def _render_line(self) -> Any:
        from rich.progress_bar import ProgressBar
        from rich.table import Table

        line = Table.grid(padding=(0, 1))
        bar = ProgressBar(1, self._progress.overall_fraction, width=10)
        line.add_row(self._progress.format_step(), bar, self._progress.format_estimate())
        return line


_active_displays: list[_Display] = []


@contextmanager
def plan_progress(stages: Sequence[StageCosts]) -> Iterator[None]:
    """Show the calls of :func:`show_progress` within as one run. An enclosing plan takes precedence."""
    with ExitStack() as cleanup:
        if not _active_displays:
            _active_displays.append(_Display(RunProgress(stages), cleanup))
            cleanup.callback(_active_displays.clear)
        yield


def show_progress(items: Sequence[Any], step: str) -> Iterator[Any]:
    """Yield ``items`` as a step of the enclosing :func:`plan_progress`, or else as a run of one step."""
    with plan_progress([{step: 1.0}]):
        yield from _active_displays[0].track_step(items, step)


def hide_progress(items: Sequence[Any], step: str) -> Iterable[Any]:
    return items
