import os
import shutil

import pytest
import torch
from helpers import load_demo_config, train
from mmdet.apis import inference_detector, init_detector
from pycocotools.coco import COCO

from noisy_det.cli import main
from noisy_det.demo.scenes import CLASSES
from noisy_det.plugins.engine.config_files import load_config


@pytest.fixture(scope="module")
def checkpoint(scenes, tmp_path_factory):
    work_directory = tmp_path_factory.mktemp("run")
    train(load_demo_config(scenes, work_directory))
    return str(work_directory / "epoch_1.pth")


def annotate(checkpoint, images, out, *flags):
    main(["annotate", "demo/dual_head", checkpoint, str(images), "--out", str(out), "--score-thr", "0", *flags])


def test_annotate_output_is_trainable(checkpoint, scenes, tmp_path):
    (tmp_path / "list.txt").write_bytes(b"\xef\xbb\xbftrain0003\r\n\r\nval0001.png\r\n")
    annotate(checkpoint, scenes / "images", tmp_path / "predicted.json", "--only", str(tmp_path / "list.txt"))
    annotations = COCO(tmp_path / "predicted.json")
    assert [image["file_name"] for image in annotations.imgs.values()] == ["train0003.png", "val0001.png"]
    assert [category["name"] for category in annotations.cats.values()] == CLASSES

    detector = init_detector(load_config("demo/dual_head"), checkpoint, device="cpu")
    best = inference_detector(detector, str(scenes / "images/train0003.png")).pred_instances[0]
    x1, y1, x2, y2 = best.bboxes[0].tolist()
    assert annotations.anns[1]["bbox"] == pytest.approx([x1, y1, x2 - x1, y2 - y1], abs=0.01)
    assert annotations.anns[1]["category_id"] == best.labels.item() + 1
    runner = train(load_demo_config(scenes, tmp_path, f"train_dataloader.dataset.ann_file={tmp_path}/predicted.json"))
    assert len(runner.train_dataloader.dataset) == 2


@pytest.mark.parametrize("content", [b"", b"not a picture"])
def test_annotate_reports_unreadable_image_and_writes_nothing(checkpoint, scenes, tmp_path, content):
    shutil.copy(scenes / "images/val0000.png", tmp_path / "a.PNG")
    (tmp_path / "b.jpg").write_bytes(content)
    with pytest.raises(SystemExit, match=r"b\.jpg as an image"):
        annotate(checkpoint, tmp_path, tmp_path.with_suffix(".json"))
    assert not tmp_path.with_suffix(".json").exists()


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_annotate_and_export_reject_linked_output(checkpoint, scenes, tmp_path, create_link):
    original = tmp_path / "original"
    original.write_text("original")
    (tmp_path / "out").mkdir()
    create_link(original, tmp_path / "out/config.py")
    with pytest.raises(SystemExit, match="already exists"):
        annotate(checkpoint, scenes / "images", tmp_path / "out/config.py")
    with pytest.raises(SystemExit, match="already exists"):
        main(["export", "demo/dual_head", checkpoint, "--out", str(tmp_path / "out")])
    assert original.read_text() == "original"


def test_export_rejects_mismatched_checkpoint(checkpoint, tmp_path):
    with pytest.raises(SystemExit, match="does not fit the config"):
        main(["export", "fast/voc_dual_head", checkpoint, "--out", str(tmp_path / "out")])


def test_fast_recipe_export_includes_backbone(voc, vit_weights, tmp_path):
    options = [f"data_root={voc}", f"model.backbone.checkpoint={vit_weights}", "model.test_cfg.rcnn.score_thr=0"]
    options += [
        f"{split}_dataloader.dataset.pipeline.{index}.scale=(70,70)" for split, index in (("train", 2), ("test", 1))
    ]
    training_options = [
        f"work_dir={tmp_path}",
        "train_cfg.max_epochs=1",
        "val_cfg=None",
        "val_dataloader=None",
        "val_evaluator=None",
    ]
    train(load_config("fast/voc_dual_head", options + training_options))
    checkpoint = str(tmp_path / "epoch_1.pth")
    main(["export", "fast/voc_dual_head", checkpoint, "--out", str(tmp_path / "out"), "--cfg-options", *options])
    moved = (tmp_path / "out").rename(tmp_path / "moved")

    trained = init_detector(load_config("fast/voc_dual_head", options), checkpoint, device="cpu")
    exported = init_detector(moved / "config.py", str(moved / "model.pth"), device="cpu")
    assert (type(exported).__name__, exported.backbone.frozen.checkpoint) == (
        "FasterRCNN",
        str(moved / "backbone.safetensors"),
    )
    images = [torch.randint(256, (3, 42, 56), dtype=torch.uint8)]
    with torch.no_grad():
        torch.testing.assert_close(exported.eval().extract_feat(images), trained.extract_feat(images))
    assert len(inference_detector(exported, str(voc / "VOC2007/JPEGImages/1.jpg")).pred_instances) > 0
    assert exported.dataset_meta["classes"] == trained.dataset_meta["classes"]
