"""Atomic updates of an audit directory, through a write-ahead journal.

New files are first written to a staging directory. Writing the journal commits the update, and the rest is renames. A
failure before the commit leaves the directory unchanged. After it, the next command that locks the directory repeats
the renames, which are idempotent.
"""

import hashlib
import itertools
import json
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ...data.io.copying import move_file, write_new_files
from ...utils.errors import UsageError, wrap_read_errors
from ...utils.messages import logger
from ...utils.output import check_output_directory, create_output_directory, replace_file
from .layout import BACKUPS, DATASET, FINDINGS_TABLE, IMAGES_TABLE, JOURNAL, LOCK, STAGING, STATE

MAX_LISTED_FILES = 20


class Step(NamedTuple):
    """The replacement of one file. Paths are relative to the audit directory.

    Attributes:
        path: The file to create, replace or delete.
        source: The file that is renamed to ``path``. Empty for a deletion.
        backup: Where the existing file is moved. If empty, it is overwritten.
        checksum: Of the existing file when the step was planned, which reveals a later manual edit.
    """

    path: str
    source: str
    backup: str
    checksum: str


class Transaction:
    """Collects the steps of an update. ``notices`` are logged when it completes, in this process or a later one."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.notices: list[str] = []
        self.edits_directory = choose_backup_directory(directory, "edited")
        self._steps: list[Step] = []

    def stage_files(self, files: Mapping[Path, bytes | Path], link: bool = False) -> None:
        """Write files for :meth:`add_step` to the staging directory, under their path in the audit directory."""
        write_new_files(self.directory, {STAGING / path: source for path, source in files.items()}, link)

    def add_step(self, path: Path, source: Path | None, backup: Path | None = None) -> None:
        checksum = compute_file_checksum(self.directory / path) if _is_user_editable(path) else ""
        self._steps.append(Step(str(path), str(source or ""), str(backup or ""), checksum))

    def write_file(self, path: str, content: bytes, backup: Path | None = None) -> None:
        staged_path = Path(STAGING, path)
        replace_file(create_output_directory(self.directory, staged_path.parent) / staged_path.name, content)
        self.add_step(Path(path), staged_path, backup)

    def commit(self) -> None:
        for step in self._steps:  # A refusal after the commit would leave the directory half updated.
            for path in (step.path, step.backup):
                check_output_directory(self.directory, Path(path).parent)
        journal = {"steps": self._steps, "notices": self.notices}
        create_output_directory(self.directory, STAGING)
        replace_file(self.directory / JOURNAL, json.dumps(journal).encode())


@contextmanager
def open_transaction(directory: Path) -> Iterator[Transaction]:
    """Lock an audit directory, complete any interrupted update, and yield a transaction that commits on success."""
    with _create_lock(directory):
        _finish_update(directory)
        transaction = Transaction(directory)
        try:
            yield transaction
            transaction.commit()
        finally:
            _finish_update(directory)


def choose_backup_directory(directory: Path, prefix: str) -> Path:
    """Return the relative path ``earlier/PREFIX-N`` with the first unused number."""
    candidates = (Path(BACKUPS, f"{prefix}-{number}") for number in itertools.count(1))
    return next(path for path in candidates if not os.path.lexists(directory / path))


def compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:20]


def compute_file_checksum(path: Path) -> str:
    return compute_checksum(path.read_bytes()) if path.is_file() else ""


def format_file_notices(title: str, paths: Collection[Path]) -> list[str]:
    """Return one message that lists ``paths``, or none if there are no paths."""
    names = [path.as_posix() for path in sorted(paths)[:MAX_LISTED_FILES]]
    if len(paths) > MAX_LISTED_FILES:
        names.append(f"and {len(paths) - MAX_LISTED_FILES} more")
    return [f"{title}: {', '.join(names)}"] if names else []


def _create_lock(directory: Path) -> Any:
    from filelock import FileLock

    if not (directory / STATE).is_file():
        raise UsageError(f"{directory} is not a directory that `noisy-det clean` wrote: it has no {STATE}.")
    check_output_directory(directory, STAGING)
    path = directory / LOCK
    if path.is_symlink() or (path.is_file() and path.stat().st_nlink > 1):  # FileLock may truncate its file.
        path.unlink()
    return FileLock(path, is_singleton=True)


def _finish_update(directory: Path) -> None:
    """Execute the journal if there is one, and delete the staging directory."""
    if (directory / JOURNAL).is_file():
        with wrap_read_errors(str(directory / JOURNAL)):
            journal = json.loads((directory / JOURNAL).read_bytes())
            steps = [Step(*row) for row in journal["steps"]]
        for step in steps:
            _execute_step(directory, step)
        for notice in journal["notices"]:
            logger.warning(notice)
        (directory / JOURNAL).unlink()
    if (directory / STAGING).exists():
        shutil.rmtree(directory / STAGING)


def _execute_step(directory: Path, step: Step) -> None:
    path = Path(step.path)
    source = Path(step.source)
    target = check_output_directory(directory, path.parent) / path.name
    if step.source and not os.path.lexists(check_output_directory(directory, source.parent) / source.name):
        return  # This step was completed before an interruption.
    if os.path.lexists(target):
        if _is_user_editable(path) and (target.is_dir() or compute_file_checksum(target) != step.checksum):
            if step.path in (FINDINGS_TABLE, IMAGES_TABLE):
                return  # It was edited after the commit, and the next `apply` reads it.
            backup = choose_backup_directory(directory, "edited") / path.relative_to(DATASET)
            logger.warning(f"Changed by hand, replaced, and saved as {directory / backup}")
            move_file(target, directory, backup)
        elif step.backup:
            move_file(target, directory, Path(step.backup))
    if step.source:
        move_file(directory / source, directory, path)


def _is_user_editable(path: Path) -> bool:
    return path.parts[0] in (DATASET, FINDINGS_TABLE, IMAGES_TABLE)
