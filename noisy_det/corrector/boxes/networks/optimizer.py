"""The optimizer of both networks.

Muon (Jordan et al., "Muon: An optimizer for hidden layers in neural networks", 2024) orthogonalises each matrix's
update. ``torch.optim.Muon`` needs torch 2.9, and takes no batch of matrices.
"""

import torch
from torch import Tensor, nn

from .config import TrainingConfig

MOMENTUM = 0.85
WARMUP_FRACTION = 0.05
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315


def choose_training_steps(example_count: int, config: TrainingConfig) -> int:
    """Return the steps for a network that trains on ``example_count`` tiles or annotations."""
    min_steps, max_steps = config.step_range
    return min(max(int(12 * example_count**0.5), min_steps), max_steps)


class MuonOptimizer:
    """Muon for the ``(folds, outputs, inputs)`` ``matrices`` of ``network``, and AdamW for its other parameters.

    The learning rate rises briefly, and then falls linearly to 0 at ``steps``. No update couples two folds.
    """

    def __init__(self, network: nn.Module, matrices: list[Tensor], steps: int, config: TrainingConfig) -> None:
        self.network = network
        self.steps = steps
        self.config = config
        self.momenta = {matrix: torch.zeros_like(matrix) for matrix in matrices}
        others = [parameter for parameter in network.parameters() if parameter not in self.momenta]
        self.adam = torch.optim.AdamW(others, weight_decay=config.weight_decay, betas=(MOMENTUM, 0.98))

    def minimize(self, loss: Tensor, step: int) -> None:
        """Make the update number ``step``, counted from 0."""
        self.network.zero_grad()
        loss.backward()
        rate = self.config.learning_rate * min((step + 1) / (WARMUP_FRACTION * self.steps), 1 - step / self.steps)
        self.adam.param_groups[0]["lr"] = rate
        self.adam.step()
        with torch.no_grad():
            for matrix, momentum in self.momenta.items():
                gradient = torch.zeros_like(matrix) if matrix.grad is None else matrix.grad
                update = orthogonalize_matrices(gradient.lerp(momentum.lerp_(gradient, 1 - MOMENTUM), MOMENTUM))
                matrix.mul_(1 - rate * self.config.weight_decay).sub_(update, alpha=rate)


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of ``(B, rows, columns)`` matrices close to 1, by a Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize_matrices(matrices.mT).mT
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (matrices.square().sum((1, 2), keepdim=True).sqrt() + 1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), matrices, beta=linear)
    return matrices
