"""Reuse of cached results, and their distribution to ranks."""

import multiprocessing
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import pytest
import torch
from mmengine.runner import CheckpointLoader

from noisy_det.plugins.engine.cached_result import CachedResultHook


def run_hook(directory, computed, key="data-pixels", recipe=None, version=1, checkpoint=None, resume=False):
    """Return a new hook's result and checkpoint state, where a cache miss would compute ``computed``."""
    hook = CachedResultHook()
    runner = SimpleNamespace(work_dir=directory, _resume=resume)
    saved = {}
    hook.after_load_checkpoint(runner, checkpoint or {})
    content = hook.get_or_compute(runner, key, recipe, version, lambda name: computed)
    hook.before_save_checkpoint(runner, saved)
    return content, saved


def test_cache_key_covers_data_recipe_weights_and_version(tmp_path):
    (weights := tmp_path / "weights.bin").write_text("a")
    recipe = dict(backbone=dict(checkpoint=str(weights)), size=1)
    assert [run_hook(tmp_path, computed, recipe=recipe)[0] for computed in (b"old", b"new")] == [b"old", b"old"]
    for change in (dict(key="data-other"), dict(recipe=recipe | dict(size=2)), dict(version=2)):
        assert run_hook(tmp_path, b"new", **dict(recipe=recipe) | change)[0] == b"new"
    weights.write_text("b")
    assert run_hook(tmp_path, b"new", recipe=recipe)[0] == b"new"


def test_only_resume_keeps_result_of_older_version(tmp_path):
    saved = run_hook(tmp_path, b"old")[1]
    content, saved = run_hook(tmp_path, b"new", version=2, checkpoint=saved, resume=True)
    assert content == b"old"
    assert run_hook(tmp_path, b"new", version=2, checkpoint=saved)[0] == b"new"
    assert run_hook(tmp_path, b"other", recipe=5, checkpoint=saved, resume=True)[0] == b"other"


def test_legacy_files_are_used_by_version_1_only(tmp_path):
    (tmp_path / "estimates-data-pixels.safetensors").write_text("old")
    (tmp_path / "phase-data-pixels.start.pth").touch()
    assert [run_hook(tmp_path, b"new", version=version)[0] for version in (2, 1)] == [b"new", b"old"]
    assert len(list(tmp_path.glob("phase-data-pixels-*-v1.start.pth"))) == 1


def run_rank(rank, directory, url):
    def compute(name):
        weights = CheckpointLoader.load_checkpoint(url)["weight"]  # Has a barrier.
        return str(torch.nn.SyncBatchNorm(1)(weights).sign().flatten().tolist()).encode()

    torch.hub.set_dir(directory / "hub")
    torch.distributed.init_process_group("gloo", f"file://{directory}/meeting", rank=rank, world_size=2)
    groups = []
    new_group = torch.distributed.new_group
    torch.distributed.new_group = lambda **settings: groups.append(settings) or new_group(**settings)
    (work_directory := directory / f"node{rank}").mkdir()
    assert (
        CachedResultHook().get_or_compute(SimpleNamespace(work_dir=work_directory), "key", None, 1, compute)
        == b"[-1.0, 1.0]"
    )
    assert len(list(work_directory.glob("*.safetensors"))) == (rank == 0)
    assert groups[0]["backend"] == "gloo" and groups[0]["timeout"].days > 1
    torch.distributed.all_reduce(total := torch.ones(1))
    assert total == 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_rank_zero_broadcasts_result_without_shared_directory(tmp_path):
    torch.save(dict(weight=torch.tensor([[1.0], [3.0]])), tmp_path / "weights.pth")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        url = f"http://127.0.0.1:{server.server_port}/weights.pth"
        context = multiprocessing.get_context("fork")
        ranks = [context.Process(target=run_rank, args=(rank, tmp_path, url), daemon=True) for rank in (0, 1)]
        for process in ranks:
            process.start()
        threading.Thread(target=server.handle_request, daemon=True).start()
        for process in ranks:
            process.join(120)
            process.kill()
    assert [process.exitcode for process in ranks] == [0, 0]
