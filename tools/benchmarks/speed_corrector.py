"""``clean`` on drawn scenes, as each of images, boxes and classes grows. Pixels stand in for the backbone."""

import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw
from timing import get_peak_memory_gb, run_in_new_process


class Case(NamedTuple):
    images: int = 100
    boxes: int = 8
    classes: int = 20
    side: int = 336
    elongation: float = 2


RESOLUTION = 336  # Smaller objects get their tiles by themselves.
CASES = {
    "100 images, 8 boxes each, 20 classes": Case(),
    "1,000 images": Case(images=1000),
    "80 boxes each": Case(boxes=80),
    "80 boxes each, 1,200 classes": Case(boxes=80, classes=1200),
    "Long thin boxes": Case(elongation=12),
    "20 images of 896 pixels, 500 boxes each": Case(images=20, boxes=500, side=896),
}


def draw_dataset(root: Path, case: Case) -> Path:
    from noisy_det.data.formats.coco import write_coco
    from noisy_det.data.records import ImageBoxes

    (root / "images").mkdir()
    rng, across, images = np.random.default_rng(0), int(np.ceil(case.boxes**0.5)), []
    colours, cell = rng.integers(90, 256, (case.classes, 3)), case.side / across
    for index in range(case.images):
        picture, rows = Image.new("RGB", (case.side, case.side), (20, 20, 20)), []
        for cell_index in rng.permutation(across**2)[: case.boxes]:
            sides = cell * rng.uniform(0.5, 0.8) * rng.permutation([1, case.elongation ** -rng.random()])
            corner = cell * np.array(divmod(cell_index, across)) + rng.random(2) * (cell - sides)
            rows.append(([*corner, *(corner + sides)], int(rng.integers(case.classes)), False))
            ImageDraw.Draw(picture).rectangle(rows[-1][0], tuple(colours[rows[-1][1]].tolist()))
        picture.save(root / f"images/{index}.jpg")
        images.append((f"{index}.jpg", ImageBoxes.from_rows(str(index), picture.size, rows), None))
    write_coco(root / "given.json", list(map(str, range(case.classes))), images, about="Generated")
    return root / "given.json"


def measure_case(case: Case) -> dict[str, float]:
    from noisy_det.api.cleaning import clean
    from noisy_det.demo.review import PixelPatches

    with tempfile.TemporaryDirectory() as root:
        data = draw_dataset(Path(root), case)
        start = time.process_time()
        summary = clean(data, Path(root, "out"), model=False, resolution=RESOLUTION, backbone=PixelPatches())
    return {
        "seconds": round(time.process_time() - start, 1),
        "peak_gb": get_peak_memory_gb(),
        "judged": summary["judged"],
    }


def measure() -> tuple[dict[str, Any], dict[str, Any]]:
    results = {name: run_in_new_process(measure_case, case) for name, case in CASES.items()}
    rows = [
        [name, f"{count:,}", f"{taken:.0f} s", f"{1000 * taken / max(count, 1):.0f} ms", f"{peak} GB"]
        for name, (taken, peak, count) in ((name, result.values()) for name, result in results.items())
    ]
    return {"clean": results}, {"corrector": [["Data", "Boxes judged", "CPU time", "A box", "Peak memory"], *rows]}
