import os
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from noisy_det.features import cache as cache_module
from noisy_det.features.cache import FeatureCache, flush_cache_writes

KILLED_WRITER = """
import os, sys, torch
from pathlib import Path
from noisy_det.features.cache import FeatureCache, flush_cache_writes
cache = FeatureCache(Path(sys.argv[1]), "test")
cache.store("complete", torch.ones(500))
flush_cache_writes()
def write_half(path, content):
    with path.open("wb") as file:
        file.write(content[: len(content) // 2])
    os._exit(9)
Path.write_bytes = write_half
cache.store("partial", torch.ones(500))
flush_cache_writes()
"""


def load_repeated(cache, value, count, computed=None):
    def compute(missing):
        if computed is not None:
            computed.append(value)
        return [torch.full((count,), value)]

    return cache.load_or_compute([str(value)], compute)[0]


def test_cache_evicts_only_entries_of_earlier_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("NOISY_DET_CACHE_GB", str(3.5 * 4100 / 1e9))

    def fill_cache(values):
        cache = FeatureCache(tmp_path, "test")
        computed = []
        for value in values:
            assert load_repeated(cache, value, 500, computed)[0] == value
        flush_cache_writes()
        for path in tmp_path.rglob("*.safetensors"):
            os.utime(path, (1, 1))
        return computed

    assert fill_cache([1, 2, 3, 4, 1, 2, 3, 4]) == [1, 2, 3, 4, 4]
    assert fill_cache([5, 6, 5, 6]) == [5, 6]
    assert len(list(tmp_path.rglob("*.safetensors"))) == 3


def test_concurrent_runs_get_correct_features(tmp_path):
    def fill_cache(seed):
        cache = FeatureCache(tmp_path, "test")
        order = random.Random(seed).sample(range(40), 40)
        return all((load_repeated(cache, value, 50_000) == value).all() for value in order * 2)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(fill_cache, [0, 0, 1, 1]))
    flush_cache_writes()
    assert len(list(tmp_path.rglob("*.*"))) == 40


def test_unwritable_cache_returns_features_and_warns_once(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = FeatureCache(tmp_path / "file", "test")
    assert [load_repeated(cache, value, 1) for value in (3, 4)] == [3, 4]
    flush_cache_writes()
    assert caplog.text.count("Writing to the cache failed") == 1


def test_store_returns_before_the_write_and_copies_the_tensor(tmp_path, monkeypatch):
    may_write = threading.Event()
    replace_file = cache_module.replace_file
    monkeypatch.setattr(cache_module, "replace_file", lambda *args: may_write.wait(30) and replace_file(*args))
    features = torch.ones(3)
    FeatureCache(tmp_path, "test").store("key", features)
    features.zero_()
    assert not list(tmp_path.rglob("*.safetensors"))
    may_write.set()
    assert FeatureCache(tmp_path, "test").load("key").tolist() == [1, 1, 1]


def test_kill_leaves_no_partial_entry(tmp_path, monkeypatch):
    code = f"import sys; sys.argv[0] = 'noisy-det'\n{KILLED_WRITER}"  # The command does not import mmdet.
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == 9
    (temporary_file,) = tmp_path.rglob("*.partial")
    os.utime(temporary_file, (1, 1))
    monkeypatch.setenv("NOISY_DET_CACHE_GB", str(2.2 * 2100 / 1e9))
    cache = FeatureCache(tmp_path, "test")
    assert cache.load("partial") is None and cache.load("complete").sum() == 500
    cache.store("partial", torch.ones(500))
    assert cache.load("partial").sum() == 500 and not temporary_file.exists()
