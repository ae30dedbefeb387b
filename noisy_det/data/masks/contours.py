"""Trace an object's pixels as polygons with an identical box. A ring is ``(N, 2)`` points, and is not closed."""

from itertools import pairwise
from typing import Any

import numpy as np

from .encoding import Array, Mask, Polygons, Region, Runs, Size, get_mask_encoding, round_image_size

RELATIVE_TOLERANCE = 0.02  # A fraction of the square root of the object's area.
MIN_TOLERANCE_PIXELS = 0.2
MAX_TOLERANCE_PIXELS = 1.0


def _trace_rings(region: Region) -> list[list[Array]]:
    """Return each part's outer ring and then its holes, the largest part first."""
    from contourpy import contour_generator

    tolerance = float(np.clip(RELATIVE_TOLERANCE * region.area**0.5, MIN_TOLERANCE_PIXELS, MAX_TOLERANCE_PIXELS))
    tracer = contour_generator(z=np.pad(region.pixels, 1).astype(float), fill_type="OuterOffset")
    start = np.array([region.left, region.top]) - 0.5
    traced = [np.split(points + start, ends[1:-1]) for points, ends in zip(*tracer.filled(0.5, 2), strict=True)]
    traced.sort(key=lambda part: -np.ptp(part[0], axis=0).prod())
    return [[_simplify_ring(ring, tolerance) for ring in part] for part in traced]


def trace_polygons(region: Region) -> list[Array]:
    """Return one ring for each part. No format's polygons have holes, so a zero-width cut connects each."""
    return [_join_rings(part) for part in _trace_rings(region)]


def trace_single_polygon(region: Region) -> Array:
    """Return one ring, for formats that have no parts. Zero-width edges join them."""
    return _join_rings(trace_polygons(region))


def encode_segmentation(region: Region, size: Size, template: Mask) -> Any:
    """Return COCO's ``segmentation`` in the encoding of ``template``."""
    if isinstance(template, Polygons):
        return [ring.ravel().tolist() for ring in trace_polygons(region)]
    _, is_compressed = get_mask_encoding(template)
    runs = region.encode_rle(size) if is_compressed else Runs(region.compute_run_lengths(size), *round_image_size(size))
    return runs.to_coco()


def _simplify_ring(closed: Array, tolerance: float) -> Array:
    """Drop points, but never the outermost ones."""
    from shapely.geometry import LineString

    stops = sorted({0, len(closed) - 1, *closed.argmin(0).tolist(), *closed.argmax(0).tolist()})
    pieces = (LineString(closed[start : stop + 1]) for start, stop in pairwise(stops))
    ring = np.concatenate(
        [np.array(piece.simplify(tolerance, preserve_topology=False).coords)[:-1] for piece in pieces]
    )
    return ring if len(ring) >= 4 else closed[:-1]


def _join_rings(parts: list[Array]) -> Array:
    """Splice each ring into the first one, at their nearest pair of vertices."""
    ring = parts[0]
    for other in parts[1:]:
        index, other_index = divmod(int(np.square(ring[:, None] - other).sum(2).argmin()), len(other))
        ring = np.concatenate([ring[: index + 1], other[other_index:], other[: other_index + 1], ring[index:]])
    return ring
