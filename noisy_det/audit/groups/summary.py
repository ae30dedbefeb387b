"""The groups' error rates, as an entry of ``summary.json`` and as text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...data.records import Array
from ...data.results.estimates import Estimates
from ...utils.output import escape_undecodable
from ..findings import KINDS
from ..review.matching import ABSENT
from ..review.outcomes import Review
from .assignment import NO_GROUP, assign_groups
from .samples import ErrorSamples, collect_samples

RATE_KEYS = "error_rate", "error_rate_low", "error_rate_high", "unadjusted_error_rate"
MAX_PRINTED_GROUPS = 15
MAX_PRINTED_NAME_LENGTH = 60


def summarize_groups(
    review: Review, estimates: Estimates, field: str, noise: Mapping[str, float | None]
) -> list[dict[str, Any]]:
    """Return one record for each value of ``field``, the highest error rate first.

    ``noise`` has the whole set's rate of each kind. A kind whose rate is ``None`` there has none in any group.
    """
    from .rates import estimate_group_rates  # Importing SciPy's optimizer takes a good part of a second.

    grouping = assign_groups(review.dataset, field)
    group_count = len(grouping.names)
    samples = collect_samples(review, estimates)
    is_annotation = samples.annotation != ABSENT
    groups = grouping.images[samples.image]
    groups[is_annotation] = grouping.annotations[samples.annotation[is_annotation]]
    annotation_counts = np.bincount(grouping.annotations, minlength=group_count).tolist()
    judged_counts = np.bincount(groups[is_annotation], minlength=group_count).tolist()
    records: list[dict[str, Any]] = [
        {"group": name, "annotations": annotation_count, "judged": judged_count}
        | dict.fromkeys(RATE_KEYS)
        | {"noise": dict.fromkeys(noise)}
        for name, annotation_count, judged_count in zip(grouping.names, annotation_counts, judged_counts, strict=True)
    ]
    known_kinds = [kind for kind, rate in noise.items() if rate is not None]
    if not (known_kinds and is_annotation.any()):
        return records

    is_grouped = groups != NO_GROUP
    grouped_samples = ErrorSamples(*(column[is_grouped] for column in samples))
    rates = estimate_group_rates(grouped_samples, groups[is_grouped], group_count)
    for record, *values, kind_rates in zip(records, *rates, strict=True):
        record |= dict(zip(RATE_KEYS, map(_round_rate, values), strict=True))
        record["noise"] |= {kind: _round_rate(kind_rates[KINDS.index(kind)]) for kind in known_kinds}
    return sorted(records, key=lambda record: 1 if record["error_rate"] is None else -record["error_rate"])


def format_groups(field: str, records: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Yield the lines of a table of the groups with the highest rates."""
    names = [format_name(record["group"]) for record in records[:MAX_PRINTED_GROUPS]]
    width = max(map(len, [field, *names]))
    yield f"{field:<{width}}{'annotations':>13}{'error rate':>12}  {'90% interval':<18}most frequent"
    for name, record in zip(names, records, strict=False):
        yield f"{name:<{width}}{record['annotations']:>13}{_format_estimate(record)}"
    if len(records) > MAX_PRINTED_GROUPS:
        yield f"The other {len(records) - MAX_PRINTED_GROUPS} groups are in groups.csv."


def format_name(name: str) -> str:
    """Return a user's text as one short line without control characters, which a terminal would interpret."""
    text = "".join(character if character.isprintable() else " " for character in escape_undecodable(name))
    return text if len(text) <= MAX_PRINTED_NAME_LENGTH else f"...{text[3 - MAX_PRINTED_NAME_LENGTH :]}"


def _format_estimate(record: Mapping[str, Any]) -> str:
    if record["error_rate"] is None:
        return f"{'unknown':>12}"
    interval = f"{record['error_rate_low']:.1%} to {record['error_rate_high']:.1%}"
    kinds = {kind: rate for kind, rate in record["noise"].items() if rate}
    return f"{record['error_rate']:>12.1%}  {interval:<18}{max(kinds, key=kinds.__getitem__, default='')}".rstrip()


def _round_rate(rate: Array) -> float | None:
    return None if np.isnan(rate) else round(float(rate), 4)
