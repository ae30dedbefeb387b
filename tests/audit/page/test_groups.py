from grouped_audits import FORMULA_NAME, write_grouped_audit

ROBOFLOW_NAME = "Café {}_png.rf." + "0123456789abcdef" * 2 + ".png"


def test_chart_filter_and_search(tmp_path, output_directory, open_page):
    write_grouped_audit(tmp_path / "in", output_directory, ROBOFLOW_NAME)
    page = open_page()
    rows = page.locator("#field-rates button")
    assert rows.locator("> :first-child").all_text_contents() == [FORMULA_NAME, "(none)", "Ann"]

    rows.last.click()
    assert page.locator("main .card .name").all_inner_texts() == ["Café 7.png"]
    rows.first.click()
    assert page.locator("main .field-value").all_text_contents() == [FORMULA_NAME] * 6

    page.locator("#search").press_sequentially("CAFE\u0301 3.png")
    assert page.get_statuses() == ["undecided"]  # The typed A and C are not shortcuts.
    page.get_card().locator(".accept").click()
    page.reload()
    assert page.get_statuses() == ["decided here"]
