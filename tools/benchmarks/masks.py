"""Measure how much of the lost mask IoU ``noisy-det clean`` recovers, from the files that it writes.

An output directory that the same code left in the work directory is scored without running the command again.
"""

import argparse
import csv
import json
import os
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import mask_sets
import numpy as np
import record
from mask_sets import Document, decode_mask, encode_mask

DATA_SETS = {"scenes": mask_sets.generate_scenes, "coco": mask_sets.load_coco}
NOISE_MODELS = {"corrupt": "`corrupt`", "other": "independent", "none": "none"}
ERROR_RATE = 0.2
MISSING_RATE = 0.1
MATCH_IOU = 0.5
CONFIDENCE_EDGES = (0.05, 0.3, 0.5, 0.7, 0.9, 1.01)
COUNT_NAMES = ("untouched", "untouched edited", "applied", "harmful", "displaced")


def write_trial_input(data_root: Path, name: str, noise: str, directory: Path, seed: int) -> tuple[Document, Path]:
    """Return the true annotations, and the path of the file to clean."""
    image_directory = directory.parent / f"{name}_images"
    image_directory.mkdir(parents=True, exist_ok=True)
    truth = DATA_SETS[name](data_root, image_directory)
    directory.mkdir(exist_ok=True)
    (directory / "set.json").write_text(json.dumps(truth))
    path = directory / "given" / "set.json"
    if noise == "corrupt" and not path.exists():
        options = "--mask-noise", ERROR_RATE, "--missing", MISSING_RATE, "--seed", seed, "--out", path.parent
        record.run_noisy_det("corrupt", directory / "set.json", "--images", image_directory, *options)
    elif not path.exists():
        path.parent.mkdir()
        given = truth if noise == "none" else mask_sets.add_independent_noise(truth, ERROR_RATE, MISSING_RATE, seed)
        path.write_text(json.dumps(given))
    return truth, path


def run_trial(data_root: Path, name: str, noise: str, directory: Path, seed: int) -> dict[str, Any]:
    truth, given_path = write_trial_input(data_root, name, noise, directory, seed)
    output_directory = directory / "out"
    if not output_directory.exists():
        image_directory = directory.parent / f"{name}_images"
        record.run_noisy_det("clean", given_path, "--images", image_directory, "--no-model", "--out", output_directory)
    before = json.loads(given_path.read_text())
    after = json.loads(next((output_directory / "dataset").rglob("set.json")).read_text())
    summary = json.loads((output_directory / "summary.json").read_text())
    return EditScorer(truth, before, after).compute_scores() | {
        "estimated": summary["noise"].get("loose mask"),
        "agreement": summary.get("mask_agreement"),
        "bands": _bin_proposals(truth, before, output_directory),
    }


