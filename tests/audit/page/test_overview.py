"""The headline, the short list and the layout."""

import re
import shutil

import pytest
from reviews import FINDINGS, LEFT, RIGHT, TIGHT, TRUCK, build_yolo_dataset, write_audit

from noisy_det.audit.audit import Audit
from noisy_det.audit.findings import Finding
from noisy_det.data import load
from noisy_det.data.results.estimates import Estimates
from noisy_det.data.results.scores import Score, Validation

expect = pytest.importorskip("playwright.sync_api").expect


def compute_contrast_ratio(*css_colors):
    """Follow the definition in WCAG 2."""
    luminances = []
    for color in css_colors:
        channels = [int(value) / 255 for value in re.findall(r"\d+", color)[:3]]
        red, green, blue = (
            value / 12.92 if value < 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels
        )
        luminances.append(0.05 + 0.2126 * red + 0.7152 * green + 0.0722 * blue)
    return max(luminances) / min(luminances)


def test_page_opens_on_short_list(write_audit, open_page):
    write_audit(
        [
            Finding("loose box", 0, 0, 0.3, TIGHT, TRUCK, False),
            Finding("loose box", 1, 0, 0.29, TIGHT, TRUCK, False),
            Finding("spurious", 2, 1, 0.2, RIGHT, TRUCK, True),
            Finding("spurious", 2, 0, 0.01, LEFT, TRUCK, False),
        ]
    )
    page = open_page()
    assert page.inner_text("#headline") == "1 correction applied; 1 finding is worth reviewing"
    assert page.locator(".card").count() == 2
    page.get_by_text("Show 2 more, under 30%").click()
    page.reload()
    assert page.locator(".card").count() == 4
    page.get_by_text("Show the short list").click()
    assert page.locator(".card").count() == 2


def test_headline_without_edits(write_audit, open_page):
    write_audit([Finding("loose box", 0, 0, 0.1, TIGHT, TRUCK, False)])
    page = open_page()
    assert page.inner_text("#headline") == "No corrections applied; no finding is worth reviewing"
    assert page.is_visible("#empty")


def test_errors_left_is_unknown_when_nothing_was_judged(tmp_path, output_directory, open_page):
    dataset = load(build_yolo_dataset(tmp_path / "in"))
    Audit(dataset, Estimates.unjudged(dataset.images), []).write(output_directory)
    page = open_page()
    assert page.inner_text("#headline").startswith("No annotation could be judged")
    assert page.inner_text("#errors-left").startswith("Errors left: unknown")


def test_validation_scores(write_audit, open_page):
    write_audit(validation=Validation("accuracy", "val", 8, 0, Score("", 8, 0.9, 0.8, 0.02, 0.2), []))
    assert open_page().locator("#scores td").all_inner_texts() == ["All", "90.0", "80.0", "10.0", "2.0 to 20.0"]


def test_missing_thumbnails_are_reported(write_audit, open_page, output_directory):
    write_audit()
    shutil.rmtree(output_directory / "pictures")
    expect(open_page().locator("#image-error")).to_be_visible()


def test_names_are_escaped_and_truncated(tmp_path, output_directory, open_page):
    directory = build_yolo_dataset(tmp_path / "in")
    class_name = "</script><b id=x>/* script */"
    (directory / "classes.txt").write_text(f"{class_name}\ndog\ntruck\nzebra")
    for subdirectory, suffix in (("images", "png"), ("labels", "txt")):
        (directory / f"{subdirectory}/0.{suffix}").rename(directory / f"{subdirectory}/{'0' * 150}.{suffix}")
    write_audit(directory, output_directory, FINDINGS[:1])
    page = open_page()
    assert class_name in page.locator(".caption").all_inner_texts()
    assert page.locator("#x").count() == 0
    expect(page.locator(".id")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("color_scheme", ["light", "dark"])
def test_download_button_contrast(write_audit, open_page, color_scheme):
    write_audit()
    script = "node => [getComputedStyle(node).color, getComputedStyle(node).backgroundColor]"
    assert compute_contrast_ratio(*open_page(color_scheme=color_scheme).locator("#download").evaluate(script)) >= 4.5


def test_narrow_window_has_no_horizontal_overflow(write_audit, open_page):
    write_audit()
    page = open_page(viewport={"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.get_card().locator(".edit").click()
    assert page.locator("#canvas").bounding_box()["width"] > 300
