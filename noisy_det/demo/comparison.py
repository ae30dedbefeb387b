"""Train the demo's two detectors in parallel, with one process for each."""

import contextlib
import multiprocessing
import os
import warnings
from collections.abc import MutableMapping, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path

from rich.progress import Progress

from .scenes import write_scenes

CONFIGS = {"without correction": "demo/uncorrected", "with correction": "demo/dual_head"}
SCENE_COUNTS = {"train": 400, "val": 200}
FIGURE_NAME = "before_after.png"


def compare_detectors(directory: Path, seed: int, options: Sequence[str] = ()) -> dict[str, list[float]]:
    """Generate scenes in a new ``directory``, train on noisy annotations, and return each run's mAP50 and mAP75."""
    for split, count in SCENE_COUNTS.items():
        write_scenes(directory / "scenes", split, count, seed)
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(CONFIGS), context) as pool, Progress() as bars:
        progress = manager.dict(dict.fromkeys(CONFIGS, 0.0))
        futures = {name: pool.submit(_run_worker, name, directory, seed, options, progress) for name in CONFIGS}
        tasks = {name: bars.add_task(f"Training {name}", total=1) for name in CONFIGS}
        is_running = True
        while is_running:
            is_running = bool(wait(futures.values(), timeout=0.5 if bars.console.is_terminal else 15).not_done)
            for name, task in tasks.items():
                bars.update(task, completed=progress[name])
            if is_running and not bars.console.is_terminal:
                print(f"Training: {min(progress.values()):.0%}", flush=True)
        return {name: future.result() for name, future in futures.items()}


def _run_worker(
    name: str, directory: Path, seed: int, options: Sequence[str], progress: MutableMapping[str, float]
) -> list[float]:
    warnings.simplefilter("ignore")
    # The runner also writes all that it prints to a log in its work directory.
    with Path(os.devnull).open("w", encoding="utf-8") as devnull, contextlib.redirect_stdout(devnull):
        from .training import train_detector

        return train_detector(
            CONFIGS[name],
            figure_path=directory / FIGURE_NAME,
            data_root=directory / "scenes",
            work_dir=directory / Path(CONFIGS[name]).name,
            seed=seed,
            options=options,
            report_progress=lambda fraction: progress.update({name: fraction}),
        )
