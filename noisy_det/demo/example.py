"""The tutorial's data set: generated scenes in YOLO format, with annotation errors of all four kinds."""

from pathlib import Path

import numpy as np
import yaml

from ..data.records import EditedBoxes, ImageBoxes
from ..noise import BoxNoise
from ..utils.output import stage_output
from .scenes import CLASSES, SIDE, draw_scene

SPLIT_SIZES = {"train": 100, "val": 20}
NOISE = BoxNoise(label_noise=0.1, box_noise=0.4, loose=0.15, missing=0.1, spurious=0.05)


def write_example_dataset(directory: str | Path) -> Path:
    """Write the data set to a new or empty ``directory``, and return that."""
    rng = np.random.default_rng(0)
    with stage_output(Path(directory)) as root:
        for split, image_count in SPLIT_SIZES.items():
            _write_split(root, split, image_count, rng)
        settings = {split: f"images/{split}" for split in SPLIT_SIZES} | {"names": CLASSES}
        (root / "data.yaml").write_text(yaml.safe_dump(settings, sort_keys=False), "utf-8")
    return Path(directory)


def _write_split(root: Path, split: str, image_count: int, rng: np.random.Generator) -> None:
    for parent in ("images", "labels"):
        (root / parent / split).mkdir(parents=True)
    records = []
    for index in range(image_count):
        image, rows = draw_scene(rng)
        name = f"{split}{index:03d}"
        image.save(root / "images" / split / f"{name}.png")
        records.append(ImageBoxes.from_rows(name, image.size, rows))
    for record, noisy in zip(records, NOISE.apply(records, len(CLASSES)), strict=True):
        (root / "labels" / split / f"{record.name}.txt").write_text(_format_yolo_rows(noisy), "utf-8")


def _format_yolo_rows(annotations: EditedBoxes) -> str:
    starts, ends = np.hsplit(annotations.boxes / SIDE, 2)
    rows = zip(annotations.labels, np.hstack([(starts + ends) / 2, ends - starts]), strict=True)
    return "".join(f"{label} {' '.join(f'{value:.6f}' for value in box)}\n" for label, box in rows)
