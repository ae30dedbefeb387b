"""Accept all, Reject all, and rejecting similar findings."""

import pytest
from reviews import CAT, DOG, FREE, LEFT, RIGHT, TIGHT, TRUCK, read_table

from noisy_det.audit.findings import Finding

MIXED_FINDINGS = [
    Finding("wrong class", 0, 0, 0.95, LEFT, CAT, True),
    Finding("spurious", 0, 1, 0.9, RIGHT, DOG, True),
    Finding("loose box", 0, 0, 0.7, TIGHT, TRUCK, False),
    Finding("loose box", 0, 1, 0.6, (72, 12, 104, 44), DOG, False),
    Finding("loose box", 1, 0, 0.6, TIGHT, TRUCK, False),
    Finding("spurious", 1, 0, 0.35, LEFT, TRUCK, False),
    Finding("loose box", 2, 0, 0.01, TIGHT, TRUCK, False),
    Finding("missing", 2, -1, 0.4, FREE, DOG, False),
]


@pytest.mark.parametrize(("button", "expected_box"), [("#accept-all", TIGHT), ("#reject-all", LEFT)])
def test_kind_filter_limits_bulk_action(write_audit, open_page, output_directory, button, expected_box):
    write_audit(MIXED_FINDINGS)
    page = open_page()
    page.select_option("#kind", "loose box")
    page.click(button)
    errors_left = page.inner_text("#errors-left")
    assert page.apply_and_read()[:2] == [[(CAT, expected_box)], [(TRUCK, expected_box), (DOG, RIGHT)]]
    rows = read_table(output_directory / "findings.csv")
    assert {row["kind"] for row in rows if row["decision"]} == {"loose box"}
    assert f"· {sum(not row['decision'] for row in rows)} undecided" in errors_left


@pytest.mark.parametrize("applies_between", [False, True])
def test_bulk_actions_on_two_kinds_accumulate(write_audit, open_page, applies_between):
    write_audit(MIXED_FINDINGS)
    page = open_page()
    page.select_option("#kind", "loose box")
    page.click("#accept-all")
    if applies_between:
        page.apply_decisions()
        page.reload()
    page.select_option("#kind", "wrong class")
    page.click("#reject-all")
    assert page.apply_and_read()[0] == [(TRUCK, TIGHT)]


def test_accept_all_takes_only_likely_proposals(write_audit, open_page):
    write_audit(MIXED_FINDINGS)
    page = open_page()
    page.click("#long-tail")
    page.click("#accept-all")
    assert page.dialog_messages[0].startswith("Accept 4 findings: 2 loose box, 1 wrong class, 1 spurious?")
    assert "Skipped" in page.dialog_messages[0]
    assert page.apply_and_read() == [[(CAT, TIGHT)], [(TRUCK, TIGHT), (DOG, RIGHT)], [(TRUCK, LEFT), (DOG, RIGHT)]]


def test_accept_all_follows_explicit_kind_and_confidence(write_audit, open_page):
    write_audit(MIXED_FINDINGS)
    page = open_page()
    page.select_option("#kind", "missing")
    page.select_option("#confidence", "0.3")
    page.click("#accept-all")
    assert "under 50%: 1" in page.dialog_messages[0]
    assert page.apply_and_read()[2][2] == (DOG, FREE)


def test_accept_all_respects_unchecked_proposal(write_audit, open_page):
    write_audit()
    page = open_page()
    page.get_by_label("loose box").uncheck()
    page.click("#accept-all")
    assert page.apply_and_read()[1] == [(TRUCK, LEFT), (DOG, RIGHT), (DOG, FREE)]


def test_reject_all_counts_reverted_corrections_and_can_be_cancelled(write_audit, open_page):
    write_audit()
    page = open_page()
    page.accepts_dialogs = False
    page.click("#reject-all")
    assert "Applied corrections that this reverts: 2" in page.dialog_messages[0]
    assert page.get_statuses() == ["undecided"] * 4


def test_reject_similar_matches_class_and_size(write_audit, open_page, output_directory):
    write_audit(
        [
            Finding("missing", 0, -1, 0.7, FREE, DOG, False),
            Finding("missing", 1, -1, 0.6, FREE, DOG, False),
            Finding("missing", 2, -1, 0.5, (60, 60, 88, 88), DOG, False),
            Finding("missing", 1, -1, 0.45, (60, 60, 90, 85), CAT, False),
            Finding("missing", 2, -1, 0.4, (0, 60, 8, 68), DOG, False),
            Finding("missing", 0, -1, 0.9, (60, 60, 90, 85), DOG, True),
        ]
    )
    page = open_page()
    page.press_keys("r")
    assert page.inner_text("#reject-similar").startswith("Reject 2 similar")
    page.press_keys("s")
    page.click("#toast .undo")
    assert page.get_statuses() == ["decided here"] + ["undecided"] * 5
    page.get_card(1).locator(".reject").click()
    page.click("#reject-similar")
    assert not page.dialog_messages
    page.apply_decisions()
    assert [row["decision"] for row in read_table(output_directory / "findings.csv")] == ["rejected"] * 3 + [""] * 3


def test_reject_similar_matches_direction_and_keeps_other_kinds(write_audit, open_page):
    write_audit(
        [
            Finding("wrong class", 1, 0, 0.95, LEFT, CAT, True),
            Finding("loose box", 0, 0, 0.7, TIGHT, TRUCK, False),
            Finding("loose box", 1, 0, 0.6, (12, 13, 47, 47), TRUCK, False),
            Finding("loose box", 2, 0, 0.5, (6, 6, 55, 55), TRUCK, False),
        ]
    )
    page = open_page()
    page.press_keys("r", "s")
    assert page.get_statuses() == ["decided here", "partly decided", "undecided"]
    assert page.apply_and_read()[1][0] == (CAT, LEFT)
