"""Measure the label corrector for docs/labels.md: on CIFAR-10N beside its peers, on object crops, and at scale.

A measurement whose stored result is of today's code is skipped.
"""

import argparse
import itertools
import os
import resource
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import label_peers
import numpy as np
import pandas
import record
import torch
from PIL import Image

from noisy_det import Dataset, find, load
from noisy_det.audit import THRESHOLD
from noisy_det.audit.audit import load_audit
from noisy_det.corrector.labels.model import fit_label_model
from noisy_det.data.records import Array, concatenate_annotations
from noisy_det.features.embeddings import ImageDescriptors, extract_image_descriptors, normalize_embeddings
from noisy_det.features.networks import DEFAULT_MODEL, load_backbone
from noisy_det.noise.labels import add_symmetric_noise

Result = dict[str, Any]
NOISY = "aggregate", "random1", "worst"
PROMIX = "89.9", "93.9", "96.1"
RARE_DRAW = {"horse": 25, "automobile": 25, "dog": 25, "truck": 3}
BACKBONES = {"DINOv2-small": DEFAULT_MODEL, "DINOv2-base": "vit_base_patch14_dinov2.lvd142m"}
BINS = 0.1, 0.5, THRESHOLD, 0.99, 1.01


def read_labels(path: Path) -> Array:
    return concatenate_annotations(load(path).images)[2]


def extract_descriptors(args: argparse.Namespace) -> ImageDescriptors:
    images = load(args.cifar / "reference.csv").images
    return extract_image_descriptors(lambda index: images[index].read_pixels(), len(images), load_backbone())


def compute_percentage(values: Any) -> float:
    return round(100 * float(np.mean(values)), 2)


def compute_f1(found: Array, wrong: Array) -> float:
    return round(200 * float((found & wrong).sum() / max(found.sum() + wrong.sum(), 1)), 1)


def run_clean(data: Path, output_directory: Path, *flags: str) -> float:
    """Run ``noisy-det clean``, and return its CPU minutes."""
    shutil.rmtree(output_directory, ignore_errors=True)
    before = sum(os.times()[2:4])
    record.run_noisy_det("clean", data, "--out", output_directory, *flags)
    return round((sum(os.times()[2:4]) - before) / 60, 2)


def measure_cold_start(args: argparse.Namespace) -> Result:
    """Time the whole command from an empty cache. This needs an idle machine."""
    shutil.rmtree(output_directory := args.work_dir / "cold", ignore_errors=True)
    with tempfile.TemporaryDirectory() as cache:
        return {
            "minutes": record.run_noisy_det(
                "clean", args.cifar / "aggregate.csv", "--out", output_directory, NOISY_DET_CACHE=cache
            )
        }


def measure_backbones(args: argparse.Namespace, count: int = 2000) -> Result:
    """Evaluate the first rows of each label file with the default backbone, and with one of four times its size."""
    truth = read_labels(args.cifar / "reference.csv")[:count]
    result: Result = {}
    files = [image.file for image in load(args.cifar / "reference.csv").images[:count]]
    for backbone, name in itertools.product(BACKBONES.values(), NOISY):
        given = read_labels(args.cifar / f"{name}.csv")[:count]
        audit = find(Dataset.from_arrays(files, given.tolist()), backbone=backbone)
        found = np.isin(range(count), [finding.image for finding in audit.findings if finding.confidence > 0.5])
        right = compute_percentage([edit.labels[0] for edit in audit.edits()] == truth)
        result.setdefault(backbone, {})[name] = {"f1": compute_f1(found, given != truth), "right": right}
    return {"images": count, "scores": result}


def measure_clean(name: str, args: argparse.Namespace) -> Result:
    """Score the files that the command writes."""
    output_directory = args.work_dir / name
    given, truth = (read_labels(args.cifar / f"{stem}.csv") for stem in (name, "reference"))
    minutes = run_clean(args.cifar / f"{name}.csv", output_directory)
    audit = load_audit(output_directory)
    written = read_labels(output_directory / "dataset" / f"{name}.csv")
    rows = [(finding.image, finding.confidence, finding.label) for finding in audit.findings]
    image, confidence, label = np.array(rows).reshape(-1, 3).T
    image = image.astype(int)
    bin_indices = np.digitize(confidence, BINS)
    right = label == truth[image]
    return {
        "cpu_minutes_with_full_cache": minutes,
        "given_right": compute_percentage(given == truth),
        "f1": compute_f1(np.isin(np.arange(len(given)), image[confidence > 0.5]), given != truth),
        "right": compute_percentage(written == truth),
        "edited": compute_percentage(written != given),
        "spoiled": compute_percentage((given == truth) & (written != truth)),
        "estimated_noise": compute_percentage(audit.summary()["noise"]["wrong class"]),
        "reliability": [
            [int(in_bin.sum()), compute_percentage(confidence[in_bin]), compute_percentage(right[in_bin])]
            if in_bin.any()
            else [0, 0, 0]
            for in_bin in (bin_indices == index for index in range(1, len(BINS)))
        ],
        "image_faults": audit.summary()["image_faults"],
    }


