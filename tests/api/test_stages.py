import json
import re
import shutil

import numpy as np
import pandas
import pytest
import torch
from helpers import ROOT, read_directory_tree
from layouts import Scene, make_coco_json, make_voc_xml, write_image, write_text
from PIL import Image

import noisy_det
from noisy_det import Dataset, clean, find, load
from noisy_det.api import inputs, training
from noisy_det.demo.review import PixelPatches
from noisy_det.utils.errors import UsageError

TRUTH = np.arange(90) % 3
GIVEN = np.where(np.arange(90) < 6, (TRUTH + 1) % 3, TRUTH)
NAMES = np.array(["cat", "dog", "eel"])


@pytest.fixture(scope="module")
def images():
    """Each class has its colour."""
    colours = np.random.default_rng(0).integers(60, size=(90, 1, 1, 3)) + 180 * np.eye(3)[TRUTH, None, None]
    return np.broadcast_to(colours, (90, 28, 28, 3)).astype(np.uint8)


@pytest.fixture
def class_directories(images, tmp_path):
    for index, image in enumerate(images):
        (directory := tmp_path / "my_data" / NAMES[GIVEN[index]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / f"{index}.png")
    return tmp_path / "my_data"


def labels_of(audit):
    return [audit.dataset.classes[edit.labels[0]] for edit in audit.edits()]


def test_documented_examples_run(class_directories, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(inputs, "load_backbone", lambda *_: PixelPatches())
    names = dict(images=images, labels=NAMES[GIVEN], embeddings=images[:, 0, 0], box_labels=GIVEN[:, None])
    names |= dict(boxes=[[[1, 2, 9, 9]]] * 90, table=pandas.DataFrame(dict(image=list(images), label=GIVEN)))
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text("utf-8"), re.DOTALL):
        exec(example, names)
    assert sorted(int(name.split("/")[1][:-4]) for name in names["suspects"]["image"]) == list(range(6))
    # Three clusters of embeddings could be three cameras, so their corrections are only suggested.
    suggestions = {finding.image: finding.label for finding in find(names["embedded"]).findings[:6]}
    assert [names["embedded"].classes[suggestions[index]] for index in range(6)] == list(NAMES[TRUTH[:6]])
    assert names["corrected"] == list(NAMES[GIVEN]) and (tmp_path / "cleaned/model/head.safetensors").is_file()
    assert repr(names["detected"]) == "90 images, 3 classes, 90 boxes"


def test_clean_equals_staged_calls(class_directories, tmp_path):
    clean(class_directories, tmp_path / "whole", backbone=PixelPatches(), model=False)
    find(load(class_directories), backbone=PixelPatches()).write(tmp_path / "staged")
    assert read_directory_tree(tmp_path / "whole") == read_directory_tree(tmp_path / "staged")


@pytest.mark.parametrize("form", ["arrays", "tensors", "pillow", "table"])
def test_images_in_memory_are_corrected_and_written(form, images, tmp_path):
    given = dict(arrays=images, tensors=torch.tensor(images).permute(0, 3, 1, 2) / 255)
    given["pillow"] = [Image.fromarray(image) for image in images]
    table = pandas.DataFrame({"Image": list(images), "Label": NAMES[GIVEN]}, index=range(100, 190))
    dataset = Dataset.from_pandas(table) if form == "table" else Dataset.from_arrays(given[form], GIVEN, classes=NAMES)
    audit = find(dataset, backbone=PixelPatches())
    audit.write(tmp_path / "out")
    assert labels_of(audit) == list(NAMES[TRUTH]) == list(pandas.read_csv(tmp_path / "out/dataset/labels.csv")["label"])
    assert any((tmp_path / "out/pictures").iterdir())


def test_a_table_of_boxes_is_grouped_by_image(tmp_path):
    paths = [str(write_image(tmp_path / name)) for name in ("a.jpg", "a.jpg", "b.jpg")]
    columns = dict(image=paths, label=["x", "y", None], x=[1, 5, None], y=[2, 5, None], w=[3, 5, None], h=[4, 5, None])
    first, second = Dataset.from_pandas(pandas.DataFrame(columns)).images
    assert (
        first.boxes.tolist() == [[1, 2, 4, 6], [5, 5, 10, 10]] and first.size == (200, 100) and not second.labels.size
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(images=None, labels=[0]), "Give images"),
        (dict(images=np.zeros((2, 9, 9)), labels=[0]), "2 images for 1"),
        (dict(images=np.zeros((1, 9, 9, 7)), labels=[0]), "must have the shape"),
        (dict(images=np.zeros((1, 9, 9)), labels=[np.nan]), "A label is missing"),
        (dict(images=np.zeros((1, 9, 9)), labels=[5], classes=["a"]), "none of the 1 classes"),
        (dict(images=np.zeros((1, 9, 9)), labels=[[0, 1]], boxes=[[[1, 1, 2, 2]]]), "it has 2 labels"),
        (dict(images=None, labels=[0], embeddings=[[np.inf]]), "finite numbers"),
    ],
)
def test_invalid_arrays_are_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        Dataset.from_arrays(**arguments)


