"""The editor for a whole image, including masks and tiny objects."""

import numpy as np
import pytest
from mask_fixtures import ColourSegmenter, create_ring_region, write_layout, write_mask_audit
from PIL import Image
from reviews import CAT, DOG, LEFT, RIGHT, TIGHT, TRUCK, write_audit

import noisy_det
from noisy_det.audit.findings import Finding
from noisy_det.data.masks.encoding import Region
from noisy_det.data.results.image_issues import ImageIssue

TINY_BOX = (3580, 2500, 3588, 2508)  # It straddles a tile boundary.


def test_boxes_are_dragged_selected_deleted_and_drawn(write_audit, open_page):
    write_audit()
    page = open_page()
    page.press_keys("e", "w")
    assert page.locator("#canvas text").all_text_contents() == ["dog", "dog?", "truck"]
    page.press_keys("-")
    page.drag((44, 30), (60, 33))
    page.drag((14, 14), (-2, 5))
    page.drag((90, 30), (90, 30))
    page.press_keys("d", "w", "n")
    page.drag((110, 85), (80, 60))
    page.press_keys("c", "c", "a", "Enter", "Escape")
    page.reload()
    assert page.apply_and_read()[1] == [(TRUCK, (0, 5, 60, 46)), (CAT, (80, 60, 110, 85))]
    page.reload()
    page.locator(".card", has_text="add cat").locator(".delete").click()
    assert page.apply_and_read()[1] == [(TRUCK, (0, 5, 60, 46))]


@pytest.mark.parametrize(("kind", "box", "label"), [("wrong class", LEFT, CAT), ("loose box", TIGHT, TRUCK)])
@pytest.mark.parametrize("following_keys", ["", "a"])
def test_drag_does_not_accept_unlikely_proposal(write_audit, open_page, kind, box, label, following_keys):
    write_audit([Finding(kind, 0, 0, 0.01, box, label, False)])
    page = open_page()
    page.click("#long-tail")
    page.press_keys("e")
    page.drag((50, 30), (60, 30))
    page.press_keys(*following_keys, "Escape")
    assert page.apply_and_read()[0][0] == (TRUCK, (10, 10, 60, 50))


def test_drag_keeps_applied_class(write_audit, open_page):
    write_audit([Finding("wrong class", 0, 0, 0.95, LEFT, CAT, True)])
    page = open_page()
    page.press_keys("e")
    page.drag((50, 30), (60, 30))
    page.press_keys("Escape")
    assert page.apply_and_read()[0][0] == (CAT, (10, 10, 60, 50))


def test_keys_during_drag_record_nothing(write_audit, open_page):
    write_audit()
    page = open_page()
    page.press_keys("e")
    page.move_pointer((44, 30))
    page.mouse.down()
    page.move_pointer((60, 30))
    page.press_keys("ArrowRight", "d", "Escape")
    page.mouse.up()
    page.press_keys("n", "d")
    assert page.is_visible("#editor")
    assert page.get_statuses() == ["undecided"] * 4


def test_box_drawn_without_selection_needs_class(write_audit, open_page):
    write_audit([], image_faults=[ImageIssue("no class", 0, -1, 0.9)])
    page = open_page()
    page.press_keys("e", "n")
    page.drag((20, 60), (50, 85))
    assert page.inner_text("#download").endswith("(0)")
    page.press_keys("2", "Escape")
    assert page.apply_and_read()[0][2] == (DOG, (20, 60, 50, 85))


def test_zoom_keeps_selected_box_in_view(write_audit, open_page):
    write_audit([Finding("spurious", 0, 1, 0.6, RIGHT, DOG, False)])
    page = open_page()
    page.press_keys("e", "w", *"+" * 4)
    x, y, width, height = page.get_view_box()
    assert width < 30
    assert (x + width / 2, y + height / 2) == pytest.approx((90, 30))


def test_tiny_object_on_large_image_is_sharp_and_editable(tmp_path, output_directory, open_page):
    x1, y1, x2, y2 = TINY_BOX
    pixels = np.zeros((3000, 4000), np.uint8)
    pixels[y1:y2, x1:x2:2] = 255  # Stripes of one pixel, which a downscaled thumbnail cannot show.
    for name in ("images", "labels"):
        (tmp_path / "in" / name).mkdir(parents=True)
    Image.fromarray(pixels).save(tmp_path / "in/images/0.png")
    (tmp_path / "in/labels/0.txt").write_text(f"0 {(x1 + 4) / 4000} {(y1 + 4) / 3000} {8 / 4000} {8 / 3000}\n")
    (tmp_path / "in/classes.txt").write_text("cat\ndog\n")
    write_audit(tmp_path / "in", output_directory, [Finding("wrong class", 0, 0, 0.6, TINY_BOX, DOG, False)])
    page = open_page()
    page.locator(".before .frame").screenshot(path=tmp_path / "card.png")
    screenshot = np.array(Image.open(tmp_path / "card.png").convert("RGB")).min(2)
    is_bright = screenshot[len(screenshot) // 2] > 150
    assert np.count_nonzero(is_bright[1:] & ~is_bright[:-1]) >= 3
    assert page.locator(".before .subject").bounding_box()["width"] >= 32
    page.press_keys("e", "+")
    page.drag((x2, y1 + 4), (x2 + 2, y1 + 4))
    page.press_keys("Escape")
    assert page.apply_and_read() == [[(CAT, (x1, y1, x2 + 2, y2))]]


@pytest.mark.parametrize("encoding", ["polygons", "text"])
def test_masks_are_drawn_and_decided(tmp_path, output_directory, open_page, encoding):
    write_mask_audit(write_layout(f"coco {encoding}", tmp_path / "in"), output_directory)
    page = open_page()
    proposed_region = create_ring_region(5, 5)
    rasterize = """(area) => Array.from({length: 100}, (_, y) => Array.from({length: 200}, (_, x) =>
        area.isPointInFill(new DOMPoint(x + 0.5, y + 0.5))))"""
    before = Region.from_pixels(np.array(page.locator(".before .mask .area").first.evaluate(rasterize)))
    after = Region.from_pixels(np.array(page.locator(".after .mask .area").first.evaluate(rasterize)))
    assert (before.box, before.area) == ((10, 10, 50, 40), 1200)
    assert after.compute_iou(proposed_region) == 1
    page.press_keys("a")
    page.reload()
    page.press_keys("e")
    page.drag((198, 70), (170, 70))
    assert "drawn by apply" in page.inner_text("#selection")
    page.press_keys("Escape")
    noisy_det.apply(output_directory, page.download_decisions(), segmenter=ColourSegmenter())
    regions = noisy_det.load(output_directory / "dataset/set.json").images[0].decode_masks()
    assert regions[0].compute_iou(proposed_region) > 0.95
    assert regions[2].box == pytest.approx((108, 38, 170, 98), abs=1)
    assert open_page().get_statuses() == ["in dataset/"] * 2


def test_accept_all_keeps_proposed_masks(tmp_path, output_directory, open_page):
    write_mask_audit(write_layout("coco text", tmp_path / "in"), output_directory)
    page = open_page()
    page.click("#accept-all")
    assert page.apply_decisions()["review"]["accepted"] == 2
    regions = noisy_det.load(output_directory / "dataset/set.json").images[0].decode_masks()
    assert regions[0].compute_iou(create_ring_region(5, 5)) == 1
