"""The adaptive method for any mmdet detector: correct the annotations, then train on them as usual."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from mmdet.registry import HOOKS
from mmengine.device import get_device
from mmengine.runner import Runner

from ... import corrector
from ...audit.findings import KINDS, LOOSE_MASK, build_edits, list_findings
from ...audit.training_run import write_training_audit
from ...corrector.detection import PretrainedModels, estimate_detection_errors, has_masks
from ...data.io.files import digest_files
from ...data.io.images import read_header
from ...data.records import DETECTION, EditedBoxes, ImageBoxes
from ...data.results.estimates import (
    FORMAT_VERSION,
    Estimates,
    compute_fingerprint,
    compute_mask_fingerprint,
    read_format_version,
)
from ...data.results.predictions import Predictions, list_prediction_files, read_predictions
from ...data.validation.defects import is_orientation_ambiguous
from ...features.networks import TimmBackbone
from ...features.segmenter import NONE
from ...utils.distributed import ProcessGroup
from ...utils.errors import UsageError, check_range
from ...utils.progress import hide_progress, show_progress
from ..engine.cached_result import (
    CachedResultHook,
    append_content_digest,
    get_config_seed,
    get_file_sizes,
    log_values,
    restart_workers,
)
from ..engine.ranks import run_on_rank_zero
from ..engine.reporting import redirect_to_runner_log
from .annotation_scores import attach_scores
from .dataset_records import iter_leaf_datasets, read_images, write_edits
from .noisy_dataset import score_edits
from .runner import check_runner

SHORT_KINDS = dict(zip(("class", "box", "spurious", "missing", "mask"), KINDS, strict=True))
FIRST_MASK_VERSION = 3  # Of the estimates' format.
FIRST_EVIDENCE_VERSION = 4


@HOOKS.register_module()
class AdaptiveCorrectionHook(CachedResultHook):
    """Score the training annotations before the first step, and train on the corrected ones.

    The estimates are in the images' own pixels and go in ahead of the pipeline, so no transform disturbs them. They
    are kept in the work directory and in each checkpoint, and are used again only if nothing that shaped them changed.

    Args:
        threshold: The confidence from which a correction is made.
        kinds: The errors to correct, out of ``class``, ``box``, ``spurious``, ``missing`` and ``mask``.
        backbone: Arguments for :class:`noisy_det.features.networks.TimmBackbone`, which extracts the features.
        resolution: The long side that it sees. By default this follows from the boxes' sizes.
        steps: Of the corrector's own training. By default they follow from the number of images.
        audit: Also write findings, corrected annotations and the review page into the work directory.
        segmenter: The file or directory of SAM 2.1 tiny's weights, or ``"none"``. By default they are downloaded.
        predictions: A detector's results on the training images, such as a COCO file.
        detector: A Hugging Face object-detection model's name or directory, or ``"none"``. By default DETR.
    """

    priority = "VERY_HIGH"

    def __init__(
        self,
        threshold: float = 0.5,
        kinds: Sequence[str] = tuple(SHORT_KINDS),
        backbone: dict[str, Any] | None = None,
        resolution: int | None = None,
        steps: int | None = None,
        audit: bool = False,
        segmenter: str | None = None,
        predictions: str | None = None,
        detector: str | None = None,
    ) -> None:
        super().__init__()
        if unknown := set(kinds) - set(SHORT_KINDS):
            raise UsageError(f"kinds may name {', '.join(SHORT_KINDS)}; got {', '.join(sorted(unknown))}.")
        self.threshold = check_range("threshold", threshold, 0, 1)
        self.audit = audit
        self.kinds = [SHORT_KINDS[kind] for kind in kinds]
        self.backbone = dict(backbone or {})
        self.segmenter = segmenter
        self.detector = detector
        self.predictions = Path(predictions) if predictions else None
        self.settings: dict[str, Any] = {"resolution": resolution, "steps": steps}

    def before_train(self, runner: Runner) -> None:
        check_runner(runner)
        datasets = list(iter_leaf_datasets(runner.train_dataloader.dataset))
        parts = [attach_scores(dataset, read_images(dataset)) for dataset in datasets]
        images = [_lock_if_ambiguous(image) for part in parts for image in part]
        classes = datasets[0].metainfo["classes"]
        estimates = self._get_estimates(runner, images)
        findings = list_findings(images, estimates, self.threshold, self.kinds)
        corrected = build_edits(images, findings)
        work_directory = Path(runner.work_dir)
        values = {"changed": _compute_changed_fraction(images, corrected)} | score_edits(datasets, images, corrected)
        rates = {f"estimated_{kind.replace(' ', '_')}": rate for kind, rate in estimates.rates().items()}
        log_values(runner, "Adaptive correction", values | rates)
        advice = "Set audit=True on the hook for a page that shows them."
        if self.audit:
            audit = run_on_rank_zero(
                lambda: write_training_audit(work_directory, DETECTION, classes, images, estimates, findings)
            )
            advice = f"Review them in {audit / 'report.html'}"
        if locked := sum(image.locked for image in images):
            runner.logger.warning(f"Left {locked} images alone: a rotation tag makes their boxes' frame ambiguous.")
        counts = Counter(finding.kind for finding in findings if finding.applied)
        kinds = [kind for kind in self.kinds if kind != LOOSE_MASK or estimates.has_masks]
        runner.logger.info(
            f"Judged {estimates.judged.sum()} of {len(estimates.judged)} annotations in {len(images)} images. "
            f"Corrections: {', '.join(f'{counts[kind]} {kind}' for kind in kinds)}. {advice}"
        )

        remaining = iter(corrected)
        for dataset, part in zip(datasets, parts, strict=True):
            write_edits(dataset, [next(remaining) for _ in part])
        restart_workers(runner)

    def _get_estimates(self, runner: Runner, images: list[ImageBoxes]) -> Estimates:
        open_models = cache(lambda: self._open_models(runner, images))

        @cache
        def estimate_on_all_ranks() -> Estimates:
            process_group = ProcessGroup.from_default_group()
            with redirect_to_runner_log():
                return estimate_detection_errors(
                    images,
                    TimmBackbone(**self.backbone).to(get_device()),
                    open_models(),
                    predictions=self._read_predictions(runner, images),
                    seed=get_config_seed(runner),
                    track=hide_progress if process_group.rank else show_progress,
                    process_group=process_group,
                    **self.settings,
                )

        files = [image.file for image in images]
        recipe = self.backbone | run_on_rank_zero(lambda: self._describe_evidence(open_models(), images))
        key = compute_fingerprint(images, self.backbone, self.settings, get_config_seed(runner), get_file_sizes(files))
        stored = self.get_or_compute(
            runner,
            append_content_digest(key, files),
            recipe,
            corrector.ALGORITHM_VERSION,
            lambda _: estimate_on_all_ranks().to_bytes(),
            estimate_on_all_ranks,
        )
        return Estimates.from_bytes(stored)

    def _open_models(self, runner: Runner, images: list[ImageBoxes]) -> PretrainedModels:
        """A resumed run keeps the corrections that its weights were trained on, so it gains no model."""
        version = self._get_resumed_version(runner)
        first_segmenter_version = FIRST_MASK_VERSION if has_masks(images) else FIRST_EVIDENCE_VERSION
        detector = self.detector if version >= FIRST_EVIDENCE_VERSION else NONE
        segmenter = self.segmenter if version >= first_segmenter_version else NONE
        with redirect_to_runner_log():
            return PretrainedModels.open(images, detector, segmenter, get_device())

    def _get_resumed_version(self, runner: Runner) -> int:
        stored = self._stored.get("content") if runner._resume else None
        return FORMAT_VERSION if stored is None else read_format_version(stored.cpu().numpy().tobytes())

    def _describe_evidence(self, models: PretrainedModels, images: list[ImageBoxes]) -> dict[str, str]:
        """Identify what shapes the estimates besides the images, the boxes and the settings."""
        description = {name: identity for name, identity in models.get_identities().items() if identity}
        if models.segmenter and has_masks(images):
            description["masks"] = compute_mask_fingerprint(images)
        if self.predictions:
            description["predictions"] = digest_files(list_prediction_files(self.predictions))
        return description

    def _read_predictions(self, runner: Runner, images: list[ImageBoxes]) -> Predictions | None:
        if not self.predictions:
            return None
        datasets = iter_leaf_datasets(runner.train_dataloader.dataset)
        ids = [str(dataset.get_data_info(index).get("img_id")) for dataset in datasets for index in range(len(dataset))]
        return read_predictions(self.predictions, images, ids, len(images))


def _lock_if_ambiguous(image: ImageBoxes) -> ImageBoxes:
    """Lock an image whose boxes may have been drawn before or after its rotation tag was applied."""
    header = read_header(image.file)
    return image._replace(locked=True) if header and is_orientation_ambiguous(header) else image


def _compute_changed_fraction(images: list[ImageBoxes], corrected: list[EditedBoxes]) -> float:
    changed = 0
    for image, (boxes, labels, source, masks) in zip(images, corrected, strict=True):
        rows = source[source >= 0]
        same = (boxes[source >= 0] == image.boxes[rows]).all(1) & (labels[source >= 0] == image.labels[rows])
        same &= ~np.isin(np.flatnonzero(source >= 0), list(masks))
        changed += len(image.labels) - same.sum() + (source < 0).sum()
    return changed / max(sum((~image.is_ignored).sum() for image in images), 1)
