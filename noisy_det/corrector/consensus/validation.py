"""Reject a labelling that disagrees with the others so regularly that its file must mean something else."""

from collections import Counter
from collections.abc import Sequence

from ...utils.errors import UsageError
from .votes import MatchedObjects

MIN_BOX_COUNT = 20
MIN_MATCH_FRACTION = 0.25
MIN_CLASS_VOTE_COUNT = 10
MIN_SWAPPED_FRACTION = 0.9


def validate_matches(objects: MatchedObjects, names: Sequence[str]) -> None:
    """Raise a ``UsageError`` if the boxes of one of the labellings ``names`` do not lie on the others' objects."""
    has_vote = objects.get_vote_mask()
    has_other_vote = objects.count_votes()[:, None] > has_vote
    is_compared = objects.is_covered & (objects.is_covered.sum(1, keepdim=True) > 1)
    max_match_counts = (is_compared & has_vote).sum(0).minimum((is_compared & has_other_vote).sum(0)).tolist()
    match_counts = (has_vote & has_other_vote).sum(0).tolist()
    for name, match_count, max_count in reversed(list(zip(names, match_counts, max_match_counts, strict=True))):
        if max_count >= MIN_BOX_COUNT and match_count < MIN_MATCH_FRACTION * max_count:
            raise UsageError(
                f"Only {match_count} of {max_count} boxes of {name} match a box of another labelling. It seems to "
                "label other images under the same names, or to use other coordinates."
            )


def validate_class_order(objects: MatchedObjects, names: Sequence[str], classes: Sequence[str]) -> None:
    """Raise a ``UsageError`` if a labelling and the others both use a class name, but never for the same objects."""
    votes = objects.votes
    first, second = objects.list_vote_pairs()
    columns = votes.labelling[first], votes.labels[first], votes.labels[second]
    counts = Counter(zip(*(column[first != second].tolist() for column in columns), strict=True))
    label_totals = Counter[tuple[int, int]]()
    other_totals = Counter[tuple[int, int]]()
    for (labelling, label, other_label), count in counts.items():
        label_totals[labelling, label] += count
        other_totals[labelling, other_label] += count
    for (labelling, label, other_label), count in sorted(counts.items(), reverse=True):
        is_renamed = label != other_label and count >= MIN_SWAPPED_FRACTION * label_totals[labelling, label]
        other_count = other_totals[labelling, label]
        is_reused = counts[labelling, label, label] <= (1 - MIN_SWAPPED_FRACTION) * other_count
        if is_renamed and is_reused and min(count, other_count) >= MIN_CLASS_VOTE_COUNT:
            raise UsageError(
                f"The class lists disagree: what {names[labelling]} calls '{classes[label]}', the other labellings "
                f"call '{classes[other_label]}'. Check that its class indices follow the order of its class list."
            )
