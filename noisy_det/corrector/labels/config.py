"""Tunable values of the label corrector."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ClassifierConfig:
    """The two leave-one-out classifiers.

    Attributes:
        ridge_penalties: The candidates for the L2 penalty. The one with the least leave-one-out error is used.
        neighbour_count: Nearest neighbours that vote.
        neighbour_axis_count: Leading principal axes in which neighbours are searched.
        min_vote_fraction: Vote fractions are compared on a log scale, down to this value.
    """

    ridge_penalties: tuple[float, ...] = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0)
    neighbour_count: int = 30
    neighbour_axis_count: int = 256
    min_vote_fraction: float = 0.01


@dataclass(frozen=True)
class NoiseModelConfig:
    """The calibration of the scores, and the transition from true classes to labels.

    Attributes:
        step_count: L-BFGS iterations.
        class_penalties: L2 penalties on each class's log scale, bias and error log odds.
        separable_bias_penalty: Added on the bias of separable classes, where a bias would hide one-way errors.
        target_class_penalty: On the log odds that the errors of all classes have for one target class.
        confusion_prior_count: A class's errors count as uniform until about this many labels contradict that.
        max_difficulty_slope: The largest rise of the error log odds from the easiest example to the hardest.
        max_similarity_power: The largest power of the class probabilities that an erroneous label follows.
        trusted_error_rate: Reviewers also err. At 0, one such error would discredit the classifiers everywhere.
        min_error_odds: The fit cannot tell less from 0, and at 0 no error would be suggested.
        min_separability: Instance dependence is allowed from this separability on, and fully from twice as much.
        max_separability: A wider margin makes no classifier more accurate: some real images resemble another class.
        separability_weight: Of the squared log ratio between the fitted confidence and the separability, per example.
    """

    step_count: int = 50
    class_penalties: tuple[float, float, float] = (5.0, 0.05, 2.0)
    separable_bias_penalty: float = 0.5
    target_class_penalty: float = 2.0
    confusion_prior_count: float = 30.0
    max_difficulty_slope: float = 4.0
    max_similarity_power: float = 0.5
    trusted_error_rate: float = 0.02
    min_error_odds: float = 1e-3
    min_separability: float = 3.0
    max_separability: float = 8.0
    separability_weight: float = 0.08


@dataclass(frozen=True)
class IdentifiabilityConfig:
    """The tests for inseparable classes, parent classes and nuisance variables.

    Attributes:
        min_z_score: The significance level of every test, in standard errors.
        min_parent_fraction: A parent class labels at least this fraction of its child's region.
        max_cluster_count: A nuisance variable is assumed to pair at most this many of its values with a class each.
        min_camera_agreement: The Cohen's kappa from which the camera counts as explaining the predicted classes.
    """

    min_z_score: float = 2.5
    min_parent_fraction: float = 0.1
    max_cluster_count: int = 4
    min_camera_agreement: float = 0.8


@dataclass(frozen=True)
class LabelConfig:
    """The label corrector.

    Attributes:
        min_image_count: A classification set with fewer distinct images is not evaluated.
        round_count: Fits of the classifiers and the noise model. The first uses the labels, later ones the posterior.
        min_confidence: Below this mean probability of the most probable class, no label is evaluated.
    """

    min_image_count: int = 16
    round_count: int = 3
    min_confidence: float = 0.6
    classifiers: ClassifierConfig = ClassifierConfig()
    noise_model: NoiseModelConfig = NoiseModelConfig()
    identifiability: IdentifiabilityConfig = IdentifiabilityConfig()


LABEL_CONFIG = LabelConfig()
