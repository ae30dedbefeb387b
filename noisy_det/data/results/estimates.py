"""The estimated errors of each annotation of a data set, in the images' pixels, and their file format."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import safetensors.numpy

from ...utils.errors import check_version, wrap_read_errors
from ..masks.encoding import Runs
from ..records import Array, ImageBoxes, concatenate_annotations
from .consensus import ConsensusReport
from .evidence import NO_HABIT, EvidenceReport

FORMAT_VERSION = 5
TOP_CLASSES = 5
STORED_NAMES = {
    "better_box": "gain",
    "top_probabilities": "top_chances",
    "found_probability": "found_chance",
    "found_similarity": "found_likeness",
    "is_review_only": "held",
}
FAULTS = "wrong class", "loose box", "spurious", "missing"
UNKNOWN = 0.0, 1.0
LOOSE_MASK = "loose mask"
MASK_COLUMNS = "masks", "found_masks"
SET_LEVEL_FIELDS = "bounds", "report", "consensus"


@dataclass
class Estimates:
    """One row for each of N annotations, in the data set's order, and for each of M objects that seem to lack one.

    Attributes:
        judged: ``(N,)``. The other rows repeat the annotation, with no doubt.
        boxes: ``(N, 4)`` the expected true box.
        better_box: ``(N,)`` the probability that it is clearly better than the given box.
        loose: ``(N,)`` the probability that the given box is not exact.
        top_classes: ``(N, 5)`` the likeliest classes, best first.
        top_probabilities: ``(N, 5)`` their probabilities.
        wrong_class: ``(N,)`` the probability that the given class is not the true one.
        spurious: ``(N,)`` the probability that there is no object.
        found_image: ``(M,)`` image indices.
        found_boxes: ``(M, 4)``.
        found_labels: ``(M,)``.
        found_probability: ``(M,)`` the probability that there is an object.
        found_similarity: ``(M,)`` a score in [0, 1] that ranks the candidates whose probability cannot be estimated.
        is_review_only: ``(N,)`` marks what may be the set's convention. Edits to it are only suggested.
        bounds: ``(4, 2)`` a 90% interval for the rate of those errors of each of ``FAULTS`` that are as evident as
            the synthetic ones. ``UNKNOWN`` where the kind was not detectable, and zeros where no interval was made.
        loose_mask: ``(N,)`` the probability that the given mask is faulty, or NaN if none was judged.
        masks: ``(N,)`` a better mask or ``None``. Where there is one, ``boxes`` has its box.
        better_mask: ``(N,)`` the probability that it is nearer to the truth than the given one.
        mask_agreement: ``(N,)`` the IoU of the given mask with the segmenter's for its box, or NaN.
        found_masks: ``(M,)`` a mask or ``None``. Empty if no mask was judged.
        found_fit: ``(M,)`` the probability that the mask is right if there is an object. Empty likewise.
        habit: ``(N,)`` the index in ``report.habits`` of the habit that a move would correct, or ``NO_HABIT``.
        found_habit: ``(M,)`` the same for an addition. Empty if no evidence was weighed.
        report: The results that concern the whole set.
        consensus: The report of a merge of several labellings, or ``None``.
    """

    judged: Array
    boxes: Array
    better_box: Array
    loose: Array
    top_classes: Array
    top_probabilities: Array
    wrong_class: Array
    spurious: Array
    found_image: Array
    found_boxes: Array
    found_labels: Array
    found_probability: Array
    found_similarity: Array
    is_review_only: Array
    bounds: Array
    loose_mask: Array
    masks: Array
    better_mask: Array
    mask_agreement: Array
    found_masks: Array
    found_fit: Array
    habit: Array
    found_habit: Array
    report: EvidenceReport
    consensus: ConsensusReport | None = None

    @classmethod
    def unjudged(cls, images: Sequence[ImageBoxes]) -> "Estimates":
        _, boxes, labels = concatenate_annotations(images)
        count = len(labels)
        return cls(
            judged=np.zeros(count, bool),
            boxes=boxes.astype(np.float32),
            top_classes=labels[:, None].repeat(TOP_CLASSES, 1).astype(np.int32),
            top_probabilities=np.eye(1, TOP_CLASSES, dtype=np.float32).repeat(count, 0),
            better_box=np.zeros(count, np.float32),
            loose=np.zeros(count, np.float32),
            wrong_class=np.zeros(count, np.float32),
            spurious=np.zeros(count, np.float32),
            found_image=np.zeros(0, int),
            found_boxes=np.zeros((0, 4), np.float32),
            found_labels=np.zeros(0, int),
            found_probability=np.zeros(0, np.float32),
            found_similarity=np.zeros(0, np.float32),
            is_review_only=np.zeros(count, bool),
            bounds=np.zeros((len(FAULTS), 2), np.float32),
            **_make_empty_mask_columns(count),
            **_make_empty_evidence(count),
        )

    @classmethod
    def per_annotation(cls) -> list[str]:
        """Name the columns that have a row for each annotation."""
        names = (field.name for field in fields(cls))
        return [name for name in names if not name.startswith("found_") and name not in SET_LEVEL_FIELDS]

    def rates(self, among: Array | None = None, found: Array | None = None) -> dict[str, float | None]:
        """Estimate the rate of each kind of error, in the whole set or among some annotations and missing objects.

        Wrong classes and loose boxes are fractions of the real annotations, spurious boxes of all annotations, and
        missing objects of all objects. Loose masks are a fraction of the judged masks, and are left out if the set has
        none. The whole set's rates are those of the reference images, if there are any. Any other rate is a lower
        bound, or ``None`` if that kind was not detectable.
        """
        rows = np.ones_like(self.judged) if among is None else among
        is_judged = self.judged & rows
        is_real = 1 - self.spurious[is_judged]
        missing_count = self.found_probability[slice(None) if found is None else found].sum()
        fractions = [
            (is_real @ self.wrong_class[is_judged], is_real.sum()),
            (is_real @ self.loose[is_judged], is_real.sum()),
            (self.spurious[is_judged].sum(), len(is_real)),
            (missing_count, is_real.sum() + missing_count),
        ]
        rates = {
            kind: round(float(count / max(total, 1)), 4) if total and tuple(bounds) != UNKNOWN else None
            for kind, (count, total), bounds in zip(FAULTS, fractions, self.bounds, strict=True)
        }
        if self.has_masks:
            rates[LOOSE_MASK] = _compute_mean(self.loose_mask[rows & ~np.isnan(self.loose_mask)])
        if among is None:
            rates |= {kind: rate.value for kind, rate in self.report.rates.items()}
        return rates

    @property
    def has_masks(self) -> bool:
        return not np.isnan(self.loose_mask).all()

    def agreement(self, among: Array | slice) -> float | None:
        """Return the mean IoU of the segmenter's masks with those given ones that seem right."""
        weights = np.nan_to_num(1 - self.loose_mask[among]) * ~np.isnan(self.mask_agreement[among])
        return _compute_mean(np.nan_to_num(self.mask_agreement[among]), weights) if weights.any() else None

    def intervals(self) -> dict[str, tuple[float, float]]:
        """Return the 90% interval of each rate that was measured on reference images."""
        return {kind: (rate.low, rate.high) for kind, rate in self.report.rates.items()}

    def to_bytes(self) -> bytes:
        columns = vars(self) | {name: _pack_json(getattr(self, name).tolist()) for name in MASK_COLUMNS}
        columns["report"] = _pack_json(self.report.to_json())
        columns["consensus"] = _pack_json(self.consensus)
        arrays = {STORED_NAMES.get(name, name): np.ascontiguousarray(column) for name, column in columns.items()}
        return safetensors.numpy.save(arrays | {"version": np.array([FORMAT_VERSION])})

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Estimates":
        with wrap_read_errors("the stored estimates"):
            arrays = safetensors.numpy.load(stored)
            check_version(int(arrays.pop("version")[0]), FORMAT_VERSION)
            count = len(arrays["judged"])
            # Formats 2, 3 and 4 each added one of these groups.
            columns: dict[str, Any] = {"held": np.zeros(count, bool), "bounds": np.zeros((len(FAULTS), 2), np.float32)}
            columns |= _make_empty_mask_columns(count) | _make_empty_evidence(count) | arrays
            columns |= {name: _unpack_masks(arrays[name]) for name in MASK_COLUMNS if name in arrays}
            if "report" in arrays:
                columns["report"] = EvidenceReport.from_json(json.loads(arrays["report"].tobytes()))
            consensus = json.loads(arrays["consensus"].tobytes()) if "consensus" in arrays else None  # Since format 5.
            columns["consensus"] = consensus and ConsensusReport.from_json(consensus)
            return cls(**{field.name: columns[STORED_NAMES.get(field.name, field.name)] for field in fields(cls)})


