"""The manual's generated parts, its navigation, and its notebook examples."""

import re
import runpy
from pathlib import Path

import pytest
import yaml
from reviews import build_yolo_dataset, read_table, write_audit

import noisy_det

ROOT = Path(__file__).parents[1]
# The notebook then needs no download, and trains for seconds.
FAST_CORRECTOR = """
import functools
from noisy_det.api import finding, inputs
from noisy_det.demo import example
from noisy_det.demo.review import PixelPatches

example.SPLIT_SIZES.update(train=40, val=12)
inputs.load_backbone = lambda *_: PixelPatches()
finding.fit_detection_model = functools.partial(finding.fit_detection_model, steps=25)
"""


def read_text(name):
    return (ROOT / name).read_text("utf-8")


def test_command_reference_is_current():
    reference = runpy.run_path(str(ROOT / "tools/write_cli_reference.py"))["render_reference"]()
    assert read_text("docs/cli.md") == reference, "Run python tools/write_cli_reference.py"


def test_signature_page_lists_public_names():
    assert set(re.findall(r"::: noisy_det\.(\w+)", read_text("docs/signatures.md"))) == set(noisy_det.__all__)


def test_navigation_lists_all_pages():
    navigation = str(yaml.safe_load(read_text("mkdocs.yml"))["nav"])
    assert set(re.findall(r"docs/([\w-]+\.md)", navigation)) >= {path.name for path in ROOT.glob("docs/*.md")}


def test_notebook_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_audit(build_yolo_dataset(tmp_path / "in"), "cleaned")
    exec("".join(re.findall(r"```python\n(.*?)```", read_text("docs/notebook.md"), re.DOTALL)), {})
    decisions = [row["decision"] for row in read_table(tmp_path / "cleaned/findings.csv")]
    assert decisions == ["rejected", "", "", "accepted", ""]


@pytest.mark.slow
def test_example_notebook_runs(tmp_path, monkeypatch):
    nbclient = pytest.importorskip("nbclient")
    nbformat = pytest.importorskip("nbformat")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    notebook = nbformat.read(ROOT / "examples/review_audit.ipynb", as_version=4)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(FAST_CORRECTOR))
    nbclient.execute(notebook, cwd=tmp_path)

    assert "<img" in nbformat.writes(notebook)
    (audit_directory,) = tmp_path.glob("*/cleaned")
    assert noisy_det.open_audit(audit_directory).summary()["review"]["accepted"] > 0
