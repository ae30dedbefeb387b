"""Each annotation's and missing object's probability of error, after reviewers' decisions."""

from typing import NamedTuple

import numpy as np

from ...data.box_ops import compute_iou
from ...data.records import Array, concatenate_annotations
from ...data.results.estimates import Estimates
from ..findings import KINDS, LOOSE_BOX, LOOSE_MASK, MISSING, SPURIOUS, WRONG_CLASS
from ..review.matching import ABSENT, SAME_OBJECT_IOU
from ..review.outcomes import ACCEPTED, CORRECTED, Review, answers_kind

ANNOTATION_KINDS = WRONG_CLASS, LOOSE_BOX, SPURIOUS, LOOSE_MASK
MIN_AREA_FRACTION = 1e-6
EPSILON = 1e-9


class ErrorSamples(NamedTuple):
    """S samples: the judged annotations, and then the candidates for a missing object.

    Attributes:
        annotation: ``(S,)`` the index among all annotations, or ``ABSENT`` for a candidate.
        image: ``(S,)`` image indices.
        weights: ``(S,)`` 1 for an annotation, and the probability that the object exists for a candidate.
        errors: ``(S, len(KINDS))`` the probability of an error, divided among its kinds.
        labels: ``(S,)`` the most probable classes.
        covariates: ``(S, 2)`` the logarithms of the box's relative area and of the image's number of objects.
    """

    annotation: Array
    image: Array
    weights: Array
    errors: Array
    labels: Array
    covariates: Array


class _Candidates(NamedTuple):
    image: Array
    boxes: Array
    labels: Array
    probability: Array


def collect_samples(review: Review, estimates: Estimates) -> ErrorSamples:
    images = review.dataset.images
    image_indices, boxes, _ = concatenate_annotations(images)
    probabilities, is_judged = _collect_annotation_probabilities(review, estimates)
    rows = np.flatnonzero(is_judged)
    candidates = _collect_candidates(review, estimates)
    candidate_errors = np.outer(candidates.probability, np.array(KINDS) == MISSING)

    image = np.concatenate([image_indices[rows], candidates.image])
    weights = np.concatenate([np.ones(len(rows)), candidates.probability])
    starts, ends = np.hsplit(np.vstack([boxes[rows], candidates.boxes]), 2)
    image_areas = np.array([np.prod(record.size) for record in images]).clip(1)
    area_fractions = (np.abs(ends - starts).prod(1) / image_areas[image]).clip(MIN_AREA_FRACTION)
    return ErrorSamples(
        annotation=np.concatenate([rows, np.full(len(candidates.image), ABSENT)]),
        image=image,
        weights=weights,
        errors=np.vstack([_divide_among_kinds(probabilities[rows]), candidate_errors]),
        labels=np.concatenate([estimates.top_classes[rows, 0], candidates.labels]),
        covariates=np.log(np.column_stack([area_fractions, np.bincount(image, weights)[image].clip(1)])),
    )


def _collect_annotation_probabilities(review: Review, estimates: Estimates) -> tuple[Array, Array]:
    """Return ``(N, len(KINDS))`` probabilities, and the mask of the annotations that the model has judged."""
    columns = {
        WRONG_CLASS: estimates.wrong_class,
        LOOSE_BOX: estimates.loose,
        SPURIOUS: estimates.spurious,
        MISSING: np.zeros(len(estimates.judged)),
        LOOSE_MASK: np.nan_to_num(estimates.loose_mask),
    }
    probabilities = np.column_stack([columns[kind] for kind in KINDS])
    offsets = np.cumsum([0] + [len(image.labels) for image in review.dataset.images])
    for merged in (merged for merged in review.merged_decisions if merged.row >= 0 and not merged.disputed):
        answered = [KINDS.index(kind) for kind in ANNOTATION_KINDS if answers_kind(merged, kind)]
        probabilities[offsets[merged.image] + merged.row, answered] = 0
    for finding, status, _ in review.outcomes:
        if status in (ACCEPTED, CORRECTED) and finding.row >= 0:
            probabilities[offsets[finding.image] + finding.row, KINDS.index(finding.kind)] = 1
    return probabilities, estimates.judged | ~np.isnan(estimates.loose_mask)


def _collect_candidates(review: Review, estimates: Estimates) -> _Candidates:
    """Return the model's candidates that no reviewer has answered, and the objects that reviewers have added."""
    is_open = ~np.isin(estimates.found_image, list(review.complete_indices)) & (estimates.found_probability > 0)
    for merged in (merged for merged in review.merged_decisions if merged.row == ABSENT and not merged.disputed):
        rows = np.flatnonzero(estimates.found_image == merged.image)
        for given in filter(None, (decision.given for decision in merged.decisions)):
            is_open[rows] &= compute_iou(given.box, estimates.found_boxes[rows]) <= SAME_OBJECT_IOU
    accepted = (outcome.finding for outcome in review.outcomes if outcome.decision in (ACCEPTED, CORRECTED))
    added = [finding for finding in accepted if finding.kind == MISSING]
    return _Candidates(
        image=np.append(estimates.found_image[is_open], [finding.image for finding in added]).astype(int),
        boxes=np.append(estimates.found_boxes[is_open], [finding.box for finding in added]).reshape(-1, 4),
        labels=np.append(estimates.found_labels[is_open], [finding.label for finding in added]).astype(int),
        probability=np.append(estimates.found_probability[is_open], np.ones(len(added))),
    )


def _divide_among_kinds(probabilities: Array) -> Array:
    """Scale each row to sum to the probability of any error. A spurious box has no other kind of error."""
    is_spurious = np.array(KINDS) == SPURIOUS
    spurious = probabilities[:, is_spurious]
    others = probabilities * ~is_spurious
    any_other = (1 - spurious) * (1 - (1 - others).prod(1, keepdims=True))
    return spurious * is_spurious + any_other * others / others.sum(1, keepdims=True).clip(EPSILON)
