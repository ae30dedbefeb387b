"""Measure the box corrector's peak memory from 50,000 to 500,000 boxes, without a backbone pass over all of them.

The set is copies of a few drawn scenes, which have as many boxes as COCO's images and features as wide as DINOv2's. A
copy's box features come from the cache, so every later stage handles as many rows as a real set would give it.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import record
import torch
from speed_corrector import Case, draw_dataset
from timing import get_peak_memory_gb, run_in_new_process
from torch import Tensor

from noisy_det import data
from noisy_det.corrector.boxes import pipeline
from noisy_det.corrector.boxes.networks import inference
from noisy_det.corrector.boxes.networks.subsets import ImageRecord
from noisy_det.corrector.boxes.networks.training import CorrectionContext
from noisy_det.corrector.config import compute_digest
from noisy_det.demo.review import PixelPatches
from noisy_det.features.backbone import Features
from noisy_det.features.cache import FeatureCache, flush_cache_writes
from noisy_det.noise import BoxNoise

SCENES = Case(images=300, boxes=8, classes=80, side=336)
WIDENING = 3


class WidePatches(PixelPatches):
    """Has more channels than the corrector keeps, and a cache in ``directory``."""

    spec = PixelPatches.spec._replace(width=WIDENING * PixelPatches.spec.width)

    def __init__(self, directory: Path) -> None:
        self._cache = FeatureCache(directory, "wide patches")

    @property
    def cache(self) -> FeatureCache:
        return self._cache

    def extract_features(self, images: Tensor, blocks: Sequence[int] | None = None) -> Features:
        features = super().extract_features(images, blocks)
        return features._replace(maps=torch.cat([(features.maps - shift).abs() for shift in range(WIDENING)], -1))


def build_distinct_records(context: CorrectionContext) -> list[ImageRecord]:
    """Make the copies count as different images, which still share a cache entry."""
    records = inference.build_image_records(context)
    return [image._replace(content_key=compute_digest(index)) for index, image in enumerate(records)]


def train_and_cache_scenes(context: CorrectionContext, records: list[ImageRecord]) -> inference.TrainedNetworks | None:
    if networks := inference.load_or_train_networks(context, records):
        training_keys = set(networks.content_keys)  # Only training images have synthetic errors.
        copies = {image.key: index for index, image in enumerate(records) if image.content_key in training_keys}
        inference.extract_dataset_features(context, records, networks, sorted(copies.values()))
    return networks


def measure(box_count: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as directory:
        truth = data.load(draw_dataset(Path(directory), SCENES)).images
        edits = BoxNoise(0.1, 0.3, missing=0.05, spurious=0.05, loose=0.1).apply(truth, SCENES.classes)
        scenes = [image.apply_edit(edit) for image, edit in zip(truth, edits, strict=True)]
        images = [scenes[index % len(scenes)] for index in range(box_count // SCENES.boxes)]
        start = time.process_time()
        backbone = WidePatches(Path(directory, "cache"))
        with patch.multiple(
            pipeline, build_image_records=build_distinct_records, load_or_train_networks=train_and_cache_scenes
        ):
            _, estimates = pipeline.fit_box_corrector(images, backbone, resolution=SCENES.side)
        flush_cache_writes()
    return {
        "judged": int(estimates.judged.sum()),
        "cpu_minutes": round((time.process_time() - start) / 60, 1),
        "peak_gb": get_peak_memory_gb(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[50_000, 500_000], help="the numbers of boxes")
    for count in parser.parse_args().counts:
        record.update("memory", str(count), run_in_new_process(measure, count))
    results = sorted((record.load("memory") or {}).values(), key=lambda result: result["judged"])
    rows = [[f"{result['judged']:,}", f"{result['peak_gb']:.1f} GB"] for result in results]
    record.publish("memory", [["Boxes judged", "Peak memory"], *rows])


if __name__ == "__main__":
    main()
