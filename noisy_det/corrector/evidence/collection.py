"""Run the sources that earn their cost on a data set, and keep what they say about the classes that they know."""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...data.records import ImageBoxes
from ...utils.distributed import ProcessGroup
from ...utils.messages import logger
from ...utils.progress import ProgressTracker
from ..box_ops import compute_box_sizes, match_boxes
from ..structures import Boxes, concatenate_rows, find_image_rows, select_rows
from .config import TrustConfig
from .matching import CORRECT_IOU, Observations, compute_class_means, map_classes, observe_boxes, suppress_duplicates
from .offsets import compute_class_medians, encode_offsets
from .sources.base import Detections, EvidenceSource, ImageQuery

PROBE_STANDARD_ERRORS = 2.0
LOW_SCORE_QUANTILE = 0.05
SCORE_BIN_QUANTILES = (0.1, 0.4)
TYPICAL_SCORE_QUANTILE = 0.75


class SourceProfile(NamedTuple):
    """How a source's detections relate to the annotations of a data set with C classes.

    Attributes:
        class_weights: From :func:`map_classes`, with zeros for the data set's classes that it is not trusted on.
        low_score: A low quantile of its scores on annotated objects.
        score_bin_edges: Further quantiles of them.
        typical_score: Their upper quartile.
        class_bias: ``(C, 4)`` the median offsets from its boxes to the annotations.
        miss_rate: ``(C,)`` the fraction of the annotations that it does not detect.
    """

    class_weights: Tensor
    low_score: Tensor
    score_bin_edges: Tensor
    typical_score: Tensor
    class_bias: Tensor
    miss_rate: Tensor

    @classmethod
    def fit(cls, annotations: Boxes, observations: Observations, class_weights: Tensor) -> "SourceProfile":
        is_matched = observations.rows >= 0
        scores = observations.scores[is_matched]
        offsets = encode_offsets(annotations.boxes[is_matched], observations.boxes[is_matched])
        class_count = class_weights.shape[1]
        return cls(
            class_weights,
            scores.quantile(LOW_SCORE_QUANTILE),
            scores.quantile(torch.tensor(SCORE_BIN_QUANTILES)),
            scores.quantile(TYPICAL_SCORE_QUANTILE),
            compute_class_medians(offsets, annotations.labels[is_matched], class_count),
            1 - compute_class_means(is_matched.float(), annotations.labels, class_count),
        )

    @property
    def is_trusted(self) -> Tensor:
        """``(C,)`` marks the classes of the data set that the source is used for."""
        return self.class_weights.amax(0) > 0


class SourceEvidence(NamedTuple):
    """One source's detections on the whole data set.

    Attributes:
        source: That made them.
        detections: In the source's classes.
        profile: Of the source, on this data set or on the one that the models were fitted on.
        observations: Of the annotations.
    """

    source: EvidenceSource
    detections: Detections
    profile: SourceProfile
    observations: Observations


