import math

import pytest
import torch

from noisy_det.papers import baselines


def test_co_teaching_selects_by_peer_scores():
    scores = torch.tensor([[0.9, 0.8, 0.1, 0.2, 0.7], [0.1, 0.8, 0.9, 0.7, 0.2]])
    assert baselines.compute_co_teaching_weights(scores, 0.4).tolist() == [[0, 1, 1, 1, 0], [1, 1, 0, 0, 1]]
    assert baselines.compute_co_teaching_weights(scores, 0).all()


def test_reliability_weights_favour_high_mean_and_low_deviation():
    weights = baselines.compute_reliability_weights(torch.tensor([0.8, 0.8, 0.4]), torch.tensor([0, 0.25, 0]))
    assert weights.tolist() == pytest.approx([1.5, 0.75, 0.75], abs=1e-4)


def test_distillation_loss_is_kl_divergence():
    student = torch.tensor([[0.5, 0.5]]).log()
    teacher = torch.tensor([[0.9, 0.1]]).log()
    assert baselines.compute_distillation_loss(student, teacher).item() == pytest.approx(
        0.9 * math.log(1.8) + 0.1 * math.log(0.2)
    )


def test_oa_mil_blends_box_with_best_candidate():
    given = torch.tensor([[0.0] * 4, [7.0] * 4, [100.0] * 4])
    candidates = torch.tensor([[50.0] * 4, [200.0] * 4, [8.0] * 4])
    scores = torch.tensor([0.3, 1.0, 0.5])
    annotation_indices = torch.tensor([0, 2, 0])
    targets, best = baselines.select_instances(given, candidates, scores, annotation_indices, exponent=2, cap=0.85)
    assert targets[:, 0].tolist() == pytest.approx([2, 185, 2])
    assert best.tolist() == [0.5, 1.0]
