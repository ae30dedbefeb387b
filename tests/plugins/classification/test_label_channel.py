import pytest
import torch
from torch.nn.functional import cross_entropy

from noisy_det.noise.labels import add_instance_dependent_noise
from noisy_det.plugins.classification.label_channel import (
    LabelChannel,
    fit_channel,
    fit_log_scale,
    has_instance_dependence,
    select_small_loss_rows,
)


def make_logits(count=6000, classes=4):
    """Calibrated logits, and true classes drawn from them."""
    logits = 3 * torch.randn(count, classes)
    return logits, logits.softmax(1).multinomial(1)[:, 0]


def test_joint_sums_to_prior():
    channel = LabelChannel(*map(torch.randn, [(), (4,), (4,), ()]), torch.tensor(0.7), torch.randn(4, 4))
    logits = torch.cat([make_logits(20)[0], torch.tensor([[60.0, 0, -5, 3]])])
    total = sum(channel.compute_log_joint(logits, torch.full((21,), label)).exp() for label in range(4))
    torch.testing.assert_close(total, (logits * channel.log_scale.exp() + channel.bias).softmax(1), atol=1e-3, rtol=0)


def test_noise_free_loss_equals_cross_entropy():
    logits = torch.randn(50, 4)
    truth = torch.arange(50) % 4
    zero = torch.tensor(0.0)
    channel = LabelChannel(zero, torch.zeros(4), torch.full((4,), -30.0), zero, zero, torch.zeros(4, 4))
    torch.testing.assert_close(
        channel.compute_loss(logits, truth), cross_entropy(logits, truth, reduction="none"), atol=1e-3, rtol=0
    )


def test_posterior_beats_classifier_under_dependent_noise():
    logits, truth = make_logits()
    another_network = (logits + 0.5 * torch.randn_like(logits)).softmax(1)
    given = torch.from_numpy(add_instance_dependent_noise(truth.numpy(), another_network.numpy(), 0.4))
    channel = fit_channel(2 * logits, given, fit_log_scale(2 * logits[:500], truth[:500]))
    posterior = channel.compute_posterior(2 * logits, given)
    assert has_instance_dependence(channel, 2 * logits, given)
    assert (posterior.argmax(1) == truth).float().mean() > (logits.argmax(1) == truth).float().mean() + 0.04
    assert 1 - posterior.gather(1, given[:, None]).mean() == pytest.approx(0.4, abs=0.04)


@pytest.mark.parametrize("rate", [0, 0.3])
def test_symmetric_noise_has_no_dependence(rate):
    logits, truth = make_logits()
    given = torch.where(torch.rand(len(truth)) < rate, (truth + torch.randint(1, 4, truth.shape)) % 4, truth)
    assert not has_instance_dependence(fit_channel(logits, given, torch.tensor(-0.3)), logits, given)
    posterior = fit_channel(logits, given, is_dependent=False).compute_posterior(logits, given)
    assert 1 - posterior.gather(1, given[:, None]).mean() == pytest.approx(rate, abs=0.06)


def test_small_loss_rows_cover_every_class():
    logits = torch.tensor([[5.0, 0, 0], [9, 0, 0], [1, 0, 0], [9, 0, 0]])
    labels = torch.tensor([0, 0, 0, 2])
    assert select_small_loss_rows(logits, labels, 0.1).tolist() == [1, 3]
