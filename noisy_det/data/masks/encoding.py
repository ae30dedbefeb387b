"""An object's mask, in the encodings that files use and as pixels. Masks are decoded on demand."""

import base64
import io
import re
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ...utils.errors import UsageError

Array = NDArray[Any]
Size = Sequence[float]
Window = tuple[int, int, int, int]
MASK_PACKAGES = "contourpy", "pycocotools", "shapely"
# The name noisy-det on PyPI is not this project's, so the command must install from the checkout.
INSTALL_HINT = 'pip install ".[masks]" (in the directory of the noisy-det checkout)'
BOX_TOLERANCE_PIXELS = 2.0
BOX_TOLERANCE_FRACTION = 0.04  # Of a side. The larger tolerance applies.
MAX_EXTENT_RATIO = 4  # A mask that exceeds its image by this factor is malformed.
MIN_POLYGON_VALUES = 6
COMPRESSED_RLE = re.compile(r"[0-o]*[0-O]")


@cache
def has_masks_extra() -> bool:
    return all(map(find_spec, MASK_PACKAGES))


def require_masks_extra(purpose: str) -> None:
    if not has_masks_extra():
        raise UsageError(f"To {purpose}, run: {INSTALL_HINT}")


class Region(NamedTuple):
    """An object's pixels, cropped to its box, and the box's offset in the image."""

    pixels: Array
    left: int = 0
    top: int = 0

    @classmethod
    def from_pixels(cls, pixels: Array, left: int = 0, top: int = 0) -> "Region":
        rows, columns = (np.flatnonzero(pixels.any(axis)).tolist() for axis in (1, 0))
        if not rows:
            return cls(np.zeros((0, 0), bool))
        inside = pixels[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return cls(inside.astype(bool, order="C"), left + columns[0], top + rows[0])

    @property
    def box(self) -> Window:
        return self.left, self.top, self.left + self.pixels.shape[1], self.top + self.pixels.shape[0]

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.pixels))

    def read_window(self, window: Sequence[int]) -> Array:
        """Return the pixels in an x1, y1, x2, y2 ``window`` of the image."""
        x1, y1, x2, y2 = window
        left, top, _, _ = self.box
        result = np.zeros((y2 - y1, x2 - x1), bool)
        u1, v1, u2, v2 = _intersect_windows(window, self.box)
        if u1 < u2 and v1 < v2:
            result[v1 - y1 : v2 - y1, u1 - x1 : u2 - x1] = self.pixels[v1 - top : v2 - top, u1 - left : u2 - left]
        return result

    def crop_to(self, box: Sequence[float]) -> "Region":
        """Return the part that is inside ``box``."""
        x1, y1, x2, y2 = _intersect_windows([round(float(edge)) for edge in box], self.box)
        return Region.from_pixels(self.read_window((x1, y1, max(x1, x2), max(y1, y2))), x1, y1)

    def matches_box(self, box: Sequence[float] | Array) -> bool:
        """Return whether ``box`` equals this region's box, within the rounding differences between tools."""
        return _is_near(box, self.box)

    def count_intersection(self, other: "Region") -> int:
        return int(np.count_nonzero(self.pixels & other.read_window(self.box)))

    def compute_iou(self, other: "Region") -> float:
        intersection = self.count_intersection(other)
        return intersection / max(self.area + other.area - intersection, 1)

    def compute_run_lengths(self, size: Size) -> list[int]:
        """Return the runs of background and object down the image's columns, as COCO counts them."""
        width, height = round_image_size(size)
        columns, rows = np.nonzero(np.diff(self.pixels.T, axis=1, prepend=False, append=False))
        offsets, counts = np.unique((columns + self.left) * height + rows + self.top, return_counts=True)
        changes = offsets[(counts == 1) & (offsets < width * height)]  # A run may continue in the next column.
        return np.diff([0, *changes.tolist(), width * height]).tolist()

    def encode_rle(self, size: Size) -> "Runs":
        from pycocotools import mask as coco

        width, height = round_image_size(size)
        code = coco.frPyObjects(Runs(self.compute_run_lengths(size), width, height).to_coco(), height, width)
        return Runs(code["counts"].decode(), width, height)


class Polygons(NamedTuple):
    """The parts of an object, each as x, y, x, y and so on, in pixels."""

    parts: Sequence[Any]

    def decode_region(self, size: Size) -> Region:
        """Rasterize them as pycocotools does, which is what a detector trains on."""
        from pycocotools import mask as coco

        parts = [np.reshape(np.asarray(part, float), (-1, 2)) for part in self.parts if len(part) >= MIN_POLYGON_VALUES]
        points = np.concatenate([np.zeros((0, 2)), *parts])
        if not (parts and (np.abs(points) <= MAX_EXTENT_RATIO * max(size)).all()):
            raise ValueError("a polygon has fewer than 3 points, or lies far outside its image")
        start = np.floor(points.min(0)).clip(0, round_image_size(size))
        end = np.ceil(points.max(0)).clip(0, round_image_size(size))
        left, top = start.astype(int).tolist()
        width, height = (end - start).clip(1).astype(int).tolist()
        filled = coco.frPyObjects([(part - start).ravel().tolist() for part in parts], height, width)
        return Region.from_pixels(coco.decode(coco.merge(filled)), left, top).crop_to((0, 0, *size))


