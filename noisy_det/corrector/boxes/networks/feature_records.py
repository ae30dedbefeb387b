"""Keep each image's box features as one NumPy record array, which is cheap to slice, cache and send."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ....data.records import Array
from .features import ANNOTATION, ROLES, BoxFeatures, DatasetFeatures


def split_into_records(features: BoxFeatures | None, indices: Sequence[int], folds: Tensor) -> list[Array]:
    """Return the rows of each image at the ascending ``indices``, with its fold in the additional field ``fold``."""
    if features is None:
        return [np.zeros(0) for _ in indices]
    columns = {name: column.cpu().numpy() for name, column in features._asdict().items()}
    columns["fold"] = folds.cpu().numpy()[np.searchsorted(indices, columns["image"])]
    order = columns["image"].argsort(kind="stable")
    records = np.empty(len(order), [(name, column.dtype, column.shape[1:]) for name, column in columns.items()])
    for name, column in columns.items():
        records[name] = column[order]
    return np.split(records, np.searchsorted(records["image"], indices[1:]))


def assemble_dataset_features(
    records_by_image: Mapping[int, Array], image_count: int, device: torch.device
) -> tuple[DatasetFeatures, Tensor] | None:
    """Concatenate the records of ascending images, and make ``source`` a row among all their annotations.

    Returns:
        The features and the ``(image_count,)`` folds, or ``None`` if there is no row.
    """
    parts = {index: part for index, part in records_by_image.items() if len(part)}
    if not parts:
        return None
    # NumPy would compare and copy records field by field, which takes many times as long as copying their bytes.
    records = np.concatenate([part.view(np.uint8) for part in parts.values()]).view(next(iter(parts.values())).dtype)
    # Cached records have the index that their image had in the run that stored them.
    image = records["image"] = np.repeat(list(parts), [len(part) for part in parts.values()])
    first_rows = np.searchsorted(image[records["role"] == ANNOTATION], image)
    records["source"] += np.where(records["source"] >= 0, first_rows, 0)
    folds = np.zeros(image_count, np.int64)
    folds[image] = records["fold"]

    def select_role(role: int) -> BoxFeatures:
        rows = np.flatnonzero(records["role"] == role)
        return BoxFeatures(*(torch.from_numpy(records[name][rows]).to(device) for name in BoxFeatures._fields))

    return DatasetFeatures(*map(select_role, ROLES)), torch.from_numpy(folds).to(device)
