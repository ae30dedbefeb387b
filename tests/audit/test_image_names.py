import pytest
from reviews import CAT, LEFT, build_class_directories, read_table

from noisy_det.audit.audit import Audit
from noisy_det.audit.findings import Finding
from noisy_det.audit.image_names import shorten_names
from noisy_det.data import load
from noisy_det.data.results.estimates import Estimates

HASH = "0123456789abcdef" * 2


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (f"train/IMG_1_JPG.rf.{HASH}.jpg", "train/IMG_1.JPG"),
        (f"a_png_jpg.rf.{HASH}.jpg", "a_png.jpg"),
        (f"a_png.rf.{HASH}_jpg.rf.{HASH}.jpg", "a.png"),
        ("upload/3/0a1b2c3d-street.jpg", "upload/3/street.jpg"),
        ("20240131-street.jpg", "20240131-street.jpg"),
        ("0a1b2c3d-day/street.jpg", "0a1b2c3d-day/street.jpg"),
        ("550e8400-e29b-41d4-a716-446655440000.jpg", "550e8400-e29b-41d4-a716-446655440000.jpg"),
    ],
)
def test_shorten_names(name, expected):
    assert shorten_names([name]) == [expected]


@pytest.mark.parametrize("split", ["train", "val", "all"])
def test_path_column_is_relative_to_data_set_in_every_split(tmp_path, out, split):
    for name in ("train", "val"):
        build_class_directories(tmp_path / "in" / name)
    dataset = load(tmp_path / "in", split).with_others()
    findings = [Finding("wrong class", index, 0, 0.5, LEFT, CAT, False) for index in range(len(dataset))]
    Audit(dataset, Estimates.unjudged(dataset.images), findings).write(out)
    paths = [tmp_path / "in" / row["path"] for row in read_table(out / "findings.csv")]
    assert paths == [image.file for image in dataset.images]
