"""P-LC: a student proposes labels, and a triplet teacher chooses between them and the given ones."""

from pathlib import Path
from typing import Any

import torch
from mmengine.registry import HOOKS
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from ...papers.plc import compute_triplet_loss, draw_triplets, vote_on_labels
from ...utils.errors import check_range
from .label_hook import LabelHook, get_optimisation, require_trusted_accuracy
from .side_training import Learner, iter_resumable_epochs
from .training_set import TrainingSet


@HOOKS.register_module()
class PLCHook(LabelHook):
    """Train a student and a teacher on the trusted images, correct the other labels, and let the run retrain on them.

    The two networks train side by side, on the same batches of anchors.

    Args:
        student_epochs: On the trusted images.
        teacher_epochs: On the trusted images.
        teacher: The encoder's config. Defaults to another copy of the run's model, whose logits are the embedding.
        teacher_lr: For Adam.
        margin: Of the triplet loss.
        votes: Trusted pairs that each image is compared with.
        trusted: As for :class:`LabelHook`.
        audit: As for :class:`LabelHook`.
    """

    def __init__(
        self,
        student_epochs: int = 20,
        teacher_epochs: int = 20,
        teacher: dict[str, Any] | None = None,
        teacher_lr: float = 1e-3,
        margin: float = 1.0,
        votes: int = 5,
        trusted: str | None = None,
        audit: bool = False,
    ) -> None:
        self.student_epochs = student_epochs
        self.teacher_epochs = teacher_epochs
        self.teacher = teacher
        self.teacher_lr = teacher_lr
        self.margin = margin
        self.votes = int(check_range("votes", votes, 1))
        super().__init__(trusted, audit, values=(student_epochs, teacher_epochs, teacher, teacher_lr, margin, votes))

    def correct(self, data: TrainingSet, scratch: Path) -> Tensor:
        data.require_trusted(2)
        student, teacher = self._train_networks(data, scratch.with_suffix(".pth"))
        embeddings = teacher.predict(data)
        pseudo_labels = student.predict(data).masked_fill(~data.is_class, -torch.inf).argmax(1)
        corrected = vote_on_labels(embeddings, data.labels, pseudo_labels, data.trusted, self.votes)
        self._validate_student(data, scratch.with_suffix(".validation.pth"))
        return one_hot(corrected, len(data.classes))

    def _train_networks(self, data: TrainingSet, path: Path) -> tuple[Learner, Learner]:
        (rows,) = torch.where(data.trusted)
        labels = data.labels[rows]
        student = self.build_learner(data, data.count_steps(self.student_epochs, len(rows)))
        adam = get_optimisation(data).replace_optimizer({"type": "Adam", "lr": self.teacher_lr}, not self.teacher)
        adam = adam.limit_warmup(data.count_steps(self.teacher_epochs, len(rows)))
        teacher = Learner(self.teacher or data.cfg.model, adam)
        epoch_count = max(self.student_epochs, self.teacher_epochs)
        for epoch in iter_resumable_epochs([student, teacher], epoch_count, path, "Student and teacher"):
            batches = data.shuffle_into_batches(torch.arange(len(rows)))
            triplets = [rows[torch.cat([anchors, *draw_triplets(labels, anchors)])] for anchors in batches]
            for anchors, inputs in zip(batches, data.iter_inputs(triplets, augment=True), strict=True):
                if epoch < self.student_epochs:
                    student.step(cross_entropy(student(inputs[: len(anchors)]), labels[anchors].to(inputs.device)))
                if epoch < self.teacher_epochs:
                    anchor, positive, negative = teacher(inputs).chunk(3)
                    teacher.step(compute_triplet_loss(anchor, positive, negative, self.margin))
        return student, teacher

    def _validate_student(self, data: TrainingSet, path: Path) -> None:
        """Train a second student for as many steps without some trusted images, and require that it predicts those."""
        rows, held_out = data.split_trusted()
        step_count = data.count_steps(self.student_epochs, int(data.trusted.sum()))
        student = self.build_learner(data, step_count)
        for _ in iter_resumable_epochs([student], 1, path, "Validating the student"):
            batches = list(rows[torch.randint(len(rows), (step_count, data.batch_size))])
            for batch, inputs in zip(batches, data.iter_inputs(batches, augment=True), strict=True):
                student.step(cross_entropy(student(inputs), data.labels[batch].to(inputs.device)))
        require_trusted_accuracy(student.predict(data, held_out), data.labels[held_out])
