"""What the images say about disputed boxes, learned from the objects on which the labellings agree.

Cross-fitted ridge regressions on box embeddings separate those objects from synthetic background boxes, and their boxes
from synthetic loose ones. No network is trained.

Shapes: M objects, V votes, N examples, D features.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from ...data.records import ImageBoxes
from ..box_ops import compute_paired_iou, match_boxes
from ..boxes.networks.synthetic_errors import draw_background_boxes, perturb_boxes
from ..statistics.cross_validation import FOLD_COUNT
from ..statistics.linear import CrossFittedRidge, fit_logistic_regression
from ..structures import Boxes, concatenate_rows, select_rows
from .config import ConsensusConfig
from .votes import MatchedObjects

BoxEmbedder = Callable[[Boxes], Tensor]
"""Returns ``(N, D)`` embeddings that are comparable within one call."""

MAX_EXAMPLE_COUNT = 4000
CONTEXT_SCALE = 1.5
MAX_BACKGROUND_IOU = 0.5
CALIBRATION_PENALTY = 0.1


class Appearance(NamedTuple):
    """The evidence of the images. Logits are log likelihood ratios, and are 0 where there is none.

    Attributes:
        features: ``(M, D)`` the embeddings of the objects.
        object_logits: ``(M,)`` for a real object of the voted class against a spurious box.
        accuracy_logits: ``(V,)`` for an accurate box against a loose one.
    """

    features: Tensor
    object_logits: Tensor
    accuracy_logits: Tensor


def score_appearance(
    images: Sequence[ImageBoxes],
    objects: MatchedObjects,
    consensus: Boxes,
    is_agreed: Tensor,
    is_box_disputed: Tensor,
    embed: BoxEmbedder,
    config: ConsensusConfig,
) -> Appearance:
    """Score the objects, and the votes of those in the ``(M,)`` mask ``is_box_disputed``.

    Args:
        images: The data set.
        objects: The votes.
        consensus: Each object's box and class by the votes alone.
        is_agreed: ``(M,)`` marks the objects that serve as positive examples.
        is_box_disputed: ``(M,)``.
        embed: The source of the features.
        config: The tunable values.
    """
    votes = objects.votes
    positives = select_rows(
        consensus, is_agreed.nonzero()[:, 0][torch.randperm(int(is_agreed.sum()))[:MAX_EXAMPLE_COUNT]]
    )
    is_scored = is_box_disputed[votes.object]
    candidates = select_rows(Boxes(objects.image[votes.object], votes.boxes, votes.labels), is_scored)
    background = _draw_background_boxes(positives, consensus, torch.tensor([image.size for image in images]))
    loose = _draw_loose_boxes(positives, config)
    tables = [
        consensus,
        background,
        *(table for boxes in (positives, loose, candidates) for table in (boxes, _enlarge(boxes))),
    ]
    parts = embed(concatenate_rows(tables)).split([len(table.image) for table in tables])
    object_features, background_features, positive_features, *_ = parts
    accurate_pairs, loose_pairs, candidate_pairs = (
        torch.cat([inner, context], 1) for inner, context in zip(parts[2::2], parts[3::2], strict=True)
    )
    accuracy_logits = torch.zeros(len(votes.object))
    if min(len(background.image), len(loose.image)) < config.min_appearance_count:
        return Appearance(object_features, torch.zeros(len(objects.image)), accuracy_logits)
    object_logits = _compute_log_ratios(
        (positives, positive_features), (background, background_features), (consensus, object_features), config
    )
    accuracy_logits[is_scored] = _compute_log_ratios(
        (positives, accurate_pairs), (loose, loose_pairs), (candidates, candidate_pairs), config
    )
    return Appearance(object_features, object_logits, accuracy_logits)


def _compute_log_ratios(
    positives: tuple[Boxes, Tensor],
    negatives: tuple[Boxes, Tensor],
    queries: tuple[Boxes, Tensor],
    config: ConsensusConfig,
) -> Tensor:
    """Return the log likelihood ratio of each query. Each argument has boxes and their ``(N, D)`` features.

    The regression predicts a positive example's class, and no class for a negative one. A box is scored by the output
    for its class and by the sum of all outputs, both from the model that was fitted without its image.
    """
    tables = [table for table, _ in (positives, negatives, queries)]
    features = [columns for _, columns in (positives, negatives, queries)]
    rows = concatenate_rows(tables)
    inputs = torch.cat(features)
    role = torch.arange(len(tables)).repeat_interleave(torch.tensor(list(map(len, features))))
    is_positive, is_negative, is_query = one_hot(role, len(tables)).bool().T
    classes = one_hot(rows.labels).float()
    folds = rows.image % FOLD_COUNT
    ridge = CrossFittedRidge.fit(inputs, classes * is_positive[:, None], (~is_query).float(), folds)
    outputs = ridge.predict(inputs, folds)
    scores = torch.stack([(outputs * classes).sum(1), outputs.sum(1)], 1)
    balanced_targets = torch.stack([is_negative * is_positive.sum() / is_negative.sum(), is_positive], 1)
    negative_logits, positive_logits = (
        fit_logistic_regression(scores, balanced_targets, CALIBRATION_PENALTY).predict(scores[is_query]).T
    )
    return (positive_logits - negative_logits).clamp(-config.max_appearance_logit, config.max_appearance_logit)


def _draw_background_boxes(sources: Boxes, objects: Boxes, image_sizes: Tensor) -> Boxes:
    background = sources._replace(boxes=draw_background_boxes(sources.boxes, image_sizes[sources.image]))
    iou, _ = match_boxes(background, objects)
    return select_rows(background, iou < MAX_BACKGROUND_IOU)


def _draw_loose_boxes(sources: Boxes, config: ConsensusConfig) -> Boxes:
    boxes = perturb_boxes(sources.boxes)
    iou = compute_paired_iou(boxes, sources.boxes)
    return select_rows(sources._replace(boxes=boxes), (iou > config.match_iou) & (iou < config.agreement_iou))


def _enlarge(table: Boxes) -> Boxes:
    low, high = table.boxes.chunk(2, 1)
    margin = (CONTEXT_SCALE - 1) / 2 * (high - low)
    return table._replace(boxes=torch.cat([low - margin, high + margin], 1))
