"""Write the probabilities and the proposed masks into the estimates."""

from collections.abc import Sequence

import numpy as np
import torch

from ...data.masks.encoding import Array
from ...data.results.estimates import Estimates
from .agreement import AgreementModel, ObjectTable
from .config import MaskConfig
from .samples import BoxProposal, GivenMask, ImageSamples, MaskProposal, SegmentedBox
from .scoring import MaskScores


def store_given_masks(
    estimates: Estimates, given_masks: Sequence[GivenMask], scores: MaskScores, config: MaskConfig
) -> None:
    """Store each mask's error probability, and of its two possible edits the more probable one."""
    gains = scores.error * scores.improvement
    for given, error, gain in zip(given_masks, scores.error.tolist(), gains.tolist(), strict=True):
        estimates.mask_agreement[given.sample.annotation] = given.sample.agreement
        _store_edit(estimates, given.sample.annotation, error, gain, given.mask_proposal, given.box_proposal, config)


def store_misplaced_masks(
    estimates: Estimates, samples: ImageSamples, agreement: AgreementModel, config: MaskConfig
) -> None:
    """Store new masks for the annotations whose mask is on another object than their box.

    Either may be the wrong one. The mask is taken to be so as often as in the mismatches that could be decided, so
    :func:`store_given_masks` comes first.
    """
    boxes = samples.misplaced
    mismatches = [given.sample.annotation for given in samples.given if given.sample.has_box_mismatch]
    decided = [*estimates.loose_mask[mismatches].tolist(), *(box.probability for box in boxes if box.probability)]
    error_rate = (sum(decided) + 1) / (len(decided) + 2)
    for box, improvement in zip(boxes, _predict_improvements(boxes, agreement), strict=True):
        error = box.probability or error_rate
        _store_edit(estimates, box.estimate_index, error, error * improvement, box.proposal, None, config)


def store_missing_masks(
    estimates: Estimates, boxes: Sequence[SegmentedBox], needs_mask: Array, agreement: AgreementModel
) -> None:
    """Store the masks of missing objects. One that ``needs_mask`` and has none gets a confidence of 0."""
    estimates.found_masks = np.full(len(needs_mask), None)
    estimates.found_fit = (~needs_mask).astype(np.float32)
    for box, improvement in zip(boxes, _predict_improvements(boxes, agreement), strict=True):
        if box.proposal:
            estimates.found_masks[box.estimate_index], estimates.found_boxes[box.estimate_index] = box.proposal
            estimates.found_fit[box.estimate_index] = improvement * (box.probability or 0)


def _store_edit(
    estimates: Estimates,
    annotation: int,
    error: float,
    mask_probability: float,
    mask_proposal: MaskProposal | None,
    box_proposal: BoxProposal | None,
    config: MaskConfig,
) -> None:
    """Replace the box stage's proposal, since a box moves only with its mask or onto it."""
    estimates.loose_mask[annotation] = error
    estimates.better_box[annotation] = 0
    if box_proposal and (1 - error) * box_proposal.probability > (mask_probability if mask_proposal else 0):
        estimates.boxes[annotation] = box_proposal.box
        estimates.better_box[annotation] = (1 - error) * box_proposal.probability
    elif mask_proposal and mask_probability >= config.min_proposal_probability:
        estimates.masks[annotation], estimates.boxes[annotation] = mask_proposal
        estimates.better_mask[annotation] = mask_probability


def _predict_improvements(boxes: Sequence[SegmentedBox], agreement: AgreementModel) -> list[float]:
    objects = ObjectTable(
        image=torch.tensor([box.image for box in boxes], dtype=torch.long),
        label=torch.tensor([box.label for box in boxes], dtype=torch.long),
        log_area=torch.tensor([box.log_area for box in boxes]),
    )
    return agreement.predict_exceedance(objects, torch.tensor([box.min_iou for box in boxes])).tolist()
