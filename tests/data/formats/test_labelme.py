import base64
import json

import numpy as np
import pytest
from format_edits import can_add, get_class_names, get_patched_content, get_patched_json, list_allowed_edits, make_edit
from layouts import make_identity_edits, write_image, write_text

from noisy_det import check, load
from noisy_det.data.io.images import decode_image
from noisy_det.data.masks.encoding import Region

CORNERS = [[10, 10], [30, 30]]


def make_shape(label="cat", shape_type="rectangle", points=CORNERS, **fields):
    return dict(label=label, points=points, shape_type=shape_type, group_id=None) | fields


def write_document(path, *shapes, **fields):
    document = dict(shapes=shapes, imagePath=f"{path.stem}.png", imageWidth=200, imageHeight=100) | fields
    return write_text(path, json.dumps(document, indent=2))


def load_shapes(directory, *shapes):
    write_image(write_document(directory / "a.json", *shapes).with_suffix(".png"))
    return load(directory)


def test_embedded_image_is_decoded_and_survives_edit(tmp_path):
    source = write_image(tmp_path / "source.png")
    image_data = base64.b64encode(source.read_bytes()).decode()
    shapes = make_shape("cat"), make_shape("dog", points=[[50, 50], [70, 70]])
    path = write_document(tmp_path / "in/a.json", *shapes, imageData=image_data)
    dataset = load(tmp_path / "in")
    dataset.require_images()
    assert check(dataset, decode=True).defects == []
    assert np.array_equal(dataset.images[0].read_pixels(), decode_image(source))
    edits = make_identity_edits(dataset)
    edits[0].labels[0] = 1
    assert get_patched_content(dataset, edits).decode() == path.read_text().replace('"cat"', '"dog"')


def test_relative_image_path_is_followed(tmp_path):
    write_image(tmp_path / "photos/a.png")
    write_image(tmp_path / "other/b.png")
    write_document(tmp_path / "work/a.json", make_shape(), imagePath="..\\photos\\a.png")
    assert load(tmp_path, format="labelme").images[0].file == tmp_path / "photos/a.png"


@pytest.mark.parametrize("shape", [make_shape("__ignore__"), make_shape("lane", "line")])
def test_ignore_label_and_line_are_regions_without_class(shape, tmp_path):
    dataset = load_shapes(tmp_path, shape, make_shape(points=[[50, 50], [70, 70]]))
    assert dataset.classes == ["cat"]
    assert not can_add(dataset, "cat", [10, 10, 30, 30])
    assert can_add(dataset, "cat")
    assert get_patched_json(dataset, [make_edit(dataset)])["shapes"] == [shape]


@pytest.mark.parametrize(
    "shapes",
    [
        [make_shape(locked=True)],
        [make_shape(shape_type="circle", points=[[20, 20], [30, 20]])],
        [make_shape(shape_type="cuboid")],
        [make_shape(group_id=0), make_shape("nose", "point", [[15, 15]], group_id=0)],
        [make_shape(group_id=1), make_shape("cat", "polygon", [*CORNERS, [10, 30]], group_id=1)],
    ],
    ids=["locked", "circle", "unknown type", "key point parent", "box with polygon"],
)
def test_unsupported_shapes_are_never_edited(shapes, tmp_path):
    dataset = load_shapes(tmp_path, *shapes)
    assert dataset.classes == ["cat"]
    assert dataset.images[0].boxes[0].tolist() == [10, 10, 30, 30]
    assert not list_allowed_edits(dataset, 0)


def test_rotated_rectangle_is_never_moved(tmp_path):
    dataset = load_shapes(tmp_path, make_shape(points=[[20, 0], [40, 20], [20, 40], [0, 20]]))
    assert list_allowed_edits(dataset, 0) == {"wrong class", "spurious"}


def test_grouped_polygons_are_one_object(tmp_path):
    parts = [make_shape("cat", "polygon", [[x, 10], [x + 20, 10], [x + 20, 30], [x, 30]], group_id=1) for x in (10, 40)]
    other = make_shape("dog", points=[[90, 50], [99, 70]])
    dataset = load_shapes(tmp_path, parts[0], other, parts[1])
    assert dataset.images[0].boxes.tolist() == [[10, 10, 60, 30], [90, 50, 99, 70]]
    assert dataset.images[0].decode_masks()[0].area == 800
    edit = make_identity_edits(dataset)[0]
    relabelled = get_patched_json(dataset, [edit._replace(labels=np.array([1, 1]))])
    assert [shape["label"] for shape in relabelled["shapes"]] == ["dog"] * 3
    assert get_patched_json(dataset, [make_edit(dataset, (1, "dog", edit.boxes[1]))])["shapes"] == [other]
    mask = Region(np.ones((20, 50), bool), 10, 10).encode_rle((200, 100))
    redrawn, remaining = get_patched_json(dataset, [edit._replace(masks={0: mask})])["shapes"]
    assert (redrawn["label"], redrawn["group_id"], remaining) == ("cat", 1, other)


def test_image_flags_are_classification(tmp_path):
    for name, flags in dict(a=(True, False), b=(False, True), c=(True, True), d=(False, False)).items():
        path = write_document(tmp_path / f"{name}.json", flags=dict(zip(("cat", "dog"), flags, strict=True)))
        write_image(path.with_suffix(".png"))
    dataset = load(tmp_path)
    assert dataset.task == "classification"
    assert get_class_names(dataset) == [["cat"], ["dog"], ["cat"]]
    assert not list_allowed_edits(dataset, 0, image_index=2)
    edits = make_identity_edits(dataset)
    edits[0].labels[0] = 1
    assert get_patched_json(dataset, edits)["flags"] == dict(cat=False, dog=True)
