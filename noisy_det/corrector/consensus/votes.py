"""Group the annotations of K labellings into M objects. Each of the V annotations is a vote for its object."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ...data.box_ops import compute_iou, sort_corners
from ...data.records import Array, ImageBoxes
from ..structures import find_image_rows
from .config import ConsensusConfig


class Votes(NamedTuple):
    """``(V,)`` columns and ``(V, 4)`` boxes, sorted by object and then by labelling."""

    object: Tensor
    labelling: Tensor
    labels: Tensor
    boxes: Tensor


class MatchedObjects(NamedTuple):
    """The objects that any labelling has.

    Attributes:
        image: ``(M,)`` ascending image indices.
        is_covered: ``(M, K)`` marks the labellings that include the object's image and do not ignore the object.
        votes: Each object has at least one, and at most one of each labelling.
    """

    image: Tensor
    is_covered: Tensor
    votes: Votes

    def sum_by_object(self, values: Tensor) -> Tensor:
        return sum_by_index(values, self.votes.object, len(self.image))

    def sum_by_labelling(self, values: Tensor) -> Tensor:
        return sum_by_index(values, self.votes.labelling, self.is_covered.shape[1])

    def count_votes(self) -> Tensor:
        return self.votes.object.bincount(minlength=len(self.image))

    def count_votes_by_class(self, class_count: int) -> Tensor:
        return self.sum_by_object(one_hot(self.votes.labels, class_count).float())

    def get_vote_mask(self) -> Tensor:
        """Return ``(M, K)``, true where the labelling has the object."""
        has_vote = torch.zeros_like(self.is_covered)
        has_vote[self.votes.object, self.votes.labelling] = True
        return has_vote

    def list_vote_pairs(self) -> tuple[Tensor, Tensor]:
        """Return the vote indices of all ordered pairs within an object, including each vote with itself."""
        return find_image_rows(self.votes.object, self.votes.object)


def sum_by_index(values: Tensor, indices: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, *values.shape[1:]).index_add_(0, indices, values)


def match_objects(labellings: Sequence[Mapping[int, ImageBoxes]], config: ConsensusConfig) -> MatchedObjects:
    """Match the annotations of ``labellings``, which map image indices to records in common classes and pixels.

    An ignored annotation, such as a crowd, is matched too, and its labelling then abstains on that object.
    """
    records_by_image: dict[int, dict[int, ImageBoxes]] = defaultdict(dict)
    for labelling, images in enumerate(labellings):
        for index, image in images.items():
            records_by_image[index][labelling] = image
    object_images: list[int] = []
    coverage = []
    vote_rows = []
    for index, records in sorted(records_by_image.items()):
        sources = np.repeat(list(records), [len(image.labels) for image in records.values()])
        boxes = sort_corners(np.concatenate([image.boxes for image in records.values()]))
        labels = np.concatenate([image.labels for image in records.values()])
        is_ignored = np.concatenate([image.is_ignored for image in records.values()])
        for members in cluster_boxes(boxes, labels, sources, config):
            voters = [member for member in members if not is_ignored[member]]
            if voters:
                is_covered = np.zeros(len(labellings), bool)
                is_covered[list(records)] = True
                is_covered[sources[members]] = ~is_ignored[members]
                vote_rows += [(len(object_images), sources[voter], labels[voter], boxes[voter]) for voter in voters]
                coverage.append(is_covered)
                object_images.append(index)
    votes = Votes(*(torch.as_tensor(np.array(column)) for column in zip(*vote_rows, strict=True)))
    return MatchedObjects(torch.tensor(object_images), torch.as_tensor(np.array(coverage)), votes)


def cluster_boxes(boxes: Array, labels: Array, sources: Array, config: ConsensusConfig) -> list[list[int]]:
    """Cluster one image's boxes by average linkage, best pair first, with at most one box of a source in a cluster."""
    iou = compute_iou(boxes[:, None], boxes)
    affinity = iou + config.class_match_bonus * (labels[:, None] == labels)
    pairs = np.argwhere((iou >= config.match_iou) & (sources[:, None] < sources))
    clusters = [[index] for index in range(len(boxes))]
    source_list = sources.tolist()
    for first, second in pairs[np.argsort(-affinity[tuple(pairs.T)], kind="stable")].tolist():
        members = sorted(clusters[first] + clusters[second])
        has_distinct_sources = len({source_list[member] for member in members}) == len(members)
        if has_distinct_sources and iou[clusters[first]][:, clusters[second]].mean() >= config.match_iou:
            for member in members:
                clusters[member] = members
    return [members for index, members in enumerate(clusters) if members[0] == index]
