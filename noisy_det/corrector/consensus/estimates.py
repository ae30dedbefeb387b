"""Express a consensus as the estimated errors of one labelling's annotations, which gives the edits to make.

Shapes: N annotations, M objects, C classes.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ...data.box_ops import sort_corners
from ...data.records import ImageBoxes, concatenate_annotations
from ...data.results.estimates import Estimates
from ..box_ops import compute_paired_iou, match_boxes
from ..labels.pipeline import store_class_posterior
from ..structures import Boxes, select_rows
from .config import ConsensusConfig
from .geometry import compute_improvement, compute_loose_probability
from .pipeline import Consensus
from .votes import MatchedObjects

NO_VOTE = -1


def find_annotation_votes(images: Sequence[ImageBoxes], objects: MatchedObjects) -> Tensor:
    """Return the ``(N,)`` vote that equals each annotation, or ``NO_VOTE`` for one that is ignored."""
    votes = objects.votes
    order = votes.labelling.argsort(stable=True).flip(0)  # The first labelling's votes are popped first.
    columns = objects.image[votes.object], votes.labels, votes.boxes, torch.arange(len(order))
    votes_by_key = defaultdict(list)
    for index, label, box, vote in zip(*(column[order].tolist() for column in columns), strict=True):
        votes_by_key[(index, label, *box)].append(vote)
    image_indices, boxes, labels = concatenate_annotations(images)
    is_ignored = np.concatenate([image.is_ignored for image in images])
    rows = zip(image_indices.tolist(), labels.tolist(), sort_corners(boxes).tolist(), is_ignored, strict=True)
    matches = ([] if ignored else votes_by_key[(index, label, *box)] for index, label, box, ignored in rows)
    return torch.tensor([match.pop() if match else NO_VOTE for match in matches], dtype=torch.long)


def find_object_annotations(annotation_votes: Tensor, objects: MatchedObjects) -> Tensor:
    """Return the ``(M,)`` index of each object's first annotation, or -1."""
    annotations = (annotation_votes != NO_VOTE).nonzero()[:, 0]
    object_indices = objects.votes.object[annotation_votes[annotations]]
    first = torch.full_like(objects.image, -1)
    return first.scatter_reduce_(0, object_indices, annotations, "amin", include_self=False)


def build_estimates(
    images: Sequence[ImageBoxes], consensus: Consensus, annotation_votes: Tensor, config: ConsensusConfig
) -> Estimates:
    """Return the estimates for ``images``. Each disputed object gets a finding, however improbable."""
    objects = consensus.objects
    is_judged = (annotation_votes != NO_VOTE).numpy()
    votes = annotation_votes[is_judged]
    indices = objects.votes.object[votes]
    object_annotations = find_object_annotations(annotation_votes, objects)
    is_repeat = object_annotations[indices] != torch.as_tensor(is_judged.nonzero()[0])
    min_confidence = config.min_dispute_confidence
    estimates = Estimates.unjudged(images)
    _store_classes(estimates, is_judged, consensus, votes, config)
    boxes, improvement = _propose_boxes(consensus, votes, config)
    estimates.boxes[is_judged] = boxes.numpy()
    estimates.better_box[is_judged] = (improvement * ~is_repeat).numpy()
    estimates.loose[is_judged] = compute_loose_probability(objects, consensus.geometry, config)[votes].numpy()
    spurious = torch.maximum(1 - consensus.presence, min_confidence * consensus.disagreements.presence)
    estimates.spurious[is_judged] = torch.maximum(spurious[indices], is_repeat).numpy()

    found = Boxes(objects.image, consensus.geometry.boxes, consensus.classes.argmax(1))
    given = Boxes(*map(torch.as_tensor, concatenate_annotations(images)))
    ignored_iou, _ = match_boxes(found, select_rows(given, torch.as_tensor(~is_judged)))
    is_found = (object_annotations < 0) & (ignored_iou < config.match_iou)
    estimates.found_image, estimates.found_boxes, estimates.found_labels = (
        column.numpy() for column in select_rows(found, is_found)
    )
    estimates.found_probability = consensus.presence[is_found].clamp(min=min_confidence).numpy()
    estimates.found_similarity = np.zeros_like(estimates.found_probability)
    return estimates


def _store_classes(
    estimates: Estimates, is_judged: np.ndarray, consensus: Consensus, votes: Tensor, config: ConsensusConfig
) -> None:
    objects = consensus.objects
    class_count = consensus.classes.shape[1]
    indices = objects.votes.object[votes]
    labels = objects.votes.labels[votes]
    is_voted = objects.count_votes_by_class(class_count)[indices] > 0
    posterior = consensus.classes[indices] * (1 + config.tie_margin * one_hot(labels, class_count))
    posterior = torch.maximum(posterior / posterior.sum(1, keepdim=True), config.min_dispute_confidence * is_voted)
    store_class_posterior(estimates, is_judged, posterior, labels, np.arange(class_count))


def _propose_boxes(consensus: Consensus, votes: Tensor, config: ConsensusConfig) -> tuple[Tensor, Tensor]:
    """Return a new box for each of ``votes``, and the confidence that it is better.

    It is the consensus box. Where the vote is nearly that box already, it is the most different vote instead.
    """
    objects = consensus.objects
    geometry = consensus.geometry
    indices = objects.votes.object[votes]
    given_boxes = geometry.boxes.index_put((indices,), objects.votes.boxes[votes])
    vote_iou = compute_paired_iou(objects.votes.boxes, given_boxes[objects.votes.object])
    first_votes = torch.searchsorted(objects.votes.object, torch.arange(len(objects.image)))
    farthest_votes = (2 * objects.votes.object + vote_iou).argsort()[first_votes]
    is_near = compute_paired_iou(given_boxes, geometry.boxes) >= config.unchanged_iou
    is_disputed = consensus.disagreements.box
    boxes = torch.where((is_near & is_disputed)[:, None], objects.votes.boxes[farthest_votes], geometry.boxes)
    improvement = compute_improvement(objects, geometry, given_boxes, boxes).clamp(min=config.min_dispute_confidence)
    has_proposal = is_disputed | (~is_near & (objects.count_votes() > 1))
    return boxes[indices], (improvement * has_proposal)[indices]
