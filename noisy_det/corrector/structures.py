"""Tables, which are named tuples of tensors with one row for each item, and operations on their rows."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from ..data.records import ImageBoxes

Table = TypeVar("Table", bound=tuple[Any, ...])


class Boxes(NamedTuple):
    """N boxes in any order: ``(N,)`` image indices, ``(N, 4)`` xyxy in pixels, and ``(N,)`` class indices."""

    image: Tensor
    boxes: Tensor
    labels: Tensor


class HasBoxes(Protocol):
    """Any table with the ``image`` and ``boxes`` columns of :class:`Boxes`."""

    @property
    def image(self) -> Tensor: ...

    @property
    def boxes(self) -> Tensor: ...


def select_rows(table: Table, rows: Tensor | slice) -> Table:
    return type(table)(*(column[rows] for column in table))


def move_to_device(table: Table, device: torch.device | str) -> Table:
    return type(table)(*(column.to(device) for column in table))


def concatenate_rows(tables: Iterable[Table]) -> Table:
    parts = list(tables)
    return type(parts[0])(*map(torch.cat, zip(*parts, strict=True)))


def group_rows_by_image(image: Tensor, max_rows: int | None = None) -> list[tuple[int, Tensor]]:
    """List each index in the column ``image`` with its rows, in batches of at most ``max_rows``."""
    indices, counts = image.unique(return_counts=True)
    groups = zip(indices.tolist(), image.argsort(stable=True).split(counts.tolist()), strict=True)
    return [(index, batch) for index, rows in groups for batch in rows.split(max_rows or len(rows))]


def find_image_rows(sorted_image: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows of the ascending column ``sorted_image`` that equal a query, and the index of that query."""
    starts = torch.searchsorted(sorted_image, queries)
    counts = torch.searchsorted(sorted_image, queries, right=True) - starts
    query_indices = torch.repeat_interleave(counts)
    offsets = (starts - counts.cumsum(0) + counts)[query_indices]
    return torch.arange(len(query_indices), device=queries.device) + offsets, query_indices


def list_ignored_regions(images: Sequence[ImageBoxes]) -> Boxes:
    image = torch.repeat_interleave(torch.tensor([len(record.ignored_regions) for record in images]))
    boxes = np.array([region for record in images for region in record.ignored_regions], np.float32).reshape(-1, 4)
    return Boxes(image, torch.from_numpy(boxes), torch.zeros_like(image))
