"""Return a corrected data set as an object of the library that it came from."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..data.adapters.base import Adapter, Corrections, ExportedFinding
from ..utils.errors import UsageError
from .findings import GEOMETRY_KINDS, MISSING
from .review.outcomes import Review
from .review.rows import list_finding_rows


def export_dataset(review: Review, output_directory: str | Path | None = None) -> Any:
    """See :meth:`noisy_det.Audit.export_dataset`."""
    dataset = review.dataset
    if not isinstance(dataset.reader, Adapter):
        raise UsageError(
            "export_dataset applies to a data set that came from Hugging Face, torchvision, supervision or FiftyOne. "
            f"This one was read as {dataset.reader.title}: use write."
        )
    image_issues = defaultdict(list)
    for issue in review.image_issues:
        image_issues[dataset.indices[issue.image]].append(issue.kind)
    corrections = Corrections(
        dataset.select_changes(review.edits()),
        {dataset.indices[index] for index in review.removed},
        list(_convert_findings(review)),
        image_issues,
        None if output_directory is None else Path(output_directory),
    )
    return dataset.reader.export(corrections)


def _convert_findings(review: Review) -> Iterator[ExportedFinding]:
    dataset = review.dataset
    for finding in list_finding_rows(review):
        given = finding.given
        proposal = finding.proposal
        yield ExportedFinding(
            image=dataset.indices[finding.image],
            annotation=dataset.images[finding.image].get_annotation_id(-1 if proposal.kind == MISSING else finding.row),
            kind=proposal.kind,
            confidence=float(proposal.confidence),
            label=proposal.label,
            box=given.box if given and proposal.kind not in GEOMETRY_KINDS else proposal.box,
            given_label=given.label if given else None,
            applied=bool(proposal.applied),
            decision=finding.status,
        )
