"""The interface between the detector and its correction hooks."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from mmdet.structures import DetDataSample

from ...papers.batch import Annotations
from .head_loss import HeadPass
from .judge import HeadJudge


class Step(NamedTuple):
    """The detector's inputs, the samples with their given annotations, and the heads over the batch's features."""

    inputs: Any
    samples: Sequence[DetDataSample]
    judge: HeadJudge


class Corrector(Protocol):
    """The members of a correction hook that the detector uses."""

    order: int

    @property
    def active(self) -> bool: ...

    def correct(self, annotations: Annotations, step: Step) -> Annotations: ...

    def adjust(self, head_pass: HeadPass, annotations: Annotations, step: Step) -> None: ...
