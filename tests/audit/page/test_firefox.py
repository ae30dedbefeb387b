"""Browser-specific behaviour in Firefox: the storage of a file: URL, and downloads."""

import shutil
import socket

import pytest
from reviews import DOG, RIGHT, TIGHT, TRUCK, build_yolo_dataset, read_annotations, write_audit

from noisy_det.audit.review.apply import apply

marionette = pytest.importorskip("marionette_driver.marionette")
FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")


@pytest.mark.skipif(not FIREFOX, reason="needs Firefox")
def test_decisions_persist_and_download(tmp_path):
    from marionette_driver import Wait

    output_directory = tmp_path / "out"
    download_path = tmp_path / "decisions.json"
    write_audit(build_yolo_dataset(tmp_path / "in"), output_directory)
    prefs = {"browser.download.folderList": 2, "browser.download.dir": str(tmp_path)}
    with socket.socket() as probe_socket:
        probe_socket.bind(("127.0.0.1", 0))
        port = probe_socket.getsockname()[1]
    browser = marionette.Marionette(bin=FIREFOX, port=port, headless=True, prefs=prefs, gecko_log=str(tmp_path / "log"))
    try:
        browser.start_session()
        browser.set_window_rect(width=1400, height=1100)
        browser.navigate((output_directory / "report.html").as_uri())
        browser.find_element("css selector", "body").send_keys("arru")
        apply(output_directory)
        browser.refresh()
        assert browser.find_element("id", "counts").text.startswith("2 decided here")
        browser.find_element("id", "download").click()
        Wait(browser, timeout=60).until(lambda _: download_path.exists() and download_path.stat().st_size)
    finally:
        browser.cleanup()
    assert apply(output_directory, download_path)["review"]["rejected"] == 1
    assert read_annotations(output_directory / "dataset")[1] == [(TRUCK, TIGHT), (DOG, RIGHT)]
