"""From reviewers' decisions to an up-to-date corrected set."""

from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from ..audit.review.apply import apply as apply_decisions
from ..data import Dataset
from ..data.dataset import PathLike
from ..data.masks.encoding import Runs
from ..data.records import ImageBoxes

if TYPE_CHECKING:
    from ..features.segmenter import SegmenterLike


def apply(
    out: PathLike,
    decisions: PathLike | Sequence[PathLike] = (),
    data: PathLike | Dataset | None = None,
    images: PathLike | None = None,
    finished: bool = False,
    segmenter: "SegmenterLike" = None,
) -> dict[str, Any]:
    """Do what ``noisy-det apply`` does, and return the new summary.

    Args:
        out: The audit's directory.
        decisions: The page's downloads, filled-in tables, lists of checked annotations, or exports of a hand-off.
        data: The original data set's path if it has moved, or the data set itself if it was in memory.
        images: The directory of its images, if that has moved.
        finished: Whether the unchanged images of a CVAT export count as checked.
        segmenter: SAM 2.1 tiny's weights file, or ``"none"``. It gives a mask to a box that was drawn or moved.
    """

    @cache
    def get_segmenter() -> Any:
        from ..features.segmenter import open_segmenter  # Importing torch takes seconds, and few decisions need it.

        return open_segmenter(segmenter)

    def compute_mask(image: ImageBoxes, row: int, box: Sequence[float]) -> Runs | None:
        from ..corrector.masks.pipeline import segment_box

        return get_segmenter() and segment_box(image, row, box, get_segmenter())

    return apply_decisions(out, decisions, data, images, finished, compute_mask)
