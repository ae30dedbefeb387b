import pytest
from layouts import (
    append_box,
    build_layout,
    get_defect_locations,
    make_identity_edits,
    read_tree,
    write_image,
    write_text,
)

from noisy_det import check, load
from noisy_det.data.records import EditedBoxes
from noisy_det.utils.errors import UsageError


def write_images(root, *names):
    for name in names:
        write_image(root / name, format="PNG")
    return root


def get_written_text(dataset, edits):
    return dataset.get_patched_files(edits).popitem()[1].decode()


@pytest.mark.parametrize(
    ("names", "classes", "count"),
    [
        ("Train/a/1.png Train/b/1.png Test/a/1.png Test/b/1.png", "ab", 2),
        ("train/a/1.png train/b/1.png unlabeled/a/1.png val/a/1.png", "ab", 2),
        ("training_set/a/1.png training_set/b/1.png test_set/1.png", "ab", 2),
        ("seg_train/seg_train/a/1.png seg_train/seg_train/b/1.png seg_test/seg_test/a/1.png", "ab", 2),
        ("train/1.png car/1.png bus/old/1.png", ["bus", "car", "train"], 3),
        ("a/1.jfif a/2.GIF a/._2.png b/3.ppm b/.ipynb_checkpoints/3.png", "ab", 3),
    ],
)
def test_split_and_class_directories(names, classes, count, tmp_path):
    dataset = load(write_images(tmp_path, *names.split()))
    assert dataset.classes == list(classes) and len(dataset) == count


def test_split_directories_are_no_classes(tmp_path):
    with pytest.raises(UsageError, match="no data set"):
        load(write_images(tmp_path, "Train/1.png", "Test/1.png"))


def test_images_outside_class_directories_are_reported(tmp_path):
    reported = get_defect_locations(
        write_images(tmp_path, "train/a/1.png", "train/b/1.png", "train/loose.png", "test/9.png")
    )
    assert reported["split with no labels"].endswith("test\n") and reported["image not read"].count("\n") == 2


def test_relabel_moves_sidecar_files(tmp_path):
    root = write_images(tmp_path / "in", "cat/1.png", "cat/2.png", "dog/1.PNG")
    write_text(root / "cat/1.txt", "a caption")
    dataset = load(root)
    edits = make_identity_edits(dataset)
    edits[0].labels[0] = 1
    dataset.write(tmp_path / "out", edits)
    files = sorted(name for name, content in read_tree(tmp_path / "out").items() if content)
    assert files == ["cat/2.png", "dog/1.PNG", "dog/cat_1.png", "dog/cat_1.txt"]


def test_symlinked_directories_are_copied_once(tmp_path):
    root = write_images(tmp_path / "in", "a/1.png")
    (root / "b").symlink_to(write_images(tmp_path / "elsewhere", "2.png"))
    (root / "a/again").symlink_to(root)
    dataset = load(root)
    dataset.write(tmp_path / "out", make_identity_edits(dataset))
    assert len(dataset) == 2 and sorted(read_tree(tmp_path / "out")) == ["a", "a/1.png", "b", "b/2.png"]
    assert not (tmp_path / "out/b").is_symlink()


def test_spreadsheet_relabel_keeps_other_cells(tmp_path):
    rows = [
        "\ufeffMy pets;;;;;",
        "Note;Image Path;Label;class_id;original_label;Split",
        '"a;b";x\\1.png; cat ;0;cat;train',
        ";;;;;",
        '=1;x/2.png;"dog";1;dog;Training',
        ";x/3.png;dog;1;dog;val",
    ]
    dataset = load(write_text(write_images(tmp_path, "x/1.png", "x/2.png", "x/3.png") / "pets.csv", "\r\n".join(rows)))
    assert dataset.classes == ["cat", "dog"] and len(dataset) == 2
    edits = make_identity_edits(dataset)
    edits[1].labels[0] = 0
    assert get_written_text(dataset, edits) == "\r\n".join(rows).replace('"dog";1;', '"cat";0;')


def test_skipped_rows_are_reported(tmp_path):
    rows = "path,label,split\n1.png,cat,train\n2.png,,train\n,cat,train\n3.png,Cat,\n1.png,dog,test\n4.png,a,b,c\n"
    path = write_text(write_images(tmp_path, "1.png", "2.png", "3.png", "4.png") / "l.csv", rows)
    reported = get_defect_locations(path)
    assert "Unlabelled images (no value)" in check(path).notes[0]
    assert reported["unreadable annotation"].count("\n") == 2 and "3.png" in reported["image in no split"]
    assert "1.png" in reported["image annotated twice"] and "'Cat' and 'cat'" in reported["class names that look alike"]


