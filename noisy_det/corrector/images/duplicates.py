"""Group the images that show one picture or one scene. Embeddings propose pairs, and registration verifies them.

Shapes: N images, P pairs.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from ...data.records import ImageBoxes
from ...features.backbone import Backbone
from ...features.embeddings import SCENE_SIDE, ImageDescriptors, extract_image_descriptors, normalize_embeddings
from ...features.neighbours import find_nearest_neighbours
from ...utils.distributed import SINGLE_PROCESS, ProcessGroup
from .config import DUPLICATE_CONFIG, DuplicateConfig
from .registration import compute_layout_descriptors, compute_match_confidence


class DuplicateGroups(NamedTuple):
    """``(N,)`` columns. A group's id is the index of its first image.

    Attributes:
        pixels: The group with equal pixels.
        picture: The group of copies, which may have been resized, cropped, mirrored or re-encoded.
        scene: The group of copies or of frames.
        confidence: Of the image's best match.
    """

    pixels: Tensor
    picture: Tensor
    scene: Tensor
    confidence: Tensor


def find_duplicates(descriptors: ImageDescriptors, config: DuplicateConfig = DUPLICATE_CONFIG) -> DuplicateGroups:
    """Group the images. Without thumbnails, only equal digests form a group."""
    pixels = find_first_occurrences(descriptors.digests)
    if not descriptors.thumbnails.numel():
        return DuplicateGroups(pixels, pixels, pixels, torch.zeros(len(pixels)))
    scene, confidence = _group_by_registration(descriptors, pixels, config)
    distinct_counts = scene[pixels.unique()].bincount(minlength=len(pixels))[scene]
    picture = torch.where(distinct_counts <= config.max_copy_count, scene, pixels)
    return DuplicateGroups(pixels, picture, scene, confidence[pixels])


def group_images_by_scene(
    images: Sequence[ImageBoxes], backbone: Backbone, process_group: ProcessGroup = SINGLE_PROCESS
) -> Tensor:
    """Return the ``(N,)`` group ids of copies and video frames, which cross-validation keeps in one fold."""
    descriptors = extract_image_descriptors(
        lambda index: images[index].read_pixels(), len(images), backbone, SCENE_SIDE, process_group=process_group
    )
    return find_duplicates(descriptors).scene


def find_first_occurrences(values: Tensor) -> Tensor:
    """Return, for each of the ``(N,)`` values, the first index that holds an equal value."""
    _, inverse = values.unique(return_inverse=True)
    indices = torch.arange(len(values), device=values.device)
    return indices.scatter_reduce(0, inverse, indices, "amin", include_self=False)[inverse]


def _group_by_registration(
    descriptors: ImageDescriptors, groups: Tensor, config: DuplicateConfig
) -> tuple[Tensor, Tensor]:
    """Return ``groups`` merged by verified matches, and each image's highest match confidence."""
    embeddings = normalize_embeddings(descriptors.embeddings)
    layouts = compute_layout_descriptors(descriptors.thumbnails, config.registration)
    confidence = torch.zeros(len(groups))
    queries = groups.unique()
    # A frame's nearest neighbours are all in its group, so each merged group is queried again as one image.
    for _ in range(config.pass_count):
        by_embedding = _propose_pairs(embeddings, config.candidate_count, groups.unique(), queries)
        pairs = torch.cat([by_embedding, _propose_pairs(layouts, 1, groups.unique(), queries)])
        if not len(pairs):
            break
        pairs = pairs.sort().values.unique(dim=0)
        pair_confidence = compute_match_confidence(descriptors.thumbnails, pairs, config.registration)
        confidence.scatter_reduce_(0, pairs.flatten(), pair_confidence.repeat_interleave(2), "amax")
        matches = pairs[pair_confidence >= 0.5]
        groups = _merge_groups(groups, matches)
        queries = groups[matches].unique()
    return groups, confidence


def _propose_pairs(vectors: Tensor, neighbour_count: int, candidates: Tensor, queries: Tensor) -> Tensor:
    """Return ``(P, 2)`` pairs of each index in ``queries`` with its nearest other ``candidates``."""
    neighbours = candidates[find_nearest_neighbours(vectors[candidates], neighbour_count + 1, vectors[queries]).indices]
    queries = queries[:, None].expand_as(neighbours)
    return torch.stack([queries, neighbours], -1)[queries != neighbours]


def _merge_groups(groups: Tensor, pairs: Tensor) -> Tensor:
    """Merge the groups that ``pairs`` connect."""
    edges = torch.cat([pairs, torch.stack([torch.arange(len(groups)), groups], 1)]).numpy()
    graph = coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(len(groups), len(groups)))
    _, components = connected_components(graph, directed=False)
    return find_first_occurrences(torch.from_numpy(components))
