"""The tunable values of the shared estimators, and the digest that puts a configuration into a cache key."""

import hashlib
from dataclasses import dataclass


def compute_digest(*values: object) -> str:
    """Return 32 hexadecimal digits that identify frozen dataclasses and plain values by their ``repr``."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class MLPConfig:
    """Training of a cross-fitted multilayer perceptron.

    Attributes:
        hidden_size: The number of hidden units.
        steps: The number of Adam steps.
        learning_rate: Adam's step size.
        weight_decay: The L2 penalty, against a loss that is summed over the examples.
        max_examples: The size of the random subset that is trained on.
        repeats: The number of random splits into folds. Averaging them steadies the top of a ranking.
        batch_size: The examples in a step, or ``None`` for all.
    """

    hidden_size: int = 24
    steps: int = 60
    learning_rate: float = 0.02
    weight_decay: float = 15.0
    max_examples: int = 20_000
    repeats: int = 3
    batch_size: int | None = None


@dataclass(frozen=True)
class CalibrationConfig:
    """The priors of the calibrator. Scores are in interquartile ranges of the positives, from their median.

    Attributes:
        prior_negative_count: The error rate has the prior that this many more correct examples would give it.
        tail_quantile: The curves are fitted to the scores above this quantile of the positives.
        negative_slope: The typical decay rate of the correct examples' density against the positives'.
        negative_slope_std: The prior standard deviation of that rate's logarithm.
        smoothing: The kernel width for the counts that replace the curve below ``tail_quantile``.
        severity_tilt: The log ratio by which real errors are rarer at the positives' top rank than at their bottom.
        severity_cutoffs: The ranks among the positives at which real errors may end. Above 1, they do not.
        cutoff_log_prior: The log prior of each cutoff below 1.
        inseparable_fraction: The correct examples that no feature separates, as a fraction of the ranking's 1 - AUC.
        inseparable_floor: A further fraction of all examples that is correct whatever it scores.
        detection_probability: A positive counts towards the recall above this probability.
    """

    prior_negative_count: float = 5.0
    tail_quantile: float = 0.05
    negative_slope: float = 2.1
    negative_slope_std: float = 0.3
    smoothing: float = 0.15
    severity_tilt: float = 0.4
    severity_cutoffs: tuple[float, ...] = (2.0, 0.7, 0.45)
    cutoff_log_prior: float = -1.5
    inseparable_fraction: float = 0.01
    inseparable_floor: float = 0.0
    detection_probability: float = 0.8


@dataclass(frozen=True)
class PUConfig:
    """A positive-unlabeled classifier.

    Attributes:
        ranker: The network that scores the examples.
        calibration: The map from its scores to probabilities.
        suspect_quantile: An unlabeled example that scores above this quantile of the positives is no reliable negative.
    """

    ranker: MLPConfig = MLPConfig()
    calibration: CalibrationConfig = CalibrationConfig()
    suspect_quantile: float = 0.4
