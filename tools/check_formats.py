"""Load corrected copies in third-party tools, and compare their splits and counts with the input's.

It needs `pip install pycocotools ultralytics datumaro`, best in an environment of its own. It uses no network.
"""

import contextlib
import io
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

import masked
import numpy as np
from layouts import build

from noisy_det import load
from noisy_det.data.masks.encoding import Region
from noisy_det.noise import BoxNoise

Counts = list[tuple[int, int]]
"""The images and the annotations of the training split, and of the validation split."""


def count_with_pycocotools(root: Path) -> Counts:
    from pycocotools.coco import COCO

    return [(len(coco.imgs), len(coco.anns)) for coco in map(COCO, sorted(root.rglob("*.json")))]


def count_with_torchvision(root: Path) -> Counts:
    from torchvision.datasets import ImageFolder

    return [(len(ImageFolder(root / split)),) * 2 for split in ("train", "val")]


def count_with_ultralytics(root: Path) -> Counts:
    from ultralytics.data import YOLODataset
    from ultralytics.data.utils import check_det_dataset

    data = check_det_dataset(str(root / "data.yaml"), autodownload=False)
    splits = [YOLODataset(img_path=data[split], data=data, augment=False).labels for split in ("train", "val")]
    return [(len(labels), sum(len(label["cls"]) for label in labels)) for labels in splits]


def count_with_datumaro(name: str, root: Path) -> Counts:
    from datumaro import Dataset

    subsets = Dataset.import_from(str(root), name).subsets()
    return [(len(items), sum(len(item.annotations) for item in items)) for _, items in sorted(subsets.items())]


def build_with_absolute_path(root: Path) -> Path:
    settings = build("ultralytics", root)[0]
    settings.write_text(f"path: {root}\n{settings.read_text('utf-8')}", "utf-8")
    return settings


CHECKS: list[tuple[str, str, Callable[[Path], Counts]]] = [
    ("pycocotools", "coco_directory", count_with_pycocotools),
    ("pycocotools", "roboflow_coco", count_with_pycocotools),
    ("ImageFolder", "folders", count_with_torchvision),
    ("Ultralytics", "ultralytics", count_with_ultralytics),
    ("Ultralytics", "absolute path", count_with_ultralytics),
    ("Datumaro", "coco_directory", partial(count_with_datumaro, "coco_instances")),
    ("Datumaro", "roboflow_coco", partial(count_with_datumaro, "roboflow_coco")),
    ("Datumaro", "voc", partial(count_with_datumaro, "voc_detection")),
    ("Datumaro", "roboflow_voc", partial(count_with_datumaro, "roboflow_voc")),
    ("Datumaro", "darknet", partial(count_with_datumaro, "yolo")),
    ("Datumaro", "cvat", partial(count_with_datumaro, "cvat")),
]


def compare_counts(layout: str, count: Callable[[Path], Counts], directory: Path) -> tuple[Counts, Counts]:
    """Return the expected and the actual counts of a copy with random edits, both as the other tool reads them."""
    entry_path = (
        build_with_absolute_path(directory / "in") if layout == "absolute path" else build(layout, directory / "in")[0]
    )
    dataset = load(entry_path)
    noise = BoxNoise(0.3, 0.2, missing=0.1, spurious=0.4) if dataset.task == "detection" else BoxNoise(0.2)
    edits = noise.apply(dataset.images, len(dataset.classes))
    dataset.write(directory / "out", edits)
    added = sum(len(edit.labels) - len(image.labels) for image, edit in zip(dataset.images, edits, strict=True))
    with contextlib.redirect_stdout(io.StringIO()):
        (images, annotations), *others = count(directory / "in")
        return [(images, annotations + added), *others], count(directory / "out")


def rasterize_with_pycocotools(root: Path) -> list[np.ndarray]:
    from pycocotools.coco import COCO

    coco = COCO(root / "set.json")
    return [coco.annToMask(record) for record in coco.anns.values()]


def rasterize_with_ultralytics(root: Path) -> list[np.ndarray]:
    from ultralytics.data import YOLODataset
    from ultralytics.data.utils import check_det_dataset, polygons2masks

    data = check_det_dataset(str(root / "data.yaml"), autodownload=False)
    (labels,) = YOLODataset(img_path=data["train"], data=data, task="segment", augment=False).labels
    return list(polygons2masks(labels["shape"], [segment * labels["shape"][::-1] for segment in labels["segments"]], 1))


RASTERIZERS = {"coco": ("pycocotools", rasterize_with_pycocotools), "yolo": ("Ultralytics", rasterize_with_ultralytics)}


def compare_masks(layout: str, rasterize: Callable[[Path], list[np.ndarray]], directory: Path) -> float:
    """Return the lower IoU of a redrawn and an added mask with the other tool's rasterization."""
    _, new = masked.write_redrawn_copy(load(masked.write_layout(layout, directory / "in")), directory / "out")
    with contextlib.redirect_stdout(io.StringIO()):
        return min(
            Region.from_pixels(actual).compute_iou(expected)
            for actual, expected in zip(rasterize(directory / "out")[::2], new, strict=True)
        )


def main() -> None:
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"YOLO_CONFIG_DIR": scratch, "YOLO_OFFLINE": "true", "YOLO_VERBOSE": "false"}
        (Path(scratch) / "Ultralytics").mkdir()
        (Path(scratch) / "Ultralytics" / "Arial.Unicode.ttf").touch()  # Or it would be downloaded.
        for number, (tool, layout, count) in enumerate(CHECKS):
            expected, actual = compare_counts(layout, count, Path(scratch) / str(number))
            failed |= expected != actual
            print(
                f"{tool:<13}{layout:<15}{actual}", "as expected" if expected == actual else f"BUT EXPECTED {expected}"
            )
        for layout in (name for name in masked.LAYOUTS if name.startswith(tuple(RASTERIZERS))):
            tool, rasterize = RASTERIZERS[layout.split()[0]]
            iou = compare_masks(layout, rasterize, Path(scratch) / layout)
            failed |= iou < 0.85  # OpenCV also fills the pixels that an outline passes through.
            print(f"{tool:<13}{layout:<15}masks at an IoU of {iou:.2f}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
