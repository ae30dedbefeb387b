"""The report of a merge, as it appears in ``summary.json``, in the terminal and on the review page."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..data.box_ops import compute_iou
from ..data.results.consensus import Answer, ConsensusReport, Dispute
from .review.matching import group_by_key
from .review.outcomes import Review

MAX_PRINTED_ROWS = 30
MAX_NAME_WIDTH = 40


def summarize_consensus(report: ConsensusReport | None) -> dict[str, Any]:
    """Return the entry ``consensus`` of ``summary.json``, or no entry for an audit that is not a merge."""
    if report is None:
        return {}
    object_count = sum(row.objects for row in report.classes)
    agreed_count = sum(row.objects * (row.agreement or 0) for row in report.classes)
    consensus = {
        "objects": object_count,
        "agreement": round(agreed_count / max(object_count, 1), 4),
        "disagreements": len(report.disputes),
        "labellings": [row._asdict() for row in report.labellings],
        "classes": [row._asdict() for row in report.classes],
    }
    return {"consensus": consensus}


def format_consensus(summary: Mapping[str, Any]) -> Iterator[str]:
    """Yield the tables of reliability and agreement, each followed by a blank line, if ``summary`` is of a merge."""
    if not (consensus := summary.get("consensus")):
        return
    labellings = consensus["labellings"]
    yield from _format_table(
        ["labelling", "images", "annotations", *labellings[0]["noise"]],
        [
            [row["name"], row["images"], row["annotations"], *map(_format_fraction, row["noise"].values())]
            for row in labellings
        ],
    )
    classes = sorted((row for row in consensus["classes"] if row["objects"]), key=lambda row: row["agreement"])
    aspects = consensus["classes"][0]["disputed"]
    totals = [sum(row["disputed"][aspect] for row in classes) for aspect in aspects]
    yield from _format_table(
        ["class", "objects", "agreement", *(f"{aspect} differs" for aspect in aspects)],
        [
            ["all", consensus["objects"], _format_fraction(consensus["agreement"]), *totals],
            *(
                [row["name"], row["objects"], _format_fraction(row["agreement"]), *row["disputed"].values()]
                for row in classes
            ),
        ],
    )
    yield "Changes from the first input to the consensus:"


def list_card_answers(review: Review, report: ConsensusReport | None) -> list[Sequence[Answer]]:
    """Return the labellings' answers for each of ``review.items``, or an empty list if the audit is not a merge."""
    if report is None:
        return []
    disputes = group_by_key(((dispute.image, dispute.row), dispute) for dispute in report.disputes)

    def select_answers(candidates: Sequence[Dispute], members: Sequence[int]) -> Sequence[Answer]:
        if not candidates or candidates[0].row >= 0:
            return candidates[0].answers if candidates else []
        if not members:  # A reviewer has drawn this object.
            return []
        iou = compute_iou(review.findings[members[0]].box, [dispute.box for dispute in candidates])
        return candidates[int(iou.argmax())].answers

    return [select_answers(disputes.get((item.image, item.row), ()), item.members) for item in review.items]


def _format_fraction(fraction: float | None) -> str:
    return "unknown" if fraction is None else f"{fraction:.1%}"


def _format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    """The first column is aligned left, and a long name keeps its end."""
    cells = [[str(cell)[-MAX_NAME_WIDTH:] for cell in row] for row in (header, *rows[:MAX_PRINTED_ROWS])]
    name_width, *widths = (max(map(len, column)) for column in zip(*cells, strict=True))
    for name, *values in cells:
        yield "  ".join([name.ljust(name_width), *map(str.rjust, values, widths)])
    if len(rows) > MAX_PRINTED_ROWS:
        yield f"The other {len(rows) - MAX_PRINTED_ROWS} rows are in summary.json."
    yield ""
