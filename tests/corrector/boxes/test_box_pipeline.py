from dataclasses import replace

import numpy as np
import pytest
import torch
from counting import Counting, OperatorCounter
from torchvision.ops import box_iou

from noisy_det.audit.findings import KINDS, MISSING, WRONG_CLASS, build_edits, list_findings
from noisy_det.corrector.boxes.config import BoxConfig
from noisy_det.corrector.boxes.embeddings import embed_boxes
from noisy_det.corrector.boxes.networks.config import FeatureConfig, ProposalConfig, SimilarityConfig
from noisy_det.corrector.boxes.pipeline import BoxCorrector, estimate_boxes, fit_box_corrector
from noisy_det.corrector.serialization import serialize
from noisy_det.corrector.structures import Boxes
from noisy_det.data import load
from noisy_det.data.records import ImageBoxes, concatenate_annotations
from noisy_det.data.results.estimates import Estimates
from noisy_det.demo.review import RESOLUTION, PixelPatches
from noisy_det.noise import BoxNoise
from noisy_det.utils.errors import UsageError

TRAINING_COUNT = 60
# The same calls, when each image had a separate pass.
UNBATCHED_OPERATORS_PER_IMAGE = 3069
UNBATCHED_SYNCS_PER_IMAGE = 125


def run_corrector(images, steps=70):
    return estimate_boxes(images, PixelPatches(), resolution=RESOLUTION, steps=steps)


def count_errors(edited, truth):
    """Count the true objects without a correct annotation, and the annotations without an object."""
    count = 0
    for edit, image in zip(edited, truth, strict=True):
        is_match = box_iou(torch.tensor(edit.boxes), torch.tensor(image.boxes)).numpy() > 0.6
        is_match &= edit.labels[:, None] == image.labels
        count += (~is_match.any(0)).sum() + (~is_match.any(1)).sum()
    return count


@pytest.fixture(scope="module")
def noisy_images(noisy_scenes):
    return load(noisy_scenes[0]).images


@pytest.fixture(scope="module")
def corrector(noisy_images):
    return fit_box_corrector(noisy_images[:TRAINING_COUNT], PixelPatches(), resolution=RESOLUTION, steps=70)[0]


def test_loaded_corrector_predicts_identically_without_training(corrector, noisy_images, tmp_path, monkeypatch):
    corrector.save(tmp_path / "corrector.safetensors")
    monkeypatch.delattr(torch.Tensor, "backward")
    loaded = BoxCorrector.load(tmp_path / "corrector.safetensors")
    images = noisy_images[-8:]
    random_state = torch.get_rng_state()
    assert loaded.config == corrector.config
    assert loaded.predict(images, PixelPatches()).to_bytes() == corrector.predict(images, PixelPatches()).to_bytes()
    assert torch.equal(random_state, torch.get_rng_state())


def test_corrector_removes_errors_from_new_images(corrector, noisy_images, noisy_scenes):
    images = noisy_images[-40:]
    truth = noisy_scenes[1].images[-40:]
    edited = build_edits(images, list_findings(images, corrector.predict(images, PixelPatches()), 0.5))
    assert count_errors(edited, truth) < count_errors(images, truth) / 2


def test_prediction_for_one_image_equals_its_rows_in_batch(corrector, noisy_images):
    single = corrector.predict(noisy_images[-4:-3], PixelPatches())
    batch = corrector.predict(noisy_images[-4:], PixelPatches())
    assert single.judged.any()
    for name in ("boxes", "better_box", "spurious", "wrong_class"):
        np.testing.assert_allclose(getattr(single, name), getattr(batch, name)[: len(single.judged)], atol=1e-3)


@pytest.mark.parametrize("rows", [[], [((3, 3, 20, 20), 99, False)]], ids=["no annotations", "unknown class"])
def test_prediction_finds_objects_without_usable_annotations(corrector, noisy_scenes, rows):
    image = ImageBoxes.from_rows("new", (96, 96), rows, file=noisy_scenes[1].images[-1].file)
    estimates = corrector.predict([image], PixelPatches())
    assert not estimates.judged.any()
    assert estimates.found_probability.max() > 0.5


