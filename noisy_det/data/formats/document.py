"""One annotation file. A format defines how its records are read and edited, and nothing about directories."""

import math
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from ..masks.encoding import Mask, Region
from .fields import Fields, ImageFields

Box = Sequence[float]
Size = Sequence[float]
UNIT_BOX = (0.0, 0.0, 1.0, 1.0)
SEVERAL_ANNOTATIONS_NOTE = (
    "Images with the answers of several annotators: {}. Only `noisy-det merge` combines them, so run it "
    "on this file first."
)
CROWD_FLAGS = ("difficult", "iscrowd", "is_crowd")


class Shape(NamedTuple):
    """One annotation.

    Attributes:
        box: The axis-aligned box that encloses it, after any rotation.
        key: Identifies its class: the name, unless the document declares otherwise. ``None`` marks an ignored region
            that has no class.
        is_ignored: Whether it is a crowd or difficult object, which is not evaluated.
        masked: Whether the box depends on other geometry (a mask, key points or a rotation), and cannot move alone.
        id: Its id, in formats that have ids.
        mask: That geometry, if it is only a mask that the document can write.
        lock_reason: Names the shape type or flag that makes it an ignored region, which is never evaluated or edited.
        score: The confidence of the model that made it.
    """

    box: Box
    key: Any
    is_ignored: bool = False
    masked: bool = False
    id: str = ""
    mask: Mask | None = None
    lock_reason: str = ""
    score: float | None = None


class Entry(NamedTuple):
    """One image of a document. The document defines the types of ``records`` and ``node``.

    ``excluded_keys`` are the classes that must not be added: verified absent, or not exhaustively labelled.
    ``is_file_required`` keeps the image file after the entry is dropped, because the document still refers to it.
    """

    name: str
    size: Sequence[Any]
    records: Sequence[Any]
    node: Any = None
    split: str = ""
    locked: bool = False
    trusted: bool = False
    excluded_keys: Collection[Any] = ()
    is_file_required: bool = False


class Document:
    """A parsed file. Edits are made on a copy from :meth:`reparse`, so one reading can be written any number of times.

    Attributes:
        entries: Its images.
        classes: The names that it declares, by key.
        problems: The kind and description of each defect that belongs to no single record.
        notes: What a user should know about how it was read.
        has_class_constraints: Whether :meth:`get_valid_keys` can return anything but ``None``.
        has_embedded_image: Whether the file contains its image.
        has_several_annotations: Whether an image has the answers of several annotators, which ``merge`` combines.
    """

    nominal_size: ClassVar[Size] = (0, 0)
    """The size of an image that is missing, where the file gives none."""
    has_class_constraints = False
    has_embedded_image = False
    has_several_annotations = False

    def __init__(self, path: Path, content: bytes) -> None:
        self.path = path
        self.content = content
        self.classes: dict[Any, str] = {}
        self.problems: list[tuple[str, str]] = []
        self.notes: list[str] = []
        self.entries = self.parse()

    def reparse(self) -> "Document":
        return type(self)(self.path, self.content)

    @staticmethod
    def get_class_sort_key(key: Any) -> Any:
        return key

    def describe(self, entry: Entry, position: int) -> str:
        return f"annotation {position + 1} of {entry.name}"

    def parse(self) -> list[Entry]:
        raise NotImplementedError

    def read_shape(self, record: Any, size: Size) -> Shape | None:
        """Read a record, or return ``None`` if it has no geometry. An exception becomes a listed defect."""
        raise NotImplementedError

    def get_valid_keys(self, entry: Entry, record: Any | None) -> frozenset[Any] | None:
        """Return the classes that the format's tool accepts for ``record``, or ``None`` if it accepts all.

        A ``record`` of ``None`` stands for a new object in ``entry``.
        """
        return None

    def get_attributes(self, record: Any) -> object:
        """Return the values that must be equal, apart from the id, for a record to duplicate another."""
        raise NotImplementedError

    def get_image_fields(self, entry: Entry) -> Fields:
        """Return an image's metadata, such as its annotator."""
        return {}

    def get_record_fields(self, record: Any) -> Fields:
        """Return an annotation's metadata."""
        return {}

    def relabel(self, record: Any, key: Any) -> None:
        raise NotImplementedError

    def move(self, entry: Entry, record: Any, box: Box, size: Size) -> None:
        raise NotImplementedError

    def delete(self, entry: Entry, record: Any) -> None:
        raise NotImplementedError

    def add(self, entry: Entry, box: Box, key: Any, size: Size) -> None:
        raise NotImplementedError

    def redraw(self, entry: Entry, record: Any, region: Region, box: Box, size: Size) -> None:
        """Replace a record's mask by one in the same encoding, and also its box if that is stored separately."""
        raise NotImplementedError

    def draw(self, entry: Entry, region: Region, key: Any, size: Size, template: Mask) -> None:
        """Add an object with a mask. ``template`` has the data set's most frequent mask encoding."""
        raise NotImplementedError

    def drop(self, entry: Entry) -> None:
        """Remove an image. A file of one image needs no change, because the reader removes the whole file."""

    def append_image(self, example: Entry, file_name: str, size: Size, key: Any) -> None:
        """Add an image in the directory of ``example``. It has no boxes or, in classification, the class ``key``."""
        raise NotImplementedError

    def create_empty_content(self, file_name: str, size: Size) -> bytes:
        """Return the file of an image without objects, in a format with one file for each image."""
        raise NotImplementedError

    def separate_annotations(self) -> None:
        """Give each annotator's answer its own entry, if the format nests several in one."""

    def keep_one_annotation(self) -> None:
        """Delete all but one annotator's answer for each image."""

    def dump(self) -> bytes:
        raise NotImplementedError


