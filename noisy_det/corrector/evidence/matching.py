"""Match a source's detections with the data set's classes and boxes.

Shapes: N query boxes; P detections; S classes of the source; C classes of the data set.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import batched_nms

from ..box_ops import compute_paired_iou, find_intersecting_pairs, match_boxes
from ..structures import Boxes, HasBoxes, group_rows_by_image, select_rows
from .config import TrustConfig
from .sources.base import Detections

MIN_MATCH_IOU = 0.3
SAME_OBJECT_IOU = 0.5
CORRECT_IOU = 0.7


class Observations(NamedTuple):
    """What one source says about N boxes.

    Attributes:
        boxes: ``(N, 4)`` the matched detection, or else the query.
        scores: ``(N,)`` its score, or 0.
        iou: ``(N,)`` its IoU with the query, or 0.
        rows: ``(N,)`` its row among the detections, or -1.
    """

    boxes: Tensor
    scores: Tensor
    iou: Tensor
    rows: Tensor


def suppress_duplicates(detections: Detections, iou_threshold: float = SAME_OBJECT_IOU) -> Tensor:
    """Return the ascending rows that non-maximum suppression keeps, within each image and class."""
    _, boxes, labels, scores = detections
    groups = group_rows_by_image(detections.image)
    kept = [rows[batched_nms(boxes[rows], scores[rows], labels[rows], iou_threshold)] for _, rows in groups]
    return torch.cat([labels[:0], *kept]).sort().values


def map_classes(detections: Detections, annotations: Boxes, class_count: int, config: TrustConfig) -> Tensor:
    """Return ``(S, C)`` weights in [0, 1]: how well each class of the source stands for each class of the data set.

    A weight is the fraction of the source class's score mass that lands on the class, relative to the source class that
    does best. It thus does not fall when the annotators skip many objects of the class.
    """
    source_class_count = int(detections.labels.max()) + 1 if len(detections.labels) else 1
    _, rows = match_boxes(annotations, detections, detections.scores, SAME_OBJECT_IOU)
    pairs = detections.labels[rows[rows >= 0]], annotations.labels[rows >= 0]
    counts = torch.zeros(source_class_count, class_count).index_put_(pairs, torch.ones(()), accumulate=True)
    matched_mass = torch.zeros_like(counts).index_put_(pairs, detections.scores[rows[rows >= 0]], accumulate=True)
    smaller_total = torch.minimum(counts.sum(0, keepdim=True), counts.sum(1, keepdim=True))
    is_mapped = (counts >= config.min_matches) & (counts >= config.min_class_fraction * smaller_total)
    total_mass = detections.labels.bincount(detections.scores, source_class_count)
    precision = is_mapped * matched_mass / total_mass[:, None].clamp(min=1e-6)
    return precision / precision.amax(0).clamp(min=1e-6)


def observe_boxes(queries: Boxes, detections: Detections, class_weights: Tensor) -> Observations:
    """Match each query with at most one detection of a mapped class, greedily by IoU and score."""
    pair_batches = list(find_intersecting_pairs(queries, detections)) or [(queries.image[:0], queries.image[:0])]
    query_rows, detection_rows = map(torch.cat, zip(*pair_batches, strict=True))
    iou = compute_paired_iou(queries.boxes[query_rows], detections.boxes[detection_rows])
    is_mapped = class_weights[detections.labels[detection_rows], queries.labels[query_rows]] > 0
    affinity = iou * detections.scores[detection_rows].sqrt() * (is_mapped & (iou >= MIN_MATCH_IOU))
    rows = assign_greedily(query_rows, detection_rows, affinity, len(queries.image))
    is_matched = rows >= 0
    matched = select_rows(detections, rows[is_matched])
    boxes = queries.boxes.index_put((is_matched,), matched.boxes)
    scores = torch.zeros(len(rows)).index_put((is_matched,), matched.scores)
    return Observations(boxes, scores, compute_paired_iou(boxes, queries.boxes) * is_matched, rows)


def match_one_to_one(queries: HasBoxes, references: HasBoxes) -> Tensor:
    """Return each query's row among the ``references``, whatever their classes, or -1."""
    query_labels = torch.zeros_like(queries.image)
    labels = torch.zeros_like(references.image)
    detections = Detections(references.image, references.boxes, labels, torch.ones(len(labels)))
    return observe_boxes(Boxes(queries.image, queries.boxes, query_labels), detections, torch.ones(1, 1)).rows


def assign_greedily(query_rows: Tensor, reference_rows: Tensor, affinity: Tensor, query_count: int) -> Tensor:
    """Return each query's reference or -1, taking the pairs of positive ``affinity`` in descending order."""
    order = affinity.argsort(descending=True, stable=True)[: int((affinity > 0).sum())]
    assignment = [-1] * query_count
    assigned_references = set()
    for query, reference in zip(query_rows[order].tolist(), reference_rows[order].tolist(), strict=True):
        if assignment[query] < 0 and reference not in assigned_references:
            assignment[query] = reference
            assigned_references.add(reference)
    return torch.tensor(assignment, dtype=torch.long)


def compute_class_means(values: Tensor, labels: Tensor, class_count: int, weights: Tensor | None = None) -> Tensor:
    """Return the ``(C,)`` weighted mean of ``(N,)`` ``values`` in each class, or 0 in an empty one."""
    weights = torch.ones(len(labels)) if weights is None else weights
    totals = torch.zeros(class_count).index_add(0, labels, weights)
    return torch.zeros(class_count).index_add(0, labels, values * weights) / totals.clamp(min=1e-6)