def test_split_spellings_are_unified(tmp_path):
    splits = ("a", "train"), ("a", "Train."), ("b", "trian"), ("c", "train"), ("c", "")
    rows = [f"{name}.png,x,{index},1,50,{9 * index + 9},{split}" for index, (name, split) in enumerate(splits)]
    path = write_text(
        write_images(tmp_path, "a.png", "b.png", "c.png") / "l.csv", "\n".join(["path,label,x1,y1,x2,y2,split", *rows])
    )
    assert [(len(image.labels), image.locked) for image in load(path).images] == [(2, False), (1, True)]
    assert "'trian'" in check(path).notes[0]


@pytest.mark.parametrize(
    ("listed", "present"),
    [
        ("a/1.png a/2.png b/1.png b/2.png", "a/1.png a/2.png b/1.png"),
        (
            "1.png 2.png 3.png 4.png",
            "images/1.png images/2.png images/3.png small/1.png small/2.png small/3.png small/4.png",
        ),
    ],
)
def test_missing_image_keeps_lookup_rule(listed, present, tmp_path):
    rows = [f"{name},{index % 2}" for index, name in enumerate(listed.split())]
    dataset = load(write_text(write_images(tmp_path, *present.split()) / "l.csv", "\n".join(["path,label", *rows])))
    assert [image.file.relative_to(tmp_path).as_posix() for image in dataset.images[:3]] == present.split()[:3]
    assert not dataset.images[3].file.exists()


def test_foreign_absolute_paths_are_resolved(tmp_path):
    rows = "path,label\n1.png,a\n2.png,a\n3.png,b\nC:\\mine\\4.png,b"
    assert not get_defect_locations(
        write_text(write_images(tmp_path, *(f"images/{index}.png" for index in range(1, 5))) / "l.csv", rows)
    )


def test_parent_relative_paths_resolve_in_copy(tmp_path):
    root = write_images(tmp_path / "in", "images/1.png", "images/2.png", "other/3.png")
    dataset = load(write_text(root / "meta/l.csv", "path,label\n../images/1.png,a\n../images/2.png,../b\n"))
    path = dataset.write(tmp_path / "out", make_identity_edits(dataset)).path
    assert (
        path == tmp_path / "out/meta/l.csv" and not get_defect_locations(path) and not (tmp_path / "out/other").exists()
    )


def test_hidden_directories_are_not_copied(tmp_path):
    named = build_layout("label_csv", tmp_path / "in")[0]
    write_text(tmp_path / "in/.git/config", "private")
    dataset = load(named)
    dataset.write(tmp_path / "out", make_identity_edits(dataset))
    assert read_tree(tmp_path / "in").keys() - read_tree(tmp_path / "out").keys() == {".git", ".git/config"}


@pytest.mark.parametrize(
    "content",
    [
        "filename,width,height,class,xmin,ymin,xmax,ymax\na.png,200,100,cat,20,10,60,40\n",
        "image_id,x,y,width,height,label,area\na,20,10,40,30,cat,1200\n",
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name\ncat,20,10,40,30,a.png",
        "ImageID,LabelName,XMin,XMax,YMin,YMax\na,cat,0.1,0.3,0.1,0.4\n",
        "file;class;x_center;y_center;w;h\r\na.png;cat;0,2;0,25;0,2;0,3\r\n",
        "a.png,20,10,60,40,cat\n",
    ],
)
def test_box_table_round_trip(content, tmp_path):
    dataset = load(path := write_text(write_images(tmp_path, "a.png") / "boxes.csv", content))
    assert dataset.task == "detection" and dataset.images[0].boxes[0] == pytest.approx([20, 10, 60, 40])
    edit = append_box(make_identity_edits(dataset)[0], [100, 50, 150, 90], 0)
    edit.boxes[0, 0] = 30
    assert load(write_text(path, get_written_text(dataset, [edit]))).images[0].boxes == pytest.approx(edit.boxes)
    emptied = load(write_text(path, get_written_text(dataset, [EditedBoxes(*(column[:0] for column in edit[:3]))])))
    assert emptied.task == "detection" and [len(image.labels) for image in emptied.images] == [0]


@pytest.mark.parametrize("column", ["bbox", "xmin"])
def test_partial_box_columns_are_refused(column, tmp_path):
    with pytest.raises(UsageError, match=f"the column '{column}' looks like part of a box"):
        load(write_text(tmp_path / "a.csv", f"image,label,{column}\na.png,cat,3\n"))


def test_alternative_format_is_noted(tmp_path):
    write_text(write_images(tmp_path, "a/1.png", "b/2.png") / "labels.csv", "path,label\na/1.png,x\nb/2.png,y\n")
    assert load(tmp_path).classes == ["a", "b"] and "--format label-csv" in check(tmp_path).notes[0]
    assert load(tmp_path, format="label-csv").classes == ["x", "y"]
