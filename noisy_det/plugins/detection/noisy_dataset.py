"""Inject noise into any mmdet data set."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from mmdet.registry import DATASETS
from mmengine.logging import print_log

from ...corrector.box_ops import compute_paired_iou
from ...data.records import Array, EditedBoxes, ImageBoxes
from ...noise import BoxNoise
from ...utils.errors import UsageError
from .dataset_records import iter_leaf_datasets, read_images, write_edits


class GroundTruth(NamedTuple):
    """One image's noisy boxes, the true box and label for each, and their rows among its annotations."""

    given_boxes: Array
    true_boxes: Array
    true_labels: Array
    rows: Array


# Not stored on the data sets, because hooks and transforms can access those.
_GROUND_TRUTHS: WeakKeyDictionary[Any, dict[str, GroundTruth]] = WeakKeyDictionary()


@DATASETS.register_module(name="NoisyDataset")
def build_noisy_dataset(dataset: dict[str, Any], **noise: Any) -> Any:
    """Build ``dataset`` with its annotations corrupted once, at build time.

    The result has the data set's type. Noise goes into the innermost data sets before any wrapper is built,
    so a repeated image has the same errors each time and class balancing sees only the noisy labels.

    Args:
        dataset: The config of a data set, or of wrappers around some.
        **noise: The fields of :class:`noisy_det.noise.BoxNoise`.
    """
    if "dataset" in dataset:
        return DATASETS.build({**dataset, "dataset": with_noise(dataset["dataset"], **noise)})
    if "datasets" in dataset:
        return DATASETS.build({**dataset, "datasets": [with_noise(child, **noise) for child in dataset["datasets"]]})
    if dataset.get("test_mode"):
        raise UsageError("NoisyDataset is for training data, but it was given a data set with test_mode=True.")
    return _corrupt_dataset(BoxNoise(**noise), DATASETS.build(dataset))


def with_noise(dataset: dict[str, Any], **noise: Any) -> dict[str, Any]:
    return {"type": "mmdet.NoisyDataset", "dataset": dataset, **noise}


def get_ground_truth(dataset: Any) -> dict[str, GroundTruth]:
    """Return a built data set's annotations before noise was injected, by image path."""
    return {
        path: image_truth
        for leaf in iter_leaf_datasets(dataset)
        for path, image_truth in _GROUND_TRUTHS.get(leaf, {}).items()
    }


def score_edits(datasets: list[Any], images: Sequence[ImageBoxes], edits: Sequence[EditedBoxes]) -> dict[str, float]:
    """Score ``edits`` against the ground truth of injected noise, if any. A removed annotation is scored unedited."""
    truth_by_path = {
        Path(path): image_truth for dataset in datasets for path, image_truth in get_ground_truth(dataset).items()
    }
    scores = []
    for image, edit in zip(images, edits, strict=True):
        if image_truth := truth_by_path.get(image.file):
            boxes = image.boxes.copy()
            labels = image.labels.copy()
            has_source = edit.source >= 0
            boxes[edit.source[has_source]] = edit.boxes[has_source]
            labels[edit.source[has_source]] = edit.labels[has_source]
            iou = compute_paired_iou(
                torch.from_numpy(boxes[image_truth.rows]), torch.from_numpy(image_truth.true_boxes)
            ).numpy()
            is_correct = labels[image_truth.rows] == image_truth.true_labels
            scores.append(np.column_stack([iou, is_correct])[~image.is_ignored[image_truth.rows]])
    return dict(zip(("iou", "label_acc"), np.concatenate(scores).mean(0), strict=True)) if scores else {}


def _corrupt_dataset(noise: BoxNoise, dataset: Any) -> Any:
    images = read_images(dataset)
    noisy_images = noise.apply(images, len(dataset.metainfo["classes"]))
    truth_by_path = {}
    for index, (image, noisy) in enumerate(zip(images, noisy_images, strict=True)):
        rows = np.flatnonzero(noisy.source >= 0)
        true_rows = noisy.source[rows]
        truth_by_path[dataset.get_data_info(index)["img_path"]] = GroundTruth(
            noisy.boxes[rows], image.boxes[true_rows], image.labels[true_rows], rows
        )
    _GROUND_TRUTHS[dataset] = truth_by_path
    write_edits(dataset, noisy_images)
    print_log(f"Injected {noise} into {len(images)} training images.", "current")
    return dataset
