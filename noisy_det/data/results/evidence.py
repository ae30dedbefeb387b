"""What the evidence stage reports about a whole data set: its sources, the annotators' habits, and measured rates."""

from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

NO_HABIT = -1


class Habit(NamedTuple):
    """A systematic error of one class. It may be the annotation policy, so its findings are only ever suggested.

    Attributes:
        kind: The kind of its findings: ``loose box`` or ``missing``.
        label: The class index.
        description: What the cases have in common, such as "boxes are 25% wider than the object".
    """

    kind: str
    label: int
    description: str


class SourceUse(NamedTuple):
    """Whether a source of evidence was used, and for which class indices. None means that it was declined."""

    name: str
    labels: tuple[int, ...]


class RateEstimate(NamedTuple):
    """An estimate from a random sample of images, with a 90% confidence interval."""

    value: float
    low: float
    high: float


class BatchReport(NamedTuple):
    """How a new batch relates to the earlier audit whose models judged it.

    Attributes:
        audit: That audit's directory.
        new_classes: The names of the batch's annotated classes that the models do not know.
        unfamiliar_images: The names of the images that are too unlike the audit's to judge.
        leaks: For each copy of one of the audit's images, its ``image``, the ``audit_image`` and the ``audit_split``.
        left_out: The parts of the audit's method that did not run on the batch.
        undetected_rate: By how much the error rate of the audit's reference images exceeds what its models detect.
    """

    audit: str
    new_classes: list[str]
    unfamiliar_images: list[str]
    leaks: list[dict[str, str]]
    left_out: list[str]
    undetected_rate: float


@dataclass(frozen=True)
class EvidenceReport:
    """The set-level results of the evidence stage.

    Attributes:
        sources: The sources that were available.
        habits: Indexed by ``Estimates.habit`` and ``Estimates.found_habit``.
        reference_image_count: The number of images with complete, correct annotations.
        random_image_count: The number of those that the rates were estimated from.
        rates: By kind of error. Empty without a reference.
        error_count: The number of errors of all kinds in the given annotations. ``None`` without a reference.
        batch: ``None`` unless the set was judged by another audit's models.
    """

    sources: tuple[SourceUse, ...] = ()
    habits: tuple[Habit, ...] = ()
    reference_image_count: int = 0
    random_image_count: int = 0
    rates: dict[str, RateEstimate] = field(default_factory=dict)
    error_count: RateEstimate | None = None
    batch: BatchReport | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "EvidenceReport":
        return cls(
            sources=tuple(SourceUse(name, tuple(labels)) for name, labels in document["sources"]),
            habits=tuple(map(Habit._make, document["habits"])),
            reference_image_count=document["reference_image_count"],
            random_image_count=document["random_image_count"],
            rates={kind: RateEstimate(*rate) for kind, rate in document["rates"].items()},
            error_count=document["error_count"] and RateEstimate(*document["error_count"]),
            batch=document.get("batch") and BatchReport(*document["batch"]),
        )
