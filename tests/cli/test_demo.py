import re
import sys
from pathlib import Path

import pytest
from helpers import run_python
from PIL import Image

from noisy_det.cli import main

COMMAND = Path(sys.executable).parent / "noisy-det"


@pytest.mark.slow
def test_demo_prints_scores_and_review_page(tmp_path):
    options = ["train_cfg.max_epochs=1", "train_cfg.val_interval=1", "train_dataloader.dataset.indices=16"]
    stdout = run_python(COMMAND, "demo", "--cfg-options", *options, "val_dataloader.dataset.indices=8", cwd=tmp_path)
    assert re.search(r"without correction( +\d+\.\d){2}\n +with correction( +\d+\.\d){2}\n", stdout)
    assert Image.open(tmp_path / re.search(r"\S+\.png", stdout)[0]).width > 1000
    assert "Annotation review" in (tmp_path / stdout.split()[-1]).read_text()


def test_demo_rejects_file_as_output_directory(tmp_path):
    (tmp_path / "notes").write_text("text")
    with pytest.raises(SystemExit, match="Cannot create a directory in --out"):
        main(["demo", "--out", str(tmp_path / "notes")])
    assert (tmp_path / "notes").read_text() == "text"


def test_help_imports_no_framework():
    script = "import sys; sys.argv[0] = 'noisy-det'; import noisy_det.cli; print({'torch', 'numpy'} & set(sys.modules))"
    assert run_python("-c", script).strip() == "set()"
