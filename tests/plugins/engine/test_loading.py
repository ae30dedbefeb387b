"""Training decodes images as the corrector does, and generated configs preserve class names."""

import numpy as np
import pytest
from helpers import load_demo_config, train
from mmdet.datasets.transforms import LoadImageFromNDArray
from mmdet.registry import DATASETS
from mmengine.config import Config
from PIL import Image

from noisy_det.cli import main
from noisy_det.data.records import EditedBoxes, ImageBoxes
from noisy_det.demo.review import PixelPatches
from noisy_det.plugins.classification.image_files import LabelledImages
from noisy_det.plugins.detection import inference
from noisy_det.plugins.detection.retraining import DetectorRecipe
from noisy_det.plugins.engine.config_files import load_config

CLASS_NAMES = ["{{fileDirname}}", "{{{$HOME:x}}}", "{{_base_.a}}", "{data_root}", "größe \\ 猫", "it's"]


@pytest.fixture(scope="module")
def unusual_images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("odd") / "a"
    rng = np.random.default_rng(0)
    directory.mkdir()
    Image.fromarray(rng.integers(0, 900, (40, 48), np.uint16)).save(directory / "deep.png")
    Image.fromarray(rng.random((40, 48), np.float32)).save(directory / "float.tif")
    Image.fromarray(rng.integers(0, 256, (40, 48, 4), np.uint8)).save(directory / "alpha.png")
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(rng.integers(0, 256, (40, 48, 3), np.uint8)).save(directory / "turned.jpg", exif=exif)
    rows = [((4, 4, 30, 30), 0, False)]
    return [ImageBoxes.from_rows(file.stem, (0, 0), rows, file=file) for file in sorted(directory.iterdir())]


@pytest.fixture(scope="module")
def trained(unusual_images, tmp_path_factory):
    first = unusual_images[0]
    rng = np.random.default_rng(1)
    images = [*unusual_images, unusual_images[-1]._replace(size=(48, 40))]  # Annotated without its EXIF rotation.
    images += [first._replace(pixels=rng.random((40, 48, 3))), first._replace(pixels=np.ones((1, 900)), size=(900, 1))]
    directory = tmp_path_factory.mktemp("model")
    pairs = [(image, EditedBoxes(image.boxes, image.labels, [0])) for image in images]
    DetectorRecipe("demo/uncorrected", ["train_cfg.max_epochs=1"], 7, 48, PixelPatches(), 0).run(
        directory, CLASS_NAMES, pairs
    )
    return directory, images[:-1]


def test_retraining_decodes_like_corrector(trained):
    directory, images = trained
    dataset = DATASETS.build(Config.fromfile(directory / "config.py").train_dataloader.dataset)
    for index, image in zip(range(len(dataset)), images, strict=True):
        assert np.array_equal(dataset[index]["inputs"].flip(0).permute(1, 2, 0), image.read_pixels())


def test_annotate_and_labelled_images_decode_like_corrector(trained, unusual_images, monkeypatch):
    inputs = []
    directory = trained[0]
    detector = inference.load_detector(load_config(str(directory / "config.py")), str(directory / "model.pth"))
    transform = LoadImageFromNDArray.transform
    monkeypatch.setattr(
        LoadImageFromNDArray, "transform", lambda *args: inputs.append(args[1]["img"]) or transform(*args)
    )
    for image in unusual_images:
        list(inference.detect_in_files(detector, [image.file], 0.5))
    table = unusual_images[0].file.parents[1] / "labels.csv"
    table.write_text(
        "path,label\n" + "".join(f"a/{image.file.name},{index % 2}\n" for index, image in enumerate(unusual_images))
    )
    dataset = LabelledImages(str(table), pipeline=[dict(type="LoadImageFromFile")])
    for index, image in enumerate(unusual_images):
        assert np.array_equal(inputs[index][..., ::-1], image.read_pixels())
        assert np.array_equal(dataset[index]["img"][..., ::-1], image.read_pixels())


def test_written_configs_escape_class_names(trained, tmp_path):
    directory = trained[0]
    main(["export", str(directory / "config.py"), str(directory / "model.pth"), "--out", str(tmp_path)])
    for path in (directory / "config.py", next(directory.glob("training/*.py")), tmp_path / "config.py"):
        assert Config.fromfile(path).train_dataloader.dataset.metainfo.classes == CLASS_NAMES
    assert "AsJudged" not in path.read_text("utf-8")


def test_resume_with_windows_locale_and_moved_work_dir(scenes, tmp_path, monkeypatch):
    from mmengine.runner import checkpoint

    monkeypatch.setattr(checkpoint, "open", lambda path: open(path, encoding="cp1252"), raising=False)  # noqa: PTH123, SIM115
    first = tmp_path / "größe"
    train(load_demo_config(scenes, first))
    assert train(load_demo_config(scenes, first, "resume=True"))._has_loaded
    moved = train(load_demo_config(scenes, first.rename(tmp_path / "猫"), "resume=True"))
    assert moved._load_from == str(tmp_path / "猫/epoch_1.pth") and moved.epoch == 1