class EditScorer:
    """An object counts by its mask's IoU with the truth, and as 0 if it has no annotation or the wrong class."""

    def __init__(self, truth: Document, before: Document, after: Document) -> None:
        self.images = {image["id"]: image for image in truth["images"]}
        self.truth = _index_objects(truth)
        self.before = _index_objects(before)
        self.after = _index_objects(after)
        self.lost: dict[str, float] = defaultdict(float)
        self.gained: dict[str, float] = defaultdict(float)
        self.counts = Counter(dict.fromkeys(COUNT_NAMES, 0))

    def compute_scores(self) -> dict[str, Any]:
        for key in self.before:
            self._score_given_object(key)
        self._score_added_objects()
        return {
            "lost": {kind: round(value, 2) for kind, value in self.lost.items()},
            "gained": {kind: round(self.gained[kind], 2) for kind in self.lost},
            **self.counts,
            "worst gap between box and mask": max(self._compute_box_gaps(), default=0),
        }

    def _score_given_object(self, key: int) -> None:
        given = self.before[key]
        is_untouched = given == self.truth[key]
        is_edited = self.after.get(key) != given
        given_iou = 1.0 if is_untouched else self._compute_true_iou(given, key)
        gain = self._compute_true_iou(self.after.get(key), key) - given_iou if is_edited else 0
        kind = "box kept" if given["bbox"] == self.truth[key]["bbox"] and given_iou < MATCH_IOU else "box follows"
        self.lost[kind] += 1 - given_iou
        self.gained[kind] += gain
        is_harmful = is_edited and (is_untouched or gain < 0)
        self.counts["untouched"] += is_untouched
        self.counts["untouched edited"] += is_untouched and is_edited
        self.counts["applied"] += is_edited
        self.counts["harmful"] += is_harmful
        if is_harmful and key not in self.after:
            self.counts["displaced"] += any(self._compute_true_iou(other, key) > 0.9 for other in self.after.values())

    def _score_added_objects(self) -> None:
        removed = set(self.truth) - set(self.before)
        self.lost["removed"] = len(removed)
        for added in (annotation for key, annotation in self.after.items() if key not in self.before):
            iou, match = max(((self._compute_true_iou(added, key), key) for key in removed), default=(0, -1))
            self.counts["applied"] += 1
            if iou >= MATCH_IOU:
                self.gained["removed"] += iou
                removed.remove(match)
            else:
                self.counts["harmful"] += 1
                self.counts["displaced"] += any(
                    self._compute_true_iou(added, key) >= MATCH_IOU > self._compute_true_iou(given, key)
                    for key, given in self.before.items()
                )

    def _compute_true_iou(self, annotation: Document | None, key: int) -> float:
        expected = self.truth[key]
        if not annotation or any(annotation[field] != expected[field] for field in ("image_id", "category_id")):
            return 0.0
        image = self.images[expected["image_id"]]
        return _compute_iou(decode_mask(annotation, image), decode_mask(expected, image))

    def _compute_box_gaps(self) -> Iterator[float]:
        """Yield, for each new mask, the largest difference between its box and the box that was written."""
        for key, annotation in self.after.items():
            if annotation["segmentation"] != self.before.get(key, {}).get("segmentation"):
                mask_box = encode_mask(decode_mask(annotation, self.images[annotation["image_id"]]))["bbox"]
                yield float(np.abs(np.subtract(mask_box, annotation["bbox"])).max())


def _index_objects(document: Document) -> dict[int, Document]:
    return {annotation["id"]: annotation for annotation in document["annotations"] if not annotation["iscrowd"]}


def _compute_iou(first: np.ndarray, second: np.ndarray) -> float:
    return float((first & second).sum() / max((first | second).sum(), 1))


def _bin_proposals(truth: Document, before: Document, output_directory: Path) -> list[dict[str, float]]:
    """Count the ``loose mask`` findings by confidence, and those whose proposal is nearer to the truth."""
    confidences, is_better = np.reshape(list(_read_proposals(truth, before, output_directory)), (-1, 2)).T
    bins = np.digitize(confidences, CONFIDENCE_EDGES)
    return [
        {"count": int(rows.sum()), "expected": round(confidences[rows].sum(), 1), "right": is_better[rows].sum()}
        for rows in (bins == index for index in range(1, len(CONFIDENCE_EDGES)))
    ]


def _read_proposals(truth: Document, before: Document, output_directory: Path) -> Iterator[tuple[float, bool]]:
    """Yield each proposed mask's confidence, and whether it is nearer to the truth than the given mask."""
    true_objects = _index_objects(truth)
    given_objects = _index_objects(before)
    findings = json.loads((output_directory / "state/audit.json").read_text())["findings"]
    rows = csv.DictReader((output_directory / "findings.csv").read_text("utf-8-sig").splitlines())
    for row, (kind, _, _, confidence, _, _, _, mask, *_) in zip(rows, findings, strict=True):
        if kind == "loose mask":
            key = int(row["annotation"])
            counts, width, height = mask
            image = {"width": width, "height": height}
            expected = decode_mask(true_objects[key], image)
            given = decode_mask(given_objects[key], image)
            proposed = decode_mask({"segmentation": {"counts": counts, "size": [height, width]}}, image)
            yield confidence, _compute_iou(proposed, expected) > _compute_iou(given, expected)


