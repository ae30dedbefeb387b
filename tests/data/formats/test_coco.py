import json

import numpy as np
import pytest
from format_edits import ALL_EDITS, can_add, get_patched_json, list_allowed_edits, make_edit
from layouts import (
    append_box,
    build_layout,
    get_defect_locations,
    make_coco_json,
    make_identity_edits,
    make_scenes,
    read_tree,
    replace_in_file,
    write_image,
    write_text,
)

from noisy_det import check, load
from noisy_det.utils.errors import UsageError


@pytest.fixture
def document(tmp_path):
    selected = make_scenes(np.random.default_rng(0))[:3]
    for scene in selected:
        write_image(tmp_path / f"in/images/{scene.name}.jpg")
    return make_coco_json(selected)


def save_document(document, tmp_path, **style):
    return write_text(tmp_path / "in/a.json", json.dumps(document, **style))


@pytest.mark.parametrize(
    "style", [{}, dict(indent=2, ensure_ascii=False), dict(indent="\t"), dict(separators=(",", ":")), dict(indent=0)]
)
def test_single_file_copy_keeps_json_style(document, style, tmp_path):
    dataset = load(save_document(document, tmp_path, **style))
    edits = make_identity_edits(dataset)
    edits[0].boxes[0] = 1, 2, 11, 22.5
    dataset.write(tmp_path / "out", edits)
    document["annotations"][0] |= dict(bbox=[1.0, 2.0, 10.0, 20.5], area=205.0)
    assert read_tree(tmp_path / "out") == {"a.json": json.dumps(document, **style).encode()}


def test_bad_records_and_repeated_ids_are_listed_and_kept(document, tmp_path):
    first = document["annotations"][0]
    document["annotations"] += [first | dict(image_id=77), first | dict(category_id=0), first | dict(bbox=[1]), None]
    actual = get_defect_locations(save_document(document, tmp_path))
    dataset = load(tmp_path / "in/a.json")
    assert actual["unreadable annotation"].count("\n") == 4 and "3 annotations have the id 1" in actual["repeated id"]
    edits = make_identity_edits(dataset)
    edits[1] = append_box(edits[1], [1, 1, 9, 9], 0)
    *old, new = get_patched_json(dataset, edits)["annotations"]
    assert old == document["annotations"] and new["id"] not in [record["id"] for record in old if record]


def test_parent_category_with_same_name_is_distinct(document, tmp_path):
    document["categories"].insert(0, dict(id=0, name="cat"))
    dataset = load(save_document(document, tmp_path))
    edits = make_identity_edits(dataset)
    edits[0].labels[0] = 2
    assert get_patched_json(dataset, edits)["annotations"][0]["category_id"] == 6


def test_missing_image_is_not_matched_in_another_split(tmp_path):
    build_layout("coco_directory", tmp_path)
    (tmp_path / "images/val2017/im 1.jpg").unlink()
    assert get_defect_locations(tmp_path) == {"missing image": f"{tmp_path}/images/val2017/im 1.jpg\n"}


def test_corrupt_training_file_is_an_error(tmp_path):
    write_text(build_layout("roboflow_coco", tmp_path)[0] / "train/_annotations.coco.json", "")
    with pytest.raises(UsageError, match=r"train.*as COCO JSON"):
        load(tmp_path)


def test_two_versions_of_one_file_are_not_merged(document, tmp_path):
    write_text(save_document(document, tmp_path).with_name("b.json"), json.dumps(document))
    with pytest.raises(UsageError, match="Name the one to use"):
        load(tmp_path / "in")


def test_unlisted_images_are_defect_unless_another_file_may_list_them(document, tmp_path):
    write_image(tmp_path / "in/images/new.png")
    path = save_document(document, tmp_path)
    assert "new.png" in get_defect_locations(path)["image not read"]
    write_text(path.with_name("val.json"), "{}")
    assert not get_defect_locations(path) and "new.png" in check(path).notes[0]


def test_patch_uses_content_that_was_read(document, tmp_path):
    dataset = load(path := save_document(document, tmp_path))
    replace_in_file(path, '"annotations": [', '"annotations": [{"id": 99, "image_id": 0},')
    edits = make_identity_edits(dataset)
    edits[0].labels[0] = 2
    assert get_patched_json(dataset, edits)["annotations"][0] == document["annotations"][0] | dict(category_id=7)


