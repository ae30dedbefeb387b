"""A data set's noise rates and the progress of its review, as JSON and as text."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..data import Dataset
from ..data.records import DETECTION, Array, concatenate_annotations
from ..data.results.estimates import Estimates
from ..data.results.scores import Validation
from ..data.splits import UNNAMED
from ..data.validation.defects import Defect
from . import SHORTLIST_CONFIDENCE
from .consensus import format_consensus, summarize_consensus
from .findings import KINDS, LOOSE_MASK, SPURIOUS, WRONG_CLASS
from .groups.summary import format_groups, format_name, summarize_groups
from .review.calibration import Calibration
from .review.decisions import ADD, CHANGE, DELETE, IMAGE, KEEP, OBJECT, Decision
from .review.errors_left import estimate_errors_left
from .review.habits import summarize_habits
from .review.outcomes import ACCEPTED, CONFLICT, CORRECTED, IMAGE_REMOVED, REJECTED, Outcome, Review
from .review.rows import list_finding_rows

FORMAT_VERSION = 1
MAX_CONFUSIONS = 50
MAX_PRINTED_CLASSES = 30
MAX_PRINTED_SOURCE_CLASSES = 5
PROGRESS_LABELS = {
    ACCEPTED: "accepted",
    REJECTED: "rejected",
    CORRECTED: "corrected by reviewers",
    CONFLICT: "in conflict",
    "removed_images": "images removed",
    "complete_images": "images complete",
    "image_removed": "closed with their image",
    "set_aside": "set aside",
}


def build_summary(
    review: Review,
    estimates: Estimates,
    defects: Sequence[Defect],
    validation: Validation | None,
    calibration: Calibration,
    inherited: Mapping[str, Any],
    group_by: str | None = None,
) -> dict[str, Any]:
    """Return the contents of ``summary.json``. ``inherited`` has the entries that a migrated audit keeps."""
    dataset = review.dataset
    _, _, labels = concatenate_annotations(dataset.images)
    kinds = _list_kinds(dataset, estimates)

    def describe_agreement(selection: Array | slice) -> dict[str, float | None]:
        return {"mask_agreement": estimates.agreement(selection)} if estimates.has_masks else {}

    def compute_rates(*selections: Array) -> dict[str, float | None]:
        return {kind: rate for kind, rate in estimates.rates(*selections).items() if kind in kinds}

    judged_count = int((estimates.judged | ~np.isnan(estimates.loose_mask)).sum())
    finding_counts = Counter(outcome.finding.kind for outcome in review.outcomes)
    applied_counts = Counter(outcome.finding.kind for outcome in review.outcomes if outcome.finding.applied)
    report = estimates.report
    errors_left = None
    errors_left_interval = None
    # A plain defect counts as judged, so only the rates tell whether a model has judged anything.
    if any(rate is not None for rate in inherited.get("noise", compute_rates()).values()):
        errors_left, errors_left_interval = estimate_errors_left(review, estimates, calibration)
    return {
        "version": FORMAT_VERSION,
        "task": dataset.task,
        "images": len(dataset.images),
        "annotations": len(labels),
        "judged": judged_count,
        "not_judged": len(labels) - judged_count,
        "noise": compute_rates(),
        "noise_intervals": {kind: list(bounds) for kind, bounds in estimates.intervals().items() if kind in kinds},
        "is_lower_bound": not report.rates,
        "reference_images": report.reference_image_count,
        "random_images": report.random_image_count,
        "complete_images": len(review.complete_indices),
        "sources": [
            {"name": source.name, "classes": [dataset.classes[label] for label in source.labels]}
            for source in report.sources
        ],
        "habits": summarize_habits(review),
        **describe_agreement(slice(None)),
        "findings": {kind: finding_counts[kind] for kind in kinds},
        "applied": {kind: applied_counts[kind] for kind in kinds},
        "edits": applied_counts.total() + len(review.removed),
        "suggestions": sum(map(_is_suggestion, review.outcomes)),
        "review": _count_statuses(review) | {"errors_left": errors_left, "errors_left_interval": errors_left_interval},
        "defects": dict(Counter(defect.kind for defect in defects)),
        "image_faults": dict(Counter(issue.kind for issue in review.image_issues)),
        "validation": validation and _encode_validation(validation),
        "classes": [  # An annotation counts towards its given class.
            {
                "name": name,
                "annotations": int((labels == label).sum()),
                "noise": compute_rates(labels == label, estimates.found_labels == label),
                **describe_agreement(labels == label),
            }
            for label, name in enumerate(dataset.classes)
        ],
        "splits": summarize_splits(dataset, estimates),
        "group_by": group_by,
        "groups": summarize_groups(review, estimates, group_by, compute_rates()) if group_by else [],
        "confusions": _list_confusions(dataset.classes, labels, estimates),
        **summarize_consensus(estimates.consensus),
        **inherited,
    }


def summarize_splits(dataset: Dataset, estimates: Estimates) -> list[dict[str, Any]]:
    """Return each split's ``name``, counts and ``noise`` rates, in the data set's order."""
    kinds = _list_kinds(dataset, estimates)
    splits = np.array([image.split for image in dataset.images], object)
    annotation_counts = np.array([len(image.labels) for image in dataset.images])
    records = []
    for name in dict.fromkeys(splits):
        is_member = splits == name
        rates = estimates.rates(is_member.repeat(annotation_counts), is_member[estimates.found_image])
        records.append(
            {
                "name": name,
                "images": int(is_member.sum()),
                "annotations": int(annotation_counts[is_member].sum()),
                "noise": {kind: rates[kind] for kind in kinds},
            }
        )
    return records


def format_summary(summary: Mapping[str, Any]) -> str:
    lines = [*format_consensus(summary), f"{'':<14}{'estimated':>24}{'suspects':>10}{'corrected':>11}"]
    for kind, rate in summary["noise"].items():
        estimate = format_rate(rate, summary["noise_intervals"].get(kind))
        lines.append(f"{kind:<14}{estimate:>24}{summary['findings'][kind]:>10}{summary['applied'][kind]:>11}")
    lines += ["", f"Judged {summary['judged']} of {summary['annotations']} annotations in {summary['images']} images."]
    lines += [*_format_rate_basis(summary), *_format_sources(summary)]
    if agreement := summary.get("mask_agreement"):
        lines.append(f"The segmenter agrees with the annotators' masks at an IoU of {agreement:.2f}.")
    for title, counts in (("Plain defects", summary["defects"]), ("Whole images", summary["image_faults"])):
        if counts:
            lines.append(f"{title}: {', '.join(f'{count} {kind}' for kind, count in counts.items())}.")
    lines += [*_format_habits(summary["habits"]), format_progress(summary)]
    if len(summary["splits"]) > 1 and summary["judged"]:
        lines += ["", *_format_splits(summary["splits"])]
    if summary["groups"]:
        lines += ["", *format_groups(summary["group_by"], summary["groups"])]
    if summary["validation"]:
        lines += _format_scores(summary["validation"])
    edits = f"Edits made: {summary['edits']}." if summary["edits"] else "No annotation was changed."
    return "\n".join([*lines, "", edits, format_conclusion(summary)])


def format_conclusion(summary: Mapping[str, Any]) -> str:
    """Return one sentence, such as "No sure errors; 22 findings are worth reviewing."."""
    applied_count = sum(summary["applied"].values())
    counts = {"finding": summary["suggestions"], "habit": sum(habit["undecided"] > 0 for habit in summary["habits"])}
    if not (summary["judged"] or applied_count or any(counts.values())):
        return "No annotation could be judged."
    applied = f"{format_count(applied_count, 'correction')} applied" if applied_count else "No sure errors"
    undecided = " and ".join(format_count(count, noun) for noun, count in counts.items() if count) or "no finding"
    return f"{applied}; {undecided} {'are' if sum(counts.values()) > 1 else 'is'} worth reviewing."


def format_progress(summary: Mapping[str, Any]) -> str:
    counts = summary["review"] | {"complete_images": summary["complete_images"]}
    parts = [f"{counts[key]} {label}" for key, label in PROGRESS_LABELS.items() if counts[key]]
    progress = ", ".join([*parts, f"{counts['undecided']} undecided"])
    if counts["errors_left"] is None:
        return f"Review: {progress}. The number of errors left is unknown, since the model judged nothing."
    errors = format_count(counts["errors_left"], "error")
    if interval := counts["errors_left_interval"]:
        return f"Review: {progress}. About {errors} left (90% interval: {interval[0]} to {interval[1]})."
    return f"Review: {progress}. At least {errors} left."


def list_notices(review: Review) -> Iterator[str]:
    """Yield a message for each decision that the corrected set does not follow."""
    for merged in review.conflicts:
        answers = "; ".join(f"{decision.reviewer}: {format_answer(decision)}" for decision in merged.decisions)
        yield f"Conflict, left as given: {review.format_name(merged.image, merged.row)} ({answers})"
    for decision, reason in review.unmatched_decisions:
        given = decision.given
        box = format_box(given.box) if given and review.dataset.task == DETECTION else None
        subject = " ".join(filter(None, [decision.image, given and given.label, box]))
        yield f"Set aside, since {reason}: {subject} ({decision.reviewer}: {format_answer(decision)})"
    for finding in review.blocked_edits:
        name = review.format_name(finding.image, finding.row)
        yield f"Not made, since a mask, a shape or the image cannot be edited that way: {name} ({finding.kind})"


def format_answer(decision: Decision) -> str:
    if decision.answer in (CHANGE, ADD):
        words = ["change to" if decision.answer == CHANGE else "add", decision.label]
        is_given_box = decision.answer == CHANGE and decision.given and decision.box == decision.given.box
        if decision.box and (decision.mask or not is_given_box):
            words.append(format_box(decision.box))
        if decision.mask:
            words.append("with a new mask")
        return " ".join(filter(None, words))
    if decision.subject == OBJECT:
        return "no object"
    if decision.answer == KEEP and decision.only_kind:
        return {WRONG_CLASS: "keep the class", SPURIOUS: "keep the object"}.get(decision.only_kind, "keep the box")
    return "remove the image" if (decision.subject, decision.answer) == (IMAGE, DELETE) else decision.answer


def format_rate(rate: float | None, interval: Sequence[float] | None) -> str:
    if rate is None:
        return "unknown"
    return f"{rate:.1%} ({interval[0]:.1%} to {interval[1]:.1%})" if interval else f"at least {rate:.1%}"


def format_box(box: Sequence[float]) -> str:
    return f"[{' '.join(f'{round(float(value), 1):g}' for value in box)}]"


def _list_kinds(dataset: Dataset, estimates: Estimates) -> list[str]:
    task_kinds = KINDS if dataset.task == DETECTION else (WRONG_CLASS,)
    return [kind for kind in task_kinds if kind != LOOSE_MASK or estimates.has_masks]


def _is_suggestion(outcome: Outcome) -> bool:
    finding = outcome.finding
    return not (outcome.decision or finding.applied or finding.habit) and finding.confidence >= SHORTLIST_CONFIDENCE


def _count_statuses(review: Review) -> dict[str, int]:
    counts = Counter(row.status for row in list_finding_rows(review))
    return {
        ACCEPTED: counts[ACCEPTED],
        REJECTED: counts[REJECTED],
        CORRECTED: counts[CORRECTED],
        CONFLICT: len(review.conflicts),
        "undecided": counts[""],
        "set_aside": len(review.unmatched_decisions),
        "removed_images": len(review.removed),
        "image_removed": counts[IMAGE_REMOVED],
    }


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _format_rate_basis(summary: Mapping[str, Any]) -> Iterator[str]:
    if not summary["is_lower_bound"]:
        yield f"The rates and their 90% intervals rest on {format_count(summary['random_images'], 'random image')}."
    elif any(rate is not None for rate in summary["noise"].values()):
        yield "The rates are lower bounds. To measure them, correct the images that `noisy-det sample` selects."


def _format_sources(summary: Mapping[str, Any]) -> Iterator[str]:
    def format_classes(names: Sequence[str]) -> str:
        if len(names) == len(summary["classes"]):
            return "all classes"
        if len(names) > MAX_PRINTED_SOURCE_CLASSES:
            return f"{len(names)} of {len(summary['classes'])} classes"
        return ", ".join(names) or "not used"

    if parts := [f"{source['name']} ({format_classes(source['classes'])})" for source in summary["sources"]]:
        yield f"Sources of evidence: {'; '.join(parts)}."


def _format_splits(splits: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    names = [format_name(split["name"] or UNNAMED) for split in splits[:MAX_PRINTED_CLASSES]]
    width = max(map(len, ["split", *names]))
    yield "split".ljust(width) + "".join(f"{column:>17}" for column in ("annotations", *splits[0]["noise"]))
    for name, split in zip(names, splits, strict=False):
        rates = (format_rate(rate, None) for rate in split["noise"].values())
        yield name.ljust(width) + "".join(f"{cell:>17}" for cell in (split["annotations"], *rates))


def _format_habits(habits: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if habits:
        yield "Habits, which are corrected only by your decision:"
    for habit in habits[:MAX_PRINTED_CLASSES]:
        decided = ", ".join(f"{habit[status]} {status}" for status in (ACCEPTED, REJECTED) if habit[status])
        text = f"  {habit['class']}: {habit['description']}, {format_count(habit['count'], 'case')}"
        yield f"{text} ({decided})" if decided else text
    if len(habits) > MAX_PRINTED_CLASSES:
        yield "  The other habits are in summary.json."


def _encode_validation(validation: Validation) -> dict[str, Any]:
    classes = [score._asdict() for score in validation.classes]
    return validation._asdict() | {"overall": validation.overall._asdict(), "classes": classes}


def _format_scores(scores: Mapping[str, Any]) -> list[str]:
    has_baseline = scores["overall"]["uncorrected"] is not None
    baseline_header = f"{'uncorrected':>13}{'difference':>12}" if has_baseline else ""
    lines = [
        "",
        f"{scores['metric']} on {scores['images']} images of {scores['split']}",
        f"{'':<20}{'corrected':>11}{baseline_header}  95% interval",
    ]
    for row in [scores["overall"], *scores["classes"][:MAX_PRINTED_CLASSES]]:
        corrected, low, high = (100 * row[key] for key in ("corrected", "low", "high"))
        comparison = ""
        if has_baseline:
            comparison = f"{100 * row['uncorrected']:>13.1f}{corrected - 100 * row['uncorrected']:>+12.1f}"
        lines.append(f"{row['name'][:19] or 'all':<20}{corrected:>11.1f}{comparison}  {low:.1f} to {high:.1f}")
    if len(scores["classes"]) > MAX_PRINTED_CLASSES:
        lines.append("The other classes are in summary.json.")
    return lines


def _list_confusions(classes: Sequence[str], labels: Array, estimates: Estimates) -> list[dict[str, Any]]:
    """List the pairs of a given and a likely class, by their expected count."""
    is_other_class = estimates.top_classes != labels[:, None]
    weights = estimates.top_probabilities * (1 - estimates.spurious[:, None]) * is_other_class
    pairs, inverse = np.unique(labels[:, None] * len(classes) + estimates.top_classes, return_inverse=True)
    given_labels, likely_labels = np.divmod(pairs, len(classes))
    counts = np.bincount(inverse.ravel(), weights.ravel()).round()
    return [
        {"given": classes[given_labels[index]], "likely": classes[likely_labels[index]], "count": int(counts[index])}
        for index in np.argsort(-counts, kind="stable")[:MAX_CONFUSIONS]
        if counts[index]
    ]
