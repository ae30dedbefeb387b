import json
import math
import re
import shutil

import pytest
from helpers import ROOT, narrow_resnet, read_logged_values, train
from mmengine.registry import RUNNERS

from noisy_det.plugins.engine.config_files import list_shipped_configs, load_config


def shrink_config(node):
    """Make a config's images small and its data loading single-process."""
    if isinstance(node, dict):
        if node.get("type") == "Resize" and "scale" in node:
            node["scale"] = (70, 70)
        if "num_workers" in node:
            node.update(num_workers=0, persistent_workers=False, batch_size=2)
        node = list(node.values())
    for child in node if isinstance(node, list) else []:
        shrink_config(child)


# The grid's configs differ only in their rates, which the next test checks. So two of them are trained.
@pytest.mark.parametrize(
    "name", [name for name in list_shipped_configs() if not re.match(r"plc|voc_noise(?!0_0|40_40)", name)]
)
def test_shipped_config_trains_one_step(name, request, tmp_path):
    cfg = load_config(
        name, [f"work_dir={tmp_path}", "default_hooks.checkpoint=None", "default_hooks.logger.interval=1"]
    )
    layout = "scenes" if name.startswith("demo") else "coco" if name.startswith("coco") else "voc"
    cfg.data_root = str(request.getfixturevalue(layout))
    shrink_config(cfg.train_dataloader)
    dataset = cfg.train_dataloader.dataset
    dataset.pop("indices", None)
    if "bccd" in name:
        year = shutil.copytree(f"{cfg.data_root}/VOC2007", tmp_path / "bccd")
        for path in year.glob("Annotations/*"):
            path.write_text(re.sub(r"<name>\w+", "<name>RBC", path.read_text()))
        cfg.data_root = str(year)
    if name.startswith("fast/machine") and dataset.type == "CocoDataset":
        coco = request.getfixturevalue("coco")
        document = json.loads((coco / "annotations/machine.json").read_text())
        document["categories"] = [
            dict(id=index + 1, name=class_name) for index, class_name in enumerate(dataset.metainfo.classes)
        ]
        (tmp_path / "machine.json").write_text(json.dumps(document))
        dataset.update(ann_file=str(tmp_path / "machine.json"), data_prefix=dict(img=str(coco / "val2017")))
    if cfg.model.backbone.type == "FrozenViT":
        cfg.model.backbone.checkpoint = str(request.getfixturevalue("vit_weights"))
    else:
        cfg.model.backbone.init_cfg = None
    if name.startswith(("ablations", "baselines", "coco")):  # voc_noise40_40 trains their model at full width.
        narrow_resnet(cfg.model)
        cfg.model.roi_head.bbox_head.fc_out_channels = 16
    if "roi_head" in cfg.model:
        cfg.model.train_cfg.rcnn.sampler.num = 8
    cfg.train_cfg = dict(type="IterBasedTrainLoop", max_iters=1)
    cfg.param_scheduler = None
    cfg.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
    cfg.log_processor.by_epoch = False
    if "adaptive" in name:  # Four images are too few to correct; the hook's tests have more.
        train(cfg)
        assert math.isfinite(read_logged_values(tmp_path)["loss"]) and read_logged_values(tmp_path)["changed"] == 0
        return
    for hook in cfg.get("custom_hooks", []):
        hook.warmup = 0

    train(cfg)
    log = read_logged_values(tmp_path)
    assert math.isfinite(log["loss"])
    assert ("moved" in log) == ("uncorrected" not in name and "annotator" not in name)
    assert ("iou" in log) == ("moved" in log and bool(cfg.get("label_noise") or cfg.get("box_noise")))


@pytest.mark.parametrize("label", [0, 20, 40, 60])
@pytest.mark.parametrize("box", [0, 20, 40])
def test_table_2_configs_match_their_names(label, box):
    cfg = load_config(f"voc_noise{label}_{box}")
    assert (cfg.label_noise, cfg.box_noise, cfg.custom_hooks[0].step_size) == (label / 100, box / 100, 5 * box)


def test_documented_override_needs_only_voc_2007(voc, tmp_path):
    unused = shutil.ignore_patterns("VOC2012", "trainval.txt", "test.txt")
    root = shutil.copytree(voc, tmp_path / "VOCdevkit", ignore=unused)
    options = re.findall(r"(?m)^ +(\w+_dataloader\S+)", (ROOT / "docs/training.md").read_text())
    runner = RUNNERS.build(load_config("voc_noise40_40", [*options, f"data_root={root}", f"work_dir={tmp_path}"]))
    loaders = runner.train_dataloader, runner.val_dataloader, runner.test_dataloader
    assert [len(loader.dataset) for loader in loaders] == [4, 4, 4]
