"""A simulated reviewer, who knows the true annotations and takes the page's cards in their order."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from noisy_det.audit.audit import Audit
from noisy_det.audit.review.decisions import ADD, CHANGE, DELETE, KEEP, Decision, Given, Ledger, as_box
from noisy_det.audit.review.errors_left import compute_error_probabilities
from noisy_det.audit.review.matching import describe_annotations
from noisy_det.audit.review.outcomes import ReviewItem
from noisy_det.data.box_ops import compute_iou
from noisy_det.data.records import Array, ImageBoxes

MIN_MATCH_IOU = 0.3
MIN_CORRECT_IOU = 0.7


def simulate_review(audit: Audit, truth: Sequence[ImageBoxes], count: int) -> Ledger:
    """Return the audit's ledger with answers to the first ``count`` undecided cards."""
    ranked = zip(
        compute_error_probabilities(audit.review, audit.estimates, audit.calibration), audit.review.items, strict=True
    )
    cards = [
        card for _, card in sorted(ranked, key=lambda pair: -pair[0]) if card.row >= -1 and not card.merged_decision
    ]
    return Ledger.merge([audit.ledger, Ledger(tuple(_iter_decisions(audit, cards[:count], truth)))])


def _iter_decisions(audit: Audit, cards: Sequence[ReviewItem], truth: Sequence[ImageBoxes]) -> Iterator[Decision]:
    images = audit.dataset.images
    classes = audit.dataset.classes
    drawn = {
        (resolution.image, resolution.box)
        for resolution in audit.review.merged_decisions
        if resolution.row == -1 and resolution.exists
    }
    for number, card in enumerate(cards, len(audit.ledger.decisions)):
        true = truth[card.image]
        finding = audit.findings[card.members[0]]
        matches = _match_boxes(images[card.image].boxes, true.boxes)
        if card.row >= 0:
            given = describe_annotations(images[card.image], classes)[card.row]
            match = matches.get(card.row)
        else:
            given = Given(classes[finding.label], as_box(finding.box), duplicate_count=1)
            unmatched = [
                index
                for index, box in enumerate(true.boxes)
                if index not in matches.values() and (card.image, as_box(box)) not in drawn
            ]
            match = (
                unmatched[found[0]] if (found := _match_boxes(np.array([finding.box]), true.boxes[unmatched])) else None
            )
        create_decision_template = audit.create_decision_template(card, given)._replace(
            id=str(number), reviewer="simulated", timestamp=f"{number:09}"
        )
        if match is None:
            yield create_decision_template._replace(answer=DELETE if card.row >= 0 else KEEP)
            continue
        label = classes[true.labels[match]]
        box = as_box(true.boxes[match])
        box = given.box if card.row >= 0 and compute_iou(box, [given.box])[0] >= MIN_CORRECT_IOU else box
        drawn.add((card.image, box))
        unchanged = card.row >= 0 and (label, box) == given[:2]
        yield (
            create_decision_template
            if unchanged
            else create_decision_template._replace(answer=CHANGE if card.row >= 0 else ADD, label=label, box=box)
        )


def _match_boxes(boxes: Array, true: Array) -> dict[int, int]:
    """Return a one-to-one map from ``boxes`` to the ``true`` boxes."""
    iou = compute_iou(boxes[:, None], true)
    pairs = zip(*linear_sum_assignment(-iou * (iou >= MIN_MATCH_IOU)), strict=True)
    return {int(row): int(match) for row, match in pairs if iou[row, match] >= MIN_MATCH_IOU}
