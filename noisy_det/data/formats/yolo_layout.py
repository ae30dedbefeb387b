"""What the numbers of a YOLO row mean.

After the class, Ultralytics writes a box or a polygon, then any key points, then a score, and last a track id. Nothing
in a row says which of these it has, so the layout is inferred from a data set's rows together.
"""

import math
from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

from .document import Box, enclose_points

BOX_VALUE_COUNT = 4
ORIENTED_VALUE_COUNT = 8
MAX_COORDINATE = 2
MIN_POSE_FRACTION = 0.8
MIN_ORIENTED_FRACTION = 0.8  # A few malformed rows must not turn the others into polygons, which are redrawn.
MIN_KEYPOINT_CONFIDENCE = 0.5
PARALLELOGRAM_TOLERANCE = 1e-3

Values = Sequence[float]


class Geometry(Enum):
    """What the rows that are longer than a box and one more field hold."""

    BOX = "boxes with a score and a track id"
    POLYGON = "polygons"
    POSE = "boxes with key points"
    ORIENTED = "oriented boxes"


class Row(NamedTuple):
    """A parsed row, in fractions of the image's size. ``outline`` is a polygon's or oriented box's x, y pairs."""

    box: Box
    outline: Values = ()
    has_keypoints: bool = False
    score: float | None = None


class RowLayout(NamedTuple):
    """The layout of a data set's long rows.

    Attributes:
        geometry: What they hold.
        keypoint_value_count: The number of fields that a pose row has for its key points.
        has_scores: Whether a score follows each outline.
        has_short_rows: Whether the data set also has rows of a plain box.
    """

    geometry: Geometry = Geometry.BOX
    keypoint_value_count: int = 0
    has_scores: bool = False
    has_short_rows: bool = False

    def parse_row(self, values: Values) -> Row:
        """Parse the numbers after the class. Raises ``ValueError`` unless they are normalized coordinates."""
        if len(values) == BOX_VALUE_COUNT and max(values) <= MAX_COORDINATE:  # Nearly all rows, so it is kept fast.
            return Row(_convert_to_corners(*values))
        coordinate_count = self.count_coordinates(values)
        coordinates = values[:coordinate_count]
        if len(values) < BOX_VALUE_COUNT or coordinate_count % 2 or max(coordinates) > MAX_COORDINATE:
            raise ValueError("it is not a box or polygon in fractions of the image's size")
        suffix = values[coordinate_count + self.keypoint_value_count :]
        score = suffix[0] if suffix and suffix[0] % 1 else None
        if coordinate_count > BOX_VALUE_COUNT:
            return Row(enclose_points(coordinates[::2], coordinates[1::2]), coordinates, False, score)
        return Row(_convert_to_corners(*coordinates), (), self.geometry is Geometry.POSE and is_long_row(values), score)

    def count_coordinates(self, values: Values) -> int:
        """Return how many of a row's ``values`` are its box or outline."""
        if not is_long_row(values) or self.geometry is Geometry.POSE:
            return BOX_VALUE_COUNT
        if self.geometry is Geometry.BOX and _is_tracked_box(values):
            return BOX_VALUE_COUNT
        if len(values) % 2:
            return len(values) - 1 if self.has_scores or values[-1].is_integer() else len(values)
        return len(values) - 2 if self.has_scores else len(values)


def is_long_row(values: Values) -> bool:
    return len(values) > BOX_VALUE_COUNT + 1


