import shutil

import pytest
import reviews
from review_page import ReviewPage
from reviews import FINDINGS, build_yolo_dataset


@pytest.fixture(scope="package")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def write_audit(tmp_path, output_directory):
    """Audit three images, each with a truck at ``LEFT`` and a dog at ``RIGHT``.

    The default findings give these cards: a loose box, a missing dog, a spurious dog that may be a cat, and a truck
    that is a cat. The last two are applied.
    """

    def write_audit(findings=FINDINGS, **fields):
        return reviews.write_audit(build_yolo_dataset(tmp_path / "in"), output_directory, findings, **fields)

    return write_audit


@pytest.fixture
def open_page(browser, output_directory):
    """Open the page in a new browser profile. A script error or a network request fails the test."""
    contexts = []
    errors = []

    def open_page(**settings):
        contexts.append(browser.new_context(**{"viewport": {"width": 1400, "height": 1100}, **settings}))
        page = contexts[-1].new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", errors.append)
        page.on("request", lambda request: request.url.startswith(("file:", "blob:")) or errors.append(request))
        return ReviewPage(page, output_directory)

    yield open_page
    for context in contexts:
        context.close()
    assert not errors
