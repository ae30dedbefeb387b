"""Time ``clean --no-model`` on VOC from an empty cache, on the GPU and on the CPU."""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import faults
import record
from PIL import Image, ImageOps
from timing import NOISY_DET

from noisy_det import data
from noisy_det.data.formats.coco import write_coco
from noisy_det.data.records import ImageBoxes

RESULT_NAME = "gpu_clean"
DRY_RUN_IMAGE_COUNT = 8


class Run(NamedTuple):
    device: str
    image_count: int
    uses_evidence: bool = False


def mirror_image(image: ImageBoxes, directory: Path) -> ImageBoxes:
    """Write a mirrored copy, which the feature cache treats as another image."""
    file = directory / f"mirrored_{image.file.name}"
    ImageOps.mirror(Image.open(image.file)).save(file, quality=90)
    corners = image.boxes.reshape(-1, 2, 2).copy()
    corners[..., 0] = image.size[0] - corners[:, ::-1, 0]
    return image._replace(name=file.stem, file=file, boxes=corners.reshape(-1, 4))


def write_annotations(data_root: Path, image_count: int, directory: Path) -> Path:
    """Write a COCO file of ``image_count`` images with injected errors. Mirrored copies extend VOC's images."""
    voc = data.load(data_root / "VOC2007", split="all")
    images = list(voc.images[:image_count])
    images += [mirror_image(image, directory) for image in images[: image_count - len(images)]]
    if len(images) < image_count:
        raise SystemExit(f"{data_root} has {len(voc.images)} images, fewer than half of the {image_count} requested.")
    path = directory / "annotations.json"
    rows = ((str(image.file), image, None) for image in faults.inject_faults(images, seed=0)[0])
    write_coco(path, voc.classes, rows, about="VOC 2007 with injected errors")
    return path


def measure_run(run: Run, args: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(dir=args.work_dir) as name:
        directory = Path(name)
        annotation_path = write_annotations(args.data_root, run.image_count, directory)
        options = ["--no-model", "--link", "--device", run.device, "--out", directory / "audit"]
        if not run.uses_evidence:
            options += ["--detector", "none", "--segmenter", "none"]
        if args.backbone:
            options += ["--backbone", args.backbone]
        if args.dry_run:
            options += ["--resolution", "84"]
        environment = os.environ | {"NOISY_DET_CACHE": str(directory / "cache")}
        start = time.perf_counter()
        subprocess.run([NOISY_DET, "clean", annotation_path, *map(str, options)], env=environment, check=True)
        seconds = time.perf_counter() - start
        summary = json.loads((directory / "audit/summary.json").read_text())
    return run._asdict() | {"seconds": round(seconds, 1), "judged": summary["judged"]}


def format_row(result: dict[str, Any]) -> list[str]:
    return [
        result["gpu"] if result["device"] == "cuda" else f"{result['cpu']}, {result['threads']} threads",
        f"{result['image_count']:,}",
        "default" if result["uses_evidence"] else "none",
        f"{result['seconds']:.0f}",
        f"{result['image_count'] / result['seconds']:.1f}",
    ]


def run(args: argparse.Namespace) -> None:
    if args.dry_run:
        print(measure_run(Run("cpu", DRY_RUN_IMAGE_COUNT), args))
        return
    runs = [Run("cuda", args.images), Run("cuda", args.cpu_images), Run("cpu", args.cpu_images)]
    runs.append(Run("cuda", args.cpu_images, uses_evidence=True))
    rows = [["Device", "Images", "Pretrained evidence", "Seconds", "Images a second"]]
    for settings in runs:
        key = "_".join(map(str, settings))
        if not record.is_current((record.load(RESULT_NAME) or {}).get(key)):
            record.update(RESULT_NAME, key, measure_run(settings, args))
        rows.append(format_row((record.load(RESULT_NAME) or {})[key]))
    record.publish(RESULT_NAME, rows)
