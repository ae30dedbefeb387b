"""Hooks that hold a correction's settings and schedule. The detector calls them from inside ``loss()``."""

from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner

from ...papers import dual_head
from ...papers.batch import Annotations
from ...utils.errors import UsageError, check_range
from .detector import NoiseResistantRCNN
from .head_loss import HeadPass
from .monitor import CorrectionMonitor
from .noisy_dataset import get_ground_truth
from .runner import check_runner
from .step import Step


class CorrectionHook(Hook):
    """Base of all methods. Override :meth:`correct`, :meth:`adjust` or both.

    Args:
        warmup: The fraction of all training steps before the hook becomes active.
    """

    order = 0
    """Hooks act in this order, however ``custom_hooks`` lists them."""
    min_head_count = 1

    def __init__(self, warmup: float = 1 / 6) -> None:
        self.warmup = check_range("warmup", warmup, 0, 1)
        self.progress = 0.0

    @property
    def active(self) -> bool:
        return self.progress >= self.warmup

    def correct(self, annotations: Annotations, step: Step) -> Annotations:
        """Return the annotations that the RPN and the heads should learn from."""
        return annotations

    def adjust(self, head_pass: HeadPass, annotations: Annotations, step: Step) -> None:
        """Edit a head's targets, or add to its losses, once it has sampled its RoIs."""

    def attach(self, detector: Any) -> None:
        name = type(self).__name__
        if not isinstance(detector, NoiseResistantRCNN):
            raise UsageError(
                f"{name} needs model.type='NoiseResistantRCNN', but the model is {type(detector).__name__}."
            )
        if len(detector.roi_head.get_heads(0)) < self.min_head_count:
            raise UsageError(f"{name} needs model.roi_head.num_heads={self.min_head_count}.")
        if any(type(hook) is type(self) and hook is not self for hook in detector.hooks):
            raise UsageError(f"{name} is in custom_hooks twice.")
        detector.hooks = sorted(
            [*(hook for hook in detector.hooks if hook is not self), self], key=lambda hook: hook.order
        )

    def before_train(self, runner: Runner) -> None:
        check_runner(runner)
        self.attach(get_detector(runner))
        get_detector(runner).monitor = CorrectionMonitor(get_ground_truth(runner.train_dataloader.dataset))

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self.progress = runner.iter / runner.max_iters
        if runner.iter % len(runner.train_dataloader) == 0:
            get_detector(runner).monitor.reset()

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        for name, value in get_detector(runner).monitor.compute_means().items():
            runner.message_hub.update_scalar(f"train/{name}", value)


def get_detector(runner: Runner) -> Any:
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


@HOOKS.register_module()
class CABBCHook(CorrectionHook):
    """Class-agnostic box correction (Eq. 1-3), and the rejection of false positives.

    Args:
        step_size: The paper's alpha, for a 600 x 800 input; it is scaled by each image's area.
        objectness_weight: The paper's lambda.
        discrepancy_weight: 0 leaves only the objectness term.
        reject_above: A box is dropped when every head's background score is above this. The paper's 0.9
            drops many real objects while boxes are loose. 1 drops none.
        reject_limit: If that applies to more than this fraction of a batch, no box is dropped. 1 gives the paper's
            rule, which has no limit.
        step_unit: ``"box"`` measures the step relative to the box's sides, so that it suits every size. The paper has
            ``"pixel"``.
        search_pairs: Replace the gradient step by a search among this many pairs of jittered boxes. The paper has 0.
    """

    def __init__(
        self,
        step_size: float = 100.0,
        objectness_weight: float = 0.1,
        discrepancy_weight: float = 1.0,
        reject_above: float = 0.99,
        reject_limit: float = 0.5,
        step_unit: str = "pixel",
        search_pairs: int = 0,
        **schedule: float,
    ) -> None:
        super().__init__(**schedule)
        if step_unit not in ("pixel", "box"):
            raise UsageError(f"step_unit must be 'pixel' or 'box', got {step_unit!r}.")
        self.settings: dict[str, Any] = {
            "step_unit": step_unit,
            "step_size": check_range("step_size", step_size, 0),
            "objectness_weight": check_range("objectness_weight", objectness_weight, 0),
            "discrepancy_weight": check_range("discrepancy_weight", discrepancy_weight, 0),
            "reject_above": check_range("reject_above", reject_above, 0, 1),
            "reject_limit": check_range("reject_limit", reject_limit, 0, 1),
        }
        self.search_pairs = int(check_range("search_pairs", search_pairs, 0))
        if self.search_pairs:
            self.settings["step_size"] = 0

    def correct(self, annotations: Annotations, step: Step) -> Annotations:
        annotations = dual_head.correct_boxes(annotations, step.judge, **self.settings)
        return dual_head.search_boxes(annotations, step.judge, self.search_pairs) if self.search_pairs else annotations


@HOOKS.register_module()
class SoftLabelHook(CorrectionHook):
    """Soft labels, sharpening and class-specific box refinement (Eq. 4-6).

    Args:
        temperature: The paper's T. Lower is closer to a hard label.
        refinement: The paper's rho, the fraction of the predicted offset that is applied.
    """

    order = 1

    def __init__(self, temperature: float = 0.4, refinement: float = 0.5, **schedule: float) -> None:
        super().__init__(**schedule)
        self.temperature = check_range("temperature", temperature, 0.001)
        self.refinement = check_range("refinement", refinement, 0)

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        runner.logger.info(
            "Training with the paper's method. AdaptiveCorrectionHook measured stronger and needs no noise settings: "
            "see the config voc_noise40_40_adaptive, or docs/choosing.md."
        )

    def correct(self, annotations: Annotations, step: Step) -> Annotations:
        return dual_head.correct_labels(annotations, step.judge, self.temperature, self.refinement)
