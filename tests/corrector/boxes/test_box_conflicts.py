import pytest
import torch

from noisy_det.corrector.boxes.conflicts import Edits, resolve_conflicts
from noisy_det.corrector.boxes.networks.config import OverlapConfig
from noisy_det.corrector.structures import Boxes

TARGET = [0, 0, 40, 40]
SHIFTED = [20, 15, 70, 60]


def resolve(boxes, labels, loose, class_posterior, spurious=(0, 0)):
    """Resolve the edits of two annotations, whose proposed box is ``TARGET``."""
    given = Boxes(torch.zeros(2).long(), torch.tensor(boxes).float(), torch.tensor(labels))
    columns = [TARGET] * 2, loose, loose, spurious, class_posterior
    return resolve_conflicts(given, Edits(*(torch.tensor(column).float() for column in columns)), OverlapConfig())


@pytest.mark.parametrize(("target_spurious", "expected"), [(0, [False, True]), (0.9, [False, False])])
def test_move_onto_kept_box_is_review_only(target_spurious, expected):
    _, is_review_only = resolve([TARGET, SHIFTED], [0, 0], [0, 0.95], [[1], [1]], (target_spurious, 0))
    assert is_review_only.tolist() == expected


def test_more_confident_of_two_moves_is_applied():
    _, is_review_only = resolve([SHIFTED, [0, 0, 20, 20]], [0, 0], [0.9, 0.95], [[1], [1]])
    assert is_review_only.tolist() == [True, False]


def test_move_onto_other_class_is_applied():
    _, is_review_only = resolve([TARGET, SHIFTED], [0, 1], [0, 0.95], [[1, 0], [0, 1]])
    assert not is_review_only.any()


def test_relabeling_into_duplicate_becomes_deletion():
    edits, _ = resolve([TARGET, TARGET], [1, 0], [0, 0], [[0.9, 0.1], [1, 0]])
    assert edits.spurious.tolist() == pytest.approx([0.9, 0])
    assert edits.class_posterior.argmax(1).tolist() == [1, 0]
