"""Measure each labelling against the consensus, and list the agreement by class and the disputed objects.

Shapes: M objects, V votes, K labellings.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ...data import Dataset
from ...data.records import DETECTION, NEW_ROW, ImageBoxes, concatenate_annotations
from ...data.results.consensus import Answer, ClassAgreement, ConsensusReport, Dispute, LabellingReliability
from ...data.results.estimates import FAULTS
from .config import ConsensusConfig
from .geometry import compute_loose_probability
from .pipeline import Consensus

ASPECTS = "class", "box", "presence"


def build_report(
    dataset: Dataset,
    labellings: Mapping[str, Mapping[int, ImageBoxes]],
    consensus: Consensus,
    object_annotations: Tensor,
    config: ConsensusConfig,
) -> ConsensusReport:
    """``object_annotations`` has each object's index among all annotations of ``dataset``, or -1."""
    has_boxes = dataset.task == DETECTION
    rates = dict(zip(FAULTS if has_boxes else FAULTS[:1], _estimate_error_rates(consensus, config), strict=False))
    reliability = [
        LabellingReliability(
            name,
            len(images),
            sum(len(image.labels) for image in images.values()),
            {kind: _round_rate(values[index]) for kind, values in rates.items()},
        )
        for index, (name, images) in enumerate(labellings.items())
    ]
    agreement = _measure_agreement(consensus, dataset.classes, ASPECTS if has_boxes else ASPECTS[:1])
    return ConsensusReport(reliability, agreement, list(_list_disputes(dataset, consensus, object_annotations)))


def _estimate_error_rates(consensus: Consensus, config: ConsensusConfig) -> list[Tensor]:
    """Return ``(K,)`` rates in the order of ``FAULTS``, on the objects that two or more labellings cover."""
    objects = consensus.objects
    votes = objects.votes
    is_shared = (objects.is_covered.sum(1) > 1).float()
    is_real = consensus.presence * is_shared
    real_counts = objects.sum_by_labelling(is_real[votes.object])
    wrong_class = 1 - consensus.classes[votes.object, votes.labels]
    loose = compute_loose_probability(objects, consensus.geometry, config).float()
    return [
        objects.sum_by_labelling(is_real[votes.object] * wrong_class) / real_counts,
        objects.sum_by_labelling(is_real[votes.object] * loose) / real_counts,
        1 - real_counts / objects.sum_by_labelling(is_shared[votes.object]),
        1 - real_counts / (is_real @ objects.is_covered.float()),
    ]


def _measure_agreement(consensus: Consensus, classes: Sequence[str], aspects: Sequence[str]) -> list[ClassAgreement]:
    is_shared = consensus.objects.is_covered.sum(1) > 1
    labels = consensus.classes.argmax(1)
    masks = is_shared, is_shared & ~consensus.disagreements.combine(), *consensus.disagreements
    counts = torch.stack([labels[mask].bincount(minlength=len(classes)) for mask in masks], 1).tolist()
    return [
        ClassAgreement(
            name, total, round(agreed / total, 4) if total else None, dict(zip(aspects, disputed, strict=False))
        )
        for name, (total, agreed, *disputed) in zip(classes, counts, strict=True)
    ]


def _list_disputes(dataset: Dataset, consensus: Consensus, object_annotations: Tensor) -> Iterator[Dispute]:
    objects = consensus.objects
    image_indices, _, _ = concatenate_annotations(dataset.images)
    rows = [*(np.arange(len(image_indices)) - np.searchsorted(image_indices, image_indices)).tolist(), NEW_ROW]
    is_listed = consensus.disagreements.combine() | (object_annotations < 0)
    vote_columns = (column[is_listed[objects.votes.object]] for column in objects.votes)
    answers = {
        (index, labelling): Answer(labelling, label, _round_box(box) if dataset.task == DETECTION else None)
        for index, labelling, label, box in zip(*(column.tolist() for column in vote_columns), strict=True)
    }
    for index in is_listed.nonzero()[:, 0].tolist():
        labellings = objects.is_covered[index].nonzero()[:, 0].tolist()
        yield Dispute(
            int(objects.image[index]),
            rows[object_annotations[index]],
            _round_box(consensus.geometry.boxes[index].tolist()),
            [answers.get((index, labelling), Answer(labelling, None, None)) for labelling in labellings],
        )


def _round_rate(rate: Tensor) -> float | None:
    return None if rate.isnan() else round(max(float(rate), 0), 4)


def _round_box(box: Sequence[float]) -> list[float]:
    return [round(edge, 2) for edge in box]
