"""An audit of the annotations that a config-driven run trains on."""

import csv
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..data import load
from ..data.formats.coco import write_coco
from ..data.records import DETECTION, ImageBoxes
from ..data.results.estimates import Estimates, compute_fingerprint
from ..utils.output import stage_output
from .audit import Audit
from .findings import Finding


def write_training_audit(
    work_dir: Path,
    task: str,
    classes: Sequence[str],
    images: Sequence[ImageBoxes],
    estimates: Estimates,
    findings: list[Finding],
) -> Path:
    """Write what ``noisy-det clean`` writes, unless it exists already, and return its directory.

    The annotations are first saved as a COCO or CSV file, which serves as the audit's input.
    """
    key = compute_fingerprint(images, classes, findings)[:8]
    annotation_path = work_dir / f"given-{key}.{'json' if task == DETECTION else 'csv'}"
    directory = work_dir / f"audit-{key}"
    if not annotation_path.exists():
        with stage_output(annotation_path) as path:
            _write_annotations(path, task, classes, images)
    if not directory.exists():
        dataset = load(annotation_path)
        if task != DETECTION:  # A CSV has only the classes that it uses, in its own order.
            new_labels = [dataset.classes.index(name) if name in dataset.classes else 0 for name in classes]
            findings = [
                finding._replace(label=new_labels[finding.label])
                for finding in findings
                if classes[finding.label] in dataset.classes
            ]
            estimates = replace(estimates, top_classes=np.array(new_labels)[estimates.top_classes])
        Audit(dataset, estimates, findings).write(directory)
    return directory


def _write_annotations(path: Path, task: str, classes: Sequence[str], images: Sequence[ImageBoxes]) -> None:
    if task == DETECTION:
        entries = [(str(image.file.absolute()), image, None) for image in images]
        write_coco(path, classes, entries, "As given to training")
        return
    rows = [(image.file.absolute(), classes[image.labels[0]]) for image in images]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", "label"), *rows])
