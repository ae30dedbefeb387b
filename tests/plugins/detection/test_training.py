import json
import math

import pytest
import torch
from helpers import load_demo_config, read_logged_values, train
from mmengine.runner import Runner

from noisy_det.demo.scenes import write_scenes
from noisy_det.plugins.detection import hooks
from noisy_det.plugins.detection.baseline_hooks import NoteRCNNHook, SDLocNetHook
from noisy_det.plugins.detection.monitor import CorrectionMonitor
from noisy_det.utils.errors import UsageError


@pytest.mark.slow
def test_training_improves_annotations(tmp_path):
    write_scenes(tmp_path, "train", 400, seed=1)
    write_scenes(tmp_path, "val", 4, seed=1)
    schedule = ["custom_hooks.0.warmup=0.5", "custom_hooks.1.warmup=0.5", "param_scheduler.0.end=8"]
    quiet = ["default_hooks.logger.interval=100", "train_cfg.val_interval=8"]
    train(load_demo_config(tmp_path, tmp_path / "run", *schedule, *quiet, epochs=8))
    log = read_logged_values(tmp_path / "run")
    assert log["given_label_acc"] == pytest.approx(0.6, abs=0.001)
    assert log["label_acc"] > 0.7
    assert log["iou"] > log["given_iou"] + 0.03


def test_correction_starts_after_warmup(scenes, tmp_path, monkeypatch):
    progress = []
    monkeypatch.setattr(hooks.CABBCHook, "correct", lambda self, given, step: progress.append(self.progress) or given)
    train(load_demo_config(scenes, tmp_path, "custom_hooks.0.warmup=0.5", epochs=2))
    assert progress == [0.5, 0.75]


@pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU repeats a run exactly")
def test_ground_truth_affects_log_only(scenes, tmp_path, monkeypatch):
    scored = train(load_demo_config(scenes, tmp_path / "scored")).model.state_dict()
    monkeypatch.setattr(hooks, "get_ground_truth", lambda dataset: {})
    unscored = train(load_demo_config(scenes, tmp_path / "unscored")).model.state_dict()
    torch.testing.assert_close(scored, unscored, atol=0, rtol=0)
    assert read_logged_values(tmp_path / "scored").keys() - read_logged_values(tmp_path / "unscored").keys() == {
        "iou",
        "label_acc",
        "given_iou",
        "given_label_acc",
    }
    assert {"discrepancy", "moved", "relabelled", "rejected"} <= read_logged_values(tmp_path / "unscored").keys()


def test_ground_truth_follows_resize_and_flip(scenes, tmp_path):
    cfg = load_demo_config(scenes, tmp_path / "moved")
    flip = dict(type="RandomFlip", prob=1.0, direction=["horizontal", "vertical"])
    cfg.train_dataloader.dataset.pipeline[2:3] = [dict(type="Resize", scale=(130, 70)), flip]
    train(cfg)
    train(load_demo_config(scenes, tmp_path / "plain"))
    assert read_logged_values(tmp_path / "moved")["given_iou"] == pytest.approx(
        read_logged_values(tmp_path / "plain")["given_iou"], abs=1e-4
    )


@pytest.mark.parametrize("kept", [[], [dict(type="SoftLabelHook")]])
def test_missing_hook_is_rejected(scenes, tmp_path, kept):
    cfg = load_demo_config(scenes, tmp_path)
    cfg.custom_hooks = [dict(type="NumClassCheckHook"), *kept]
    with pytest.raises(UsageError, match=r"CABBCHook .*must be in custom_hooks"):
        train(cfg)


def test_noise_settings_require_noisy_det_runner(scenes, tmp_path):
    roots = [f"{split}_dataloader.dataset.data_root={scenes}" for split in ("train", "val")]
    with pytest.raises(UsageError, match="runner_type"):
        Runner.from_cfg(load_demo_config(scenes, tmp_path, *roots)).train()


def test_iteration_based_loop_with_accumulation_amp_and_ema(scenes, tmp_path):
    cfg = load_demo_config(
        scenes, tmp_path, "optim_wrapper.type=AmpOptimWrapper", "optim_wrapper.accumulative_counts=2"
    )
    cfg.train_cfg = dict(type="IterBasedTrainLoop", max_iters=6, val_interval=6)
    cfg.param_scheduler = None
    cfg.train_dataloader.sampler.type = "InfiniteSampler"
    cfg.log_processor.by_epoch = False
    cfg.default_hooks.checkpoint.by_epoch = False
    cfg.custom_hooks.append(dict(type="EMAHook"))
    runner = train(cfg)
    assert {int(state["step"]) for state in runner.optim_wrapper.optimizer.state.values()} == {3}
    assert math.isfinite(read_logged_values(tmp_path)["loss"])
    assert read_logged_values(tmp_path)["moved"] > 0


