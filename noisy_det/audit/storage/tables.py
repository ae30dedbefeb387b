"""Write ``findings.csv``, ``images.csv`` and ``groups.csv``."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ...data.records import DETECTION
from ...utils.output import escape_undecodable
from ..findings import GEOMETRY_KINDS, MISSING, SPURIOUS
from ..groups.summary import RATE_KEYS
from ..image_names import list_relative_paths
from ..review.outcomes import Review
from ..review.resolution import MergedDecision
from ..review.rows import list_finding_rows, list_image_rows
from ..summary import format_box
from .layout import FINDINGS_TABLE, GROUPS_TABLE, IMAGES_TABLE

CORNERS = "x1", "y1", "x2", "y2"
FINDING_COLUMNS = [
    *("image", "annotation", "kind", "confidence", "before", "after", "applied", "decision", "by", "split"),
    *(f"{prefix}_{name}" for prefix in ("given", "new") for name in ("class", *CORNERS)),
    "habit",
    "path",
]
IMAGE_COLUMNS = [
    *("image", "kind", "other image", "confidence", "split", "other split", "removed", "decision", "by"),
    *("path", "other path"),
]
GROUP_COLUMNS = ["group", "annotations", *RATE_KEYS, "judged"]
FORMULA_PREFIXES = "=", "+", "-", "@", "\t", "\r"
REVIEWER_SEPARATOR = "; "


def render_tables(
    review: Review,
    with_images_table: bool = False,
    finding_columns: Sequence[str] = FINDING_COLUMNS,
    image_columns: Sequence[str] = IMAGE_COLUMNS,
) -> dict[str, bytes]:
    """Return the tables by file name. Unless ``with_images_table`` is set, an empty ``images.csv`` is left out."""
    files = {FINDINGS_TABLE: render_csv(finding_columns, build_finding_rows(review))}
    image_rows = list(_build_image_rows(review))
    if image_rows or with_images_table:
        files[IMAGES_TABLE] = render_csv(image_columns, image_rows)
    return files


def render_unchecksummed_tables(review: Review) -> dict[str, bytes]:
    """Return the tables as the releases that stored no checksums wrote them, with fewer columns."""
    return render_tables(
        review,
        finding_columns=FINDING_COLUMNS[: FINDING_COLUMNS.index("habit")],
        image_columns=IMAGE_COLUMNS[: IMAGE_COLUMNS.index("path")],
    )


def render_group_table(summary: Mapping[str, Any]) -> dict[str, bytes]:
    """Return ``groups.csv`` by its file name, or nothing if ``summary`` has no groups."""
    if not summary["groups"]:
        return {}
    kind_columns = [kind.replace(" ", "_") for kind in summary["groups"][0]["noise"]]
    rows = ([*map(record.get, GROUP_COLUMNS), *record["noise"].values()] for record in summary["groups"])
    return {GROUPS_TABLE: render_csv([*GROUP_COLUMNS, *kind_columns], rows)}


def build_finding_rows(review: Review) -> Iterator[list[Any]]:
    has_boxes = review.dataset.task == DETECTION
    paths = list_relative_paths(review.dataset)

    def describe_annotation(label: str | None, box: Sequence[float]) -> tuple[str, list[Any]]:
        """Return an annotation as one text, and as the cells of its class and corners."""
        if label is None or not has_boxes:
            return label or "", [label, *[None] * len(CORNERS)]
        return f"{label} {format_box(box)}", [label, *box]

    for image_index, row, given, proposal, status, merged, _, habit in list_finding_rows(review):
        image = review.dataset.images[image_index]
        given_box = given.box if given else proposal.box
        before, given_cells = describe_annotation(given.label if given else None, given_box)
        after, new_cells = describe_annotation(
            None if proposal.kind == SPURIOUS else proposal.label,
            proposal.box if proposal.kind in GEOMETRY_KINDS else given_box,
        )
        yield [
            review.index.names[image_index],
            image.get_annotation_id(-1 if proposal.kind == MISSING else row),
            proposal.kind,
            proposal.confidence,
            before,
            after,
            proposal.applied,
            status,
            _format_reviewers(merged),
            image.split,
            *given_cells,
            *new_cells,
            habit,
            paths[image_index],
        ]


def escape_formula(cell: str) -> str:
    """Prevent a spreadsheet from evaluating a name as a formula."""
    return "'" + cell if cell.startswith(FORMULA_PREFIXES) else cell


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell[1:].startswith(FORMULA_PREFIXES) else cell


def _build_image_rows(review: Review) -> Iterator[list[Any]]:
    names = review.index.names
    images = review.dataset.images
    paths = list_relative_paths(review.dataset)
    removed = set(review.removed)
    for kind, image_index, other, confidence, status, merged in list_image_rows(review):
        yield [
            names[image_index],
            kind,
            names[other] if other >= 0 else "",
            confidence,
            images[image_index].split,
            images[other].split if other >= 0 else "",
            image_index in removed,
            status,
            _format_reviewers(merged),
            paths[image_index],
            paths[other] if other >= 0 else "",
        ]


def render_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> bytes:
    """Cells beyond ``header`` are omitted. No cell is evaluated as a formula by a spreadsheet."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(header)
    writer.writerows(map(_format_cell, header, row) for row in rows)
    return escape_undecodable(text.getvalue()).encode("utf-8-sig")


def _format_cell(column: str, value: Any) -> Any:
    if column == "confidence":
        return f"{value:.4f}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    return escape_formula(value) if isinstance(value, str) else value


def _format_reviewers(merged: MergedDecision | None) -> str:
    return REVIEWER_SEPARATOR.join(dict.fromkeys(decision.reviewer for decision in merged.decisions)) if merged else ""