def test_scoring_pass_is_batched(corrector, noisy_images):
    with OperatorCounter() as counter:
        corrector.predict(noisy_images, PixelPatches())
    assert counter.operator_count / len(noisy_images) < UNBATCHED_OPERATORS_PER_IMAGE / 10
    assert counter.sync_count / len(noisy_images) < UNBATCHED_SYNCS_PER_IMAGE / 10


def test_corrector_rejects_other_backbone(corrector, noisy_images):
    with pytest.raises(UsageError, match="needs the backbone"):
        corrector.predict(noisy_images[:1], Counting())


@pytest.mark.parametrize(("version", "length", "message"), [(2, None, "newer"), (1, 100, "box corrector")])
def test_load_rejects_newer_and_truncated_files(corrector, tmp_path, version, length, message):
    (tmp_path / "file").write_bytes(serialize(corrector, version)[:length])
    with pytest.raises(UsageError, match=message):
        BoxCorrector.load(tmp_path / "file")


def test_box_embeddings_follow_input_order_and_class(noisy_scenes):
    images = noisy_scenes[1].images[:20]
    boxes = Boxes(*(torch.as_tensor(column).flip(0) for column in concatenate_annotations(images)))
    embeddings = embed_boxes(images, PixelPatches(), boxes, resolution=RESOLUTION)
    nearest = (embeddings @ embeddings.T).fill_diagonal_(-9).argmax(1)
    assert (boxes.labels[nearest] == boxes.labels).float().mean() > 0.5


@pytest.mark.slow
def test_every_kind_of_correction_removes_errors(noisy_images, noisy_scenes):
    random_state = torch.get_rng_state()
    estimates = run_corrector(noisy_images)
    assert torch.equal(random_state, torch.get_rng_state())
    error_counts = [
        count_errors(
            build_edits(noisy_images, list_findings(noisy_images, estimates, 0.5, KINDS[:count])),
            noisy_scenes[1].images,
        )
        for count in range(5)
    ]
    assert (np.diff(error_counts) < 0).all(), error_counts
    assert error_counts[-1] < error_counts[0] / 2
    assert estimates.rates()[WRONG_CLASS] == pytest.approx(0.2, abs=0.06)
    assert (estimates.boxes[:, 2:] > estimates.boxes[:, :2]).all()
    assert 0 <= estimates.boxes.min() <= estimates.boxes.max() <= 96


@pytest.mark.slow
def test_clean_tiny_and_ignored_annotations_are_unchanged(noisy_scenes):
    images = list(noisy_scenes[1].images)
    rows = [((3, 3, 5, 5), 0, False), ((9, 9, 60, 60), 1, True)]
    images[0] = ImageBoxes.from_rows("a", (96, 96), rows, file=images[0].file)
    estimates = run_corrector(images)
    assert estimates.judged.tolist()[:3] == [False, False, True]
    applied_count = sum(finding.applied for finding in list_findings(images, estimates, 0.5) if finding.image)
    assert applied_count <= 0.02 * len(estimates.judged)


@pytest.mark.slow
def test_rare_class_keeps_its_labels(noisy_scenes):
    with_rare_class = [image.name for image in noisy_scenes[1].images if (image.labels == 0).any()]
    truth = [
        image._replace(labels=np.where(image.labels > 2, 1, image.labels))
        for image in noisy_scenes[1].images
        if image.name not in with_rare_class[12:]
    ]
    images = [
        image._replace(labels=edit.labels) for image, edit in zip(truth, BoxNoise(0.1).apply(truth, 3), strict=True)
    ]
    edited = build_edits(images, list_findings(images, run_corrector(images), 0.5, [WRONG_CLASS]))
    is_rare = np.concatenate([image.labels for image in truth]) == 0
    assert is_rare.mean() < 0.06
    assert (np.concatenate([edit.labels for edit in edited])[is_rare] == 0).mean() >= 0.85


