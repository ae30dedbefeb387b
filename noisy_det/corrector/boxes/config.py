"""The tunable values of the box corrector."""

from dataclasses import dataclass, field

from ..config import MLPConfig, PUConfig
from .networks.config import FeatureConfig


@dataclass(frozen=True)
class GuardConfig:
    """What is a convention of the data set, and not an error.

    Attributes:
        identical_iou: Two annotations that overlap more than this are one box with two labels.
        multi_label_fraction: A class is a second label if this fraction of its boxes have another.
        min_class_error_rate: A class is review-only if more than this fraction of its boxes are suspect, ...
        max_other_error_rate: ... while less than this fraction of the other classes' boxes are.
        min_swap_count: A class pair is review-only if it has this many suspect labels, ...
        min_swap_auc: ... and their images predict which labels these are with a higher AUC than this.
    """

    identical_iou: float = 0.9
    multi_label_fraction: float = 0.3
    min_class_error_rate: float = 0.5
    max_other_error_rate: float = 0.25
    min_swap_count: int = 8
    min_swap_auc: float = 0.88


@dataclass(frozen=True)
class RuleConfig:
    """Switches for the rules beside the PU classifiers, so that each can be ablated.

    Attributes:
        mostly_loose_mode: Where most boxes are inexact, the proposal stage's noise model decides which boxes move.
        untrained_recount: Where spurious boxes are common, they are also scored without training.
        isolated_calibration: Boxes that overlap no annotation have their own calibrator for being spurious.
        proposal_override: The proposal stage's posterior can raise the probability that a box is loose.
        similarity_ranking: Candidates are also ranked by their similarity to the annotated objects.
        class_guard: The edits of classes and class pairs with systematic errors are review-only.
    """

    mostly_loose_mode: bool = True
    untrained_recount: bool = True
    isolated_calibration: bool = True
    proposal_override: bool = True
    similarity_ranking: bool = True
    class_guard: bool = True


@dataclass(frozen=True)
class BoxConfig:
    """The whole box corrector.

    Attributes:
        classifier: The PU classifier of each kind of error. Its MLP settings also serve to predict an edit's success.
        fusion: The network that weighs the hypotheses for each edge.
        rounds: Of fitting the classifiers for loose and spurious boxes, each with the other's last result.
        min_skill: The least held-out skill of the networks. Below it, their errors would pass for the annotations'.
        min_recall: A kind of error is undetectable if a smaller fraction of its synthetic examples is detected.
        invisible_fraction: The correct annotations whose objects the networks cannot detect.
        mostly_loose_fraction: Above this fraction of inexact boxes, the noise model decides which boxes move.
        common_spurious_fraction: Above this fraction of spurious boxes, they are also scored without training.
        similarity_floor: The part of a candidate's similarity score that does not depend on the PU classifier.
        min_box_pixels: A box with a shorter side is not scored.
        min_images: The least number of annotated images.
    """

    features: FeatureConfig = field(default_factory=FeatureConfig)
    guards: GuardConfig = GuardConfig()
    rules: RuleConfig = RuleConfig()
    classifier: PUConfig = field(default_factory=lambda: PUConfig(MLPConfig(weight_decay=5.0)))
    fusion: MLPConfig = field(default_factory=lambda: MLPConfig(weight_decay=0.1, repeats=1, batch_size=1000))
    rounds: int = 2
    min_skill: float = 0.05
    min_recall: float = 0.15
    invisible_fraction: float = 0.0015
    mostly_loose_fraction: float = 0.6
    common_spurious_fraction: float = 0.1
    similarity_floor: float = 0.25
    min_box_pixels: float = 5
    min_images: int = 16
