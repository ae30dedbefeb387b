"""The tunable values of learning from reference images."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ReferenceConfig:
    """The priors of the regressions, and the test on held-out reference images.

    Offsets are fractions of a box's side.

    Attributes:
        max_folds: Each reference image is a fold, unless there are more than this.
        max_offset: Larger offsets are clipped, so that one gross error does not decide a regression.
        noise_std: The prior standard deviation of an offset around its prediction.
        source_weight_std: That of the weight of a source's offset.
        effect_std: That of the offset that an edge, a class or a unit of log size adds.
        calibration_penalty: The L2 penalty of the logistic calibration.
        min_errors: A kind of error is learned only from at least this many examples.
        tested_probability: Held-out proposals from this probability are tested.
        min_tested: A learned correction is applied to a class only if it has this many of them.
        min_precision: It also needs this fraction of them to be improvements.
    """

    max_folds: int = 20
    max_offset: float = 0.4
    noise_std: float = 0.1
    source_weight_std: float = 0.3
    effect_std: float = 0.03
    calibration_penalty: float = 0.25
    min_errors: int = 4
    tested_probability: float = 0.6
    min_tested: int = 3
    min_precision: float = 0.85
