"""Run the test that kills runs and resumes them, with more kills than the suite has, and store the outcome."""

import argparse
import os
import subprocess
import sys

import record

JOBS = {"clean": "`clean`, with its cache and its model", "detection": "The paper's method", "plc": "P-LC"}
TEST = "tests/test_kills.py::test_resume_after_kill_matches_uninterrupted_run"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[*JOBS], help=f"out of {', '.join(JOBS)}")
    parser.add_argument("--kills", type=int, default=20)
    args = parser.parse_args()
    for job in args.jobs:
        command = [sys.executable, "-m", "pytest", "-q", f"{TEST}[{job}]"]
        environment = {"KILLS": str(args.kills)}
        run = subprocess.run(command, cwd=record.ROOT, env=os.environ | environment, capture_output=True, text=True)
        print(run.stdout)
        result = record.describe_origin() | {
            "kills": args.kills,
            "passed": not run.returncode and "1 passed" in run.stdout,
        }
        record.save("kills", (record.load("kills") or {}) | {job: result})
    stored = record.load("kills") or {}
    rows = [[JOBS[job], str(result["kills"]), "Yes" if result["passed"] else "No"] for job, result in stored.items()]
    record.publish("kills", [["Run", "Kills", "All resumed exactly"], *rows])


if __name__ == "__main__":
    main()
