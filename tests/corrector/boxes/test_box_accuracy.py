"""Accuracy on small sets of textured scenes, with errors of other shapes than the corrector's synthetic ones."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import box_iou

from noisy_det.audit.findings import LOOSE_BOX, MISSING, SPURIOUS, WRONG_CLASS, build_edits, list_findings
from noisy_det.corrector.boxes.pipeline import estimate_boxes
from noisy_det.data.records import ImageBoxes
from noisy_det.data.results.estimates import Estimates
from noisy_det.demo.review import RESOLUTION, PixelPatches
from noisy_det.noise import BoxNoise

pytestmark = pytest.mark.slow

SIDE = 144
TINTS = np.array([[70, -20, -20], [-20, 60, -10], [-20, -10, 70]])
DAMAGED_CLASS = 3
ERROR_RATE = 1 / 12


class Result(NamedTuple):
    truth: list
    given: list
    estimates: Estimates
    findings: list


def draw_texture(rng, grain):
    return np.array(Image.fromarray(rng.integers(50, 150, (grain, grain, 3), np.uint8)).resize((SIDE, SIDE)), float)


def draw_scene(rng, index):
    """Draw striped, tinted patches of varying contrast on smooth noise."""
    pixels = (draw_texture(rng, 8) + draw_texture(rng, 40)) / 2
    rows = []
    for cell in rng.choice(9, 5, replace=False):
        width, height = sides = rng.integers(20, 40, 2)
        left, top = 48 * np.array(divmod(cell, 3)) + rng.integers(2, 47 - sides)
        label = rng.integers(3)
        stripes = 1 + 0.5 * np.sin(np.arange(width) * rng.uniform(0.5, 2))[:, None]
        pixels[top : top + height, left : left + width] += rng.uniform(0.25, 1) * stripes * TINTS[label]
        rows.append((np.array([left, top, left + width, top + height]), label, False))
    return ImageBoxes.from_rows(str(index), (SIDE, SIDE), rows, pixels=pixels.clip(0, 255).astype(np.uint8))


def inject_errors(rng, image, index):
    rows = []
    for box, label in zip(image.boxes, image.labels, strict=True):
        kind = {0: LOOSE_BOX, 1: WRONG_CLASS, 2: SPURIOUS, 3: MISSING}.get(rng.integers(12))
        scales = np.tile(box[2:] - box[:2], 2)
        if kind == LOOSE_BOX:
            rows.append(((box + scales * [0, 0, 0.3, 0.35]).clip(0, SIDE), label, False))
        elif kind == WRONG_CLASS:
            rows.append((box, (label + 1) % 3, False))
        elif kind == SPURIOUS:
            rows += [(box, label, False), (box + scales * [0.5, 0.5, 0, 0], label, False)]
        elif kind != MISSING:
            rows.append((box, label, False))
    if index < 8:  # The first box is correct and has a second label: by convention in four images, then by mistake.
        second_label = DAMAGED_CLASS if index < 4 else (image.labels[0] + 1) % 3
        rows = [(*row, False) for row in zip(image.boxes, image.labels, strict=True)]
        rows.insert(1, (image.boxes[0], second_label, False))
    return ImageBoxes.from_rows(image.name, image.size, rows, pixels=image.pixels)


@pytest.fixture(scope="module")
def result():
    rng = np.random.default_rng(0)
    truth = [draw_scene(rng, index) for index in range(70)]
    given = [inject_errors(rng, image, index) for index, image in enumerate(truth)]
    estimates = estimate_boxes(given, PixelPatches(), resolution=RESOLUTION, steps=150)
    return Result(truth, given, estimates, list_findings(given, estimates, 0.85))


def count_errors(annotations, truth):
    iou = box_iou(torch.tensor(annotations.boxes), torch.tensor(truth.boxes)).numpy()
    is_match = (iou >= 0.7) & (annotations.labels[:, None] == truth.labels)
    return len(annotations.boxes) + len(truth.boxes) - 2 * is_match.any(0).sum()


def is_improvement(finding, result):
    """Deleting an object's only box removes an error too, but is not what a finding of a spurious box claims."""
    given = result.given[finding.image]
    truth = result.truth[finding.image]
    iou, best_rows = box_iou(torch.tensor(given.boxes), torch.tensor(truth.boxes)).max(0)
    is_repeated = (given.boxes == given.boxes[finding.row]).all(1).sum() > 1
    if finding.kind == SPURIOUS and finding.row in best_rows[iou > 0.5] and not is_repeated:
        return False
    edited = build_edits([given], [finding._replace(image=0, applied=True)])[0]
    return count_errors(edited, truth) < count_errors(given, truth)


@pytest.mark.parametrize(("low", "high", "tolerance"), [(0.85, 1.01, 0.1), (0.4, 0.85, 0.3), (0, 0.4, 0.1)])
def test_confidence_is_calibrated(result, low, high, tolerance):
    findings = [finding for finding in result.findings if low <= finding.confidence < high]
    precision = np.mean([is_improvement(finding, result) for finding in findings])
    assert precision == pytest.approx(np.mean([finding.confidence for finding in findings]), abs=tolerance)


@pytest.mark.parametrize("kind", [WRONG_CLASS, LOOSE_BOX, SPURIOUS, MISSING])
def test_most_top_findings_are_improvements(result, kind):
    findings = [finding for finding in result.findings if finding.kind == kind][:15]
    assert sum(is_improvement(finding, result) for finding in findings) >= 8


@pytest.mark.parametrize("kind", [WRONG_CLASS, LOOSE_BOX, SPURIOUS, MISSING])
def test_rate_is_within_half_of_true_rate(result, kind):
    assert result.estimates.rates()[kind] == pytest.approx(ERROR_RATE, rel=0.5)


def test_second_label_is_removed_unless_it_is_convention(result):
    for index, edit in enumerate(build_edits(result.given, result.findings)[:8]):
        true_label = result.truth[index].labels[0]
        expected = [true_label, DAMAGED_CLASS] if index < 4 else [true_label]
        assert edit.labels[np.isin(edit.source, (0, 1))].tolist() == expected


def test_many_spurious_boxes_are_counted_among_loose_ones():
    rng = np.random.default_rng(2)
    truth = [draw_scene(rng, index) for index in range(50)]
    edits = BoxNoise(box_noise=0.2, spurious=0.25).apply(truth, 3)
    given = [image.apply_edit(edit) for image, edit in zip(truth, edits, strict=True)]
    estimates = estimate_boxes(given, PixelPatches(), resolution=RESOLUTION, steps=150)
    is_spurious = np.concatenate([edit.source < 0 for edit in edits])
    assert estimates.rates()[SPURIOUS] == pytest.approx(is_spurious.mean(), abs=0.07)
    is_flagged = estimates.spurious > 0.5
    assert is_flagged[is_spurious].mean() > 0.5
    assert is_spurious[is_flagged].mean() == pytest.approx(estimates.spurious[is_flagged].mean(), abs=0.1)
