"""Protect the input and the reviewers' tables when an audit directory is updated."""

from pathlib import Path

from ...data import Dataset
from ...utils.errors import UsageError
from ..review.calibration import Calibration
from ..review.outcomes import Review
from ..review.table_decisions import DecisionTable
from .state import read_state
from .transaction import Transaction, choose_backup_directory


def check_input_is_outside(dataset: Dataset, copy_directory: Path) -> None:
    for path in (dataset.source.data, dataset.source.images) if dataset.source else ():
        if path and Path(path).resolve().is_relative_to(copy_directory.resolve()):
            raise UsageError(f"The input {path} is inside {copy_directory}, which apply rewrites. Name the original.")


def plan_table_backup(
    transaction: Transaction, name: str, review: Review, calibration: Calibration, is_migrated: bool
) -> Path:
    """Return where the edited table ``name`` of the stored ``review`` moves to, and add a notice of that.

    A migrated audit's table differs from today's whether or not it was edited, so only new answers prove an edit.
    """
    directory = transaction.directory
    if is_migrated and "table_checksums" not in read_state(directory):
        table = DecisionTable(directory / name)
        if not (table.has_answers and table.read_answers(review, calibration).decisions):
            path = choose_backup_directory(directory, "tables") / name
            transaction.notices.append(f"Saved the {name} of the earlier release as {directory / path}.")
            return path
    path = transaction.edits_directory / name
    transaction.notices.append(f"Read the decisions in {name}, and saved that version as {directory / path}.")
    return path
