"""What the columns and label values of a table mean, in files and in memory."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
from layouts import append_box, get_defect_locations, make_identity_edits, write_image, write_text

from noisy_det import Dataset, check, find, load, train
from noisy_det.data.formats.label_values import find_unlabelled_markers
from noisy_det.utils.errors import UsageError

OPEN_IMAGES_HEADER = "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsOccluded,IsGroupOf,XClick1X"


def write_table(root, *lines, name="table.csv"):
    for stem in "abcd":
        write_image(root / f"{stem}.png")
    return write_text(root / name, "\n".join(lines) + "\n")


def list_written_rows(dataset, edits):
    return dataset.get_patched_files(edits).popitem()[1].decode().splitlines()[1:]


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        ("label_notes", "blurred,checked,blurred,checked", "blurred"),
        ("label_2", "sofa,ball,sofa,ball", "sofa"),
        ("label_source", "web,shop,web,shop", "web"),
        ("original_label", "cat,dog,cat,dog", "cat"),
        ("category", "sofa,ball,,ball", "sofa"),
        ("class_id", "3,5,4,5", "3"),
        ("class_id", "3,5,3,5", "5"),
        ("target", "0,1,0,1", "1"),
        ("supercategory", "feline,canine,feline,canine", "canine"),
        ("is_cat", "1,0,1,0", "0"),
    ],
)
def test_relabel_changes_only_restating_columns(column, cells, expected, tmp_path):
    rows = map(",".join, zip(("a.png", "b.png", "c.png", "d.png"), ["cat", "dog"] * 2, cells.split(","), strict=True))
    dataset = load(write_table(tmp_path, f"path,label,{column}", *rows))
    edits = make_identity_edits(dataset)
    edits[0].labels[0] = 1
    assert list_written_rows(dataset, edits)[0] == f"a.png,dog,{expected}"


@pytest.mark.parametrize(
    ("columns", "cells", "expected"),
    [
        ("x_center,y_center,w,h", "20,25,20,30", "40,40,40,40"),
        ("width,height", "20,30", "40,40"),
        ("width,height", "200,100", "200,100"),
        ("bbox_w,bbox_h", "21,31", "41,41"),
        ("cx_norm,w_norm", "0.1,0.1", "0.2,0.2"),
        ("area,aspect_ratio", "600,0.67", "1600,1"),
        ("bbox", '"[10, 10, 20, 30]"', '"[20, 20, 40, 40]"'),
        ("area", "412", "412"),
        ("orig_xmin,head_x1", "10,10", "10,10"),
    ],
)
def test_move_changes_only_restating_columns(columns, cells, expected, tmp_path):
    dataset = load(write_table(tmp_path, f"path,label,xmin,ymin,xmax,ymax,{columns}", f"a.png,cat,10,10,30,40,{cells}"))
    assert dataset.images[0].size == (200, 100)
    edits = make_identity_edits(dataset)
    edits[0].boxes[0] = 20, 20, 60, 60
    assert list_written_rows(dataset, edits) == [f"a.png,cat,20,20,60,60,{expected}"]


@pytest.mark.parametrize(
    ("columns", "cells"),
    [
        ("col_x,row_y,width,height", "100,10,80,30"),
        ("Top Left X,Top Left Y,Box Width,Box Height", "100,10,80,30"),
        ("width,height,bbox.x,bbox.y,bbox.w,bbox.h", "200,100,100,10,80,30"),
        ("Width,Height,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2", "200,100,100,10,180,40"),
        ("min_x,min_y,max_x,max_y", "100,10,180,40"),
        ("x,y,w,h", "0.7,0.25,0.4,0.3"),
        ("x1,y1,x2,y2,x3,y3,x4,y4", "120,10,180,20,160,40,100,30"),
    ],
)
def test_box_column_names(columns, cells, tmp_path):
    path = write_table(tmp_path, f"path,label,{columns}", f"{tmp_path}/a.png,cat,{cells}")
    for dataset in (load(path), Dataset.from_pandas(pandas.read_csv(path))):
        assert dataset.images[0].boxes[0] == pytest.approx([100, 10, 180, 40])


def test_unnamed_box_columns_are_refused(tmp_path):
    with pytest.raises(UsageError, match="the columns p, q, r, s look like boxes"):
        load(write_table(tmp_path, "path,label,p,q,r,s", "a.png,cat,10,10,20,20", "a.png,dog,50,50,30,30"))


def test_added_row_is_complete(tmp_path):
    header = "id,path,label,x1,y1,x2,y2,camera,occluded,score,notes"
    dataset = load(write_table(tmp_path, header, "7,a.png,cat,10,10,30,40,left,True,0.5,blurred"))
    assert dataset.images[0].scores.tolist() == [0.5]
    rows = list_written_rows(dataset, [append_box(make_identity_edits(dataset)[0], [50, 50, 60, 60], 0)])
    assert rows[1] == "8,a.png,cat,50,50,60,60,left,False,1,"


def test_open_images_added_row_has_integer_flags(tmp_path):
    rows = "a,xclick,/m/1,1,0.1,0.3,0.1,0.3,0,0,0.2", "a,activemil,/m/1,1,0.5,0.8,0.5,0.8,1,1,-1"
    dataset = load(write_table(tmp_path, OPEN_IMAGES_HEADER, *rows))
    assert dataset.images[0].scores is None
    written = list_written_rows(dataset, [append_box(make_identity_edits(dataset)[0], [120, 10, 160, 30], 0)])
    assert written == [*rows, "a,xclick,/m/1,1,0.6,0.8,0.1,0.3,0,0,-1"]


@pytest.mark.parametrize("has_separate_file", [False, True])
def test_open_images_absence_excludes_class(has_separate_file, tmp_path):
    rows = ["a,xclick,/m/1,1,0.1,0.3,0.1,0.3,0,0,0.2", "b,xclick,/m/2,1,0.1,0.3,0.1,0.3,0,0,0.2"]
    if has_separate_file:
        verifications = ["a,verification,/m/2,0", *(f"{stem},verification,/m/3,1" for stem in "abcdabcd")]
        write_table(tmp_path, "ImageID,Source,LabelName,Confidence", *verifications, name="imagelabels.csv")
    else:
        rows.append("a,verification,/m/2,0,0,1,0,1,0,0,-1")
    dataset = load(write_table(tmp_path, OPEN_IMAGES_HEADER, *rows).parent)
    assert [(image.labels.tolist(), set(image.excluded_labels)) for image in dataset.images] == [
        ([0], {1}),
        ([1], set()),
    ]


def test_image_level_absence_is_no_label(tmp_path):
    dataset = load(write_table(tmp_path, "ImageID,LabelName,Confidence", "a,cat,1", "a,dog,0", "b,dog,1", "c,fox,0"))
    assert dataset.classes == ["cat", "dog"]
    assert [set(image.excluded_labels) for image in dataset.images] == [{1}, set()]


@pytest.mark.parametrize("cell", ["cat;dog", "dog|fox", '"cat, dog"', "\"['cat', 'fox']\""])
def test_label_list_is_no_class(cell, tmp_path):
    path = write_table(tmp_path, "path,label", "a.png,cat", "b.png,dog", f"c.png,{cell}", 'd.png,"tench, Tinca"')
    assert load(path).classes == ["cat", "dog", "tench, Tinca"]
    assert "several classes" in check(path).notes[0]


@pytest.mark.parametrize("rows", [["a.png,cat,sofa"], ["a.png,cat,", "a.png,dog,"], ["a.png,cat dog,"]])
def test_multi_label_image_is_locked(rows, tmp_path):
    dataset = load(write_table(tmp_path, "path,label,label_2", *rows, "b.png,cat,", "c.png,dog,dog"))
    assert [image.locked for image in dataset.images] == [True] * len(rows) + [False, False]


@pytest.mark.parametrize("last_comment", ["", '"dark, wet"', '"dark'])
def test_unclosed_quote_affects_one_row(last_comment, tmp_path):
    rows = ['a.png,10,10,30,30,cat,"blurred', "b.png,50,50,80,80,cat,", f"c.png,50,50,80,80,cat,{last_comment}"]
    dataset = load(path := write_table(tmp_path, "path,x1,y1,x2,y2,label,comment", *rows))
    assert [len(image.labels) for image in dataset.images] == [1, 1, 1]
    assert "row 2" in get_defect_locations(path)["unclosed quote"]
    edits = make_identity_edits(dataset)
    edits[1].boxes[0, 0] = 55
    assert list_written_rows(dataset, edits) == [rows[0], "b.png,55,50,80,80,cat,", rows[2]]


@pytest.mark.parametrize(
    ("labels", "markers"),
    [
        ("-1,0,1", "-1"),
        ("-1.0,0.0,1.0,nan", "-1.0,nan"),
        ("cat,dog,-100,None,NA,?,Unlabeled", "-100,None,NA,?,Unlabeled"),
        ("-1,+1", ""),
        ("-2,-1,0,1,2", ""),
        ("none,unknown,other,background", ""),
        ("None,Dent,Scratch", ""),
        ("NA,EU,AS", ""),
        ("a,b,?", ""),
    ],
)
def test_unlabelled_markers(labels, markers):
    assert find_unlabelled_markers(labels.split(",")) == set(filter(None, markers.split(",")))


@pytest.mark.parametrize("marker", ["-1", "", "NaN", "None"])
def test_unlabelled_row_is_kept(marker, tmp_path):
    path = write_table(tmp_path, "path,label", "a.png,0", f"b.png,{marker}", "c.png,1", "d.png,0")
    dataset = load(path)
    assert dataset.classes == ["0", "1"]
    assert not get_defect_locations(path)
    assert "Unlabelled images" in check(path).notes[0]
    edits = make_identity_edits(dataset)
    edits[1].labels[0] = 0
    assert list_written_rows(dataset, edits)[1:3] == [f"b.png,{marker}", "c.png,0"]


@pytest.mark.parametrize(("marker", "cell"), [(-1, "-1"), (None, ""), (np.nan, ""), (pandas.NA, "")])
@pytest.mark.parametrize("is_table", [False, True])
def test_unlabelled_row_in_memory_is_kept(is_table, marker, cell):
    labels = [0, marker, 1, 0]
    embeddings = np.arange(4)[:, None]
    if is_table:
        dataset = Dataset.from_pandas(pandas.DataFrame({"label": labels}), embeddings=embeddings)
    else:
        dataset = Dataset.from_arrays(None, labels, embeddings=embeddings)
    assert dataset.classes == ["0", "1"]
    assert [image.labels.tolist() for image in dataset.images] == [[0], [], [1], [0]]
    assert dataset.embeddings.ravel().tolist() == [0, 1, 2, 3]
    assert list_written_rows(dataset, make_identity_edits(dataset)) == ["0,0", f"1,{cell}", "2,1", "3,0"]


def test_edits_match_input_positions_with_unlabelled_rows(tmp_path):
    true_labels = np.arange(240) % 6
    embeddings = 4 * np.eye(16)[true_labels] + np.random.default_rng(0).normal(0, 0.3, (240, 16))
    labels = np.where(np.arange(240) % 7 == 0, -1, true_labels)
    flipped = [51, 62, 73, 95, 100, 156, 184, 200]
    labels[flipped] = (true_labels[flipped] + np.arange(8) % 5 + 1) % 6
    splits = np.where(np.arange(240) < 30, "val", "train")
    audit = find(Dataset.from_arrays(None, labels, embeddings=embeddings, splits=splits))
    edited = dict(zip(audit.dataset.indices, audit.edits(), strict=True))
    expected = [[] if label < 0 else [true_label] for label, true_label in zip(labels, true_labels, strict=True)]
    assert [edited[index].labels.tolist() for index in range(240)] == expected

    audit.write(tmp_path / "out")
    train(audit, tmp_path / "out/model", compare=True)
    written = pandas.read_csv(tmp_path / "out/dataset/labels.csv")
    assert written["label"].tolist() == np.where(labels < 0, -1, true_labels).tolist()
    assert audit.validation.images == (labels[:30] >= 0).sum()


def test_multi_hot_row_is_locked(tmp_path):
    path = write_table(tmp_path, "path,label,cat,dog", "a.png,cat,1,1", "b.png,dog,0,1", "c.png,cat,1,0")
    assert [image.locked for image in load(path).images] == [True, False, False]


def test_unlabelled_directory_is_no_class(tmp_path):
    for name in ("cat/1.png", "dog/2.png", "Unlabeled/3.png"):
        write_image(tmp_path / name)
    assert load(tmp_path).classes == ["cat", "dog"]
    assert not get_defect_locations(tmp_path)


def test_table_in_memory_equals_file(tmp_path):
    rows = [
        f"{tmp_path}/a.png,{cells}" for cells in ("cat,.1,.1,.3,.4,0,.5", "dog,.5,.5,.6,.6,1,.75", "-1,.7,.7,.8,.8,0,1")
    ]
    path = write_table(tmp_path, "path,label,xmin,ymin,xmax,ymax,difficult,score", *rows)
    in_memory = Dataset.from_pandas(pandas.read_csv(path))
    for (image,) in (load(path).images, in_memory.images):
        assert image.boxes == pytest.approx(np.array([[20, 10, 60, 40], [100, 50, 120, 60]]))
        assert image.is_ignored.tolist() == [False, True]
        assert image.scores.tolist() == [0.5, 0.75]
        assert len(image.ignored_regions) == 1
    written = json.loads(in_memory.get_patched_files(make_identity_edits(in_memory))[Path("annotations.json")])
    assert [record["score"] for record in written["annotations"]] == [0.5, 0.75]


@pytest.mark.parametrize("angle", ["90", "-1.5707963"])
def test_rotation_about_centre(angle, tmp_path):
    (image,) = load(write_table(tmp_path, "path,label,cx,cy,w,h,angle", f"a.png,cat,50,50,40,20,{angle}")).images
    assert image.boxes[0] == pytest.approx([40, 30, 60, 70])
    assert image.masked == [0]


def test_rotation_with_unknown_pivot_is_locked(tmp_path):
    path = write_table(tmp_path, "path,label,x,y,w,h,angle", "a.png,cat,50,50,40,20,30", "a.png,cat,5,5,9,9,0")
    assert load(path).images[0].locked_rows == [0]


@pytest.mark.parametrize("scores", [("0.5", "0.75", "1.25"), ("50", "75", "125")])
def test_missing_values_and_total_row(scores, tmp_path):
    rows = "a.png,cat,5,5,9,9,{}\na.png,cat,15,15,19,19,{}\nb.png,NA,NA,NA,NA,NA,NA\nTotal,,,,,,{}".format(*scores)
    dataset = load(write_table(tmp_path, "path,label,x1,y1,x2,y2,score", rows))
    assert dataset.images[0].scores.tolist() == [0.5, 0.75]
    assert not dataset.reader.defects


def test_plural_column_lists_classes(tmp_path):
    path = write_table(tmp_path, "fname,labels", "a.png,cat", "b.png,dog", "c.png,cat sofa")
    assert load(path).classes == ["cat", "dog"]


def test_table_without_labels_is_refused(tmp_path):
    with pytest.raises(UsageError, match="Unlabelled images"):
        load(write_table(tmp_path, "path,label", "a.png,-1", "b.png,"))