def read_format_version(stored: bytes) -> int:
    return int(safetensors.numpy.load(stored)["version"][0])


def _make_empty_mask_columns(count: int) -> dict[str, Any]:
    return {
        "loose_mask": np.full(count, np.nan, np.float32),
        "masks": np.full(count, None),
        "better_mask": np.zeros(count, np.float32),
        "mask_agreement": np.full(count, np.nan, np.float32),
        "found_masks": np.full(0, None),
        "found_fit": np.zeros(0, np.float32),
    }


def _make_empty_evidence(count: int) -> dict[str, Any]:
    habit = np.full(count, NO_HABIT, np.int32)
    return {"habit": habit, "found_habit": habit[:0], "report": EvidenceReport()}


def _pack_json(document: Any) -> Array:
    return np.frombuffer(json.dumps(document).encode(), np.uint8)


def _unpack_masks(packed: Array) -> Array:
    return np.fromiter(map(Runs.from_json, json.loads(packed.tobytes())), object)


def _compute_mean(values: Array, weights: Array | None = None) -> float | None:
    return round(float(np.average(values, weights=weights)), 4) if len(values) else None


def compute_mask_fingerprint(images: Sequence[ImageBoxes]) -> str:
    """Digest the masks, which :func:`compute_fingerprint` leaves out."""
    digest = hashlib.sha256()
    for index, image in ((index, image) for index, image in enumerate(images) if image.masks):
        digest.update(json.dumps([index, dict(image.masks)], default=np.ndarray.tolist).encode())
    return digest.hexdigest()[:20]


def compute_fingerprint(images: Sequence[ImageBoxes], *settings: object) -> str:
    """Digest the annotations and some settings. Moving the data set to another directory does not change it."""
    digest = hashlib.sha256(
        json.dumps([settings, [[image.name, *image.size] for image in images]], default=str).encode()
    )
    for column in (*concatenate_annotations(images), np.concatenate([image.is_ignored for image in images])):
        digest.update(column.astype("<f8").tobytes())
    return digest.hexdigest()[:20]
