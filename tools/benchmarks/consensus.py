"""Score ``noisy-det merge``: on CIFAR-10N beside CROWDLAB, and on simulated box annotators beside weighted box fusion.

The peers need the packages ``cleanlab`` and ``ensemble-boxes``.
"""

import argparse
import csv
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import faults
import numpy as np
import record
from error_scores import Rows, count_errors, get_rows
from error_sets import SETS, TITLES, add_trial_arguments, load_trial, write_coco
from label_peers import predict_out_of_fold

from noisy_det import load
from noisy_det.data.records import Array, ImageBoxes, concatenate_annotations
from noisy_det.features.embeddings import extract_image_descriptors, normalize_embeddings
from noisy_det.features.networks import load_backbone

CIFAR = "cifar10n"
CIFAR_ANSWERS = "random1", "random2", "random3"
# Each annotator's multiple of the rates in faults.py, and the deviation of every edge as a fraction of the side.
# The best one is not first, since the first input is the one that is edited.
ANNOTATORS = (1.0, 0.03), (1.5, 0.05), (0.5, 0.02)
FUSION_IOUS = 0.3, 0.4, 0.55, 0.7
VARIANTS = {"merge": (), "merge_without_images": ("--backbone", "none")}
COLUMNS = {"merge": "`merge`", "merge_without_images": "`merge --backbone none`"}


def run_merge(inputs: Sequence[Path], output_directory: Path, *flags: object) -> list[ImageBoxes]:
    """Run the command, and return the images of the data set that it wrote."""
    shutil.rmtree(output_directory, ignore_errors=True)
    record.run_noisy_det("merge", *inputs, "--out", output_directory, "--link", *flags)
    return load(next((output_directory / "dataset").rglob(inputs[0].name))).images


def simulate_annotator(truth: list[ImageBoxes], fault_scale: float, deviation: float, seed: int) -> list[ImageBoxes]:
    """Inject faults ``fault_scale`` times into an average image, and then move every edge a little."""
    generator = np.random.default_rng(seed)
    images = truth
    for pass_index in range(int(np.ceil(fault_scale))):
        faulty, _ = faults.inject_faults(images, int(generator.integers(2**31)))
        is_changed = generator.random(len(images)) < fault_scale - pass_index
        images = [new if changed else old for old, new, changed in zip(images, faulty, is_changed, strict=True)]

    def jitter_edges(image: ImageBoxes) -> ImageBoxes:
        sides = np.tile(image.boxes[:, 2:] - image.boxes[:, :2], 2)
        boxes = image.boxes + generator.normal(0, deviation, sides.shape) * sides
        return image._replace(boxes=np.reshape([faults.clip_box(box, image.size) for box in boxes], (-1, 4)))

    return list(map(jitter_edges, images))


def fuse_with_majority_vote(answers: Sequence[ImageBoxes], iou_threshold: float) -> Rows:
    """With equal scores, a fused box's score is the fraction of the annotators that drew it."""
    from ensemble_boxes import weighted_boxes_fusion

    scale = np.tile(answers[0].size, 2)
    boxes = [(image.boxes[~image.is_ignored] / scale).clip(0, 1) for image in answers]
    labels = [image.labels[~image.is_ignored] for image in answers]
    scores = [np.ones(len(column)) for column in labels]
    fused = zip(*weighted_boxes_fusion(boxes, scores, labels, iou_thr=iou_threshold), strict=True)
    return {row: (box * scale, int(label)) for row, (box, score, label) in enumerate(fused) if score > 0.5}


