"""A stock Mask R-CNN trains through the hook on corrected masks."""

import json
import math

import pytest
from helpers import MMDET, STOCK_CONFIGS, load_stock_model, read_logged_values, train
from mask_fixtures import ColourSegmenter, write_masked_scenes, write_noisy_copy
from mmengine.config import Config

from noisy_det.data import load
from noisy_det.data.masks.contours import encode_segmentation
from noisy_det.data.masks.encoding import Polygons, Region
from noisy_det.data.results.estimates import Estimates
from noisy_det.demo.scenes import CLASSES
from noisy_det.features import segmenter


def build_config(root, poly2mask):
    cfg = Config.fromfile(MMDET / "configs" / STOCK_CONFIGS["mask"])
    small_heads = {"roi_head.mask_head.num_convs": 1, "train_cfg.rcnn.sampler.num": 8}
    cfg.model = load_stock_model(
        "mask", **small_heads, **{f"roi_head.{head}_head.num_classes": 6 for head in ("bbox", "mask")}
    )
    loading = dict(type="LoadAnnotations", with_bbox=True, with_mask=True, poly2mask=poly2mask)
    pipeline = [
        dict(type="LoadImageFromFile"),
        loading,
        dict(type="Resize", scale=(96, 96)),
        dict(type="PackDetInputs"),
    ]
    files = dict(data_root=str(root), ann_file="noisy.json", data_prefix=dict(img="images"))
    cfg.train_dataloader.dataset.update(files, metainfo=dict(classes=CLASSES), filter_cfg=None, pipeline=pipeline)
    cfg.train_dataloader.update(batch_size=1, num_workers=0, persistent_workers=False)
    cfg.train_cfg = dict(type="IterBasedTrainLoop", max_iters=2)
    cfg.param_scheduler = None
    cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
    cfg.default_hooks.checkpoint = None
    cfg.default_hooks.logger.interval = 1
    cfg.log_processor.by_epoch = False
    cfg.work_dir = str(root / "work")
    cfg.custom_hooks = [dict(type="AdaptiveCorrectionHook", audit=poly2mask)]
    return cfg


@pytest.mark.parametrize("poly2mask", [True, False])
def test_mask_rcnn_trains_on_corrected_masks(tmp_path, monkeypatch, poly2mask):
    monkeypatch.setattr(
        "noisy_det.corrector.detection.fit_box_corrector",
        lambda images, *args, **kwargs: (None, Estimates.unjudged(images)),
    )
    monkeypatch.setattr(segmenter, "open_segmenter", lambda *args: ColourSegmenter())
    true = write_masked_scenes(tmp_path, 20)
    if not poly2mask:
        true = convert_to_polygons(true, tmp_path / "true.json")
    noisy, _ = write_noisy_copy(true, mask_noise=0.25)
    dataset = train(build_config(tmp_path, poly2mask)).train_dataloader.dataset
    given_error = 0
    corrected_error = 0
    for index, (expected, given) in enumerate(zip(true.images, noisy.images, strict=True)):
        instances = dataset[index]["data_samples"].gt_instances
        for row, pixels in enumerate(instances.masks.to_ndarray()):
            given_error += 1 - given.decode_masks()[row].compute_iou(expected.decode_masks()[row])
            corrected_error += 1 - Region.from_pixels(pixels).compute_iou(expected.decode_masks()[row])
    assert corrected_error < given_error / 2 and math.isfinite(read_logged_values(tmp_path / "work")["loss_mask"])
    if poly2mask:
        assert json.loads(next(tmp_path.glob("work/audit-*/summary.json")).read_text())["applied"]["loose mask"] > 5


def convert_to_polygons(dataset, path):
    document = json.loads(path.read_text())
    regions = (region for image in dataset.images for region in image.decode_masks().values())
    for annotation, region in zip(document["annotations"], regions, strict=True):
        annotation["segmentation"] = encode_segmentation(region, (96, 96), Polygons([]))
    path.write_text(json.dumps(document))
    return load(path)
