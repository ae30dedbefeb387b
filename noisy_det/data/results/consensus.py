"""What a merge of several labellings reports: their reliability, their agreement, and each disputed object."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class LabellingReliability(NamedTuple):
    """One labelling's size, and its estimated rate of each kind of error. A rate is ``None`` if it has no overlap."""

    name: str
    images: int
    annotations: int
    noise: dict[str, float | None]


class ClassAgreement(NamedTuple):
    """The agreement on the objects of one consensus class that two or more labellings cover.

    Attributes:
        name: The class name.
        objects: The number of those objects.
        agreement: The fraction on which all labellings agree in every respect, or ``None`` if there is no object.
        disputed: The number of objects with a disagreement on each of ``class``, ``box`` and ``presence``.
    """

    name: str
    objects: int
    agreement: float | None
    disputed: dict[str, int]


class Answer(NamedTuple):
    """One labelling's class index and box for an object. Both are ``None`` if it omits the object."""

    labelling: int
    label: int | None
    box: Sequence[float] | None


class Dispute(NamedTuple):
    """An object on which the labellings disagree.

    Attributes:
        image: An index into the data set's images.
        row: The object's row in that image, or -1 if the data set lacks it.
        box: The consensus box, which identifies an object without a row.
        answers: One for each labelling that covers the image.
    """

    image: int
    row: int
    box: Sequence[float]
    answers: Sequence[Answer]


class ConsensusReport(NamedTuple):
    labellings: Sequence[LabellingReliability]
    classes: Sequence[ClassAgreement]
    disputes: Sequence[Dispute]

    @classmethod
    def from_json(cls, document: Sequence[Any]) -> "ConsensusReport":
        labellings, classes, disputes = document
        return cls(
            list(map(LabellingReliability._make, labellings)),
            list(map(ClassAgreement._make, classes)),
            [Dispute(image, row, box, list(map(Answer._make, answers))) for image, row, box, answers in disputes],
        )
