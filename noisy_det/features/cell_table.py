"""The cells of many feature maps as the rows of one tensor, so that one lookup can read from all of them."""

from collections.abc import Hashable, Mapping

import torch
from torch import Tensor


class CellTable:
    """An append-only ``(M, D)`` table. Its storage grows geometrically, and is reused after :meth:`clear`.

    Attributes:
        locations: For each map's key, its first row and its width in cells.
        row_count: The number of rows in use.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.locations: dict[Hashable, tuple[int, int]] = {}
        self.row_count = 0
        self._storage = torch.empty(0, 0, device=device, dtype=dtype)

    @property
    def rows(self) -> Tensor:
        return self._storage[: self.row_count]

    def append_maps(self, maps: Mapping[Hashable, Tensor]) -> None:
        """Add ``(h, w, D)`` maps in row-major order."""
        if not maps:
            return
        start = self.row_count
        for key, features in maps.items():
            height, width, _ = features.shape
            self.locations[key] = self.row_count, width
            self.row_count += height * width
        cells = torch.cat([features.flatten(0, 1) for features in maps.values()])
        if self.row_count > len(self._storage):
            previous = self._storage
            self._storage = previous.new_empty(2 * self.row_count, cells.shape[1])
            if start:
                self._storage[:start] = previous[:start]
        self._storage[start : self.row_count] = cells

    def clear(self) -> None:
        self.locations.clear()
        self.row_count = 0
