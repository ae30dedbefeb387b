"""From a data set to an audit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any

from ..audit import THRESHOLD
from ..audit.audit import Audit
from ..audit.batch import keep_masked_annotations
from ..audit.gate import measure_undetected_rate
from ..audit.review.decisions import Decision
from ..audit.review.feedback import ReviewFeedback
from ..audit.review.masks import add_missing_masks
from ..audit.review.verified import as_paths, read_verified
from ..audit.sampling import select_random_part
from ..corrector.detection import fit_detection_model, has_masks
from ..corrector.masks.pipeline import segment_box
from ..corrector.reference.comparison import Reference
from ..data import Dataset, load
from ..data.dataset import PathLike
from ..data.records import DETECTION, ImageBoxes
from ..data.results.estimates import UNKNOWN, Estimates
from ..data.results.image_issues import ImageIssue
from ..data.results.predictions import PredictionsLike
from ..data.validation.defects import Defect
from ..data.validation.inspection import find_defects
from ..features.backbone import Backbone
from ..features.cache import get_cache_budget, get_cache_directory
from ..features.detector import DetectorLike
from ..features.maps import RESOLUTIONS
from ..features.networks import BackboneLike
from ..features.pyramid import Pyramid
from ..features.segmenter import SegmenterLike
from ..utils.devices import choose_device
from ..utils.distributed import SINGLE_PROCESS, ProcessGroup
from ..utils.messages import logger
from ..utils.progress import hide_progress, show_progress
from .batches import EarlierAudit
from .image_embeddings import ImageEmbeddings
from .inputs import Inputs, Verified, collect_report_settings, load_inputs
from .reference import ReferenceLike
from .stage_plan import show_stages
from .stored_models import StoredModels
from .usable_subset import UsableSubset, list_usable_indices, require_usable


def find(
    dataset: Dataset | Any,
    *,
    from_audit: PathLike | None = None,
    threshold: float = THRESHOLD,
    verified: Verified = (),
    predictions: PredictionsLike | None = None,
    reference: ReferenceLike = None,
    group_by: str | None = None,
    max_error_rate: float | None = None,
    backbone: BackboneLike = None,
    detector: DetectorLike = None,
    segmenter: SegmenterLike = None,
    device: str | None = None,
    resolution: int | None = None,
    seed: int = 0,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> Audit:
    """Find the errors in a data set's annotations. Nothing is written but the cache of features.

    The audit covers all splits, the chosen ones first. The others get suggestions, and no edit unless a person agrees.

    Args:
        dataset: A ``Dataset``, or anything that ``load`` takes.
        from_audit: An earlier audit's directory, whose models and decisions judge the data set. Nothing is trained.
        threshold: The confidence from which a correction is applied.
        verified: Review decisions, earlier audits, or CSV files of annotations to keep.
        predictions: The user's detector's results on these images: a path, or the objects that it returned.
        reference: A data set, or its path, with complete and correct annotations for some of the images.
        group_by: A field of the annotations, such as ``annotator`` or ``directory``, to report error rates by.
        max_error_rate: A limit from 0 to 1. The summary's ``gate`` then says whether the data set is within it.
        backbone: A timm name, a weights file or a module. Precomputed embeddings need none.
        detector: A Hugging Face object-detection model's name or directory, or ``"none"``.
        segmenter: SAM 2.1 tiny's weights file, or ``"none"``.
        device: By default CUDA, MPS or else the CPU.
        resolution: The long side that images are judged at. By default it follows from the data.
        seed: Fixes the result.
        process_group: The processes that share the work. Each makes this call, and gets the same audit.
    """
    dataset = dataset if isinstance(dataset, Dataset) else load(dataset)
    report_settings = collect_report_settings(dataset, group_by, max_error_rate)
    inputs = load_inputs(
        dataset,
        from_audit=from_audit,
        threshold=threshold,
        verified=verified,
        predictions=predictions,
        reference=reference,
        backbone=backbone,
        detector=detector,
        segmenter=segmenter,
        device=device,
        resolution=resolution,
        seed=seed,
    )
    run = _Run(inputs, verified, process_group)
    with show_stages(run.whole, inputs.models, is_training=not inputs.earlier_audit):
        audit = run.judge_batch(inputs.earlier_audit) if inputs.earlier_audit else run.fit_and_judge(device)
    audit.settings |= report_settings
    return audit


class _Run:
    """The steps that a run with fitting and a run on a new batch share."""

    def __init__(self, inputs: Inputs, verified: Verified, process_group: ProcessGroup) -> None:
        self.inputs = inputs
        self.process_group = process_group
        self.whole = inputs.dataset.with_others()
        ledger = read_verified(as_paths(verified), self.whole)
        self.defects: Sequence[Defect] = find_defects(inputs.dataset, decode=True)
        require_usable(inputs.dataset, self.defects)
        if inputs.models.segmenter and has_masks(self.whole.images):
            ledger = add_missing_masks(ledger, self.whole, partial(segment_box, segmenter=inputs.models.segmenter))
        self.feedback = ReviewFeedback(self.whole, ledger)
        indices = list_usable_indices(self.whole, self.defects)
        resolution = inputs.settings["resolution"]
        self.embeddings = ImageEmbeddings(self.whole, indices, inputs.backbone, resolution, process_group)

    def fit_and_judge(self, device: str | None) -> Audit:
        """Fit the models on the data set, and store them in its audit."""
        dataset, _, backbone, models, _, _, settings = self.inputs
        detection_model = None
        label_model = None
        corrector_estimates = None
        subset = self._select_subset(self.embeddings.indices)
        if backbone and dataset.task == DETECTION:
            _log_disk_use(subset.images, settings["resolution"] or RESOLUTIONS[0], backbone)
            options = self._collect_options(subset) | {name: settings[name] for name in ("resolution", "seed")}
            detection_model, (estimates, corrector_estimates) = fit_detection_model(
                subset.images, backbone, models, **options
            )
        else:
            label_device = backbone.device if backbone else choose_device(device)
            trusted = self.feedback.trusted[subset.rows]
            label_model, estimates = self.embeddings.fit_label_model(subset.images, trusted, label_device)
        audit = self._create_audit(subset.expand_estimates(estimates), self.embeddings.list_issues())
        self._add_independent_estimates(audit, subset, corrector_estimates)
        if detection_model or label_model:
            audit.models = StoredModels(
                task=dataset.task,
                classes=dataset.classes,
                images=self.embeddings.build_known_images(),
                detection=detection_model,
                labels=label_model,
                undetected_rate=measure_undetected_rate(audit.review, audit.estimates),
            ).to_bytes()
        return audit

    def judge_batch(self, earlier_audit: EarlierAudit) -> Audit:
        """Judge the images that resemble those of ``earlier_audit`` by its models."""
        dataset, _, backbone, models, *_ = self.inputs
        comparison = earlier_audit.compare_images(self.embeddings)
        subset = self._select_subset(list(compress(self.embeddings.indices, comparison.is_familiar)))
        corrector_estimates = None
        if not subset.images:
            estimates = Estimates.unjudged(self.feedback.images)
            estimates.bounds[:] = UNKNOWN
        elif backbone and dataset.task == DETECTION:
            estimates, corrector_estimates = earlier_audit.estimate_boxes(
                subset.images, dataset.classes, backbone, models, **self._collect_options(subset)
            )
            estimates = subset.expand_estimates(estimates)
        else:
            embeddings = self.embeddings.descriptors.embeddings[comparison.is_familiar]
            estimates = earlier_audit.estimate_labels(subset.images, dataset.classes, embeddings)
            estimates = subset.expand_estimates(estimates)
        report = earlier_audit.build_report(self.whole, comparison, estimates)
        estimates.report = replace(estimates.report, batch=report)
        issues = [*comparison.issues, *self.embeddings.list_issues(with_outliers=False)]
        audit = self._create_audit(estimates, issues, earlier_audit.decisions)
        audit.findings = keep_masked_annotations(audit.findings, self.whole.images)
        self._add_independent_estimates(audit, subset, corrector_estimates)
        return audit

    def _select_subset(self, indices: list[int]) -> UsableSubset:
        if self.whole.task == DETECTION:
            indices = _drop_unannotated_splits(indices, self.inputs.dataset)
        return UsableSubset(self.feedback.images, indices, self.defects)

    def _collect_options(self, subset: UsableSubset) -> dict[str, Any]:
        """Return the keyword arguments that fitting and applying a detection model share."""
        dataset, _, _, _, predictions, reference_images, _ = self.inputs
        complete_images = {**reference_images, **self.feedback.complete_images}
        return {
            "predictions": predictions and predictions.select_images(subset.indices),
            "reference": _select_reference(complete_images, self.whole, len(dataset), subset),
            "trusted": self.feedback.trusted[subset.rows],
            "track": hide_progress if self.process_group.rank else show_progress,
            "process_group": self.process_group,
        }

    def _create_audit(
        self, estimates: Estimates, issues: Sequence[ImageIssue], inherited_decisions: Sequence[Decision] = ()
    ) -> Audit:
        audit = self.feedback.create_audit(
            estimates,
            self.inputs.settings["threshold"],
            defects=self.defects,
            settings=self.inputs.settings,
            image_faults=issues,
            edited=len(self.inputs.dataset),
            inherited_decisions=inherited_decisions,
        )
        audit.reference_indices = sorted(self.inputs.reference_images)
        return audit

    def _add_independent_estimates(self, audit: Audit, subset: UsableSubset, estimates: Estimates | None) -> None:
        """A model must not be evaluated on labels that its own predictions have corrected."""
        if estimates and self.inputs.predictions:
            audit.independent_estimates = self.feedback.select_given_rows(subset.expand_estimates(estimates))


def _drop_unannotated_splits(indices: Sequence[int], dataset: Dataset) -> list[int]:
    """A split that came without annotations would teach that objects are background."""
    images = dataset.with_others().images
    annotated_splits = {image.split for image in images if len(image.labels)}
    return [index for index in indices if index < len(dataset) or images[index].split in annotated_splits]


def _select_reference(
    images: Mapping[int, ImageBoxes], whole: Dataset, chosen_count: int, subset: UsableSubset
) -> Reference | None:
    """Renumber the reference images as ``subset`` does, and find those that were drawn at random."""
    subset_indices = {index: subset_index for subset_index, index in enumerate(subset.indices)}
    indices = sorted(images.keys() & subset_indices.keys())
    if not indices:
        return None
    random_indices = select_random_part(
        whole.names[:chosen_count], [index for index in indices if index < chosen_count]
    )
    return Reference(
        {subset_indices[index]: images[index] for index in indices}, [subset_indices[index] for index in random_indices]
    )


def _log_disk_use(images: Sequence[ImageBoxes], resolution: int, backbone: Backbone) -> None:
    logger.info(f"Scoring {len(images)} images on {backbone.device}.")
    if backbone.cache:
        pyramid = Pyramid(images, backbone, resolution)
        cache = f"{get_cache_directory()}, which is limited to {get_cache_budget() / 1e9:g} GB"
        if pyramid.uses_cache:
            logger.info(f"Their features take about {pyramid.feature_bytes / 1e9:.1f} GB in {cache}.")
        else:
            logger.info(f"Their features are not kept: they would not fit in {cache}.")
