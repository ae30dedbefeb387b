from pathlib import Path

import numpy as np
import pytest
import yaml
from layouts import append_box, get_defect_locations, make_identity_edits, write_image, write_text

from noisy_det import check, load
from noisy_det.data.masks.encoding import Region

BOX_ROW = "0 0.5 0.5 0.5 0.5\n"
ORIENTED_ROW = "0 0.2 0.1 0.4 0.3 0.3 0.4 0.1 0.2\n"
POLYGON_ROW = "0 0.5 0.5 0.8 0.5 0.8 0.8 0.65 0.8 0.5 0.8\n"


def write_export(root, rows, class_file="data.yaml", classes="names: [cat, dog]", stem="a"):
    write_image(root / f"images/{stem}.jpg")
    write_text(root / f"labels/{stem}.txt", rows)
    write_text(root / class_file, classes)
    return root


def count_fields(dataset, edit):
    return [len(line.split()) for line in dataset.get_patched_files([edit])[Path("labels/a.txt")].splitlines()]


@pytest.mark.parametrize(
    ("row", "settings", "box", "score"),
    [
        ("0 0.1 0.1 0.3 0.1 0.2 0.4", "", [20, 10, 60, 40], None),
        ("0 0.1 0.1 0.3 0.1 0.2 0.4 12", "", [20, 10, 60, 40], None),
        ("0 0.1 0.1 0.3 0.1 0.2 0.4 0.75", "", [20, 10, 60, 40], 0.75),
        ("0 0.5 0.5 0.55 0.5 0.55 0.55 0.5 0.55", "", [100, 50, 110, 55], None),
        ("0 0.5 0.5 0.2 0.2 0.45 0.45 0.55 0.55", "", [80, 40, 120, 60], None),
        ("0 0.5 0.5 0.2 0.2 0.45 0.45 2 0 0 0", "", [80, 40, 120, 60], None),
        ("0 0.5 0.5 0.2 0.2 0.1 0.1 0.9 0.9", "kpt_shape: [2, 2]\nnames: [a]", [80, 40, 120, 60], None),
    ],
)
def test_long_row_geometry(row, settings, box, score, tmp_path):
    (image,) = load(write_export(tmp_path, row, "data.yaml" if settings else "README", settings)).images
    assert image.boxes[0] == pytest.approx(box)
    assert image.masked == [0]
    assert image.scores is None if score is None else image.scores.tolist() == [score]


@pytest.mark.parametrize(("suffix", "scores"), [("0.75", [0.75]), ("0.75 9", [0.75]), ("9", None), ("1", None)])
def test_box_row_score_and_track_id(suffix, scores, tmp_path):
    (image,) = load(write_export(tmp_path, f"0 0.5 0.5 0.5 0.5 {suffix}")).images
    assert image.boxes.tolist() == [[50, 25, 150, 75]]
    assert (image.scores if image.scores is None else image.scores.tolist()) == scores


@pytest.mark.parametrize("other_row", ["0 0.2 0.1 0.4 0.3 0.3 0.4\n", POLYGON_ROW])
def test_outlier_row_keeps_oriented_layout(other_row, tmp_path):
    write_export(tmp_path, other_row, stem="b")
    assert not load(write_export(tmp_path, ORIENTED_ROW * 9)).images[0].masks


def test_quadrilateral_among_polygons_is_mask(tmp_path):
    assert list(load(write_export(tmp_path, ORIENTED_ROW + POLYGON_ROW)).images[0].masks) == [0, 1]


def test_format_overrides_inferred_geometry(tmp_path):
    write_export(tmp_path, "0 0.5 0.5 0.2 0.2 0.45 0.45 0.55 0.55", "classes.txt", "cat")
    assert "--format yolo-seg" in repr(check(tmp_path))
    assert load(tmp_path, format="yolo-seg").images[0].boxes[0] == pytest.approx([40, 20, 110, 55])


def test_oriented_rows_keep_nine_fields(tmp_path):
    dataset = load(write_export(tmp_path, ORIENTED_ROW))
    (image,) = dataset.images
    assert image.boxes[0] == pytest.approx([20, 10, 80, 40])
    assert image.masked == [0]
    assert not image.masks
    edit = append_box(append_box(make_identity_edits(dataset)[0], [100, 50, 150, 90], 0), [5, 5, 9, 9], 1)
    mask = Region.from_pixels(np.tri(60, dtype=bool)).encode_rle(image.size)
    assert count_fields(dataset, edit._replace(masks={2: mask})) == [9, 9, 9]
    assert load(tmp_path, format="yolo-seg").images[0].masks


@pytest.mark.parametrize(
    ("row", "settings", "field_count"),
    [
        (POLYGON_ROW, "", 9),
        ("0 0.5 0.5 0.2 0.2 0.45 0.45 2 0 0 0\n", "kpt_shape: [2, 3]", 11),
        ("0 0.5 0.5 0.2 0.2 0.75\n", "", 6),
    ],
)
def test_added_row_matches_file_layout(row, settings, field_count, tmp_path):
    dataset = load(write_export(tmp_path, row, classes=f"names: [cat]\n{settings}"))
    assert count_fields(dataset, append_box(make_identity_edits(dataset)[0], [10, 10, 30, 30], 0))[1] == field_count


def test_mixed_rows_defect(tmp_path):
    write_export(tmp_path, BOX_ROW, stem="b")
    expected = {"box and polygon rows in one file": f"{tmp_path}/labels/a.txt\n"}
    assert get_defect_locations(write_export(tmp_path, BOX_ROW + POLYGON_ROW)) == expected


def test_class_minus_one_is_ignored_region(tmp_path):
    (image,) = load(write_export(tmp_path, BOX_ROW + "-1 0.1 0.1 0.1 0.1\n")).images
    assert len(image.labels) == len(image.ignored_regions) == 1


@pytest.mark.parametrize(
    ("class_file", "template", "separator"),
    [
        ("classes.txt", "{}\n", "\n"),
        ("labels/classes.txt", "{}", "\n"),
        ("data.yaml", "nc: 2\nnames: [{}]\n", ", "),
        ("data.yaml", "names:\n- {}\nnc: 2\n", "\n- "),
        ("data.yaml", "names:\n  0: {}\nnc: 2\n", "\n  1: "),
    ],
)
def test_merged_exports_use_their_class_lists(class_file, template, separator, tmp_path):
    root = tmp_path / "input"
    write_export(root / "first", BOX_ROW, class_file, template.format(separator.join(["cat", "dog"])))
    write_export(root / "second", "1" + BOX_ROW[1:], class_file, template.format(separator.join(["bird", "cat"])))
    dataset = load(root)
    assert dataset.classes == ["cat", "dog", "bird"]
    assert [image.labels.tolist() for image in dataset.images] == [[0], [0]]
    edits = make_identity_edits(dataset)
    edits[0].labels[0] = dataset.classes.index("dog")
    edits[1].labels[0] = dataset.classes.index("dog")
    dataset.write(tmp_path / "output", edits)
    for name, classes in (("first", ["cat", "dog"]), ("second", ["bird", "cat", "dog"])):
        export = load(tmp_path / "output" / name)
        assert export.classes == classes
        assert classes[export.images[0].labels[0]] == "dog"
    if class_file == "data.yaml":
        assert yaml.safe_load((tmp_path / "output/second/data.yaml").read_text())["nc"] == 3
