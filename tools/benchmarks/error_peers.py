"""Train detectors on the sets of ``errors.py``. Give their predictions to cleanlab, and to ``--predictions``."""

import argparse
from pathlib import Path
from typing import Any

import record
from clean_runs import run_clean
from cleanlab_ranking import SEEN, UNSEEN, list_rankings, write_predictions
from error_scores import compute_fractions, score_ranking, score_run
from error_sets import SETS, TITLES, Trial, add_trial_arguments, load_trial

REVIEW_PARTS = 6


def score_cleanlab(inputs: Trial, predictions: Path) -> float:
    """Review cleanlab's rankings, with the settings and the division of the effort that the answer key favours."""
    best_rankings = [
        max(rankings, key=lambda edits: score_ranking(inputs, edits[: inputs.faults // 3]))
        for rankings in list_rankings(inputs, predictions).values()
    ]
    divisions = [
        (first, second, REVIEW_PARTS - first - second)
        for first in range(REVIEW_PARTS + 1)
        for second in range(REVIEW_PARTS + 1 - first)
    ]
    mixtures = (
        [
            edit
            for edits, parts in zip(best_rankings, division, strict=True)
            for edit in edits[: inputs.faults * parts // REVIEW_PARTS]
        ]
        for division in divisions
    )
    return max(score_ranking(inputs, edits) for edits in mixtures)


def measure(inputs: Trial, directory: Path, prediction_directory: Path) -> dict[str, Any]:
    write_predictions(inputs, prediction_directory)
    runs = {
        "out": run_clean(inputs, directory),
        "unseen": run_clean(inputs, directory / "unseen", "--predictions", prediction_directory / UNSEEN),
        "seen": run_clean(inputs, directory / "seen", "--predictions", prediction_directory / SEEN),
    }
    return {
        "cleanlab": score_cleanlab(inputs, prediction_directory / UNSEEN),
        "ours": score_ranking(inputs, runs["out"].edits),
        "runs": {name: compute_fractions(score_run(inputs, run.written, run.edits)) for name, run in runs.items()},
    }


def publish(results: dict[str, Any]) -> None:
    titled = {TITLES[name]: results[name] for name in SETS if name in results}
    rows = [[title, f"{result['ours']:.0%}", f"{result['cleanlab']:.0%}"] for title, result in titled.items()]
    record.publish("error_peers", [["Set", "Ours", "cleanlab"], *rows])
    template = "{removed:.0%}, {reviewed:.0%}, {harmful:.1%}"
    rows = [[title, *(template.format(**run) for run in result["runs"].values())] for title, result in titled.items()]
    record.publish("predictions", [["Set", "No predictions", "Of unseen images", "Of training images"], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_trial_arguments(parser, SETS)
    args = parser.parse_args()
    for name in args.names:
        # The predictions stand for a user's, so they serve every version of the corrector.
        prediction_directory = args.work_dir.parent / "predictions" / name
        record.update(
            "error_peers", name, measure(load_trial(args.data, name), args.work_dir / name, prediction_directory)
        )
    publish(record.load("error_peers") or {})


if __name__ == "__main__":
    main()
