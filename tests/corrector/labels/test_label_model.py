import pytest
import safetensors.torch
import torch
from torch.nn.functional import normalize, one_hot

from noisy_det.corrector.labels.classifiers import ClassifierTrainer
from noisy_det.corrector.labels.config import ClassifierConfig
from noisy_det.corrector.labels.model import LabelModel, fit_label_model


def make_clusters(class_sizes, deviation=0.35):
    truth = torch.repeat_interleave(torch.tensor(class_sizes))
    return normalize(torch.randn(len(class_sizes), 32))[truth] + deviation * torch.randn(len(truth), 32), truth


def flip_labels(truth, rate, class_count):
    other_classes = (truth + torch.randint(1, class_count, truth.shape)) % class_count
    return torch.where(torch.rand(len(truth)) < rate, other_classes, truth)


def estimate_posterior(*arguments):
    _, estimates = fit_label_model(*arguments)
    return estimates.posterior


def compute_accuracy(posterior, truth):
    return float((posterior.argmax(1) == truth).float().mean())


def test_leave_one_out_scores_equal_refit_without_row():
    features = torch.randn(30, 5)
    trainer = ClassifierTrainer(features, ClassifierConfig(ridge_penalties=(0.3,)))
    targets = one_hot((features[:, 0] > 0).long()).float()
    _, scores = trainer.fit(targets)
    design = torch.cat([trainer.projected, torch.ones(30, 1)], 1)
    gram = design[1:].T @ design[1:] + torch.tensor([0.3] * 5 + [0.0]).diag()
    expected = design[0] @ torch.linalg.solve(gram, design[1:].T @ (targets - targets.mean(0))[1:])
    torch.testing.assert_close(scores.linear[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("rate", [0, 0.2, 0.4])
def test_symmetric_noise_is_estimated_and_corrected(rate):
    features, truth = make_clusters([300] * 6)
    labels = flip_labels(truth, rate, 6)
    posterior = estimate_posterior(features, labels, 6)
    assert float(1 - posterior[range(len(truth)), labels].mean()) == pytest.approx(rate, abs=0.04)
    assert compute_accuracy(posterior, truth) >= 0.99 - rate / 4


def test_pair_noise_is_corrected():
    features, truth = make_clusters([300] * 6, 0.25)
    labels = torch.where(torch.rand(len(truth)) < 0.3, truth ^ 1, truth)
    assert compute_accuracy(estimate_posterior(features, labels, 6), truth) > 0.95


@pytest.mark.parametrize("rate", [0, 0.1])
def test_rare_class_keeps_its_examples(rate):
    features, truth = make_clusters([2000, 600, 400, 20], 0.25)
    corrected = estimate_posterior(features, flip_labels(truth, rate, 4), 4).argmax(1)
    assert (corrected[truth == 3] == 3).float().mean() >= 0.8
    assert (truth[corrected == 3] == 3).float().mean() >= 0.6


def test_uninformative_features_change_nothing():
    labels = torch.repeat_interleave(torch.tensor([600, 300, 100]))
    assert compute_accuracy(estimate_posterior(torch.randn(1000, 32), labels, 3), labels) > 0.99


def test_trusted_labels_are_kept():
    features, truth = make_clusters([100] * 3, 0.1)
    labels = flip_labels(truth, 0.2, 3)
    assert compute_accuracy(estimate_posterior(features, labels, 3, labels != truth), labels) == 1


def test_instance_dependent_noise_gets_calibrated_confidence():
    features, truth = make_clusters([400] * 6, 0.22)
    similarity = features @ torch.stack([features[truth == label].mean(0) for label in range(6)]).T
    other_similarity = similarity.scatter(1, truth[:, None], -9)
    margins = similarity[range(len(truth)), truth] - other_similarity.amax(1)
    is_wrong = torch.rand(len(truth)) < (-0.5 - 3 * margins.argsort().argsort() / len(truth)).sigmoid()
    labels = torch.where(is_wrong, (4 * other_similarity).softmax(1).multinomial(1).squeeze(1), truth)
    confidence, proposed = estimate_posterior(features, labels, 6).scatter(1, labels[:, None], 0).max(1)
    is_found = confidence > 0.5
    assert 2 * (is_found & is_wrong).sum() / (is_found.sum() + is_wrong.sum()) > 0.92
    precision = float((proposed == truth)[is_found].float().mean())
    assert precision == pytest.approx(float(confidence[is_found].mean()), abs=0.05)


@pytest.mark.parametrize("deviation", [0.3, 0.5, 0.9])
def test_clean_labels_of_overlapping_classes_are_kept(deviation):
    features, truth = make_clusters([250] * 4, deviation)
    assert (estimate_posterior(features, truth, 4)[range(1000), truth] < 0.15).float().mean() <= 0.003


def test_small_class_inside_another_is_kept():
    features, truth = make_clusters([25, 25, 28], 0.1)
    labels = torch.cat([truth[:-3], torch.full((3,), 3)])
    assert compute_accuracy(estimate_posterior(features, labels, 4), labels) == 1


def test_inseparable_pair_keeps_labels():
    features, truth = make_clusters([300, 300, 330], 0.15)
    truth[-30:] = 3
    model, estimates = fit_label_model(features, torch.where(truth < 3, flip_labels(truth, 0.2, 3), truth), 4)
    assert model.constraints.is_inseparable.nonzero().tolist() == [[2, 3], [3, 2]]
    assert compute_accuracy(estimates.posterior, truth) > 0.98


@pytest.mark.parametrize(
    ("row_count", "width", "class_count"), [(1, 4, 2), (2, 4, 2), (20, 4, 1), (20, 1, 2), (5, 300, 7)]
)
@pytest.mark.parametrize("make_features", [torch.randn, torch.ones])
def test_degenerate_sets_get_distributions(row_count, width, class_count, make_features):
    model, fitted = fit_label_model(make_features(row_count, width), torch.arange(row_count) % class_count, class_count)
    predicted = model.predict(make_features(3, width), torch.zeros(3, dtype=torch.long))
    for distribution in (fitted.posterior, fitted.prior, predicted.posterior, predicted.prior):
        assert torch.allclose(distribution.sum(1), torch.ones(()), atol=1e-4)


def test_wrong_trusted_label_affects_only_its_row():
    features, truth = make_clusters([30] * 3, 0.05)
    labels = torch.where(torch.arange(90) % 15 == 0, (truth + 1) % 3, truth)
    trusted = torch.arange(90) == 0
    posterior = estimate_posterior(features, labels, 3, trusted)
    assert (posterior[range(90), torch.where(trusted, labels, truth)] > 0.85).all()


def test_confidence_is_calibrated_with_examples_between_clusters():
    features, truth = make_clusters([500] * 6, 0.12)
    is_mixed = torch.rand(len(truth)) < 0.2
    others = features[torch.randperm(len(truth))][is_mixed]
    features[is_mixed] = features[is_mixed].lerp(others, 0.5 * torch.rand(len(others), 1))
    labels = flip_labels(truth, 0.02, 6)
    confidence, proposed = estimate_posterior(features, labels, 6).scatter(1, labels[:, None], 0).max(1)
    is_edited = confidence > 0.85
    assert is_edited.sum() > 0.8 * (labels != truth).sum()
    assert (proposed == truth)[is_edited].float().mean() > confidence[is_edited].mean() - 0.03


def test_single_error_among_thousands_is_suggested():
    features, labels = make_clusters([1000] * 4, 0.15)
    features[0] = features[:1000].mean(0)
    labels[0] = 1
    assert estimate_posterior(features, labels, 4)[0, 0] > 0.1


@pytest.mark.parametrize(("row_count", "class_count", "deviation"), [(150, 3, 0.1), (600, 10, 0.1), (3000, 6, 0.2)])
def test_errors_into_one_class_are_found(row_count, class_count, deviation):
    truth = torch.arange(row_count) % class_count
    features = torch.eye(40)[truth] + deviation * torch.randn(row_count, 40)
    labels = torch.where(torch.rand(row_count) < 0.2, 0, truth)
    assert compute_accuracy(estimate_posterior(features, labels, class_count), truth) > 0.95


def test_saved_model_corrects_new_rows():
    features, truth = make_clusters([150] * 6, 0.2)
    labels = flip_labels(truth, 0.2, 6)
    model, _ = fit_label_model(features[::2], labels[::2], 6)
    loaded = LabelModel.from_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    posterior = loaded.predict(features[1::2], labels[1::2]).posterior
    assert compute_accuracy(posterior, truth[1::2]) > 0.98
    torch.testing.assert_close(model.predict(features[1:2], labels[1:2]).posterior, posterior[:1])
