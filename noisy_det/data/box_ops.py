"""Comparisons of x1, y1, x2, y2 boxes in NumPy."""

from collections.abc import Sequence

import numpy as np

from .records import Array

BOX_EQUALITY_TOLERANCE = 0.02  # Boxes are stored to a hundredth of a pixel.


def compute_iou(box: Sequence[float] | Array, boxes: Sequence[Sequence[float]] | Array) -> Array:
    """Return the IoU of ``box`` with ``(N, 4)`` ``boxes``, which is 1 for equal boxes.

    ``box`` is broadcast: it is one box, ``(N, 4)`` for aligned pairs, or ``(M, 1, 4)`` for an ``(M, N)`` matrix.
    """
    first = np.asarray(box, float)
    second = np.asarray(boxes, float).reshape(-1, 4)
    # Edge by edge, since NumPy is slow to reduce over a short last axis.
    x1, y1, x2, y2 = np.moveaxis(first, -1, 0)
    u1, v1, u2, v2 = second.T
    overlap = (np.minimum(x2, u2) - np.maximum(x1, u1)).clip(0) * (np.minimum(y2, v2) - np.maximum(y1, v1)).clip(0)
    areas = (x2 - x1) * (y2 - y1) + (u2 - u1) * (v2 - v1)
    return np.where(are_boxes_equal(first, second), 1, overlap / np.maximum(areas - overlap, 1e-9))


def are_boxes_equal(first: Array, second: Array) -> Array:
    """Compare boxes that broadcast against each other."""
    return np.logical_and.reduce(
        [np.abs(first[..., edge] - second[..., edge]) < BOX_EQUALITY_TOLERANCE for edge in range(4)]
    )


def sort_corners(boxes: Array) -> Array:
    """Return ``(N, 4)`` ``boxes`` with x1 <= x2 and y1 <= y2."""
    return np.sort(boxes.reshape(-1, 2, 2), 1).reshape(-1, 4)
