import logging
import re
import sys

import pytest

from noisy_det.utils.messages import logger, redirect_logging
from noisy_det.utils.progress import RunProgress, plan_progress, show_progress

STAGES = [{"Load": 10}, {"Fit": 30, "Predict": 20}, {"Report": 40}]


def test_estimate_scales_later_steps_by_the_measured_speed():
    now = [0.0]
    progress = RunProgress(STAGES, lambda: now[0])
    progress.start_step("Load")
    assert progress.estimate_remaining_seconds() is None
    now[0] = 10
    progress.step_fraction = 0.5
    assert progress.estimate_remaining_seconds() == pytest.approx(190)
    now[0] = 20
    progress.step_fraction = 1
    progress.start_step("Predict")  # A skipped step is neither remaining nor evidence of speed.
    assert progress.estimate_remaining_seconds() == pytest.approx(120)
    assert progress.format_estimate() == "40%, about 2 min left"


def test_log_file_gets_one_plain_line_per_step(capsys):
    with plan_progress(STAGES):
        for name in ("Load", "Fit", "Load", "Report"):
            assert list(show_progress(range(500), name)) == [*range(500)]
    output = capsys.readouterr()
    assert not output.out
    assert output.err.splitlines() == [
        "Stage 1 of 3: Load (0%)",
        "Stage 2 of 3: Fit (10%)",
        "Stage 2 of 3: Load (40%)",
        "Stage 3 of 3: Report (60%)",
    ]


def test_terminal_prints_warnings_above_the_line_and_is_restored_after_an_error(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    stderr = sys.stderr
    handler = logging.StreamHandler()
    with pytest.raises(KeyError), redirect_logging(handler), plan_progress(STAGES):
        for _ in show_progress(range(3), "Fit"):
            logger.info("first")
            logger.warning("a [bold] warning")
            print("result")
            raise KeyError
    output = capsys.readouterr()
    assert re.search(r"\x1b\[2Ka \[bold\] warning\n.*Stage 2 of 3: Fit", output.err) and output.out == "result\n"
    assert sys.stderr is stderr and handler.stream is stderr


def test_abandoned_step_does_not_capture_the_next_run(capsys):
    for _ in show_progress(range(3), "First"):
        break
    with plan_progress(STAGES):
        list(show_progress(range(3), "Fit"))
    assert capsys.readouterr().err.splitlines() == ["First (0%)", "Stage 2 of 3: Fit (10%)"]
