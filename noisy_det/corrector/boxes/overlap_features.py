"""Features that relate a box to the other boxes in its image, and to the annotations of other images.

Shapes: N boxes; K references; D channels.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..box_ops import compute_iof, compute_paired_iou, find_intersecting_pairs
from ..structures import Boxes
from .networks.features import BoxFeatures

MAX_REFERENCES = 5000
QUERY_BATCH_SIZE = 2048


class OverlapFeatures(NamedTuple):
    """``(N,)`` maxima over a box's neighbours. Only these reveal a duplicate.

    The ``refined`` columns compare refined boxes, ``same_class`` ones count only neighbours with the box's label, and
    ``similar`` ones are weighted by the cosine similarity of the embeddings.
    """

    iou: Tensor
    refined_iou: Tensor
    iof: Tensor
    same_class_iou: Tensor
    same_class_refined_iou: Tensor
    same_class_iof: Tensor
    similar_iof: Tensor
    similar_refined_iou: Tensor
    similar_neighbor_iof: Tensor


class ReferenceEmbeddings(NamedTuple):
    """A random subset of the annotations' ``(K, D)`` embeddings, and their ``(K,)`` folds."""

    embeddings: Tensor
    folds: Tensor

    @classmethod
    def sample(cls, embeddings: Tensor, folds: Tensor) -> "ReferenceEmbeddings":
        rows = torch.randperm(len(embeddings))[:MAX_REFERENCES]
        return cls(embeddings[rows], folds[rows])

    def compute_similarity(self, embeddings: Tensor, folds: Tensor, neighbor_count: int) -> Tensor:
        """Return each row's mean similarity to its ``neighbor_count`` nearest references in other folds."""
        references = self.embeddings.float()
        results = []
        for queries, query_folds in zip(embeddings.split(QUERY_BATCH_SIZE), folds.split(QUERY_BATCH_SIZE), strict=True):
            similarity = (queries.float() @ references.T / 2).masked_fill(query_folds[:, None] == self.folds, 0)
            results.append(similarity.topk(min(neighbor_count, len(references))).values.mean(1))
        return torch.cat(results)


def compute_overlap_features(
    queries: BoxFeatures, neighbors: BoxFeatures, excluded_rows: Tensor, same_object_iou: float = torch.inf
) -> OverlapFeatures:
    """Compare each query with the ``neighbors`` in its image.

    Args:
        queries: N boxes.
        neighbors: The boxes to compare with.
        excluded_rows: ``(N,)`` a neighbour that each query ignores, or -1.
        same_object_iou: A query also ignores neighbours of lower quality that overlap it more than this, so that only
            one of two duplicates is suspect.
    """
    maxima = queries.boxes.new_zeros(len(queries.image), len(OverlapFeatures._fields))
    for rows, other_rows in find_intersecting_pairs(_enclose_boxes(queries), _enclose_boxes(neighbors)):
        boxes = queries.boxes[rows]
        other_boxes = neighbors.boxes[other_rows]
        iou = compute_paired_iou(boxes, other_boxes)
        refined_iou = compute_paired_iou(queries.refined_boxes[rows], neighbors.refined_boxes[other_rows])
        iof = compute_iof(boxes, other_boxes)
        is_same_class = queries.labels[rows] == neighbors.labels[other_rows]
        similarity = ((queries.embeddings[rows].float() * neighbors.embeddings[other_rows]).sum(1) / 2).relu()
        pair_features = OverlapFeatures(
            iou=iou,
            refined_iou=refined_iou,
            iof=iof,
            same_class_iou=iou * is_same_class,
            same_class_refined_iou=refined_iou * is_same_class,
            same_class_iof=iof * is_same_class,
            similar_iof=iof * similarity,
            similar_refined_iou=refined_iou * similarity,
            similar_neighbor_iof=compute_iof(other_boxes, boxes) * similarity,
        )
        is_same_object = torch.maximum(iou, refined_iou) > same_object_iou
        is_worse_duplicate = is_same_object & (neighbors.quality[other_rows] < queries.quality[rows])
        is_counted = (other_rows != excluded_rows[rows]) & ~is_worse_duplicate
        values = torch.stack(pair_features, 1) * is_counted[:, None]
        maxima.scatter_reduce_(0, rows[:, None].expand_as(values), values, "amax")
    return OverlapFeatures(*maxima.unbind(1))


def _enclose_boxes(table: BoxFeatures) -> Boxes:
    low = torch.minimum(table.boxes, table.refined_boxes)[:, :2]
    high = torch.maximum(table.boxes, table.refined_boxes)[:, 2:]
    return Boxes(table.image, torch.cat([low, high], 1), table.labels)
