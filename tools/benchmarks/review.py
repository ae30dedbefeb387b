"""Does a rerun halfway through a review leave fewer errors than the same effort in one pass?

A set whose result is stored is skipped.
"""

import argparse
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import error_scores
import error_sets
import numpy as np
import record
import reviewer

from noisy_det.api.finding import find
from noisy_det.audit.audit import Audit
from noisy_det.data import Dataset, load
from noisy_det.data.records import DETECTION, ImageBoxes

DECISION_COUNT = 200
PART_COUNT = 5
SETS = {
    "aggregate": "CIFAR-10N aggregate",
    "random1": "CIFAR-10N random1",
    "worst": "CIFAR-10N worst",
    "bccd": "BCCD, injected faults",
    "bccd_skipped": "BCCD, its own faults",
}


def iter_trials(root: Path, name: str) -> Iterator[tuple[Dataset, Sequence[ImageBoxes]]]:
    """Yield data sets with their true annotations. CIFAR-10N is cut into equal parts."""
    if name.startswith("bccd"):
        trial = error_sets.load_trial(root, name)
        columns = ([getattr(image, key) for image in trial.given] for key in ("file", "labels", "boxes"))
        yield Dataset.from_arrays(*columns, classes=trial.classes), trial.truth
        return
    given, truth = (load(root / "cifar10n" / f"{stem}.csv") for stem in (name, "reference"))
    for part in np.split(np.arange(len(given)), PART_COUNT):
        files, labels = zip(
            *((given.images[index].file, int(given.images[index].labels[0])) for index in part), strict=True
        )
        yield Dataset.from_arrays(files, labels, classes=truth.classes), [truth.images[index] for index in part]


def count_errors(audit: Audit, truth: Sequence[ImageBoxes]) -> int:
    pairs = zip(audit.edits(), truth, strict=True)
    if audit.dataset.task != DETECTION:
        return sum(int(edit.labels[0] != true.labels[0]) for edit, true in pairs)
    return error_scores.count_errors(
        [dict(enumerate(zip(edit.boxes, edit.labels, strict=True))) for edit, _ in pairs], truth
    )


def compare_reviews(dataset: Dataset, truth: Sequence[ImageBoxes]) -> dict[str, int]:
    def apply_review(audit: Audit, count: int) -> Audit:
        return replace(audit, ledger=reviewer.simulate_review(audit, truth, count))

    first = find(dataset)
    with tempfile.TemporaryDirectory() as directory:
        (path := Path(directory) / "decisions.json").write_bytes(
            apply_review(first, DECISION_COUNT // 2).ledger.to_bytes()
        )
        second = apply_review(find(dataset, verified=path), DECISION_COUNT // 2)
    audits = {"unreviewed": first, "one_pass": apply_review(first, DECISION_COUNT), "rerun": second}
    return (
        {name: count_errors(audit, truth) for name, audit in audits.items()}
        | {f"{name}_decisions": len(audits[name].ledger.decisions) for name in ("one_pass", "rerun")}
        | {"estimated_left": second.summary()["review"]["errors_left"], "images": len(dataset)}
    )


def publish_table() -> None:
    rows = [["Set", "Trials", "Unreviewed", "One pass", "With a rerun", "Trials won, lost", "The page's estimate"]]
    for name, title in SETS.items():
        if result := record.load(f"review_{name}"):
            trials = result["trials"]
            *errors, left = (
                sum(trial[key] for trial in trials) for key in ("unreviewed", "one_pass", "rerun", "estimated_left")
            )
            gains = np.array([trial["one_pass"] - trial["rerun"] for trial in trials])
            link, size = f"[{title}](results/review_{name}.json)", f"{len(trials)} x {trials[0]['images']:,} images"
            rows.append([link, size, *map(str, errors), f"{(gains > 0).sum()}, {(gains < 0).sum()}", str(left)])
    record.publish("rerun", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS), help=f"out of {', '.join(SETS)} (default: all)")
    parser.add_argument("--data-root", type=Path, default=Path("data"), help="with cifar10n, bccd and bccd-relabelled")
    args = parser.parse_args()
    for name in args.sets:
        if not record.is_current(record.load(f"review_{name}")):
            origin, results = (
                record.describe_origin(),
                [compare_reviews(*trial) for trial in iter_trials(args.data_root.resolve(), name)],
            )
            record.save(f"review_{name}", origin | {"trials": results})
    publish_table()


if __name__ == "__main__":
    main()
