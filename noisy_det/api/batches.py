"""Judge a new batch with the fitted models and the decisions of an earlier audit."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..audit.batch import apply_habit_decisions, read_habit_acceptance
from ..audit.storage.layout import LEDGER, MODELS, SUMMARY
from ..audit.storage.state import read_ledger, read_state
from ..corrector.detection import DetectionEstimates, PretrainedModels
from ..corrector.labels.pipeline import build_label_estimates
from ..corrector.reference.comparison import Reference
from ..data import Dataset
from ..data.added_classes import add_classes
from ..data.dataset import PathLike
from ..data.io.files import digest_files
from ..data.records import Array, ImageBoxes, concatenate_annotations
from ..data.results.estimates import Estimates
from ..data.results.evidence import BatchReport
from ..data.results.image_issues import LEAK, NO_CLASS, ImageIssue
from ..features.backbone import Backbone
from ..features.networks import BackboneLike
from ..features.segmenter import NONE
from ..utils.errors import UsageError, wrap_read_errors
from .image_embeddings import ImageEmbeddings
from .stored_models import StoredModels

MIN_ISSUE_CONFIDENCE = 0.5
MAX_LISTED_CLASSES = 5


class ImageComparison(NamedTuple):
    """The batch's images against the audit's.

    Attributes:
        is_familiar: Marks the embedded images that are enough like the audit's to be judged.
        issues: The leaks and the unfamiliar images.
        leaks: As in :class:`~noisy_det.data.results.evidence.BatchReport`.
    """

    is_familiar: Tensor
    issues: list[ImageIssue]
    leaks: list[dict[str, str]]


class EarlierAudit:
    """An audit directory, as a batch uses it. Neither its data set nor its images are read."""

    def __init__(self, directory: PathLike) -> None:
        self.directory = Path(directory)
        self.settings = read_state(self.directory).get("settings") or {}
        if not (self.directory / MODELS).is_file():
            raise UsageError(self._explain_missing_models())
        self.models = StoredModels.read(self.directory)
        self.decisions = read_ledger(self.directory).get_active_decisions()
        with wrap_read_errors(str(self.directory / SUMMARY)):
            self.habit_acceptance = read_habit_acceptance(json.loads((self.directory / SUMMARY).read_bytes()))
        model = self.models.detection or self.models.labels
        assert model is not None
        self.known_labels = model.known_labels.tolist()
        self.known_classes = [self.models.classes[label] for label in self.known_labels]

    def _explain_missing_models(self) -> str:
        if "from_audit" not in self.settings:
            return (
                f"{self.directory} has no stored models, since an earlier release or another command wrote it. To "
                f"make an audit that has them and keeps these decisions, run `noisy-det clean DATA --verified "
                f"{self.directory} --out NEW` on its data set, and then use --from-audit NEW."
            )
        if self.settings["from_audit"]:
            return f"{self.directory} is itself a batch, and has no models. Name the audit that it was judged by."
        return (
            f"{self.directory} has no {MODELS}. Either it was deleted, or the audit's run could fit no model. Run "
            "`noisy-det clean` on the old and the new images together."
        )

    def compute_digest(self) -> str:
        return digest_files([self.directory / MODELS, self.directory / LEDGER])

    def prepare_dataset(self, dataset: Dataset) -> Dataset:
        """Check that the models apply to ``dataset``, and return it with all classes that they may propose."""
        if dataset.task != self.models.task:
            raise UsageError(f"{self.directory} is of a {self.models.task} set, and the batch is for {dataset.task}.")
        if set(self.known_classes).isdisjoint(dataset.classes):
            listed, known = (", ".join(names[:MAX_LISTED_CLASSES]) for names in (dataset.classes, self.known_classes))
            raise UsageError(
                f"Classes are matched by name, and the batch's ({listed}) are none of {self.directory}'s ({known})."
            )
        width = self.models.images.descriptors.embeddings.shape[-1]
        expected_width = None if self.settings["backbone"] else width
        if (None if dataset.embeddings is None else dataset.embeddings.shape[1]) != expected_width:
            basis = f"embeddings of width {width}" if expected_width else "images, without precomputed embeddings"
            raise UsageError(f"{self.directory} was made from {basis}, so the batch must be too.")
        return add_classes(dataset, self.known_classes)

    def choose_backbone(self, backbone: BackboneLike) -> BackboneLike:
        """By default, return the timm name of the audit's backbone if that came from the hub."""
        name, _, weights = (self.settings["backbone"] or "").partition(" ")
        return name if backbone is None and weights.startswith("hub ") else backbone

    def choose_source(self, name: str, given: Any) -> Any:
        """Return ``given`` if the audit used the source ``name``, and else ``"none"``."""
        return given if self.models.detection and name in self.models.detection.source_names else NONE

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        """Refuse the ``settings`` under which the stored models do not apply."""
        for name in ("backbone", "detector", "segmenter", "resolution"):
            if settings[name] not in (None, self.settings[name]):
                raise UsageError(
                    f"{self.directory} was made with the {name} '{self.settings[name] or 'default'}', and this run has "
                    f"'{settings[name]}'. Give the same --{name} as then."
                )
        if settings["predictions"] and self.choose_source("predictions", True) == NONE:
            raise UsageError(f"{self.directory} did not use --predictions, so it has no model to weigh them with.")

    def compare_images(self, embeddings: ImageEmbeddings) -> ImageComparison:
        known = self.models.images
        names = embeddings.dataset.names
        copies = known.find_copies(embeddings.descriptors)
        unfamiliarity = known.score_unfamiliarity(embeddings.descriptors) * (copies.confidence < MIN_ISSUE_CONFIDENCE)
        issues = [
            ImageIssue(kind, index, -1, round(confidence, 4))
            for kind, column in ((LEAK, copies.confidence), (NO_CLASS, unfamiliarity))
            for index, confidence in zip(embeddings.indices, column.tolist(), strict=True)
            if confidence >= MIN_ISSUE_CONFIDENCE
        ]
        originals = dict(zip(embeddings.indices, copies.indices.tolist(), strict=True))
        pairs = [(issue.image, originals[issue.image]) for issue in issues if issue.kind == LEAK]
        leaks = [
            {"image": names[index], "audit_image": known.names[original], "audit_split": known.splits[original]}
            for index, original in pairs
        ]
        return ImageComparison(unfamiliarity < MIN_ISSUE_CONFIDENCE, issues, leaks)

    def estimate_boxes(
        self,
        images: Sequence[ImageBoxes],
        classes: Sequence[str],
        backbone: Backbone,
        models: PretrainedModels,
        reference: Reference | None,
        **options: Any,
    ) -> DetectionEstimates:
        """Return estimates in the batch's ``classes``. ``options`` are those of ``DetectionModel.predict``."""
        assert self.models.detection is not None
        label_map = self._map_labels(classes)
        if reference:
            converted = {index: self._convert_image(image, label_map) for index, image in reference.images.items()}
            reference = reference._replace(images=converted)
        images = [self._convert_image(image, label_map) for image in images]
        results = self.models.detection.predict(images, backbone, models, reference=reference, **options)
        estimates, corrector_estimates = (_restore_labels(result, label_map) for result in results)
        return DetectionEstimates(apply_habit_decisions(estimates, self.habit_acceptance, classes), corrector_estimates)

    def estimate_labels(self, images: Sequence[ImageBoxes], classes: Sequence[str], embeddings: Tensor) -> Estimates:
        """Return estimates in the batch's ``classes``."""
        assert self.models.labels is not None
        label_map = torch.as_tensor(self._map_labels(classes))
        labels = label_map[concatenate_annotations(images)[2]]
        population = self.models.images.descriptors.embeddings[self.models.labels.training_rows].float()
        class_count = len(self.models.classes) + len(classes)
        posterior, is_review_only = self.models.labels.predict(embeddings, labels, population, class_count)
        estimates = build_label_estimates(images, posterior[:, label_map])
        estimates.is_review_only = is_review_only.numpy()
        return estimates

    def build_report(self, dataset: Dataset, comparison: ImageComparison, estimates: Estimates) -> BatchReport:
        used_classes = [dataset.classes[label] for label in np.unique(concatenate_annotations(dataset.images)[2])]
        used_sources = {source.name for source in estimates.report.sources if source.labels}
        source_names = self.models.detection.source_names if self.models.detection else []
        left_out = [f"the evidence of the {name}" for name in source_names if name not in used_sources]
        if any(image.masks for image in dataset.images):
            left_out.append("masks (an annotation that has one can only be relabelled)")
        return BatchReport(
            audit=str(self.directory),
            new_classes=[name for name in used_classes if name not in self.known_classes],
            unfamiliar_images=[dataset.names[issue.image] for issue in comparison.issues if issue.kind == NO_CLASS],
            leaks=comparison.leaks,
            left_out=left_out,
            undetected_rate=self.models.undetected_rate,
        )

    def _map_labels(self, classes: Sequence[str]) -> Array:
        """Return the audit's label for each of ``classes``. The classes that it lacks get distinct higher labels."""
        labels = {key: label for label, key in enumerate(_number_repeats(self.models.classes))}
        return np.array([labels.get(key, len(labels) + index) for index, key in enumerate(_number_repeats(classes))])

    def _convert_image(self, image: ImageBoxes, label_map: Array) -> ImageBoxes:
        """An annotation of an unknown class is ignored, so that no object is added on it."""
        labels = label_map[image.labels]
        return image._replace(labels=labels, is_ignored=image.is_ignored | ~np.isin(labels, self.known_labels))


def _number_repeats(names: Sequence[str]) -> list[tuple[str, int]]:
    """Pair each name with the number of its occurrence, since a COCO file may give two categories one name."""
    counters: dict[str, Iterator[int]] = defaultdict(itertools.count)
    return [(name, next(counters[name])) for name in names]


def _restore_labels(estimates: Estimates, label_map: Array) -> Estimates:
    """Invert ``label_map`` in a copy of ``estimates``."""
    inverse = np.zeros(label_map.max() + 1, np.int32)
    inverse[label_map] = np.arange(len(label_map))
    sources = [use._replace(labels=tuple(inverse[list(use.labels)].tolist())) for use in estimates.report.sources]
    habits = [habit._replace(label=int(inverse[habit.label])) for habit in estimates.report.habits]
    report = replace(estimates.report, sources=tuple(sources), habits=tuple(habits))
    found_labels = inverse[estimates.found_labels].astype(int)
    return replace(estimates, top_classes=inverse[estimates.top_classes], found_labels=found_labels, report=report)
