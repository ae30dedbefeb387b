"""Duplicates, sequences and other issues of whole images."""

import pytest
from review_page import UNIT_BOX
from reviews import (
    CAT,
    DOG,
    LEFT,
    RIGHT,
    TIGHT,
    TRUCK,
    ZEBRA,
    build_class_directories,
    build_yolo_dataset,
    read_files,
    read_table,
    write_audit,
)

from noisy_det.audit.findings import Finding
from noisy_det.data.results.image_issues import ImageIssue


@pytest.fixture
def open_group(tmp_path, output_directory, open_page):
    def open_group(kind):
        issues = [ImageIssue(kind, index, 0, 0.9) for index in range(1, 7)]
        write_audit(build_class_directories(tmp_path / "in"), output_directory, [], image_faults=issues)
        return open_page()

    return open_group


def test_sequence_has_nothing_checked(open_group):
    page = open_group("sequence")
    assert page.locator(".members input:checked").count() == 0
    page.press_keys("a")
    page.select_option("#kind", "sequence")
    page.click("#accept-all")
    assert page.get_statuses() == ["undecided"]
    page.get_by_label("remove").last.check()
    page.press_keys("a")
    assert page.apply_decisions()["review"]["removed_images"] == 1


@pytest.mark.parametrize(("kind", "key"), [("duplicate", "a"), ("sequence", "d")])
def test_removing_many_images_asks_first(open_group, kind, key):
    page = open_group(kind)
    page.accepts_dialogs = False
    page.press_keys(key)
    assert page.dialog_messages == [f"Remove 6 images ({kind}) from dataset/?"]
    assert page.get_statuses() == ["undecided"]
    page.accepts_dialogs = True
    page.press_keys(key)
    assert page.apply_decisions()["review"]["removed_images"] == 6


def test_accept_all_removes_images_only_under_kind_filter(open_group):
    page = open_group("duplicate")
    page.click("#accept-all")
    assert page.get_statuses() == ["undecided"]
    page.select_option("#kind", "duplicate")
    page.click("#accept-all")
    assert page.dialog_messages[0].startswith("Remove 6 images")
    assert page.apply_decisions()["review"]["removed_images"] == 6


def test_conflicting_copy_draws_both_annotations(tmp_path, output_directory, open_page):
    directory = build_yolo_dataset(tmp_path / "in", [[(TRUCK, LEFT)], [(ZEBRA, TIGHT), (DOG, RIGHT)]])
    write_audit(directory, output_directory, [], image_faults=[ImageIssue("conflicting copy", 1, 0, 0.9)])
    page = open_page()
    assert page.get_outlines(".members .box") == [LEFT, TIGHT, RIGHT]
    assert page.locator(".members text").all_text_contents() == ["truck", "zebra", "dog"]


def test_removed_image_closes_its_findings(write_audit, open_page, output_directory):
    write_audit(image_faults=[ImageIssue("duplicate", 0, 2, 0.9)])
    page = open_page()
    page.get_card(4).locator(".accept").click()
    assert page.get_statuses() == ["undecided"] * 2 + ["image removed"] * 2 + ["decided here"]
    assert page.inner_text("#errors-left").endswith("2 undecided findings")
    assert page.apply_decisions()["review"]["undecided"] == 2
    assert {row["applied"] for row in read_table(output_directory / "findings.csv")} == {"no"}
    page.reload()
    assert page.get_statuses().count("image removed") == 2


def test_last_copy_is_not_checked_for_removal(write_audit, open_page):
    write_audit([], image_faults=[ImageIssue("no class", 0, -1, 0.95), ImageIssue("duplicate", 1, 0, 0.9)])
    page = open_page()
    page.press_keys("a", "a")
    assert page.apply_decisions()["review"]["removed_images"] == 1


def test_classification_filters_and_groups(tmp_path, output_directory, open_page):
    proposals = [(0, DOG, 0.8), (1, DOG, 0.7), (2, CAT, 0.6), (3, TRUCK, 0.6), (6, CAT, 0.3)]
    findings = [Finding("wrong class", image, 0, score, UNIT_BOX, label, False) for image, label, score in proposals]
    issues = [ImageIssue("duplicate", 5, 4, 0.9), ImageIssue("duplicate", 7, 4, 0.9)]
    write_audit(build_class_directories(tmp_path / "in"), output_directory, findings, image_faults=issues, new=[4])
    page = open_page()
    assert page.get_card().locator(".examples img").count() == 4
    for name, value, card_count in (("status", "new", 1), ("status", "", 6), ("confidence", "0.7", 3)):
        page.select_option(f"#{name}", value)
        assert page.locator(".card").count() == card_count
    page.locator("#confusions button", has_text="“dog” is really cat").click()
    assert page.locator(".card").count() == 1
    page.click("#reject-all")
    page.locator("#confusions button").first.click()
    page.click("#accept-all")
    page.locator(".tile", has_text="duplicate").click()
    page.get_by_label("remove").last.uncheck()
    page.press_keys("a")
    page.select_option("#kind", "")
    page.select_option("#status", "undecided")
    assert page.locator(".card").count() == 2
    page.apply_decisions()
    changed_paths = read_files(tmp_path / "in").keys() ^ read_files(output_directory / "dataset").keys()
    assert changed_paths == {"cat/0.png", "cat/1.png", "dog/cat_0.png", "dog/cat_1.png", "truck/1.png"}
