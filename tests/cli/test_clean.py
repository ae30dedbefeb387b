import json
import shutil

import pytest
import timm
import torch
from helpers import read_directory_tree
from PIL import Image
from safetensors.torch import load_file

from noisy_det import clean
from noisy_det.cli import main
from noisy_det.data import load
from noisy_det.demo.review import RESOLUTION, PixelPatches
from noisy_det.utils.errors import UsageError


@pytest.mark.slow
def test_clean_corrects_copy_and_keeps_input(noisy_scenes, tmp_path):
    root = shutil.copytree(noisy_scenes[0].parent, tmp_path / "in")
    document = json.loads((root / "noisy.json").read_text())
    last = document["annotations"][-1]
    document["annotations"] += [last | dict(id=9001), last | dict(id=9002, bbox=[4, 4, 0, 0])]
    (root / "noisy.json").write_text(json.dumps(document))
    (root / "images/clean0000.png").unlink()
    (root / "checked.csv").write_text("image\n" + "".join(f"clean{index:04}\n" for index in range(1, 20)))
    before = read_directory_tree(root)

    settings = dict(model=False, resolution=RESOLUTION, backbone=PixelPatches(), verified=[root / "checked.csv"])
    summary = clean(root / "noisy.json", tmp_path / "out", **settings)
    assert read_directory_tree(root) == before
    assert summary == json.loads((tmp_path / "out/summary.json").read_text())
    assert summary["defects"] == {"missing image": 1, "duplicate box": 1, "zero-area box": 1}
    assert summary["applied"]["wrong class"] > 30 and summary["not_judged"] > 0
    after = json.loads((tmp_path / "out/dataset/noisy.json").read_text())["annotations"]
    assert not {9001, 9002} & {entry["id"] for entry in after if entry["bbox"] in (last["bbox"], [4, 4, 0, 0])}
    fixed = [
        [entry for entry in annotations if entry["image_id"] <= 20] for annotations in (document["annotations"], after)
    ]
    assert fixed[0] == fixed[1]


def test_the_model_runs_on_images_and_an_interrupted_run_resumes(voc, vit_weights, tmp_path):
    out = tmp_path / "out"
    command = ["clean", str(voc / "VOC2007"), "--out", str(out), "--backbone", str(vit_weights), "--resolution", "70"]
    main([*command, "--no-model"])
    with pytest.raises(SystemExit, match="already exists"):
        main(command)
    main([*command, "--resume", "--cfg-options", "train_cfg.max_epochs=1"])
    model = [str(out / "model/config.py"), str(out / "model/model.pth")]
    main(
        ["annotate", *model, str(out / "dataset/JPEGImages"), "--out", str(tmp_path / "made.json"), "--score-thr", "0"]
    )
    assert load(tmp_path / "made.json").classes == load(out / "dataset").classes


@pytest.mark.parametrize(
    ("name", "message"), [("JPEGImages/1.jpg", "image has changed"), ("Annotations/1.xml", "other annotations")]
)
def test_a_run_does_not_resume_on_changed_data(voc, tmp_path, name, message):
    data = shutil.copytree(voc / "VOC2007", tmp_path / "in")
    settings = dict(model=False, backbone=PixelPatches(), resume=True)
    clean(data, tmp_path / "out", **settings)
    shutil.copy(data / name.replace("1", "2"), data / name)
    with pytest.raises(UsageError, match=message):
        clean(data, tmp_path / "out", **settings)


def test_class_directories_are_corrected_and_get_a_classifier(vit_weights, tmp_path):
    for index in range(90):
        true = index % 3
        directory = tmp_path / "in" / "rgb"[(true + (index < 12)) % 3]
        directory.mkdir(parents=True, exist_ok=True)
        colour = torch.randint(60, (3,)) + 180 * (torch.arange(3) == true)
        Image.new("RGB", (30, 30), tuple(colour.tolist())).save(directory / f"{'rgb'[true]}{index}.png")
    clean(tmp_path / "in", tmp_path / "out", backbone=vit_weights, resolution=56)
    files = list(read_directory_tree(tmp_path / "out/dataset"))
    assert len(files) == 90 and all(path.parent.name == path.name[0] for path in files)
    network = timm.create_model("vit_small_patch14_dinov2", num_classes=3)
    network.head.load_state_dict(load_file(tmp_path / "out/model/head.safetensors"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--threshold", "85"], "from 0 to 1"),
        (["--images", "."], "name their directory with --images"),
        (["--config", "nowhere.py"], "neither a file"),
        (["--split", "holiday"], "no split 'holiday'"),
    ],
)
def test_invalid_flags_fail_early(voc, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["clean", str(voc / "VOC2007"), "--out", str(tmp_path / "out"), *flags])
    assert not (tmp_path / "out").exists()
