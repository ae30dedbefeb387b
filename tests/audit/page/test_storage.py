"""Browser storage, undo and downloads."""

import json
from pathlib import Path

import pytest
from review_page import ReviewPage
from reviews import CAT, DOG, FREE, LEFT, RIGHT, TIGHT, TRUCK, ZEBRA, make_decision, read_annotations, save_decisions

from noisy_det.audit.review.apply import apply
from noisy_det.audit.storage.format_1 import Inheritance

expect = pytest.importorskip("playwright.sync_api").expect
STORED_RUN_ID = "d9539a25d614dabf"  # Browsers hold decisions on the default audit under this ID, so it must not change.


def test_undo_withdraws_downloaded_decision(write_audit, open_page, output_directory):
    write_audit()
    page = open_page()
    page.press_keys("ArrowRight", "a", "ArrowLeft", "ArrowLeft", "a")
    first_download = page.download_decisions()
    page.press_keys("u")
    assert page.get_statuses()[:2] == ["undecided", "decided here"]
    apply(output_directory, [page.download_decisions(), first_download])
    assert read_annotations(output_directory / "dataset")[1] == [(TRUCK, LEFT), (DOG, RIGHT), (DOG, FREE)]


def test_undo_withdraws_every_part_of_partial_answer(write_audit, open_page, output_directory):
    write_audit()
    page = open_page()
    page.get_card(2).locator(".choice", has_text="zebra").click()
    first_download = page.download_decisions()
    page.press_keys("u")
    assert apply(output_directory, [first_download, page.download_decisions()])["review"]["undecided"] == 5


@pytest.mark.parametrize(("name", "value"), [("kind", "missing"), ("status", "undecided"), ("status", "here")])
def test_undo_shows_card_under_filter(write_audit, open_page, name, value):
    write_audit()
    page = open_page()
    page.press_keys("a")
    page.select_option(f"#{name}", value)
    page.press_keys("u")
    assert page.locator(".card.current.undecided .kind").all_inner_texts() == ["loose box"]
    expect(page.locator(".card.current")).to_be_in_viewport()


def test_download_status(write_audit, open_page):
    write_audit()
    page = open_page()
    assert page.inner_text("#download-status") == ""
    page.press_keys("a", "r")
    assert page.inner_text("#download-status") == "2 not downloaded"
    page.download_decisions()
    page.reload()
    assert page.inner_text("#download-status") == "Downloaded; not applied yet"
    page.press_keys("u")
    assert page.inner_text("#download-status") == "1 not downloaded"
    page.apply_decisions()
    page.reload()
    assert page.inner_text("#download-status") == ""


def test_tabs_share_decisions(write_audit, open_page, output_directory):
    write_audit()
    first_tab = open_page()
    second_tab = ReviewPage(first_tab.context.new_page(), output_directory)
    first_tab.press_keys("a")
    second_tab.press_keys("ArrowRight", "r")
    expect(first_tab.locator("#download")).to_have_text("Download decisions (2)")


def test_download_includes_ledger(write_audit, open_page, output_directory, tmp_path):
    earlier = make_decision(write_audit(), 2, 0, "delete")
    apply(output_directory, save_decisions(tmp_path / "first.json", earlier))
    page = open_page()
    assert page.get_statuses() == ["undecided"] * 4 + ["in dataset/"]
    downloaded = json.loads(Path(page.download_decisions()).read_text())
    assert [entry["id"] for entry in downloaded["decisions"]] == [earlier.id]


def test_full_storage_is_reported_and_undo_still_works(write_audit, open_page):
    write_audit()
    page = open_page()
    page.press_keys("a")
    page.evaluate("() => { Storage.prototype.setItem = () => { throw new Error('full'); }; }")
    page.press_keys("u", "ArrowRight", "a")
    assert page.is_visible("#storage-error")
    assert page.apply_and_read()[1] == [(TRUCK, LEFT), (DOG, RIGHT), (DOG, FREE)]


def test_stored_format_1_decisions_are_imported(write_audit, open_page, output_directory):
    audit = write_audit()
    audit.inherited = Inheritance("old", [0, 1, 2, 3, 4], {})
    page = open_page()
    page.evaluate("localStorage.setItem('noisy-det:old', JSON.stringify({0: false, 2: true, 4: true}))")
    audit.update(output_directory)
    page.reload()
    assert page.apply_and_read()[:2] == [[(TRUCK, LEFT), (CAT, RIGHT)], [(TRUCK, TIGHT), (DOG, RIGHT)]]


def test_stored_format_3_actions_are_loaded(write_audit, open_page):
    write_audit()
    page = open_page()
    items = [
        ["1:0", 1, TRUCK, TIGHT],
        ["f3", 1, DOG, None],
        ["0:1", 1, ZEBRA, None, ["x-0"]],
        ["0:-1:0:1,2,9,9", 1, 0, None],
    ]
    action = {"id": "abc", "who": "Ann", "when": "2027-01-01T00:00:00.000Z", "bulk": False, "items": items}
    view = {"filters": {"status": "here", "kind": "", "confidence": ""}, "key": "f3"}
    for key, value in (("action:abc", action), ("place", view)):
        page.evaluate(
            "entry => localStorage.setItem(...entry)", [f"noisy-det:{STORED_RUN_ID}:{key}", json.dumps(value)]
        )
    page.reload()
    assert page.get_statuses() == ["decided here"] * 4
    assert page.apply_and_read() == [
        [(CAT, LEFT), (ZEBRA, RIGHT), (CAT, (1, 2, 9, 9))],
        [(TRUCK, TIGHT), (DOG, RIGHT), (DOG, FREE)],
        [(TRUCK, LEFT), (DOG, RIGHT)],
    ]
