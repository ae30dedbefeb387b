"""A small audited set, and reviewers' decisions on it."""

import csv
import itertools
import json
from dataclasses import replace

import numpy as np
from PIL import Image

from noisy_det.audit.audit import Audit
from noisy_det.audit.findings import Finding
from noisy_det.audit.review.decisions import Decision, Given, Ledger, Proposal, as_box
from noisy_det.audit.review.feedback import ReviewFeedback
from noisy_det.audit.review.matching import describe_annotations
from noisy_det.audit.review.verified import read_verified
from noisy_det.data import load
from noisy_det.data.results.estimates import Estimates
from noisy_det.data.results.evidence import EvidenceReport, Habit, RateEstimate, SourceUse

CLASSES = ["cat", "dog", "truck", "zebra"]
CAT, DOG, TRUCK, ZEBRA = range(4)
LEFT, RIGHT, TIGHT, FREE = (10, 10, 50, 50), (70, 10, 110, 50), (14, 14, 44, 46), (20, 60, 50, 85)
FINDINGS = [
    Finding("wrong class", 0, 0, 0.95, LEFT, CAT, True),
    Finding("spurious", 0, 1, 0.9, RIGHT, DOG, True),
    Finding("loose box", 1, 0, 0.7, TIGHT, TRUCK, False),
    Finding("missing", 1, -1, 0.6, FREE, DOG, False),
    Finding("wrong class", 0, 1, 0.4, RIGHT, CAT, False),
]
HABITS = (
    Habit("loose box", TRUCK, "boxes are 25% wider than the object"),
    Habit("missing", DOG, "small ones are skipped"),
)
MEASURED_REPORT = {
    "reference_image_count": 20,
    "random_image_count": 10,
    "rates": {"loose box": RateEstimate(0.25, 0.2, 0.31)},
    "error_count": RateEstimate(10, 2, 15),
}
_clock = itertools.count()


def write_image(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(9, 12, 3), dtype=np.uint8)).resize((120, 90)).save(
        path
    )


def build_yolo_dataset(root, annotations=None):
    """By default three images, each with a truck on the left and a dog on the right."""
    (root / "labels").mkdir(parents=True)
    (root / "classes.txt").write_text("\n".join(CLASSES))
    for index, objects in enumerate(annotations or [[(TRUCK, LEFT), (DOG, RIGHT)]] * 3):
        write_image(root / f"images/{index}.png", index)
        rows = [f"{c} {(x + u) / 240} {(y + v) / 180} {(u - x) / 120} {(v - y) / 90}\n" for c, (x, y, u, v) in objects]
        (root / f"labels/{index}.txt").write_text("".join(rows))
    return root


def build_class_directories(root):
    """Each class has the files 0.png and 1.png."""
    for seed, (name, index) in enumerate(itertools.product(CLASSES, range(2))):
        write_image(root / f"{name}/{index}.png", seed)
    return root


def write_audit(data, out, findings=FINDINGS, **options):
    dataset = load(data)
    estimates = Estimates.unjudged(dataset.images)
    estimates.judged[:] = True
    audit = Audit(dataset, estimates, list(findings), **options)
    audit.write(out)
    return audit


def run_again(data, out, *verified, spurious=(), probability=1.0):
    """Rerun with a model that finds the annotations at the indices ``spurious`` spurious."""
    dataset = load(data)
    feedback = ReviewFeedback(dataset, read_verified(verified, dataset))
    estimates = Estimates.unjudged(feedback.images)
    estimates.spurious[list(spurious)] = probability
    audit = feedback.create_audit(estimates, 0.85)
    audit.write(out)
    return audit


