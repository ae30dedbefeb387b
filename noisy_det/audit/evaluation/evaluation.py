"""Score predictions on each split of an audit, and list the suspected errors that lower the score most."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...data.records import DETECTION, Array, ImageBoxes, concatenate_annotations
from ...data.results.predictions import Predictions
from ...data.splits import select_images
from ...utils.errors import UsageError
from ..audit import Audit
from ..findings import GEOMETRY_KINDS, MISSING, SPURIOUS, Finding, build_edits
from ..image_names import list_relative_paths
from ..review.matching import group_by_key
from ..summary import summarize_splits
from .class_predictions import read_class_predictions
from .detections import read_detections
from .labels import select_corrections
from .metrics import Comparison, Variant, compare_accuracy, compare_mean_average_precision

FORMAT_VERSION = 1
INTERVAL_QUANTILES = 0.025, 0.975
MAX_COSTLY_ERRORS = 100
MIN_GAIN = 1e-9

Comparator = Callable[[Sequence[ImageBoxes], Sequence[Variant], Sequence[Variant], Any, int], Comparison]


def evaluate_predictions(
    audit: Audit, source: Any, split: str | None = None, model_classes: Sequence[str] | None = None
) -> dict[str, Any]:
    """Return the result of ``noisy-det evaluate``, as JSON values."""
    dataset = audit.dataset
    selected = _select_images(audit, split) if split else None
    indices_by_split = group_by_key((dataset.images[index].split, index) for index in selected or range(len(dataset)))
    predictions: Predictions | None = None
    if dataset.task == DETECTION:
        predictions = read_detections(source, dataset, selected, model_classes)
        predicted_images = predictions.image
    else:
        predicted_images, labels = read_class_predictions(source, dataset, selected, model_classes)
        predicted_labels = np.zeros(len(dataset), int)
        predicted_labels[predicted_images] = labels

    corrections = select_corrections(audit, predictions)
    scorer = _SplitScorer(audit, corrections.findings)
    noise = {record["name"]: record["noise"] for record in summarize_splits(dataset, audit.estimates)}
    results = []
    for name, indices in indices_by_split.items():
        covered = np.intersect1d(indices, predicted_images).tolist()
        if not any(len(dataset.images[index].labels) for index in indices if covered):
            continue
        if predictions:  # A detector's file has no record of an image in which it found nothing.
            scores = scorer.score(
                sorted(indices), compare_mean_average_precision, predictions.select_images(sorted(indices))
            )
        else:
            scores = scorer.score(covered, compare_accuracy, predicted_labels[covered])
        counts = {"images": len(indices), "images_without_predictions": len(indices) - len(covered)}
        results.append({"name": name, **counts, "noise": noise[name], **scores})
    if not results:
        raise UsageError("The predictions are only on splits that have no annotations, so there is nothing to score.")
    return {
        "version": FORMAT_VERSION,
        "task": dataset.task,
        "audit_used_predictions": bool(audit.settings.get("predictions")),
        "excluded_edits": corrections.excluded_count,
        "splits": results,
    }


class _SplitScorer:
    def __init__(self, audit: Audit, findings: Sequence[Finding]) -> None:
        self._dataset = audit.dataset
        self._paths = list_relative_paths(audit.dataset)
        self._removed = set(audit.removed)
        self._findings = findings

    def score(self, indices: Sequence[int], compare: Comparator, predictions: Any) -> dict[str, Any]:
        """Score the images at ``indices``. ``predictions`` and all variants number them from 0."""
        images = [self._dataset.images[index] for index in indices]
        positions = {index: position for position, index in enumerate(indices)}
        findings = [finding for finding in self._findings if finding.image in positions]
        applied = group_by_key((finding.image, finding) for finding in findings if finding.applied)
        corrections: list[Variant] = [(positions[index], self._edit_image(edits)) for index, edits in applied.items()]
        corrections += [(positions[index], None) for index in sorted(self._removed & positions.keys())]
        single_edits = [(positions[finding.image], self._edit_image([finding])) for finding in findings]
        comparison = compare(images, corrections, single_edits, predictions, len(self._dataset.classes))
        return {
            "edits": sum(map(len, applied.values())),
            "removed_images": len(self._removed & positions.keys()),
            "scores": _summarize_scores(comparison.metrics, comparison.overall),
            "classes": self._summarize_classes(images, comparison),
            "costly_errors": self._list_costly_errors(findings, comparison.gains),
        }

    def _edit_image(self, findings: Sequence[Finding]) -> ImageBoxes:
        image = self._dataset.images[findings[0].image]
        (edit,) = build_edits([image], [finding._replace(image=0, applied=True) for finding in findings])
        return image.apply_edit(edit)

    def _summarize_classes(self, images: Sequence[ImageBoxes], comparison: Comparison) -> list[dict[str, Any]]:
        _, _, labels = concatenate_annotations(images)
        labels = labels[~np.concatenate([image.is_ignored for image in images])]
        return [
            {
                "name": name,
                "annotations": int(np.sum(labels == label)),
                "scores": _summarize_scores(comparison.metrics, values),
            }
            for label, (name, values) in enumerate(
                zip(self._dataset.classes, comparison.classes.swapaxes(0, 1), strict=True)
            )
            if not np.isnan(values[..., 0]).all()
        ]

    def _list_costly_errors(self, findings: Sequence[Finding], gains: Array) -> list[dict[str, Any]]:
        """List the findings whose correction raises the score, by descending expected gain."""
        costly = [(finding, gain) for finding, gain in zip(findings, gains.tolist(), strict=True) if gain > MIN_GAIN]
        costly.sort(key=lambda pair: (-pair[0].confidence * pair[1], -pair[0].confidence))
        return [
            self._describe_finding(finding) | {"cost": round(gain, 6)} for finding, gain in costly[:MAX_COSTLY_ERRORS]
        ]

    def _describe_finding(self, finding: Finding) -> dict[str, Any]:
        image = self._dataset.images[finding.image]
        classes = self._dataset.classes
        return {
            "path": self._paths[finding.image],
            "annotation": image.get_annotation_id(finding.row),
            "kind": finding.kind,
            "given_class": None if finding.kind == MISSING else classes[image.labels[finding.row]],
            "new_class": None if finding.kind == SPURIOUS else classes[finding.label],
            "new_box": list(finding.box) if finding.kind in (*GEOMETRY_KINDS, MISSING) else None,
            "confidence": finding.confidence,
            "applied": finding.applied,
        }


def _select_images(audit: Audit, split: str) -> list[int]:
    dataset = audit.dataset
    requested = set(select_images(dataset.reader.splits, len(dataset.reader.images), split))
    if not (selected := [index for index in range(len(dataset)) if dataset.indices[index] in requested]):
        raise UsageError(f"The audit does not cover the split '{split}'. Run `noisy-det clean` again to include it.")
    return selected


def _summarize_scores(metrics: Sequence[str], values: Array) -> Mapping[str, Any]:
    """``values`` is ``(2, M, R)``. The difference is paired, since both sides have the same resamples."""
    return {
        metric: {
            "given": _summarize_resamples(given),
            "corrected": _summarize_resamples(corrected),
            "difference": _summarize_resamples(corrected - given),
        }
        for metric, given, corrected in zip(metrics, *values, strict=True)
    }


def _summarize_resamples(values: Array) -> dict[str, float | None] | None:
    """Return the original sample's value, which is first, and a percentile interval that is widened to contain it."""
    if np.isnan(value := values[0]):
        return None
    if np.isnan(values).mean() > INTERVAL_QUANTILES[0]:  # A class in so few images has a misleadingly narrow interval.
        return {"value": round(float(value), 4), "low": None, "high": None}
    low, high = np.nanquantile(values, INTERVAL_QUANTILES)
    bounds = {"value": value, "low": min(low, value), "high": max(high, value)}
    return {name: round(float(bound), 4) + 0.0 for name, bound in bounds.items()}
