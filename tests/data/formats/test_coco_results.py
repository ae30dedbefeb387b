import json

import pytest
from layouts import Scene, append_box, make_coco_json, make_identity_edits, write_image, write_text

from noisy_det import load
from noisy_det.utils.errors import UsageError

RESULT = dict(image_id=1, category_id=6, bbox=[20, 10, 40, 30], score=0.5)


def write_index(path, names):
    write_text(path, json.dumps(make_coco_json([Scene("", name, []) for name in names])))


@pytest.mark.parametrize(
    ("file_name", "fields"),
    [
        ("000001.jpg", {}),
        ("COCO_val2014_000001.jpg", {}),
        ("a.jpg", dict(image_id="a")),
        ("a.jpg", dict(file_name="a.jpg")),
    ],
)
def test_results_round_trip_with_image_directory(file_name, fields, tmp_path):
    file = write_image(tmp_path / "photos" / file_name)
    dataset = load(write_text(tmp_path / "run/results.json", json.dumps([RESULT | fields])), images=file.parent)
    (image,) = dataset.images
    assert (image.file, image.scores.tolist(), dataset.classes) == (file, [0.5], ["6"])
    written = dataset.write(tmp_path / "output", [append_box(make_identity_edits(dataset)[0], [1, 2, 9, 9], 0)]).path
    assert json.loads(written.read_text()) == [RESULT | fields, RESULT | fields | dict(bbox=[1, 2, 8, 7], score=1)]
    assert load(written).images[0].file.is_file()


def test_neighbouring_file_names_images_and_classes(tmp_path):
    file = write_image(tmp_path / "photos/b.jpg")
    write_index(tmp_path / "run/image_info.json", "ab")
    dataset = load(write_text(tmp_path / "run/results.json", json.dumps([RESULT])), images=file.parent)
    copy = load(dataset.write(tmp_path / "output", make_identity_edits(dataset)).path)
    for loaded in (dataset, copy):
        assert loaded.images[0].file.name == "b.jpg"
        assert loaded.classes[loaded.images[0].labels[0]] == "cat"


def test_annotations_take_precedence_over_results(tmp_path):
    write_text(tmp_path / "a.json", json.dumps(make_coco_json([Scene("", "a", [[1, 1, 9, 9, 0]]), Scene("", "b", [])])))
    write_text(tmp_path / "results.json", json.dumps([RESULT, RESULT | dict(image_id=0)]))
    assert load(tmp_path).reader.name == "coco"
    assert load(tmp_path, format="coco-results").reader.name == "coco-results"


@pytest.mark.parametrize(("indices", "message"), [([], "--images"), (["ab", "cd"], "mean different images")])
def test_unidentified_images_are_refused(indices, message, tmp_path):
    for names in indices:
        write_index(tmp_path / f"{names}.json", names)
    with pytest.raises(UsageError, match=message):
        load(write_text(tmp_path / "results.json", json.dumps([RESULT])))
