"""The tunable values of the evidence stage."""

from dataclasses import dataclass, field

from ..config import CalibrationConfig


@dataclass(frozen=True)
class TilingConfig:
    """The scale at which a pretrained detector sees the images. Lengths are in pixels of its input.

    Attributes:
        base_area: The area to which a whole image is resized.
        min_object_side: Images are enlarged until the lower quartile of the annotated boxes has this side.
        max_zoom: The limit of that enlargement.
        max_tile_side: An enlarged image is cut into tiles of at most this side.
        overlap: The length that neighbouring tiles share.
        min_score: Detections below it are dropped.
    """

    base_area: int = 512 * 683
    min_object_side: float = 48.0
    max_zoom: float = 2.0
    max_tile_side: int = 1024
    overlap: int = 160
    min_score: float = 0.3


@dataclass(frozen=True)
class TrustConfig:
    """When a source is used. Its agreement with an annotation is its score times its IoU, or 0 without a match.

    Attributes:
        min_probe_agreement: A costly source runs on all images if its mean agreement on a sample reaches this.
        min_probe_images: The sample's least size.
        max_probe_images: Its size if the result is not clear earlier.
        min_class_agreement: A source is used for the classes whose mean agreement reaches this.
        min_matches: A source's class stands for a class of the set only with this many matches.
        min_class_fraction: It also needs this fraction of the matches of one of the two classes.
    """

    min_probe_agreement: float = 0.45
    min_probe_images: int = 3
    max_probe_images: int = 12
    min_class_agreement: float = 0.3
    min_matches: int = 3
    min_class_fraction: float = 0.2


@dataclass(frozen=True)
class UpdateConfig:
    """The Bayesian update of the corrector's probabilities by a source.

    Attributes:
        steps: Of expectation maximisation.
        prior_count: The weight, in examples, of the prior that the source is uninformative.
        plausible_probability: Examples below this probability count proportionally less in the likelihoods.
        temperature: The exponent of the likelihood ratio. It is below 1 since hard objects are hard for every model.
    """

    steps: int = 8
    prior_count: float = 5.0
    plausible_probability: float = 0.1
    temperature: float = 0.7


@dataclass(frozen=True)
class HabitConfig:
    """When findings form a habit.

    Attributes:
        min_cases: The least number of findings.
        max_iou: A class is boxed by habit if its median offset from the sources alone lowers the IoU to this.
        min_similarity: An unannotated detection counts as a skipped object from this similarity.
    """

    min_cases: int = 10
    max_iou: float = 0.85
    min_similarity: float = 0.75


@dataclass(frozen=True)
class EvidenceConfig:
    """The evidence stage.

    Attributes:
        tiling: Of the pretrained detector.
        trust: When a source is used.
        update: Of the corrector's probabilities.
        habits: When findings are grouped.
        calibration: Of the probability that an unannotated detection is an object.
        source_reliability: The fraction of the variance of a confident source's offsets, around its class's median,
            that is the annotators' error. At 0.5 the source and the annotators are equally precise.
        neighbour_count: The annotations that vote on a detection's class.
        similarity_weight: The log odds that one standard deviation of similarity to them adds.
        max_suggestion: The confidence of a finding that may be the annotation policy is scaled to at most this.
    """

    tiling: TilingConfig = TilingConfig()
    trust: TrustConfig = TrustConfig()
    update: UpdateConfig = UpdateConfig()
    habits: HabitConfig = HabitConfig()
    calibration: CalibrationConfig = field(default_factory=CalibrationConfig)
    source_reliability: float = 0.5
    neighbour_count: int = 10
    similarity_weight: float = 0.5
    max_suggestion: float = 0.49
