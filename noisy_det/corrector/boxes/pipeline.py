"""The box corrector: fit it on a detection data set, store it, and run it on new images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.records import Array, ImageBoxes, concatenate_annotations
from ...data.results.estimates import UNKNOWN, Estimates
from ...features.backbone import Backbone
from ...features.maps import RESOLUTIONS, compute_box_sides
from ...features.pyramid import Pyramid
from ...utils.devices import fork_seeded_rng
from ...utils.distributed import SINGLE_PROCESS, ProcessGroup
from ...utils.errors import UsageError, wrap_read_errors
from ...utils.messages import logger
from ...utils.output import replace_file
from ...utils.progress import ProgressTracker, hide_progress
from ..labels.pipeline import store_class_posterior, warn_about_review_only
from ..serialization import deserialize, move_model, serialize
from ..structures import Boxes, concatenate_rows, list_ignored_regions, move_to_device, select_rows
from .config import BoxConfig
from .conventions import find_multi_label_boxes, find_secondary_classes
from .decision import Decision, ScoringModels, fit_scoring_models, predict_decision
from .networks.inference import TrainedNetworks, build_image_records, extract_dataset_features, load_or_train_networks
from .networks.subsets import ImageRecord, list_annotation_rows, split_for_fitting, split_into_chunks
from .networks.training import CorrectionContext

FORMAT_VERSION = 1
DEFAULT_CONFIG = BoxConfig()


class ClassMap(NamedTuple):
    """The ascending indices of the classes that a corrector knows, and of those that are usually a second label."""

    known: Tensor
    secondary: Tensor


class Selection(NamedTuple):
    """The annotations that are scored.

    Attributes:
        classes: Of the corrector.
        is_judged: Marks them among all annotations.
        annotations: With labels that index ``classes.known``.
        ignored: The other annotations and the ignored regions.
    """

    classes: ClassMap
    is_judged: Array
    annotations: Boxes
    ignored: Boxes

    def select_trusted(self, trusted: Array | None) -> Tensor:
        marks = np.zeros_like(self.is_judged) if trusted is None else trusted
        return torch.as_tensor(marks[self.is_judged], device=self.annotations.boxes.device)


@dataclass(frozen=True)
class BoxCorrector:
    """A fitted corrector, from :func:`fit_box_corrector` or :meth:`load`.

    Attributes:
        config: That it was fitted with.
        backbone_identity: Of the backbone whose features it takes.
        resolution: The long side of the pyramid's level 0.
        small_box_scale: Of the training set, which selects the pyramid levels for a few new images.
        seed: That it was fitted with.
        classes: Of the training set.
        networks: The PCA projection and each fold's networks.
        scoring: The PU classifiers and their calibrations, the box fusion, the class model and the guard.
    """

    config: BoxConfig
    backbone_identity: str
    resolution: int
    small_box_scale: float
    seed: int
    classes: ClassMap
    networks: TrainedNetworks
    scoring: ScoringModels

    def predict(
        self,
        images: Sequence[ImageBoxes],
        backbone: Backbone,
        *,
        decide: Callable[..., Decision] = predict_decision,
        track: ProgressTracker = hide_progress,
        process_group: ProcessGroup = SINGLE_PROCESS,
    ) -> Estimates:
        """Score new ``images`` without training, at the training set's error rates.

        Their labels must be indices into the training set's class list. A class that it lacked is not scored.
        ``decide`` turns the features into a decision.
        """
        if backbone.identity != self.backbone_identity:
            raise UsageError(f"The corrector needs the backbone '{self.backbone_identity}', not '{backbone.identity}'.")
        selection = select_annotations(images, self.config, backbone.device, self.classes)
        pyramid = Pyramid(images, backbone, self.resolution, self.small_box_scale)
        context = CorrectionContext(
            pyramid, selection.annotations, self.config.features, None, self.seed, track, process_group
        )
        records = build_image_records(context)
        estimates = Estimates.unjudged(images)
        scoring = move_model(self.scoring, backbone.device)
        for chunk in split_into_chunks(records, self.config.features):
            if extracted := extract_dataset_features(context, records, self.networks, chunk):
                decision = decide(scoring, *extracted, selection.ignored, self.config)
                store_decision(estimates, selection, decision, list_annotation_rows(records, chunk))
        return estimates

    def save(self, path: str | Path) -> None:
        """Write one safetensors file."""
        replace_file(Path(path), serialize(self, FORMAT_VERSION))

    @classmethod
    def load(cls, path: str | Path) -> "BoxCorrector":
        with wrap_read_errors(f"the box corrector {path}"):
            return deserialize(Path(path).read_bytes(), cls, FORMAT_VERSION)


def estimate_boxes(
    images: Sequence[ImageBoxes],
    backbone: Backbone,
    *,
    trusted: Array | None = None,
    resolution: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    track: ProgressTracker = hide_progress,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> Estimates:
    """Return the estimates of :func:`fit_box_corrector`, without the corrector."""
    _, estimates = fit_box_corrector(
        images,
        backbone,
        trusted=trusted,
        resolution=resolution,
        steps=steps,
        seed=seed,
        track=track,
        process_group=process_group,
    )
    return estimates


@torch.enable_grad()
def fit_box_corrector(
    images: Sequence[ImageBoxes],
    backbone: Backbone,
    *,
    trusted: Array | None = None,
    resolution: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    config: BoxConfig = DEFAULT_CONFIG,
    track: ProgressTracker = hide_progress,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> tuple[BoxCorrector | None, Estimates]:
    """Fit a corrector, score every visible annotation out of fold, and search for objects without an annotation.

    Args:
        images: The data set.
        backbone: On the device to compute on.
        trusted: Marks the annotations that are known to be correct.
        resolution: The long side at which whole images are processed. Small objects get finer tiles automatically.
        steps: Of each network's training. By default they follow from the size of the data set.
        seed: Fixes the result. The caller's random state is not changed.
        config: The tunable values.
        track: Shows progress.
        process_group: The processes that share the work. Each makes this call, and gets the same result.

    Returns:
        The corrector and the estimates. If no reliable corrector can be fitted, ``None`` and unjudged estimates.
    """
    selection = select_annotations(images, config, backbone.device)
    image_count = len(selection.annotations.image.unique())
    if image_count < config.min_images:
        return _abstain(images, f"{image_count} images have boxes of a usable size, and {config.min_images} are needed")
    pyramid = Pyramid(images, backbone, resolution or RESOLUTIONS[0])
    context = CorrectionContext(pyramid, selection.annotations, config.features, steps, seed, track, process_group)
    records = build_image_records(context)
    with fork_seeded_rng(seed, backbone.device):
        networks = load_or_train_networks(context, records)
    if networks is None:
        return _abstain(images, "all boxes are too small or too elongated for the backbone's cells")
    if networks.state.skill < config.min_skill:
        return _abstain(
            images,
            f"the networks locate objects on held-out images with a skill of {networks.state.skill:.2f}, and "
            f"{config.min_skill} is needed. More annotated images or more training steps may reach it",
        )
    scored = _fit_and_score(context, records, networks, selection, selection.select_trusted(trusted), config)
    if not scored:
        return _abstain(images, "on held-out images the models could not separate annotations from synthetic errors")
    scoring, estimates = scored
    warn_about_review_only(scoring.labels, [f"class index {label}" for label in selection.classes.known.tolist()])
    corrector = BoxCorrector(
        config,
        backbone.identity,
        pyramid.resolution,
        pyramid.small_box_scale,
        seed,
        selection.classes,
        networks,
        scoring,
    )
    return corrector, estimates


def select_annotations(
    images: Sequence[ImageBoxes], config: BoxConfig, device: torch.device, classes: ClassMap | None = None
) -> Selection:
    """Select the annotations that are visible and have one label among ``classes``, by default those of ``images``."""
    image, boxes, labels = map(torch.as_tensor, concatenate_annotations(images))
    table = Boxes(image, boxes.float(), labels)
    is_visible = [(compute_box_sides(record) >= config.min_box_pixels) & ~record.is_ignored for record in images]
    is_judged = torch.as_tensor(np.concatenate(is_visible))
    visible = select_rows(table, is_judged)
    secondary = classes.secondary if classes else find_secondary_classes(visible, config.guards)
    is_judged = is_judged.masked_scatter(is_judged, ~find_multi_label_boxes(visible, secondary, config.guards))
    classes = classes or ClassMap(labels[is_judged].unique(), secondary)
    is_judged &= torch.isin(labels, classes.known)
    annotations = select_rows(table, is_judged)._replace(labels=torch.searchsorted(classes.known, labels[is_judged]))
    ignored = concatenate_rows([select_rows(table, ~is_judged), list_ignored_regions(images)])
    return Selection(classes, is_judged.numpy(), move_to_device(annotations, device), move_to_device(ignored, device))


def build_estimates(
    images: Sequence[ImageBoxes], selection: Selection, decision: Decision, rows: Tensor | slice = slice(None)
) -> Estimates:
    estimates = Estimates.unjudged(images)
    store_decision(estimates, selection, decision, rows)
    return estimates


def store_decision(estimates: Estimates, selection: Selection, decision: Decision, rows: Tensor | slice) -> None:
    """Add to ``estimates`` the ``decision`` on the ascending ``rows`` of ``selection.annotations``."""
    is_decided = np.zeros_like(selection.is_judged)
    is_decided[torch.from_numpy(np.flatnonzero(selection.is_judged))[rows].numpy()] = True
    is_judged = estimates.judged | is_decided
    class_indices = selection.classes.known.numpy()
    edits = move_to_device(decision.edits, "cpu")
    estimates.boxes[is_decided] = edits.boxes.numpy()
    estimates.loose[is_decided] = edits.loose.numpy()
    estimates.better_box[is_decided] = edits.better_box.numpy()
    estimates.spurious[is_decided] = edits.spurious.numpy()
    estimates.is_review_only[is_decided] = decision.is_review_only.cpu().numpy()
    labels = selection.annotations.labels[rows].cpu()
    store_class_posterior(estimates, is_decided, edits.class_posterior, labels, class_indices)
    estimates.judged = is_judged
    missing = move_to_device(decision.missing, "cpu")
    missing = missing._replace(labels=selection.classes.known[missing.labels])
    order = np.concatenate([estimates.found_image, missing.image.numpy()]).argsort(kind="stable")
    for name, column in missing._asdict().items():
        found = np.concatenate([getattr(estimates, f"found_{name}"), column.numpy()])
        setattr(estimates, f"found_{name}", found[order])
    estimates.bounds[1:] = [(0, 0) if is_detectable else UNKNOWN for is_detectable in decision.is_detectable]


def _fit_and_score(
    context: CorrectionContext,
    records: Sequence[ImageRecord],
    networks: TrainedNetworks,
    selection: Selection,
    trusted: Tensor,
    config: BoxConfig,
) -> tuple[ScoringModels, Estimates] | None:
    """Fit the scoring models on the first chunk of the images, and score any other chunks as new images."""
    labels = selection.annotations.labels
    first_chunk, *chunks = split_for_fitting(records, labels.cpu().numpy(), networks.content_keys, config.features)
    rows = list_annotation_rows(records, first_chunk)
    extracted = extract_dataset_features(context, records, networks, first_chunk)
    with fork_seeded_rng(context.seed, labels.device):
        fitted = extracted and fit_scoring_models(*extracted, trusted[rows], selection.ignored, config)
    if not fitted:
        return None
    scoring, decision = fitted
    estimates = build_estimates(context.pyramid.images, selection, decision, rows)
    for chunk in chunks:
        del extracted  # Two chunks' features would double the peak memory.
        if extracted := extract_dataset_features(context, records, networks, chunk):
            rows = list_annotation_rows(records, chunk)
            decision = predict_decision(scoring, *extracted, selection.ignored, config)
            store_decision(estimates, selection, _keep_trusted(decision, labels[rows], trusted[rows]), rows)
    return scoring, estimates


def _keep_trusted(decision: Decision, labels: Tensor, trusted: Tensor) -> Decision:
    """Give the ``trusted`` annotations no probability of any error."""
    edits = decision.edits
    posterior = edits.class_posterior * ~trusted[:, None]
    edits = edits._replace(
        loose=edits.loose * ~trusted,
        better_box=edits.better_box * ~trusted,
        spurious=edits.spurious * ~trusted,
        class_posterior=posterior.scatter_add(1, labels[:, None], trusted[:, None].float()),
    )
    return decision._replace(edits=edits)


def _abstain(images: Sequence[ImageBoxes], reason: str) -> tuple[None, Estimates]:
    logger.warning(f"Judged nothing: {reason}.")
    return None, Estimates.unjudged(images)
