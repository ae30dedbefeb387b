"""Score ``noisy-det clean`` on four data sets that were really labelled twice, beside a baseline and cleanlab."""

import argparse
import subprocess
from pathlib import Path
from typing import Any

import record
from clean_runs import run_clean
from cleanlab_ranking import UNSEEN, list_rankings, write_predictions
from error_scores import compute_fractions, score_run
from error_sets import REAL_SETS, TITLES, Trial, add_trial_arguments, load_trial
from real_error_scores import score_kinds

from noisy_det.audit.findings import LOOSE_BOX, MISSING

VARIANTS = {
    "default": (),
    "no_detector": ("--detector", "none"),
    "no_segmenter": ("--segmenter", "none"),
    "no_evidence": ("--detector", "none", "--segmenter", "none"),
}
COLUMNS = {
    "default": "`clean`",
    "no_detector": "No detector",
    "no_segmenter": "No segmenter",
    "no_evidence": "Neither",
    "cleanlab": "cleanlab",
}
MIN_PUBLISHED_COUNT = 50


def measure_command(inputs: Trial, directory: Path, *flags: str, checkout: Path = record.ROOT) -> dict[str, Any]:
    run = run_clean(inputs, directory, *flags, checkout=checkout)
    scores = score_run(inputs, run.written, [edit for edit in run.edits if edit.applied])
    return {
        "kinds": score_kinds(inputs, run.edits),
        "removed": round(compute_fractions(scores)["removed"], 4),
        "applied": scores["applied"],
        "harmful": scores["harmful"],
        "estimated": run.summary["noise"],
    }


def measure_cleanlab(inputs: Trial, directory: Path) -> dict[str, Any]:
    """Take, for each kind of error, the settings that the key favours."""
    write_predictions(inputs, directory, (UNSEEN,))
    rankings = list_rankings(inputs, directory / UNSEEN)
    scores = {kind: [score_kinds(inputs, edits)[kind] for edits in rankings[kind]] for kind in (LOOSE_BOX, MISSING)}
    return {"kinds": {kind: max(rows, key=lambda row: row["average_precision"]) for kind, rows in scores.items()}}


def measure(name: str, variant: str, args: argparse.Namespace) -> dict[str, Any]:
    inputs = load_trial(args.data, f"{name}_real")
    if variant == "cleanlab":
        return measure_cleanlab(inputs, args.work_dir.parent / f"predictions/{name}_real")
    if variant == "baseline":
        commit = subprocess.check_output(["git", "rev-parse", "--short", "HEAD"], cwd=args.baseline, text=True).strip()
        directory = args.work_dir.parent / commit / f"{name}_real"
        return measure_command(inputs, directory, checkout=args.baseline) | {"commit": commit, "code": commit}
    return measure_command(inputs, args.work_dir / f"{name}_real" / variant, *VARIANTS[variant])


def publish(results: dict[str, Any]) -> None:
    precision_rows = []
    edit_rows = []
    for name in (name for name in REAL_SETS if f"{name}/default" in results):
        default = results[f"{name}/default"]
        variants = [results.get(f"{name}/{variant}") for variant in COLUMNS]
        for kind in (kind for kind in (LOOSE_BOX, MISSING) if default["kinds"][kind]["count"] >= MIN_PUBLISHED_COUNT):
            cells = [f"{result['kinds'][kind]['average_precision']:.2f}" if result else "" for result in variants]
            precision_rows.append(
                [TITLES[name], kind, "{count} ({base_rate:.0%})".format(**default["kinds"][kind]), *cells]
            )
        edit_rows.append([TITLES[name], _format_edits(default)])
    record.publish("real_errors", [["Set", "Error", "Count (base rate)", *COLUMNS.values()], *precision_rows])
    record.publish("real_edits", [["Set", "`clean`"], *edit_rows])


def _format_edits(result: dict[str, Any]) -> str:
    applied_count, harmful_count = (sum(result[key].values()) for key in ("applied", "harmful"))
    return f"{result['removed']:.1%} removed; {harmful_count} of {applied_count} edits harmful"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_trial_arguments(parser, REAL_SETS)
    parser.add_argument("--variants", nargs="+", choices=[*COLUMNS, "baseline"], default=[*VARIANTS, "cleanlab"])
    parser.add_argument("--baseline", type=Path, help="for the variant baseline, a checkout of commit 4503391")
    args = parser.parse_args()
    if "baseline" in args.variants and not args.baseline:
        parser.error("the variant baseline needs --baseline")
    for name in args.names:
        for variant in args.variants:
            record.update("real_errors", f"{name}/{variant}", measure(name, variant, args))
    publish(record.load("real_errors") or {})


if __name__ == "__main__":
    main()
