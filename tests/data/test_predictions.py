import json
from pathlib import Path

import pytest
from layouts import write_text

from noisy_det.data.records import ImageBoxes
from noisy_det.data.results.predictions import read_predictions
from noisy_det.utils.errors import UsageError

BOX = [20, 10, 60, 40]
RECORD = dict(category_id=3, bbox=[20, 10, 40, 30], score=0.5)


def make_image(file, boxes=()):
    return ImageBoxes.from_rows(Path(file).stem, (200, 100), [(box, 0, False) for box in boxes], file=Path(file))


IMAGES = [make_image(file) for file in ("train/000007.jpg", "train/a.b.png", "val/000007.jpg")]


def load_predictions(path, content=None, ids=(None,) * 3, chosen_count=2):
    if content is not None:
        write_text(path, json.dumps(content), "utf-8-sig")
    return read_predictions(path, IMAGES, ids, chosen_count)


@pytest.mark.parametrize(
    ("fields", "ids", "index"),
    [
        (dict(image_id=7), ("1", "7", "7"), 1),
        (dict(image_id=7.0), (None,) * 3, 0),
        (dict(image_id="a.b"), (None,) * 3, 1),
        (dict(image_id=1, file_name="D:\\set\\val\\000007.jpg"), ("1", "2", "3"), 2),
    ],
)
def test_coco_result_image_lookup(tmp_path, fields, ids, index):
    predictions = load_predictions(tmp_path / "p.json", [RECORD | fields], ids)
    assert [column.tolist() for column in predictions[:4]] == [[index], [BOX], [0], [0.5]]


@pytest.mark.parametrize(
    ("image_ids", "annotated_index", "expected"),
    [([0, 1], None, [0, 1]), ([1, 2], None, [0, 1]), ([1], 0, [0]), ([1], 1, [1])],
)
def test_image_id_has_one_meaning_per_file(tmp_path, image_ids, annotated_index, expected, caplog):
    images = [make_image(f"{index}.png", [BOX] if index == annotated_index else []) for index in range(2)]
    path = write_text(tmp_path / "p.json", json.dumps([RECORD | dict(image_id=image_id) for image_id in image_ids]))
    assert read_predictions(path, images, ["1", "2"], 2).image.tolist() == expected
    assert not caplog.text


def test_ambiguous_image_id_warns(tmp_path, caplog):
    load_predictions(tmp_path / "p.json", [RECORD | dict(image_id=7)], ("1", "7", "7"))
    assert "both COCO ids and file names" in caplog.text


def test_whole_coco_file_names_images_and_classes(tmp_path, caplog):
    content = dict(
        images=[dict(id=1, file_name="a.b.png"), dict(id=2, file_name="other.jpg")],
        categories=[dict(id=3, name="cat")],
        annotations=[RECORD | dict(image_id=image_id) for image_id in (1, 2)],
    )
    predictions = load_predictions(tmp_path / "p.json", content).select_images([1])
    assert (predictions.image.tolist(), predictions.class_names) == ([0], ("cat",))
    assert "other.jpg" in caplog.text


@pytest.mark.parametrize(
    ("row", "score"),
    [
        ("3 .2 .25 .2 .3 .5", 0.5),
        ("3.0\t.2 .25 .2 .3", 1),
        ("3 .2 .25 .2 .3 50", 1),
        ("3 .2 .25 .2 .3 .5 7", 0.5),
        ("3 .2 .25 .2 .3 .5 1", 0.5),
        ("3 .1 .1 .3 .1 .3 .4 .1 .4 .5", 0.5),
        ("3 .1 .1 .3 .1 .3 .4 .2 .4 .1 .4 .5 7", 0.5),
        ("3 .2 .25 .2 .3 .15 .15 .98 .25 .35 .97 .5", 0.5),
        ("3 .2 .25 .2 .3 .15 .15 .98 .25 .35 .97 0 0 .01 .5 7", 0.5),
        ("3 .2 .25 .2 .3 .15 .15 .98 .25 .35 .97 7", 1),
        ("3 .2 .25 .2 .3 .15 .15 .25 .35 .5", 0.5),
    ],
)
def test_yolo_row_layouts(tmp_path, row, score):
    write_text(tmp_path / "labels/a.b.txt", f"\r\n{row}\r\n")
    write_text(tmp_path / "labels/classes.txt", "a\nb\nc\ncat\n")
    predictions = load_predictions(tmp_path)
    assert (predictions.image.tolist(), predictions.scores.tolist(), predictions.class_names) == (
        [1],
        [score],
        ("cat",),
    )
    assert predictions.boxes[0] == pytest.approx(BOX)


def test_track_ids_are_no_scores(tmp_path):
    write_text(tmp_path / "a.b.txt", "0 .2 .2 .2 .2 1\n0 .6 .6 .3 .3 40\n")
    assert load_predictions(tmp_path).scores.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("content", "class_names"),
    [
        (dict(labels=[0], scores=[0.5], bboxes=[BOX]), ()),
        (dict(labels=[0], scores=[0.5], boxes=[BOX], label_names=["cat"]), ("cat",)),
        ([{"name": "cat", "class": 0, "confidence": 0.5, "box": dict(x1=20, y1=10, x2=60, y2=40)}], ("cat",)),
        ([dict(label="cat", score=0.5, box=dict(xmin=20, ymin=10, xmax=60, ymax=40))], ("cat",)),
        ([dict(image_id="a.b", category_id=1, score=0.5, poly=[20, 20, 40, 10, 60, 30, 40, 40])], ()),
    ],
)
@pytest.mark.parametrize("path", ["", "preds", "preds/a.b.json"])
def test_json_layouts(tmp_path, path, content, class_names):
    write_text(tmp_path / "preds/a.b.json", json.dumps(content))
    predictions = load_predictions(tmp_path / path)
    assert [column.tolist() for column in predictions[:4]] == [[1], [BOX], [0], [0.5]]
    assert predictions.class_names == class_names


def test_csv_predictions(tmp_path):
    predictions = load_predictions(
        write_text(tmp_path / "p.csv", "image,class,x,y,w,h,conf\na.b.png,cat,20,10,40,30,0.5\n")
    )
    assert (predictions.boxes.tolist(), predictions.scores.tolist()) == ([BOX], [0.5])


@pytest.mark.parametrize(
    ("content", "chosen_count", "cause"),
    [
        ([RECORD | dict(image_id="000007")], 3, "may mean"),
        ([RECORD | dict(image_id="b")], 2, "none is on an image of the data set, such as b"),
        ([dict(image_id=7, category_id=1)], 2, "'bbox' is missing"),
        ([RECORD | dict(image_id=7, score=float("nan"))], 2, "not a finite number"),
        ([RECORD | dict(image_id=7, bbox=[0.1, 0.1, 0.2, 0.2])], 2, "implausible units"),
        (dict(predictions=[]), 2, "the keys predictions is no known format"),
        (None, 2, "No such file"),
    ],
)
def test_invalid_json_is_refused(tmp_path, content, chosen_count, cause):
    with pytest.raises(UsageError, match=cause):
        load_predictions(tmp_path / "p.json", content, chosen_count=chosen_count)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.b.txt", "cat 0.9 20 10 60 40", "not YOLO text"),
        ("a.b.txt", "0 0.9 20 10 60 40", "not a box or polygon in fractions"),
        ("results.pkl", "", "only .pkl files"),
    ],
)
def test_unsupported_directory_is_refused(tmp_path, name, content, cause):
    with pytest.raises(UsageError, match=cause):
        load_predictions(write_text(tmp_path / name, content).parent)
