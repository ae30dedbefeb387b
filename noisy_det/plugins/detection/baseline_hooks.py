"""The baseline methods, each as a hook on the same detector."""

import copy
import statistics
from dataclasses import replace
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.runner import Runner
from torch import Tensor

from ...data.results.estimates import compute_fingerprint
from ...papers import baselines
from ...papers.batch import Annotations, HeadOutputs
from ...utils.errors import check_range
from .dataset_records import iter_leaf_datasets, read_images
from .head_loss import HeadPass
from .hooks import CorrectionHook, get_detector
from .judge import HeadJudge, expand_offsets
from .score_history import ScoreHistory
from .step import Step


@HOOKS.register_module()
class CoTeachingHook(CorrectionHook):
    """Each head learns only from the boxes on which the other has a small loss. The RPN learns from all.

    Args:
        drop_share: The fraction of boxes left out, which should equal the label noise rate.
        ramp: The fraction of training over which it rises from zero, after the warm-up.
    """

    min_head_count = 2

    def __init__(self, drop_share: float, ramp: float = 1 / 6, **schedule: float) -> None:
        super().__init__(**schedule)
        self.drop_share = check_range("drop_share", drop_share, 0, 1)
        self.ramp = check_range("ramp", ramp, 1e-6, 1)

    def correct(self, annotations: Annotations, step: Step) -> Annotations:
        drop_fraction = self.drop_share * min((self.progress - self.warmup) / self.ramp, 1)
        weights = baselines.compute_co_teaching_weights(_score_labels(annotations, step), drop_fraction)
        return replace(annotations, class_weight=weights, box_weight=weights)


