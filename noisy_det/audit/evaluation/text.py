"""The result of ``noisy-det evaluate`` as text."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..findings import WRONG_CLASS
from ..groups.summary import format_name
from ..image_names import shorten_names
from ..summary import MAX_PRINTED_CLASSES, format_count, format_rate

MAX_PRINTED_ERRORS = 10


def format_evaluation(evaluation: Mapping[str, Any]) -> str:
    sections = ["\n".join(_format_split(split)) for split in evaluation["splits"]]
    if evaluation["audit_used_predictions"] or evaluation["excluded_edits"]:
        sections.append(
            f"The corrected labels leave out {format_count(evaluation['excluded_edits'], 'edit')} that relied on "
            "predictions, which would favour the model that made them."
        )
    return "\n\n".join(sections)


def _format_split(split: Mapping[str, Any]) -> Iterator[str]:
    counts = [format_count(split["images"], "image"), format_count(split["edits"], "correction")]
    if split["removed_images"]:
        counts.append(f"{format_count(split['removed_images'], 'image')} removed")
    if split["images_without_predictions"]:
        counts.append(f"{format_count(split['images_without_predictions'], 'image')} without a prediction")
    yield f"{format_name(split['name']) or 'All images'}: {', '.join(counts)}"
    yield f"Label errors: {', '.join(f'{kind} {format_rate(rate, None)}' for kind, rate in split['noise'].items())}"
    yield ""
    yield from _format_scores(split)
    if split["costly_errors"]:
        yield ""
        yield from _format_costly_errors(split)


def _format_scores(split: Mapping[str, Any]) -> Iterator[str]:
    primary_metric = next(iter(split["scores"]))
    rows = list(split["scores"].items())
    rows += [
        (f"  {format_name(record['name'])} ({record['annotations']})", record["scores"][primary_metric])
        for record in split["classes"][:MAX_PRINTED_CLASSES]
    ]
    rows.sort(key=lambda row: row[0] == primary_metric or row[0].startswith(" "))  # Classes follow their metric.
    header = "(95% intervals)"
    width = max(len(header), *(len(title) for title, _ in rows))
    yield f"{header:<{width}}{'given':>24}{'corrected':>24}{'difference':>26}"
    for title, scores in rows:
        given, corrected = (_format_score(scores[side], "") for side in ("given", "corrected"))
        yield f"{title:<{width}}{given:>24}{corrected:>24}{_format_score(scores['difference'], '+'):>26}"
    if len(split["classes"]) > MAX_PRINTED_CLASSES:
        yield "  --out FILE saves all classes."


def _format_score(score: Mapping[str, Any] | None, sign: str) -> str:
    if score is None:
        return "-"
    value, *bounds = (f"{100 * score[name]:{sign}.1f}" for name in ("value", "low", "high") if score[name] is not None)
    return f"{value} ({' to '.join(bounds) or 'too few'})"


def _format_costly_errors(split: Mapping[str, Any]) -> Iterator[str]:
    yield f"The suspected label errors that cost the most points of {next(iter(split['scores']))}:"
    yield f"{'cost':>7}{'confidence':>12}  finding"
    paths = shorten_names([error["path"] for error in split["costly_errors"]])
    for error, path in zip(split["costly_errors"][:MAX_PRINTED_ERRORS], paths, strict=False):
        class_name = error["given_class"] or error["new_class"]
        edit = f"{class_name} -> {error['new_class']}" if error["kind"] == WRONG_CLASS else class_name
        annotation = f" #{error['annotation']}" if error["annotation"] and "accuracy" not in split["scores"] else ""
        subject = f"{format_name(path)}{annotation}: {error['kind']}, {format_name(edit)}"
        yield f"{100 * error['cost']:>7.2f}{error['confidence']:>12.2f}  {subject}"
