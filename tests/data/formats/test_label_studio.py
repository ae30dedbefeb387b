import json

import pytest
from format_edits import ALL_EDITS, can_add, get_class_names, get_patched_json, list_allowed_edits, make_edit
from layouts import get_defect_locations, make_identity_edits, write_image, write_text

from noisy_det import check, load
from noisy_det.data.masks.brush import compute_brush_box
from noisy_det.utils.errors import UsageError

RECTANGLE = dict(x=10, y=10, width=20, height=20)
BOX = [20, 10, 60, 30]
UNIT_BOX = [0, 0, 1, 1]


def make_result(region_id, name, geometry=RECTANGLE, result_type="rectanglelabels", **fields):
    value = geometry | ({result_type: [name]} if name else {})
    common = dict(from_name=result_type, to_name="image", original_width=200, original_height=100)
    return dict(id=region_id, type=result_type, value=value, **common | fields)


def make_task(*results, **data):
    return dict(id=1, data=data or dict(image="a.jpg"), annotations=[dict(result=list(results))])


def load_tasks(directory, *tasks):
    for name in ("a.jpg", "b.jpg"):
        write_image(directory / name)
    return load(write_text(directory / "export.json", json.dumps(tasks)))


def get_results(dataset, edits, task_index=0):
    return get_patched_json(dataset, edits)[task_index]["annotations"][0]["result"]


def encode_brush(runs):
    """Encode ``(value, length)`` runs of RGBA bytes, with 8-bit values and 16-bit lengths."""
    bits = f"{sum(length for _, length in runs):032b}{7:05b}" + f"{15:04b}" * 4
    bits += "".join(f"100{length - 1:016b}{value:08b}" for value, length in runs)
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


BRUSH = encode_brush([(0, 4 * (200 * 5 + 100)), *[(255, 4 * 30), (0, 4 * 170)] * 20, (0, 59600)])


@pytest.mark.parametrize(
    ("degrees", "expected"), [(90, [0, 10, 20, 50]), (180, [-20, -10, 20, 10]), (-90, [20, -30, 40, 10])]
)
def test_rectangle_rotates_about_top_left_corner_in_pixels(degrees, expected, tmp_path):
    dataset = load_tasks(tmp_path, make_task(make_result("a", "cat", RECTANGLE | dict(rotation=degrees))))
    assert dataset.images[0].boxes.tolist() == [expected]
    assert list_allowed_edits(dataset, 0) == {"wrong class", "spurious"}


def test_image_rotation_does_not_move_regions(tmp_path):
    dataset = load_tasks(tmp_path, make_task(make_result("a", "cat", image_rotation=90)))
    assert dataset.images[0].boxes.tolist() == [BOX]


@pytest.mark.parametrize(
    ("result", "box"),
    [
        (
            make_result("b", "cat", dict(x=50, y=50, radiusX=10, radiusY=5, rotation=90), "ellipselabels"),
            [95, 30, 105, 70],
        ),
        (make_result("b", "cat", dict(format="rle", rle=BRUSH), "brushlabels"), [100, 5, 130, 25]),
        (make_result("b", "cat", RECTANGLE | dict(x=50), readonly=True), [100, 10, 140, 30]),
    ],
    ids=["ellipse", "brush", "read-only"],
)
def test_other_shapes_are_counted_and_never_edited_or_added_again(result, box, tmp_path):
    dataset = load_tasks(tmp_path, make_task(make_result("a", "cat"), result))
    assert dataset.images[0].boxes.tolist() == [BOX, box]
    assert dataset.images[0].is_ignored.tolist() == [False, True]
    assert list_allowed_edits(dataset, 0) == ALL_EDITS
    assert not list_allowed_edits(dataset, 1)
    assert can_add(dataset, "cat")
    assert not can_add(dataset, "cat", box)
    assert any("Ignored regions" in note for note in check(dataset).notes)
    assert get_results(dataset, [make_edit(dataset)]) == [result]


def test_brush_rejects_truncated_rle():
    with pytest.raises(ValueError, match="ends early"):
        compute_brush_box(BRUSH[:20], 200)


def test_region_without_class_is_ignored_region(tmp_path):
    unlabelled = make_result("b", None, RECTANGLE | dict(x=50), "rectangle")
    dataset = load_tasks(tmp_path, make_task(make_result("a", "cat"), unlabelled))
    assert get_class_names(dataset) == [["cat"]]
    assert not can_add(dataset, "cat", [100, 10, 140, 30])


def test_key_point_parent_is_never_edited(tmp_path):
    key_point = make_result("k", "nose", dict(x=15, y=15, width=0.5), "keypointlabels", parentID="a")
    dataset = load_tasks(tmp_path, make_task(make_result("a", "cat"), key_point))
    assert dataset.classes == ["cat"]
    assert not list_allowed_edits(dataset, 0)


def test_deleted_parent_leaves_no_dangling_reference(tmp_path):
    child = make_result("b", "cat", RECTANGLE | dict(x=50), parentID="a")
    dataset = load_tasks(tmp_path, make_task(make_result("a", "cat"), child))
    (result,) = get_results(dataset, [make_edit(dataset, (1, "cat", [100, 10, 140, 30]))])
    assert result["id"] == "b"
    assert "parentID" not in result


