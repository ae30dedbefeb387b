import pytest
import torch
from torch.nn.functional import one_hot

from noisy_det.corrector.boxes.config import GuardConfig
from noisy_det.corrector.boxes.conflicts import Edits
from noisy_det.corrector.boxes.conventions import ClassGuard, find_multi_label_boxes, find_secondary_classes
from noisy_det.corrector.statistics.cross_validation import FOLD_COUNT
from noisy_det.corrector.structures import Boxes

CONFIG = GuardConfig()
LABELS = (torch.arange(100) < 5).long()


@pytest.mark.parametrize(("single_label_count", "expected"), [(0, [0, 1, 2, 40, 41, 42]), (30, [])])
def test_second_label_is_convention_if_common_in_its_class(single_label_count, expected):
    image = torch.tensor([*range(40), 0, 1, 2, *range(40, 40 + single_label_count)])
    boxes = torch.tensor([0, 0, 9, 9.0]).repeat(len(image), 1)
    annotations = Boxes(image, boxes, (torch.arange(len(image)) >= 40).long())
    marks = find_multi_label_boxes(annotations, find_secondary_classes(annotations, CONFIG), CONFIG)
    assert marks.nonzero()[:, 0].tolist() == expected


@pytest.mark.parametrize("kind", ["loose", "spurious"])
@pytest.mark.parametrize(("suspect_count", "expected_count"), [(12, 5), (100, 0)])
def test_guard_marks_class_with_outlying_error_rate(kind, suspect_count, expected_count):
    edits = Edits(*torch.zeros(4, 100), one_hot(LABELS).float())
    edits = edits._replace(**{kind: (torch.arange(100) < suspect_count).float()})
    guard = ClassGuard.fit(LABELS, edits, torch.zeros(100, 1), torch.arange(100) % FOLD_COUNT, CONFIG)
    assert guard.predict(LABELS, edits).nonzero()[:, 0].tolist() == list(range(expected_count))


@pytest.mark.parametrize("is_predictable", [True, False])
def test_guard_marks_swapped_labels_that_context_predicts(is_predictable):
    torch.manual_seed(0)
    predicted = torch.arange(200) % 2
    is_swapped = torch.arange(200) < 30
    context = 0.1 * torch.randn(200, 16)
    context[:, 0] += is_swapped * is_predictable
    labels = predicted ^ is_swapped
    edits = Edits(*torch.zeros(4, 200), one_hot(predicted).float())
    guard = ClassGuard.fit(labels, edits, context, torch.arange(200) % FOLD_COUNT, CONFIG)
    assert torch.equal(guard.predict(labels, edits), is_swapped & is_predictable)
