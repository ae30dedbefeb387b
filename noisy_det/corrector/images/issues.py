"""List the issues of whole images: duplicates, leaks between splits, conflicting copies and outliers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize, one_hot

from ...data.records import ImageBoxes
from ...data.results.image_issues import CONFLICT, DUPLICATE, LEAK, NEAR_DUPLICATE, NO_CLASS, SEQUENCE, ImageIssue
from ...features.neighbours import find_nearest_neighbours
from .config import OUTLIER_CONFIG, OutlierConfig
from .duplicates import DuplicateGroups


def list_duplicate_issues(
    images: Sequence[ImageBoxes], groups: DuplicateGroups, split_levels: Sequence[int]
) -> Iterator[ImageIssue]:
    """Yield an issue for each image of a group except its representative.

    Args:
        images: The data set.
        groups: Its duplicates.
        split_levels: For each image, 0 for training, 1 for validation and 2 for testing. The representative of a
            group is its first image of the highest level.
    """
    pixels, picture, scene, confidence = (column.tolist() for column in groups)

    def make_issue(kind: str, index: int, kept: int) -> ImageIssue:
        is_exact = pixels[index] == pixels[kept]
        return ImageIssue(kind, index, kept, 1.0 if is_exact else round(min(confidence[index], confidence[kept]), 4))

    conflicts = {
        index: kept
        for index, kept in _pair_with_representatives(picture, split_levels)
        if _have_different_labels(images[index], images[kept], compare_counts=pixels[index] == pixels[kept])
    }
    for index, kept in _pair_with_representatives(scene, split_levels):
        if split_levels[index] != split_levels[kept]:
            yield make_issue(LEAK, index, kept)
        elif index not in conflicts:
            inexact_kind = NEAR_DUPLICATE if picture[index] == picture[kept] else SEQUENCE
            yield make_issue(DUPLICATE if pixels[index] == pixels[kept] else inexact_kind, index, kept)
    yield from (make_issue(CONFLICT, index, kept) for index, kept in conflicts.items())


def find_outlier_images(embeddings: Tensor, labels: Tensor, config: OutlierConfig = OUTLIER_CONFIG) -> list[ImageIssue]:
    """Find the images that are similar neither to a class mean nor to neighbours that agree on a class.

    Outliers may be similar to each other, but their labels are scattered. The ``(N, D)`` embeddings are not centred,
    so that outliers are also found in a set of very similar images.
    """
    if len(labels) <= config.neighbour_count:
        return []
    embeddings = normalize(embeddings)
    targets = one_hot(labels).float()
    class_sums = targets.T @ embeddings
    class_sizes = targets.sum(0)
    leave_one_out_similarity = (embeddings * normalize(class_sums[labels] - embeddings)).sum(1, keepdim=True)
    mean_similarity = (embeddings @ normalize(class_sums).T).scatter_(1, labels[:, None], leave_one_out_similarity)
    neighbours = find_nearest_neighbours(embeddings, config.neighbour_count)
    votes = embedding_bag(neighbours.indices, targets, mode="sum", per_sample_weights=neighbours.similarity.relu())
    votes /= class_sizes.clamp(1, config.neighbour_count)
    similarity = (mean_similarity.amax(1).relu() * votes.amax(1)).sqrt()
    relative_similarity = similarity / (config.max_relative_similarity * similarity.median())
    confidence = (class_sizes[labels] >= config.min_class_size) / (1 + relative_similarity**4)
    (outliers,) = torch.where(confidence >= 0.5)
    return [ImageIssue(NO_CLASS, index, -1, round(float(confidence[index]), 4)) for index in outliers.tolist()]


def _pair_with_representatives(groups: Sequence[int], split_levels: Sequence[int]) -> Iterator[tuple[int, int]]:
    members_by_group = defaultdict(list)
    for index, group in enumerate(groups):
        members_by_group[group].append(index)
    for members in members_by_group.values():
        kept = max(members, key=split_levels.__getitem__)
        yield from ((index, kept) for index in members if index != kept)


def _have_different_labels(first: ImageBoxes, second: ImageBoxes, compare_counts: bool) -> bool:
    """A crop may have cut objects off, so the caller sets ``compare_counts`` only for equal pixels."""
    first_labels, second_labels = (sorted(image.labels.tolist()) for image in (first, second))
    return first_labels != second_labels if compare_counts else set(first_labels) != set(second_labels)
