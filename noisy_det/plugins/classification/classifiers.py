"""Classifiers for ``ArrayDataset``, which take a batch's labels as one tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.logging import MessageHub
from mmengine.model import BaseDataPreprocessor, BaseModel
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ...papers.classifier_baselines import compute_co_teaching_loss


class _Normaliser(BaseDataPreprocessor):
    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("scale", 1 / torch.tensor(std)[:, None, None], persistent=False)
        self.register_buffer("offset", -torch.tensor(mean)[:, None, None] * self.scale, persistent=False)

    def forward(self, data: dict[str, Tensor], training: bool = False) -> dict[str, Tensor]:
        data = self.cast_data(data)
        return data | {"inputs": torch.addcmul(self.offset, data["inputs"].float(), self.scale)}


@MODELS.register_module()
class ArrayClassifier(BaseModel):
    """Any mmpretrain backbone, pooled if it gives a map, under a linear layer and cross-entropy.

    Args:
        backbone: Its config.
        channels: Of its last output.
        num_classes: Of the data.
        mean: Of the pixels, for each channel.
        std: Of the pixels, for each channel.
    """

    def __init__(
        self, backbone: dict[str, Any], channels: int, num_classes: int, mean: Sequence[float], std: Sequence[float]
    ) -> None:
        super().__init__(_Normaliser(mean, std))
        self.backbone = MODELS.build(backbone)
        self.head = nn.Linear(channels, num_classes)
        self.backbone.to(memory_format=torch.channels_last)

    def forward(self, inputs: Tensor, labels: Any = None, mode: str = "tensor") -> Any:
        features = self.backbone(inputs)[-1]
        logits = self.head(features.mean((2, 3)) if features.dim() == 4 else features)
        if mode == "loss":
            return {"loss": self.loss(inputs, logits, labels)}
        if mode == "predict":
            scores = logits.float().softmax(1)
            return [
                {"pred_score": score, "gt_label": label} for score, label in zip(scores, labels[:, None], strict=True)
            ]
        return logits

    def loss(self, inputs: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(logits, labels)


@MODELS.register_module()
class CoTeachingClassifier(ArrayClassifier):
    """Co-teaching: a peer network trains alongside, and only the first one predicts.

    Args:
        noise_rate: The fraction of each batch that is dropped in the end.
        ramp_epochs: The epochs over which the dropped fraction rises to ``noise_rate``.
        **kwargs: As for :class:`ArrayClassifier`.
    """

    def __init__(self, noise_rate: float, ramp_epochs: int = 10, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.peer = ArrayClassifier(**kwargs)
        self.noise_rate = noise_rate
        self.ramp_epochs = ramp_epochs

    def loss(self, inputs: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        ramp = min(MessageHub.get_current_instance().get_info("epoch") / self.ramp_epochs, 1)
        return compute_co_teaching_loss(logits, self.peer(inputs), labels, self.noise_rate * ramp)