class HistoryHook(CorrectionHook):
    """A hook that keeps a :class:`ScoreHistory`, and stores it in checkpoints."""

    def __init__(self, epochs: int, **schedule: float) -> None:
        super().__init__(**schedule)
        self.history = ScoreHistory(epochs)
        self._digest = ""

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        checkpoint[type(self).__name__] = {
            "version": 1,
            "scores": self.history.scores,
            "of": self._digest_annotations(runner),
        }

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if state := self._get_resumed_state(runner, checkpoint):
            self.history.scores = state["scores"]

    def _get_resumed_state(self, runner: Runner, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Return this hook's checkpoint state, or an empty one if it was computed for other annotations."""
        state = checkpoint.get(type(self).__name__, {}) if runner.cfg.get("resume") else {}
        return {} if "of" in state and state["of"] != self._digest_annotations(runner) else state

    def _digest_annotations(self, runner: Runner) -> str:
        parts = map(read_images, iter_leaf_datasets(runner.train_dataloader.dataset))
        self._digest = self._digest or compute_fingerprint([image for part in parts for image in part])
        return self._digest


@HOOKS.register_module()
class SDLocNetHook(HistoryHook):
    """Weight each box by the mean and the standard deviation of its label's score.

    Args:
        epochs: How many earlier epochs count beside the current one.
    """

    def __init__(self, epochs: int = 2, **schedule: float) -> None:
        super().__init__(int(check_range("epochs", epochs, 1)), **schedule)

    def correct(self, annotations: Annotations, step: Step) -> Annotations:
        scores = _score_labels(annotations, step)
        current = scores.mean(0).tolist()
        self.history.record(step.samples, current)
        series = [
            [*past_scores, score]
            for past_scores, score in zip(self.history.get_scores(step.samples), current, strict=True)
        ]
        mean, std = scores.new_tensor(
            [[statistics.fmean(values), statistics.pstdev(values)] for values in series]
        ).unbind(1)
        weights = baselines.compute_reliability_weights(mean, std).expand_as(scores)
        return replace(annotations, class_weight=weights, box_weight=weights)

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        super().after_train_iter(runner, batch_idx, data_batch, outputs)
        if (runner.iter + 1) % len(runner.train_dataloader) == 0:
            self.history.commit()


@HOOKS.register_module()
class NoteRCNNHook(HistoryHook):
    """NOTE-RCNN with small-loss boxes standing in for its clean seed boxes, in three phases of one run.

    1. Train as usual, and from ``warmup`` on record each label's score.
    2. From ``seeds_at``, train only on the best-scoring boxes, the seeds.
    3. From ``teacher_at``, a frozen copy of that model teaches both heads. The first head's classifier learns from
       all boxes again; the second's, and both regressors, still learn only from the seeds.

    Args:
        seed_share: The fraction of boxes taken as clean.
        seeds_at, teacher_at: Fractions of training. Leave a whole epoch between ``warmup`` and ``seeds_at``.
        distillation: Weight of the teacher's loss.
    """

    min_head_count = 2

    def __init__(
        self,
        seed_share: float,
        seeds_at: float = 1 / 3,
        teacher_at: float = 2 / 3,
        distillation: float = 1.0,
        **schedule: float,
    ) -> None:
        super().__init__(1, **schedule)
        self.seed_share = check_range("seed_share", seed_share, 0.01, 1)
        self.seeds_at = check_range("seeds_at", seeds_at, self.warmup, 1)
        self.teacher_at = check_range("teacher_at", teacher_at, seeds_at, 1)
        self.distillation = check_range("distillation", distillation, 0)
        self.threshold: float | None = None
        self.teacher: Any = None
        self._teacher_judge: tuple[Step, HeadJudge] | None = None

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        super().before_train_iter(runner, batch_idx, data_batch)
        if self.threshold is None and self.progress >= self.seeds_at:
            self.history.commit()
            sorted_scores = sorted(scores[-1] for scores in self.history.scores.values())
            self.threshold = sorted_scores[int((1 - self.seed_share) * len(sorted_scores))] if sorted_scores else 0.0
        if self.teacher is None and self.progress >= self.teacher_at:
            self.teacher = _copy_frozen(get_detector(runner))

    def after_train_epoch(self, runner: Runner) -> None:
        self.history.commit()  # Before the epoch's checkpoint is written.

    def correct(self, annotations: Annotations, step: Step) -> Annotations:
        if self.threshold is None:
            self.history.record(step.samples, _score_labels(annotations, step).mean(0).tolist())
            return annotations
        is_seed = [
            not past_scores or past_scores[-1] >= self.threshold
            for past_scores in self.history.get_scores(step.samples)
        ]
        weights = annotations.boxes.new_tensor([is_seed, is_seed])
        class_weights = weights if self.teacher is None else torch.stack([torch.ones_like(weights[0]), weights[1]])
        return replace(annotations, class_weight=class_weights, box_weight=weights)

    def adjust(self, head_pass: HeadPass, annotations: Annotations, step: Step) -> None:
        if self.teacher is None:
            return
        with torch.no_grad():
            if self._teacher_judge is None or self._teacher_judge[0] is not step:  # Both heads use one extraction.
                self._teacher_judge = step, HeadJudge(self.teacher.roi_head, self.teacher.extract_feat(step.inputs))
            teacher_logits = self._teacher_judge[1](head_pass.rois[:, 1:], head_pass.rois[:, 0]).logits.mean(0)
        head_pass.extra_losses["loss_distil"] = self.distillation * baselines.compute_distillation_loss(
            head_pass.logits, teacher_logits
        )

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        super().before_save_checkpoint(runner, checkpoint)
        if self.teacher is not None:
            checkpoint[type(self).__name__]["teacher"] = self.teacher.state_dict()

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        super().after_load_checkpoint(runner, checkpoint)
        if weights := self._get_resumed_state(runner, checkpoint).get("teacher"):
            self.teacher = _copy_frozen(get_detector(runner))
            self.teacher.load_state_dict(weights)


@HOOKS.register_module()
class OAMILHook(CorrectionHook):
    """OA-MIL: regress towards a blend of the given box and the best of its regressed positive RoIs.

    Args:
        exponent, cap: The best RoI's weight in the blend is ``min(score ** exponent, cap)``.
        loss_weight: Weight of the loss that raises the best RoI's score.
    """

    def __init__(self, exponent: float = 7.5, cap: float = 0.85, loss_weight: float = 0.1, **schedule: float) -> None:
        super().__init__(**schedule)
        self.exponent = check_range("exponent", exponent, 0)
        self.cap = check_range("cap", cap, 0, 1)
        self.loss_weight = check_range("loss_weight", loss_weight, 0)

    def adjust(self, head_pass: HeadPass, annotations: Annotations, step: Step) -> None:
        head = head_pass.head
        rows = head_pass.positive
        annotation_indices = head_pass.annotation_indices
        if not len(rows):
            return
        rois = head_pass.rois[rows]
        labels = head_pass.labels[rows]
        outputs = HeadOutputs(
            head_pass.logits[None, rows], expand_offsets(head_pass.offsets[None, rows], head.num_classes)
        )
        candidates = step.judge.decode(rois[:, 1:], outputs.select_offsets(labels)[0].detach())
        candidates = candidates.clamp(min=0).minimum(annotations.extent[annotation_indices].repeat(1, 2))
        rescored = step.judge.run_heads(step.judge.maps, candidates, rois[:, 0]).select_scores(labels)
        targets, best = baselines.select_instances(
            annotations.boxes,
            candidates,
            rescored[step.judge.heads.index(head)],
            annotation_indices,
            self.exponent,
            self.cap,
        )
        head_pass.box_targets[rows] = targets if head.reg_decoded_bbox else head.bbox_coder.encode(rois[:, 1:], targets)
        head_pass.extra_losses["loss_selector"] = self.loss_weight * (1 - best).mean()


def _score_labels(annotations: Annotations, step: Step) -> Tensor:
    """Score the given labels among the object classes. Counting background would select for tight boxes instead."""
    logits, offsets = step.judge(annotations.boxes, annotations.image)
    return HeadOutputs(logits[..., :-1], offsets).select_scores(annotations.labels)


def _copy_frozen(detector: Any) -> Any:
    return (
        copy.deepcopy(detector, memo={id(detector.hooks): [], id(detector.monitor): None}).eval().requires_grad_(False)
    )
