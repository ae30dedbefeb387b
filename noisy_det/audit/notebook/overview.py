"""An audit's summary as HTML, with its error rates and bar charts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import SHORTLIST_CONFIDENCE
from ..findings import WRONG_CLASS
from ..review.outcomes import Review
from ..summary import format_conclusion, format_progress, format_summary
from .markup import (
    KIND_COLOURS,
    MUTED_STYLE,
    ONE_LINE_STYLE,
    PANEL_STYLE,
    Markup,
    create_element,
    create_flow,
    create_kind_label,
    create_root,
)

MAX_BAR_COUNT = 6
CONFIDENCE_BIN_EDGES = SHORTLIST_CONFIDENCE, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0
"""The findings below the short list would dwarf the other bars."""

Bar = tuple[str, Mapping[str, float]]
"""A label, and the length of the bar's segment for each kind of finding."""


def render_overview(summary: Mapping[str, Any], review: Review) -> str:
    size = f"{summary['annotations']:,} annotations in {summary['images']:,} images."
    return create_root(
        create_element("div", "font-size:19px;font-weight:600", format_conclusion(summary)),
        create_element("div", MUTED_STYLE, f"{size} {format_progress(summary)}"),
        create_flow(*(_create_rate_panel(summary, kind) for kind in summary["noise"])),
        create_flow(
            _create_chart("Findings by confidence", _list_confidence_bars(review), "{:,.0f}"),
            _create_chart("Noisiest classes (lower bounds)", _list_rate_bars(summary["classes"], "name"), "{:.0%}"),
            _create_chart(
                f"Error rates by {summary['group_by']}", _list_rate_bars(summary["groups"], "group"), "{:.0%}"
            ),
            _create_chart(
                "Confused classes (given \N{RIGHTWARDS ARROW} likely)", _list_confusion_bars(summary), "{:,}"
            ),
        ),
        _create_habit_list(summary["habits"]),
        create_element(
            "details",
            "",
            create_element("summary", f"cursor:pointer;{MUTED_STYLE}", "Full summary"),
            create_element("pre", "", format_summary(summary)),
        ),
    )


def _create_rate_panel(summary: Mapping[str, Any], kind: str) -> Markup:
    rate = summary["noise"][kind]
    interval = summary["noise_intervals"].get(kind)
    headline = "unknown" if rate is None else f"{rate:.1%}" if interval else f"at least {rate:.1%}"
    return create_element(
        "div",
        f"{PANEL_STYLE};flex:1 1 170px;padding:8px 14px",
        create_kind_label(kind),
        create_element("div", "font-size:19px;font-weight:600", headline),
        create_element("div", MUTED_STYLE, "90% interval: {:.1%} to {:.1%}".format(*interval)) if interval else "",
        create_element("div", MUTED_STYLE, f"{summary['applied'][kind]:,} of {summary['findings'][kind]:,} applied"),
    )


def _list_confidence_bars(review: Review) -> list[Bar]:
    edges = CONFIDENCE_BIN_EDGES
    counts = {
        kind: np.histogram([finding.confidence for finding in review.findings if finding.kind == kind], edges)[0]
        for kind in KIND_COLOURS
    }
    return [
        (f"{edges[index]:.1f} to {edges[index + 1]:.1f}", {kind: int(bins[index]) for kind, bins in counts.items()})
        for index in reversed(range(len(edges) - 1))
    ]


def _list_rate_bars(entries: Sequence[Mapping[str, Any]], name_key: str) -> list[Bar]:
    """Return the highest error rates, each divided among the kinds.

    A class has no overall rate, so its kinds are combined as independent events, as on the review page.
    """
    bars: list[Bar] = []
    for entry in entries:
        rates = {kind: rate for kind, rate in entry["noise"].items() if rate}
        if rates:
            error_rate = entry.get("error_rate") or 1 - math.prod(1 - rate for rate in rates.values())
            scale = error_rate / sum(rates.values())
            bars.append((entry[name_key], {kind: rate * scale for kind, rate in rates.items()}))
    return sorted(bars, key=lambda bar: -sum(bar[1].values()))[:MAX_BAR_COUNT]


def _list_confusion_bars(summary: Mapping[str, Any]) -> list[Bar]:
    return [
        (f"{entry['given']} \N{RIGHTWARDS ARROW} {entry['likely']}", {WRONG_CLASS: entry["count"]})
        for entry in summary["confusions"][:MAX_BAR_COUNT]
    ]


def _create_chart(title: str, bars: Sequence[Bar], total_format: str) -> Markup:
    """Return a panel of stacked horizontal bars, or nothing if all are empty."""
    max_total = max((sum(lengths.values()) for _, lengths in bars), default=0)
    if not max_total:
        return Markup()
    lines = [_create_bar(label, lengths, max_total, total_format) for label, lengths in bars]
    return create_element(
        "div", f"{PANEL_STYLE};flex:1 1 260px;padding:8px 14px", create_element("b", "", title), *lines
    )


def _create_bar(label: str, lengths: Mapping[str, float], max_total: float, total_format: str) -> Markup:
    segments = [
        create_element(
            "div",
            f"width:{length / max_total:.1%};height:10px;background:{KIND_COLOURS[kind]}",
            title=kind,
        )
        for kind, length in lengths.items()
        if length
    ]
    return create_element(
        "div",
        "display:flex;align-items:center;gap:8px;margin-top:3px",
        create_element("div", f"width:42%;{ONE_LINE_STYLE}", label, title=label),
        create_element("div", "display:flex;flex:1", *segments),
        create_element("div", f"width:44px;text-align:right;{MUTED_STYLE}", total_format.format(sum(lengths.values()))),
    )


def _create_habit_list(habits: Sequence[Mapping[str, Any]]) -> Markup:
    if not habits:
        return Markup()
    lines = [
        create_element(
            "div", "", f"{habit['class']}: {habit['description']} ({habit['undecided']} of {habit['count']} undecided)"
        )
        for habit in habits[:MAX_BAR_COUNT]
    ]
    title = create_element("b", "", "Largest habits, which are corrected only by your decision")
    return create_flow(create_element("div", f"{PANEL_STYLE};flex:1;padding:8px 14px", title, *lines))
