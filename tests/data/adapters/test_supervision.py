import copy

import numpy as np
import pytest
from format_edits import list_allowed_edits
from library_fixtures import (
    CORRECTED,
    GIVEN,
    HEIGHT,
    WIDTH,
    create_audit,
    create_box_audit,
    draw_mask,
    export_with_new_masks,
    export_without_images,
    import_library,
    list_masks,
    list_objects,
    write_images,
)
from reviews import CLASSES, FREE, LEFT, RIGHT, TIGHT

from noisy_det import load
from noisy_det.audit.findings import Finding
from noisy_det.data.results.predictions import load_predictions

sv = import_library("supervision")


def create_detections(objects):
    if not objects:
        return sv.Detections.empty()
    labels, boxes = zip(*objects, strict=True)
    data = dict(area=np.full(2, 1600.0), iscrowd=np.zeros(2, int), worker=["Ann", "Bo"])
    return sv.Detections(np.array(boxes, np.float32), class_id=np.array(labels), tracker_id=np.arange(2), data=data)


@pytest.fixture
def original(tmp_path):
    files = write_images(tmp_path)
    return sv.DetectionDataset(CLASSES, files, dict(zip(files, map(create_detections, GIVEN), strict=True)))


def test_round_trip(original, tmp_path):
    expected = copy.deepcopy(original)
    dataset = load(original)
    assert create_audit(dataset).export_dataset() == expected
    corrected = create_box_audit(dataset).export_dataset()
    assert list_objects(corrected) == CORRECTED
    detections = corrected[1][2]
    assert detections["class_name"].tolist() == ["truck", "dog", "dog"]
    assert (detections["area"].tolist(), detections["worker"]) == ([960, 1600, 750], ["Ann", "Bo", None])
    assert detections.tracker_id.tolist() == [0, 1, -1]
    assert corrected[3][2] == expected[3][2]
    assert original == expected
    corrected.as_coco(annotations_path=str(tmp_path / "coco.json"))
    assert list_objects(tmp_path / "coco.json") == CORRECTED
    assert export_without_images(dataset, {0}).image_paths == original.image_paths[1:]


@pytest.mark.parametrize("is_compact", [False, True])
def test_masks_are_redrawn(original, is_compact):
    detections = original[0][2]
    masks = np.array([draw_mask(LEFT), draw_mask(RIGHT)])
    detections.mask = sv.CompactMask.from_dense(masks, detections.xyxy, (HEIGHT, WIDTH)) if is_compact else masks
    corrected = export_with_new_masks(load(original))
    assert type(corrected[0][2].mask) is type(detections.mask)
    assert np.array_equal(list_masks(corrected), [draw_mask(box) for box in (TIGHT, RIGHT, FREE)])
    assert np.array_equal(list_masks(original), masks)


def test_last_detections_are_removed(original):
    findings = [Finding("spurious", 0, row, 0.9, box, 1, True) for row, box in enumerate((LEFT, RIGHT))]
    assert list_objects(create_audit(load(original), findings).export_dataset()) == [[], *GIVEN[1:]]


def test_oriented_boxes_do_not_move(original):
    original[0][2].data["xyxyxyxy"] = np.ones((2, 4, 2))
    assert list_allowed_edits(load(original), 0) == {"wrong class", "spurious"}


def test_detections_as_predictions(original):
    dataset = load(original)
    by_position = load_predictions([detections for _, _, detections in original], dataset)
    assert by_position.image.tolist() == [0, 0, 1, 1, 3, 3]
    assert by_position.boxes.tolist() == [list(LEFT), list(RIGHT)] * 3
    assert by_position.class_names == ("cat", "dog", "truck")
    assert load_predictions(original, dataset).compute_digest() == by_position.compute_digest()