@pytest.mark.parametrize("image_count", [18, 60])
def test_undertrained_networks_change_nothing(noisy_scenes, caplog, image_count):
    images = noisy_scenes[1].images[:image_count]
    assert not list_findings(images, run_corrector(images, steps=5), 0.5)
    assert "skill" in caplog.text


def test_noise_images_are_not_judged(caplog):
    rng = np.random.default_rng(0)
    images = []
    for _ in range(60):
        sides = np.exp(rng.uniform(2, 4.3, (3, 2)))
        corners = rng.random((3, 2)) * (96 - sides)
        rows = [(box, rng.integers(3), False) for box in np.hstack([corners, corners + sides])]
        images.append(ImageBoxes.from_rows("a", (96, 96), rows, pixels=rng.integers(0, 256, (96, 96, 3), np.uint8)))
    estimates = run_corrector(images, steps=30)
    assert not estimates.judged.any()
    assert set(estimates.rates().values()) == {None}
    assert "Judged nothing" in caplog.text


@pytest.mark.slow
def test_estimates_are_deterministic_and_serializable(noisy_scenes):
    first, second = (run_corrector(noisy_scenes[1].images[:40], steps=40) for _ in range(2))
    assert first.judged.all()
    assert first.to_bytes() == second.to_bytes() == Estimates.from_bytes(first.to_bytes()).to_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["one class", "all labels wrong", "mostly empty", "degenerate boxes"])
def test_degenerate_datasets_give_valid_estimates(noisy_scenes, case):
    images = list(noisy_scenes[1].images)
    if case == "one class":
        images = [image._replace(labels=image.labels * 0 + 3) for image in images]
    elif case == "all labels wrong":
        edits = BoxNoise(1).apply(images, 6)
        images = [image._replace(labels=edit.labels) for image, edit in zip(images, edits, strict=True)]
    elif case == "mostly empty":
        images += [ImageBoxes.from_rows("empty", (96, 96), [], file=images[0].file)] * 24
    else:
        boxes = [(0, 0, 96, 96), (-20, -5, 30, 200), (0, 50, 96, 51), (95, 0, 96, 96), (40, 40, 20, 20)]
        rows = [(box, 0, False) for box in (*boxes, (200, 200, 240, 240))]
        images[:8] = [ImageBoxes.from_rows("degenerate", (96, 96), rows, file=images[0].file)] * 8
    estimates = run_corrector(images[:16] + images[-40:], steps=40)
    assert estimates.judged.any()
    assert all(
        np.isfinite(column).all()
        for name, column in vars(estimates).items()
        if "mask" not in name and name not in ("report", "consensus")
    )
    for boxes in (estimates.boxes[estimates.judged], estimates.found_boxes):
        assert (boxes[:, 2:] > boxes[:, :2]).all()
        assert 0 <= boxes.min(initial=0) <= boxes.max(initial=0) <= 96


def test_boxes_that_fit_no_tile_are_not_judged(caplog):
    pixels = np.zeros((20, 1800, 3), np.uint8)
    image = ImageBoxes.from_rows("a", (1800, 20), [((0, 8, 1800, 9), 0, False)], pixels=pixels)
    assert not run_corrector([image] * 16).judged.any()
    assert "Judged nothing" in caplog.text


def test_missing_rate_is_unknown_without_candidates(noisy_scenes):
    features = FeatureConfig(proposal=ProposalConfig(min_mass=1e9), similarity=SimilarityConfig(min_similarity=1e9))
    config = replace(BoxConfig(), features=features)
    _, estimates = fit_box_corrector(
        noisy_scenes[1].images[:24], PixelPatches(), resolution=RESOLUTION, steps=40, config=config
    )
    assert estimates.judged.all()
    assert estimates.rates()[MISSING] is None
