import os
import re
import subprocess
import sys

import pytest
from helpers import ROOT, read_directory_tree


@pytest.mark.slow
def test_dry_run_executes_all_steps_and_stores_no_result(voc, vit_weights, tmp_path):
    results = read_directory_tree(ROOT / "docs/results")
    options = ["--dry-run", "--data-root", voc, "--work-dir", tmp_path, "--backbone", vit_weights]
    environment = os.environ | {"PYTHON": sys.executable}
    process = subprocess.run(
        [ROOT / "tools/benchmarks/gpu.sh", *options], env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-4000:]
    assert re.findall(r"^Step: (\w+)", process.stdout, re.MULTILINE) == ["tests", "pooling", "detector", "clean", "voc"]
    assert len(list(tmp_path.glob("dry_run/*/epoch_1.pth"))) == process.stdout.count("'mAP50'") == 5
    assert read_directory_tree(ROOT / "docs/results") == results