class Origin(NamedTuple):
    """The source of an image's annotations: its entry's index in the document, and each row's record index."""

    document: Document
    entry: int
    records: Sequence[int]

    def read_fields(self) -> ImageFields:
        entry = self.document.entries[self.entry]
        record_fields = [self.document.get_record_fields(entry.records[index]) for index in self.records]
        return ImageFields(self.document.get_image_fields(entry), record_fields)


def replace_file_name(address: str, file_name: str) -> str:
    """Return a stored path or URL with another last component."""
    return re.sub(r"[^/\\=]*$", lambda _: file_name, address, count=1)


def enclose_points(xs: Sequence[float], ys: Sequence[float]) -> Box:
    return min(xs), min(ys), max(xs), max(ys)


def enclose_rotated_box(box: Box, degrees: float, pivot: Sequence[float] | None = None) -> Box:
    """Return the axis-aligned box around ``box`` rotated clockwise about ``pivot``, which defaults to its centre."""
    x1, y1, x2, y2 = box
    pivot_x, pivot_y = pivot or ((x1 + x2) / 2, (y1 + y2) / 2)
    cosine = math.cos(math.radians(degrees))
    sine = math.sin(math.radians(degrees))
    offsets = [(x - pivot_x, y - pivot_y) for x in (x1, x2) for y in (y1, y2)]
    xs = [round(pivot_x + dx * cosine - dy * sine, 6) for dx, dy in offsets]
    ys = [round(pivot_y + dx * sine + dy * cosine, 6) for dx, dy in offsets]
    return enclose_points(xs, ys)


def enclose_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Box:
    """Return the axis-aligned box around an ellipse that is rotated about its centre ``x``, ``y``."""
    cosine = math.cos(math.radians(degrees))
    sine = math.sin(math.radians(degrees))
    half_width = round(math.hypot(radius_x * cosine, radius_y * sine), 6)
    half_height = round(math.hypot(radius_x * sine, radius_y * cosine), 6)
    return x - half_width, y - half_height, x + half_width, y + half_height


def parse_rotation(value: Any) -> float:
    """Return an optional angle in degrees, in [0, 360)."""
    return float(value or 0) % 360


def parse_score(value: Any) -> float | None:
    """Return an optional confidence. A field of the same name that is not a number is the user's, and is ignored."""
    if value is None:
        return None
    try:
        return float(value)
    except (TypeError, ValueError):
        return None


def parse_class_name(value: object) -> str:
    if value is None or not (name := str(value).strip()):
        raise ValueError("it has no class")
    return name
