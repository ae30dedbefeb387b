"""A small multilayer perceptron for tabular features, trained for all folds at once.

Shapes: N examples; F features; H hidden units; O outputs; M members, one for each repeat and fold; G groups.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, gelu

from ..config import MLPConfig
from .cross_validation import FOLD_COUNT, draw_random_folds

PREDICTION_BATCH_SIZE = 20_000

LossFunction = Callable[[Tensor, Tensor], Tensor]
"""Maps ``(M, B, ..., O)`` outputs and the ``(B,)`` rows that they belong to onto ``(M, B)`` losses."""


class Standardizer(NamedTuple):
    """Z-scores for each feature, clipped at 4 standard deviations."""

    mean: Tensor
    std: Tensor

    @classmethod
    def fit(cls, features: Tensor) -> "Standardizer":
        rows = features.flatten(0, -2)
        return cls(rows.mean(0), rows.std(0, correction=0).clamp(min=1e-3))

    def transform(self, features: Tensor) -> Tensor:
        return ((features - self.mean) / self.std).clamp(-4, 4)


class Layers(NamedTuple):
    """The parameters of M networks with one hidden layer and a linear skip connection."""

    hidden_weight: Tensor
    output_weight: Tensor
    skip_weight: Tensor
    hidden_bias: Tensor
    output_bias: Tensor

    @classmethod
    def initialize(cls, member_count: int, sizes: tuple[int, int, int], device: torch.device) -> "Layers":
        """Draw the parameters for the ``sizes`` F, H and O."""
        inputs, hidden, outputs = sizes
        shapes = (inputs, hidden), (hidden, outputs), (inputs, outputs), (1, hidden), (1, outputs)
        return cls(*(0.1 * torch.randn(member_count, *shape, device=device) for shape in shapes))

    def forward(self, features: Tensor) -> Tensor:
        """Map ``(N, ..., F)`` features to ``(M, N, ..., O)`` outputs."""
        inputs = features.flatten(0, -2).expand(len(self.hidden_weight), -1, -1)
        hidden = gelu(inputs.bmm(self.hidden_weight) + self.hidden_bias)
        outputs = hidden.bmm(self.output_weight) + inputs.bmm(self.skip_weight) + self.output_bias
        return outputs.unflatten(1, features.shape[:-1])

    def compute_squared_norm(self) -> Tensor:
        penalized = self.hidden_weight, self.output_weight, self.skip_weight, self.hidden_bias
        return torch.stack([parameter.square().sum() for parameter in penalized]).sum()


class CrossFittedMLP(NamedTuple):
    """An ensemble in which every group of examples, such as an image, is held out from some members.

    Attributes:
        standardizer: Of the input features.
        layers: The members' parameters.
        is_held_out: ``(M, G)`` whether a member was trained without a group.
    """

    standardizer: Standardizer
    layers: Layers
    is_held_out: Tensor

    @classmethod
    @torch.enable_grad()
    def fit(
        cls,
        features: Tensor,
        weights: Tensor,
        groups: Tensor,
        compute_loss: LossFunction,
        config: MLPConfig,
        output_size: int = 1,
    ) -> "CrossFittedMLP":
        """Minimize the weighted sum of ``compute_loss``.

        Args:
            features: ``(N, ..., F)``. Inner dimensions, such as an example's candidates, share the network.
            weights: ``(N,)`` non-negative. Rows of weight 0 are not trained on.
            groups: ``(N,)`` non-negative integers. A group is never split between folds.
            compute_loss: See :data:`LossFunction`.
            config: The size of the network and its training.
            output_size: O.
        """
        splits = draw_random_folds(int(groups.max()) + 1, config.repeats, groups.device)
        is_held_out = torch.stack([folds == fold for folds in splits for fold in range(FOLD_COUNT)])
        standardizer = Standardizer.fit(features)
        rows = weights.nonzero()[:, 0]
        rows = rows[torch.randperm(len(rows))[: config.max_examples]]
        inputs = standardizer.transform(features[rows])
        member_weights = weights[rows] * ~is_held_out[:, groups[rows]]
        sizes = features.shape[-1], config.hidden_size, output_size
        layers = Layers.initialize(len(is_held_out), sizes, features.device)
        optimizer = torch.optim.Adam([parameter.requires_grad_() for parameter in layers], config.learning_rate)
        batch_count = max(len(rows) // config.batch_size, 1) if config.batch_size else 1
        for step in range(config.steps):
            batch = slice(step % batch_count, None, batch_count)
            losses = compute_loss(layers.forward(inputs[batch]), rows[batch]) * member_weights[:, batch]
            optimizer.zero_grad()
            (batch_count * losses.sum() + config.weight_decay / 2 * layers.compute_squared_norm()).backward()
            optimizer.step()
        return cls(standardizer, Layers(*(parameter.detach() for parameter in layers)), is_held_out)

    def predict(self, features: Tensor, groups: Tensor | None = None) -> Tensor:
        """Return ``(N, ..., O)`` outputs: out of fold for training ``groups``, or all members' mean for new data."""
        batches = self.standardizer.transform(features).split(PREDICTION_BATCH_SIZE)
        outputs = torch.cat([self.layers.forward(batch) for batch in batches], 1)
        if groups is None:
            return outputs.mean(0)
        is_held_out = self.is_held_out[:, groups]
        is_held_out = is_held_out.view(*is_held_out.shape, *[1] * (outputs.dim() - 2))
        return (outputs * is_held_out).sum(0) / (len(outputs) // FOLD_COUNT)

    def predict_logits(self, features: Tensor, groups: Tensor | None = None) -> Tensor:
        """As :meth:`predict`, without the last dimension of a network that has one output."""
        return self.predict(features, groups)[..., 0]


def fit_binary_classifier(
    features: Tensor, targets: Tensor, weights: Tensor, groups: Tensor, config: MLPConfig
) -> CrossFittedMLP:
    """Fit ``(N,)`` ``targets`` in [0, 1] by cross-entropy. The other arguments are :meth:`CrossFittedMLP.fit`'s."""

    def compute_loss(outputs: Tensor, rows: Tensor) -> Tensor:
        batch_targets = targets[rows].float().expand(len(outputs), -1)
        return binary_cross_entropy_with_logits(outputs[..., 0], batch_targets, reduction="none")

    return CrossFittedMLP.fit(features, weights, groups, compute_loss, config)
