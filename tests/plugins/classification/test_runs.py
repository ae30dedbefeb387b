import csv
import json
import math
import uuid
from pathlib import Path

import mmpretrain
import pytest
import torch
from helpers import ROOT, read_directory_tree, read_logged_values, run_python
from mmengine.config import Config
from mmengine.registry import RUNNERS

from noisy_det.plugins.classification import side_training
from noisy_det.plugins.classification.adaptive_hook import AdaptiveLabelHook
from noisy_det.plugins.classification.arrays import ArrayDataset
from noisy_det.plugins.classification.image_files import LabelledImages
from noisy_det.plugins.engine.config_files import list_shipped_configs, load_config
from noisy_det.utils.errors import UsageError

SHORT = dict(
    PLCHook=dict(student_epochs=1, teacher_epochs=1),
    DACHook=dict(epochs=2, warmup=1),
    SelfCorrectionHook=dict(epochs=1, first_steps=1),
    SEALHook=dict(rounds=2, epochs=1),
)
NO_AUGMENTATION = [
    f"train_dataloader.dataset.{name}=0" for name in ("shift", "turn", "zoom")
]  # A bar's position is its class.
FEW_STEPS = "custom_hooks.0.first_steps=30"


def train(cfg):
    cfg.visualizer = dict(type="Visualizer", name=uuid.uuid4().hex, vis_backends=[dict(type="LocalVisBackend")])
    runner = RUNNERS.build(cfg)
    runner.train()
    return runner


def make_config(name, digits, work_dir, *options):
    root = digits / ("svhn" if "svhn" in name else "mnist")
    shared = f"data_root={root}", f"work_dir={work_dir}", "train_cfg.max_epochs=1", "default_hooks.logger.interval=1"
    return load_config(name, [*shared, "noise.epochs=1", "noise.trusted=0.1", *options])


@pytest.mark.parametrize("name", [name for name in list_shipped_configs() if name.startswith("plc")])
def test_shipped_config_trains_and_tests(name, digits, tmp_path):
    cfg = make_config(name, digits, tmp_path, "train_dataloader.dataset.limit=30", "noise.trusted=0.67")
    assert cfg.default_hooks.checkpoint.interval == 1  # mmengine's default would save only at the end.
    cfg.default_hooks.checkpoint = None
    for hook in cfg.custom_hooks:
        hook.update(SHORT.get(hook.type, {}))
    train(cfg)
    assert math.isfinite(read_logged_values(tmp_path)["loss"]) and "accuracy/top1" in read_logged_values(tmp_path)
    assert (tmp_path / "label_changes.png").exists() == bool(cfg.custom_hooks)


def test_svhn_label_ten_maps_to_zero(digits):
    dataset = ArrayDataset(digits / "svhn", "train")
    assert dataset.labels[:11].tolist() == [*range(10), 0] and (dataset[0]["inputs"][:, 4] == 255).all()


