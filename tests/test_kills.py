"""Kill each kind of run at random moments. ``KILLS=20 pytest tests/test_kills.py`` does it twenty times each."""

import multiprocessing
import os
import random
import time

import interrupted_jobs
import pytest
import torch
from helpers import ROOT, get_demo_options, read_directory_tree
from mmengine.runner import CheckpointLoader

from noisy_det.demo.scenes import write_scenes

KILLS = int(os.environ.get("KILLS", 2))
FLIP_CONFIG = """
_base_ = "{base}"
_base_.train_dataloader.dataset.pipeline.insert(3, dict(type="RandomFlip", prob=0.5))
train_dataloader = dict(num_workers=1, persistent_workers=True)
default_hooks = dict(checkpoint=dict(max_keep_ckpts=1))
"""
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU repeats a run exactly")


def run_to_completion(*arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["noisy_det", "noisy_det.api.cleaning", "mmpretrain.models", "matplotlib.figure"])
    process = context.Process(target=interrupted_jobs.run_job, args=arguments)
    process.start()
    process.join()
    assert process.exitcode <= 0, "the run failed without an injected failure"
    return process.exitcode == 0


def read_outputs(directory):
    """Load each checkpoint, and read each other result."""
    paths = [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]
    paths = [path for path in paths if not any(part[0] in ".2" for part in path.parts[:-1]) and path.name[0] != "."]
    loaded = {path: CheckpointLoader.load_checkpoint(str(directory / path)) for path in paths if path.suffix == ".pth"}
    weights = {path: stored["state_dict"] for path, stored in loaded.items() if "state_dict" in stored}
    results = (".csv", ".json", ".html", ".safetensors", ".png", ".jpg")
    return weights, {path: (directory / path).read_bytes() for path in paths if path.suffix in results}


@pytest.fixture(params=["detection", "plc", "clean"])
def job(request, tmp_path, scenes, digits):
    """The job's function, its arguments after the output directory, and its input directory."""
    if request.param == "detection":
        options = [option for option in get_demo_options(scenes, "", epochs=4) if not option.startswith("work_dir")]
        (config := tmp_path / "flipping.py").write_text(FLIP_CONFIG.format(base=ROOT / "configs/demo/dual_head.py"))
        return interrupted_jobs.train, [str(config), *options], scenes
    if request.param == "plc":
        options = [f"data_root={digits / 'mnist'}", "train_dataloader.dataset.limit=200", "train_cfg.max_epochs=4"]
        options += ["noise.kind=symmetric", "noise.trusted=0.2", "train_dataloader.dataset.shift=1"]
        options += ["custom_hooks.0.student_epochs=5", "custom_hooks.0.teacher_epochs=5"]
        return interrupted_jobs.train, ["plc/mnist_idn40", *options], digits
    write_scenes(tmp_path / "in", "given", 24, seed=0)
    return interrupted_jobs.clean, [tmp_path / "in/given.json"], tmp_path / "in"


@pytest.mark.slow
def test_resume_after_kill_matches_uninterrupted_run(job, tmp_path):
    work, arguments, data = job
    rng = random.Random(0)
    kill_count = 0
    before = read_directory_tree(data)
    assert run_to_completion(work, [tmp_path / "first", *arguments])
    start = time.monotonic()
    assert run_to_completion(work, [tmp_path / "second", *arguments])
    duration = time.monotonic() - start
    weights, files = read_outputs(tmp_path / "first")
    assert weights

    def assert_outputs_match(directory, is_complete):
        actual_weights, actual_files = read_outputs(directory)
        assert actual_files == {path: files[path] for path in (files if is_complete else actual_files)}
        compared_paths = weights if is_complete else weights.keys() & actual_weights.keys()
        torch.testing.assert_close(
            *([state[path] for path in compared_paths] for state in (actual_weights, weights)), atol=0, rtol=0
        )

    assert_outputs_match(tmp_path / "second", is_complete=True)
    for attempt in range(20 * KILLS):
        out = tmp_path / f"run{attempt}"
        if not run_to_completion(
            work, [out, *arguments], ("kill", "file limit")[kill_count % 2], rng.uniform(0.1, 1) * duration
        ):
            print("Killed after", [path.read_text()[-11:] for path in out.rglob("last_checkpoint")] or "no checkpoint")
            assert_outputs_match(out, is_complete=False)
            assert run_to_completion(work, [out, *arguments])
            assert_outputs_match(out, is_complete=True)
            if (kill_count := kill_count + 1) == KILLS:
                break
    assert kill_count == KILLS and read_directory_tree(data) == before