def measure_peer(method: Callable[..., tuple[Array, Array]], args: argparse.Namespace) -> Result:
    """``method`` returns its suspects and its predicted classes, to which they are changed."""
    truth = read_labels(args.cifar / "reference.csv")
    rows = normalize_embeddings(extract_descriptors(args).embeddings).numpy()
    result = {}
    for name in NOISY:
        given = read_labels(args.cifar / f"{name}.csv")
        start = time.process_time()
        found, predicted = method(rows, given, args)
        result[name] = {
            "f1": compute_f1(found, given != truth),
            "right": compute_percentage(np.where(found, predicted, given) == truth),
        }
        result[name]["cpu_seconds"] = round(time.process_time() - start, 1)
    return result


def measure_training_gain(args: argparse.Namespace) -> Result:
    """Train on 8,000 of the worst labels, and validate on 2,000 of CIFAR-10's original labels."""
    table, reference = (pandas.read_csv(args.cifar / f"{name}.csv") for name in ("worst", "reference"))
    table = pandas.concat([table[:8000].assign(split="train"), reference[8000:].assign(split="val")])
    (data := args.work_dir / "split" / "labels.csv").parent.mkdir(exist_ok=True)
    table.to_csv(data, index=False)
    run_clean(data, output_directory := args.work_dir / "compared", "--compare", "--images", str(args.cifar))
    summary = load_audit(output_directory).summary()
    return {key: summary[key] for key in ("validation", "image_faults")}


def measure_rare_class(args: argparse.Namespace) -> Result:
    """Evaluate 20 draws of right labels with a class of three, as JPEG files in class directories."""
    table = pandas.read_csv(args.cifar / "reference.csv")
    edits = []
    for seed in range(20):
        shutil.rmtree(root := args.work_dir / "rare", ignore_errors=True)
        for name, count in RARE_DRAW.items():
            (root / name).mkdir(parents=True)
            for path in table[table["label"] == name].sample(count, random_state=seed)["path"]:
                Image.open(args.cifar / path).save(root / name / f"{Path(path).stem}.jpg")
        edits.append(sum(finding.applied for finding in find(load(root)).findings))
    return {"edits": edits}


def measure_crops(args: argparse.Namespace) -> Result:
    """Sort the objects of VOC 2007 train into class directories, 30% of them wrongly, and clean those."""
    voc = load(args.data_root / "VOC2007")
    work_directory = args.work_dir / "crops"
    shutil.rmtree(work_directory, ignore_errors=True)
    objects = [(image, row) for image in voc.images for row in np.flatnonzero(~image.is_ignored)]
    truth = np.array([image.labels[row] for image, row in objects])
    given = add_symmetric_noise(truth, len(voc.classes), 0.3, np.random.default_rng(0))
    for index, ((image, row), label) in enumerate(zip(objects, given, strict=True)):
        (directory := work_directory / "noisy" / voc.classes[label]).mkdir(parents=True, exist_ok=True)
        Image.open(image.file).crop(tuple(image.boxes[row])).save(directory / f"{index}.jpg", quality=95)
    minutes = run_clean(work_directory / "noisy", work_directory / "cleaned", "--no-model")
    audit = load_audit(work_directory / "cleaned")
    written = load(work_directory / "cleaned" / "dataset").images
    order = [int(image.file.stem) for image in audit.dataset.images]
    return {
        "images": len(truth),
        "cpu_minutes": minutes,
        "estimated_noise": compute_percentage(audit.estimates.rates()["wrong class"]),
        "right": compute_percentage([image.labels[0] == truth[int(image.file.stem)] for image in written]),
        "right_by_best_guess": compute_percentage(audit.estimates.top_classes[:, 0] == truth[order]),
    }


def measure_small_sets(args: argparse.Namespace, size: int = 138, draws: int = 20) -> Result:
    """Evaluate runs of VOC's objects, each those of about 60 images, with 10% of the labels wrong and with none."""
    voc = load(args.data_root / "VOC2007")
    counts = Counter[str]()
    objects = [(image, row) for image in voc.images for row in np.flatnonzero(~image.is_ignored)][-size * draws :]

    def read_crop(index: int) -> Array:
        image, row = objects[index]
        return np.array(Image.open(image.file).convert("RGB").crop(tuple(image.boxes[row])))

    embeddings = extract_image_descriptors(read_crop, len(objects), load_backbone(), 112).embeddings
    labels = np.array([image.labels[row] for image, row in objects])
    generator = np.random.default_rng(0)
    for rows, truth in zip(embeddings.split(size), labels.reshape(draws, size), strict=True):
        for name, given in {
            "noisy": add_symmetric_noise(truth, len(voc.classes), 0.1, generator),
            "clean": truth,
        }.items():
            _, estimates = fit_label_model(normalize_embeddings(rows), torch.as_tensor(given), len(voc.classes))
            confidence, best = (column.numpy() for column in estimates.posterior.max(1))
            edited = (confidence >= THRESHOLD) & (best != given) & ~estimates.is_review_only.numpy()
            masks = {"wrong": given != truth, "fixed": edited & (best == truth), "spoiled": edited & (given == truth)}
            counts.update({f"{name}, {key}": int(mask.sum()) for key, mask in masks.items()})
    return {"size": size, "draws": draws, **counts}


