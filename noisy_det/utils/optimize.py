"""Optimization of models with few parameters."""

from collections.abc import Callable

import torch
from torch import Tensor


def minimize_lbfgs(compute_loss: Callable[[], Tensor], parameters: list[Tensor], steps: int) -> None:
    """Minimize ``compute_loss`` by at most ``steps`` iterations of L-BFGS, changing ``parameters`` in place."""
    for parameter in parameters:
        parameter.requires_grad_()
    optimizer = torch.optim.LBFGS(parameters, max_iter=steps, history_size=20, line_search_fn="strong_wolfe")

    def compute_gradient() -> Tensor:
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        return loss.detach()

    optimizer.step(compute_gradient)
    for parameter in parameters:
        parameter.requires_grad_(False)