class Runs(NamedTuple):
    """COCO's run-length encoding (RLE) of a whole image. New masks use it, with compressed ``counts``."""

    counts: Any
    width: int
    height: int

    @classmethod
    def from_json(cls, stored: Any) -> "Runs | None":
        if stored is None:
            return None
        runs = cls(*stored)
        has_valid_size = all(isinstance(side, int) and 0 < side < 2**16 for side in (runs.width, runs.height))
        if not (has_valid_size and COMPRESSED_RLE.fullmatch(runs.counts)):
            raise UsageError("a mask is malformed")
        return runs

    def decode_region(self, size: Size = ()) -> Region:
        """Return it in an image of ``size``, which may be a resized one."""
        lengths = _decompress_counts(self.counts) if isinstance(self.counts, str) else np.array(self.counts, int)
        region = Region.from_pixels(_expand_runs(lengths, self.width, self.height).T)
        if not size or round_image_size(size) == (self.width, self.height):
            return region
        image = Image.fromarray(region.read_window((0, 0, self.width, self.height)))
        return Region.from_pixels(np.asarray(image.resize(round_image_size(size), Image.Resampling.NEAREST)))

    def to_coco(self) -> dict[str, Any]:
        return {"size": [self.height, self.width], "counts": self.counts}


class CvatRuns(NamedTuple):
    """CVAT's run-length encoding, along the rows of a box."""

    text: str
    window: Window

    def decode_region(self, size: Size) -> Region:
        lengths = np.array(self.text.split(","), int)
        left, top, right, bottom = self.window
        if lengths.sum() > MAX_EXTENT_RATIO * size[0] * size[1]:
            raise ValueError(f"a mask of {lengths.sum()} pixels is far larger than its image")
        return Region(_expand_runs(lengths, bottom - top, right - left), left, top).crop_to((0, 0, *size))


class Bitmap(NamedTuple):
    """LabelMe's PNG file of a box, in Base64."""

    text: str
    left: int
    top: int

    def decode_region(self, size: Size) -> Region:
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(self.text))).convert("L"))
        return Region(pixels > 0, self.left, self.top).crop_to((0, 0, *size))


Mask = Polygons | Runs | CvatRuns | Bitmap


def round_image_size(size: Size) -> tuple[int, int]:
    return round(size[0]), round(size[1])


def get_mask_encoding(mask: Mask) -> tuple[type, bool]:
    """Return its type, and whether it is text, which distinguishes compressed from uncompressed RLE."""
    return type(mask), isinstance(mask[0], str)


def from_coco(segmentation: Any, size: Size) -> Mask | None:
    """Read a ``segmentation``, unless its encoding is not writable."""
    if isinstance(segmentation, list):
        return Polygons(segmentation) if any(segmentation) and isinstance(segmentation[0], list) else None
    sides = segmentation.get("size") if isinstance(segmentation, dict) else None
    expected = [str(side) for side in reversed(round_image_size(size))]
    if not isinstance(sides, list | tuple) or [str(side).removesuffix(".0") for side in sides] != expected:
        return None
    counts = segmentation.get("counts")
    counts = counts.decode() if isinstance(counts, bytes) else counts
    return Runs(counts, *round_image_size(size)) if counts else None


def to_coco(mask: Mask, size: Size) -> Any:
    if isinstance(mask, Polygons):
        return [np.asarray(part).tolist() for part in mask.parts]
    if isinstance(mask, Runs):
        return mask.to_coco()
    region = try_decode_mask(mask, size) or Region.from_pixels(np.zeros((1, 1)))
    return Runs(region.compute_run_lengths(size), *round_image_size(size)).to_coco()


def try_decode_mask(mask: Mask, size: Size) -> Region | None:
    """Return a mask's pixels, unless it is malformed or has none."""
    try:
        region = mask.decode_region(size)
    except ImportError:
        require_masks_extra("work with masks")
        raise
    except (ValueError, TypeError, OverflowError, OSError):
        return None
    return region if region.area else None


def is_box_of_mask(mask: Mask, region: Region, box: Sequence[float] | Array) -> bool:
    """Return whether a box is that of a mask's pixels, or of its points: a polygon's thin tip fills no pixel."""
    if region.matches_box(box) or not isinstance(mask, Polygons):
        return region.matches_box(box)
    points = (
        np.concatenate([part for part in mask.parts if len(part) >= MIN_POLYGON_VALUES]).astype(float).reshape(-1, 2)
    )
    return _is_near(box, [*points.min(0), *points.max(0)])


def _is_near(box: Sequence[float] | Array, reference: Sequence[float]) -> bool:
    sides = np.tile(np.subtract(reference[2:], reference[:2]), 2)
    tolerances = np.maximum(BOX_TOLERANCE_PIXELS, BOX_TOLERANCE_FRACTION * sides)
    return bool((np.abs(np.subtract(box, reference)) <= tolerances).all())


def _intersect_windows(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [*map(max, first[:2], second[:2]), *map(min, first[2:], second[2:])]


def _expand_runs(lengths: Array, rows: int, columns: int) -> Array:
    if lengths.sum() != rows * columns:
        raise ValueError(f"RLE counts sum to {lengths.sum()}, expected {rows * columns} ({rows} x {columns})")
    return (np.arange(len(lengths)) % 2 > 0).repeat(lengths).reshape(rows, columns)


def _decompress_counts(text: str) -> Array:
    """Decode COCO's compressed counts: five bits a character, and each length relative to the last but one.

    pycocotools would do it, but returns uninitialised memory for a code that is too short.
    """
    if not COMPRESSED_RLE.fullmatch(text):
        raise ValueError("the counts of a mask are not compressed RLE")
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes < 32)
    starts = np.append(0, ends[:-1] + 1)
    digits = np.where(codes < 32, (codes ^ 16) - 16, codes - 32)  # The last one has the sign.
    lengths = np.add.reduceat(digits << 5 * (np.arange(len(codes)) - starts.repeat(ends - starts + 1)), starts)
    lengths[1::2] = lengths[1::2].cumsum()
    lengths[2::2] = lengths[2::2].cumsum()
    return lengths
