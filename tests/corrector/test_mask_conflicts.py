from dataclasses import replace

import numpy as np
import pytest

from noisy_det.corrector.masks.config import MaskConfig
from noisy_det.corrector.masks.conflicts import resolve_conflicts
from noisy_det.data.masks.encoding import Region
from noisy_det.data.records import ImageBoxes
from noisy_det.data.results.estimates import Estimates

SIZE = (100, 10)
GIVEN_LEFTS = (0, 20)


def encode_square(left):
    return Region(np.ones((10, 10), bool), left, 0).encode_rle(SIZE)


def resolve_squares(replacements=(), missing=()):
    """Return the confidences after resolving (left, confidence) pairs: one for each first row, and missing objects."""
    image = ImageBoxes.from_rows("a", SIZE, [((left, 0, left + 10, 10), 0, False) for left in GIVEN_LEFTS])
    images = [image._replace(masks=dict(enumerate(map(encode_square, GIVEN_LEFTS))))]
    estimates = replace(
        Estimates.unjudged(images),
        found_image=np.zeros(len(missing), int),
        found_masks=np.fromiter((encode_square(left) for left, _ in missing), object),
        found_probability=np.array([confidence for _, confidence in missing]),
        found_fit=np.ones(len(missing)),
    )
    for row, (left, confidence) in enumerate(replacements):
        estimates.masks[row] = encode_square(left)
        estimates.better_mask[row] = confidence
    resolve_conflicts(images, estimates, MaskConfig())
    return [*estimates.better_mask[: len(replacements)], *estimates.found_probability * estimates.found_fit]


@pytest.mark.parametrize(("left", "expected"), [(1, 0.98), (11, 0.98), (14, 0.49), (20, 0.49)])
def test_replacement_that_overlaps_given_mask_is_halved(left, expected):
    assert resolve_squares([(left, 0.98)]) == pytest.approx([expected])


def test_swapped_masks_do_not_conflict():
    assert resolve_squares([(20, 0.98), (0, 0.96)]) == pytest.approx([0.98, 0.96])


def test_more_confident_replacement_wins():
    assert resolve_squares([(50, 0.96), (51, 0.98)]) == pytest.approx([0.48, 0.98])


def test_missing_object_that_duplicates_a_mask_is_dropped():
    assert resolve_squares(missing=[(21, 0.9), (51, 0.8), (50, 0.9)]) == pytest.approx([0, 0, 0.9])


def test_missing_object_may_take_the_place_of_a_replaced_mask():
    assert resolve_squares([(50, 0.96)], missing=[(0, 0.99)]) == pytest.approx([0.96, 0.99])
