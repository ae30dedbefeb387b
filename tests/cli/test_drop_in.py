import math
import os
import socket
import subprocess
import sys

import pytest
import torch
from helpers import MMDET, ROOT, STOCK_CONFIGS, get_demo_options, read_logged_values, run_python
from mmdet.apis import inference_detector, init_detector
from mmengine.runner import CheckpointLoader

from noisy_det.cli import main
from noisy_det.data import load

SMALL_RUN_OPTIONS = [
    "model.backbone.init_cfg=None",
    "model.backbone.base_channels=4",
    "model.backbone.stem_channels=4",
    "model.neck.in_channels=[16,32,64,128]",
    "model.train_cfg.rpn_proposal.max_per_img=8",
    "model.test_cfg.rpn.max_per_img=8",
    "model.test_cfg.rcnn.score_thr=0",
    "model.test_cfg.rcnn.max_per_img=5",
    "train_cfg.max_epochs=1",
    "default_hooks.logger.interval=1",
    "default_hooks.checkpoint.save_optimizer=False",
    "train_dataloader.dataset.pipeline.2.scale=(64,64)",
    "val_dataloader.dataset.pipeline.1.scale=(64,64)",
    "test_dataloader.dataset.pipeline.1.scale=(64,64)",
]
# Runs where importing this package fails, and prints one image's detections.
STANDALONE_INFERENCE = """
import runpy, sys
plugins, config, checkpoint, image = sys.argv[1:]
# Neither of these does anything on the classic stack.
runpy.run_path(f"{plugins}/detection/mmcv_ops.py")["install"]()
runpy.run_path(f"{plugins}/mmpretrain_multimodal.py")["disable_incompatible_models"]()
sys.modules["noisy_det"] = None
from mmdet.apis import inference_detector, init_detector
model = init_detector(config, checkpoint, device="cpu")
print(type(model).__name__, len(inference_detector(model, image).pred_instances))
"""


def read_documented_block():
    """Return the manual's config block for the paper's method, without its ``_base_`` line."""
    return (ROOT / "docs/drop-in.md").read_text().split("```python\n")[2].split("```")[0].split("\n", 1)[1]


