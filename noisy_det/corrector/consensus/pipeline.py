"""Estimate the true objects from the votes of several labellings and from the images.

Shapes: M objects, V votes, C classes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...data.records import ImageBoxes
from ...features.embeddings import ImageDescriptors, normalize_embeddings
from ..box_ops import compute_paired_iou
from ..structures import Boxes
from .appearance import BoxEmbedder, score_appearance
from .classes import estimate_classes, predict_class_prior
from .config import CONSENSUS_CONFIG, ConsensusConfig
from .geometry import FusedBoxes, fuse_boxes
from .presence import estimate_presence
from .votes import MatchedObjects


class Disagreements(NamedTuple):
    """``(M,)`` masks of the objects on whose class, box or presence two labellings disagree."""

    label: Tensor
    box: Tensor
    presence: Tensor

    def combine(self) -> Tensor:
        return self.label | self.box | self.presence


class Consensus(NamedTuple):
    """The posterior of the ``objects``: ``(M,)`` ``presence``, ``(M, C)`` ``classes``, and boxes."""

    objects: MatchedObjects
    disagreements: Disagreements
    presence: Tensor
    classes: Tensor
    geometry: FusedBoxes


def merge_classes(
    objects: MatchedObjects,
    class_count: int,
    descriptors: ImageDescriptors | None = None,
    is_described: Tensor | None = None,
    config: ConsensusConfig = CONSENSUS_CONFIG,
) -> Consensus:
    """Merge whole-image labels. ``descriptors`` has a row for each object in the ``(M,)`` mask ``is_described``."""
    presence = torch.ones(len(objects.image))
    classes = estimate_classes(objects, class_count, presence, None, config)
    if descriptors is not None and is_described is not None:
        features = normalize_embeddings(descriptors.embeddings)
        statistics = (
            {"camera_statistics": descriptors.camera_statistics} if descriptors.camera_statistics.numel() else {}
        )
        prior = predict_class_prior(objects, is_described, features, classes, presence, **statistics)
        classes = estimate_classes(objects, class_count, presence, prior, config)
    return Consensus(objects, find_disagreements(objects, config), presence, classes, fuse_boxes(objects, None, config))


def merge_boxes(
    images: Sequence[ImageBoxes],
    objects: MatchedObjects,
    class_count: int,
    embed: BoxEmbedder | None = None,
    is_readable: Tensor | None = None,
    config: ConsensusConfig = CONSENSUS_CONFIG,
) -> Consensus:
    """Merge boxes. ``embed`` gives their features, on the images in the mask ``is_readable``, or is ``None``."""
    disagreements = find_disagreements(objects, config)
    geometry = fuse_boxes(objects, None, config)
    classes = estimate_classes(objects, class_count, torch.ones(len(objects.image)), None, config)
    labels = classes.argmax(1)
    object_logits = torch.zeros(len(objects.image))
    if embed is None or is_readable is None:
        presence = estimate_presence(objects, geometry.boxes, labels, object_logits, config)
        classes = estimate_classes(objects, class_count, presence, None, config)
        return Consensus(objects, disagreements, presence, classes, geometry)

    is_visible = is_readable[objects.image]
    is_agreed = is_visible & (objects.count_votes() > 1) & ~(disagreements.label | disagreements.box)
    consensus = Boxes(objects.image, geometry.boxes, labels)
    appearance = score_appearance(images, objects, consensus, is_agreed, is_visible & disagreements.box, embed, config)
    geometry = fuse_boxes(objects, appearance.accuracy_logits, config)
    presence = estimate_presence(objects, geometry.boxes, labels, appearance.object_logits * is_visible, config)
    features = appearance.features[is_visible]
    prior = predict_class_prior(
        objects, is_visible, features, classes, presence, image_indices=objects.image[is_visible]
    )
    classes = estimate_classes(objects, class_count, presence, prior, config)
    return Consensus(objects, disagreements, presence, classes, geometry)


def find_disagreements(objects: MatchedObjects, config: ConsensusConfig) -> Disagreements:
    votes = objects.votes
    first, second = objects.list_vote_pairs()
    is_apart = (first != second) & (compute_paired_iou(votes.boxes[first], votes.boxes[second]) < config.agreement_iou)
    label, box = (
        votes.object[first[is_different]].bincount(minlength=len(objects.image)) > 0
        for is_different in (votes.labels[first] != votes.labels[second], is_apart)
    )
    return Disagreements(label, box, objects.count_votes() < objects.is_covered.sum(1))
