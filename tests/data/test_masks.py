import json

import numpy as np
import pytest
from layouts import replace_in_file, write_text
from mask_fixtures import FIRST, HEIGHT, LAYOUTS, WIDTH, write_layout, write_redrawn_copy
from pycocotools import mask as rle
from pycocotools.coco import COCO

from noisy_det import check
from noisy_det.data import load
from noisy_det.data.masks.contours import trace_polygons, trace_single_polygon
from noisy_det.data.masks.encoding import Bitmap, Polygons, Region, Runs, get_mask_encoding, try_decode_mask

SIZE = WIDTH, HEIGHT


@pytest.mark.parametrize("layout", LAYOUTS)
def test_written_mask_keeps_encoding_and_matches_box(layout, tmp_path):
    dataset = load(write_layout(layout, tmp_path / "in"))
    given = dataset.images[0]
    assert given.decode_masks()[0].box == (10, 10, 50, 40) and given.decode_masks()[0].area == 1200
    path, new = write_redrawn_copy(dataset, tmp_path / "out")
    image = load(path).images[0]
    images = tmp_path / "in" if "coco" in layout else None
    for row, expected in zip((0, 2), new, strict=True):
        assert image.decode_masks()[row].compute_iou(expected) > 0.95 and image.decode_masks()[row].box == expected.box
        assert image.boxes[row] == pytest.approx(expected.box, abs=1e-3)
        assert get_mask_encoding(image.masks[row]) == get_mask_encoding(given.masks[0])
    assert (
        image.decode_masks()[1].compute_iou(given.decode_masks()[1]) == 1 and check(path, images=images).defects == []
    )


@pytest.mark.parametrize("form", ["polygons", "lengths", "text"])
def test_pycocotools_agrees_with_written_area_and_box(form, tmp_path):
    path, _ = write_redrawn_copy(load(write_layout(f"coco {form}", tmp_path / "in")), tmp_path / "out")
    coco = COCO(path)
    for record in (coco.anns[1], coco.anns[3]):
        code = coco.annToRLE(record)
        assert rle.area(code) == record["area"] and rle.toBbox(code).tolist() == record["bbox"]
    assert coco.anns[2] == json.loads((tmp_path / "in/set.json").read_text())["annotations"][1]


@pytest.mark.parametrize("seed", range(20))
def test_rle_is_exact_and_polygons_keep_box(seed):
    rng = np.random.default_rng(seed)
    scale = int(rng.integers(1, 9))
    pixels = np.kron(rng.random(rng.integers(1, 7, 2)) < 0.6, np.ones((scale, scale), bool))
    pixels[0, 0] = True
    size = pixels.shape[::-1]
    region = Region.from_pixels(pixels)
    assert region.encode_rle(size).counts == rle.encode(np.asfortranarray(pixels, np.uint8))["counts"].decode()
    assert region.encode_rle(size).decode_region().compute_iou(region) == 1
    for rings in (trace_polygons(region), [trace_single_polygon(region)]):
        points = np.concatenate(rings)
        assert (*points.min(0), *points.max(0)) == region.box
        assert Polygons([ring.ravel() for ring in rings]).decode_region(size).compute_iou(region) > 0.9


def test_coco_numbers_may_be_strings(tmp_path):
    path = write_layout("coco lengths", tmp_path)
    write_text(path, json.dumps(json.loads(path.read_text(), parse_int=str)))
    assert load(path).images[0].decode_masks()[0].area == 1200


def test_yolo_row_keeps_track_id_and_line_ending(tmp_path):
    named = write_layout("yolo", tmp_path / "in")
    replace_in_file(tmp_path / "in/labels/a.txt", "\r\n", " 7\r\n")
    write_redrawn_copy(load(named), tmp_path / "out")
    lines = (tmp_path / "out/labels/a.txt").read_bytes().split(b"\r\n")
    assert len(lines) == 4 and lines[0].endswith(b" 7") and len(lines[0].split()) > 20


def test_labelme_bitmap_stays_bitmap(tmp_path):
    root = write_layout("labelme", tmp_path / "in")
    document = json.loads((root / "a.json").read_text())
    for shape in document["shapes"]:
        shape |= dict(shape_type="mask", mask="no picture")
    write_text(root / "a.json", json.dumps(document))
    assert load(root).images[0].decode_masks() == {}
    path, new = write_redrawn_copy(load(root), tmp_path / "out")
    image = load(path).images[0]
    assert isinstance(image.masks[2], Bitmap) and image.decode_masks()[0].compute_iou(new[0]) == 1


@pytest.mark.parametrize(
    "fields",
    [
        dict(keypoints=[20, 20, 2]),
        dict(attributes=dict(rotation=30)),
        dict(segmentation=FIRST),
        dict(segmentation=dict(size=[50, 50], counts=[0, 2500])),
    ],
)
def test_unsupported_geometry_has_no_editable_mask(fields, tmp_path):
    document = json.loads((path := write_layout("coco polygons", tmp_path)).read_text())
    document["annotations"][0] |= fields
    image = load(write_text(path, json.dumps(document))).images[0]
    assert image.masked == [0, 1] and list(image.masks) == [1]


@pytest.mark.parametrize(
    "mask",
    [
        Polygons([[1, 2, 3, 4]]),
        Polygons([[1, 2, 3, 4, 5, 6, 7]]),
        Polygons([[1, 2, 3, "x", 5, 6]]),
        Polygons([[1, 2, 30, float("nan"), 5, 60]]),
        Polygons([[1, 2, 3e9, 4, 5, 60]]),
        Polygons([[210, 110, 250, 110, 250, 150]]),
        Polygons([FIRST, None]),
        Runs([5, 5], *SIZE),
        Runs("0oooo", *SIZE),
        Runs("0ooooo1", *SIZE),
        Runs("55", *SIZE),
        Runs([WIDTH * HEIGHT], *SIZE),
    ],
)
def test_malformed_or_empty_mask_decodes_to_none(mask):
    assert try_decode_mask(mask, SIZE) is None
