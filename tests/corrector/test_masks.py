from dataclasses import replace

import numpy as np
import pytest
import torch
from mask_fixtures import ColourSegmenter, write_masked_scenes, write_noisy_copy

from noisy_det.audit.findings import build_edits, list_findings
from noisy_det.corrector.masks.agreement import AgreementModel, ObjectTable
from noisy_det.corrector.masks.config import MaskConfig
from noisy_det.corrector.masks.mask_ops import compute_mask_boxes
from noisy_det.corrector.masks.pipeline import MaskContext, estimate_masks, fit_mask_model
from noisy_det.data.results.estimates import Estimates

THRESHOLD = 0.85
ERROR_RATE = 0.25


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    return write_masked_scenes(tmp_path_factory.mktemp("masked"), 28)


@pytest.fixture(scope="module")
def noisy_images(truth):
    return write_noisy_copy(truth, mask_noise=ERROR_RATE)[0].images


@pytest.fixture(scope="module")
def fit_result(noisy_images):
    return fit_mask_model(create_context(noisy_images))


def create_context(images):
    return MaskContext(images, Estimates.unjudged(images), ColourSegmenter())


def list_applied(images, estimates):
    return sorted(finding[:3] for finding in list_findings(images, estimates, THRESHOLD) if finding.applied)


def correct_images(images, estimates):
    edits = build_edits(images, list_findings(images, estimates, THRESHOLD))
    return [image.apply_edit(edit) for image, edit in zip(images, edits, strict=True)]


def compute_ious(true_images, images):
    pairs = zip(true_images, images, strict=True)
    return np.array(
        [
            mask.compute_iou(true.decode_masks()[row])
            for true, image in pairs
            for row, mask in image.decode_masks().items()
        ]
    )


def assert_recovery(true_images, images, estimates):
    before = compute_ious(true_images, images)
    after = compute_ious(true_images, correct_images(images, estimates))
    assert (after[before == 1] == 1).all()
    assert (after - before).sum() > 0.6 * (1 - before).sum()


def test_damaged_masks_are_corrected_and_correct_ones_kept(truth, noisy_images, fit_result):
    _, estimates = fit_result
    assert_recovery(truth.images, noisy_images, Estimates.from_bytes(estimates.to_bytes()))


def test_error_rate_and_agreement_are_estimated(fit_result):
    _, estimates = fit_result
    assert estimates.rates()["loose mask"] == pytest.approx(ERROR_RATE, abs=0.07)
    assert estimates.agreement(slice(None)) > 0.9


def test_box_follows_new_mask(noisy_images, fit_result):
    pairs = zip(noisy_images, correct_images(noisy_images, fit_result[1]), strict=True)
    changed = [(new, row) for old, new in pairs for row in new.masks if new.masks[row] != old.masks[row]]
    assert changed
    assert all(image.decode_masks()[row].box == tuple(image.boxes[row]) for image, row in changed)


def test_saved_model_corrects_new_images(fit_result, tmp_path):
    torch.save(fit_result[0], tmp_path / "model.pt")
    model = torch.load(tmp_path / "model.pt", weights_only=False)
    new_truth = write_masked_scenes(tmp_path, 12, seed=1)
    images = write_noisy_copy(new_truth, mask_noise=ERROR_RATE)[0].images
    assert_recovery(new_truth.images, images, model.predict(create_context(images)))


def test_model_accepts_image_without_masks(truth, fit_result):
    images = [truth.images[0]._replace(masks={}, masked=[])]
    assert not fit_result[0].predict(create_context(images)).has_masks


def test_inaccurate_segmenter_changes_nothing(truth):
    class ShiftedSegmenter(ColourSegmenter):
        identity = "shifted"

        def encode_image(self, pixels, size):
            shift = np.random.default_rng(pixels.sum()).integers(-9, 10, 2)
            return super().encode_image(np.roll(pixels, shift, (0, 1)), size)

    estimates = estimate_masks(truth.images, Estimates.unjudged(truth.images), ShiftedSegmenter())
    assert estimates.agreement(slice(None)) < 0.7
    assert not list_applied(truth.images, estimates)


