import shutil

import numpy as np
import pytest
import yaml
from layouts import (
    append_box,
    build_layout,
    get_defect_locations,
    make_identity_edits,
    read_tree,
    replace_in_file,
    write_image,
    write_text,
)
from PIL import Image

from noisy_det import load
from noisy_det.utils.errors import UsageError

ROW = "0 0.5 0.5 0.5 0.5\n"


def write_files(root, files):
    for name, content in files.items():
        write_image(root / name) if content is None else write_text(root / name, content)
    return root


def make_file_pair(images, labels, row=ROW):
    return {f"{images}/a.jpg": None, f"{labels}/a.txt": row}


@pytest.mark.parametrize(
    "files",
    [
        make_file_pair("images", "labels") | {"data.yaml": "nc: 1\nnames: [cat]"},
        make_file_pair("images/train", "labels/train") | {"data.yaml": "train: images/train\nnc: 1"},
        make_file_pair("Images", "Labels") | {"data.yaml": "train: Images\nnames: [cat]"},
        make_file_pair("train/images", "train/labels") | {"data.yaml": "train: ../train/images\nnames: [cat]"},
        make_file_pair("images/train", "labels/train") | {"d.yml": "train: /Users/x/set/images/train\nnames: {0: cat}"},
        make_file_pair("images/train", "labels/train")
        | {"data.yaml": "path: C:\\set\ntrain: images\\train\nnames: [cat]"},
        make_file_pair("images/x/images", "images/x/labels") | {"data.yaml": "train: images/x/images\nnames: [cat]"},
        make_file_pair("images/train", "labels/train")
        | {"data.yaml": "train: t.txt\nnames: [cat]", "t.txt": "data/images/train/a.jpg\r\n"},
        make_file_pair(".", ".") | {"classes.txt": "cat\n", "README.txt": "My data", "config.yaml": "epochs: 3"},
        make_file_pair("train", "train") | {"train/_darknet.labels": "cat"},
        make_file_pair("JPEGImages", "labels") | {"voc.names": "cat", "2007_train.txt": "/parent/x/JPEGImages/a.jpg"},
        make_file_pair("images", "labels"),
        make_file_pair("images", "labels", "# mine\r\n0\t0.5 .5 5e-1 0.5 17\r\n"),
    ],
)
def test_directory_layouts(files, tmp_path):
    dataset = load(write_files(tmp_path / "in", files))
    assert [image.boxes.tolist() for image in dataset.images] == [[[50, 25, 150, 75]]] and not get_defect_locations(
        tmp_path / "in"
    )
    dataset.write(tmp_path / "out", make_identity_edits(dataset))
    assert read_tree(tmp_path / "out") == read_tree(tmp_path / "in")


def test_class_names_keep_their_spelling(tmp_path):
    write_files(tmp_path, make_file_pair("images", "labels") | {"data.yaml": "names: [on, no, 010, 1.10, 12:30, null]"})
    assert load(tmp_path).classes == ["on", "no", "010", "1.10", "12:30", "null"]


def test_edit_changes_only_edited_fields(tmp_path):
    rows = "\ufeff0  0.5 0.5 0.25000001 0.5 7\r\n\r\n1 0.1 0.1 0.3 0.1 0.2 0.4"
    dataset = load(write_files(tmp_path / "in", make_file_pair("images", "labels", rows) | {"images/empty.jpg": None}))
    edits = [append_box(edit, [0, 0, 100, 25], 1) for edit in make_identity_edits(dataset)]
    edits[0].labels[0] = 1
    dataset.write(tmp_path / "out", edits)
    new = "1 0.250000 0.125000 0.500000 0.250000"
    labels = read_tree(tmp_path / "out/labels")
    assert labels == {"a.txt": f"{rows.replace('0 ', '1 ', 1)}\r\n{new}\r\n".encode(), "empty.txt": f"{new}\n".encode()}