class Collector(NamedTuple):
    """The inputs that all sources share.

    Attributes:
        images: The data set.
        annotations: Its usable boxes, ordered by image, with their most probable classes.
        candidates: Boxes that may be missing objects, which a prompted source is also asked about.
        class_count: Exceeds every label.
    """

    images: Sequence[ImageBoxes]
    annotations: Boxes
    candidates: Boxes
    class_count: int
    config: TrustConfig
    track: ProgressTracker
    process_group: ProcessGroup

    def collect(self, sources: Sequence[EvidenceSource]) -> list[SourceEvidence]:
        """Run ``sources`` in order. A costly one is asked only about the classes that no earlier costly one knows."""
        evidence = []
        is_open = torch.ones(self.class_count, dtype=torch.bool)
        for source in sources:
            is_asked = is_open if source.is_costly else torch.ones_like(is_open)
            if not self._should_run(source, is_asked):
                continue
            if used := self._build_evidence(source, self._run_source(source, is_asked), is_asked):
                evidence.append(used)
                is_open = is_open & ~(used.profile.is_trusted & source.is_costly)
            else:
                logger.warning(f"Not using the {source.name}: its boxes match the annotations of no class.")
        return evidence

    def collect_profiled(self, source: EvidenceSource, profile: SourceProfile) -> SourceEvidence:
        """Run a source that has earned its use on another data set with these classes."""
        detections = self._run_source(source, profile.is_trusted)
        detections = select_rows(detections, detections.labels < len(profile.class_weights))
        observations = observe_boxes(self.annotations, detections, profile.class_weights)
        return SourceEvidence(source, detections, profile, observations)

    def _list_prompts(self, is_asked: Tensor) -> Boxes:
        prompts = concatenate_rows([self.annotations, self.candidates])
        prompts = select_rows(prompts, is_asked[prompts.labels])
        return select_rows(prompts, prompts.image.argsort(stable=True))

    def _list_image_indices(self, source: EvidenceSource, prompts: Boxes) -> Sequence[int]:
        return prompts.image.unique().tolist() if source.is_prompted else range(len(self.images))

    def _should_run(self, source: EvidenceSource, is_asked: Tensor) -> bool:
        annotations = select_rows(self.annotations, is_asked[self.annotations.labels])
        if not (len(annotations.image) and source.is_costly):
            return len(annotations.image) > 0
        prompts = self._list_prompts(is_asked)
        image_count = len(self._list_image_indices(source, prompts))
        return self.process_group.run_on_rank_zero(
            lambda: self._probe_source(source, annotations, prompts, image_count)
        )

    def _run_source(self, source: EvidenceSource, is_asked: Tensor) -> Detections:
        prompts = self._list_prompts(is_asked)

        def detect_in_shard(shard: Sequence[int]) -> Iterator[Detections]:
            queries = (ImageQuery(index, self.images[index], _select_image(prompts, index)) for index in shard)
            steps = self.track(shard, f"Running the {source.name}") if source.is_costly else shard
            return (detections for _, detections in zip(steps, source.detect_all(queries), strict=True))

        tables = self.process_group.map_sharded(detect_in_shard, self._list_image_indices(source, prompts))
        detections = concatenate_rows([Detections.from_rows(0, torch.zeros(0, 6)), *tables])
        detections = select_rows(detections, (compute_box_sizes(detections.boxes) > 0).all(1) & (detections.scores > 0))
        return select_rows(detections, suppress_duplicates(detections, CORRECT_IOU))

    def _probe_source(self, source: EvidenceSource, annotations: Boxes, prompts: Boxes, image_count: int) -> bool:
        """Test sequentially whether ``source`` agrees with the annotations of randomly drawn images."""
        indices = annotations.image.unique()
        order = torch.randperm(len(indices), generator=torch.Generator().manual_seed(0))
        agreements = []
        durations = []
        for index in self.track(indices[order[: self.config.max_probe_images]].tolist(), f"Probing the {source.name}"):
            start = time.perf_counter()
            detections = source.detect(index, self.images[index], _select_image(prompts, index))
            durations.append(time.perf_counter() - start)
            agreements.append(
                float(match_boxes(_select_image(annotations, index), detections, detections.scores)[0].mean())
            )
            if _is_conclusive(torch.tensor(agreements), self.config):
                break
        agreement = sum(agreements) / len(agreements)
        result = f"its agreement with the annotations of {len(agreements)} images is {agreement:.2f}"
        if agreement < self.config.min_probe_agreement:
            logger.info(f"Not using the {source.name}: {result}, and {self.config.min_probe_agreement} is needed.")
            return False
        minutes = float(torch.tensor(durations).median()) * image_count / self.process_group.size / 60
        logger.info(
            f"Using the {source.name}: {result}. That adds about {minutes:.1f} minutes; --{source.name} none skips it."
        )
        return True

    def _build_evidence(
        self, source: EvidenceSource, detections: Detections, is_asked: Tensor
    ) -> SourceEvidence | None:
        """Return ``None`` if the source is trusted on no class."""
        weights = map_classes(detections, self.annotations, self.class_count, self.config) * is_asked
        observations = observe_boxes(self.annotations, detections, weights)
        agreement = compute_class_means(observations.scores * observations.iou, self.annotations.labels, len(is_asked))
        weights = weights * (agreement >= self.config.min_class_agreement)
        if not weights.any():
            return None
        observations = observe_boxes(self.annotations, detections, weights)
        profile = SourceProfile.fit(self.annotations, observations, weights)
        return SourceEvidence(source, detections, profile, observations)


def _is_conclusive(agreements: Tensor, config: TrustConfig) -> bool:
    if len(agreements) < config.min_probe_images:
        return False
    standard_error = agreements.std() / len(agreements) ** 0.5
    return bool((agreements.mean() - config.min_probe_agreement).abs() > PROBE_STANDARD_ERRORS * standard_error)


def _select_image(boxes: Boxes, index: int) -> Boxes:
    return select_rows(boxes, find_image_rows(boxes.image, torch.tensor([index]))[0])
