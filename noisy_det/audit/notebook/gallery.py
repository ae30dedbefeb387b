"""Cards that show findings before and after their edit."""

import base64
import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from PIL import Image

from ...data.records import DETECTION
from ...utils.errors import UsageError
from ..findings import GEOMETRY_KINDS, MISSING, SPURIOUS
from ..image_names import shorten_names
from ..review.outcomes import Review
from ..review.rows import FindingRow
from ..summary import format_box
from .drawing import draw_finding
from .markup import (
    MUTED_STYLE,
    ONE_LINE_STYLE,
    PANEL_STYLE,
    Markup,
    create_element,
    create_flow,
    create_kind_label,
    create_root,
)
from .selection import SelectedRow

BOX_CARD_WIDTH = 300
CLASS_CARD_WIDTH = 200
JPEG_QUALITY = 80


class Gallery:
    """The result of ``Audit.show``. A notebook displays ``html``, which embeds its images, and a terminal the text."""

    def __init__(self, html: str, text: str) -> None:
        self.html = html
        self.text = text

    def __repr__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return self.html


def draw_gallery(review: Review, rows: Sequence[SelectedRow], limit: int | None, directory: Path | None) -> Gallery:
    """Draw the first ``limit`` rows. The thumbnails in the audit's ``directory`` are used where they suffice."""
    if limit is not None and limit < 1:
        raise UsageError(f"limit must be at least 1 or None, not {limit}.")
    shown = rows[:limit]
    with ThreadPoolExecutor() as pool:
        cards = list(pool.map(partial(_create_card, review, directory), shown))
    footer = "" if rows else "No findings."
    if len(shown) < len(rows):
        footer = f"The first {len(shown)} of {len(rows):,} rows. Set limit to draw more."
    html = create_root(create_flow(*cards), create_element("div", MUTED_STYLE, footer))
    return Gallery(html, "\n".join([*(_format_line(review, row) for row in shown), footer]).strip())


def _create_card(review: Review, directory: Path | None, row: SelectedRow) -> Markup:
    finding = row.finding
    name = review.format_name(finding.image, finding.row)
    path = review.index.names[finding.image]
    short_name = shorten_names([path])[0] + name.removeprefix(path)
    width = BOX_CARD_WIDTH if review.dataset.task == DETECTION else CLASS_CARD_WIDTH
    before, after = _describe_edit(finding)
    confidence = f" {finding.proposal.confidence:.0%}"
    return create_element(
        "div",
        f"{PANEL_STYLE};width:{width}px",
        _create_line(create_element("b", "", f"Row {row.id}: "), short_name, title=name),
        _create_image(draw_finding(review, finding, directory), f"{name}: {before}, then {after}"),
        create_element("div", "display:flex", _create_caption("Before", before), _create_caption("After", after)),
        _create_line(create_kind_label(finding.proposal.kind), confidence),
        _create_line(create_element("span", MUTED_STYLE, _format_status(finding))),
        _create_line(f"Habit: {finding.habit}", title=finding.habit) if finding.habit else "",
    )


def _create_line(*children: str, title: str = "") -> Markup:
    return create_element("div", f"margin:3px 10px;{ONE_LINE_STYLE}", *children, title=title)


def _create_caption(heading: str, text: str) -> Markup:
    children = create_element("span", MUTED_STYLE, f"{heading} "), create_element("b", "", text)
    return create_element("div", "width:50%", _create_line(*children, title=text))


def _create_image(image: Image.Image | None, description: str) -> Markup:
    if image is None:
        return create_element("div", f"padding:60px 0;text-align:center;{MUTED_STYLE}", "The image cannot be read.")
    content = io.BytesIO()
    image.save(content, "JPEG", quality=JPEG_QUALITY, subsampling=0)  # Chroma subsampling blurs coloured outlines.
    source = f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
    return create_element("img", "display:block;width:100%;margin:0", src=source, alt=description)


def _describe_edit(finding: FindingRow) -> tuple[str, str]:
    proposal = finding.proposal
    before = "no box" if proposal.kind == MISSING or finding.given is None else finding.given.label or ""
    return before, "deleted" if proposal.kind == SPURIOUS else proposal.label


def _format_status(finding: FindingRow) -> str:
    return f"{finding.status or 'undecided'}, {'applied' if finding.proposal.applied else 'not applied'}"


def _format_line(review: Review, row: SelectedRow) -> str:
    finding = row.finding
    before, after = _describe_edit(finding)
    if finding.given and finding.proposal.kind in GEOMETRY_KINDS:
        before, after = map(format_box, (finding.given.box, finding.proposal.box))
    edit = f"{finding.proposal.kind} {finding.proposal.confidence:.0%}, {before} -> {after}"
    return f"{row.id} {review.format_name(finding.image, finding.row)}: {edit} ({_format_status(finding)})"
