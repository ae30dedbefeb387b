"""Train auxiliary networks before the run's training, an epoch at a time and resumably."""

import io
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.device import get_device
from mmengine.optim import build_optim_wrapper
from mmengine.registry import MODELS
from mmengine.runner import set_random_seed
from torch import Tensor, nn

from ...utils.errors import check_version, wrap_read_errors
from ...utils.output import replace_file
from ...utils.progress import show_progress
from ..engine.runner import adapt_optim_wrapper
from .optimisation import Optimisation
from .training_set import TrainingSet

FORMAT_VERSION = 2
EVAL_BATCH_SIZE = 256


class Learner(nn.Module):
    """A new network with its optimiser, and a buffer for the sum of its predictions over the epochs."""

    summed: Tensor

    def __init__(
        self, model: dict[str, Any], optimisation: Optimisation, prediction_shape: Sequence[int] = (0,)
    ) -> None:
        super().__init__()
        self.network = MODELS.build(model)
        self.optimisation = optimisation
        if hasattr(self.network, "init_weights"):
            self.network.init_weights()
        self.register_buffer("summed", torch.zeros(*prediction_shape))
        self.to(get_device())
        self.optimizer = build_optim_wrapper(self.network, adapt_optim_wrapper(optimisation.wrapper))
        self._rates = [group["lr"] for group in self.optimizer.optimizer.param_groups]

    def forward(self, inputs: Tensor) -> Tensor:
        with self.optimizer.optim_context(self.network):
            return self.network(inputs).float()

    def step(self, loss: Tensor, rate_factor: float = 1.0) -> None:
        for group, rate in zip(self.optimizer.optimizer.param_groups, self._rates, strict=True):
            step_count = group.get("steps_done", 0)  # Kept here, it is stored and restored with the optimiser.
            group.update(
                lr=rate * rate_factor * self.optimisation.get_rate_factor(step_count), steps_done=step_count + 1
            )
        self.optimizer.update_params(loss)

    @torch.no_grad()
    def predict(self, data: TrainingSet, rows: Tensor | None = None) -> Tensor:
        """Return the network's outputs for ``rows``, by default for every training image."""
        self.eval()
        batches = (torch.arange(len(data.labels)) if rows is None else rows).split(EVAL_BATCH_SIZE)
        return torch.cat([self(inputs).cpu() for inputs in data.iter_inputs(batches, augment=False)])

    def fit_and_average(
        self, data: TrainingSet, targets: Tensor, epoch_count: int, path: Path, title: str, augment: bool = True
    ) -> Tensor:
        """Train with cross-entropy, and return the softmax that each image got in its steps, averaged over epochs."""
        for _ in iter_resumable_epochs([self], epoch_count, path, title):
            batches = data.shuffle_into_batches(torch.arange(len(targets)))
            for rows, inputs in zip(batches, data.iter_inputs(batches, augment), strict=True):
                logits = self(inputs)
                self.summed[rows] += logits.detach().softmax(1)
                self.step(nn.functional.cross_entropy(logits, targets[rows].to(logits.device)))
        return nn.functional.normalize(self.summed.cpu() + 1e-9, p=1)


def iter_resumable_epochs(learners: Sequence[Learner], epoch_count: int, path: Path, title: str) -> Iterator[int]:
    """Yield the epochs that the checkpoint at ``path`` lacks, and store the learners there after each."""
    completed_count = 0
    parts = [part for learner in learners for part in (learner.train(), learner.optimizer)]
    seed = int(torch.randint(2**30, ()))
    if path.exists():
        completed_count, *states = _read_phase(path)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
    for epoch in show_progress(range(completed_count, epoch_count), title):
        with use_seed(seed + epoch):
            yield epoch
        stored = {"version": FORMAT_VERSION, "phase": [epoch + 1, *(part.state_dict() for part in parts)]}
        torch.save(stored, buffer := io.BytesIO())
        replace_file(path, buffer.getvalue())


def _read_phase(path: Path) -> list[Any]:
    with wrap_read_errors(str(path)):
        stored = torch.load(path, "cpu", weights_only=True)
        if isinstance(stored, list):  # Format 1.
            return stored
        check_version(stored["version"], FORMAT_VERSION)
        return stored["phase"]


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed torch, NumPy and Python inside the block, and restore their states after it."""
    numpy_state = np.random.get_state()
    python_state = random.getstate()
    with torch.random.fork_rng():
        set_random_seed(seed)
        yield
    np.random.set_state(numpy_state)
    random.setstate(python_state)
