"""The cards of habits, and marking images complete."""

import pytest
from reviews import DOG, FREE, LEFT, MEASURED_REPORT, RIGHT, TIGHT, TRUCK, build_yolo_dataset, write_habit_audit

from noisy_det.audit.audit import load_audit
from noisy_det.audit.sample_files import sample


@pytest.fixture
def data(tmp_path):
    return build_yolo_dataset(tmp_path / "in")


def get_habit_statuses(page):
    return page.locator(".habit .status").all_inner_texts()


def test_group_decision_is_undone_reversed_and_applied(data, output_directory, open_page):
    write_habit_audit(data, output_directory)
    page = open_page()
    assert page.inner_text("#headline") == "1 correction applied; 1 finding and 2 habits are worth reviewing"
    assert page.inner_text(".habit h2") == "truck: boxes are 25% wider than the object, 3 cases"
    assert page.get_outlines(".habit:first-child .after .subject > .halo") == [TIGHT] * 3
    assert page.locator("main .card").count() == 2
    page.click(".habit .accept")
    page.press_keys("u")
    assert get_habit_statuses(page) == ["undecided"] * 2 and page.locator("main .card").count() == 2
    page.click(".habit .reject")
    page.click(".habit .accept")
    page.click(".habit:last-child .accept")
    assert page.apply_and_read() == [*[[(TRUCK, TIGHT), (DOG, RIGHT), (DOG, FREE)]] * 2, [(TRUCK, TIGHT)]]
    page.reload()
    assert page.inner_text("#headline") == "6 corrections applied; 1 finding is worth reviewing"
    page.click(".habit:last-child .reject")
    assert page.apply_and_read()[0] == [(TRUCK, TIGHT), (DOG, RIGHT)]


def test_member_decision_outlasts_group_decision_and_rerun(tmp_path, data, output_directory, open_page):
    write_habit_audit(data, output_directory)
    page = open_page()
    page.click(".habit .show-members")
    assert page.locator("main .card").count() == 3
    page.locator("main .card", has_text="1.png").locator(".reject").click()
    page.click(".habit .accept")
    assert get_habit_statuses(page)[0] == "2 accepted · 1 rejected"
    assert [image[0][1] for image in page.apply_and_read()] == [TIGHT, LEFT, TIGHT]
    output_directory.rename(tmp_path / "first")
    write_habit_audit(data, output_directory, tmp_path / "first")
    page = open_page()
    assert sorted(get_habit_statuses(page)) == ["2 accepted", "undecided"]


def test_short_list_card_does_not_answer_habit(data, output_directory, open_page):
    write_habit_audit(data, output_directory)
    page = open_page()
    page.locator("main .card", has_text="0.png").locator(".accept").click()
    assert page.apply_and_read()[0][0][1] == LEFT


def test_measured_rates(data, output_directory, open_page):
    write_habit_audit(data, output_directory, **MEASURED_REPORT)
    page = open_page()
    assert "20% to 31%" in page.inner_text("#tiles") and "10 random images" in page.inner_text("#scope")
    page.click(".habit .accept")
    assert page.inner_text("#errors-left").startswith("About 6 errors left (0 to 11)")
    assert page.apply_decisions()["review"]["errors_left"] == 6


def test_completion_freezes_edits_and_closes_findings(data, output_directory, open_page):
    write_habit_audit(data, output_directory)
    sample(output_directory, 3)
    page = open_page()
    page.click(".habit:last-child .accept")
    page.click("#show-sample")
    page.click("main .edit")
    page.press_keys("m", "ArrowRight", "m", "ArrowRight", "m", "u")
    assert page.inner_text("#sample-progress").startswith("2 of 3")
    page.press_keys("m", "Escape")
    assert page.get_statuses() == ["image complete"] * 3
    assert page.apply_and_read() == [*[[(TRUCK, LEFT), (DOG, RIGHT), (DOG, FREE)]] * 2, [(TRUCK, LEFT)]]
    summary = load_audit(output_directory).summary()
    assert (summary["complete_images"], summary["review"]["undecided"], summary["review"]["conflict"]) == (3, 0, 0)
    page.reload()
    assert page.inner_text("#download") == "Download decisions (0)"
    page.locator("main .card", has_text="1.png").locator(".edit").click()
    page.click("#complete")
    page.press_keys("Escape")
    summary = page.apply_decisions()
    assert (summary["complete_images"], summary["review"]["undecided"]) == (2, 1)


def test_sampled_image_without_findings_is_corrected_and_completed(write_audit, output_directory, open_page):
    write_audit([])
    sample(output_directory, 1)
    page = open_page()
    page.click("#show-sample")
    page.click("main .edit")
    page.press_keys("n")
    page.drag(FREE[:2], FREE[2:])
    page.press_keys("2", "m", "Escape")
    assert sorted(map(len, page.apply_and_read())) == [2, 2, 3]
    assert load_audit(output_directory).summary()["complete_images"] == 1
