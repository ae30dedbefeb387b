"""A Playwright driver for the review page."""

import shutil

from reviews import read_annotations

from noisy_det.audit.review.apply import apply

UNIT_BOX = (0, 0, 1, 1)


class ReviewPage:
    """Wraps a Playwright page, and forwards unknown attributes to it.

    Attributes:
        dialog_messages: The text of each confirmation dialog so far.
        accepts_dialogs: Whether the next ones are confirmed or cancelled.
    """

    def __init__(self, page, output_directory):
        self.page = page
        self.output_directory = output_directory
        self.dialog_messages = []
        self.accepts_dialogs = True
        page.on("dialog", self._handle_dialog)
        page.goto((output_directory / "report.html").as_uri())

    def __getattr__(self, name):
        return getattr(self.page, name)

    def _handle_dialog(self, dialog):
        self.dialog_messages.append(dialog.message)
        if self.accepts_dialogs:
            dialog.accept()
        else:
            dialog.dismiss()

    def press_keys(self, *keys):
        for key in keys:
            self.keyboard.press(key)

    def get_card(self, index=0):
        return self.locator("main .card").nth(index)

    def get_statuses(self):
        return self.locator("main .status").all_inner_texts()

    def get_view_box(self):
        return [float(value) for value in self.get_attribute("#canvas", "viewBox").split()]

    def get_outlines(self, selector):
        """Return x1, y1, x2, y2 of the boxes that match ``selector``."""
        script = "nodes => nodes.map(node => node.getBBox()).map(b => [b.x, b.y, b.x + b.width, b.y + b.height])"
        return [tuple(map(round, box)) for box in self.locator(selector).evaluate_all(script)]

    def move_pointer(self, image_point):
        script = "(canvas, [x, y]) => new DOMPoint(x, y).matrixTransform(canvas.getScreenCTM()).toJSON()"
        screen_point = self.locator("#canvas").evaluate(script, list(image_point))
        self.mouse.move(screen_point["x"], screen_point["y"], steps=2)

    def drag(self, start, end):
        """Drag in the editor between two points in image pixels."""
        self.move_pointer(start)
        self.mouse.down()
        self.move_pointer(end)
        self.mouse.up()

    def download_decisions(self):
        with self.expect_download() as download:
            self.click("#download")
        return shutil.copy(download.value.path(), f"{download.value.path()}.json")

    def apply_decisions(self):
        """Download the decisions, apply them, and return the summary."""
        return apply(self.output_directory, self.download_decisions())

    def apply_and_read(self):
        """Download the decisions, apply them, and return the annotations of the corrected data set."""
        self.apply_decisions()
        return read_annotations(self.output_directory / "dataset")