def measure_seconds_per_image(trial_directory: Path, image_directory: Path) -> float:
    """Return the CPU time that masks add: loading the segmenter and the whole stage, with an empty cache."""
    from noisy_det.corrector.masks.pipeline import estimate_masks
    from noisy_det.data import load
    from noisy_det.data.results.estimates import Estimates
    from noisy_det.features.cache import flush_cache_writes
    from noisy_det.features.segmenter import load_segmenter

    dataset = load(trial_directory / "given/set.json", images=image_directory)
    estimates = Estimates.from_bytes((trial_directory / "out/state/estimates.safetensors").read_bytes())
    with tempfile.TemporaryDirectory() as cache_directory, mock.patch.dict(os.environ, NOISY_DET_CACHE=cache_directory):
        start = time.process_time()
        segmenter = load_segmenter(dataset.images, device="cpu") or sys.exit("The segmenter could not be loaded.")
        estimate_masks(dataset.images, estimates, segmenter)
        flush_cache_writes()
        return round((time.process_time() - start) / len(dataset), 3)


def publish_results(results: dict[str, Any]) -> None:
    trials = {(name, noise): results.get(f"{name}_{noise}") for name in DATA_SETS for noise in NOISE_MODELS}
    header = ["Set", "Noise", "Recovered", "Of the damage", "Where the box follows", "Of the removed"]
    header += ["Harmful edits", "Of those, after a displacement", "Untouched masks edited", "Estimated rate"]
    rows = [[name, NOISE_MODELS[noise], *_format_trial(trial)] for (name, noise), trial in trials.items() if trial]
    record.publish("masks", [header, *rows])

    rows = [["Confidence", "Findings", "Expected to be better", "Better"]]
    for index, low in enumerate(CONFIDENCE_EDGES[:-1]):
        bins = [trial["bands"][index] for trial in trials.values() if trial]
        totals = (sum(counts[key] for counts in bins) for key in ("count", "expected", "right"))
        rows.append([f"{low:.0%} to {min(CONFIDENCE_EDGES[index + 1], 1):.0%}", *(f"{total:.0f}" for total in totals)])
    record.publish("mask confidence", rows)

    rows = [[name, f"{results[key]:.2f}"] for name in DATA_SETS if (key := f"{name}_seconds") in results]
    record.publish("mask time", [["Set", "CPU seconds an image"], *rows])


def _format_trial(trial: dict[str, Any]) -> list[str]:
    def format_recovery(*kinds: str) -> str:
        lost = sum(trial["lost"].get(kind, 0) for kind in kinds)
        gained = sum(trial["gained"].get(kind, 0) for kind in kinds)
        return f"{gained / lost:.0%}" if lost else ""

    return [
        format_recovery("box follows", "box kept", "removed"),
        format_recovery("box follows", "box kept"),
        format_recovery("box follows"),
        format_recovery("removed"),
        f"{trial['harmful']} of {trial['applied']}",
        f"{trial['displaced']} of {trial['harmful']}",
        f"{trial['untouched edited']} of {trial['untouched']}",
        f"{trial['estimated']:.0%}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that contains coco-100")
    parser.add_argument("work", type=record.create_work_directory)
    parser.add_argument("--only", nargs="+", help="such as coco_corrupt, scenes_none or coco_seconds")
    parser.add_argument("--seed", type=int, default=3, help="of the noise; the method was developed on 0, 1 and 2")
    args = parser.parse_args()
    results = record.load("masks") or {}
    for trial in args.only or [f"{name}_{noise}" for name in DATA_SETS for noise in (*NOISE_MODELS, "seconds")]:
        name, noise = trial.split("_")
        if noise == "seconds":
            results[trial] = measure_seconds_per_image(args.work / f"{name}_corrupt", args.work / f"{name}_images")
        else:
            results[trial] = run_trial(args.data, name, noise, args.work / trial, args.seed)
        record.save("masks", results | {"origin": record.describe_origin()})
    publish_results(results)


if __name__ == "__main__":
    main()
