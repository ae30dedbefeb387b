"""The tunable values of the two networks and of the features that they extract."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OverlapConfig:
    """The overlaps at which two boxes are related.

    Attributes:
        correct_iou: A box that overlaps its object's true box this much is correct.
        same_object_iou: Two boxes that overlap more than this are on the same object.
        distinct_iou: Two boxes that overlap less than this are on different objects.
        contained_iof: A box with more than this fraction of its area in a region is inside it.
        min_iou_gain: A moved box is better if its IoU with the true box rises by more than this.
    """

    correct_iou: float = 0.7
    same_object_iou: float = 0.5
    distinct_iou: float = 0.4
    contained_iof: float = 0.7
    min_iou_gain: float = 0.02


@dataclass(frozen=True)
class NoiseConfig:
    """The likelihood of an annotation, given its object.

    Attributes:
        levels: The half-widths of uniform edge noise, as fractions of the side. The first is an exact box.
        search_level: The level, and the label noise, that are assumed while an annotation's object is located. Sharper
            priors would select the seeds that copy the annotation.
        coarse_error: The logistic scale of a coarse edge's error, as a fraction of the side.
        edge_error: The same for a predicted edge.
        cell_error: Added to both, in cells.
        widening: The part of each inexact level's fraction that is assumed to be one level wider.
    """

    levels: tuple[float, ...] = (0.0, 0.1, 0.2, 0.3, 0.4, 0.55)
    search_level: float = 0.4
    coarse_error: float = 0.06
    edge_error: float = 0.03
    cell_error: float = 0.1
    widening: float = 0.6


@dataclass(frozen=True)
class TrainingConfig:
    """The size and the training of both networks.

    Attributes:
        hidden_size: The channels of a hidden layer.
        dropout: Of the input channels.
        batch_size: The tiles, or each fold's windows, in a step.
        learning_rate: The peak of the schedule.
        weight_decay: Decoupled, as in AdamW.
        step_range: The limits on the number of steps.
        jitter_range: The limits of a window's displacement, as a standard deviation relative to the side. The lower
            one also displaces the proposal network's coarse boxes.
    """

    hidden_size: int = 48
    dropout: float = 0.3
    batch_size: int = 32
    learning_rate: float = 0.03
    weight_decay: float = 0.1
    step_range: tuple[int, int] = (150, 1000)
    jitter_range: tuple[float, float] = (0.07, 0.3)


@dataclass(frozen=True)
class ProposalConfig:
    """The proposal network, its training and its candidates.

    Attributes:
        seed_count: The cells that are considered as an annotation's seed.
        max_annotations: The annotations in a step.
        warmup_fraction: The fraction of the steps before the noise is estimated.
        min_accuracy: The held-out accuracy against decoy boxes below which the network moves no box.
        min_mass: The least summed intensity of a candidate.
        tiles_per_side: The pyramid tiles along one side of the network's input.
        min_cells: A box whose side is shorter is invisible to the network.
    """

    seed_count: int = 32
    max_annotations: int = 64
    warmup_fraction: float = 0.3
    min_accuracy: float = 0.7
    min_mass: float = 0.02
    tiles_per_side: int = 2
    min_cells: float = 0.5


@dataclass(frozen=True)
class SimilarityConfig:
    """Candidates from the similarity to annotated objects, which no network has learned to suppress.

    Attributes:
        reference_count: The annotated objects that cells are compared with.
        neighbor_count: The nearest references whose similarities are averaged.
        min_candidates: The similarity peaks of an empty tile. Every four boxes add one.
        min_similarity: The least cosine similarity of a peak.
    """

    reference_count: int = 512
    neighbor_count: int = 5
    min_candidates: int = 2
    min_similarity: float = 0.35


@dataclass(frozen=True)
class RefinementConfig:
    """The training of the refinement network.

    Attributes:
        background_fraction: The windows that contain no object.
        outlier_fraction: The annotated edges that may lie anywhere in their window.
    """

    background_fraction: float = 0.25
    outlier_fraction: float = 0.05


@dataclass(frozen=True)
class SynthesisConfig:
    """The synthetic errors.

    Attributes:
        iou_range: The limits of a loose copy's IoU with its source. Those above ``correct_iou`` are hard negatives.
        count_range: The limits on the number of errors of one kind.
    """

    iou_range: tuple[float, float] = (0.25, 0.82)
    count_range: tuple[int, int] = (1000, 3000)


@dataclass(frozen=True)
class FeatureConfig:
    """All that shapes the two networks and the features of a box. Its digest is part of their cache keys.

    Attributes:
        max_chunk_annotations: The annotations whose features are in memory at once. All models are fitted on one chunk.
        max_training_cells: The size of the training subset: a gigabyte of features, or about 2,600 whole images.
        min_training_images: Its least number of images, however large they are.
        min_cache_overlap: Cached networks are reused if this fraction of the training subset is unchanged.
    """

    overlap: OverlapConfig = OverlapConfig()
    noise: NoiseConfig = NoiseConfig()
    training: TrainingConfig = TrainingConfig()
    proposal: ProposalConfig = ProposalConfig()
    similarity: SimilarityConfig = SimilarityConfig()
    refinement: RefinementConfig = RefinementConfig()
    synthesis: SynthesisConfig = SynthesisConfig()
    max_chunk_annotations: int = 50_000
    max_training_cells: int = 2_000_000
    min_training_images: int = 24
    min_cache_overlap: float = 0.95
