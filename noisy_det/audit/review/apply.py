"""Add decisions to an audit's ledger, and update its directory atomically."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...data import Dataset
from ...data.dataset import PathLike
from ...utils.errors import UsageError
from ...utils.messages import logger
from ..audit import Audit, load_audit
from ..findings import GEOMETRY_KINDS, LOOSE_BOX, LOOSE_MASK, MISSING, SPURIOUS, WRONG_CLASS
from ..handoff.import_task import is_export, read_export
from ..opening import load_audited_dataset
from ..storage import format_1
from ..storage.layout import DATASET, FINDINGS_TABLE, IMAGES_TABLE
from ..storage.transaction import open_transaction
from ..storage.updates import check_input_is_outside
from ..summary import format_progress, list_notices
from .decisions import ANNOTATION, CHECKED, Ledger
from .masks import BoxSegmenter, add_missing_masks
from .resolution import IMAGE_ROW
from .table_decisions import DecisionTable
from .verified import as_paths, is_table, read_stored_decisions

EDIT_LABELS = {
    WRONG_CLASS: "classes changed",
    LOOSE_BOX: "boxes moved",
    SPURIOUS: "boxes deleted",
    MISSING: "boxes added",
    LOOSE_MASK: "masks changed",
}


def apply(
    directory: PathLike,
    decisions: PathLike | Sequence[PathLike] = (),
    data: PathLike | Dataset | None = None,
    images: PathLike | None = None,
    finished: bool = False,
    segment_box: BoxSegmenter | None = None,
) -> dict[str, Any]:
    """Return the new summary. ``segment_box`` computes the mask of a box that a reviewer has drawn or moved."""
    directory = Path(directory)
    with open_transaction(directory) as transaction:
        dataset = load_audited_dataset(directory, data, images)
        dataset.require_images()
        check_input_is_outside(dataset, directory / DATASET)
        before = load_audit(directory, dataset)
        edited_tables = before.find_edited_tables(directory)
        ledger = _read_decisions(before, directory, as_paths(decisions), edited_tables, finished)
        after = replace(
            before, ledger=add_missing_masks(ledger, before.dataset, segment_box) if segment_box else ledger
        )
        after.ledger = _record_proposals(after)
        copy_notices = after.stage_update(transaction, before, edited_tables)
    summary = after.summary()
    logger.info(f"{_describe_decisions(before, after)}\n{directory / DATASET}: {_describe_edits(before, after)}.")
    logger.info(format_progress(summary))
    for notice in [*list_notices(after.review), *copy_notices]:
        logger.warning(notice)
    return summary


def _read_decisions(
    audit: Audit, directory: Path, paths: Sequence[Path], edited_tables: Sequence[str], finished: bool
) -> Ledger:
    """Return the audit's ledger with the decisions of ``paths`` and of the tables that were edited in place."""
    exports = list(filter(is_export, paths))
    files = [path for path in paths if path not in exports]
    added = Ledger.merge(read_stored_decisions(path, audit.review.index) for path in files if not is_table(path))
    ledger = Ledger.merge([audit.ledger, format_1.complete_decisions(added, audit.review, audit.inherited)])
    for path in exports:
        added = read_export(path, directory, ledger, audit.dataset, finished)
        ledger = Ledger.merge([ledger, added])

    audit_tables = {(directory / name).resolve() for name in (FINDINGS_TABLE, IMAGES_TABLE)}
    other_tables = [path for path in files if is_table(path) and path.resolve() not in audit_tables]
    for path in [*(directory / name for name in edited_tables), *other_tables]:
        table = DecisionTable(path)
        review = replace(audit, ledger=ledger).review
        if table.has_answers:
            ledger = Ledger.merge([ledger, table.read_answers(review, audit.calibration)])
        elif not table.has_decision_column and path in other_tables:
            ledger = Ledger.merge([ledger, table.read_checked(review)])
        elif path in other_tables:
            raise UsageError(
                f"The decision column of {path} is empty. Fill it in, or delete it to keep every listed annotation "
                "as it was given."
            )
    return ledger


def _record_proposals(audit: Audit) -> Ledger:
    """Add the answered proposals to the decisions that lack them, so that a rerun can list them with their status."""
    proposals = {}
    for item in audit.review.items:
        if item.merged_decision and item.members and item.row != IMAGE_ROW:
            seen = tuple(audit.create_proposal(audit.findings[index]) for index in item.members)
            size = tuple(audit.dataset.images[item.image].size)
            for decision in item.merged_decision.decisions:
                is_on_item = decision.given and (
                    item.row >= 0 if decision.subject == ANNOTATION else decision.given.box == seen[0].box
                )
                if is_on_item and not decision.proposals and decision.size in ((), size):
                    proposals[decision] = seen
    if not proposals:
        return audit.ledger
    # A list of checked annotations was not made by looking at the proposals, so it must not recalibrate them.
    decisions = tuple(
        decision._replace(proposals=proposals[decision], bulk=decision.bulk or decision.answer == CHECKED)
        if decision in proposals
        else decision
        for decision in audit.ledger.decisions
    )
    return replace(audit.ledger, decisions=decisions)


def _describe_decisions(before: Audit, after: Audit) -> str:
    known_ids = {decision.id for decision in before.ledger.decisions}
    counts = Counter(
        decision.reviewer for decision in after.ledger.get_active_decisions() if decision.id not in known_ids
    )
    parts = [f"{count} by {reviewer}" for reviewer, count in counts.items()]
    if undone_ids := (after.ledger.withdrawn - before.ledger.withdrawn) & known_ids:
        parts.append(f"{len(undone_ids)} undone")
    return f"New decisions: {', '.join(parts) or 'none'}."


def _describe_edits(before: Audit, after: Audit) -> str:
    old_edits = _index_edits(before)
    new_edits = _index_edits(after)
    made = Counter(kind for (kind, *_), _ in new_edits.items() - old_edits.items())
    reverted = [key for key in old_edits.keys() - new_edits.keys() if key[1] not in after.removed]
    counts = {label: made[kind] for kind, label in EDIT_LABELS.items()} | {
        "earlier edits reverted": len(reverted),
        "images removed": len({*after.removed} - {*before.removed}),
        "images restored": len({*before.removed} - {*after.removed}),
    }
    return ", ".join(f"{label}: {count}" for label, count in counts.items() if count) or "no annotation changed"


def _index_edits(audit: Audit) -> dict[tuple, tuple]:
    """Map each applied edit's kind, image and subject to its new value."""
    edits = {}
    for finding in (outcome.finding for outcome in audit.review.outcomes if outcome.finding.applied):
        value = finding.label, finding.mask, tuple(finding.box) if finding.kind in (*GEOMETRY_KINDS, MISSING) else ()
        edits[finding.kind, finding.image, value if finding.kind == MISSING else finding.row] = value
    return edits
