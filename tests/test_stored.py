"""Files that earlier releases wrote still open. An audit and its decisions are in ``audit/test_stored_audits.py``."""

import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import ROOT, train
from mmengine.runner import CheckpointLoader

from noisy_det import corrector
from noisy_det.features.cache import FeatureCache, compute_cache_key
from noisy_det.plugins.classification.optimisation import Optimisation
from noisy_det.plugins.classification.plc_hook import PLCHook
from noisy_det.plugins.classification.side_training import Learner, iter_resumable_epochs
from noisy_det.plugins.detection import adaptive_hook
from noisy_det.plugins.engine.config_files import load_config
from noisy_det.utils.errors import UsageError

STORED = ROOT / "tests/stored"


def fail_if_called(*args, **kwargs):
    pytest.fail("the stored result was computed again")


@pytest.mark.parametrize("source", ["checkpoint", "work directory"])
def test_format_1_detection_run_resumes(tmp_path, monkeypatch, source):
    monkeypatch.setattr(adaptive_hook, "estimate_detection_errors", fail_if_called)
    # A checkpoint's result is valid across versions. One in the work directory is valid for its version only.
    monkeypatch.setattr(corrector, "ALGORITHM_VERSION", 99 if source == "checkpoint" else 1)
    sample = STORED / "run_v1"
    cfg = load_config(str(sample / "config.py"), [f"data_root={sample}", f"work_dir={tmp_path}"])
    if source == "checkpoint":
        cfg.resume = True
        cfg.load_from = str(sample / "epoch_1.pth")
    else:
        shutil.copy(next(sample.glob("estimates-*")), tmp_path)
    runner = train(cfg)
    assert {instance["bbox_label"] for instance in runner.train_dataloader.dataset.get_data_info(0)["instances"]} == {5}
    if source == "checkpoint":
        stored = CheckpointLoader.load_checkpoint(cfg.load_from)
        torch.testing.assert_close(runner.model.state_dict(), stored["state_dict"])
        assert runner.model.hooks[0].history.scores == stored["SDLocNetHook"]["scores"] != {}


def run_plc(digits, work_dir):
    options = [f"data_root={digits / 'mnist'}", f"work_dir={work_dir}", "train_dataloader.dataset.limit=20"]
    cfg = load_config("plc/mnist_idn40", [*options, "noise.rate=0", "noise.trusted=0", "train_cfg.max_epochs=1"])
    cfg.visualizer = dict(type="Visualizer", vis_backends=[dict(type="LocalVisBackend")])
    return train(cfg)


def test_format_1_labels_load_and_newer_format_is_rejected(digits, tmp_path, monkeypatch):
    monkeypatch.setattr(PLCHook, "correct", fail_if_called)
    copy = shutil.copy(next(STORED.glob("labels_v1/*")), tmp_path)
    assert run_plc(digits, tmp_path).train_dataloader.dataset.labels.tolist() == [7] * 20
    safetensors.torch.save_file({"version": torch.tensor([2])}, copy)
    with pytest.raises(UsageError, match="needs a newer noisy-det"):
        run_plc(digits, tmp_path)


@pytest.mark.parametrize("version", [1, 2])
def test_auxiliary_network_resumes_from_stored_epoch(tmp_path, version):
    network = dict(type="Conv2d", in_channels=2, out_channels=1, kernel_size=1)
    learner = Learner(network, Optimisation(dict(optimizer=dict(type="SGD", lr=0.1))))
    path = shutil.copy(STORED / f"phase_v{version}.pth", tmp_path / "phase.pth")
    assert list(iter_resumable_epochs([learner], 3, path, "")) == [2]
    assert learner.network.weight.flatten().tolist() == [3, 3]


def test_format_1_cache_entry_loads(tmp_path):
    cache = FeatureCache(shutil.copytree(STORED / "cache_v1", tmp_path / "cache"), "sample")
    assert cache.load(compute_cache_key(np.uint8([1, 2]))).tolist() == [255, 254]
