"""Each common config error gives a one-line message before the first training step."""

import json
import resource
import shutil
import sys
from types import SimpleNamespace

import pytest
from helpers import get_demo_options

from noisy_det.cli import main
from noisy_det.plugins import stacks
from noisy_det.plugins.detection import weights
from noisy_det.utils.errors import UsageError

DATASET = "train_dataloader.dataset"
HUB = ["model.backbone.init_cfg.type=Pretrained", "model.backbone.init_cfg.checkpoint=hf-hub://timm/resnet18.tv_in1k"]


def get_exit_message(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    assert "\n" not in exit_info.value.code
    return exit_info.value.code


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["data_root=nowhere"], "Data not found: nowhere/train.json"),
        (["val_dataloader.dataset.ann_file=holiday.json"], "holiday.json. Check data_root"),
        ([f"{DATASET}.data_prefix.img=photos"], "photos/train0000.png. Check data_root and data_prefix"),
        ([f"{DATASET}.metainfo.classes=[a,b,c,d,e,f]"], "No annotation has one of the data set's classes (a, b, c,"),
        ([f"{DATASET}.metainfo.classes=[a,b,c,d,e,f]", f"{DATASET}.filter_cfg.filter_empty_gt=True"], "(a, b, c,"),
        (["model.roi_head.bbox_head.num_classes=80"], "num_classes=80, but the training data has 6 classes"),
        (["label_nosie=0.2"], "Did you mean 'label_noise'?"),
        (["model.test_cfg.rcnn.score_thrs=0.2"], "Did you mean 'score_thr'?"),
        (["custom_hooks.1.temprature=1"], "custom_hooks.1.temprature is not a valid setting"),
        (["train_cfg.max_epoch=1"], "max_epoch"),
        (["custom_hooks.2.warmup=0"], "not an index of a list of length 2"),
        (["box_noise=40"], "such as 0.4 for 40%"),
        (HUB, "Cannot download hf-hub://timm/resnet18.tv_in1k"),
    ],
)
def test_detection_config_error_is_reported(scenes, tmp_path, monkeypatch, options, message):
    def raise_connection_error(*args):
        raise ConnectionError

    monkeypatch.setattr(weights, "hf_hub_download", raise_connection_error)
    assert message in get_exit_message(
        "train", "demo/dual_head", "--cfg-options", *get_demo_options(scenes, tmp_path), *options
    )
    assert not list(tmp_path.glob("*.pth"))


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("data_root=nowhere", "Set data_root"),
        ("noise.rate=40", "from 0 to 1"),
        ("noise.trustd=0.1", "Did you mean 'trusted'?"),
        ("model.num_classes=5", "num_classes=5, but the training data has 10"),
    ],
)
def test_classification_config_error_is_reported(digits, tmp_path, option, message):
    options = f"data_root={digits / 'mnist'}", option
    assert message in get_exit_message("train", "plc/mnist_idn40", "--work-dir", tmp_path, "--cfg-options", *options)


def test_truncated_archive_is_reported(digits, tmp_path):
    images = shutil.copytree(digits / "mnist", tmp_path / "mnist") / "train-images-idx3-ubyte.gz"
    images.write_bytes(images.read_bytes()[:999])
    options = "--work-dir", tmp_path, "--cfg-options", f"data_root={images.parent}"
    assert f"Cannot read {images}" in get_exit_message("train", "plc/mnist_idn40", *options)


def test_conflicting_packages_are_reported(tmp_path, monkeypatch):
    for name in ("mmcv", "onedl_mmcv"):
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
    stacks.check_one_stack()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match="mmcv and onedl-mmcv are both installed"):
        stacks.check_one_stack()


@pytest.mark.parametrize("version", [(3, 14), (3, 15)])
def test_mmdet_install_hint_names_python_version(monkeypatch, version):
    monkeypatch.setattr(stacks, "sys", SimpleNamespace(version_info=version))
    assert ("Python 3.14 or older" in stacks.format_install_hint("mmdet")) == (version == (3, 15))


def test_missing_mmdet_is_reported(monkeypatch):
    monkeypatch.setitem(sys.modules, "mmdet", None)
    assert "mmdet is not installed" in get_exit_message("train", "demo/dual_head")


@pytest.fixture
def full_disk():
    """Return a function after which no file can grow past a size."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda size: resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_full_disk_preserves_last_checkpoint(scenes, tmp_path, full_disk):
    command = "train", "demo/dual_head", "--resume", "--cfg-options", "default_hooks.checkpoint.max_keep_ckpts=1"
    main([*command, *get_demo_options(scenes, tmp_path)])
    first = (tmp_path / "epoch_1.pth").read_bytes()
    full_disk(len(first) // 2)
    assert f"Cannot write {tmp_path / 'epoch_2.pth'}" in get_exit_message(
        *command, *get_demo_options(scenes, tmp_path, epochs=2)
    )
    assert [path.read_bytes() for path in tmp_path.glob("*.pth*")] == [first]


def test_full_disk_leaves_no_partial_output(scenes, tmp_path, full_disk):
    document = json.loads((scenes / "train.json").read_text()) | dict(info="x" * 2_000_000)
    (tmp_path / "given.json").write_text(json.dumps(document))
    full_disk(1_000_000)
    assert "File too large" in get_exit_message(
        "corrupt", tmp_path / "given.json", "--out", tmp_path / "out", "--missing", 0.1
    )
    assert [path.name for path in tmp_path.iterdir()] == ["given.json"]