@pytest.mark.parametrize(
    "hook",
    [dict(type=SDLocNetHook), dict(type=NoteRCNNHook, seed_share=0.6, seeds_at=0.25, teacher_at=0.5)],
    ids=["sd_locnet", "note_rcnn"],
)
def test_baseline_restores_score_history(scenes, tmp_path, hook):
    cfg = load_demo_config(scenes, tmp_path, "default_hooks.checkpoint.max_keep_ckpts=-1", epochs=4)
    cfg.model.expected_hooks = []
    cfg.custom_hooks = [hook | dict(type=hook["type"].__name__, warmup=0)]
    (uninterrupted,) = train(cfg).model.hooks
    cfg.resume = True
    cfg.load_from = str(tmp_path / "epoch_4.pth")
    (resumed,) = train(cfg).model.hooks
    assert resumed.history.scores == uninterrupted.history.scores != {}
    if isinstance(uninterrupted, NoteRCNNHook):
        torch.testing.assert_close(resumed.teacher.state_dict(), uninterrupted.teacher.state_dict())
        scores = [past_scores[-1] for past_scores in uninterrupted.history.scores.values()]
        assert sum(score >= uninterrupted.threshold for score in scores) / len(scores) == pytest.approx(0.6, abs=0.05)


def test_baseline_discards_history_of_other_annotations(scenes, tmp_path):
    cfg = load_demo_config(scenes, tmp_path)
    cfg.model.expected_hooks = []
    cfg.custom_hooks = [dict(type="SDLocNetHook", warmup=0)]
    assert train(cfg).model.hooks[0].history.scores
    cfg.resume = True
    cfg.noise_seed = 1
    assert not train(cfg).model.hooks[0].history.scores


@pytest.mark.parametrize("case", ["empty images", "one class", "all rejected", "odd boxes", "all labels wrong"])
def test_edge_case_data_keeps_boxes_and_weights_valid(scenes, tmp_path, monkeypatch, case):
    document = json.loads((scenes / "train.json").read_text())
    options = ["box_noise=0", "label_noise=0"]
    entries = document["annotations"]
    if case == "empty images":
        del entries[1:]
    elif case == "one class":
        options += ["train_dataloader.dataset.metainfo.classes=[red]", "model.roi_head.bbox_head.num_classes=1"]
    elif case == "all rejected":
        options += ["custom_hooks.0.reject_above=0", "custom_hooks.0.reject_limit=1"]
    elif case == "all labels wrong":
        options += ["label_noise=1", "box_noise=1"]
    else:
        boxes = [[0, 0, 1, 1], [95, 95, 1, 1], [0, 0, 96, 96], [0, 40, 96, 1], [90, -9, 30, 30], [95.9, 5, 9, 9]]
        for index, entry in enumerate(entries):
            entry.update(bbox=boxes[index % len(boxes)], iscrowd=int(index % 5 == 0))
    (tmp_path / "odd.json").write_text(json.dumps(document))
    seen = []
    record = CorrectionMonitor.record
    monkeypatch.setattr(CorrectionMonitor, "record", lambda *args: seen.append(args[-1].boxes) or record(*args))
    options += [f"train_dataloader.dataset.ann_file={tmp_path}/odd.json", "train_dataloader.dataset.filter_cfg=None"]
    model = train(load_demo_config(scenes, tmp_path, *options, epochs=3)).model
    boxes = torch.cat(seen)
    assert (boxes[:, 2:] > boxes[:, :2]).all() and boxes.min() >= 0 and boxes.max() <= 96
    assert all(weight.isfinite().all() for weight in model.parameters())


@pytest.mark.skipif(torch.cuda.is_available(), reason="only a CPU repeats a run exactly")
def test_resumed_run_matches_uninterrupted_run(scenes, tmp_path):
    options = ["default_hooks.checkpoint.max_keep_ckpts=-1"]
    uninterrupted = train(load_demo_config(scenes, tmp_path / "uninterrupted", *options, epochs=2)).model
    options += ["resume=True", f"load_from={tmp_path}/uninterrupted/epoch_1.pth"]
    resumed = train(load_demo_config(scenes, tmp_path / "resumed", *options, epochs=2)).model
    torch.testing.assert_close(resumed.state_dict(), uninterrupted.state_dict(), atol=0, rtol=0)
