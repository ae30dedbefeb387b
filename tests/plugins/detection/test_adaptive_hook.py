import json
import math
import shutil

import numpy as np
import pytest
from helpers import MMDET, read_logged_values, train
from mmengine.config import Config
from PIL import Image

from noisy_det.data import load
from noisy_det.data.results.estimates import Estimates
from noisy_det.demo.review import RESOLUTION, PixelPatches
from noisy_det.demo.scenes import CLASSES
from noisy_det.plugins.detection import adaptive_hook

STOCK = {
    "retinanet": "retinanet/retinanet_r18_fpn_1x_coco.py",
    "rtmdet": "rtmdet/rtmdet_tiny_8xb32-300e_coco.py",
    "detr": "detr/detr_r18_8xb2-500e_coco.py",
}


def shrink(node):
    """Make the images small, whatever the transform, and take away pretrained weights."""
    if isinstance(node, dict):
        for key in ("scale", "img_scale", "crop_size", "size"):
            if key in node:
                node[key] = (96, 96)
        if "scales" in node and isinstance(node["scales"][0], tuple):
            node["scales"] = [(96, 96), (128, 128)]
        if node.get("type") == "SyncBN":
            node["type"] = "BN"
        node.pop("init_cfg", None)
        node = list(node.values())
    for child in node if isinstance(node, list) else []:
        shrink(child)


def stock_config(name, data, work_dir, workers=0, **hook):
    cfg = Config.fromfile(MMDET / "configs" / STOCK[name])
    shrink(cfg.model), shrink(cfg.train_dataloader)
    cfg.model.bbox_head.num_classes = len(CLASSES)
    cfg.train_dataloader.update(batch_size=2, num_workers=workers, persistent_workers=workers > 0)
    files = dict(data_root=str(data.parent), ann_file=data.name, data_prefix=dict(img="images"))
    cfg.train_dataloader.dataset.update(files, metainfo=dict(classes=CLASSES), filter_cfg=None)
    cfg.train_cfg, cfg.param_scheduler = dict(type="IterBasedTrainLoop", max_iters=2), None
    cfg.val_cfg = cfg.val_dataloader = cfg.val_evaluator = None
    cfg.default_hooks.checkpoint, cfg.default_hooks.logger.interval = None, 1
    cfg.log_processor.by_epoch, cfg.work_dir, cfg.runner_type = False, str(work_dir), "Runner"
    cfg.custom_hooks = [dict(type="AdaptiveCorrectionHook", **hook)]
    return cfg


@pytest.fixture
def all_red(monkeypatch):
    """Replace the corrector by one that calls every object red, and count its calls."""
    calls = []

    def estimate(images, *args, **kwargs):
        calls.append(len(images))
        estimates = Estimates.unjudged(images)
        estimates.top_classes[:] = 0
        return estimates

    monkeypatch.setattr(adaptive_hook, "estimate_detection_errors", estimate)
    return calls


