import gzip
import json
import os
import shutil
import tempfile

# The default detector and segmenter are unavailable in tests. The hub's client reads these when it is imported.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=f"{tempfile.gettempdir()}/noisy-det-empty-hub-cache")
# NumPy's BLAS reads this when it is imported. Its idle threads would take CPU time from the other test process.
os.environ["OMP_NUM_THREADS"] = "1"

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat

# Triton reads this when it is imported, which torchvision may do.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import noisy_det  # noqa: F401  Installs mmcv's ops, so it precedes any import of mmdet.
from noisy_det.demo.scenes import write_scenes

torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["NOISY_DET_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """Eight training and four validation scenes, as the demo's configs expect them."""
    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root, "train", 8, seed=0)
    write_scenes(root, "val", 4, seed=0)
    return root


@pytest.fixture(scope="session")
def voc(scenes, tmp_path_factory):
    """Four scenes laid out as a VOCdevkit. Each image's first object is difficult."""
    from mmdet.datasets import VOCDataset

    root = tmp_path_factory.mktemp("VOCdevkit")
    document = json.loads((scenes / "val.json").read_text())
    year = root / "VOC2007"
    for directory in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (year / directory).mkdir(parents=True)
    for image in document["images"]:
        Image.open(scenes / "images" / image["file_name"]).save(year / f"JPEGImages/{image['id']}.jpg")
        objects = ""
        for entry in (entry for entry in document["annotations"] if entry["image_id"] == image["id"]):
            x, y, width, height = entry["bbox"]
            objects += (
                f"<object><name>{VOCDataset.METAINFO['classes'][entry['category_id']]}</name><pose>Left</pose>"
                f"<difficult>{int(not objects)}</difficult><bndbox><xmin>{x:g}</xmin><ymin>{y:g}</ymin>"
                f"<xmax>{x + width:g}</xmax><ymax>{y + height:g}</ymax></bndbox></object>"
            )
        size = "<size><width>96</width><height>96</height></size>"
        (year / f"Annotations/{image['id']}.xml").write_text(f"<annotation>{size}{objects}</annotation>")
    for split in ("train", "trainval", "val", "test"):
        (year / f"ImageSets/Main/{split}.txt").write_text("1\n2\n3\n4\n")
    shutil.copytree(year, root / "VOC2012")
    return root


@pytest.fixture(scope="session")
def coco(scenes, tmp_path_factory):
    """Four scenes laid out as COCO 2017, with its classes and with masks."""
    from mmdet.datasets import CocoDataset

    root = tmp_path_factory.mktemp("coco")
    document = json.loads((scenes / "val.json").read_text())
    document["categories"] = [
        dict(id=index + 1, name=name) for index, name in enumerate(CocoDataset.METAINFO["classes"])
    ]
    for entry in document["annotations"]:
        x, y, width, height = entry["bbox"]
        entry["segmentation"] = [[x, y, x + width, y, x + width, y + height, x, y + height]]
    (root / "annotations").mkdir()
    for name in ("instances_train2017", "instances_val2017", "machine"):
        (root / f"annotations/{name}.json").write_text(json.dumps(document))
    for directory in ("train2017", "val2017", "unlabeled2017"):
        shutil.copytree(scenes / "images", root / directory)
    return root


@pytest.fixture(scope="session")
def vit_weights(tmp_path_factory):
    """Random weights for the fast recipe's backbone, so that nothing downloads."""
    import timm
    from safetensors.torch import save_file

    path = tmp_path_factory.mktemp("vit") / "weights.safetensors"
    save_file(timm.create_model("vit_small_patch14_dinov2.lvd142m").state_dict(), path)
    return path


@pytest.fixture(scope="session")
def noisy_scenes(tmp_path_factory):
    """A COCO file of 160 scenes with all four error types, the clean data set, and the edits between them."""
    from noisy_det.data import load
    from noisy_det.noise import BoxNoise

    root = tmp_path_factory.mktemp("noisy_scenes")
    write_scenes(root, "clean", 160, seed=0)
    clean = load(root / "clean.json")
    edits = BoxNoise(0.2, 0.4, missing=0.15, spurious=0.15, loose=0.3).apply(clean.images, len(clean.classes))
    (root / "noisy").mkdir()
    return clean.write(root / "noisy", edits).path.rename(root / "noisy.json"), clean, edits


def generate_bar_images(count, side):
    """Noisy images whose class is the height of a bright bar."""
    labels = np.arange(count) % 10
    images = np.random.default_rng(count).integers(0, 80, (count, side, side), np.uint8)
    for image, label in zip(images, labels, strict=True):
        image[4 + 2 * label : 6 + 2 * label] = 255
    return images, labels.astype(np.uint8)


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """Small substitutes for MNIST and SVHN, in their file formats."""
    root = tmp_path_factory.mktemp("digits")
    for name in ("mnist", "svhn"):
        (root / name).mkdir()
    for prefix, split, count in (("train", "train", 600), ("t10k", "test", 100)):
        for kind, array in zip(("images-idx3", "labels-idx1"), generate_bar_images(count, 28), strict=True):
            header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (root / f"mnist/{prefix}-{kind}-ubyte.gz").write_bytes(gzip.compress(header + array.tobytes()))
        images, labels = generate_bar_images(30, 32)
        stored = dict(X=np.stack([images] * 3).transpose(2, 3, 0, 1), y=np.where(labels, labels, 10)[:, None])
        savemat(root / f"svhn/{split}_32x32.mat", stored)
    return root