def infer_layout(rows: Sequence[Values], geometry: Geometry | None = None, allow_pose: bool = True) -> RowLayout:
    """Infer the layout of ``rows``, each without its class. ``geometry`` is the user's choice, if there is one."""
    has_short_rows = not all(map(is_long_row, rows))
    rows = list(filter(is_long_row, rows))
    if geometry is Geometry.POSE:
        return RowLayout(geometry, _count_keypoint_values(rows) or min(map(len, rows), default=4) - BOX_VALUE_COUNT)
    if geometry is None and all(map(_is_tracked_box, rows)):
        return RowLayout()
    layout = RowLayout(geometry or Geometry.POLYGON, has_scores=_have_scores(rows), has_short_rows=has_short_rows)
    if geometry is not None:
        return layout
    quadrilaterals = [row for row in rows if layout.count_coordinates(row) == ORIENTED_VALUE_COUNT]
    are_quadrilaterals = len(quadrilaterals) >= MIN_ORIENTED_FRACTION * len(rows)
    may_be_pose = allow_pose and not (are_quadrilaterals and all(map(_is_parallelogram, quadrilaterals)))
    if may_be_pose and (keypoint_value_count := _count_keypoint_values(rows)):
        return RowLayout(Geometry.POSE, keypoint_value_count)
    return layout._replace(geometry=Geometry.ORIENTED) if are_quadrilaterals else layout


def _convert_to_corners(x: float, y: float, width: float, height: float) -> Box:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def _ends_with_track_id(values: Values) -> bool:
    return values[-1] >= 1 and values[-1].is_integer()


def _is_tracked_box(values: Values) -> bool:
    return len(values) == BOX_VALUE_COUNT + 2 and _ends_with_track_id(values)


def _have_scores(rows: Sequence[Values]) -> bool:
    """Return whether a score, and perhaps a track id, follows every outline. A last 1 may also be a coordinate."""
    is_possible = all(0 <= row[-1] <= 1 if len(row) % 2 else _ends_with_track_id(row) for row in rows)
    return is_possible and any(row[-1] % 1 if len(row) % 2 else row[-1] > 1 for row in rows)


def _is_parallelogram(values: Values) -> bool:
    """A rotated rectangle is a parallelogram once its coordinates are divided by the image's sides."""
    x1, y1, x2, y2, x3, y3, x4, y4 = values[:ORIENTED_VALUE_COUNT]
    return math.hypot(x1 + x3 - x2 - x4, y1 + y3 - y2 - y4) <= PARALLELOGRAM_TOLERANCE


def _count_keypoint_values(rows: Sequence[Values]) -> int:
    """Return how many fields hold key points, or 0 unless the rows have one length and points that fit their boxes."""
    length = min(map(len, rows), default=0)
    if not rows or not all(len(row) == length or (len(row) == length + 1 and _ends_with_track_id(row)) for row in rows):
        return 0
    available = length - BOX_VALUE_COUNT
    has_track_ids = any(row[length - 1] > MAX_COORDINATE for row in rows)
    hypotheses = [(0, 0)]
    for dimensions in (3, 2):
        count = (available - has_track_ids) // dimensions * dimensions
        suffix_fits = available - count < 2 or all(_ends_with_track_id(row[:length]) for row in rows)
        fitting_count = sum(_fits_pose(row[: BOX_VALUE_COUNT + count], dimensions) for row in rows)
        if count and suffix_fits and fitting_count >= MIN_POSE_FRACTION * len(rows):
            hypotheses.append((fitting_count, count))
    return max(hypotheses)[1]


def _fits_pose(values: Values, dimensions: int) -> bool:
    """Return whether the visible key points lie in the row's box, and span a good part of it."""
    x, y, width, height, *keypoints = values
    visibilities = keypoints[2::3] if dimensions == 3 else [1.0] * (len(keypoints) // 2)
    if dimensions == 3 and set(visibilities) <= {0, 1, 2}:
        return True
    triples = zip(keypoints[::dimensions], keypoints[1::dimensions], visibilities, strict=True)
    points = [point for *point, visibility in triples if any(point) and visibility >= MIN_KEYPOINT_CONFIDENCE]
    if not points:
        return False
    x1, y1, x2, y2 = enclose_points(*zip(*points, strict=True))
    is_in_box = max(x - x1, x2 - x) <= 0.6 * width and max(y - y1, y2 - y) <= 0.6 * height
    is_in_image = min(x, 1 - x) >= 0.49 * width and min(y, 1 - y) >= 0.49 * height
    return is_in_box and is_in_image and (x2 - x1 >= width / 4 or y2 - y1 >= height / 4 or len(points) == 1)
