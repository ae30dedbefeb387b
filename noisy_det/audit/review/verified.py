"""Read decisions from any source: a page's download, a table, or an earlier audit."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...data import Dataset
from ...data.dataset import PathLike
from ...data.io.files import read_bytes
from ...utils.errors import UsageError, wrap_read_errors
from ...utils.messages import logger
from ..audit import load_audit
from ..storage import format_1
from ..storage.layout import DATASET, FINDINGS_TABLE, IMAGES_TABLE, STATE
from ..storage.state import read_ledger, read_state
from ..storage.transaction import compute_file_checksum
from .calibration import Calibration
from .decisions import Ledger
from .matching import EditHistory, ImageIndex
from .outcomes import Review
from .resolution import DecisionResolver
from .table_decisions import DecisionTable


def read_verified(paths: PathLike | Sequence[PathLike], dataset: Dataset) -> Ledger:
    """Return the decisions for a rerun. A corrected copy that is still inside its audit brings that audit's."""
    paths = as_paths(paths)
    index = ImageIndex(dataset)
    ledgers = [read_stored_decisions(path, index) for path in paths if not is_table(path)]
    audit_directories = [path for path in paths if path.is_dir()]
    enclosing = _find_enclosing_audit(dataset)
    if enclosing and enclosing not in [path.resolve() for path in audit_directories]:
        inherited = read_ledger(enclosing)
        ledgers.append(inherited)
        audit_directories.append(enclosing)
        if inherited.decisions:
            logger.info(f"Carrying over {len(inherited.get_active_decisions())} decisions from {enclosing}.")
    ledger = Ledger.merge(ledgers)
    for directory in audit_directories:
        ledger = _complete_from_audit(ledger, directory, dataset)
    for table in map(DecisionTable, filter(is_table, paths)):
        review = Review(dataset, [], ledger)
        added = table.read_answers(review, Calibration()) if table.has_answers else table.read_checked(review)
        ledger = Ledger.merge([ledger, added])
    return format_1.mark_duplicate_deletions(ledger)


def as_paths(paths: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(paths)] if isinstance(paths, str | Path) else list(map(Path, paths))


def is_table(path: Path) -> bool:
    return not path.is_dir() and path.suffix.lower() != ".json"


def read_stored_decisions(path: Path, index: ImageIndex) -> Ledger:
    """Read an audit directory or a download, and refuse it if it is about another data set."""
    ledger = read_ledger(path) if path.is_dir() else _read_download(path)
    active = ledger.get_active_decisions()
    if not any(
        index.find_images(decision.image, decision.digest, EditHistory.from_decisions([decision]).labels)
        for decision in active
    ):
        unmatched = DecisionResolver(index, ledger).unmatched_decisions
        if unmatched and len(unmatched) == len(active):
            example = unmatched[0].decision.image
            raise UsageError(f"{path} is about another data set: this one has none of its images, such as '{example}'.")
    return ledger


def _read_download(path: Path) -> Ledger:
    with wrap_read_errors(f"{path} as review decisions"):
        if not path.stat().st_size:
            raise UsageError("it is empty")
        document = json.loads(read_bytes(path))
        if not isinstance(document, dict):
            raise UsageError("it is not what the page downloads. An annotation tool's export goes to apply")
        if int(document["version"]) == 1:
            return format_1.parse_download(document, path.stem)
        return Ledger.from_json(document)


def _complete_from_audit(ledger: Ledger, directory: Path, dataset: Dataset) -> Ledger:
    """Add the answers in an audit's tables that were never applied, and what it knows about decisions of format 1."""
    checksums = read_state(directory).get("table_checksums", {})
    tables = [
        table
        for name in (FINDINGS_TABLE, IMAGES_TABLE)
        if compute_file_checksum(directory / name) not in ("", checksums.get(name))
        and (table := DecisionTable(directory / name)).has_answers
    ]
    audit = None
    if tables or any(map(format_1.is_incomplete, ledger.decisions)):
        with suppress(UsageError):  # Its data set may be gone.
            audit = load_audit(directory)
    if audit:
        ledger = format_1.complete_decisions(ledger, audit.review, audit.inherited)
    for table in tables:
        if audit is None:
            ledger = Ledger.merge([ledger, table.read_answers(Review(dataset, [], ledger), Calibration())])
        elif table.path.name in audit.find_edited_tables(directory):
            ledger = Ledger.merge([ledger, table.read_answers(audit.review, audit.calibration)])
    return ledger


def _find_enclosing_audit(dataset: Dataset) -> Path | None:
    data_path = Path(dataset.source.data).resolve() if dataset.source else Path()
    copies = (path for path in (data_path, *data_path.parents) if path.name == DATASET)
    return next((path.parent for path in copies if (path.parent / STATE).is_file()), None)
