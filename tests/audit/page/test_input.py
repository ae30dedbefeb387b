"""No key or click reaches a card that the reviewer did not choose."""

import pytest

from noisy_det.audit.findings import Finding

expect = pytest.importorskip("playwright.sync_api").expect


def create_missing_objects(count):
    boxes = [(index % 100, index // 100 / 8, index % 100 + 9, 80) for index in range(count)]
    return [
        Finding("missing", index % 3, -1, 0.8 - index / 2e5, box, index % 4, False) for index, box in enumerate(boxes)
    ]


def get_decided_indices(page):
    return [index for index, status in enumerate(page.get_statuses()) if status != "undecided"]


@pytest.mark.parametrize("card_index", [3, 47], ids=["end of row", "end of page"])
def test_double_click_decides_one_card(write_audit, open_page, card_index):
    write_audit(create_missing_objects(100))
    page = open_page()
    page.get_card(card_index).locator(".accept").dblclick(delay=40)
    assert get_decided_indices(page) == [card_index]
    assert len(page.evaluate("Object.keys(localStorage).filter(key => key.includes(':action:'))")) == 1


def test_click_does_not_move_cards(write_audit, open_page):
    write_audit(create_missing_objects(12))
    page = open_page()
    bounds = page.get_card(3).bounding_box()
    page.get_card(3).locator(".accept").click()
    assert page.get_card(3).bounding_box() == bounds


def test_double_click_on_image_only_opens_editor(write_audit, open_page):
    write_audit()
    page = open_page()
    for index in range(4):
        page.get_card(index).locator(".after .frame").dblclick(delay=20)
        assert page.inner_text("#selection .id") == page.get_card(index).locator(".id").inner_text()
        page.press_keys("Escape")
    assert get_decided_indices(page) == []


def test_held_key_decides_one_card(write_audit, open_page):
    write_audit()
    page = open_page()
    for _ in range(3):
        page.keyboard.down("a")
    assert get_decided_indices(page) == [0]


def test_space_does_not_repeat_clicked_button(write_audit, open_page):
    write_audit()
    page = open_page()
    page.press_keys("a", "a")
    page.click("#undo")
    page.press_keys("Space")
    assert get_decided_indices(page) == [0]


@pytest.mark.parametrize("selector", ["#reviewer", "#class", "main .class-field >> nth=0"])
def test_typing_in_control_triggers_no_shortcut(write_audit, open_page, selector):
    write_audit()
    page = open_page()
    page.focus(selector)
    page.keyboard.type("cat zebra dog 1")
    assert page.inner_text("#download").endswith("(0)")


def test_keys_follow_scroll_and_focus(write_audit, open_page):
    write_audit(create_missing_objects(40))
    page = open_page()
    page.evaluate("scrollTo(0, 2000)")
    expect(page.locator(".card.current")).to_be_in_viewport(ratio=0.5)
    page.press_keys("a")
    expect(page.locator(".card.pending")).to_be_in_viewport(ratio=0.5)
    page.get_card(30).locator(".edit").focus()
    expect(page.get_card(30)).to_be_in_viewport(ratio=0.8)
    page.press_keys("r")
    assert get_decided_indices(page)[1:] == [30]


def test_key_on_off_screen_card_only_reveals_it(write_audit, open_page):
    write_audit()
    page = open_page(viewport={"width": 390, "height": 700})
    page.press_keys("a")
    assert get_decided_indices(page) == []
    expect(page.get_card()).to_be_in_viewport(ratio=0.9)


def test_fifty_thousand_findings_are_paginated_and_stored(write_audit, open_page):
    write_audit(create_missing_objects(50_000))
    page = open_page()
    page.click("#next")
    assert page.locator(".card").count() == 48
    assert page.inner_text("#position").endswith("96 of 50,000")
    page.click("#reject-all")
    page.reload()
    assert page.inner_text("#counts").startswith("50,000 decided here")
    assert not page.is_visible("#storage-error")
