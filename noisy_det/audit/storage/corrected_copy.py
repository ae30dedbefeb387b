"""Update ``dataset/`` without losing manual edits."""

from pathlib import Path

from ...data.io.copying import CopyChanges, CopyPlan
from ...utils.output import check_output_directory
from ..review.outcomes import Review
from .format_1 import get_original_path
from .layout import DATASET, STAGING, STATE
from .transaction import Transaction, choose_backup_directory, format_file_notices


def stage_corrected_copy(transaction: Transaction, previous: Review | None, review: Review, link: bool) -> list[str]:
    """Stage the changes from the copy of ``previous`` to that of ``review``, and return notices on the kept edits.

    ``previous`` is ``None`` if an older version wrote the copy differently.
    """
    directory = transaction.directory
    target = check_output_directory(directory, DATASET)
    outdated_directory = choose_backup_directory(directory, "dataset")
    changes = _plan_copy(review).compute_changes(target, _plan_copy(previous) if previous else None)
    if previous is None:
        _detect_edits_by_time(directory, changes)
        if changes.outdated:
            transaction.notices.append(f"The replaced files are in {directory / outdated_directory}.")

    backups = {path: outdated_directory / path for path in changes.outdated}
    backups |= {path: transaction.edits_directory / path for path in changes.replaced_edits}
    transaction.stage_files({DATASET / path: source for path, source in changes.writes.items()}, link)
    for path in sorted(backups.keys() - changes.writes.keys()):
        transaction.add_step(DATASET / path, None, backups[path])
    for new_path, old_path in changes.renames.items():
        transaction.add_step(DATASET / new_path, DATASET / old_path)
    for path in changes.writes:
        transaction.add_step(DATASET / path, Path(STAGING, DATASET, path), backups.get(path))

    transaction.notices += format_file_notices(
        f"Changed by hand, replaced, and saved in {directory / transaction.edits_directory}", changes.replaced_edits
    )
    transaction.notices += format_file_notices(f"Moved or deleted by hand in {target}, and restored", changes.restored)
    return format_file_notices(f"Changed by hand in {target}, and kept", changes.kept_edits)


def _plan_copy(review: Review) -> CopyPlan:
    return review.dataset.plan_copy(review.edits(), review.removed)


def _detect_edits_by_time(directory: Path, changes: CopyChanges) -> None:
    """Treat the outdated files that are newer than the audit's state as manual edits."""
    written_time = get_original_path(directory, STATE).stat().st_mtime
    changes.replaced_edits = {
        path for path in changes.outdated if (directory / DATASET / path).lstat().st_mtime > written_time
    }
    changes.outdated -= changes.replaced_edits
