"""How a trained model does on the validation split."""

from typing import NamedTuple


class Score(NamedTuple):
    """One line of the table, as fractions from 0 to 1.

    Attributes:
        name: Of the class, or empty for all of them together.
        support: The number of its validation annotations.
        corrected: The score of the model that trained on the corrected set.
        uncorrected: That of the baseline, if one was trained on the given set.
        low: The lower end of a 95% interval: for ``corrected - uncorrected`` with a baseline, else for ``corrected``.
        high: The upper end.
    """

    name: str
    support: int
    corrected: float
    uncorrected: float | None
    low: float
    high: float


class Validation(NamedTuple):
    """A model's scores against the validation split's labels as given, never as corrected.

    Attributes:
        metric: ``accuracy`` or ``mAP50``.
        split: The name of the validation split.
        images: How many of its images were scored.
        left_out: How many training images were kept from the model as copies of validation or test images.
        overall: For all classes together.
        classes: For each class that the split has.
    """

    metric: str
    split: str
    images: int
    left_out: int
    overall: Score
    classes: list[Score]
