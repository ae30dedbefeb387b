"""Start-up, and the commands that need no model, on generated COCO files up to COCO's size."""

import io
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from timing import NOISY_DET, Table, measure_command, run_in_new_process

SETS = {
    "12,000 images, 90,000 boxes": (12_000, 90_000, 80),
    "120,000 images, 900,000 boxes": (120_000, 900_000, 80),
    "1,800 images, 900,000 boxes, 1,200 classes": (1800, 900_000, 1200),
}
SUSPECT_FRACTION = 0.1
PYCOCOTOOLS = "import sys; from pycocotools.coco import COCO; COCO(sys.argv[1])"


def generate_dataset(root: Path, images: int, boxes: int, classes: int) -> None:
    (root / "images").mkdir()
    Image.new("RGB", (640, 480)).save(buffer := io.BytesIO(), "JPEG", optimize=True)
    for index in range(images):
        (root / f"images/{index}.jpg").write_bytes(buffer.getvalue())
    rng = np.random.default_rng(0)
    sides = rng.uniform(4, 300, (boxes, 2))
    geometry = np.hstack([rng.random((boxes, 2)) * ((640, 480) - sides), sides]).round(2).tolist()
    document = {
        "images": [{"id": index, "file_name": f"{index}.jpg", "width": 640, "height": 480} for index in range(images)],
        "categories": [{"id": index, "name": f"class {index}"} for index in range(classes)],
        "annotations": [
            {"id": index + 1, "image_id": index % images, "category_id": label, "bbox": box, "area": 1, "iscrowd": 0}
            for index, (box, label) in enumerate(zip(geometry, rng.integers(classes, size=boxes).tolist(), strict=True))
        ],
    }
    (root / "given.json").write_text(json.dumps(document))


def run_audit(root: Path, write: bool) -> None:
    """Store and reload synthetic estimates and turn them into edits, as a hook does; or write all that clean writes."""
    from noisy_det.audit.audit import Audit
    from noisy_det.audit.findings import build_edits, list_findings
    from noisy_det.data import load
    from noisy_det.data.io.files import digest_files
    from noisy_det.data.results.estimates import Estimates, compute_fingerprint

    dataset = load(root / "given.json")
    rng = np.random.default_rng(0)
    estimates = Estimates.unjudged(dataset.images)
    estimates.judged[:] = True
    estimates.boxes = estimates.boxes + 1
    for column in (estimates.better_box, estimates.spurious):
        column[:] = rng.random(len(column)) * (rng.random(len(column)) < SUSPECT_FRACTION / 2)
    findings = list_findings(dataset.images, Estimates.from_bytes(estimates.to_bytes()), 0.5)
    if write:
        Audit(dataset, estimates, findings).write(root / "cleaned")
    else:
        compute_fingerprint(dataset.images, digest_files([image.file for image in dataset.images]))
        build_edits(dataset.images, findings)


def measure() -> tuple[dict[str, Any], dict[str, Any]]:
    results: Table = {}
    for name, sizes in SETS.items():
        with tempfile.TemporaryDirectory() as root:
            run_in_new_process(generate_dataset, Path(root), *sizes)
            data = f"{root}/given.json"
            rates = ("--label-noise", 0.2, "--box-noise", 0.2)
            for variant, arguments in {
                "pycocotools, loading the file": (sys.executable, "-c", PYCOCOTOOLS, data),
                "`check`, which also opens every image": (NOISY_DET, "check", data),
                "`corrupt`": (NOISY_DET, "corrupt", data, "--out", f"{root}/noisy", *rates),
                "Key, store, reload and apply the estimates": (sys.executable, __file__, root, "state"),
                "Export: corrected set, findings and review page": (sys.executable, __file__, root, "export"),
            }.items():
                results.setdefault(variant, {})[name] = measure_command(*arguments)
    starts = {
        "`noisy-det --help`": (NOISY_DET, "--help"),
        "`import noisy_det`, which imports mmdet's models": (sys.executable, "-c", "import noisy_det"),
    }
    start = {
        variant: sorted(measure_command(*arguments)[0] for _ in range(3))[1] for variant, arguments in starts.items()
    }
    rows = [
        [variant, *("{:.1f} s, {:.1f} GB".format(*pair) for pair in cases.values())]
        for variant, cases in results.items()
    ]
    return {"files": results, "start": start}, {
        "files": [["", *SETS], *rows],
        "start": [["", "CPU time"], *([variant, f"{value:.2f} s"] for variant, value in start.items())],
    }


if __name__ == "__main__":
    sys.argv[0] = "noisy-det"  # As the command, leave mmdet unimported.
    run_audit(Path(sys.argv[1]), sys.argv[2] == "export")
