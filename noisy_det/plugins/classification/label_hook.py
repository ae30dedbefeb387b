"""The base of the label correctors: compute a posterior before the first step, train on it, and record it."""

import csv
import io
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from mmengine.runner import Runner
from torch import Tensor

from ...audit.findings import list_findings
from ...audit.storage.tables import escape_formula
from ...audit.training_run import write_training_audit
from ...corrector.labels.identifiability import compute_kappa
from ...corrector.labels.pipeline import build_label_estimates
from ...data.records import CLASSIFICATION, make_classification_record
from ...utils.errors import UsageError, check_version, wrap_read_errors
from ...utils.output import replace_file
from ..engine.cached_result import CachedResultHook, get_config_seed, log_values, restart_workers
from ..engine.ranks import run_on_rank_zero
from .noise_hook import score_labels
from .optimisation import Optimisation
from .side_training import Learner, use_seed
from .training_set import TrainingSet

FORMAT_VERSION = 1
MAX_CLASS_TICKS = 30
# Cohen's kappa is 0 for random predictions and 1 for perfect ones.
MIN_TRUSTED_KAPPA = 0.5
MIN_LABEL_KAPPA = 0.2


class UndertrainedError(Exception):
    """A hook's networks are too inaccurate to correct labels. The hook then keeps all labels."""


class LabelHook(CachedResultHook):
    """Base class. A method implements :meth:`correct`.

    Args:
        trusted: A text file that names the images whose labels are known to be right, one a line.
        audit: Also write the output of ``noisy-det clean`` into the work directory. It needs image files.
        **settings: Of the method. They are part of the key of the stored result.
    """

    priority = "VERY_HIGH"
    checkpoint_key = "noisy_det_labels"

    def __init__(self, trusted: str | None = None, audit: bool = False, **settings: Any) -> None:
        super().__init__()
        self.trusted = trusted
        self.audit = audit
        self.settings = settings

    def correct(self, data: TrainingSet, scratch: Path) -> Tensor:
        """Return each image's ``(N, C)`` class distribution. Files named after ``scratch`` survive an interruption."""
        raise NotImplementedError

    def prepare(self, data: TrainingSet) -> None:
        """Do work that is sharded over the ranks. Every rank calls this before rank 0 calls :meth:`correct`."""

    def apply_posterior(self, data: TrainingSet, posterior: Tensor) -> None:
        data.set_labels(posterior.argmax(1))

    def build_learner(
        self, data: TrainingSet, step_count: int, prediction_shape: tuple[int, ...] = (0,), **overrides: Any
    ) -> Learner:
        """Return a new copy of the run's model, with the run's optimiser set up for about ``step_count`` steps."""
        optimisation = get_optimisation(data).limit_warmup(step_count)
        return Learner({**data.cfg.model, **overrides}, optimisation, prediction_shape)

    def get_recipe(self, data: TrainingSet) -> object:
        """Return what determines the result besides the data."""
        return [self.settings, data.cfg.model, get_optimisation(data), data.get_input_settings()]

    def get_version(self, data: TrainingSet) -> int:
        """Return the algorithm's version. In version 1, auxiliary networks took only the optimiser from the run."""
        return 1 if get_optimisation(data).is_plain else 2

    def before_train(self, runner: Runner) -> None:
        data = TrainingSet(runner)
        if self.trusted:
            data.mark_trusted(self.trusted)
        if self.audit and not data.files:
            raise UsageError("audit=True needs a data set of image files.")
        if data.unlabelled_count:
            runner.logger.warning(f"{data.unlabelled_count} unlabelled images are not evaluated and keep their marker.")
        posterior = self._get_posterior(runner, data)
        given_labels = data.labels
        is_evaluated = posterior.any(1) & ~data.trusted
        self.apply_posterior(data, posterior)
        restart_workers(runner)
        # Eq. 6 of P-LC, where the distributions are one-hot.
        error_probabilities = 1 - posterior[torch.arange(len(given_labels)), given_labels]
        metrics = {"estimated_noise": float(error_probabilities[is_evaluated].sum() / is_evaluated.sum().clamp(min=1))}
        metrics |= score_labels(runner, given_labels, data)
        log_values(runner, type(self).__name__, metrics)
        hint = run_on_rank_zero(
            lambda: self._write_results(Path(runner.work_dir), data, given_labels, posterior, metrics)
        )
        runner.logger.info(f"Changed {int((given_labels != data.labels).sum())} of {len(given_labels)} labels. {hint}")

    def _get_posterior(self, runner: Runner, data: TrainingSet) -> Tensor:
        """Return the stored posterior, which is computed on first use."""
        seed = get_config_seed(runner)
        key = data.compute_key(type(self).__name__, self.settings, runner.cfg.model, runner.cfg.optim_wrapper, seed)

        def compute_posterior(name: str) -> bytes:
            try:
                with use_seed(seed):
                    posterior = self.correct(data, Path(runner.work_dir, f"phase-{name}")).cpu()
                _require_label_agreement(posterior, data.labels)
            except UndertrainedError as error:
                runner.logger.warning(
                    f"Corrected nothing: {error}. Train for longer, trust more images, start from pretrained weights, "
                    "or use AdaptiveLabelHook."
                )
                posterior = data.targets
            return safetensors.torch.save({"posterior": posterior.half(), "version": torch.tensor([FORMAT_VERSION])})

        recipe = [self.get_recipe(data), data.compute_pixel_checksum()]
        content = self.get_or_compute(
            runner, key, recipe, self.get_version(data), compute_posterior, lambda: self.prepare(data)
        )
        with wrap_read_errors(f"the corrected labels in {runner.work_dir}"):
            stored = safetensors.torch.load(content)
            check_version(int(stored["version"]), FORMAT_VERSION)
        return stored["posterior"].float()

    def _write_results(
        self, work_directory: Path, data: TrainingSet, given_labels: Tensor, posterior: Tensor, metrics: object
    ) -> str:
        """Write the result files, and return a sentence that points to them."""
        table_path = work_directory / "corrected_labels.csv"
        replace_file(work_directory / "noise_estimate.json", json.dumps(metrics, indent=1).encode())
        replace_file(table_path, _format_table(data, given_labels))
        replace_file(work_directory / "label_changes.png", _draw_heat_map(data, given_labels))
        if self.audit:
            return f"Review them in {_write_audit(work_directory, data, given_labels, posterior) / 'report.html'}"
        if data.files:
            return f"They are in {table_path}. Set audit=True on the hook for a page that shows them."
        return f"They are in {table_path}."


