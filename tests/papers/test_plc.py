import pytest
import torch
from torch.nn.functional import cross_entropy

from noisy_det.papers.classifier_baselines import compute_abstention_loss, compute_co_teaching_loss
from noisy_det.papers.plc import compute_triplet_loss, draw_triplets, vote_on_labels


def test_triplets_follow_eq_1():
    labels = torch.tensor([2, 0, 1, 0, 2, 2, 1])
    for anchor in range(len(labels)):
        positives, negatives = draw_triplets(labels, torch.full([300], anchor))
        same = set((labels == labels[anchor]).nonzero()[:, 0].tolist())
        assert set(positives.tolist()) == same - {anchor} and set(negatives.tolist()) == set(range(7)) - same


def test_triplet_loss_uses_squared_distances():
    assert compute_triplet_loss(torch.zeros(2, 1), torch.tensor([[2.0], [0]]), torch.tensor([[1.0], [3]]), 1) == 2


def test_vote_chooses_nearer_class_and_keeps_trusted():
    embeddings = torch.tensor([[0.0], [10], [1], [9], [1]])
    trusted = torch.tensor([True, True, False, False, False])
    given = torch.tensor([0, 1, 1, 1, 1])
    pseudo = torch.tensor([1, 0, 0, 0, 1])
    assert vote_on_labels(embeddings, given, pseudo, trusted, 5).tolist() == [0, 1, 0, 1, 1]


def test_tied_vote_keeps_given_label():
    # Each draw has probability 0.5, so two votes are both for the pseudo label a quarter of the time.
    embeddings = torch.tensor([[1.0], [3], [2]] + [[0]] * 4000)
    given = torch.tensor([0, 0] + [1] * 4001)
    corrected = vote_on_labels(embeddings, given, torch.zeros_like(given), torch.arange(4003) < 3, 2)
    assert float((corrected[3:] == 0).float().mean()) == pytest.approx(0.25, abs=0.03)


def test_co_teaching_uses_small_losses_of_peer():
    first, second = (torch.tensor(rows, requires_grad=True) for rows in ([[3.0, 0], [0, 3]], [[0.0, 3], [3, 0]]))
    compute_co_teaching_loss(first, second, torch.tensor([0, 0]), 0.5).backward()
    assert [logits.grad.any(1).tolist() for logits in (first, second)] == [[False, True], [True, False]]


def test_abstention_loss_matches_formula():
    logits = torch.randn(6, 4)
    labels = torch.randint(3, (6,))
    answer = 1 - logits.softmax(1)[:, -1]
    plain = cross_entropy(logits[:, :3], labels, reduction="none")
    assert torch.allclose(compute_abstention_loss(logits, labels, 0.3), (answer * plain - 0.3 * answer.log()).mean())
