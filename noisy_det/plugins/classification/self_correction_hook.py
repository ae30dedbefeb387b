"""Correct labels with a copy of the run's network, which learns the classes and the label noise together."""

from pathlib import Path

import torch
from mmengine.registry import HOOKS
from torch import Tensor
from torch.nn.functional import cross_entropy

from ...utils.errors import check_range
from .label_channel import LabelChannel, fit_channel, fit_log_scale, has_instance_dependence, select_small_loss_rows
from .label_hook import LabelHook, UndertrainedError, require_trusted_accuracy
from .side_training import Learner, iter_resumable_epochs
from .training_set import TrainingSet

MIN_TRUSTED_FOR_CALIBRATION = 300
MIN_CONFIDENCE = 0.75
TRUSTED_BATCH_FRACTION = 0.15
SMALL_LOSS_FRACTION = 0.1


@HOOKS.register_module()
class SelfCorrectionHook(LabelHook):
    """Train a copy of the model through a model of the label noise, and let the run train on its posterior.

    The copy is warmed up on the trusted images or, without any, on each class's small-loss images. A third of a large
    enough trusted set is held out to calibrate its confidence.

    Args:
        epochs: On all images. The noise model is fitted again before each.
        first_steps: Of the warm-up.
        trusted: As for :class:`LabelHook`.
        audit: As for :class:`LabelHook`.
    """

    def __init__(
        self, epochs: int = 8, first_steps: int = 800, trusted: str | None = None, audit: bool = False
    ) -> None:
        self.epochs = int(check_range("epochs", epochs, 1))
        self.first_steps = int(check_range("first_steps", first_steps, 1))
        super().__init__(trusted, audit, values=(epochs, first_steps))

    def correct(self, data: TrainingSet, scratch: Path) -> Tensor:
        anchors, held_out = _choose_anchors(data)
        (untrusted,) = torch.where(~data.trusted)
        if not len(untrusted):
            return data.targets
        warmup_rows = anchors
        if not len(anchors):
            selector = self._warm_up(data, untrusted, scratch.with_suffix(".scout.pth"), "Selecting clean images")
            warmup_rows = select_small_loss_rows(selector.predict(data), data.labels, SMALL_LOSS_FRACTION)
        learner = self._warm_up(data, warmup_rows, scratch.with_suffix(".start.pth"), "Warming up")

        def fit_noise(test_dependence: bool) -> tuple[Tensor, LabelChannel]:
            logits = learner.predict(data)
            log_scale = fit_log_scale(logits[held_out], data.labels[held_out]) if len(held_out) else None
            samples = logits[untrusted], data.labels[untrusted]
            channel = fit_channel(*samples, log_scale)
            if test_dependence and not has_instance_dependence(channel, *samples):
                channel = fit_channel(*samples, log_scale, is_dependent=False)
            return logits, channel

        for epoch in iter_resumable_epochs([learner], self.epochs, scratch.with_suffix(".pth"), "Learning the noise"):
            batches = _append_anchors(data.shuffle_into_batches(untrusted), anchors)
            _, channel = fit_noise(test_dependence=epoch + 1 == self.epochs)
            _train_batches(learner, data, batches, channel)
        logits, channel = fit_noise(test_dependence=True)
        if len(anchors):
            rows = held_out if len(held_out) else anchors
            require_trusted_accuracy(logits[rows], data.labels[rows])
        confidence = channel.compute_mean_confidence(logits)
        if not len(held_out) and not channel.slope and confidence < MIN_CONFIDENCE:
            raise UndertrainedError(f"the network's mean confidence is {confidence:.0%}, below {MIN_CONFIDENCE:.0%}")
        return torch.where(data.trusted[:, None], data.targets, channel.compute_posterior(logits, data.labels))

    def apply_posterior(self, data: TrainingSet, posterior: Tensor) -> None:
        super().apply_posterior(data, posterior)
        if data.in_memory:
            data.dataset.soft_labels = posterior

    def _warm_up(self, data: TrainingSet, rows: Tensor, path: Path, title: str) -> Learner:
        learner = self.build_learner(data, self.first_steps)
        for _ in iter_resumable_epochs([learner], 1, path, title):
            _train_batches(learner, data, list(rows[torch.randint(len(rows), (self.first_steps, data.batch_size))]))
        return learner


def _choose_anchors(data: TrainingSet) -> tuple[Tensor, Tensor]:
    """Return the trusted rows to train on, and those to calibrate on."""
    if data.trusted.any():
        data.require_trusted(2)
    if data.trusted.sum() >= MIN_TRUSTED_FOR_CALIBRATION:
        return data.split_trusted()
    rows = data.list_trusted_by_class()
    return rows, rows[:0]


def _append_anchors(batches: tuple[Tensor, ...], anchors: Tensor) -> list[Tensor]:
    if not len(anchors):
        return list(batches)
    anchor_count = max(round(TRUSTED_BATCH_FRACTION * len(batches[0])), 1)
    drawn_anchors = anchors[torch.randint(len(anchors), (len(batches), anchor_count))]
    return [torch.cat(pair) for pair in zip(batches, drawn_anchors, strict=True)]


def _train_batches(
    learner: Learner, data: TrainingSet, batches: list[Tensor], channel: LabelChannel | None = None
) -> None:
    """Take a step on each batch. The learning rate decays to zero over the second half, to stabilize the logits."""
    learner.train()
    for step, (rows, inputs) in enumerate(zip(batches, data.iter_inputs(batches, augment=True), strict=True)):
        logits = learner(inputs).cpu()
        labels = data.labels[rows]
        losses = cross_entropy(logits, labels, reduction="none")
        if channel:
            losses = torch.where(data.trusted[rows], losses, channel.compute_loss(logits, labels))
        learner.step(losses.mean().to(inputs.device), min(2 - 2 * step / len(batches), 1))
