"""Draw a trusted set and corrupt the other labels, for experiments."""

from collections.abc import Sequence
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch
from filelock import FileLock
from mmengine.hooks import Hook
from mmengine.registry import HOOKS
from mmengine.runner import Runner
from torch import Tensor

from ...data.records import Array
from ...data.text.csv_text import read_table
from ...features.cache import get_cache_directory
from ...noise import labels as label_noise
from ...utils.errors import UsageError, check_range, wrap_read_errors
from ..engine.cached_result import restart_workers
from ..engine.config_files import get_type_name
from ..engine.ranks import run_on_rank_zero
from .optimisation import Optimisation
from .side_training import Learner, use_seed
from .training_set import TrainingSet

KINDS = ("instance", "symmetric", "class", "file")
# Kept apart from the data set and the runner, which correctors can reach. Only scores come out.
_TRUE_LABELS: WeakKeyDictionary[Runner, Tensor] = WeakKeyDictionary()


@HOOKS.register_module()
class LabelNoiseHook(Hook):
    """Runs before any corrector.

    Args:
        rate: The fraction of the untrusted images that get a wrong label.
        kind: ``instance`` (Chen et al.), ``symmetric``, ``class``, or ``file``.
        trusted: The fraction of all images that keep their label and are marked, equally many of each class.
        seed: Fixes every draw.
        file: For ``file``: a CSV with a ``label_noisy`` column, and a row for each image.
        mistaken_for: For ``class``: what each class turns into. Defaults to the next one.
        epochs: For ``instance``: of the network whose mistakes become the noise. It is kept in the cache directory.
    """

    priority = "HIGHEST"

    def __init__(
        self,
        rate: float = 0.0,
        kind: str = "instance",
        trusted: float = 0.0,
        seed: int = 0,
        file: str | None = None,
        mistaken_for: Sequence[int] = (),
        epochs: int = 20,
    ) -> None:
        if kind not in KINDS or (kind == "file") != bool(file):
            raise UsageError(f"noise.kind is one of {', '.join(KINDS)}, and noise.file goes with file; got {kind!r}.")
        self.rate = check_range("noise.rate", rate, 0, 1)
        self.trusted = check_range("noise.trusted", trusted, 0, 1)
        self.kind = kind
        self.seed = seed
        self.file = file
        self.mistaken_for = mistaken_for
        self.epochs = epochs

    def before_train(self, runner: Runner) -> None:
        data = TrainingSet(runner)
        rng = np.random.default_rng(self.seed)
        truth = data.labels.numpy()
        class_count = len(data.classes)
        trusted = data.trusted.numpy() | label_noise.draw_trusted(truth, class_count, self.trusted, rng)
        noisy = truth.copy()
        untrusted = ~trusted
        if self.file:
            noisy[untrusted] = _read_labels(Path(self.file), len(truth), class_count)[untrusted]
        elif self.kind == "class":
            mistaken_for = np.array(self.mistaken_for or np.roll(np.arange(class_count), -1))
            noisy[untrusted] = label_noise.add_class_conditional_noise(truth[untrusted], mistaken_for, self.rate, rng)
        elif self.kind == "symmetric":
            noisy[untrusted] = label_noise.add_symmetric_noise(truth[untrusted], class_count, self.rate, rng)
        elif self.rate:
            scores = run_on_rank_zero(lambda: self._compute_scores(data))
            noisy[untrusted] = label_noise.add_instance_dependent_noise(truth[untrusted], scores[untrusted], self.rate)
        _TRUE_LABELS[runner] = data.labels
        data.dataset.trusted_marks = torch.from_numpy(trusted)
        data.set_labels(torch.from_numpy(noisy))
        restart_workers(runner)
        runner.logger.info(f"Made {(noisy != truth).sum()} labels wrong, and trusted {trusted.sum()} others.")

    def _compute_scores(self, data: TrainingSet) -> Array:
        """Train the run's network on the true labels, and average its softmax over the epochs."""
        model = {key: value for key, value in data.cfg.model.items() if key not in ("noise_rate", "ramp_epochs")}
        if get_type_name(model) == "CoTeachingClassifier":
            model["type"] = "ArrayClassifier"
        path = get_cache_directory() / "noise-v1" / f"{data.compute_key(model, self.epochs)}.pth"
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")), use_seed(0):
            published = Optimisation({"optimizer": {"type": "SGD", "lr": 0.01, "momentum": 0.5}})
            learner = Learner(model, published, (len(data.labels), len(data.classes)))
            # Without augmentation, so that configs which differ in it share their noise.
            return learner.fit_and_average(data, data.labels, self.epochs, path, "Making the noise", False).numpy()


def score_labels(runner: Runner, given: Tensor, corrected: TrainingSet) -> dict[str, float]:
    """Score labels against the truth behind a run's injected noise, if there is any."""
    if (truth := _TRUE_LABELS.get(runner)) is None:
        return {}
    masks = {"injected_noise": (given != truth)[~corrected.trusted], "label_acc": corrected.labels == truth}
    return {name: float(mask.float().mean()) for name, mask in masks.items()}


def _read_labels(path: Path, image_count: int, class_count: int) -> Array:
    with wrap_read_errors(str(path)):
        _, table, start, column = read_table(path, ["label_noisy"])
        labels = np.array([int(row[column["label_noisy"]]) for row in table[start:] if any(row)])
        if len(labels) != image_count:
            raise UsageError(f"it has {len(labels)} rows for {image_count} images")
        if len(outside := np.flatnonzero((labels < 0) | (labels >= class_count))):
            raise UsageError(f"image {outside[0]} has the label {labels[outside[0]]}, outside 0 to {class_count - 1}")
    return labels
