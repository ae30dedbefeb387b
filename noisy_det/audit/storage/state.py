"""Read the ``state/`` directory of an audit."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...data import Dataset, Source
from ...data.added_classes import add_classes
from ...data.masks.encoding import Runs
from ...data.results.estimates import Estimates, compute_fingerprint, compute_mask_fingerprint
from ...data.results.image_issues import ImageIssue
from ...data.results.scores import Score, Validation
from ...data.validation.defects import Defect
from ...utils.errors import UsageError, check_version, wrap_read_errors
from ..findings import LOOSE_MASK, Finding
from ..review.calibration import Calibration
from ..review.decisions import Ledger
from . import format_1
from .layout import ESTIMATES, INDEPENDENT_ESTIMATES, LEDGER, MODELS, PAGE, STATE
from .migration import FINGERPRINT_MISMATCH, Inheritance, migrate_decisions, migrate_findings, revert_barred_edits

FORMAT_VERSION = 4
READER_VERSION = 1
"""Raised when a reader starts to read the same files differently. Audits with a lower one are then migrated."""


def read_state(directory: Path) -> dict[str, Any]:
    with wrap_read_errors(f"{directory} as a directory that `noisy-det clean` wrote"):
        state = json.loads((directory / STATE).read_bytes())
        check_version(state["version"], FORMAT_VERSION)
        return state | {"source": state["source"] and Source(*state["source"])}


def read_ledger(directory: Path) -> Ledger:
    """Return an audit's decisions. This needs no data set, so they outlive the one that they were made on."""
    version = read_state(directory)["version"]
    ledgers = []
    with wrap_read_errors(f"the decisions in {directory}"):
        if version == 1 and (directory / PAGE).exists():
            ledgers.append(format_1.read_page_decisions(directory / PAGE))
        if version > 1 or (directory / LEDGER).exists():
            ledgers.append(Ledger.from_json(json.loads((directory / LEDGER).read_bytes())))
        return Ledger.merge(ledgers)


def load_original_dataset(directory: Path, data: str | Path | None = None, images: str | Path | None = None) -> Dataset:
    """Read the data set that an audit was made from. ``data`` and ``images`` override the stored paths."""
    source = read_state(directory)["source"]
    if not source and not data:
        raise UsageError(f"{directory} was made from data in memory. In Python, give that data set to apply as data=.")
    source = source or Source(str(data))
    if data and not images and source.images and not Path(source.images).exists():
        # The images may have moved together with the annotations.
        moved_images = Path(os.path.normpath(Path(data).absolute() / os.path.relpath(source.images, source.data)))
        images = moved_images if moved_images.exists() else None
    if data:
        source = source._replace(data=str(Path(data).absolute()))
    if images:
        source = source._replace(images=str(Path(images).absolute()))
    for path, subject, flag in ((source.data, "data set is", "--data"), (source.images, "images are", "--images")):
        if path and not Path(path).exists():
            raise UsageError(f"The original {subject} no longer at {path}. Give the new path with {flag}.")
    return source.read()


def read_audit_fields(directory: Path, dataset: Dataset) -> dict[str, Any]:
    """Return the fields of the stored ``Audit``, which must be of ``dataset``."""
    state = read_state(directory)
    ledger = read_ledger(directory)
    with wrap_read_errors(f"{directory} as a directory that `noisy-det clean` wrote"):
        if state["version"] == 1:
            return format_1.migrate_audit(directory, state, dataset, ledger)
        fields: dict[str, Any] = _decode_fields(state) | {"ledger": ledger}
        dataset = add_classes(dataset, state["settings"].get("added_classes", ()))
        if (directory / MODELS).exists():
            fields["models"] = (directory / MODELS).read_bytes()
        is_outdated = state.get("reader_version", 0) < READER_VERSION
        judged_dataset = _select_judged_splits(dataset, state["fingerprint"])
        mask_images = (judged_dataset or dataset.with_others()).images
        has_same_masks = not state.get("masks") or compute_mask_fingerprint(mask_images) == state["masks"]
        if judged_dataset and has_same_masks:
            fields |= {
                "dataset": judged_dataset,
                "estimates": Estimates.from_bytes((directory / ESTIMATES).read_bytes()),
            }
            if (path := directory / INDEPENDENT_ESTIMATES).exists():
                fields["independent_estimates"] = Estimates.from_bytes(path.read_bytes())
            return _recheck_edits(fields) if is_outdated else fields
        if not is_outdated:
            raise UsageError(FINGERPRINT_MISMATCH)
        findings = [  # A mask that may have changed since it was judged is not overwritten without a decision.
            finding if has_same_masks or finding.kind != LOOSE_MASK else finding._replace(applied=False)
            for finding in fields["findings"]
        ]
        fields |= migrate_findings(directory / PAGE, dataset, findings, fields["image_faults"])
        return fields | {"ledger": migrate_decisions(directory / PAGE, fields["dataset"], ledger)}


def _recheck_edits(fields: dict[str, Any]) -> dict[str, Any]:
    """Revert the edits that an older version made and today's readers do not allow."""
    findings = revert_barred_edits(fields["dataset"], fields["findings"])
    if findings == fields["findings"]:
        return fields
    inherited = fields["inherited"] or Inheritance("", [], {})
    return fields | {"findings": findings, "inherited": inherited._replace(has_old_copy=True)}


def _decode_fields(state: Mapping[str, Any]) -> dict[str, Any]:
    findings = [Finding(*row) for row in state["findings"]]
    return {
        "findings": [finding._replace(mask=Runs.from_json(finding.mask)) for finding in findings],
        "defects": [Defect(*row) for row in state["defects"]],
        "settings": state["settings"],
        "image_faults": [ImageIssue(*row) for row in state["image_faults"]],
        "validation": state["validation"] and _decode_validation(state["validation"]),
        "calibration": Calibration(state["calibration"]),
        "new": state["new"],
        "link": state["link"],
        "sample_indices": state.get("sample", ()),
        "reference_indices": state.get("reference", ()),
        "inherited": state["inherited"] and Inheritance(*state["inherited"]),
    }


def _decode_validation(row: list[Any]) -> Validation:
    *header, overall, classes = row
    return Validation._make([*header, Score(*overall), [Score(*score) for score in classes]])


def _select_judged_splits(dataset: Dataset, fingerprint: str) -> Dataset | None:
    """Return ``dataset`` with or without its other splits, whichever has the stored ``fingerprint``."""
    if compute_fingerprint(dataset.images, dataset.classes) == fingerprint:
        return dataset
    all_splits = dataset.with_others()
    return all_splits if compute_fingerprint(all_splits.images, all_splits.classes) == fingerprint else None