def get_optimisation(data: TrainingSet) -> Optimisation:
    return Optimisation.from_config(data.cfg, data.count_steps(1))


def require_trusted_accuracy(logits: Tensor, labels: Tensor) -> None:
    """Raise :class:`UndertrainedError` unless the ``(N, C)`` logits predict the trusted ``labels`` well enough."""
    kappa = compute_kappa(logits.argmax(1), labels)
    if kappa < MIN_TRUSTED_KAPPA:
        raise UndertrainedError(
            f"the network's Cohen's kappa on {len(labels)} trusted images is {kappa:.2f}, below {MIN_TRUSTED_KAPPA}"
        )


def _require_label_agreement(posterior: Tensor, labels: Tensor) -> None:
    """Corrections that are unrelated to the given labels come from a network that has not learned the classes."""
    is_evaluated = posterior.any(1)
    kappa = compute_kappa(posterior[is_evaluated].argmax(1), labels[is_evaluated])
    if kappa < MIN_LABEL_KAPPA:
        raise UndertrainedError(
            f"Cohen's kappa between the proposed and the given labels is {kappa:.2f}, below {MIN_LABEL_KAPPA}"
        )


def _format_table(data: TrainingSet, given_labels: Tensor) -> bytes:
    text = io.StringIO()
    class_names = [escape_formula(name) for name in data.classes]
    writer = csv.writer(text)
    writer.writerow(["image", "given", "corrected", "trusted"])
    images = [escape_formula(str(file)) for file in data.files] or data.record_indices.tolist()
    rows = zip(images, given_labels.tolist(), data.labels.tolist(), data.trusted.tolist(), strict=True)
    writer.writerows(
        [image, class_names[given], class_names[corrected], int(trusted)] for image, given, corrected, trusted in rows
    )
    return text.getvalue().encode("utf-8-sig")


def _draw_heat_map(data: TrainingSet, given_labels: Tensor) -> bytes:
    from matplotlib.figure import Figure

    class_count = len(data.classes)
    changes = (given_labels * class_count + data.labels)[given_labels != data.labels]
    change_counts = changes.bincount(minlength=class_count**2).view(class_count, class_count)
    figure = Figure(figsize=(6.5, 5.5), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(axes.imshow(change_counts, cmap="Blues", vmin=0), label="Images")
    axes.set(xlabel="Corrected class", ylabel="Given class")
    if class_count <= MAX_CLASS_TICKS:
        axes.set_xticks(range(class_count), data.classes, rotation=90, parse_math=False)
        axes.set_yticks(range(class_count), data.classes, parse_math=False)
    figure.savefig(buffer := io.BytesIO(), format="png", dpi=110)
    return buffer.getvalue()


def _write_audit(work_directory: Path, data: TrainingSet, given_labels: Tensor, posterior: Tensor) -> Path:
    images = [
        make_classification_record(file.name, file, label)
        for file, label in zip(data.files, given_labels.tolist(), strict=True)
    ]
    estimates = build_label_estimates(images, posterior)
    findings = [
        finding._replace(applied=finding.label == int(data.labels[finding.image]))
        for finding in list_findings(images, estimates, 1)
    ]
    return write_training_audit(work_directory, CLASSIFICATION, data.classes, images, estimates, findings)
