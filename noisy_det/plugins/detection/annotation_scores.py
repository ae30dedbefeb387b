"""The scores of model-made annotations, which mmdet's ``CocoDataset`` drops."""

from typing import Any

import numpy as np
from mmdet.datasets import CocoDataset
from mmengine.fileio import get, load

from ...data.records import ImageBoxes


def attach_scores(dataset: Any, images: list[ImageBoxes]) -> list[ImageBoxes]:
    """Return the ``images`` of ``dataset`` with the scores that its annotation file has."""
    if not isinstance(dataset, CocoDataset) or b'"score"' not in get(dataset.ann_file, dataset.backend_args):
        return images
    scores = {}
    for annotation in load(dataset.ann_file, "json", backend_args=dataset.backend_args)["annotations"]:
        x, y, width, height = annotation["bbox"]
        scores[annotation["image_id"], x, y, x + width, y + height] = annotation.get("score")
    return [
        image._replace(scores=np.array([scores.get((image_id, *box)) for box in image.boxes.tolist()], float))
        for index, image in enumerate(images)
        for image_id in [dataset.get_data_info(index)["img_id"]]
    ]