def make_record(**fields):
    return dict(id=1, image_id=0, category_id=5, bbox=[50, 20, 40, 10], area=400, iscrowd=0) | fields


def load_records(document, tmp_path, *records):
    return load(save_document(document | dict(annotations=records), tmp_path))


@pytest.mark.parametrize("segmentation", [[], [[]], [[], []], None, {}])
def test_empty_segmentation_is_no_mask(segmentation, document, tmp_path):
    dataset = load_records(document, tmp_path, make_record(segmentation=segmentation))
    assert list_allowed_edits(dataset, 0) == ALL_EDITS
    assert can_add(dataset, "cat")


@pytest.mark.parametrize("polygon", [[50, 20, 50, 30, 90, 30, 90, 20], [50, 20, 89, 20, 89, 29, 50, 29, 50, 20]])
def test_box_shaped_polygon_follows_box(polygon, document, tmp_path):
    dataset = load_records(document, tmp_path, make_record(segmentation=[polygon]))
    assert list_allowed_edits(dataset, 0) == ALL_EDITS
    assert can_add(dataset, "cat")
    edit = make_edit(dataset, (0, "cat", [1, 2, 3, 4]), (-1, "cat", [5, 6, 8, 9]))
    records = get_patched_json(dataset, [edit, *make_identity_edits(dataset)[1:]])["annotations"]
    actual = [(record["area"], record["segmentation"]) for record in records]
    assert actual == [(4, [[1, 2, 3, 2, 3, 4, 1, 4]]), (9, [[5, 6, 8, 6, 8, 9, 5, 9]])]


def test_rectangle_among_real_polygons_is_mask(document, tmp_path):
    polygons = [50, 20, 50, 30, 90, 30, 90, 20], [50, 20, 50, 30, 90, 30]
    dataset = load_records(document, tmp_path, *(make_record(segmentation=[polygon]) for polygon in polygons))
    assert list(dataset.images[0].masks) == [0, 1]


def test_cvat_rotation_is_applied_and_unknown_rotation_is_locked(document, tmp_path):
    records = make_record(attributes=dict(rotation=90)), make_record(angle=0.5), make_record(angle=0)
    dataset = load_records(document, tmp_path, *records)
    assert dataset.images[0].boxes[0].tolist() == [65, 5, 75, 45]
    assert [list_allowed_edits(dataset, row) for row in range(3)] == [{"wrong class", "spurious"}, set(), ALL_EDITS]


def test_key_points_stay_in_category_that_defines_them(document, tmp_path):
    for category in document["categories"][:2]:
        category["keypoints"] = ["nose"]
    dataset = load_records(document, tmp_path, make_record(keypoints=[60, 25, 2]))
    assert ["wrong class" in list_allowed_edits(dataset, 0, name) for name in dataset.classes] == [True, True, False]


def test_lvis_absent_and_non_exhaustive_classes_are_not_added(document, tmp_path):
    document["images"][0] |= dict(neg_category_ids=[7], not_exhaustive_category_ids=[6])
    dataset = load_records(document, tmp_path, make_record(), make_record(id=2, category_id=6))
    assert [can_add(dataset, name) for name in dataset.classes] == [True, False, False]
    assert ["wrong class" in list_allowed_edits(dataset, 0, name) for name in dataset.classes] == [True, True, False]
    assert can_add(dataset, "cat", image_index=1)


def test_float_ids_and_scores_are_read(document, tmp_path):
    records = make_record(image_id=0.0, category_id=6.0, score=0.25), make_record(attributes=dict(score=0.5))
    image = load_records(document, tmp_path, *records).images[0]
    assert (image.labels.tolist(), image.scores.tolist()) == ([1, 0], [0.25, 0.5])


def test_instances_file_hides_only_files_of_its_split(tmp_path):
    annotations = build_layout("coco_directory", tmp_path)[0] / "annotations"
    (annotations / "instances_train2017.json").rename(annotations / "train2017.json")
    write_text(annotations / "person_keypoints_val2017.json", (annotations / "instances_val2017.json").read_text())
    write_text(
        annotations / "captions_train2017.json", '{"images": [], "annotations": [{"image_id": 1, "caption": "A cat"}]}'
    )
    dataset = load(tmp_path)
    assert (len(dataset), len(dataset.others)) == (6, 3)
    assert ["captions_train" in note or "keypoints_val" in note for note in dataset.reader.notes] == [True, True]