@pytest.mark.slow
def test_a_stock_detector_trains_on_corrected_annotations_and_gets_an_audit(noisy_scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(adaptive_hook, "TimmBackbone", PixelPatches)
    cfg = stock_config(
        "retinanet", noisy_scenes[0].with_name("clean.json"), tmp_path, resolution=RESOLUTION, steps=300, audit=True
    )
    cfg.runner_type, cfg.label_noise, cfg.box_noise = "NoisyDetRunner", 0.4, 0.4
    dataset = train(cfg).train_dataloader.dataset
    log = read_logged_values(tmp_path)
    assert math.isfinite(log["loss"]) and log["iou"] > 0.62 and log["label_acc"] > 0.78
    (audit,) = tmp_path.glob("audit-*")
    written = load(next(audit.glob("dataset/*.json"))).images[5].boxes
    assert written == pytest.approx(
        np.array([instance["bbox"] for instance in dataset.get_data_info(5)["instances"]]), abs=0.02
    )


@pytest.mark.parametrize("name", STOCK)
def test_corrections_come_through_any_pipeline_and_its_workers(name, noisy_scenes, tmp_path, all_red):
    runner = train(stock_config(name, noisy_scenes[0], tmp_path, workers=1))
    samples = [sample for _ in range(4) for sample in next(runner.train_loop.dataloader_iterator)["data_samples"]]
    assert {label for sample in samples for label in sample.gt_instances.labels.tolist()} == {0}
    assert math.isfinite(read_logged_values(tmp_path)["loss"])


def test_a_checkpoint_carries_the_estimates_but_only_for_the_same_annotations(noisy_scenes, tmp_path, all_red):
    cfg = stock_config("retinanet", noisy_scenes[0], tmp_path / "first")
    cfg.default_hooks.checkpoint = dict(type="CheckpointHook", by_epoch=False, interval=2, save_optimizer=False)
    train(cfg)
    for directory, data, calls in (
        ("moved", noisy_scenes[0], 1),
        ("other", noisy_scenes[0].with_name("clean.json"), 2),
    ):
        cfg = stock_config("retinanet", data, tmp_path / directory)
        cfg.update(load_from=str(tmp_path / "first/iter_2.pth"), resume=True)
        train(cfg)
        assert len(all_red) == calls


def test_changed_image_invalidates_estimates(scenes, tmp_path, all_red):
    data = shutil.copytree(scenes, tmp_path / "data") / "train.json"
    for colour, calls in (("red", 1), ("red", 1), ("blue", 2)):
        Image.new("RGB", (96, 96), colour).save(data.parent / "images/train0003.png", "BMP")
        train(stock_config("retinanet", data, tmp_path / "run"))
        assert len(all_red) == calls


def test_ambiguous_orientation_locks_image(scenes, tmp_path, all_red):
    data = shutil.copytree(scenes, tmp_path / "data") / "train.json"
    given = [image.labels.tolist() for image in load(data).images]
    (upside_down := Image.Exif())[0x0112] = 3
    Image.open(file := data.parent / "images/train0000.png").copy().save(file, exif=upside_down)
    dataset = train(stock_config("retinanet", data, tmp_path / "run")).train_dataloader.dataset
    first, *rest = (
        [instance["bbox_label"] for instance in dataset.get_data_info(index)["instances"]] for index in range(8)
    )
    assert first == given[0] and any(first) and not any(map(any, rest))
    log = next(tmp_path.glob("run/*/*.log")).read_text()
    assert f"Corrections: {sum(map(np.count_nonzero, given[1:]))} wrong class" in log and "Set audit=True" in log


def test_changed_predictions_invalidate_estimates(scenes, tmp_path, monkeypatch):
    results, entry = [], json.loads((scenes / "train.json").read_text())["images"][3]

    def estimate(images, *args, predictions, **kwargs):
        results.append((images[predictions.image[0]].file.name, predictions.boxes[0].tolist()))
        return Estimates.unjudged(images)

    monkeypatch.setattr(adaptive_hook, "estimate_detection_errors", estimate)
    for width in (20, 20, 30):
        row = dict(image_id=entry["id"], category_id=1, bbox=[5, 6, width, 10], score=0.9)
        (file := tmp_path / "results.json").write_text(json.dumps([row]))
        train(stock_config("retinanet", scenes / "train.json", tmp_path / "run", predictions=str(file)))
    assert results == [(entry["file_name"], [5, 6, right, 16]) for right in (25, 35)]


def test_scores_of_model_made_annotations_reach_the_corrector(scenes, tmp_path, monkeypatch):
    document = json.loads((scenes / "train.json").read_text())
    for annotation in document["annotations"]:
        annotation["score"] = annotation["bbox"][0] / 100
    (tmp_path / "scored.json").write_text(json.dumps(document))
    (tmp_path / "images").symlink_to(scenes / "images")
    seen = []

    def estimate(images, *args, **kwargs):
        seen.extend(images)
        return Estimates.unjudged(images)

    monkeypatch.setattr(adaptive_hook, "estimate_detection_errors", estimate)
    train(stock_config("retinanet", tmp_path / "scored.json", tmp_path / "run"))
    assert len(seen) == 8 and all(image.scores == pytest.approx(image.boxes[:, 0] / 100) for image in seen)
