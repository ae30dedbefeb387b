"""The records that are exchanged with any annotation tool."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from ...data.records import Array, ImageBoxes
from ...utils.output import escape_undecodable
from ..review.decisions import Box, format_timestamp


class TaskAnnotation(NamedTuple):
    """A box or an image's class. ``key`` identifies one that was sent, and is empty for one made in the tool.

    With ``points``, which are x, y, x, y and so on, it is drawn as that polygon.
    """

    key: str
    label: str
    box: Box
    note: str = ""
    points: Sequence[float] = ()

    @classmethod
    def from_polygon(cls, key: str, label: str, points: Array) -> "TaskAnnotation":
        """``points`` is ``(N, 2)``."""
        return cls(key, label, (*points.min(0).tolist(), *points.max(0).tolist()), points=points.ravel().tolist())


class TaskImage(NamedTuple):
    """An image as it is sent. ``file_name`` encodes the hand-off's id and the image's index in it."""

    file_name: str
    name: str
    image: ImageBoxes
    annotations: Sequence[TaskAnnotation]
    note: str


class ReviewedImage(NamedTuple):
    """One reviewer's annotations of a :class:`TaskImage`. Coordinates are fractions of the image's size.

    ``is_submitted`` says that the tool knows that the reviewer has checked it, even if nothing has changed.
    """

    file_name: str
    reviewer: str
    timestamp: str
    annotations: Sequence[TaskAnnotation]
    is_submitted: bool


def format_label(class_name: str) -> str:
    """Return a class name as the tools store it: valid Unicode, with no surrounding whitespace."""
    return escape_undecodable(class_name).strip()


def parse_timestamp(text: str | None, export_path: Path) -> str:
    """Convert a tool's time to a decision's timestamp. Without one, the export's modification time is used."""
    if text:
        return format_timestamp(datetime.fromisoformat(text.replace("Z", "+00:00")))
    return format_timestamp(datetime.fromtimestamp(export_path.stat().st_mtime))
