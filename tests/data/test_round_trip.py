"""Invariants of every format, on seeded random data sets."""

import shutil

import numpy as np
import pytest
from layouts import (
    BOXES,
    CLASSES,
    LAYOUTS,
    build_layout,
    make_identity_edits,
    make_random_box,
    read_tree,
    select_split,
    write_text,
)

from noisy_det import check, load
from noisy_det.data.records import EditedBoxes

every_layout = pytest.mark.parametrize("layout", LAYOUTS)
WITH_BOXES = [layout.__name__ for layout in BOXES]


def make_random_edits(dataset, rng):
    edits = make_identity_edits(dataset)
    for index in rng.permutation(len(edits))[:4]:
        boxes, labels, source, _ = edits[index]
        labels[0] = rng.integers(3)
        if dataset.task == "detection":
            boxes[-1] = make_random_box(rng)
            kept = rng.random(len(labels)) < 0.6
            added_count = rng.integers(3)
            boxes = np.vstack([boxes[kept], *(make_random_box(rng) for _ in range(added_count))])
            edits[index] = EditedBoxes(
                boxes,
                np.append(labels[kept], rng.integers(3, size=added_count)),
                np.append(source[kept], np.full(added_count, -1)),
            )
    return edits


def get_annotations(dataset, annotations=None):
    """Each image's annotations, by its bytes, since an image in a class directory moves."""
    return {
        image.file.read_bytes(): [
            [*box, dataset.classes[label]] for box, label in zip(rows.boxes.round(2).tolist(), rows.labels, strict=True)
        ]
        for image, rows in zip(dataset.images, annotations or dataset.images, strict=True)
    }


@every_layout
def test_layout_is_read_completely(layout, tmp_path):
    entry_path, scenes = build_layout(layout, tmp_path)
    for path in {entry_path, tmp_path}:
        for split in ("train", "val"):
            actual = list(get_annotations(load(path, None if split == "train" else split)).values())
            expected = [[[*box[:4], CLASSES[box[4]]] for box in scene.boxes] for scene in select_split(scenes, split)]
            if layout not in WITH_BOXES:
                expected = [[[0, 0, 1, 1, boxes[0][4]]] for boxes in expected]
            assert sorted(actual) == sorted(expected)
        assert check(path).defects == [] and len(load(path, "all")) == 9


@every_layout
def test_unedited_copy_equals_input_and_shares_no_file(layout, tmp_path):
    dataset = load(build_layout(layout, tmp_path / "in")[0])
    dataset.write(tmp_path / "out", make_identity_edits(dataset))
    assert read_tree(tmp_path / "out") == read_tree(tmp_path / "in")
    assert {file.stat().st_nlink for file in (tmp_path / "out").rglob("*") if file.is_file()} == {1}


@every_layout
@pytest.mark.parametrize("seed", range(4))
def test_copy_contains_exactly_the_edits(layout, seed, tmp_path):
    dataset = load(build_layout(layout, tmp_path / "in", seed)[0])
    before = read_tree(tmp_path / "in")
    edits = make_random_edits(dataset, np.random.default_rng(seed))
    written = dataset.write(tmp_path / "out", edits).path
    assert get_annotations(load(written)) == get_annotations(dataset, edits)
    assert get_annotations(load(written, "val")) == get_annotations(load(dataset.source.data, "val"))
    assert read_tree(tmp_path / "in") == before and check(written).defects == []
    differing = {name for name, content in read_tree(tmp_path / "out").items() if before.get(name) != content}
    assert not [name for name in differing if "val" in name or name.startswith(("README", "notes", "data.yaml"))]


@every_layout
def test_update_does_not_copy_images_again(layout, tmp_path):
    dataset = load(build_layout(layout, tmp_path / "in")[0])
    rng = np.random.default_rng(1)
    out = tmp_path / "out"
    dataset.write(out, make_random_edits(dataset, rng))
    inodes = {file.stat().st_ino for file in out.rglob("*.jpg")}
    (out / "README.txt").write_text("Mine")
    written = dataset.write(out, make_identity_edits(dataset), earlier=tmp_path / "earlier")
    assert (
        read_tree(out) == read_tree(tmp_path / "in") and {file.stat().st_ino for file in out.rglob("*.jpg")} == inodes
    )
    assert (tmp_path / "earlier/README.txt").read_text() == "Mine" and "README.txt" in map(str, written.displaced)


@every_layout
def test_removed_image_is_absent_from_copy(layout, tmp_path):
    dataset = load(build_layout(layout, tmp_path / "in")[0]).with_others()
    written = dataset.write(tmp_path / "out", make_identity_edits(dataset), removed=[1, 7]).path
    assert {*get_annotations(dataset)} - {*get_annotations(load(written, "all"))} == {
        dataset.images[index].file.read_bytes() for index in (1, 7)
    }
    assert check(written).defects == []


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "folders"])
def test_copy_includes_external_images(layout, tmp_path):
    root = tmp_path / "in"
    image_directory = tmp_path / "pool"
    entry_path = build_layout(layout, root)[0]
    expected = get_annotations(load(entry_path, "all"))
    for file in root.rglob("*.jpg"):
        parts = [part for part in file.relative_to(root).parts if part not in ("images", "JPEGImages")]
        image_directory.joinpath(*parts).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, image_directory.joinpath(*parts))
    dataset = load(entry_path, "all", images=image_directory)
    assert get_annotations(dataset) == expected
    assert get_annotations(load(dataset.write(tmp_path / "out", make_identity_edits(dataset)).path, "all")) == expected


def test_update_preserves_git_directory(tmp_path):
    write_text(build_layout("voc", tmp_path / "in")[0] / ".git/HEAD", "old")
    dataset = load(tmp_path / "in")
    dataset.write(tmp_path / "out", make_identity_edits(dataset))
    assert (tmp_path / "out/.git/HEAD").read_text() == "old"
    git_files = [write_text(tmp_path / "out/.git" / name, "new") for name in ("HEAD", "objects/1")]
    assert not dataset.write(tmp_path / "out", make_identity_edits(dataset), earlier=tmp_path / "earlier").displaced
    assert [file.read_text() for file in git_files] == ["new", "new"]


def test_link_option_links_only_images(tmp_path):
    dataset = load(build_layout("voc", tmp_path / "in")[0])
    dataset.write(tmp_path / "out", make_identity_edits(dataset), link=True)
    linked = {file.suffix for file in (tmp_path / "out").rglob("*") if file.is_file() and file.stat().st_nlink > 1}
    assert linked == {".jpg"}
