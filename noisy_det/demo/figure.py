"""Show training scenes with their annotations as given and as corrected."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image
from torch import Tensor

from .scenes import CLASSES, SIDE

SCENE_COUNT = 6


def draw_corrections(detector: Any, loader: Any, path: Path) -> None:
    """Run the detector's own correction on the first few training scenes, and save the figure."""
    batch = detector.data_preprocessor(loader.collate_fn([loader.dataset[index] for index in range(SCENE_COUNT)]))
    _, corrected = detector.eval().correct(batch["inputs"], batch["data_samples"])
    figure = Figure(figsize=(2.2 * SCENE_COUNT, 4.5), layout="constrained")
    columns = figure.subplots(2, SCENE_COUNT).T
    for index, (sample, (top, bottom)) in enumerate(zip(batch["data_samples"], columns, strict=True)):
        is_shown = corrected.kept & (corrected.image == index)
        _draw_boxes(top, sample.img_path, sample.gt_instances.bboxes, sample.gt_instances.labels)
        _draw_boxes(bottom, sample.img_path, corrected.boxes[is_shown], corrected.labels[is_shown])
        if index == 0:
            top.set_ylabel("given", fontsize=14)
            bottom.set_ylabel("corrected", fontsize=14)
    figure.savefig(path, dpi=90)


def _draw_boxes(axes: Axes, image_path: str, boxes: Tensor, labels: Tensor) -> None:
    with Image.open(image_path) as image:
        axes.imshow(image, extent=(0, SIDE, SIDE, 0))
    axes.set(xticks=[], yticks=[])
    for (x1, y1, x2, y2), label in zip(boxes.tolist(), labels.tolist(), strict=True):
        axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, edgecolor="white", linewidth=1.2))
        label_style = {"facecolor": "white", "linewidth": 0, "pad": 0.8}
        axes.text(min(x1, SIDE - 20), max(y1, 5), CLASSES[label], fontsize=8, va="bottom", bbox=label_style)
