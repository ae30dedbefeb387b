"""Training never writes through a symbolic or hard link in its output directory."""

import os

import numpy as np
import pytest
from helpers import get_demo_options

from noisy_det.cli import main
from noisy_det.data.records import EditedBoxes, ImageBoxes
from noisy_det.demo.review import PixelPatches
from noisy_det.plugins.detection.retraining import DetectorRecipe
from noisy_det.utils.errors import UsageError


def retrain(directory):
    image = ImageBoxes.from_rows("a", (48, 48), [((4, 4, 30, 30), 0, False)])._replace(pixels=np.ones((48, 48, 3)))
    recipe = DetectorRecipe("demo/uncorrected", ["train_cfg.max_epochs=1"], 1, 48, PixelPatches(), 0)
    recipe.run(directory, ["a"], [(image, EditedBoxes(image.boxes, image.labels, [0]))])


def link_outputs(create_link, original, paths):
    original.write_text("original")
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        create_link(original, path)


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_train_replaces_linked_files(scenes, tmp_path, create_link):
    names = "dual_head.py", "epoch_1.pth", "last_checkpoint", "best_pascal_voc_mAP_epoch_1.pth"
    outputs = [tmp_path / "run" / name for name in names]
    link_outputs(create_link, tmp_path / "original", outputs)
    options = [*get_demo_options(scenes, tmp_path / "run"), "default_hooks.checkpoint.save_best=pascal_voc/mAP"]
    main(["train", "demo/dual_head", "--cfg-options", *options])
    assert (tmp_path / "original").read_bytes() == b"original"
    assert all(path.read_bytes() != b"original" for path in outputs)


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_retraining_replaces_linked_files(tmp_path, create_link):
    outputs = [tmp_path / "model" / name for name in ("images/0.png", "config.py", "training/uncorrected.py")]
    link_outputs(create_link, tmp_path / "original", outputs)
    retrain(tmp_path / "model")
    assert (tmp_path / "original").read_bytes() == b"original"
    assert all(path.read_bytes() != b"original" for path in outputs)


@pytest.mark.parametrize("name", ["images", "training"])
def test_retraining_rejects_linked_directory(tmp_path, name):
    (tmp_path / "outside").mkdir()
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / name).symlink_to(tmp_path / "outside")
    with pytest.raises(UsageError, match="is a symbolic link"):
        retrain(tmp_path / "model")
    assert not any((tmp_path / "outside").iterdir())
