"""Tunable values of duplicate and outlier detection."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RegistrationConfig:
    """Alignment and comparison of two thumbnails.

    Attributes:
        coarse_sigmas: Of the difference-of-Gaussians filter for the first alignment, in thumbnail pixels.
        fine_sigmas: Of the filter for the second alignment and the comparison.
        step_count: Gauss-Newton steps in each alignment.
        min_coarse_correlation: Pairs below it after the first alignment are rejected.
        min_overlap: The fraction of the image area that both thumbnails must cover.
        tolerance: The accepted ``1 - correlation``, divided by the squared effective rank of the thumbnail.
    """

    coarse_sigmas: tuple[float, float] = (2.0, 5.0)
    fine_sigmas: tuple[float, float] = (0.7, 2.0)
    step_count: int = 3
    min_coarse_correlation: float = 0.6
    min_overlap: float = 0.55
    tolerance: float = 0.0009


@dataclass(frozen=True)
class DuplicateConfig:
    """Grouping of copies and video frames.

    Attributes:
        candidate_count: Nearest neighbours by embedding that each image is registered with.
        pass_count: Rounds of candidate search. Each treats the groups of the previous one as single images.
        max_copy_count: A group with more distinct images is a sequence of frames.
        registration: Verifies the candidate pairs.
    """

    candidate_count: int = 4
    pass_count: int = 3
    max_copy_count: int = 4
    registration: RegistrationConfig = RegistrationConfig()


@dataclass(frozen=True)
class OutlierConfig:
    """Detection of images that belong to no class.

    Attributes:
        neighbour_count: Nearest neighbours that vote.
        min_class_size: Images of smaller classes are never reported.
        max_relative_similarity: An outlier's similarity to every class is below this fraction of the median image's.
    """

    neighbour_count: int = 20
    min_class_size: int = 5
    max_relative_similarity: float = 0.3


DUPLICATE_CONFIG = DuplicateConfig()
OUTLIER_CONFIG = OutlierConfig()