@pytest.mark.parametrize(
    "change", [dict(threshold=0.5), dict(seed=1), dict(resolution=70), dict(link=True), dict(verified="one.csv")]
)
def test_resuming_refuses_a_changed_flag(change, class_directories, tmp_path, monkeypatch):
    monkeypatch.chdir(write_text(tmp_path / "one.csv", "image\ndog/0.png\n").parent)
    settings = dict(backbone=PixelPatches(), model=False, resume=True)
    assert clean(class_directories, "out", **settings) == clean(class_directories, "out", **settings)
    with pytest.raises(UsageError, match=f"--{next(iter(change))} has changed"):
        clean(class_directories, "out", **settings | change)


def test_resuming_refuses_another_version_of_the_method(class_directories, tmp_path, monkeypatch):
    clean(class_directories, tmp_path / "out", backbone=PixelPatches(), model=False)
    monkeypatch.setattr(inputs, "ALGORITHM_VERSION", -1)
    with pytest.raises(UsageError, match="method has changed"):
        clean(class_directories, tmp_path / "out", backbone=PixelPatches(), resume=True)


def test_one_file_may_be_given_as_verified(class_directories, tmp_path):
    audit = find(
        load(class_directories),
        backbone=PixelPatches(),
        verified=str(write_text(tmp_path / "a.csv", "image\ndog/0.png\n")),
    )
    suspects = set(audit.to_pandas().query("confidence > 0.1")["image"])
    assert "dog/3.png" in suspects and "dog/0.png" not in suspects


def test_box_defects_are_fixed_and_valid_boxes_kept(tmp_path):
    boxes = [[30, 30, 5, 5, 0], [40, 5, 40, 44, 0], [60, 5, 90, 40, 1], [60, 5, 90, 40, 1], [60, 5, 90, 40, 1]]
    content = make_voc_xml(Scene("", "a", boxes)).replace("</object>\n</a", "<trackid>2</trackid></object>\n</a")
    write_image(write_text(tmp_path / "in/a.xml", content).with_suffix(".jpg"))
    summary = clean(tmp_path / "in", tmp_path / "out", backbone=PixelPatches(), model=False)
    assert set(summary["noise"].values()) == {None}
    (image,) = load(tmp_path / "out/dataset").images
    assert image.boxes.tolist() == [[5, 5, 30, 30], [40, 5, 40, 44], [60, 5, 90, 40], [60, 5, 90, 40]]
    assert "trackid" in (tmp_path / "out/dataset/a.xml").read_text()


def test_unusable_image_is_not_edited(tmp_path):
    document = make_coco_json([Scene("", name, [[30, 30, 5, 5, 0]]) for name in ("turned", "cut", "sound", "also")])
    (tags := Image.Exif())[0x0112] = 3
    for image in document["images"]:
        write_image(tmp_path / "in" / image["file_name"], **dict(exif=tags) if "turned" in image["file_name"] else {})
    write_image(tmp_path / "in/cut.jpg", format="BMP").write_bytes((tmp_path / "in/cut.jpg").read_bytes()[:999])
    audit = find(load(write_text(tmp_path / "in/a.json", json.dumps(document))), backbone=PixelPatches())
    assert [edit.boxes[0, 0] for edit in audit.edits()] == [30, 30, 5, 5]


def test_clean_without_mmdet_skips_only_training(voc, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(training, "find_spec", lambda name: None)
    clean(voc / "VOC2007", tmp_path / "out", backbone=PixelPatches())
    assert "pip install" in caplog.text and (tmp_path / "out/report.html").is_file()
    with pytest.raises(UsageError, match="needs mmdetection"):
        clean(voc / "VOC2007", tmp_path / "other", backbone=PixelPatches(), config="demo/uncorrected")


def test_train_refuses_model_of_other_settings(scenes, tmp_path):
    audit = find(load(shutil.copytree(scenes, tmp_path / "in") / "train.json"), backbone=PixelPatches())
    settings = dict(config="demo/uncorrected", cfg_options=["train_cfg.max_epochs=1"], backbone=PixelPatches())
    stamps = [(noisy_det.train(audit, tmp_path / "m", **settings) / "model.pth").stat().st_mtime_ns for _ in range(2)]
    assert stamps[0] == stamps[1]
    with pytest.raises(UsageError, match="other corrections or settings"):
        noisy_det.train(audit, tmp_path / "m", **settings, seed=1)
