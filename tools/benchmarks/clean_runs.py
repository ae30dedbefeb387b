"""Run ``noisy-det clean`` on a trial, and read back the files that it wrote."""

import csv
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import record
from error_scores import Edit, Rows
from error_sets import Trial, write_coco

from noisy_det.audit.findings import SPURIOUS

CORNERS = "x1", "y1", "x2", "y2"


class Run(NamedTuple):
    """The findings by descending confidence, each image's written annotations by id, and ``summary.json``."""

    edits: list[Edit]
    written: list[Rows]
    summary: dict[str, Any]


def run_clean(trial: Trial, directory: Path, *flags: object, checkout: Path = record.ROOT) -> Run:
    """Run the code in ``checkout``, unless ``directory`` holds a finished run."""
    output_directory = directory / "out"
    if not (output_directory / "findings.csv").exists():
        directory.mkdir(parents=True, exist_ok=True)
        write_coco(directory / "given.json", trial.classes, trial.given)
        options = "--images", trial.given[0].file.parent, "--no-model", "--out", output_directory, *flags
        record.run_noisy_det("clean", directory / "given.json", *options, PYTHONPATH=str(checkout))
    return Run(
        _read_findings(trial, output_directory / "findings.csv"),
        _read_annotations(trial, next((output_directory / "dataset").rglob("given.json"))),
        json.loads((output_directory / "summary.json").read_text()),
    )


def _read_findings(trial: Trial, path: Path) -> list[Edit]:
    first_ids = np.cumsum([1] + [len(image.labels) for image in trial.given])
    indices = {image.name: index for index, image in enumerate(trial.given)}
    edits = []
    for line in csv.DictReader(path.read_text("utf-8-sig").splitlines()):
        side = "given" if line["kind"] == SPURIOUS else "new"
        index = indices[Path(line["image"]).stem]
        row = int(line["annotation"]) - int(first_ids[index]) if line["annotation"] else -1
        box = [float(line[f"{side}_{corner}"]) for corner in CORNERS]
        label = trial.classes.index(line[f"{side}_class"])
        edits.append(Edit(line["kind"], index, row, float(line["confidence"]), box, label, line["applied"] == "yes"))
    return sorted(edits, key=lambda edit: -edit.confidence)


def _read_annotations(trial: Trial, path: Path) -> list[Rows]:
    images: list[Rows] = [{} for _ in trial.given]
    for annotation in json.loads(path.read_text())["annotations"]:
        if not annotation.get("iscrowd"):
            x, y, width, height = annotation["bbox"]
            box = np.array([x, y, x + width, y + height])
            images[annotation["image_id"]][annotation["id"]] = box, annotation["category_id"]
    return images
