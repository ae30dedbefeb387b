"""Small data sets that are held in memory and loaded a batch at a time, with no Python code for each sample."""

import gzip
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.registry import DATASETS, FUNCTIONS
from scipy.io import loadmat
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample

from ...data.records import Array
from ...utils.errors import UsageError, wrap_read_errors


@DATASETS.register_module()
class ArrayDataset:
    """MNIST, Fashion-MNIST or SVHN from their standard files. Its loader needs ``collate_fn=whole_batch``.

    Args:
        data_root: Holds the idx files, gzipped or not, or SVHN's ``.mat`` files.
        split: ``train`` or ``test``.
        classes: The names.
        shift: Move each image at random by up to this many pixels.
        flip: Mirror half of them.
        limit: Take only the first images.
        turn: Rotate each image by up to this many degrees.
        zoom: Enlarge or shrink it by up to this fraction.

    Attributes:
        soft_labels: Class distributions to train on instead of ``labels``, if set.
        active_rows: The images that an epoch cycles through. The length of an epoch does not depend on them.
    """

    def __init__(
        self,
        data_root: str,
        split: str,
        classes: Sequence[str] = tuple("0123456789"),
        shift: int = 0,
        flip: bool = False,
        limit: int | None = None,
        turn: float = 0.0,
        zoom: float = 0.0,
    ) -> None:
        images, labels = _read_split(Path(data_root), split)
        self.images = torch.tensor(images[:limit])
        self.labels = torch.tensor(labels[:limit]).long()
        if len(outside := (self.labels >= len(classes)).nonzero()):
            first = int(outside[0])
            raise UsageError(
                f"Image {first} in {data_root} has the label {labels[first]}, outside 0 to {len(classes) - 1}."
            )
        self.metainfo = {"classes": list(classes)}
        self.shift = shift
        self.flip = flip
        self.turn = turn
        self.zoom = zoom
        self.soft_labels: Tensor | None = None
        self.active_rows = torch.arange(len(self.labels))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitems__(self, indices: list[int]) -> dict[str, Tensor]:
        rows = self.active_rows[torch.tensor(indices) % len(self.active_rows)]
        labels = self.labels if self.soft_labels is None else self.soft_labels
        return {"inputs": self.get_pixels(rows, augment=True), "labels": labels[rows]}

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        return {key: value[0] for key, value in self.__getitems__([index]).items()}

    def get_pixels(self, rows: Tensor, augment: bool) -> Tensor:
        """Return ``(B, channels, H, W)`` images with values from 0 to 255, in channels-last memory."""
        images = self.images[rows].permute(0, 3, 1, 2)
        if not (augment and (self.shift or self.flip or self.turn or self.zoom)):
            return images
        count, _, height, width = images.shape
        angle, zoom, mirror_draw = 2 * torch.rand(3, count) - 1
        angle = angle * math.radians(self.turn)
        scale = (1 + self.zoom) ** zoom
        cos = scale * angle.cos()
        sin = scale * angle.sin()
        mirror = torch.where(self.flip & (mirror_draw < 0), -1, 1)
        x, y = 2 * torch.randint(-self.shift, self.shift + 1, (2, count))
        warp = torch.stack([cos * mirror, -sin, x / width, sin * mirror, cos, y / height], 1).view(count, 2, 3)
        warped = grid_sample(images.float(), affine_grid(warp, list(images.shape), False), align_corners=False)
        return warped.contiguous(memory_format=torch.channels_last)


@FUNCTIONS.register_module()
def whole_batch(batch: Any) -> Any:
    return batch


def _read_split(root: Path, split: str) -> tuple[Array, Array]:
    """Return ``(N, H, W, channels)`` images and their labels."""
    if (path := root / f"{split}_32x32.mat").is_file():
        with wrap_read_errors(str(path)):
            stored = loadmat(path)
            return stored["X"].transpose(3, 0, 1, 2).copy(), stored["y"][:, 0] % 10  # SVHN stores the digit 0 as 10.
    prefix = {"test": "t10k"}.get(split, split)
    return _read_idx(root, f"{prefix}-images-idx3-ubyte")[..., None], _read_idx(root, f"{prefix}-labels-idx1-ubyte")


def _read_idx(root: Path, name: str) -> Array:
    path = next((path for path in (root / name, root / f"{name}.gz") if path.is_file()), None)
    if not path:
        raise UsageError(f"Found neither {name} nor SVHN's files in {root}. Set data_root, or run `noisy-det prepare`.")
    with wrap_read_errors(str(path)):
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        shape = np.frombuffer(content, ">u4", content[3], 4)
        return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
