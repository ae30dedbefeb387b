import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from mask_fixtures import create_ring_region, write_layout

from noisy_det.corrector.masks.candidates import EncodedImage
from noisy_det.corrector.masks.config import CandidateConfig
from noisy_det.data import load
from noisy_det.data.masks.encoding import INSTALL_HINT
from noisy_det.data.records import ImageBoxes
from noisy_det.features import segmenter
from noisy_det.features.segmenter import HUB_NAME, WEIGHTS_FILE, SamConfig, SamSegmenter, load_segmenter
from noisy_det.utils.errors import UsageError

SIZE = (200, 100)


@pytest.fixture
def images(tmp_path):
    return load(write_layout("coco polygons", tmp_path)).images


@pytest.fixture(scope="module")
def weights():
    """Fetch the published weights in a process without the offline settings of ``conftest.py``."""
    environment = {name: value for name, value in os.environ.items() if name not in ("HF_HUB_OFFLINE", "HF_HUB_CACHE")}
    code = f"import huggingface_hub as hub; print(hub.hf_hub_download('{HUB_NAME}', '{WEIGHTS_FILE}'))"
    result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    if result.returncode:
        pytest.skip("the Hugging Face hub cannot be reached")
    return Path(result.stdout.splitlines()[-1])


def test_published_weights_segment_large_and_small_objects(weights):
    large = create_ring_region(20, 20).crop_to((0, 0, 85, 100))
    small = create_ring_region(0, 0).crop_to((72, 42, 82, 52))._replace(left=160, top=30)
    pixels = np.full((*SIZE[::-1], 3), 70, np.uint8)
    pixels[large.read_window((0, 0, *SIZE)) | small.read_window((0, 0, *SIZE))] = 230, 90, 60
    sam = SamSegmenter(weights, "cpu")
    image = EncodedImage(sam, sam.encode_image(pixels, SIZE), SIZE, pixels, CandidateConfig(), logit_offset=0)
    assert image.segment_box(np.add(small.box, (-1.0, -1, 1, 1))).compute_iou(small) > 0.8
    predicted = image.segment_box(np.add(large.box, (-3.0, 2, 4, 0)))
    assert predicted.count_intersection(large) > 0.95 * large.area
    assert predicted.matches_box(large.box)


def test_identity_depends_on_config_and_implementation_version(weights, monkeypatch):
    identities = {SamSegmenter(weights, "cpu", config).identity for config in (None, SamConfig(context_cells=4))}
    monkeypatch.setattr(segmenter, "IMPLEMENTATION_VERSION", -1)
    assert len(identities | {SamSegmenter(weights, "cpu").identity}) == 3


def test_load_segmenter_skips_download_when_not_needed(images, monkeypatch, caplog):
    monkeypatch.setattr(segmenter, "_download_weights", pytest.fail)
    assert load_segmenter([ImageBoxes.from_rows("a", (9, 9), [((0, 0, 4, 4), 0, False)])]) is None
    assert load_segmenter(images, "none") is None
    assert not caplog.text


def test_load_segmenter_warns_without_masks_extra(images, monkeypatch, caplog):
    monkeypatch.setattr(segmenter, "_download_weights", pytest.fail)
    monkeypatch.setattr(segmenter, "has_masks_extra", lambda: False)
    assert load_segmenter(images) is None
    assert len(caplog.records) == 1
    assert INSTALL_HINT in caplog.text


def test_load_segmenter_warns_when_download_fails(images, monkeypatch, caplog):
    def raise_network_error(*args):
        raise OSError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *args: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_network_error)
    assert load_segmenter(images) is None
    assert "did not download" in caplog.text


def test_load_segmenter_rejects_other_files(images, tmp_path):
    with pytest.raises(UsageError, match=r"is not the model\.safetensors"):
        load_segmenter(images, tmp_path / "set.json")
