"""Fold assignment, so that each image is scored by models that saw neither it nor a duplicate of it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

FOLD_COUNT = 3


class ImageSplit(NamedTuple):
    """Each image's fold, and whether the images are those that the models at hand were fitted on."""

    folds: Tensor
    is_training_set: bool

    def get_groups(self, image: Tensor) -> Tensor | None:
        """Return the ``groups`` with which a cross-fitted MLP predicts for rows with these ``image`` indices."""
        return image if self.is_training_set else None


def assign_folds(groups: Sequence[int], counts: Sequence[int]) -> Tensor:
    """Return each image's fold, with about equally many annotations in each fold and each group in one fold.

    Args:
        groups: Each image's duplicate group. One that exceeds a fold, such as a video, is split into contiguous runs.
        counts: Each image's number of annotations.
    """
    runs = _split_groups(groups, counts, capacity=sum(counts) / FOLD_COUNT)
    run_sizes = [sum(counts[index] for index in run) for run in runs]
    folds = torch.zeros(len(groups), dtype=torch.long)
    fold_sizes = [0.0] * FOLD_COUNT
    for run_index in sorted(torch.randperm(len(runs)).tolist(), key=lambda index: -run_sizes[index]):
        fold = fold_sizes.index(min(fold_sizes))
        folds[runs[run_index]] = fold
        fold_sizes[fold] += run_sizes[run_index] + 1e-3  # The epsilon also spreads images without annotations.
    return folds


def draw_random_folds(group_count: int, repeats: int, device: torch.device) -> Tensor:
    """Return ``(repeats, group_count)`` independent balanced assignments of groups to folds."""
    return torch.stack([torch.randperm(group_count, device=device) % FOLD_COUNT for _ in range(repeats)])


def _split_groups(groups: Sequence[int], counts: Sequence[int], capacity: float) -> list[list[int]]:
    runs: list[list[int]] = []
    open_runs: dict[int, list[int]] = {}
    open_sizes: dict[int, int] = {}
    for index, (group, count) in enumerate(zip(groups, counts, strict=True)):
        if group not in open_runs or open_sizes[group] >= capacity:
            runs.append([])
            open_runs[group] = runs[-1]
            open_sizes[group] = 0
        open_runs[group].append(index)
        open_sizes[group] += count
    return runs
