"""Label values that are not one class: markers of unlabelled data, and lists of several classes."""

import re
from collections.abc import Collection, Mapping

# How pandas, R, SQL and spreadsheets write a missing value. "none", "unknown" and "other" are common class names.
MISSING_VALUE = re.compile(r"|nan|NaN|null|NULL|\\N|<NA>|#?N/A|n/a|(?i:_*(unlabell?ed|unannotated|no[-_ ]?label)_*)")
NEGATIVE_INTEGER = re.compile(r"-0*[1-9]\d*(\.0*)?")
POSITIVE_ONE = re.compile(r"\+?1(\.0*)?")
LIST_BRACKETS = "[](){}"


def find_unlabelled_markers(labels: Collection[str]) -> set[str]:
    """Return those of a data set's distinct ``labels`` that mean that an item has no label."""
    markers = set(filter(MISSING_VALUE.fullmatch, labels))
    names = set(labels) - markers
    markers |= {name for name in ("None", "NA", "?", "-") if name in names and not _is_in_style(name, names - {name})}
    negative = set(filter(NEGATIVE_INTEGER.fullmatch, names))
    remaining = names - markers - negative
    is_binary = set(map(float, negative)) == {-1} and remaining and all(map(POSITIVE_ONE.fullmatch, remaining))
    if len(set(map(float, negative))) == 1 and not is_binary:  # Several negative values are a scale, such as -2 to 2.
        markers |= negative
    return markers


def describe_unlabelled(marker_counts: Mapping[str, int]) -> str:
    """Return the note on the images that have each marker."""
    markers = ", ".join(f"'{marker}'" if marker else "no value" for marker in sorted(marker_counts))
    return f"Unlabelled images ({markers}) are not evaluated and stay as they are: {sum(marker_counts.values())}."


def find_label_lists(labels: Collection[str], is_plural: bool = False) -> set[str]:
    """Return the ``labels`` that list several classes, such as ``cat;dog`` and ``['cat', 'dog']``.

    A separator alone is no evidence: ``tench, Tinca tinca`` is one class. If the column's name ``is_plural``, a
    space or a comma also separates classes.
    """
    separator = r"[\s,;|]+" if is_plural else r"\s*[;|]\s*"

    def is_list(label: str) -> bool:
        if "," in label and label[0] + label[-1] in LIST_BRACKETS:
            return True
        has_listed_class = any(part in labels for part in re.split(separator, label) if part != label)
        return has_listed_class or is_made_of_classes(label, r"\s*[,+]\s*", labels)

    return set(filter(is_list, labels))


def is_made_of_classes(label: str, separator: str, labels: Collection[str]) -> bool:
    """Return whether the pattern ``separator`` divides ``label`` into several of the ``labels``."""
    parts = re.split(separator, label)
    return len(parts) > 1 and all(part and part in labels for part in parts)


def _is_in_style(name: str, other_names: Collection[str]) -> bool:
    """Return whether an ambiguous ``name`` is spelt like the other classes, as ``None`` is beside ``Dent``."""
    if len(name) == 1:
        return all(len(other) == 1 for other in other_names) and not all(map(str.isdecimal, other_names))
    if name.isupper():
        return all(map(str.isupper, other_names))
    return all(other[0].isupper() for other in other_names)