def test_linked_results_follow_their_region(tmp_path):
    controls = (("rectangle", None), ("labels", "cat"), ("choices", "big"))
    results = [make_result(region_id, name, result_type=control) for region_id in "ab" for control, name in controls]
    task = make_task(*results, dict(type="relation", from_id="a", to_id="b"), photo="/data/local-files/?d=set/a.jpg")
    task["annotations"].append(dict(was_cancelled=True, result=[]))
    dataset = load_tasks(tmp_path, task, dict(data=dict(photo="b.jpg")))
    edit = make_edit(dataset, (1, "cat", [0, 0, 50, 50]), (-1, "cat", [100, 0, 200, 100]))
    actual = [(result["type"], result["value"]["width"]) for result in get_results(dataset, [edit])]
    assert actual == [("rectangle", 25), ("labels", 25), ("choices", 25), ("rectangle", 50), ("labels", 50)]


def test_written_region_uses_control_of_its_class(tmp_path):
    """Only the validation export shows the control of ``stop``."""
    for split, name, control in (("train", "car", "vehicle"), ("val", "stop", "sign")):
        write_image(tmp_path / split / "a.jpg")
        write_text(tmp_path / split / "export.json", json.dumps([make_task(make_result("a", name, from_name=control))]))
    dataset = load(tmp_path)
    edit = make_edit(dataset, (0, "stop", BOX), (-1, "stop", [0, 0, 9, 9]), (-1, "car", [70, 0, 90, 9]))
    assert [result["from_name"] for result in get_results(dataset, [edit])] == ["sign", "sign", "vehicle"]


def test_rectangle_never_gets_class_of_another_shape_type(tmp_path):
    ellipse = make_result("b", "wheel", dict(x=50, y=50, radiusX=5, radiusY=5), "ellipselabels")
    dataset = load_tasks(tmp_path, make_task(make_result("a", "car"), ellipse))
    assert "wrong class" not in list_allowed_edits(dataset, 0, "wheel")
    assert not can_add(dataset, "wheel")


@pytest.mark.parametrize(
    ("data", "targets"),
    [
        (dict(left="a.jpg", right="b.jpg"), [dict(to_name="left"), dict(to_name="right")]),
        (dict(pages=["a.jpg", "b.jpg"]), [dict(item_index=0), dict(item_index=1)]),
    ],
)
def test_regions_are_assigned_to_task_images(data, targets, tmp_path):
    results = [make_result(name, name, **target) for name, target in zip(("cat", "dog"), targets, strict=True)]
    dataset = load_tasks(tmp_path, make_task(*results, **data))
    assert [image.file.name for image in dataset.images] == ["a.jpg", "b.jpg"]
    assert get_class_names(dataset) == [["cat"], ["dog"]]
    edits = [make_identity_edits(dataset)[0], make_edit(dataset, (0, "dog", BOX), (-1, "dog", [0, 0, 9, 9]))]
    assert get_results(dataset, edits)[-1].items() >= targets[1].items()


def test_removing_one_image_of_task_keeps_task_valid(tmp_path):
    results = make_result("a", "cat", to_name="left"), make_result("b", "cat", to_name="right")
    dataset = load_tasks(tmp_path / "in", make_task(*results, left="a.jpg", right="b.jpg"))
    copy = load(dataset.write(tmp_path / "out", make_identity_edits(dataset), removed=[0]).path)
    assert get_class_names(copy) == [["cat"]]
    assert (tmp_path / "out/a.jpg").is_file()


def test_one_tag_with_two_image_fields_is_reported_and_locked(tmp_path):
    dataset = load_tasks(tmp_path, make_task(make_result("a", "cat"), photo="a.jpg", thumbnail="b.jpg"))
    assert dataset.images[0].locked
    assert "images photo, thumbnail" in get_defect_locations(tmp_path)["unreadable annotation"]


def test_ambiguous_image_fields_are_reported(tmp_path):
    results = make_result("a", "cat", to_name="first"), make_result("b", "cat", to_name="second")
    with pytest.raises(UsageError, match="images left, right for the to_name values first, second"):
        load_tasks(tmp_path, make_task(*results, left="a.jpg", right="b.jpg"))


@pytest.mark.parametrize("has_ground_truth", [False, True])
def test_several_annotations_lock_task_without_ground_truth(has_ground_truth, tmp_path):
    task = make_task(make_result("a", "cat"))
    task["annotations"].insert(0, dict(ground_truth=has_ground_truth, result=[make_result("a", "dog")]))
    dataset = load_tasks(tmp_path, task)
    assert get_class_names(dataset) == [["dog" if has_ground_truth else "cat"]]
    assert dataset.images[0].locked != has_ground_truth
    assert ("image annotated twice" in get_defect_locations(tmp_path)) != has_ground_truth


@pytest.mark.parametrize(
    ("field", "cat", "dog"), [("choices", "cat", "dog"), ("taxonomy", ["pet", "cat"], ["pet", "dog"])]
)
def test_choices_are_classification(field, cat, dog, tmp_path):
    quality = make_result("q", "sharp", {}, "choices", from_name="quality")
    tasks = [
        make_task(quality, make_result("c", label, {}, field, from_name="animal"), image=name)
        for label, name in ((cat, "a.jpg"), (dog, "b.jpg"))
    ]
    dataset = load_tasks(tmp_path, *tasks)
    assert dataset.task == "classification"
    assert [image.labels.tolist() for image in dataset.images] == [[0], [1]]
    edits = [make_edit(dataset, (0, dataset.classes[1], UNIT_BOX)), make_identity_edits(dataset)[1]]
    assert [result["value"] for result in get_results(dataset, edits)] == [dict(choices=["sharp"]), {field: [dog]}]


def test_multiple_choices_are_never_overwritten(tmp_path):
    dataset = load_tasks(tmp_path, make_task(make_result("c", None, dict(choices=["cat", "dog"]), "choices")))
    assert not list_allowed_edits(dataset, 0)
