"""A key or a click on one card records what the reviewer meant, and nothing else."""

import pytest
from reviews import CAT, DOG, FREE, LEFT, RIGHT, TIGHT, TRUCK, ZEBRA, read_table

from noisy_det.audit.findings import Finding


def create_loose_box(confidence):
    return Finding("loose box", 0, 0, confidence, TIGHT, TRUCK, confidence >= 0.8)


def create_wrong_class(confidence):
    return Finding("wrong class", 0, 0, confidence, LEFT, CAT, confidence >= 0.8)


def test_keys_record_decisions(write_audit, open_page):
    write_audit()
    page = open_page()
    assert page.inner_text("#errors-left") == "At least 2 errors left · 5 undecided findings"
    page.press_keys("a", "r", "c", "z", "Enter")
    page.reload()
    assert page.get_statuses() == ["decided here"] * 3 + ["undecided"]
    assert page.inner_text("#errors-left") == "At least 0 errors left · 1 undecided finding"
    page.press_keys("2")
    assert page.apply_and_read()[:2] == [[(CAT, LEFT), (ZEBRA, RIGHT)], [(TRUCK, TIGHT), (DOG, RIGHT)]]
    page.reload()
    assert page.get_statuses() == ["in dataset/"] * 4
    assert page.inner_text("#download").endswith("(0)")


def test_accept_takes_checked_proposals(write_audit, open_page):
    write_audit()
    page = open_page()
    card = page.get_card(2)
    assert card.locator(".kind").all_inner_texts() == ["spurious", "wrong class"]
    card.get_by_label("wrong class").check()
    assert not card.get_by_label("spurious").is_checked()
    card.locator(".accept").click()
    assert page.apply_and_read()[0] == [(CAT, LEFT), (CAT, RIGHT)]


@pytest.mark.parametrize("selector", [".card .accept", "#accept-all"])
def test_accept_takes_typed_class(write_audit, open_page, selector):
    write_audit([create_wrong_class(0.6)])
    page = open_page()
    page.fill(".class-field", "zebra")
    assert page.inner_text(".after .caption") == "zebra"
    page.click(selector)
    assert page.apply_and_read()[0][0] == (ZEBRA, LEFT)


def test_typed_class_survives_decision_on_same_image(write_audit, open_page):
    write_audit()
    page = open_page()
    page.get_card(3).locator(".class-field").fill("zeb")
    page.get_card(2).locator(".reject").click()
    page.get_card(3).locator(".accept").click()
    assert page.apply_and_read()[0] == [(ZEBRA, LEFT), (DOG, RIGHT)]


@pytest.mark.parametrize("query", ["horse", "r"])
def test_accept_refuses_unknown_or_ambiguous_class(write_audit, open_page, query):
    write_audit([create_wrong_class(0.6)])
    page = open_page()
    page.fill(".class-field", query)
    page.click(".accept")
    assert page.get_statuses() == ["undecided"]
    assert query in page.inner_text("#toast")


@pytest.mark.parametrize(("confidence", "expected_box"), [(0.01, LEFT), (0.6, LEFT), (0.9, TIGHT)])
def test_class_key_leaves_box_undecided(write_audit, open_page, output_directory, confidence, expected_box):
    write_audit([create_loose_box(confidence)])
    page = open_page()
    if confidence < 0.3:
        page.click("#long-tail")
    page.press_keys("2")
    assert page.get_statuses() == ["partly decided"]
    assert page.apply_and_read()[0][0] == (CAT, expected_box)
    decisions = {row["kind"]: row["decision"] for row in read_table(output_directory / "findings.csv")}
    assert decisions == {"loose box": "", "wrong class": "corrected"}


def test_class_key_includes_proposal_checked_by_reviewer(write_audit, open_page):
    write_audit([create_wrong_class(0.6), create_loose_box(0.1)])
    page = open_page()
    page.get_by_label("loose box").check()
    page.locator(".choice", has_text="dog").click()
    assert page.apply_and_read()[0][0] == (DOG, TIGHT)


def test_kind_filter_limits_reject_key(write_audit, open_page):
    write_audit([create_wrong_class(0.95), create_loose_box(0.6)])
    page = open_page()
    page.select_option("#kind", "loose box")
    page.press_keys("r")
    assert page.apply_and_read()[0][0] == (CAT, LEFT)


def test_accept_on_rejected_card_records_nothing(write_audit, open_page):
    write_audit()
    page = open_page()
    page.press_keys("r", "ArrowLeft", "a")
    assert "No proposal is checked" in page.inner_text("#toast")
    page.press_keys("u")
    assert page.get_statuses() == ["undecided"] * 4


def test_accepting_object_keeps_decision_on_nearby_annotation(write_audit, open_page):
    write_audit([Finding("spurious", 0, 0, 0.7, LEFT, TRUCK, False), Finding("missing", 0, -1, 0.6, LEFT, CAT, False)])
    page = open_page()
    page.press_keys("a")
    page.apply_decisions()
    page.reload()
    page.locator(".card", has_text="missing").locator(".choice", has_text="cat").click()
    assert page.apply_and_read()[0] == [(DOG, RIGHT), (CAT, LEFT)]


def test_class_key_adds_proposed_object(write_audit, open_page):
    write_audit([Finding("missing", 0, -1, 0.6, FREE, DOG, False)])
    page = open_page()
    page.press_keys("2")
    assert page.apply_and_read()[0][2] == (CAT, FREE)
