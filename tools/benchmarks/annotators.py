"""Test whether ``--group-by annotator`` names the worst of five simulated annotators.

The images of a public set are divided among five annotators, errors are injected at each one's rate, and
``noisy-det clean`` runs once. Each trial then draws five new annotators from that run's correct and erroneous objects,
with the corrector's real outputs on them.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import faults
import numpy as np
import record
from error_sets import TITLES, add_trial_arguments, load_trial, write_coco

from noisy_det.audit.audit import Audit, load_audit
from noisy_det.audit.groups.rates import estimate_group_rates
from noisy_det.audit.groups.samples import ErrorSamples, collect_samples
from noisy_det.audit.review.matching import ABSENT, group_by_key
from noisy_det.data.box_ops import compute_iou
from noisy_det.data.records import Array, ImageBoxes

ANNOTATORS = tuple(f"annotator_{number}" for number in range(1, 6))
EVEN_RATES = np.linspace(0.02, 0.2, len(ANNOTATORS))
GEOMETRIC_RATES = np.geomspace(0.02, 0.2, len(ANNOTATORS))
TRIAL_COUNT = 400
HARD_FRACTION = 1 / 3
HARD_RATE_RATIO = 3
MIN_CANDIDATE_IOU = 0.3
FLAGS = {"voc": (), "bccd": ("--detector", "none", "--segmenter", "none")}
FAULT_WEIGHTS = np.array([faults.WRONG_CLASS, faults.LOOSE, faults.MISSING, faults.SPURIOUS])


class Scenario(NamedTuple):
    """How annotators are drawn.

    Attributes:
        rates: Their error rates, in ascending order.
        object_count: The number of objects that each one labels.
        is_exact: Whether each makes exactly that fraction of errors, instead of erring on each object by chance.
        has_hard_objects: Whether all err three times as often on the smallest third of the objects, and the median
            annotator gets only those.
    """

    rates: Array = EVEN_RATES
    object_count: int = 100
    is_exact: bool = False
    has_hard_objects: bool = False


SCENARIOS = {
    "Evenly spaced, 100 boxes": Scenario(),
    "Evenly spaced, 100 boxes, exact counts": Scenario(is_exact=True),
    "Evenly spaced, 1,000 boxes": Scenario(object_count=1000),
    "Evenly spaced, 100 boxes, hard objects": Scenario(has_hard_objects=True),
    "Evenly spaced, 1,000 boxes, hard objects": Scenario(object_count=1000, has_hard_objects=True),
    "Geometric, 100 boxes": Scenario(GEOMETRIC_RATES),
    "Geometric, 100 boxes, exact counts": Scenario(GEOMETRIC_RATES, is_exact=True),
}


class TrueObject(NamedTuple):
    """An object of the answer key. It has no given ``rows`` if it is missing, and two with a spurious box."""

    image: int
    box: Array
    rows: list[int]
    is_erroneous: bool


def inject_errors(truth: list[ImageBoxes], rng: np.random.Generator) -> tuple[list[ImageBoxes], list[TrueObject]]:
    """Return the given images, of which annotator ``index % 5`` has labelled image ``index``, and their objects."""
    similar = faults.pair_similar_classes(
        np.concatenate([image.boxes for image in truth]), np.concatenate([image.labels for image in truth])
    )
    given = []
    objects = []
    for index, image in enumerate(truth):
        rows: list[tuple[Array, int, bool]] = []
        for box, label, is_ignored in zip(image.boxes, image.labels, image.is_ignored, strict=True):
            is_erroneous = not is_ignored and rng.random() < EVEN_RATES[index % len(ANNOTATORS)]
            drawn = draw_error(rng, box, label, image.size, similar) if is_erroneous else [(box, label)]
            if not is_ignored:
                objects.append(TrueObject(index, box, list(range(len(rows), len(rows) + len(drawn))), is_erroneous))
            rows += [(*row, is_ignored) for row in drawn]
        given.append(ImageBoxes.from_rows(image.name, image.size, rows, file=image.file))
    return given, objects


def draw_error(
    rng: np.random.Generator, box: Array, label: int, size: tuple[float, float], similar: dict[int, int]
) -> list[tuple[Array, int]]:
    """Return one object's annotations with a wrong class, a loose box, no box, or a spurious second box."""
    wrong_label = similar[label] if rng.random() < 0.5 else rng.choice([other for other in similar if other != label])
    alternatives: list[list[tuple[Array, int]]] = [
        [(box, int(wrong_label))],
        [(faults.clip_box(faults.draw_loose_box(rng, box), size), label)],
        [],
        [(box, label), (faults.clip_box(faults.draw_spurious_box(rng, box, size), size), label)],
    ]
    return alternatives[rng.choice(len(alternatives), p=FAULT_WEIGHTS / FAULT_WEIGHTS.sum())]


def write_input(path: Path, classes: list[str], images: list[ImageBoxes]) -> None:
    write_coco(path, classes, images)
    content = json.loads(path.read_text())
    for image in content["images"]:
        image["annotator"] = ANNOTATORS[image["id"] % len(ANNOTATORS)]
    path.write_text(json.dumps(content))


