"""Baselines that prepare the labels of an ``ArrayDataset``. Cross-entropy needs nothing, and Co-teaching is a model."""

from pathlib import Path

import torch
from mmengine.registry import HOOKS
from torch import Tensor

from ...papers.classifier_baselines import compute_abstention_loss
from ...utils.errors import UsageError
from .label_hook import LabelHook, UndertrainedError
from .side_training import iter_resumable_epochs
from .training_set import TrainingSet


class _SoftLabelHook(LabelHook):
    """Train on the distributions as they are, and leave out the images that have none."""

    def apply_posterior(self, data: TrainingSet, posterior: Tensor) -> None:
        if not data.in_memory:
            raise UsageError(f"{type(self).__name__} works with ArrayDataset only.")
        data.dataset.soft_labels = posterior
        (data.dataset.active_rows,) = torch.where(posterior.any(1))
        if not len(data.dataset.active_rows):
            raise UsageError(f"{type(self).__name__} left no image to train on.")
        data.set_labels(torch.where(posterior.any(1), posterior.argmax(1), data.labels))


@HOOKS.register_module()
class TrustedOnlyHook(_SoftLabelHook):
    """Train on the trusted images alone, for as many steps as on all."""

    def correct(self, data: TrainingSet, scratch: Path) -> Tensor:
        data.require_trusted(1)
        return data.targets * data.trusted[:, None]


@HOOKS.register_module()
class DACHook(_SoftLabelHook):
    """Train a deep abstaining classifier, then drop the untrusted images that it abstains on.

    Args:
        epochs: Of that classifier.
        warmup: The first epochs, without abstention. After them its penalty rises linearly from ``first_alpha`` to 1.
        first_alpha: The penalty for abstaining in the first epoch after the warm-up.
    """

    def __init__(self, epochs: int = 50, warmup: int = 10, first_alpha: float = 0.02) -> None:
        super().__init__(values=(epochs, warmup, first_alpha))

    def correct(self, data: TrainingSet, scratch: Path) -> Tensor:
        epoch_count, warmup, first_alpha = self.settings["values"]
        class_count = len(data.classes)
        learner = self.build_learner(data, data.count_steps(epoch_count), num_classes=class_count + 1)
        for epoch in iter_resumable_epochs(
            [learner], epoch_count, scratch.with_suffix(".pth"), "Abstaining classifier"
        ):
            alpha = first_alpha + (1 - first_alpha) * (epoch - warmup) / max(epoch_count - warmup - 1, 1)
            batches = data.shuffle_into_batches(torch.arange(len(data.labels)))
            for rows, inputs in zip(batches, data.iter_inputs(batches, augment=True), strict=True):
                labels = data.labels[rows].to(inputs.device)
                learner.step(compute_abstention_loss(learner(inputs), labels, alpha if epoch >= warmup else None))
        is_kept = data.trusted | (learner.predict(data).argmax(1) < class_count)
        if not is_kept.any():
            raise UndertrainedError("the classifier abstains on every image")
        return data.targets * is_kept[:, None]


@HOOKS.register_module()
class SEALHook(_SoftLabelHook):
    """SEAL: each round trains a new network on the last one's softmax, averaged over its epochs.

    Args:
        rounds: Networks that are trained before the run's.
        epochs: Of each.
    """

    def __init__(self, rounds: int = 10, epochs: int = 50) -> None:
        super().__init__(values=(rounds, epochs))

    def correct(self, data: TrainingSet, scratch: Path) -> Tensor:
        rounds, epoch_count = self.settings["values"]
        targets = data.targets
        for number in range(1, rounds + 1):
            learner = self.build_learner(data, data.count_steps(epoch_count), tuple(targets.shape))
            path = scratch.with_suffix(f".{number}.pth")
            averaged = learner.fit_and_average(data, targets, epoch_count, path, f"SEAL round {number}")
            targets = torch.where(data.trusted[:, None], data.targets, averaged)
        return targets
