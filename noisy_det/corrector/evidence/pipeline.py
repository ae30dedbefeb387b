"""Weigh the sources' evidence, and write the result into a data set's estimates."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.records import Array, ImageBoxes, concatenate_annotations
from ...data.results.estimates import Estimates
from ...data.results.evidence import NO_HABIT, SourceUse
from ...utils.distributed import SINGLE_PROCESS, ProcessGroup
from ...utils.progress import ProgressTracker, hide_progress
from ..box_ops import MIN_SIDE, clip_boxes, compute_box_sizes
from ..structures import Boxes, concatenate_rows, list_ignored_regions, select_rows
from .collection import Collector, SourceEvidence, SourceProfile
from .config import EvidenceConfig
from .habits import HabitRule, find_box_habits, find_omission_habits, mark_box_cases
from .loose_boxes import BoxScores, BoxUpdate, OffsetModel, OffsetPosterior
from .missing_objects import CandidateProposer, Candidates, CandidateUpdate, EmbedBoxes, merge_candidates
from .model_annotations import estimate_false_positives, is_model_made, read_annotation_scores
from .offsets import decode_offsets
from .sources.base import EvidenceSource

DEFAULT_CONFIG = EvidenceConfig()
MIN_PROMPT_PROBABILITY = 0.2


class Annotations(NamedTuple):
    """A data set's boxes, as the sources are compared with them.

    Attributes:
        is_usable: Marks, among all annotations, those that are not ignored and have an area.
        given: Those, each with its most probable class.
        ignored: The others, and the ignored regions.
        image_sizes: ``(images, 2)``.
    """

    is_usable: Array
    given: Boxes
    ignored: Boxes
    image_sizes: Tensor

    @classmethod
    def select(cls, images: Sequence[ImageBoxes], estimates: Estimates) -> "Annotations":
        image, boxes, _ = map(torch.as_tensor, concatenate_annotations(images))
        table = Boxes(image, boxes.float(), torch.as_tensor(estimates.top_classes[:, 0]).long())
        is_ignored = torch.as_tensor(np.concatenate([record.is_ignored for record in images]))
        is_usable = ~is_ignored & (compute_box_sizes(boxes) >= MIN_SIDE).all(1)
        ignored = concatenate_rows([select_rows(table, ~is_usable), list_ignored_regions(images)])
        sizes = torch.tensor([record.size for record in images]).float()
        return cls(is_usable.numpy(), select_rows(table, is_usable), ignored, sizes)

    def read_scores(self, estimates: Estimates) -> BoxScores:
        return BoxScores(*(torch.tensor(getattr(estimates, name)[self.is_usable]) for name in BoxScores._fields))

    def write_scores(self, estimates: Estimates, scores: BoxScores) -> None:
        """Boxes that are still the given ones are not clipped, since a format may allow them outside the image."""
        is_moved = (scores.boxes != self.given.boxes).any(1, keepdim=True)
        boxes = clip_boxes(scores.boxes, self.image_sizes[self.given.image]).where(is_moved, scores.boxes)
        for name, column in scores._replace(boxes=boxes)._asdict().items():
            getattr(estimates, name)[self.is_usable] = column.numpy()


class SourceModel(NamedTuple):
    """All that is fitted for one source. A prompted source has no ``proposer``."""

    name: str
    profile: SourceProfile
    box_update: BoxUpdate
    candidate_update: CandidateUpdate
    proposer: CandidateProposer | None = None


class EvidenceModel(NamedTuple):
    """The sources that earned their use on a data set, their ``offsets`` from its annotations, and its habits."""

    sources: list[SourceModel]
    offsets: OffsetModel | None
    habits: list[HabitRule]


class WeighedEvidence(NamedTuple):
    """The updated estimates, and the evidence behind them, from which reference images can learn more."""

    estimates: Estimates
    annotations: Annotations
    sources: Sequence[SourceEvidence]
    offsets: OffsetPosterior | None
    candidates: Candidates
    model: EvidenceModel


def weigh_evidence(
    images: Sequence[ImageBoxes],
    estimates: Estimates,
    sources: Sequence[EvidenceSource],
    embed: EmbedBoxes,
    *,
    fitted: EvidenceModel | None = None,
    trusted: Array | None = None,
    config: EvidenceConfig = DEFAULT_CONFIG,
    track: ProgressTracker = hide_progress,
    process_group: ProcessGroup = SINGLE_PROCESS,
) -> WeighedEvidence:
    """Update the box corrector's ``estimates`` by the ``sources`` that earn it. Without any, they are unchanged.

    Args:
        images: The data set.
        estimates: The corrector's, which may have judged nothing.
        sources: In the order in which they are tried.
        embed: Returns comparable embeddings of boxes on ``images``.
        fitted: The model of another data set with these classes. Its ``sources`` are then used, and nothing is fitted.
        trusted: Marks the annotations that are known to be correct.
        config: The tunable values.
        track: Shows progress.
        process_group: The processes that share the work. Each makes this call, and gets the same result.
    """
    annotations = Annotations.select(images, estimates)
    given = annotations.given
    scores = annotations.read_scores(estimates)
    candidates = read_candidates(estimates)
    is_open = torch.as_tensor(~(np.zeros_like(estimates.judged) if trusted is None else trusted)[annotations.is_usable])
    model_scores = read_annotation_scores(images)[annotations.is_usable]
    has_policy = not is_model_made(model_scores)
    if not has_policy:
        scores = scores._replace(spurious=estimate_false_positives(given, model_scores, scores.spurious) * is_open)

    prompts = select_rows(Boxes(*candidates[:3]), candidates.probability >= MIN_PROMPT_PROBABILITY)
    given_labels = torch.as_tensor(concatenate_annotations(images)[2][annotations.is_usable])
    class_count = int(torch.cat([given_labels, given.labels, candidates.labels, torch.tensor([0])]).max()) + 1
    collector = Collector(images, given, prompts, class_count, config.trust, track, process_group)
    if fitted:
        update = _apply_sources(fitted.sources, sources, collector, annotations, scores, candidates, embed, config)
    else:
        update = _fit_sources(collector.collect(sources), annotations, scores, candidates, embed, config)
    evidence, source_models, scores, candidates = update
    if not (fitted or estimates.judged.any()):  # Too little data to train on is too little to calibrate on.
        candidates = candidates._replace(probability=candidates.probability * config.max_suggestion)

    offset_model = fitted.offsets if fitted else OffsetModel.fit(given, evidence) if evidence else None
    offsets = offset_model.predict(given, evidence, config) if offset_model and evidence else None
    is_open &= scores.better_box <= config.max_suggestion
    is_case = is_open & (given.labels == given_labels) & (mark_box_cases(offsets, config.habits) if offsets else False)
    rules: list[HabitRule] = []
    if has_policy:
        rules = fitted.habits if fitted else _find_habits(given, offsets, is_case, candidates, config)
    box_groups = [rule.select_boxes(given, is_case) for rule in rules]
    if offsets:
        confidence = offsets.probability * is_open * (config.max_suggestion if has_policy else 1)
        scores = _suggest_boxes(scores, given, offsets, confidence, box_groups)

    estimates = copy.deepcopy(estimates)
    annotations.write_scores(estimates, scores)
    write_candidates(estimates, candidates, annotations.image_sizes)
    omission_groups = [rule.select_candidates(candidates, config.habits) for rule in rules]
    _write_habits(estimates, annotations, rules, box_groups, omission_groups)
    _write_source_use(estimates, sources, evidence)
    model = EvidenceModel(source_models, offset_model, rules)
    return WeighedEvidence(estimates, annotations, evidence, offsets, candidates, model)


def read_candidates(estimates: Estimates) -> Candidates:
    columns = [torch.tensor(getattr(estimates, f"found_{name}")) for name in Candidates._fields if name != "detected"]
    return Candidates._make([*columns, torch.zeros(len(estimates.found_image))])


def write_candidates(estimates: Estimates, candidates: Candidates, image_sizes: Tensor) -> None:
    columns = candidates._replace(boxes=clip_boxes(candidates.boxes, image_sizes[candidates.image]))._asdict()
    del columns["detected"]
    for name, column in columns.items():
        setattr(estimates, f"found_{name}", column.numpy())


class _SourceUpdate(NamedTuple):
    """The sources that were used, their models, and the scores and candidates that they gave."""

    evidence: list[SourceEvidence]
    models: list[SourceModel]
    scores: BoxScores
    candidates: Candidates


def _fit_sources(
    evidence: list[SourceEvidence],
    annotations: Annotations,
    scores: BoxScores,
    candidates: Candidates,
    embed: EmbedBoxes,
    config: EvidenceConfig,
) -> _SourceUpdate:
    """Fit each source to the result of the earlier ones."""
    _, given, ignored, _ = annotations
    models = []
    for used in evidence:
        box_update = BoxUpdate.fit(scores, given, used, config)
        candidate_update = CandidateUpdate.fit(candidates, used, config)
        scores = box_update.apply(scores, given, used)
        candidates = candidate_update.apply(candidates, used, config)
        models.append(SourceModel(used.source.name, used.profile, box_update, candidate_update))
    proposals = []
    for index, used in enumerate(evidence):
        if not used.source.is_prompted:
            proposer, proposed = CandidateProposer.fit(given, ignored, scores.loose, used, embed, config)
            models[index] = models[index]._replace(proposer=proposer)
            proposals.append(proposed)
    return _SourceUpdate(evidence, models, scores, merge_candidates(candidates, proposals))


def _apply_sources(
    models: Sequence[SourceModel],
    sources: Sequence[EvidenceSource],
    collector: Collector,
    annotations: Annotations,
    scores: BoxScores,
    candidates: Candidates,
    embed: EmbedBoxes,
    config: EvidenceConfig,
) -> _SourceUpdate:
    """Apply those of the ``models`` whose source is among ``sources``."""
    _, given, ignored, _ = annotations
    sources_by_name = {source.name: source for source in sources}
    available = [model for model in models if model.name in sources_by_name]
    evidence = [collector.collect_profiled(sources_by_name[model.name], model.profile) for model in available]
    proposals = []
    for model, used in zip(available, evidence, strict=True):
        scores = model.box_update.apply(scores, given, used)
        candidates = model.candidate_update.apply(candidates, used, config)
        if model.proposer:
            proposals.append(model.proposer.predict(given, ignored, used, embed, config))
    return _SourceUpdate(evidence, available, scores, merge_candidates(candidates, proposals))


def _find_habits(
    given: Boxes, offsets: OffsetPosterior | None, is_case: Tensor, candidates: Candidates, config: EvidenceConfig
) -> list[HabitRule]:
    box_rules = find_box_habits(given, offsets, is_case, config.habits) if offsets else ()
    return [*box_rules, *find_omission_habits(given, candidates, config.habits)]


def _suggest_boxes(
    scores: BoxScores, given: Boxes, offsets: OffsetPosterior, confidence: Tensor, groups: Sequence[Tensor]
) -> BoxScores:
    """Propose the sources' box wherever it is likelier to help than the corrector's, and for each case of a habit."""
    uses_source = confidence > scores.better_box
    better_box = torch.maximum(scores.better_box, confidence)
    for rows in filter(len, groups):
        uses_source[rows] = True
        better_box[rows] = better_box[rows].clamp(min=confidence[rows].mean())
    boxes = decode_offsets(offsets.observed, given.boxes).where(uses_source[:, None], scores.boxes)
    return scores._replace(boxes=boxes, better_box=better_box)


def _write_habits(
    estimates: Estimates,
    annotations: Annotations,
    rules: Sequence[HabitRule],
    box_groups: Sequence[Tensor],
    omission_groups: Sequence[Tensor],
) -> None:
    """Both kinds of group have the rows of each of the ``rules``."""
    estimates.found_habit = np.full(len(estimates.found_image), NO_HABIT, np.int32)
    for index, (box_rows, candidate_rows) in enumerate(zip(box_groups, omission_groups, strict=True)):
        estimates.habit[np.flatnonzero(annotations.is_usable)[box_rows.numpy()]] = index
        estimates.found_habit[candidate_rows.numpy()] = index
    estimates.report = replace(estimates.report, habits=tuple(rule.habit for rule in rules))


def _write_source_use(
    estimates: Estimates, sources: Sequence[EvidenceSource], evidence: Sequence[SourceEvidence]
) -> None:
    labels = {used.source: tuple(used.profile.is_trusted.nonzero().flatten().tolist()) for used in evidence}
    uses = tuple(SourceUse(source.name, labels.get(source, ())) for source in sources)
    estimates.report = replace(estimates.report, sources=uses)
