"""What an audit stores so that it can judge new batches, and its file format."""

from pathlib import Path
from typing import NamedTuple

from ..audit.storage.layout import MODELS
from ..corrector.detection import DetectionModel
from ..corrector.images.known import KnownImages
from ..corrector.labels.pipeline import ImageLabelModel
from ..corrector.serialization import deserialize, serialize
from ..utils.errors import wrap_read_errors

FORMAT_VERSION = 1


class StoredModels(NamedTuple):
    """The fitted models of an audit.

    Attributes:
        task: Of its data set.
        classes: Their names, which the models' labels index.
        images: The descriptors of its usable images.
        detection: The model of a detection set.
        labels: The model of a classification set.
        undetected_rate: As in :class:`~noisy_det.data.results.evidence.BatchReport`.
    """

    task: str
    classes: list[str]
    images: KnownImages
    detection: DetectionModel | None
    labels: ImageLabelModel | None
    undetected_rate: float

    def to_bytes(self) -> bytes:
        return serialize(self, FORMAT_VERSION)

    @classmethod
    def read(cls, directory: Path) -> "StoredModels":
        with wrap_read_errors(f"the models in {directory / MODELS}"):
            return deserialize((directory / MODELS).read_bytes(), cls, FORMAT_VERSION)
