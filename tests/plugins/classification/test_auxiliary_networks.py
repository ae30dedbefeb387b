"""The inputs of a label hook's method, and the optimisation of its auxiliary networks."""

import uuid

import pytest
import torch
from helpers import iter_reachable_tensors, read_logged_values
from mmengine.config import Config
from mmengine.registry import RUNNERS
from torch.nn.functional import one_hot

from noisy_det.plugins.classification.optimisation import Optimisation
from noisy_det.plugins.classification.plc_hook import PLCHook
from noisy_det.plugins.classification.side_training import Learner
from noisy_det.plugins.engine import runner as engine
from noisy_det.plugins.engine.config_files import load_config

CONV = dict(type="Conv2d", in_channels=1, out_channels=1, kernel_size=1)
RUN = dict(
    optim_wrapper=dict(
        type="AmpOptimWrapper",
        loss_scale="dynamic",
        optimizer=dict(type="SGD", lr=1.0),
        clip_grad=dict(max_norm=0.5, norm_type="inf"),
        paramwise_cfg=dict(custom_keys=dict(bias=dict(lr_mult=0.1))),
    ),
    param_scheduler=[dict(type="LinearLR", start_factor=0.2, end=1), dict(type="CosineAnnealingLR", begin=1)],
)


def run_plc(digits, work_dir, *options):
    options = [f"data_root={digits / 'mnist'}", f"work_dir={work_dir}", "train_dataloader.dataset.limit=40", *options]
    cfg = load_config("plc/mnist_idn40", [*options, "noise.kind=symmetric", "train_cfg.max_epochs=1"])
    cfg.visualizer = dict(type="Visualizer", name=uuid.uuid4().hex, vis_backends=[dict(type="LocalVisBackend")])
    cfg.default_hooks.checkpoint = cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    RUNNERS.build(cfg).train()


def test_learner_inherits_and_resumes_run_optimisation():
    optimisation = Optimisation.from_config(Config(RUN), 2).limit_warmup(30)
    updates = []
    dtypes = set()
    state = None
    for _ in range(4):
        learner = Learner(CONV, optimisation)
        if state:
            learner.optimizer.load_state_dict(state)
        learner.network.register_forward_hook(lambda *call: dtypes.add(call[2].dtype))
        before = [parameter.item() for parameter in learner.parameters()]
        learner.step(100 * learner(torch.ones(1, 1, 1, 1)).sum())
        updates += [old - new.item() for old, new in zip(before, learner.parameters(), strict=True)]
        state = learner.optimizer.state_dict()
    assert updates == pytest.approx([0.1, 0.01, 0.3, 0.03, 0.5, 0.05, 0.5, 0.05], abs=1e-5)
    assert dtypes == {torch.bfloat16} and not optimisation.is_plain


def test_learner_keeps_mixed_precision_on_cuda(monkeypatch):
    monkeypatch.setattr(engine, "get_device", lambda: "cuda")
    assert engine.adapt_optim_wrapper(Optimisation.from_config(Config(RUN), 2).wrapper) == RUN["optim_wrapper"]


def test_true_labels_are_unreachable_from_method(digits, tmp_path, monkeypatch):
    found = []

    def correct(self, data, scratch):
        found.extend(tensor.tolist() for tensor in iter_reachable_tensors(self, data) if tensor.shape == (40,))
        return one_hot(data.labels, 10)

    monkeypatch.setattr(PLCHook, "correct", correct)
    run_plc(digits, tmp_path)
    assert found and [*range(10)] * 4 not in found
    assert read_logged_values(tmp_path)["label_acc"] == pytest.approx(0.58, abs=0.03)


def test_changed_augmentation_invalidates_stored_labels(digits, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(PLCHook, "correct", lambda self, data, scratch: calls.append(1) or one_hot(data.labels, 10))
    for option, count in (("log_level=INFO", 1), ("log_level=ERROR", 1), ("train_dataloader.dataset.shift=1", 2)):
        run_plc(digits, tmp_path, option)
        assert len(calls) == count
