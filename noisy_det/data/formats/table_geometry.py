"""The columns of a table that hold a box, and those that restate it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..records import Array
from .document import Box, Size

CORNERS = ("x1", "y1", "x2", "y2")
CORNER_AND_SIZE = ("x1", "y1", "width", "height")
CENTRE_AND_SIZE = ("x_centre", "y_centre", "width", "height")
QUADRILATERAL = (*CORNERS, "x3", "y3", "x4", "y4")
LAYOUTS = (CORNERS, CORNER_AND_SIZE, CENTRE_AND_SIZE)

# Patterns for a column's name without its separators and affixes. "{0}" stands for the axis.
_START = "{0}|{0}1|{0}(min|tl|start|topleft)|(min|tl|start|topleft|upperleft){0}"
_END = "{0}2|{0}(max|br|end|bottomright)|(max|br|end|bottomright|lowerright){0}"
_CENTRE = "c{0}|{0}c|{0}(cent(er|re)|mid)|(cent(er|re)|centroid|mid){0}"
QUANTITY_PATTERNS = {
    "x1": _START.format("x") + "|x?left|leftx|colx|xcol|mincol|colmin",
    "y1": _START.format("y") + "|y?top|topy|rowy|yrow|minrow|rowmin",
    "x2": _END.format("x") + "|x?right|rightx|maxcol|colmax",
    "y2": _END.format("y") + "|y?bottom|bottomy|maxrow|rowmax",
    "x_centre": _CENTRE.format("x"),
    "y_centre": _CENTRE.format("y"),
    "width": "b?w|width",
    "height": "b?h|height",
    "area": "area",
    "aspect_ratio": "aspect(ratio)?",
}
BOX_AFFIXES = {"bbox", "box", "bounding", "bb", "rect", "roi", "obj", "object"}
UNIT_AFFIXES = {"norm", "normalized", "normalised", "n", "rel", "relative", "px", "pixel", "pixels", "abs"}
LAYOUT_AFFIXES = {"yolo", "coco", "voc", "xyxy", "xywh"}
NUMBER = re.compile(r"-?\d+\.?\d*(?:e[-+]?\d+)?", re.IGNORECASE)
MAX_DECIMALS = 6


class BoxColumns(NamedTuple):
    """The columns that define a box, and the quantity that each holds."""

    columns: list[int]
    layout: tuple[str, ...]

    @classmethod
    def find(cls, columns: Mapping[str, int]) -> "BoxColumns | None":
        if columns.keys() >= set(QUADRILATERAL):
            return cls([columns[name] for name in QUADRILATERAL], QUADRILATERAL)
        if columns.keys() >= {"x0", "y0", "x1", "y1"}:
            return cls([columns[name] for name in ("x0", "y0", "x1", "y1")], CORNERS)
        by_quantity = {get_quantity(name): columns[name] for name in sorted(columns, key=_rank_name)[::-1]}
        layout = next((layout for layout in LAYOUTS if by_quantity.keys() >= set(layout)), None)
        return cls([by_quantity[quantity] for quantity in layout], layout) if layout else None

    def convert_to_corners(self, values: Sequence[float]) -> Box:
        if self.layout == CORNERS:
            return values
        if self.layout == QUADRILATERAL:
            return min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
        x, y, width, height = values
        if self.layout == CORNER_AND_SIZE:
            return x, y, x + width, y + height
        return x - width / 2, y - height / 2, x + width / 2, y + height / 2

    def convert_from_corners(self, box: Box) -> Sequence[float]:
        x1, y1, x2, y2 = box
        if self.layout == QUADRILATERAL:
            return x1, y1, x2, y1, x2, y2, x1, y2
        return [_compute_quantity(quantity, x1, y1, x2, y2) for quantity in self.layout]


class DerivedColumn(NamedTuple):
    """A column whose cells are a function of the row's box.

    Attributes:
        quantities: What the numbers of a cell are, in order.
        is_normalized: Whether they are fractions of the image's size.
        side_offset: 1 if widths and heights count both end pixels, and else 0.
        decimals: The precision of the numbers.
        template: One of the cells, which has the brackets and separators.
    """

    quantities: tuple[str, ...]
    is_normalized: bool
    side_offset: int
    decimals: int
    template: str

    def compute_values(self, boxes: Array, sizes: Array) -> Array:
        """Return ``(N, len(quantities))`` values for ``(N, 4)`` pixel boxes in images of the ``(N, 2)`` sizes."""
        with np.errstate(divide="ignore", invalid="ignore"):
            x1, y1, x2, y2 = (boxes / np.tile(sizes, 2) if self.is_normalized else boxes).T
            corners = x1, y1, x2 + self.side_offset, y2 + self.side_offset
            return np.stack([_compute_quantity(quantity, *corners) for quantity in self.quantities], 1)

    def format_cell(self, box: Box, size: Size) -> str:
        values = iter(self.compute_values(np.array([box], float), np.array([size], float))[0])
        return NUMBER.sub(lambda _: f"{round(next(values), self.decimals):.12g}", self.template)


def get_quantity(name: str) -> str:
    """Return the quantity of a box that a column's ``name`` denotes, such as ``x1`` for ``bbox_left``, or ``""``."""
    core = _strip_affixes(name)
    return next((quantity for quantity, pattern in QUANTITY_PATTERNS.items() if re.fullmatch(pattern, core)), "")