@pytest.mark.parametrize("row", ["3 0.5 0.5 0.1 0.1", "0 50 50 10 10", "0 0,5 0,5 0,1 0,1", "0 0.5", "0 nan 1 1 1"])
def test_invalid_row_is_reported_and_kept(row, tmp_path):
    root = write_files(tmp_path / "in", make_file_pair("images", "labels", f"{row}\n{ROW}") | {"classes.txt": "a\nb"})
    (image,) = (dataset := load(root)).images
    assert (
        "a.txt, line 1" in get_defect_locations(root)["unreadable annotation"]
        and image.locked
        and image.get_annotation_id(0) == "2"
    )
    edits = make_identity_edits(dataset)
    edits[0].labels[0] = 1
    assert dataset.get_patched_files(edits).popitem()[1].decode() == f"{row}\n1{ROW[1:]}"


def test_file_defects(tmp_path):
    build_layout("ultralytics", tmp_path)
    replace_in_file(tmp_path / "data.yaml", "val:", "test: images/test\nvalidation:")
    write_files(
        tmp_path,
        make_file_pair("images/more", "labels/more") | {"labels/train/lost.txt": ROW, "images/train/im 0.png": None},
    )
    shutil.rmtree(tmp_path / "labels/val")
    expected = {
        "split not found": "test",
        "split with no labels": "validation",
        "label file that no image uses": "more/a.txt",
        "image not read": "more/a.jpg",
        "missing image": "lost.txt",
        "label file that two images share": "im 0.txt",
    }
    reported = get_defect_locations(tmp_path)
    assert reported.keys() == expected.keys() and all(location in reported[kind] for kind, location in expected.items())


@pytest.mark.parametrize(
    "settings",
    [
        "path: {root}  # here\ntrain: images/train\nval: [images/val]\n",
        "path: set\ntrain: images/train\nval: [images/val]\n",
        "train: {root}/images/train\nval:\n  - {root}/images/val\n",
    ],
)
@pytest.mark.parametrize("parent", ["set", "project"])
def test_copied_settings_point_into_copy(settings, parent, tmp_path):
    build_layout("ultralytics", tmp_path / "set")[0].unlink()
    named = write_text(
        tmp_path / parent / "my.yaml", "# Ours\n" + settings.format(root=tmp_path / "set") + "names: [a, no, c]\n"
    )
    dataset = load(named)
    written = dataset.write(tmp_path / "out", make_identity_edits(dataset)).path
    values = yaml.safe_load(written.read_text())
    assert "path" not in values and written.read_text().startswith("# Ours") and "[a, no, c]" in written.read_text()
    for entry, count in ((values["train"], 6), (values["val"][0], 3)):
        directory = (written.parent / entry).resolve()
        assert directory.is_relative_to(tmp_path / "out") and len(list(directory.iterdir())) == count


def test_copied_list_file_is_relative(tmp_path):
    root = write_files(
        tmp_path / "in", make_file_pair("images", "labels") | {"train.txt": f"{tmp_path}/in/images/a.jpg\n"}
    )
    dataset = load(root)
    dataset.write(tmp_path / "out", make_identity_edits(dataset))
    assert (tmp_path / "out/train.txt").read_text() == "./images/a.jpg\n"


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_exif_orientation_is_applied(suffix, tmp_path):
    (tags := Image.Exif())[0x0112] = 6
    write_image(write_files(tmp_path, {"a.txt": ROW}) / f"a.{suffix}", exif=tags)
    (image,) = load(tmp_path).images
    assert (
        image.size == (100, 200)
        and np.shape(image.read_pixels()) == (200, 100, 3)
        and not get_defect_locations(tmp_path)
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data.yaml": "names: [a]", "classes.txt": "b"}, "list different classes"),
        ({"data.yaml": "train: ["}, "as YOLO settings"),
        ({"data.yaml": "[" * 5000}, "nested too deeply"),
        ({"data.yaml": "train: images"}, "'names' is missing"),
        ({"a.yaml": "names: [a]", "b.yaml": "names: [b]"}, "Name the one to use"),
    ],
)
def test_invalid_settings_are_refused(files, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        load(write_files(tmp_path, make_file_pair("images", "labels") | files))
