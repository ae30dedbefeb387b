"""Load and check the arguments of a run, and list the settings that shape its result."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..audit.groups.assignment import check_group_field
from ..audit.review.verified import as_paths
from ..corrector import ALGORITHM_VERSION
from ..corrector.detection import PretrainedModels
from ..data import Dataset
from ..data.dataset import PathLike
from ..data.io.files import digest_files
from ..data.records import DETECTION, ImageBoxes
from ..data.results.estimates import compute_fingerprint
from ..data.results.predictions import Predictions, PredictionsLike, load_predictions
from ..features.backbone import Backbone
from ..features.detector import DetectorLike
from ..features.networks import BackboneLike, load_backbone
from ..features.segmenter import SegmenterLike
from ..utils.errors import UsageError, check_range
from .batches import EarlierAudit
from .reference import ReferenceLike, load_reference

Verified = PathLike | Sequence[PathLike]


class Inputs(NamedTuple):
    """The arguments of :func:`~noisy_det.api.finding.find`, loaded and checked.

    Attributes:
        dataset: With the classes of any ``earlier_audit`` added.
        reference_images: By their index in ``dataset.with_others()``, as are those of the ``predictions``.
        settings: All that shapes the findings besides the annotations, as JSON values.
    """

    dataset: Dataset
    earlier_audit: EarlierAudit | None
    backbone: Backbone | None
    models: PretrainedModels
    predictions: Predictions | None
    reference_images: Mapping[int, ImageBoxes]
    settings: dict[str, Any]


def load_inputs(
    dataset: Dataset,
    *,
    from_audit: PathLike | None,
    threshold: float,
    verified: Verified,
    predictions: PredictionsLike | None,
    reference: ReferenceLike,
    backbone: BackboneLike,
    detector: DetectorLike,
    segmenter: SegmenterLike,
    device: str | None,
    resolution: int | None,
    seed: int,
) -> Inputs:
    given_class_count = len(dataset.classes)
    earlier_audit = None if from_audit is None else EarlierAudit(from_audit)
    if earlier_audit:
        dataset = earlier_audit.prepare_dataset(dataset)
        backbone = earlier_audit.choose_backbone(backbone)
        detector = earlier_audit.choose_source("detector", detector)
        segmenter = earlier_audit.choose_source("segmenter", segmenter)
        resolution = resolution or earlier_audit.settings["resolution"]
    whole = dataset.with_others()
    network = load_dataset_backbone(dataset, backbone, device)
    if network and resolution is not None:
        check_range("resolution", resolution, 4 * network.stride, 2048)
    detections = None if predictions is None else load_predictions(predictions, dataset)
    reference_images = load_reference(reference, whole)
    decision_files = [file for path in as_paths(verified) for file in (sorted(path.glob("state/*.json")) or [path])]
    settings = {
        "threshold": check_range("threshold", threshold, 0, 1),
        "seed": check_range("seed", seed, 0, 2**31),
        "from_audit": earlier_audit and earlier_audit.compute_digest(),
        "added_classes": dataset.classes[given_class_count:],
        "resolution": resolution,
        "backbone": network and network.identity,
        "verified": digest_files(decision_files),
        "predictions": detections and detections.compute_digest(),
        "reference": compute_fingerprint(list(reference_images.values())) if reference_images else None,
        "algorithm": ALGORITHM_VERSION,
        "contents": whole.digest(),
        "split": len(dataset),  # The chosen images come first, and only they are edited and trained on.
    }
    models = PretrainedModels()
    if dataset.task == DETECTION:
        models = PretrainedModels.open(whole.images, detector, segmenter, device)
    settings |= models.get_identities()
    if earlier_audit:
        earlier_audit.check_settings(settings)
    return Inputs(dataset, earlier_audit, network, models, detections, reference_images, settings)


def collect_report_settings(dataset: Dataset, group_by: str | None, max_error_rate: float | None) -> dict[str, Any]:
    """Check and return the settings that shape only the summary, so that a finished audit can change them."""
    check_group_field(dataset, group_by)
    if max_error_rate is not None:
        check_range("max_error_rate", max_error_rate, 0, 1)
    return {"group_by": group_by, "max_error_rate": max_error_rate}


def load_dataset_backbone(dataset: Dataset, backbone: BackboneLike, device: str | None) -> Backbone | None:
    if dataset.embeddings is None:
        return load_backbone(backbone, device)
    if backbone is not None:
        raise UsageError("The data set has precomputed embeddings, so no backbone applies.")
    return None
