import numpy as np
import pytest
from reviews import FREE, LEFT, RIGHT, TIGHT

from noisy_det.audit.findings import build_edits, list_findings
from noisy_det.data.masks.encoding import Polygons
from noisy_det.data.records import ImageBoxes
from noisy_det.data.results.estimates import Estimates


def make_image(*boxes, **fields):
    return ImageBoxes.from_rows("a", (120, 90), [(box, row, False) for row, box in enumerate(boxes)], **fields)


def make_estimates(images, box=TIGHT, missing_box=FREE):
    """Return confident estimates: the first annotation has class 1 and ``box``, and ``missing_box`` is missing."""
    estimates = Estimates.unjudged(images)
    estimates.top_classes[0, :2] = 1, 0
    estimates.boxes[0] = box
    estimates.better_box[0] = 0.9
    estimates.found_image = np.zeros(1, int)
    estimates.found_labels = np.zeros(1, int)
    estimates.found_boxes = np.array([missing_box])
    estimates.found_probability = np.full(1, 0.88)
    estimates.found_similarity = np.full(1, 0.88)
    return estimates


def list_applied_kinds(images, estimates, threshold=0.85):
    return [finding.kind for finding in list_findings(images, estimates, threshold) if finding.applied]


def test_threshold_selects_applied_findings():
    images = [make_image(LEFT, RIGHT)]
    assert list_applied_kinds(images, make_estimates(images), 0.89) == ["wrong class", "loose box"]
    result = build_edits(images, list_findings(images, make_estimates(images), 0.85))[0]
    assert (result.boxes.tolist(), result.labels.tolist()) == ([[*TIGHT], [*RIGHT], [*FREE]], [1, 1, 0])


@pytest.mark.parametrize(
    ("fields", "is_review_only", "expected"),
    [(dict(locked=True), False, []), (dict(masked=[0]), False, ["wrong class"]), ({}, True, ["missing"])],
)
def test_locked_masked_and_review_only_findings_are_not_applied(fields, is_review_only, expected):
    images = [make_image(LEFT, RIGHT, **fields)]
    estimates = make_estimates(images)
    estimates.is_review_only[0] = is_review_only
    assert list_applied_kinds(images, estimates) == expected and len(list_findings(images, estimates, 0.85)) == 3


@pytest.mark.parametrize("box", [RIGHT, (70, 10, 110, 51), (5, 5, 5, 30), (100, 60, 130, 80)])
def test_move_or_addition_creates_no_defect(box):
    images = [make_image(LEFT, RIGHT)]
    assert list_applied_kinds(images, make_estimates(images, box, box)) == ["wrong class"]


def test_relabel_creates_no_duplicate():
    images = [make_image(LEFT, LEFT)]
    estimates = make_estimates(images)
    estimates.better_box[0] = 0
    assert list_applied_kinds(images, estimates) == ["missing"]
    estimates.spurious[1] = 0.86
    assert list_applied_kinds(images, estimates) == ["wrong class", "missing", "spurious"]


def test_reversed_corners_are_sorted_outside_make_image():
    images = [make_image((130, 50, 80, 10))]
    assert "loose box" in list_applied_kinds(images, make_estimates(images, (80, 10, 130, 50)))


def test_accurate_mask_prevents_deletion_unless_duplicated():
    boxes = (0, 0, 9, 9), (20, 0, 29, 9), (40, 0, 49, 9), (41, 0, 49, 9), (0, 0, 9, 9)
    outlines = [[x1, y1, x2, y1, x2, y2] for x1, y1, x2, y2 in boxes[:4]]
    outlines.append([0, 0, 0, 9, 9, 9])  # The same box as the first, but the other half of it.
    masks = {row: Polygons([outline]) for row, outline in enumerate(outlines)}
    images = [ImageBoxes.from_rows("a", (50, 50), [(box, 0, False) for box in boxes], masks=masks)]
    estimates = Estimates.unjudged(images)
    estimates.spurious[:3] = 0.99
    estimates.loose_mask[:] = 0.01, 0.99, 0.01, 0.01, 0.01
    assert sorted((finding.row, finding.applied) for finding in list_findings(images, estimates, 0.5)) == [
        (0, False),
        (1, True),
        (2, True),
    ]


@pytest.mark.parametrize(
    ("region", "expected"),
    [((10, 60, 30, 80), []), ((0, 55, 120, 90), [False]), ((20, 70, 20, 70), [False]), ((50, 60, 70, 80), [True])],
    ids=["same object", "inside region", "around point", "elsewhere"],
)
def test_missing_object_in_ignored_region_is_not_added(region, expected):
    images = [make_image(LEFT, ignored_regions=[region])]
    findings = list_findings(images, make_estimates(images, missing_box=(10, 60, 30, 80)), 0.85)
    assert [finding.applied for finding in findings if finding.kind == "missing"] == expected