@pytest.mark.slow
@pytest.mark.classic
@pytest.mark.parametrize(
    ("name", "stock_type"), [("faster", "FasterRCNN"), ("mask", "MaskRCNN"), ("cascade", "CascadeRCNN")]
)
def test_documented_block_trains_and_exports(name, stock_type, coco, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/coco").symlink_to(coco)
    config = tmp_path / "mine.py"
    checkpoint = tmp_path / "run/epoch_1.pth"
    image = coco / "val2017/val0000.png"
    config.write_text(f"_base_ = 'mmdet::{STOCK_CONFIGS[name]}'\n{read_documented_block()}")
    run_python(MMDET / "tools/train.py", config, "--work-dir", "run", "--cfg-options", *SMALL_RUN_OPTIONS, cwd=tmp_path)
    log = read_logged_values(tmp_path / "run")
    assert math.isfinite(log["loss"])
    assert log["moved"] > 0
    assert ("coco/segm_mAP" in log) == (name == "mask")

    trained = tmp_path / "run/mine.py"
    result = inference_detector(init_detector(str(trained), str(checkpoint), device="cpu"), str(image))
    assert len(result.pred_instances) == 5

    main(["export", str(trained), str(checkpoint), "--out", str(tmp_path / "out")])
    files = tmp_path / "out/config.py", tmp_path / "out/model.pth"
    printed = run_python("-c", STANDALONE_INFERENCE, ROOT / "noisy_det/plugins", *files, image)
    assert printed.splitlines()[-1] == f"{stock_type} 5"
    assert "do not match" not in printed
    assert "RoIAlign" in files[0].read_text()
    stored = CheckpointLoader.load_checkpoint(str(checkpoint))["state_dict"]
    exported = torch.load(files[1], weights_only=True)["state_dict"]
    torch.testing.assert_close(exported, {key: value for key, value in stored.items() if "second" not in key})


def test_train_and_test_accept_config_names_and_mmdet_flags(scenes, tmp_path):
    options = ["--cfg-options", *get_demo_options(scenes, tmp_path)]
    run_python(ROOT / "tools/train.py", "--amp", "demo/dual_head", *options, cwd=tmp_path)
    trained = read_logged_values(tmp_path)
    arguments = ["configs/demo/dual_head.py", tmp_path / "epoch_1.pth", "--out", "found.pkl", *options]
    printed = run_python(ROOT / "tools/test.py", *arguments, cwd=tmp_path)
    assert f"AP50: {trained['pascal_voc/AP50']:.4f}" in printed
    assert (tmp_path / "found.pkl").exists()


def test_detection_runs_without_mmpretrain(scenes, tmp_path):
    arguments = ["train", "demo/dual_head", "--cfg-options", *get_demo_options(scenes, tmp_path)]
    run_python("-c", f"import sys; sys.modules['mmpretrain'] = None; from noisy_det.cli import main; main({arguments})")
    assert (tmp_path / "epoch_1.pth").exists()


def test_resume_without_checkpoint_keeps_load_from(scenes, tmp_path):
    command = ["train", "demo/dual_head", "--resume", "--cfg-options"]
    main([*command, *get_demo_options(scenes, tmp_path / "first")])
    frozen = [f"load_from={tmp_path}/first/epoch_1.pth", "optim_wrapper.optimizer.lr=0"]
    main([*command, *get_demo_options(scenes, tmp_path / "second"), *frozen])
    stored = (CheckpointLoader.load_checkpoint(str(tmp_path / name / "epoch_1.pth")) for name in ("first", "second"))
    assert torch.equal(*(checkpoint["state_dict"]["rpn_head.rpn_conv.weight"] for checkpoint in stored))


def test_unused_data_root_is_rejected():
    with pytest.raises(SystemExit, match="would change nothing"):
        main(["train", str(MMDET / "configs" / STOCK_CONFIGS["faster"]), "--cfg-options", "data_root=elsewhere"])


RANK_PROBE = """
import torch
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

@HOOKS.register_module()
class RankProbe(Hook):
    def before_train_iter(self, runner, batch_idx, data_batch):
        if runner.rank == 1 and runner.iter % 2:
            for sample in data_batch["data_samples"]:
                sample.gt_instances = sample.gt_instances[:0]

    def before_train(self, runner):
        self.save(runner, "before")

    def after_train(self, runner):
        self.save(runner, "after")

    def save(self, runner, when):
        dataset = runner.train_dataloader.dataset
        noise = [dataset.get_data_info(index)["instances"] for index in range(len(dataset))]
        weights = {name: value.detach() for name, value in runner.model.named_parameters()}
        torch.save((weights, noise), f"{runner.work_dir}/{when}{runner.rank}.pt")
"""


@pytest.fixture
def two_processes(tmp_path, monkeypatch):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs, or none")
    (tmp_path / "rank_probe.py").write_text(RANK_PROBE)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        monkeypatch.setenv("PORT", str(probe.getsockname()[1]))
    monkeypatch.setenv("PYTHON", sys.executable)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


@pytest.mark.slow
def test_ddp_ranks_get_equal_adaptive_corrections(noisy_scenes, vit_weights, tmp_path, two_processes):
    path = noisy_scenes[0]
    config = tmp_path / "probed.py"
    hook = dict(type="AdaptiveCorrectionHook", backbone=dict(checkpoint=str(vit_weights)), resolution=98, steps=200)
    config.write_text(
        f"_base_ = '{ROOT}/configs/demo/uncorrected.py'\n"
        "custom_imports = dict(imports=['noisy_det', 'rank_probe'])\n"
        f"custom_hooks = [{hook}, dict(type='RankProbe')]\n"
    )
    options = [f"data_root={path.parent}", f"work_dir={tmp_path}", "train_dataloader.dataset.ann_file=noisy.json"]
    options += ["label_noise=0", "box_noise=0", "train_cfg.max_epochs=1", "randomness.diff_rank_seed=True"]
    options += ["val_cfg=None", "val_dataloader=None", "val_evaluator=None"]
    subprocess.run(
        ["bash", ROOT / "tools/dist_train.sh", config, "2", "--cfg-options", *options], check=True, timeout=900
    )
    first, second = (torch.load(tmp_path / f"after{rank}.pt")[1] for rank in (0, 1))
    given = [image.labels.tolist() for image in load(path).images]
    assert first == second and [[instance["bbox_label"] for instance in image] for image in first] != given
    assert len(list(tmp_path.glob("estimates-*.safetensors"))) == 1


@pytest.mark.slow
@pytest.mark.classic
def test_ddp_weights_stay_equal_with_empty_batches(scenes, tmp_path, two_processes):
    config = tmp_path / "probed.py"
    config.write_text(
        f"_base_ = '{ROOT}/configs/demo/dual_head.py'\n"
        "custom_imports = dict(imports=['noisy_det', 'rank_probe'])\n"
        "custom_hooks = _base_.custom_hooks + [dict(type='RankProbe')]\n"
    )
    options = ["--cfg-options", *get_demo_options(scenes, tmp_path, epochs=2), "train_dataloader.batch_size=1"]
    more = ["optim_wrapper.accumulative_counts=2", "randomness.diff_rank_seed=True", "--amp"]
    subprocess.run(["bash", ROOT / "tools/dist_train.sh", config, "2", *options, *more], check=True, timeout=300)

    (start, _), (first, noise), (second, other_noise) = (
        torch.load(tmp_path / f"{name}.pt") for name in ("before0", "after0", "after1")
    )
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert not any(torch.equal(first[name], start[name]) for name in first)
    assert noise == other_noise
    command = ["bash", ROOT / "tools/dist_test.sh", config, tmp_path / "epoch_2.pth", "2", *options]
    assert "pascal_voc/AP50" in subprocess.check_output(command, text=True, timeout=300)
