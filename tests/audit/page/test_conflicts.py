"""Several reviewers on one audit."""

from reviews import CAT, DOG, FREE, LEFT, RIGHT, TIGHT, TRUCK, ZEBRA, make_decision, save_decisions

from noisy_det.audit.findings import Finding
from noisy_det.audit.review.apply import apply

WIDE = (2, 2, 64, 60)


def apply_two_answers(audit, output_directory, first, second):
    """Apply Ann's and Bob's (class name, box) for the first annotation."""
    decisions = [
        make_decision(audit, 0, 0, "change", *first),
        make_decision(audit, 0, 0, "change", *second, reviewer="Bob"),
    ]
    return apply(output_directory, save_decisions(output_directory.parent / "decisions.json", *decisions))


def test_conflict_between_profiles_is_shown_and_resolved(write_audit, open_page):
    write_audit()
    ann = open_page()
    bob = open_page()
    ann.fill("#reviewer", "Ann")
    ann.press_keys("Enter", "a", "a")
    bob.press_keys("r", "ArrowRight", "r")
    ann.apply_decisions()
    bob.reload()
    first_kinds = [card.locator(".kind").first.inner_text() for card in bob.locator(".card").all()]
    assert dict(zip(first_kinds, bob.get_statuses(), strict=True)) == {
        "loose box": "conflict",
        "missing": "in dataset/",
        "spurious": "decided here",
        "wrong class": "undecided",
    }
    assert bob.apply_decisions()["review"]["conflict"] == 1
    bob.reload()
    bob.select_option("#status", "conflict")
    assert "Ann: change to truck [14 14 44 46]" in bob.inner_text(".card")
    bob.locator(".reviewer", has_text="Ann").get_by_text("Agree").click()
    assert bob.apply_and_read()[:2] == [[(CAT, LEFT), (DOG, RIGHT)], [(TRUCK, TIGHT), (DOG, RIGHT), (DOG, FREE)]]


def test_box_conflict_draws_both_answers(write_audit, open_page, output_directory):
    apply_two_answers(write_audit([]), output_directory, ("truck", TIGHT), ("truck", WIDE))
    page = open_page()
    assert page.get_outlines(".reviewer .subject") == [TIGHT, WIDE]
    page.press_keys("e")
    assert page.get_outlines("#canvas .box.proposed") == [TIGHT, WIDE]


def test_accept_key_does_not_resolve_class_conflict(write_audit, open_page, output_directory):
    apply_two_answers(write_audit([]), output_directory, ("cat", LEFT), ("zebra", LEFT))
    page = open_page()
    page.press_keys("a")
    assert "disagree on the class" in page.inner_text("#toast")
    assert page.apply_decisions()["review"]["conflict"] == 1
    page.locator(".reviewer", has_text="Bob").get_by_text("Agree").click()
    assert page.apply_and_read()[0][0] == (ZEBRA, LEFT)


def test_class_key_does_not_resolve_box_conflict(write_audit, open_page, output_directory):
    apply_two_answers(write_audit([]), output_directory, ("truck", TIGHT), ("truck", WIDE))
    page = open_page()
    page.press_keys("2")
    assert page.get_statuses() == ["conflict"]
    page.press_keys("e")
    page.drag((50, 30), (56, 30))
    page.press_keys("Escape")
    assert page.apply_and_read()[0][0] == (CAT, (10, 10, 56, 50))


def test_conflict_count_matches_summary(write_audit, open_page, output_directory):
    findings = [
        Finding("wrong class", 0, 0, 0.2, LEFT, CAT, False),
        Finding("loose box", 0, 0, 0.1, TIGHT, TRUCK, False),
    ]
    summary = apply_two_answers(write_audit(findings), output_directory, ("cat", TIGHT), ("zebra", WIDE))
    page = open_page()
    assert page.inner_text("#counts").endswith(f"{summary['review']['conflict']} in conflict")
    assert page.get_statuses() == ["conflict"]


def test_edits_to_different_fields_do_not_conflict(write_audit, open_page):
    write_audit([Finding("wrong class", 0, 0, 0.6, LEFT, CAT, False)])
    ann = open_page()
    bob = open_page()
    ann.locator(".choice", has_text="cat").click()
    bob.press_keys("e")
    bob.drag((50, 30), (60, 30))
    bob.press_keys("Escape")
    ann.apply_decisions()
    assert bob.apply_and_read()[0][0] == (CAT, (10, 10, 60, 50))