def test_loose_box_swapped_masks_and_missing_object_are_corrected(truth):
    loose, swapped, incomplete, amodal, *others = truth.images
    loose_boxes = loose.boxes.copy()
    loose_boxes[0] += 5, 5, 6, 4
    amodal_boxes = amodal.boxes.copy()
    amodal_boxes[0] = *amodal.boxes[:2, :2].min(0), *amodal.boxes[:2, 2:].max(0)  # It extends behind a neighbour.
    first_row = {name: getattr(incomplete, name)[:1] for name in ("boxes", "labels", "is_ignored")}
    images = [
        loose._replace(boxes=loose_boxes),
        swapped._replace(masks={**swapped.masks, 0: swapped.masks[1], 1: swapped.masks[0]}),
        incomplete._replace(**first_row, masked=[0], masks={0: incomplete.masks[0]}),
        amodal._replace(boxes=amodal_boxes),
        *others,
    ]
    box_estimates = replace(
        Estimates.unjudged(images),
        found_image=np.array([2, 2]),
        found_boxes=np.float32(incomplete.boxes[[1, 0]] + 2),  # The second one is annotated already.
        found_labels=incomplete.labels[:2],
        found_probability=np.float32([0.99, 0.99]),
        found_similarity=np.float32([0.99, 0.99]),
    )
    estimates = estimate_masks(images, box_estimates, ColourSegmenter())
    expected_edits = [("loose box", 0, 0), ("loose mask", 1, 0), ("loose mask", 1, 1), ("missing", 2, -1)]
    assert list_applied(images, estimates) == expected_edits
    for image, expected in zip(correct_images(images, estimates)[:3], truth.images, strict=False):
        assert (image.boxes[:2] == expected.boxes[:2]).all()
        assert all(image.masks[row] == expected.masks[row] for row in (0, 1))


def test_refined_box_is_a_prompt_but_no_edit_without_a_mask(truth):
    prompts = []

    class RecordingSegmenter(ColourSegmenter):
        identity = "recording"

        def encode_image(self, pixels, size):
            predict = super().encode_image(pixels, size)
            return lambda boxes, window: prompts.extend(boxes.tolist()) or predict(boxes, window)

    images = truth.images[:18]
    refined_box = (images[0].boxes[0] + (5.5, 5.5, 0, 0)).tolist()
    box_estimates = Estimates.unjudged(images)
    box_estimates.boxes[0] = refined_box
    box_estimates.better_box[0] = 0.9
    assert not list_applied(images, estimate_masks(images, box_estimates, RecordingSegmenter()))
    assert refined_box in prompts


def test_interrupted_pass_resumes_with_equal_results(noisy_images, fit_result):
    class CountingSegmenter(ColourSegmenter):
        identity = "counting"

        def __init__(self):
            self.image_count = 0

        def encode_images(self, images, sizes):
            self.image_count += len(images)
            return super().encode_images(images, sizes)

    def interrupt_scoring(items, step):
        yield from items[:20] if step == "Scoring masks" else items
        if step == "Scoring masks":
            raise KeyboardInterrupt

    context = replace(create_context(noisy_images), segmenter=CountingSegmenter())
    with pytest.raises(KeyboardInterrupt):
        fit_mask_model(replace(context, track=interrupt_scoring))
    context.segmenter.image_count = 0
    model, estimates = fit_mask_model(context)
    assert context.segmenter.image_count == len(noisy_images) - 20
    assert list_findings(noisy_images, estimates, THRESHOLD) == list_findings(noisy_images, fit_result[1], THRESHOLD)

    first, second, *others = noisy_images
    edited = [first._replace(masks={**first.masks, 0: second.masks[0]}), second, *others]
    context.estimates.better_box[-1] = 0.9
    context.segmenter.image_count = 0
    model.predict(replace(context, images=edited))
    assert context.segmenter.image_count == 2


def test_too_few_masks_are_not_scored(truth, caplog):
    images = truth.images[:5]
    assert not estimate_masks(images, Estimates.unjudged(images), ColourSegmenter()).has_masks
    assert "No mask is scored" in caplog.text


def test_agreement_model_separates_classes_and_accepts_unseen_one():
    labels = torch.arange(200) % 2
    objects = ObjectTable(torch.arange(200), labels, torch.zeros(200))
    model = AgreementModel.fit(objects, torch.where(labels == 0, 0.9, 0.3), torch.ones(200), MaskConfig())
    queries = ObjectTable(torch.zeros(3, dtype=torch.long), torch.tensor([0, 1, 7]), torch.zeros(3))
    assert model.predict_iou(queries).tolist() == pytest.approx([0.9, 0.3, 0.6], abs=0.05)
    assert model.predict_exceedance(queries, torch.full((3,), 0.5)).tolist() == pytest.approx([1, 0, 1], abs=0.05)


def test_mask_boxes_have_exclusive_ends_and_allow_empty_masks():
    masks = torch.zeros(2, 6, 8, dtype=torch.bool)
    masks[0, 1:3, 2:7] = True
    assert compute_mask_boxes(masks).tolist() == [[2, 1, 7, 3], [0, 0, 0, 0]]
