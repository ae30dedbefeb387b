"""The tunable values of the mask corrector. An object's *scale* is the square root of its area."""

from dataclasses import dataclass

from ..config import CalibrationConfig, MLPConfig, PUConfig

# Without hidden units the network is a logistic regression. Hidden units would learn how real errors differ from
# synthetic ones, and rank them with the correct masks.
LOGISTIC_REGRESSION = MLPConfig(hidden_size=0, learning_rate=0.05, weight_decay=5.0)
RANKER = MLPConfig(steps=100, weight_decay=1.0, repeats=1, batch_size=256)
# Against the priors for boxes, the density of correct masks decays faster and real errors are milder.
CALIBRATION = CalibrationConfig(negative_slope=5.0, severity_tilt=0.8, inseparable_fraction=0.0)
ERROR_CLASSIFIER = PUConfig(LOGISTIC_REGRESSION, CALIBRATION)
IMPROVEMENT_CLASSIFIER = MLPConfig(weight_decay=3.0, repeats=1)


@dataclass(frozen=True)
class CandidateConfig:
    """How candidate masks are generated.

    Attributes:
        window_margin: The margin of the window around a prompt box, as a fraction of the box's side.
        grid_size: Candidates are compared on a grid with at most this number squared of cells.
        render_size: The same for the grid on which the selected repair is computed.
        box_expansions: One box prompt for each value, with every edge moved outward by this fraction of the side.
        max_neighbours: The number of other annotations that a candidate is compared with.
        max_neighbour_coverage: A neighbour is removed from a prediction that covers this much more of it than the
            given mask does.
        min_patch_radius: A patch ignores differences that are thinner than twice this fraction of the scale.
        min_component_area: Components and holes below this fraction of a mask's area are removed.
        shift_penalty: The overlap, in cells, that a shift by one cell must gain. It breaks ties.
        score_sharpness: The inverse temperature of the softmax that weights predictions by their predicted IoU.
    """

    window_margin: float = 0.7
    grid_size: int = 64
    render_size: int = 320
    box_expansions: tuple[float, ...] = (0.0, 0.17, 0.4)
    max_neighbours: int = 6
    max_neighbour_coverage: float = 0.6
    min_patch_radius: float = 0.05
    min_component_area: float = 0.04
    shift_penalty: float = 0.02
    score_sharpness: float = 8.0


@dataclass(frozen=True)
class SyntheticErrorConfig:
    """The distribution of the synthetic errors. A pair is the range of a log-uniform distribution.

    Attributes:
        max_count: The number of errors for a data set.
        max_per_image: The number for an image.
        max_per_mask: The number for a mask.
        max_iou: A synthetic error has at most this IoU with its source.
        max_attempts: The number of draws to get below ``max_iou``.
        hint_probability: The probability that the source's box is given as a prompt too.
        hint_std: The jitter of half of those boxes, as a fraction of the side.
        affine_std: Of a translation, as a fraction of the side or of the scale, and of a logarithmic scale factor.
        area_ratio: Of a deformed mask to its source.
        field_amplitude: Of the random field that is added to the distance from the contour, as a fraction of the scale.
        grid_size: The longer side of the grid on which deformations are computed.
    """

    max_count: int = 1500
    max_per_image: int = 5
    max_per_mask: int = 3
    max_iou: float = 0.8
    max_attempts: int = 12
    hint_probability: float = 0.2
    hint_std: float = 0.06
    affine_std: float = 0.2
    area_ratio: tuple[float, float] = (0.35, 2.2)
    field_amplitude: tuple[float, float] = (0.02, 1.0)
    grid_size: int = 96


@dataclass(frozen=True)
class MaskConfig:
    """The mask corrector.

    Attributes:
        candidates: See :class:`CandidateConfig`.
        synthetic_errors: See :class:`SyntheticErrorConfig`.
        ranker: The network that ranks the candidates.
        ranking_sharpness: The inverse temperature of the softmax over candidates in its loss.
        error_classifier: Separates the synthetic errors from the given masks.
        rounds: The number of times that it is fitted.
        improvement_classifier: Predicts whether a wrong mask's candidate is better.
        agreement_penalty: The ridge penalty that shrinks a class's agreement to the data set's, in masks.
        min_mask_count: A data set with fewer masks is not scored.
        min_image_count: The same for images with masks.
        min_mask_area: A mask with fewer pixels is not scored.
        logit_offset_range: The offsets of the segmenter's logits that are tried, in steps of a half.
        logit_offset_mask_count: The number of masks that the offset is fitted to.
        min_hint_probability: From this probability of being better, the box stage's box is a prompt too.
        min_change: A candidate is proposed only if 1 minus its IoU with the given mask reaches this.
        min_proposal_probability: A less probable mask is not stored.
        min_missing_probability: A less probable missing object gets no mask, and is dropped.
        same_object_iou: From this IoU, two masks or boxes are of the same object.
        other_object_iou: Below this IoU with the prediction for its box, a mask is on another object.
        min_iou_gain: The IoU by which a mask for the box must beat one that is on another object.
        swap_probability: The error probability of a mask that fits another annotation's box and not its own.
        max_loose_box_iou: A box is reset to that of its mask only if their IoU is below this.
        min_occluded_fraction: A box is amodal if other masks cover this fraction of its part outside the mask's box.
        max_overlap_increase: A new mask conflicts if this much more of its area is in another mask than before.
        min_cropped_iou: For a box that a reviewer moved, the cropped given mask is kept above this IoU with SAM's.
    """

    candidates: CandidateConfig = CandidateConfig()
    synthetic_errors: SyntheticErrorConfig = SyntheticErrorConfig()
    ranker: MLPConfig = RANKER
    ranking_sharpness: float = 3.0
    error_classifier: PUConfig = ERROR_CLASSIFIER
    rounds: int = 3
    improvement_classifier: MLPConfig = IMPROVEMENT_CLASSIFIER
    agreement_penalty: float = 4.0
    min_mask_count: int = 40
    min_image_count: int = 10
    min_mask_area: int = 16
    logit_offset_range: tuple[int, int] = (-3, 4)
    logit_offset_mask_count: int = 80
    min_hint_probability: float = 0.3
    min_change: float = 0.1
    min_proposal_probability: float = 0.05
    min_missing_probability: float = 0.1
    same_object_iou: float = 0.5
    other_object_iou: float = 0.15
    min_iou_gain: float = 0.05
    swap_probability: float = 0.99
    max_loose_box_iou: float = 0.85
    min_occluded_fraction: float = 0.25
    max_overlap_increase: float = 0.2
    min_cropped_iou: float = 0.75


DEFAULT_CONFIG = MaskConfig()