def is_geometry_name(name: str) -> bool:
    return bool(get_quantity(name) or (name and not _strip_affixes(name)))


def fit_derived_column(name: str, cells: Sequence[str], boxes: Array, sizes: Array) -> DerivedColumn | None:
    """Return how a column follows from the ``boxes``, if its ``name`` says that it does and all ``cells`` agree."""
    filled = [index for index, cell in enumerate(cells) if cell]
    numbers = [NUMBER.findall(cells[index]) for index in filled]
    if len(set(map(len, numbers))) != 1 or not numbers[0]:
        return None
    values = np.array(numbers, float)
    decimals = min(max(len(number.partition(".")[2]) for row in numbers for number in row), MAX_DECIMALS)
    for quantities, is_normalized, side_offset in _list_hypotheses(name, values.shape[1]):
        # Exact values, such as 0.5, say nothing about the precision that other boxes need.
        precision = MAX_DECIMALS if is_normalized else max(decimals, 2 if decimals or "aspect" in name else 0)
        column = DerivedColumn(quantities, is_normalized, side_offset, precision, cells[filled[0]])
        tolerance = 0.51 * 10.0 ** -max(decimals, 2 if is_normalized else 0)
        if np.allclose(values, column.compute_values(boxes[filled], sizes[filled]), rtol=1e-3, atol=tolerance):
            return column
    return None


def _list_hypotheses(name: str, number_count: int) -> Iterator[tuple[tuple[str, ...], bool, int]]:
    quantity = get_quantity(name)
    if number_count == len(CORNERS) and not quantity:
        options: Sequence[tuple[str, ...]] = LAYOUTS
    else:  # YOLO scripts call the centre x and y.
        centres = [(f"{_strip_affixes(name)}_centre",)] if _strip_affixes(name) in ("x", "y") else []
        options = [(quantity,), *centres] if quantity and number_count == 1 else []
    for quantities in options:
        yield from ((quantities, False, 0), (quantities, True, 0), (quantities, False, 1))


def _compute_quantity(quantity: str, x1: Any, y1: Any, x2: Any, y2: Any) -> Any:
    width = x2 - x1
    height = y2 - y1
    if quantity == "aspect_ratio":
        return width / height
    values = {"x1": x1, "y1": y1, "x2": x2, "y2": y2, "width": width, "height": height, "area": width * height}
    return (values | {"x_centre": (x1 + x2) / 2, "y_centre": (y1 + y2) / 2})[quantity]


def _split_words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", re.sub("^(bbox|box)(?!es)", r"\1_", name))


def _strip_affixes(name: str) -> str:
    return "".join(word for word in _split_words(name) if word not in BOX_AFFIXES | UNIT_AFFIXES | LAYOUT_AFFIXES)


def _rank_name(name: str) -> tuple[bool, bool]:
    """Order the names of one quantity, the preferred one first. A bare ``width`` may be the image's."""
    has_unit = not (UNIT_AFFIXES | LAYOUT_AFFIXES).isdisjoint(_split_words(name))
    return has_unit, name in ("width", "height", "x", "y")
