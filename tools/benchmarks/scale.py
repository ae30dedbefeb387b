"""Time ``clean --no-model`` on augmented copies of VOC's images, with a cache too small for their features."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import faults
import numpy as np
import record
from error_sets import write_coco
from PIL import Image, ImageEnhance, ImageOps
from timing import NOISY_DET, measure_cpu_and_memory

from noisy_det import data
from noisy_det.data.records import ImageBoxes

SIDE = 224
CACHE_GB = 0.5


def augment_image(image: ImageBoxes, file: Path, rng: np.random.Generator) -> ImageBoxes:
    """Crop, stretch, tint and perhaps mirror an image. Objects that lose half of their box are marked as ignored."""
    size = np.array(image.size)
    window = np.hstack([rng.uniform(0, 0.2, 2) * size, rng.uniform(0.8, 1, 2) * size])
    sides = (window[2:] - window[:2]) * rng.uniform(0.8, 1.25, 2)
    width, height = (sides * SIDE / sides.max()).round().astype(int).tolist()
    pixels = Image.open(image.file).convert("RGB").resize((width, height), box=tuple(window))
    unclipped = (image.boxes - np.tile(window[:2], 2)) * np.tile((width, height) / (window[2:] - window[:2]), 2)
    boxes = unclipped.clip(0, (width, height) * 2)
    visible_fraction = (boxes[:, 2:] - boxes[:, :2]).prod(1) / (unclipped[:, 2:] - unclipped[:, :2]).prod(1)
    if rng.random() < 0.5:
        pixels = ImageOps.mirror(pixels)
        boxes = (width, 0, width, 0) + boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1)
    ImageEnhance.Color(pixels).enhance(rng.uniform(0.5, 1.5)).save(file, quality=90)
    rows = list(
        zip(
            boxes[visible_fraction > 0],
            image.labels[visible_fraction > 0],
            (image.is_ignored | (visible_fraction < 0.5))[visible_fraction > 0],
            strict=True,
        )
    )
    return ImageBoxes.from_rows(file.stem, (width, height), rows, file=file)


def measure(root: Path, count: int) -> dict[str, Any]:
    voc = data.load(root / "VOCdevkit/VOC2007")
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        given, out, image_directory = (Path(directory, name) for name in ("given.json", "out", "images"))
        image_directory.mkdir()
        images = [
            augment_image(voc.images[index % len(voc)], image_directory / f"{index}.jpg", rng) for index in range(count)
        ]
        write_coco(given, voc.classes, faults.inject_faults(images, seed=0)[0])
        settings = {
            "NOISY_DET_CACHE": f"{directory}/cache",
            "NOISY_DET_CACHE_GB": str(CACHE_GB),
            "OMP_NUM_THREADS": "1",
        }
        usage = measure_cpu_and_memory(
            NOISY_DET, "clean", given, "--resolution", SIDE, "--no-model", "--out", out, **settings
        )
        summary = json.loads((out / "summary.json").read_text())
    return usage | {key: summary[key] for key in ("judged", "noise")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[2500, 25_000], help="the image counts to measure")
    parser.add_argument("--data", type=Path, default=Path("data"), help="the parent directory of the data sets")
    args = parser.parse_args()
    for count in args.counts:
        if not record.is_current((record.load("scale") or {}).get(str(count))):
            result = record.describe_origin() | measure(args.data.resolve(), count)
            record.save("scale", (record.load("scale") or {}) | {str(count): result})
    rows = [
        [f"{int(count):,}", f"{result['judged']:,}", f"{result['cpu_minutes']:.1f}", f"{result['peak_gb']:.1f} GB"]
        for count, result in sorted((record.load("scale") or {}).items(), key=lambda pair: int(pair[0]))
    ]
    record.publish("scale", [["Images", "Boxes judged", "CPU minutes", "Peak memory"], *rows])


if __name__ == "__main__":
    main()
