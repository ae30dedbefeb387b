"""Count the injected errors that ``noisy-det clean`` removes from four public sets, by the files that it writes."""

import argparse
from typing import Any

import numpy as np
import record
from clean_runs import run_clean
from error_scores import CONFIDENCE_BINS, compute_fractions, score_run
from error_sets import SETS, TITLES, add_trial_arguments, load_trial

TRIALS = [name + variant for variant in ("", "_clean", "_few") for name in SETS]
COLUMNS = {
    "Removed": ("", "removed", "{:.0%}"),
    "Reviewed": ("", "reviewed", "{:.0%}"),
    "Harmful": ("", "harmful", "{:.1%}"),
    "Removed, 60 images": ("_few", "removed", "{:.0%}"),
    "Edited, with no faults": ("_clean", "edited", "{:.1%}"),
}


def publish(results: dict[str, Any]) -> None:
    def format_mean(names: list[str], variant: str, fraction: str, template: str) -> str:
        if any(name + variant not in results for name in names):
            return "not run"
        return template.format(np.mean([compute_fractions(results[name + variant])[fraction] for name in names]))

    def format_bins(name: str) -> list[str]:
        bins = [results[name]["bands"].get(str(edge)) for edge in CONFIDENCE_BINS[:-1]]
        return ["{stated:.0%}, {improvements:.0%} of {findings}".format(**counts) if counts else "" for counts in bins]

    groups = {TITLES[name]: [name] for name in SETS} | {"Mean": list(SETS)}
    rows = [[title, *(format_mean(names, *column) for column in COLUMNS.values())] for title, names in groups.items()]
    record.publish("errors", [["Set", *COLUMNS], *rows])
    rows = [[TITLES[name], *format_bins(name)] for name in SETS if name in results]
    record.publish("calibration", [["Confidence from", *map(str, CONFIDENCE_BINS[:-1])], *rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_trial_arguments(parser, TRIALS)
    args = parser.parse_args()
    for name in args.names:
        inputs = load_trial(args.data, name)
        run = run_clean(inputs, args.work_dir / name)
        record.update("errors", name, score_run(inputs, run.written, run.edits) | {"estimated": run.summary["noise"]})
    publish(record.load("errors") or {})


if __name__ == "__main__":
    main()