def test_plc_corrects_and_resumes_identically(digits, tmp_path, monkeypatch):
    options = "noise.kind=symmetric", "custom_hooks.0.student_epochs=12", "custom_hooks.0.teacher_epochs=12"
    whole = train(make_config("plc/mnist_idn40", digits, tmp_path / "whole", *options)).model
    result = json.loads((tmp_path / "whole/noise_estimate.json").read_text())
    assert result["label_acc"] > 0.95 and result["estimated_noise"] == pytest.approx(0.42, abs=0.05)

    saves = []
    save = side_training.replace_file

    def save_then_interrupt(*args):
        saves.append(save(*args))
        if len(saves) == 5:
            raise KeyboardInterrupt

    monkeypatch.setattr(side_training, "replace_file", save_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(make_config("plc/mnist_idn40", digits, tmp_path / "broken", *options))
    resumed = train(make_config("plc/mnist_idn40", digits, tmp_path / "broken", *options, "resume=True")).model
    assert len(saves) == 12 + 1 and torch.equal(whole.head.weight, resumed.head.weight)


@pytest.mark.parametrize(("rate", "trusted"), [(0.4, 0.1), (0.4, 0.5), (0.4, 0), (0, 0.1), (0, 0)])
def test_self_correction_recovers_labels_and_noise_rate(digits, tmp_path, rate, trusted):
    noise = "noise.kind=symmetric", f"noise.rate={rate}", f"noise.trusted={trusted}"
    train(
        make_config(
            "plc/mnist_adaptive", digits, tmp_path, *noise, "custom_hooks.0.epochs=2", *NO_AUGMENTATION, FEW_STEPS
        )
    )
    result = json.loads((tmp_path / "noise_estimate.json").read_text())
    assert result["label_acc"] > 0.98 and result["estimated_noise"] == pytest.approx(rate, abs=0.03)


@pytest.mark.parametrize(
    ("name", "trusted"),
    [("mnist_adaptive", 0), ("mnist_adaptive", 0.5), ("mnist_idn40", 0.1), ("baselines/seal", 0.02)],
)
def test_undertrained_network_corrects_nothing(digits, tmp_path, name, trusted):
    constant_input = "model.std=[1e9]"
    cfg = make_config(f"plc/{name}", digits, tmp_path, "noise.rate=0", f"noise.trusted={trusted}", constant_input)
    cfg.custom_hooks[0].update(SHORT[cfg.custom_hooks[0].type])
    train(cfg)
    assert read_logged_values(tmp_path)["estimated_noise"] == 0
    assert read_logged_values(tmp_path)["label_acc"] == 1
    assert "Corrected nothing" in next(tmp_path.glob("*/*.log")).read_text()


def test_augmentation_shifts_by_whole_pixels(digits):
    dataset = ArrayDataset(digits / "mnist", "train", shift=2)
    rows = torch.full((60,), 3)
    assert torch.equal(dataset.get_pixels(rows, False)[:, 0], dataset.images[rows, ..., 0])
    bright = dataset.get_pixels(rows, True)[:, 0, :, 14] > 254.9
    assert set(bright.sum(1).tolist()) == {2} and set(bright.int().argmax(1).tolist()) == {8, 9, 10, 11, 12}


def test_noise_hook_reads_label_file(digits, tmp_path):
    (tmp_path / "noisy.csv").write_text("label,label_noisy\n" + "0,7\n" * 600)
    cfg = make_config(
        "plc/baselines/cross_entropy", digits, tmp_path, "noise.kind=file", f"noise.file={tmp_path}/noisy.csv"
    )
    assert train(cfg).train_dataloader.dataset.labels.bincount().tolist() == [6] * 7 + [546, 6, 6]


def test_classification_needs_no_mmdet(digits, tmp_path):
    arguments = ["train", "plc/baselines/cross_entropy", "--work-dir", str(tmp_path), "--cfg-options"]
    arguments += [f"data_root={digits / 'mnist'}", "noise.rate=0", "train_cfg.max_epochs=1"]
    run_python("-c", f"import sys; sys.modules['mmdet'] = None; from noisy_det.cli import main; main({arguments})")
    assert (tmp_path / "epoch_1.pth").exists()


def make_user_config(photos, hook):
    """An ordinary mmpretrain config, plus the documented block."""
    pipeline = [dict(type="LoadImageFromFile"), dict(type="PackInputs")]
    loader = dict(batch_size=6, num_workers=0, persistent_workers=False, sampler=dict(type="DefaultSampler"))
    return Config(
        dict(
            default_scope="mmpretrain",
            runner_type="Runner",
            work_dir=str(photos.parent / "run"),
            data_preprocessor=dict(mean=[90] * 3, std=[90] * 3),
            model=dict(
                type="ImageClassifier",
                backbone=dict(type="CNN4", in_channels=3, side=32),
                head=dict(type="LinearClsHead", num_classes=3, in_channels=500),
            ),
            train_dataloader=dict(loader, dataset=dict(type="CustomDataset", data_root=str(photos), pipeline=pipeline)),
            train_cfg=dict(by_epoch=True, max_epochs=1),
            optim_wrapper=dict(optimizer=dict(type="Adam", lr=1e-3)),
            randomness=dict(seed=0),
            custom_imports=dict(imports=["noisy_det"]),
            custom_hooks=[hook],
        )
    )


@pytest.mark.slow
@pytest.mark.classic
def test_mmpretrain_script_runs_plc(photos):
    make_user_config(photos, dict(type="PLCHook", trusted=str(photos.parent / "trusted.txt"))).dump(
        photos.parent / "user_config.py"
    )
    run_python(Path(mmpretrain.__file__).parent / ".mim/tools/train.py", photos.parent / "user_config.py", cwd=ROOT)
    rows = list(csv.DictReader((photos.parent / "run/corrected_labels.csv").read_text("utf-8-sig").splitlines()))
    assert len(rows) == 60 and all(Path(row["image"]).name[0] == row["corrected"] for row in rows)


def test_self_correction_runs_on_user_config(photos):
    dataset = train(
        make_user_config(photos, dict(type="SelfCorrectionHook", epochs=2, first_steps=30))
    ).train_dataloader.dataset
    records = [dataset.get_data_info(index) for index in range(60)]
    assert all(Path(record["img_path"]).name[0] == "bgr"[record["gt_label"]] for record in records)


def test_adaptive_hook_corrects_and_writes_audit(photos, vit_weights):
    cfg = make_user_config(
        photos, dict(type="AdaptiveLabelHook", backbone=dict(checkpoint=str(vit_weights)), resolution=56, audit=True)
    )
    cfg.train_dataloader.dataset = dict(
        type="LabelledImages", data=str(photos), classes=list("rgb"), pipeline=cfg.train_dataloader.dataset.pipeline
    )
    dataset = train(cfg).train_dataloader.dataset
    records = [dataset.get_data_info(index) for index in range(60)]
    assert all(Path(record["img_path"]).name[0] == "rgb"[record["gt_label"]] for record in records)
    (table,) = read_directory_tree(next(photos.parent.glob("run/audit-*/dataset"))).values()
    assert all(Path(row["path"]).name[0] == row["label"] for row in csv.DictReader(table.decode().splitlines()))


@pytest.mark.parametrize(
    ("names", "message"), [("r0 r3 g1 g4 b2", "'b' has 1 trusted"), ("r0 r3 b2 b5", "'g' has 0 trusted")]
)
def test_too_few_trusted_images_are_rejected(photos, names, message):
    (photos.parent / "trusted.txt").write_text("\n".join(f"{name}.png" for name in names.split()))
    with pytest.raises(UsageError, match=message):
        train(make_user_config(photos, dict(type="PLCHook", trusted=str(photos.parent / "trusted.txt"))))


def test_unknown_label_and_unreadable_image_are_rejected(photos):
    with pytest.raises(UsageError, match="has the label 'b', which is not in the class list"):
        LabelledImages(photos, classes=["r", "g"])
    (photos / "g/g4.png").write_text("")
    with pytest.raises(UsageError, match=r"g4\.png: unreadable image"):
        LabelledImages(photos)


@pytest.mark.parametrize("source", ["annotation file", "directory"])
def test_unlabelled_images_keep_their_marker(photos, vit_weights, source):
    (photos / "-1").mkdir()
    for path in sorted(photos.glob("?/*[345].png"))[::2]:
        path.rename(photos / "-1" / path.name)
    hook = dict(type="AdaptiveLabelHook", backbone=dict(checkpoint=str(vit_weights)), resolution=56)
    cfg = make_user_config(photos, hook)
    classes = ["-1", *"bgr"]
    if source == "annotation file":
        lines = [f"{path.parent.name}/{path.name} {classes.index(path.parent.name) - 1}" for path in photos.glob("*/*")]
        (photos / "labels.txt").write_text("\n".join(lines))
        cfg.train_dataloader.dataset.update(ann_file="labels.txt")
        classes = [*"bgr", "-1"]
    cfg.visualizer = dict(type="Visualizer", name=uuid.uuid4().hex)
    runner = RUNNERS.build(cfg)
    next(hook for hook in runner.hooks if isinstance(hook, AdaptiveLabelHook)).before_train(runner)
    for record in map(runner.train_dataloader.dataset.get_data_info, range(60)):
        path = Path(record["img_path"])
        assert classes[record["gt_label"]] == ("-1" if path.parent.name == "-1" else path.name[0])
