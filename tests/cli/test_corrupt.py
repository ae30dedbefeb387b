import json

import numpy as np
import pytest
from mask_fixtures import write_layout, write_masked_scenes
from mmdet.registry import DATASETS
from mmengine.registry import init_default_scope

from noisy_det.cli import main
from noisy_det.data import load

NOISE = dict(label_noise=0.5, box_noise=0.3, missing=0.2, spurious=0.2, seed=3)
FLAGS = [part for name, value in NOISE.items() for part in ("--" + name.replace("_", "-"), str(value))]
COCO_FILE = "annotations/instances_val2017.json"


def run_corrupt(data, out, flags=FLAGS):
    main(["corrupt", str(data), "--out", str(out), *flags])
    return json.loads((out / "answer_key.json").read_text())


def load_instances(**cfg):
    init_default_scope("mmdet")
    dataset = DATASETS.build(cfg)
    instances = [row for index in range(len(dataset)) for row in dataset.get_data_info(index)["instances"]]
    return np.array([[*row["bbox"], row["bbox_label"] * 100, row["ignore_flag"] * 100] for row in instances])


def test_coco_copy_matches_noisy_dataset(coco, tmp_path):
    run_corrupt(coco / COCO_FILE, tmp_path / "out")
    plain = dict(type="CocoDataset", data_prefix=dict(img=""))
    written = load_instances(**plain, ann_file=str(tmp_path / "out/instances_val2017.json"))
    injected = load_instances(type="NoisyDataset", dataset=dict(plain, ann_file=str(coco / COCO_FILE)), **NOISE)
    assert written == pytest.approx(injected, abs=0.011)


def test_voc_copy_matches_noisy_dataset_and_keeps_other_fields(voc, tmp_path):
    run_corrupt(voc / "VOC2007", tmp_path / "out")
    plain = dict(
        type="VOCDataset",
        data_root=str(voc / "VOC2007"),
        ann_file="ImageSets/Main/train.txt",
        data_prefix=dict(sub_data_root=""),
        metainfo=dict(classes=load(voc / "VOC2007").classes),
    )
    written = load_instances(**plain, ann_subdir=str(tmp_path / "out/Annotations"))
    assert written == pytest.approx(load_instances(type="NoisyDataset", dataset=plain, **NOISE), abs=1)
    assert "<pose>Left</pose>" in (tmp_path / "out/Annotations/1.xml").read_text()


def test_answer_key_restores_input(coco, tmp_path):
    key = run_corrupt(coco / COCO_FILE, tmp_path / "out")
    clean = load(coco / COCO_FILE)
    noisy = load(tmp_path / "out/instances_val2017.json")
    for entry, true, given in zip(key["images"], clean.images, noisy.images, strict=True):
        assert len(entry["truth"]) == len(given.labels)
        restored = [(row["box"], row["label"]) for row in entry["truth"] + entry["missing"] if row]
        assert sorted(restored) == sorted(zip(true.boxes.tolist(), np.take(clean.classes, true.labels), strict=True))


def test_label_noise_changes_only_category_ids(coco, tmp_path):
    original = json.loads((coco / COCO_FILE).read_text())
    original["annotations"].reverse()
    (tmp_path / "bom.json").write_text(json.dumps(original), encoding="utf-8-sig")
    class_group = ",".join(category["name"] for category in original["categories"][:8])
    run_corrupt(tmp_path / "bom.json", tmp_path / "out", ["--label-noise", "1", "--similar", class_group])
    written = json.loads((tmp_path / "out/bom.json").read_bytes())
    for before, after in zip(original["annotations"], written["annotations"], strict=True):
        assert before.pop("category_id") != after["category_id"] <= 8
        del after["category_id"]
    assert written == original


def test_corrupt_rejects_nonempty_output_directory(voc):
    with pytest.raises(SystemExit, match="already exists"):
        run_corrupt(voc / "VOC2007", voc / "VOC2012")


def test_mask_noise_is_exact_and_answer_key_has_true_masks(tmp_path):
    true = write_masked_scenes(tmp_path / "in", 10)
    rates = ["--mask-noise", "0.5", "--spurious", "0.1"]
    main(["corrupt", str(tmp_path / "in/true.json"), *rates, "--out", str(tmp_path / "out")])
    noisy = load(tmp_path / "out/true.json")
    key = json.loads((tmp_path / "out/answer_key.json").read_text())
    ious = [
        region.compute_iou(damaged.decode_masks()[row])
        for original, damaged in zip(true.images, noisy.images, strict=True)
        for row, region in original.decode_masks().items()
    ]
    assert sum(iou < 1 for iou in ious) == round(len(ious) / 2) and min(ious) < 0.6
    assert all(len(image.decode_masks()) == len(image.labels) for image in noisy.images)
    assert key["images"][0]["truth"][0]["mask"] == true.images[0].masks[0].to_coco()


@pytest.mark.parametrize("target", ["absent.json", "notes.json"])
def test_corrupt_does_not_write_through_link_in_output_directory(coco, tmp_path, target):
    (tmp_path / "notes.json").write_text("text")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/answer_key.json").symlink_to(tmp_path / target)
    with pytest.raises(SystemExit, match="already exists"):
        run_corrupt(coco / COCO_FILE, tmp_path / "out")
    assert (tmp_path / "notes.json").read_text() == "text"
    assert not (tmp_path / "absent.json").exists()


def test_corrupt_does_not_write_through_linked_answer_key_of_input(tmp_path):
    data = write_layout("yolo", tmp_path / "in").parent
    (tmp_path / "notes.json").write_text("text")
    (data / "answer_key.json").symlink_to(tmp_path / "notes.json")
    assert run_corrupt(data, tmp_path / "out", ["--missing", "0.5"])["noise"]["missing"] == 0.5
    assert (tmp_path / "notes.json").read_text() == "text"
