import json

import pandas
import pytest
from layouts import (
    Scene,
    get_defect_locations,
    make_coco_json,
    make_identity_edits,
    make_voc_xml,
    write_image,
    write_text,
)

from noisy_det import Dataset, check, load
from noisy_det.api.held_out import get_split_levels
from noisy_det.data.splits import get_split_role

NAMES = ("a.png", "b.png", "c.png")


def list_chosen(dataset):
    return [image.file.name for image in dataset.images]


def write_table(root, paths, **columns):
    table = pandas.DataFrame(
        {"path": [str(write_image(root / path)) for path in paths], "label": ["cat", "dog", "cat"]}
    )
    table.assign(**columns).to_csv(root / "labels.csv", index=False)
    return root / "labels.csv"


@pytest.mark.parametrize(
    ("role", "names"),
    [
        ("train", "Training train2017 obj_train_data TrainImages trn"),
        ("val", "valid dev Evaluation minival"),
        ("test", "holdout held-out PublicTest testA test-dev2017"),
        ("", "contest interval latest testament trainer TestTube"),
    ],
)
def test_split_roles(role, names):
    assert {get_split_role(name) for name in names.split()} == {role}


@pytest.mark.parametrize(
    "columns",
    [
        dict(dataset=["train", "train", "test"]),
        dict(Usage=["Training", "Training", "PublicTest"]),
        dict(is_valid=[False, False, True]),
        dict(isTest=["no", "no", "yes"]),
        dict(is_training_image=[1, 1, 0]),
        dict(train=[1, 1, 0], val=[0, 0, 1]),
        dict(partition=[0, 0, 2]),
        dict(split=[1, 1, 0]),
        dict(split=[True, True, False]),
        dict(subset=["indoor", "outdoor", "indoor"], phase=["train", "train", "holdout"]),
    ],
)
def test_split_columns_hold_out_rows(columns, tmp_path):
    path = write_table(tmp_path, NAMES, **columns)
    for dataset in (load(path), Dataset.from_pandas(pandas.read_csv(path))):
        assert list_chosen(dataset) == ["a.png", "b.png"]
        assert get_split_levels(dataset.with_others())[2] > 0


@pytest.mark.parametrize(
    "paths",
    [
        "train/a.png train/b.png test/c.png",
        "cat/train/a.png dog/train/b.png cat/val/c.png",
        "images/a.png images/b.png test_images/c.png",
        "train_a.png train_b.png test_c.png",
    ],
)
def test_paths_hold_out_rows(paths, tmp_path):
    path = write_table(tmp_path, paths.split())
    for dataset in (load(path), Dataset.from_pandas(pandas.read_csv(path))):
        assert [image.file for image in dataset.others] == [tmp_path / paths.split()[2]]


@pytest.mark.parametrize(
    ("paths", "columns"),
    [
        ("a.png b.png test.png", {}),
        ("test/a.png test/b.png test/c.png", {}),
        ("test_tube/a.png dog/b.png test_tube/c.png", dict(label=["test_tube", "dog", "test_tube"])),
        ("train/a.png train/b.png test/c.png", dict(split=["train"] * 3)),
        ("a.png b.png c.png", dict(fold=[0, 1, 2])),
        ("a.png b.png c.png", dict(valid=[True, True, False])),
    ],
)
def test_no_split_is_invented(paths, columns, tmp_path):
    assert len(load(write_table(tmp_path, paths.split(), **columns))) == 3


def test_coded_split_is_selected_by_code(tmp_path):
    path = write_table(tmp_path, NAMES, partition=[0, 1, 2])
    assert list_chosen(load(path)) == ["a.png"]
    assert list_chosen(load(path, split="2")) == list_chosen(load(path, split="test")) == ["c.png"]
    assert "0 as train, 1 as val, 2 as test" in check(path).notes[0]


@pytest.mark.parametrize("list_file", ["test.txt", "splits/val_list.txt"])
@pytest.mark.parametrize("format_name", ["coco", "voc"])
def test_list_files_hold_out_images(format_name, list_file, tmp_path):
    scenes = [Scene("", name, [[10, 10, 50, 50, 0]]) for name in "abc"]
    for scene in scenes:
        write_image(tmp_path / f"images/{scene.name}.jpg")
        write_text(tmp_path / f"annotations/{scene.name}.xml", make_voc_xml(scene))
    write_text(tmp_path / "all.json", json.dumps(make_coco_json(scenes)))
    write_text(tmp_path / list_file, "images\\b.jpg\r\n")
    assert list_chosen(load(tmp_path, format=format_name)) == ["a.jpg", "c.jpg"]


def test_moved_image_stays_in_its_split_list(tmp_path):
    for name in ("cat/1.png", "cat/2.png", "cat/4.png", "dog/1.png", "dog/3.png"):
        write_image(tmp_path / "input" / name)
    write_text(tmp_path / "input/meta/train.txt", "cat/1 0\ncat/2 0\ndog/1 1\n")
    write_text(tmp_path / "input/meta/test.txt", "cat/4 0\ndog/3 1\n")
    dataset = load(tmp_path / "input")
    edits = make_identity_edits(dataset)
    edits[0].labels[0] = 1
    dataset.write(tmp_path / "output", edits, removed=[1])
    assert (tmp_path / "output/meta/train.txt").read_text() == "dog/cat_1 1\ndog/1 1\n"
    assert list_chosen(load(tmp_path / "output")) == ["cat_1.png", "1.png"]


def test_listed_overlap_is_held_out(tmp_path):
    for name in "abc":
        write_image(tmp_path / f"images/{name}.png")
        write_text(tmp_path / f"labels/{name}.txt", "0 0.5 0.5 0.5 0.5\n")
    write_text(tmp_path / "train.txt", "./images/a.png\n./images/b.png\n")
    write_text(tmp_path / "val.txt", "./images/b.png\n./images/c.png\n")
    assert get_defect_locations(tmp_path) == {
        "image in two splits": f"{tmp_path}/images/b.png is in train and in val\n"
    }
    assert list_chosen(load(tmp_path)) == list_chosen(load(tmp_path, split="train")) == ["a.png"]


def test_repeated_row_overlap_is_held_out(tmp_path):
    path = write_table(tmp_path, ["a.png", "b.png", "b.png"], split=["train", "train", "test"])
    assert "b.png" in get_defect_locations(path)["image in two splits"]
    assert list_chosen(load(path)) == ["a.png"]
