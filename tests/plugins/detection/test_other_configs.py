"""The plugin with other data set types, runners and process start methods."""

import json
import multiprocessing
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT, iter_reachable_tensors, load_demo_config, train
from mmdet.datasets import CocoPanopticDataset
from mmdet.registry import DATASETS
from mmengine.registry import init_default_scope
from PIL import Image

from noisy_det.data.records import EditedBoxes
from noisy_det.demo.scenes import CLASSES
from noisy_det.ops import prroi, prroi_pool
from noisy_det.plugins.detection import hooks
from noisy_det.plugins.detection.class_names import check_class_names
from noisy_det.plugins.detection.dataset_records import write_edits
from noisy_det.plugins.detection.noisy_dataset import get_ground_truth
from noisy_det.plugins.detection.runner import NoisyDetRunner
from noisy_det.utils.errors import UsageError


def test_mmcv_backend_gradient_with_channels_last(monkeypatch):
    def kernel(features, rois, size, scale):
        """As mmcv's, it gives no gradient for features that it has to copy."""
        kernel_input = features if features.is_contiguous() else features.detach().contiguous()
        return prroi_pool(kernel_input, rois, size, scale, aligned=False, backend="torch")

    monkeypatch.setattr("mmcv.ops.prroi_pool", kernel)
    monkeypatch.setattr(prroi, "_select_backend", lambda backend, device: backend)
    features = torch.randn(1, 3, 6, 6).contiguous(memory_format=torch.channels_last).requires_grad_()
    rois = torch.tensor([[0, 1, 1, 4, 5.0]])
    pooled = (prroi_pool(features, rois, 2, backend=name).sum() for name in ("mmcv", "torch"))
    torch.testing.assert_close(*(torch.autograd.grad(tensor, features)[0] for tensor in pooled))


def test_edits_keep_panoptic_masks_aligned(tmp_path):
    stripes = np.zeros((8, 32, 3), np.uint8)
    stripes[..., 0] = np.arange(32) // 8 + 1
    Image.fromarray(stripes).save(tmp_path / "a.png")
    segments = [
        dict(id=index + 1, category_id=category_id, bbox=[8 * index, 0, 8, 8], area=64, iscrowd=0)
        for index, category_id in enumerate([1, 3, 1, 1])
    ]
    document = dict(
        images=[dict(id=1, file_name="a.png", width=32, height=8)],
        annotations=[dict(image_id=1, file_name="a.png", segments_info=segments)],
        categories=[dict(id=index + 1, name=name, isthing=int(index < 2)) for index, name in enumerate("abc")],
    )
    (tmp_path / "given.json").write_text(json.dumps(document))
    init_default_scope("mmdet")
    panoptic = SimpleNamespace(utils=SimpleNamespace(rgb2id=lambda colours: colours[..., 0]))
    with pytest.MonkeyPatch.context() as patch:  # panopticapi is not on PyPI.
        patch.setitem(sys.modules, "panopticapi", panoptic)
        dataset = CocoPanopticDataset(
            str(tmp_path / "given.json"),
            dict(classes=list("abc"), thing_classes=list("ab"), stuff_classes=["c"]),
            data_prefix=dict(img=str(tmp_path), seg=str(tmp_path)),
            pipeline=[dict(type="LoadImageFromFile"), dict(type="LoadPanopticAnnotations")],
        )
    boxes = np.array([[16, 0, 24, 8], [24, 0, 32, 8], [9, 1, 12, 4]])
    write_edits(dataset, [EditedBoxes(boxes, np.array([0, 1, 0]), np.array([1, 2, -1]))])
    loaded = dataset[0]
    assert loaded["gt_masks"].get_bboxes("hbox").tensor.tolist() == [*boxes[:2].tolist(), [0] * 4]
    assert loaded["gt_seg_map"][0, ::8].tolist() == [255, 2, 0, 1]


@pytest.mark.parametrize("runner", ["NoisyDetRunner", "Runner"])
def test_misspelt_class_is_rejected(scenes, tmp_path, runner):
    cfg = load_demo_config(scenes, tmp_path, f"runner_type={runner}", "label_noise=0", "box_noise=0")
    cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
    cfg.train_dataloader.dataset.update(data_root=str(scenes), metainfo=dict(classes=[*CLASSES[:5], "Cyans"]))
    with pytest.raises(UsageError, match=r"has 'Cyans', which .* lacks 'cyan', whose \d+ annotations"):
        train(cfg)


@pytest.mark.parametrize(
    ("layout", "classes", "message"),
    [
        ("coco", CLASSES, ""),
        ("coco", CLASSES[1:], "are dropped, as metainfo.classes lacks them: 'red' ("),
        ("coco", [*CLASSES, "black"], "are not in"),
        ("coco", CLASSES[::-1], "'red' will be reported as 'cyan'"),
        ("voc", ["bicycle", "zebra"], "are dropped"),
    ],
)
def test_class_name_differences_are_logged(scenes, voc, caplog, layout, classes, message):
    dataset = dict(type="mmdet.CocoDataset", ann_file=str(scenes / "train.json"), data_prefix=dict(img=""))
    if layout == "voc":
        files = dict(ann_file="VOC2007/ImageSets/Main/train.txt", data_prefix=dict(sub_data_root="VOC2007"))
        dataset = dict(type="mmdet.VOCDataset", data_root=str(voc), **files)
    check_class_names(DATASETS.build(dataset | dict(metainfo=dict(classes=classes))))
    assert message in caplog.text and bool(message) == bool(caplog.text)


def test_ground_truth_is_unreachable_from_correction_step(scenes, tmp_path, monkeypatch):
    reachable = {}

    def correct(self, given, step):
        reachable.update({id(tensor): tensor for tensor in iter_reachable_tensors(self, given, step)})
        return given

    monkeypatch.setattr(hooks.CABBCHook, "correct", correct)
    dataset = train(load_demo_config(scenes, tmp_path)).train_dataloader.dataset
    truth = {id(image_truth.true_labels) for image_truth in get_ground_truth(dataset).values()}
    assert truth and reachable and not truth & {*reachable, *map(id, iter_reachable_tensors(dataset))}
    assert "AdaptiveCorrectionHook measured stronger" in next(tmp_path.glob("*/*.log")).read_text()


def test_spawned_workers_load_data(scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda *args, **kwargs: "spawn")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    loader = load_demo_config(scenes, tmp_path, "train_dataloader.num_workers=1").train_dataloader
    loader.dataset.data_root = str(scenes)
    init_default_scope("mmdet")
    built_loader = NoisyDetRunner.build_dataloader(loader)
    assert built_loader.multiprocessing_context.get_start_method() == "spawn"
    assert sum(len(batch["inputs"]) for batch in built_loader) == 8