def write_habit_audit(data, out, *verified, habits=HABITS, member_images=(0, 1, 2), **report_fields):
    """Audit the default set. The trucks of ``member_images`` are loose and two dogs are missing, both by habit.

    Apart from those, the first truck may be a cat, and the last dog is spurious, which is applied.
    """
    dataset = load(data)
    feedback = ReviewFeedback(dataset, read_verified(verified, dataset))
    estimates = Estimates.unjudged(feedback.images)
    offsets = np.cumsum([0] + [len(image.labels) for image in feedback.images])
    truck_indices = offsets[list(member_images)]
    estimates.judged[:] = True
    estimates.boxes[truck_indices] = TIGHT
    estimates.better_box[truck_indices] = estimates.loose[truck_indices] = 0.9
    estimates.habit[truck_indices] = 0
    estimates.top_classes[0, 1] = CAT
    estimates.top_probabilities[0, :2] = 0.6, 0.4
    estimates.spurious[offsets[2] + 1] = 0.9
    estimates = replace(
        estimates,
        found_image=np.array([0, 1]),
        found_boxes=np.array([FREE, FREE], np.float32),
        found_labels=np.array([DOG, DOG]),
        found_probability=np.array([0.95, 0.95]),
        found_similarity=np.zeros(2),
        found_habit=np.array([1, 1]),
        report=EvidenceReport((SourceUse("detector", (DOG,)), SourceUse("segmenter", ())), habits, **report_fields),
    )
    audit = feedback.create_audit(estimates, 0.8)
    audit.write(out)
    return audit


def make_completion(audit, image):
    """Mark an image complete as the page does."""
    rows = None, *range(len(audit.dataset.images[image].labels))
    decisions = [make_decision(audit, image, row, "checked", is_completion=True, bulk=True) for row in rows]
    ids = [decisions[0].id, *(f"{decisions[0].id}-{row}" for row in rows[1:])]
    return [decision._replace(id=key, timestamp="", proposals=()) for decision, key in zip(decisions, ids, strict=True)]


def make_decision(audit, image, row, answer, label=None, box=None, reviewer="Ann", **options):
    """Decide as the page does. ``row`` is an annotation's, the box of an object, or ``None`` for the image."""
    dataset = audit.dataset
    number = next(_clock)
    if isinstance(row, int):
        subject = "annotation"
        given = describe_annotations(dataset.images[image], dataset.classes)[row]
        seen = [finding for finding in audit.findings if (finding.image, finding.row) == (image, row)]
    else:
        seen = [
            finding
            for finding in audit.findings
            if row and (finding.image, finding.row) == (image, -1) and tuple(finding.box) == row
        ]
        name = dataset.classes[seen[0].label] if seen else label
        subject, given = ("object", Given(name, as_box(row), duplicate_count=1)) if row else ("image", None)
    if answer in ("change", "add"):
        label = label or given.label
        box = as_box(box or given.box)
    proposals = [Proposal(f.kind, f.confidence, dataset.classes[f.label], as_box(f.box), f.applied) for f in seen]
    image_fields = dict(digest=audit.review.index.get_key(image), size=dataset.images[image].size)
    parts = f"d{number}", reviewer, f"2027-01-01T00:00:00.{number:06}Z", subject, answer, dataset.names[image], given
    return Decision(*parts, label, box, proposals=tuple(proposals), **image_fields, **options)


def save_decisions(path, *decisions, withdrawn=()):
    path.write_bytes(Ledger(decisions, frozenset(withdrawn)).to_bytes())
    return path


def save_format_1_decisions(path, *entries):
    """Write a download of format 1 from rows of accepted, kind, image, given box, proposed box and class."""
    keys = "finding", "accepted", "kind", "image", "given", "box", "label"
    decisions = [dict(zip(keys, (index, *entry), strict=True)) for index, entry in enumerate(entries)]
    path.write_text(json.dumps(dict(version=1, audit=path.stem, decisions=decisions)))
    return path


def read_annotations(data):
    """Return each image's classes and boxes as its files have them."""
    dataset = load(data)
    return [
        [
            (int(label), tuple(np.round(box).astype(int).tolist()))
            for label, box in zip(image.labels, image.boxes, strict=True)
        ]
        for image in dataset.images
    ]


def read_table(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def read_files(root):
    return {path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()}


def fill_table(path, answers, destination=None, delimiter=",", convert=str):
    """Fill in a table's rows by index, with a decision or a dict of cells. ``convert`` reformats every cell."""
    rows = read_table(path)
    for index, answer in answers.items():
        rows[index] |= answer if isinstance(answer, dict) else {"decision": answer}
    destination = destination or path
    with destination.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list({name: None for row in rows for name in row}), delimiter=delimiter)
        writer.writeheader()
        writer.writerows({name: convert(cell) for name, cell in row.items()} for row in rows)
    return destination
