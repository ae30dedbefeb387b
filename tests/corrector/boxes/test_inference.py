import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from counting import Counting
from mask_fixtures import write_masked_scenes, write_noisy_copy

from noisy_det.audit.findings import list_findings
from noisy_det.corrector.boxes.config import BoxConfig
from noisy_det.corrector.boxes.networks import inference
from noisy_det.corrector.boxes.networks.config import FeatureConfig
from noisy_det.corrector.boxes.pipeline import fit_box_corrector
from noisy_det.data import load
from noisy_det.demo.review import RESOLUTION

pytestmark = pytest.mark.slow

IMAGE_CELLS = 144
BATCH_SIZE = 5


def run_corrector(images, backbone, **settings):
    config = BoxConfig(features=FeatureConfig(**settings))
    return fit_box_corrector(images, backbone, resolution=RESOLUTION, steps=50, config=config)[1]


def list_applied_edits(images, estimates, threshold):
    findings = list_findings(images, estimates, threshold)
    return {(finding.kind, images[finding.image].name, finding.row) for finding in findings if finding.applied}


class ExtractionLog:
    """The indices of the extracted images, and the most images in memory. The pass is interrupted at ``limit``."""

    def __init__(self):
        self.indices = []
        self.peak_image_count = 0
        self.limit = None


@pytest.fixture
def log(monkeypatch):
    log = ExtractionLog()
    extract = inference.extract_batch_features

    def extract_and_log(models, pyramid, batch):
        if len(log.indices) == log.limit:
            raise KeyboardInterrupt
        log.indices += batch.indices
        log.peak_image_count = max(log.peak_image_count, len(pyramid._tiles))
        return extract(models, pyramid, batch)

    monkeypatch.setattr(inference, "extract_batch_features", extract_and_log)
    monkeypatch.setattr("noisy_det.features.pyramid.CPU_BATCH_CELLS", BATCH_SIZE * IMAGE_CELLS)
    return log


def test_images_outside_training_subset_are_streamed(noisy_scenes, log):
    path, _, edits = noisy_scenes
    images = load(path).images[:100]
    backbone = Counting()
    estimates = run_corrector(images, backbone, max_training_cells=40 * IMAGE_CELLS)
    assert backbone.image_count == len(images) + 39  # The training images are also embedded to find duplicates.
    assert log.peak_image_count <= 40 + BATCH_SIZE
    is_spurious = np.concatenate([edit.source < 0 for edit in edits[:100]])
    assert np.median(estimates.spurious[is_spurious]) > np.quantile(estimates.spurious[~is_spurious], 0.95)


def test_chunks_score_every_image_and_keep_trusted_annotations(noisy_scenes, monkeypatch):
    path, _, edits = noisy_scenes
    images = load(path).images
    is_spurious = np.concatenate([edit.source < 0 for edit in edits])
    trusted = np.arange(len(is_spurious)) % 10 == 0
    chunk_sizes = []
    assemble = inference.assemble_dataset_features

    def assemble_and_log(*args):
        features, folds = assemble(*args)
        chunk_sizes.append(len(features.annotations.image))
        return features, folds

    monkeypatch.setattr(inference, "assemble_dataset_features", assemble_and_log)
    config = BoxConfig(features=FeatureConfig(max_chunk_annotations=len(trusted) // 3))
    _, estimates = fit_box_corrector(
        images, Counting(), trusted=trusted, resolution=RESOLUTION, steps=50, config=config
    )
    assert max(chunk_sizes) < len(trusted) / 2
    assert sum(chunk_sizes) == estimates.judged.sum() > 0.95 * len(trusted)
    assert not (estimates.spurious + estimates.loose + estimates.wrong_class)[trusted].any()
    assert np.median(estimates.spurious[is_spurious]) > np.quantile(estimates.spurious[~is_spurious], 0.95)
    assert (np.diff(estimates.found_image) >= 0).all()


def test_cache_resumes_pass_and_serves_extended_dataset(noisy_scenes, tmp_path, log):
    images = load(noisy_scenes[0]).images[:62]
    log.limit = 25
    with pytest.raises(KeyboardInterrupt):
        run_corrector(images[:60], Counting(tmp_path))
    log.limit = None
    backbone = Counting(tmp_path)
    resumed = run_corrector(images[:60], backbone)
    assert log.indices == list(range(60))
    assert not backbone.image_count
    assert resumed.to_bytes() == run_corrector(images[:60], Counting()).to_bytes()

    log.indices.clear()
    extended = images[60:] + images[:60]
    new_edits = list_applied_edits(extended, run_corrector(extended, Counting(tmp_path)), 0.7)
    assert log.indices == [0, 1]
    old_edits = list_applied_edits(images[:60], resumed, 0.85)
    assert len(old_edits) > 20
    assert len(old_edits - new_edits) <= 0.1 * len(old_edits)


SCRIPT = """
import sys
from pathlib import Path
sys.argv[0] = "noisy-det"
from functools import partial
from mask_fixtures import ColourSegmenter
from noisy_det import cli
from noisy_det.api import finding, inputs
from noisy_det.corrector import detection
from noisy_det.demo.review import PixelPatches
inputs.load_backbone = lambda *_: PixelPatches()
detection.load_segmenter = lambda *_: ColourSegmenter()
finding.fit_detection_model = partial(finding.fit_detection_model, steps=100)
cli.main()
"""


def test_findings_are_equal_with_one_and_two_ranks(tmp_path, monkeypatch):
    write_noisy_copy(write_masked_scenes(tmp_path / "set", 24), mask_noise=0.25, label_noise=0.1)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    (script := tmp_path / "command.py").write_text(SCRIPT)
    flags = [script, "clean", tmp_path / "set" / "noisy.json", "--no-model", "--resolution", "168", "--out"]
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", "2"]
    printed = [
        subprocess.run([sys.executable, *launch, *flags, tmp_path / out], check=True, capture_output=True).stdout
        for launch, out in (([], "one"), (torchrun, "two"))
    ]
    one, two = ((tmp_path / out / "findings.csv").read_text("utf-8") for out in ("one", "two"))
    assert one == two and "loose mask" in one and "wrong class" in one and printed[1].count(b"Review page") == 1