def measure_scale(args: argparse.Namespace, count: int = 1_000_000, width: int = 384, classes: int = 20) -> Result:
    """Time the label corrector alone on Gaussian clusters, with 30% of the labels wrong."""
    torch.manual_seed(0)
    truth = torch.randint(classes, (count,))
    rows = torch.randn(count, width).add_(0.25 * torch.randn(classes, width)[truth])
    given = add_symmetric_noise(truth.numpy(), classes, 0.3, np.random.default_rng(0))
    start = time.process_time()
    _, estimates = fit_label_model(rows, torch.as_tensor(given), classes)
    best = estimates.posterior.argmax(1)
    return {
        "shape": [count, width, classes],
        "cpu_minutes": round((time.process_time() - start) / 60, 2),
        "peak_gb": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6, 1),
        "right_by_best_guess": compute_percentage((best == truth).numpy()),
    }


PEERS = {
    "cleanlab": ("cleanlab, same features", label_peers.run_cleanlab),
    "hook_on_features": ("`SelfCorrectionHook`, same features", label_peers.run_hook_on_features),
    "hook_on_pixels": ("`SelfCorrectionHook`, CNN-4 from scratch", label_peers.run_hook_on_pixels),
}
MEASUREMENTS: dict[str, Callable[[argparse.Namespace], Result]] = {
    **{f"cifar10n_{name}": partial(measure_clean, name) for name in (*NOISY, "reference")},
    **{f"cifar10n_{name}": partial(measure_peer, method) for name, (_, method) in PEERS.items()},
    "cifar10n_compare": measure_training_gain,
    "cifar10n_rare": measure_rare_class,
    "labels_crops": measure_crops,
    "labels_scale": measure_scale,
    "cifar10n_backbones": measure_backbones,
    "labels_small_sets": measure_small_sets,
    "cifar10n_cold": measure_cold_start,
}


def publish_tables() -> None:
    results = [record.load(f"cifar10n_{name}") or {} for name in NOISY]
    if not all(results):
        return
    rows = [["Method", *(f"F1, {name}" for name in NOISY), *(f"Right, {name}" for name in NOISY)]]
    rows.append(["As given", "", "", "", *(f"{scores['given_right']:.1f}" for scores in results)])
    methods = {"`noisy-det clean`": results}
    for key, (title, _) in PEERS.items():
        if result := record.load(f"cifar10n_{key}"):
            methods[f"[{title}](results/cifar10n_{key}.json)"] = [result[name] for name in NOISY]
    rows += [
        [title, *(f"{scores[key]:.1f}" for key in ("f1", "right") for scores in by_label_file)]
        for title, by_label_file in methods.items()
    ]
    record.publish("cifar10n", [*rows, ["ProMix, as published", *PROMIX, "", "", ""]])

    if backbone_scores := (record.load("cifar10n_backbones") or {}).get("scores"):
        cells = {
            name: [f"{by_label_file[stem][key]:.1f}" for key in ("f1", "right") for stem in NOISY]
            for name, by_label_file in backbone_scores.items()
        }
        body = [[title, *cells[name]] for title, name in BACKBONES.items()]
        record.publish("cifar10n_backbones", [["Backbone", *rows[0][1:]], *body])

    rows = [["Labels", "Wrong", "Estimated", "Harmed", "0.1 to 0.5", "0.5 to 0.8", "0.8 to 0.99", "From 0.99"]]
    for name, scores in zip(NOISY, results, strict=True):
        percentages = (
            f"{value:.1f}" for value in (100 - scores["given_right"], scores["estimated_noise"], scores["spoiled"])
        )
        bins = (f"{confidence:.0f} / {right:.0f}" for _, confidence, right in scores["reliability"])
        rows.append([f"[{name}](results/cifar10n_{name}.json)", *percentages, *bins])
    record.publish("cifar10n_confidence", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*MEASUREMENTS], help=f"out of {', '.join(MEASUREMENTS)}")
    parser.add_argument("--cifar", type=Path, default=Path("data/cifar10n"), help="images/ and the four CSV files")
    parser.add_argument("--data-root", type=Path, default=Path("data/VOCdevkit"))
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/labels"))
    args = parser.parse_args()
    args.work_dir.mkdir(parents=True, exist_ok=True)
    os.environ["NOISY_DET_CACHE"] = str(args.work_dir / "cache")
    for name in args.names:
        if not record.is_current(record.load(name)):
            record.save(name, record.describe_origin() | MEASUREMENTS[name](args))
    publish_tables()


if __name__ == "__main__":
    main()