def measure_boxes(name: str, args: argparse.Namespace) -> dict[str, Any]:
    """Count errors as error_scores.py does. The fusion gets the IoU threshold at which it scores best."""
    classes, truth, _, _ = load_trial(args.data, f"{name}_clean")
    truth = truth[: args.image_count]
    (directory := args.work_dir / f"{name}_annotators").mkdir(parents=True, exist_ok=True)
    annotators = [simulate_annotator(truth, *settings, seed=seed) for seed, settings in enumerate(ANNOTATORS)]
    inputs = [directory / f"annotator{index}.json" for index in range(len(annotators))]
    for path, images in zip(inputs, annotators, strict=True):
        write_coco(path, classes, images)
    fusion_errors = {
        iou: count_errors([fuse_with_majority_vote(answers, iou) for answers in zip(*annotators, strict=True)], truth)
        for iou in FUSION_IOUS
    }
    result = {
        "images": len(truth),
        "objects": sum(len(get_rows(image)) for image in truth),
        "annotators": [count_errors(list(map(get_rows, images)), truth) for images in annotators],
        "fusion_by_iou": fusion_errors,
        "fusion": min(fusion_errors.values()),
    }
    for variant, flags in VARIANTS.items():
        merged = run_merge(inputs, directory / variant, "--images", truth[0].file.parent, *flags)
        result[variant] = count_errors(list(map(get_rows, merged)), truth)
    return result


def run_crowdlab(features: Array, answers: Array) -> dict[str, Array]:
    """Return the majority vote and CROWDLAB's consensus, after it has retrained its classifier on that consensus."""
    from cleanlab.multiannotator import get_label_quality_multiannotator, get_majority_vote_label

    majority = consensus = get_majority_vote_label(answers)
    for _ in range(2):
        quality = get_label_quality_multiannotator(answers, predict_out_of_fold(features, consensus), verbose=False)
        consensus = quality["label_quality"]["consensus_label"].to_numpy()
    return {"majority": majority, "crowdlab": consensus}


def measure_cifar(args: argparse.Namespace) -> dict[str, Any]:
    """Return the percentage of right labels."""
    source = args.data / CIFAR
    (directory := args.work_dir / CIFAR).mkdir(parents=True, exist_ok=True)
    inputs = [directory / f"{name}.csv" for name in CIFAR_ANSWERS]
    images = load(source / "reference.csv").images[: args.image_count]
    for path in inputs:
        with (source / path.name).open(newline="") as file, path.open("w", newline="") as copy:
            csv.writer(copy).writerows(list(csv.reader(file))[: len(images) + 1])
    flags = ("--images", source, *(("--resolution", args.resolution) if args.resolution else ()))
    results = {variant: run_merge(inputs, directory / variant, *flags, *extra) for variant, extra in VARIANTS.items()}
    labels = {variant: concatenate_annotations(merged)[2] for variant, merged in results.items()}
    answers = np.stack([concatenate_annotations(load(path).images)[2] for path in inputs], 1)
    descriptors = extract_image_descriptors(
        lambda index: images[index].read_pixels(), len(images), load_backbone(), args.resolution
    )
    labels |= run_crowdlab(normalize_embeddings(descriptors.embeddings).numpy(), answers)
    _, _, truth = concatenate_annotations(images)
    scores = {name: round(100 * float(np.mean(column == truth)), 2) for name, column in labels.items()}
    return {"images": len(images), "resolution": args.resolution} | scores


def publish(results: dict[str, Any]) -> None:
    if cifar := results.get(CIFAR):
        titles = {"majority": "Majority vote", "crowdlab": "CROWDLAB", **COLUMNS}
        row = [f"{cifar['images']:,}", *(f"{cifar[name]:.1f}%" for name in titles)]
        record.publish("consensus_labels", [["Images", *titles.values()], row])
    titles = {"fusion": "Weighted box fusion", **COLUMNS}
    rows = [
        [
            TITLES[name],
            str(result["objects"]),
            ", ".join(map(str, result["annotators"])),
            *(str(result[key]) for key in titles),
        ]
        for name in SETS
        if (result := results.get(name))
    ]
    record.publish("consensus_boxes", [["Set", "Objects", "Annotators", *titles.values()], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_trial_arguments(parser, (CIFAR, *SETS))
    parser.add_argument("--image-count", type=int, help="use only the first images of each set")
    parser.add_argument("--resolution", type=int, help="of CIFAR-10N's images (default: that of the command)")
    args = parser.parse_args()
    for name in args.names:
        record.update("consensus", name, measure_cifar(args) if name == CIFAR else measure_boxes(name, args))
    publish(record.load("consensus") or {})


if __name__ == "__main__":
    main()
