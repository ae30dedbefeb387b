import pytest
import torch
from torchvision.ops import box_iou

from noisy_det.corrector import box_ops
from noisy_det.corrector.structures import Boxes


def draw_boxes(count):
    corners = 50 * torch.rand(count, 2)
    return Boxes(torch.randint(5, (count,)), torch.cat([corners, corners + 1 + 20 * torch.rand(count, 2)], 1), None)


@pytest.mark.parametrize("count", [0, 1, 200])
def test_pairs_and_matches_equal_dense_iou_matrix(count, monkeypatch):
    monkeypatch.setattr(box_ops, "COMPARISON_BATCH_SIZE", 500)
    monkeypatch.setattr(box_ops, "PAIR_BATCH_SIZE", 7)
    queries = draw_boxes(90)
    references = draw_boxes(count)
    matrix = box_iou(queries.boxes, references.boxes) * (queries.image[:, None] == references.image)
    batches = box_ops.find_intersecting_pairs(queries, references)
    assert sorted(pair for batch in batches for pair in torch.stack(batch, 1).tolist()) == matrix.nonzero().tolist()
    iou, rows = torch.cat([torch.zeros(90, 1), matrix], 1).max(1)
    torch.testing.assert_close(box_ops.match_boxes(queries, references), (iou, rows - 1))
