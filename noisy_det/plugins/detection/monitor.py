"""Correction statistics for the log. The ground truth of injected noise is used for nothing else."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import bbox_overlaps
from scipy.spatial.distance import cdist
from torch import Tensor

from ...data.records import Array
from ...papers.batch import Annotations
from ...utils.batching import copy_to_host
from .noisy_dataset import GroundTruth

_MAX_MATCH_DISTANCE = 0.05


class CorrectionMonitor:
    """Running means over annotations.

    Recording a step runs no operator. The step is copied to the host in one transfer when the means are read.

    Args:
        ground_truth: The annotations before noise was injected, by image path. Empty for real data.
    """

    def __init__(self, ground_truth: Mapping[str, GroundTruth]) -> None:
        self.ground_truth = ground_truth
        self.totals: defaultdict[str, float] = defaultdict(float)
        self.counts: defaultdict[str, int] = defaultdict(int)
        self._pending: tuple[Sequence[DetDataSample], Annotations, Annotations] | None = None

    def reset(self) -> None:
        self.totals.clear()
        self.counts.clear()
        self._pending = None

    def record(self, samples: Sequence[DetDataSample], given: Annotations, corrected: Annotations) -> None:
        self._flush_pending()
        self._pending = samples, given, corrected

    def compute_means(self) -> dict[str, float]:
        self._flush_pending()
        return {name: self.totals[name] / count for name, count in self.counts.items() if count}

    def _flush_pending(self) -> None:
        if self._pending is None:
            return
        samples, given, corrected = self._pending
        self._pending = None
        sides = (given.boxes[:, 2:] - given.boxes[:, :2]).clamp(min=1).repeat(1, 2)
        statistics = {
            "moved": ((corrected.boxes - given.boxes).abs() / sides).mean(1),
            "relabelled": corrected.labels != given.labels,
            "rejected": ~corrected.kept,
        }
        if corrected.discrepancy is not None:
            statistics["discrepancy"] = corrected.discrepancy
        tensors = given.boxes, corrected.boxes, given.labels, corrected.labels, *statistics.values()
        arrays = (tensor.numpy() for tensor in copy_to_host([tensor.detach().float() for tensor in tensors]))
        given_boxes, boxes, given_labels, labels, *columns = arrays
        for name, values in zip(statistics, columns, strict=True):
            self._accumulate(name, values)
        if self.ground_truth:
            truth = self._match_batch(samples, given_boxes)
            self._accumulate_accuracy("given_", given_boxes, given_labels, *truth)
            self._accumulate_accuracy("", boxes, labels, *truth)

    def _accumulate_accuracy(
        self, prefix: str, boxes: Array, labels: Array, true_boxes: Array, true_labels: Array
    ) -> None:
        is_known = true_labels >= 0
        iou = bbox_overlaps(torch.from_numpy(boxes), torch.from_numpy(true_boxes), is_aligned=True).numpy()
        self._accumulate(prefix + "iou", iou[is_known])
        self._accumulate(prefix + "label_acc", (labels == true_labels)[is_known])

    def _accumulate(self, name: str, values: Array) -> None:
        self.totals[name] += float(values.sum())
        self.counts[name] += len(values)

    def match_ground_truth(self, sample: DetDataSample) -> tuple[Tensor, Tensor]:
        """Return the true box and label for each of a sample's boxes, or the label -1 where that is unknown."""
        instances = sample.gt_instances
        boxes, labels = self._match_image(sample, instances.bboxes.cpu().numpy())
        return instances.bboxes.new_tensor(boxes), instances.labels.new_tensor(labels)

    def _match_batch(self, samples: Sequence[DetDataSample], boxes: Array) -> tuple[Array, Array]:
        boundaries = np.cumsum([len(sample.gt_instances) for sample in samples[:-1]], dtype=int)
        true_boxes, true_labels = zip(*map(self._match_image, samples, np.split(boxes, boundaries)), strict=True)
        return np.concatenate(true_boxes), np.concatenate(true_labels)

    def _match_image(self, sample: DetDataSample, boxes: Array) -> tuple[Array, Array]:
        """The ground truth never enters the data pipeline, so resizing and flipping are repeated here.

        A box that any other transform has moved is not matched.
        """
        truth = self.ground_truth.get(sample.get("img_path"))
        if truth is None or not len(truth.true_labels) or not len(boxes):
            return boxes, np.full(len(boxes), -1)
        distances = cdist(boxes, _transform_like_sample(truth.given_boxes, sample), "chebyshev")
        rows = distances.argmin(1)
        labels = np.where(distances.min(1) < _MAX_MATCH_DISTANCE, truth.true_labels[rows], -1)
        return _transform_like_sample(truth.true_boxes[rows], sample), labels


def _transform_like_sample(boxes: Array, sample: DetDataSample) -> Array:
    size = sample.img_shape[1::-1]
    corners = (boxes.reshape(-1, 2, 2) * sample.get("scale_factor", (1, 1))).clip(0, size)
    if sample.get("flip"):
        is_flipped = [sample.flip_direction != "vertical", sample.flip_direction != "horizontal"]
        corners = np.where(is_flipped, size - corners[:, ::-1], corners)
    return corners.reshape(-1, 4).astype(np.float32)
