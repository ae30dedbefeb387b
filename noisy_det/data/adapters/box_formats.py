"""The conventions for a box's four numbers, and inferring one that a data set does not declare."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...utils.errors import UsageError
from ..formats.document import Box, Size
from ..records import Array

DESCRIPTIONS = {
    "xyxy": "x1, y1, x2, y2",
    "xywh": "x1, y1, width, height",
    "cxcywh": "centre x, centre y, width, height",
    "yxyx": "y1, x1, y2, x2",
}
MAX_NORMALIZED_VALUE = 1.5
MIN_NORMALIZED_FRACTION = 0.9
BORDER_TOLERANCE_PIXELS = 2
MAX_INVALID_FRACTION = 0.2
# A format is excluded if its number of invalid boxes is this many times that of the best one, plus the margin.
INVALID_COUNT_RATIO = 3
INVALID_COUNT_MARGIN = 3


class BoxFormat(NamedTuple):
    """A key of ``DESCRIPTIONS``, and whether the values are fractions of the image's size."""

    name: str
    is_normalized: bool = False

    def decode(self, values: Sequence[float], size: Size) -> Box:
        """Return x1, y1, x2, y2 in pixels. The elements of ``values`` and ``size`` may also be arrays."""
        if len(values) != 4:
            raise ValueError(f"its box has {len(values)} values, expected 4 ({DESCRIPTIONS[self.name]})")
        if self.name == "yxyx":
            y1, x1, y2, x2 = values
        elif self.name == "xyxy":
            x1, y1, x2, y2 = values
        else:
            x, y, width, height = values
            offset = 0.5 if self.name == "cxcywh" else 0
            x1 = x - offset * width
            y1 = y - offset * height
            x2 = x1 + width
            y2 = y1 + height
        x_scale, y_scale = size if self.is_normalized else (1, 1)
        return x1 * x_scale, y1 * y_scale, x2 * x_scale, y2 * y_scale

    def encode(self, box: Box, size: Size) -> list[float]:
        x1, y1, x2, y2 = np.divide(box, np.tile(size, 2)).tolist() if self.is_normalized else box
        return {
            "xyxy": [x1, y1, x2, y2],
            "xywh": [x1, y1, x2 - x1, y2 - y1],
            "cxcywh": [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1],
            "yxyx": [y1, x1, y2, x2],
        }[self.name]

    def describe(self) -> str:
        return f"{DESCRIPTIONS[self.name]} in {'fractions of the image' if self.is_normalized else 'pixels'}"


def infer_box_format(values: Array, sizes: Array, name: str | None = None) -> BoxFormat:
    """Return the only format in which the boxes have an area and are inside their images.

    Args:
        values: ``(N, 4)`` as they are stored.
        sizes: ``(N, 2)`` the width and height of each one's image.
        name: The user's ``box_format``. With it, only the unit is inferred.
    """
    if name is not None and name not in DESCRIPTIONS:
        raise UsageError(f"box_format must be one of {', '.join(DESCRIPTIONS)}, got {name!r}.")
    normalized_count = np.count_nonzero(values.max(1) <= MAX_NORMALIZED_VALUE)
    is_normalized = bool(normalized_count > MIN_NORMALIZED_FRACTION * len(values))
    if name or not len(values):
        return BoxFormat(name or "xywh", is_normalized)
    # yxyx is TensorFlow's convention, which is always normalized.
    names = [name for name in DESCRIPTIONS if is_normalized or name != "yxyx"]
    counts = {name: _count_invalid_boxes(BoxFormat(name, is_normalized), values, sizes) for name in names}
    min_count = min(counts.values())
    candidates = [name for name in names if counts[name] < INVALID_COUNT_RATIO * min_count + INVALID_COUNT_MARGIN]
    if min_count > MAX_INVALID_FRACTION * len(values):
        problem = f"In every box format, at least {min_count} of {len(values)} boxes are empty or outside their image"
        candidates = list(DESCRIPTIONS)
    elif len(candidates) > 1:
        problem = f"The data set does not declare its box format, and boxes such as {values[0].tolist()} fit several"
    else:
        return BoxFormat(candidates[0], is_normalized)
    choices = " or ".join(f"box_format='{name}' ({DESCRIPTIONS[name]})" for name in candidates)
    raise UsageError(f"{problem}. Call noisy_det.load with {choices}.")


def _count_invalid_boxes(box_format: BoxFormat, values: Array, sizes: Array) -> int:
    corners = np.array(box_format.decode(list(values.T), list(sizes.T))).T
    starts, ends = np.hsplit(corners, 2)
    is_valid = (starts < ends) & (starts >= -BORDER_TOLERANCE_PIXELS) & (ends <= sizes + BORDER_TOLERANCE_PIXELS)
    return int(np.count_nonzero(~is_valid.all(1)))