def assign_samples(
    audit: Audit, samples: ErrorSamples, objects: Sequence[TrueObject], rng: np.random.Generator
) -> list[list[int]]:
    """List each object's samples. A candidate that overlaps no object belongs to a random one of its image."""
    offsets = np.cumsum([0] + [len(image.labels) for image in audit.dataset.images])
    sample_indices = {annotation: index for index, annotation in enumerate(samples.annotation.tolist())}
    members = [
        [sample_indices[offsets[image] + row] for row in rows if offsets[image] + row in sample_indices]
        for image, _, rows, _ in objects
    ]
    objects_by_image = group_by_key((true_object.image, index) for index, true_object in enumerate(objects))
    candidate_boxes = audit.estimates.found_boxes[audit.estimates.found_probability > 0]
    for sample_index, box in zip(np.flatnonzero(samples.annotation == ABSENT), candidate_boxes, strict=True):
        if indices := objects_by_image.get(samples.image[sample_index]):
            ious = compute_iou(box, [objects[index].box for index in indices])
            owner = indices[ious.argmax()] if ious.max() >= MIN_CANDIDATE_IOU else rng.choice(indices)
            members[owner].append(sample_index)
    return members


def draw_objects(
    rng: np.random.Generator, scenario: Scenario, annotator: int, is_erroneous: Array, is_hard: Array
) -> Array:
    """Return the indices of the objects that one annotator has labelled, drawn with replacement."""
    rate = scenario.rates[annotator]
    strata = [(np.ones_like(is_hard), scenario.object_count, rate)]
    if scenario.has_hard_objects:
        hard_count = round(scenario.object_count * (1 if annotator == len(ANNOTATORS) // 2 else HARD_FRACTION))
        easy_rate = rate / (1 + HARD_FRACTION * (HARD_RATE_RATIO - 1))
        easy_count = scenario.object_count - hard_count
        strata = [(is_hard, hard_count, HARD_RATE_RATIO * easy_rate), (~is_hard, easy_count, easy_rate)]
    drawn = []
    for is_member, count, stratum_rate in strata:
        error_count = round(count * stratum_rate) if scenario.is_exact else rng.binomial(count, stratum_rate)
        drawn.append(rng.choice(np.flatnonzero(is_member & is_erroneous), error_count))
        drawn.append(rng.choice(np.flatnonzero(is_member & ~is_erroneous), count - error_count))
    return np.concatenate(drawn)


def run_trials(
    scenario: Scenario, samples: ErrorSamples, objects: Sequence[TrueObject], members: Sequence[list[int]]
) -> dict[str, float]:
    """Return the fractions of trials in which each method names the worst annotator, and the intervals' coverage."""
    rng = np.random.default_rng(0)
    is_erroneous = np.array([true_object.is_erroneous for true_object in objects])
    areas = np.array([np.prod(true_object.box[2:] - true_object.box[:2]) for true_object in objects])
    is_hard = areas < np.quantile(areas, HARD_FRACTION)
    results = []
    for _ in range(TRIAL_COUNT):
        drawn = [draw_objects(rng, scenario, index, is_erroneous, is_hard) for index in range(len(ANNOTATORS))]
        error_counts = is_erroneous[drawn].sum(1)
        indices = [[index for object_index in selection for index in members[object_index]] for selection in drawn]
        groups = np.arange(len(ANNOTATORS)).repeat(list(map(len, indices)))
        rows = np.concatenate(indices)
        rates = estimate_group_rates(ErrorSamples(*(column[rows] for column in samples)), groups, len(ANNOTATORS))
        coverage = np.mean((rates.low <= scenario.rates) & (scenario.rates <= rates.high))
        results.append([*map(score_ranking, (rates.value, rates.unadjusted, error_counts)), coverage])
    means = np.mean(results, 0).round(3).tolist()
    return dict(zip(("named", "named_unadjusted", "named_by_oracle", "coverage"), means, strict=True))


def score_ranking(values: Array) -> float:
    """Return the probability that the last value is named as the highest, if ties are broken at random."""
    is_highest = values == values.max()
    return float(is_highest[-1] / is_highest.sum())


def measure(data_directory: Path, directory: Path, name: str) -> dict[str, dict[str, float]]:
    rng = np.random.default_rng(0)
    inputs = load_trial(data_directory, f"{name}_clean")
    given, objects = inject_errors(inputs.truth, rng)
    if not (directory / "out").exists():
        directory.mkdir(parents=True, exist_ok=True)
        write_input(directory / "given.json", inputs.classes, given)
        options = "--images", given[0].file.parent, "--no-model", "--group-by", "annotator", *FLAGS[name]
        record.run_noisy_det("clean", directory / "given.json", "--out", directory / "out", *options)
    audit = load_audit(directory / "out")
    samples = collect_samples(audit.review, audit.estimates)
    members = assign_samples(audit, samples, objects, rng)
    return {title: run_trials(scenario, samples, objects, members) for title, scenario in SCENARIOS.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_trial_arguments(parser, list(FLAGS))
    args = parser.parse_args()
    for name in args.names:
        scenarios = measure(args.data, args.work_dir / f"{name}_annotators", name)
        record.update("annotators", name, {"trials": TRIAL_COUNT, "scenarios": scenarios})
    rows = [
        [TITLES[name], title, *(f"{fraction:.0%}" for fraction in fractions.values())]
        for name, result in (record.load("annotators") or {}).items()
        for title, fractions in result["scenarios"].items()
    ]
    record.publish("annotators", [["Set", "Annotators", "Worst named", "Unadjusted", "Oracle", "Coverage"], *rows])


if __name__ == "__main__":
    main()
