"""Group the findings that a whole class shares, and describe each group.

Shapes: N annotations; M candidates.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...data.results.estimates import FAULTS
from ...data.results.evidence import Habit
from ..box_ops import compute_box_sizes
from ..structures import Boxes, group_rows_by_image
from .config import HabitConfig
from .loose_boxes import OffsetPosterior
from .missing_objects import Candidates
from .offsets import compute_offset_iou

_, LOOSE_BOX, _, MISSING = FAULTS
MIN_REPORTED_FRACTION = 0.05


class HabitRule(NamedTuple):
    """A habit, and for one of skipped objects the size in pixels below which they are skipped."""

    habit: Habit
    size_limit: int = 0

    def select_boxes(self, given: Boxes, is_case: Tensor) -> Tensor:
        """Return the rows of the habit's annotations. ``is_case`` is from :func:`mark_box_cases`."""
        is_member = is_case & (given.labels == self.habit.label) & (self.habit.kind == LOOSE_BOX)
        return is_member.nonzero().flatten()

    def select_candidates(self, candidates: Candidates, config: HabitConfig) -> Tensor:
        """Return the rows of the habit's candidates."""
        is_member = (candidates.detected >= config.min_similarity) & (candidates.labels == self.habit.label)
        return (is_member & (_compute_sizes(candidates.boxes) < self.size_limit)).nonzero().flatten()


def mark_box_cases(posterior: OffsetPosterior, config: HabitConfig) -> Tensor:
    """Mark the boxes that depart from the sources' as their whole class does."""
    is_case = compute_offset_iou(posterior.mean) <= config.max_iou
    return is_case & (compute_offset_iou(posterior.class_median) <= config.max_iou)


def find_box_habits(
    given: Boxes, posterior: OffsetPosterior, is_case: Tensor, config: HabitConfig
) -> Iterator[HabitRule]:
    """Yield the classes whose boxes depart from the sources' in one direction."""
    for label, rows in group_rows_by_image(given.labels):
        if len(cases := rows[is_case[rows]]) >= config.min_cases:
            yield HabitRule(Habit(LOOSE_BOX, label, describe_offsets(posterior.observed[cases].median(0).values)))


def describe_offsets(offsets: Tensor) -> str:
    """Describe the annotations relative to objects that are at the ``(4,)`` ``offsets`` from them."""
    left, top, right, bottom = offsets.tolist()
    differences = {
        ("wider", "narrower"): 1 / (1 + left + right) - 1,
        ("taller", "shorter"): 1 / (1 + top + bottom) - 1,
        ("further right", "further left"): (left - right) / 2,
        ("lower", "higher"): (top - bottom) / 2,
    }
    min_reported = min(MIN_REPORTED_FRACTION, max(map(abs, differences.values())))
    phrases = [
        f"{abs(difference):.0%} {words[difference < 0]}"
        for words, difference in differences.items()
        if abs(difference) >= min_reported
    ]
    return f"boxes are {' and '.join(phrases)} than the object"


def find_omission_habits(given: Boxes, candidates: Candidates, config: HabitConfig) -> Iterator[HabitRule]:
    """Yield the classes in which most of the confidently detected objects below some size have no annotation."""
    is_confident = candidates.detected >= config.min_similarity
    sizes = _compute_sizes(candidates.boxes)
    for label, rows in group_rows_by_image(candidates.labels):
        rows = rows[is_confident[rows]]
        if len(rows) < config.min_cases:
            continue
        annotated_sizes = _compute_sizes(given.boxes[given.labels == label])
        limit = _find_size_limit(sizes[rows], annotated_sizes)
        if (sizes[rows] < limit).sum() >= config.min_cases:
            is_whole_class = (annotated_sizes < limit).float().mean() > 0.5
            subject = "objects" if is_whole_class else f"objects under {limit} pixels"
            yield HabitRule(Habit(MISSING, label, f"{subject} are mostly unlabelled"), limit)


def _find_size_limit(unlabelled_sizes: Tensor, annotated_sizes: Tensor) -> int:
    """Return the size below which the unlabelled objects outnumber the annotated ones by the most, or 0."""
    sizes, order = torch.cat([unlabelled_sizes, annotated_sizes]).sort()
    excess, index = torch.where(order < len(unlabelled_sizes), 1, -1).cumsum(0).max(0)
    return math.floor(sizes[index]) + 1 if excess > 0 else 0


def _compute_sizes(boxes: Tensor) -> Tensor:
    """The size of a box is its longer side."""
    return compute_box_sizes(boxes).amax(1)
