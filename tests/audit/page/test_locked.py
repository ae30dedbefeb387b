"""The page offers no edit that ``apply`` cannot make."""

import pytest
from reviews import CAT, DOG, FREE, LEFT, RIGHT, TRUCK, ZEBRA, build_yolo_dataset

from noisy_det.audit.audit import Audit
from noisy_det.audit.findings import Finding
from noisy_det.data import load
from noisy_det.data.results.estimates import Estimates


@pytest.fixture
def page(tmp_path, output_directory, open_page):
    """The first image has a locked truck, an ignored region, and no zebra."""
    dataset = load(build_yolo_dataset(tmp_path / "in"))
    dataset.images[0] = dataset.images[0]._replace(locked_rows=[0], ignored_regions=[FREE], excluded_labels=[ZEBRA])
    findings = [Finding("wrong class", 0, 0, 0.7, LEFT, CAT, False), Finding("spurious", 0, 1, 0.6, RIGHT, DOG, False)]
    Audit(dataset, Estimates.unjudged(dataset.images), findings).write(output_directory)
    return open_page()


def test_locked_shape_takes_no_edit(page):
    page.press_keys("a", "d", "2", "e")
    assert page.locator("#canvas .handle").count() == 0
    assert page.locator("#selection :is(.accept, .delete, .choice, input):enabled").count() == 0
    assert page.inner_text("#download").endswith("(0)")


def test_ignored_region_is_drawn_and_not_added(page):
    page.press_keys("e", "w", "n")
    assert page.get_outlines("#canvas .ignored") == [FREE]
    page.drag(FREE[:2], FREE[2:])
    assert page.inner_text("#download").endswith("(0)")


def test_absent_class_cannot_be_assigned(page):
    card = page.get_card(1)
    assert card.locator(".choice:disabled").all_inner_texts() == ["4zebra"]
    card.locator(".class-field").fill("zebra")
    card.locator(".accept").click()
    assert page.inner_text("#download").endswith("(0)")
    card.locator(".choice", has_text="truck").click()
    assert page.apply_and_read()[0][1] == (TRUCK, RIGHT)
