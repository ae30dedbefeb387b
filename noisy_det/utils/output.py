"""Atomic writes that stay inside the output directory.

Every write is a new temporary file and a rename, so it never modifies the target of a symbolic or hard link.
An existing directory is opened with :func:`create_output_directory`, which rejects symbolic links and ``..``.
"""

import os
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .errors import UsageError

_STAGING_PREFIX = ".partial-"
# A directory that holds only these counts as empty: file managers and killed runs leave them.
_IGNORED_PREFIXES = (_STAGING_PREFIX, ".DS_Store", "Thumbs.db", "desktop.ini")


def check_output_is_empty(target: Path) -> None:
    if target.exists() and (
        target.is_file() or any(not entry.name.startswith(_IGNORED_PREFIXES) for entry in target.iterdir())
    ):
        raise UsageError(f"{target} already exists. Choose another --out, or remove it first.")


def check_output_directory(root: Path, relative_path: str | Path) -> Path:
    """Return ``root / relative_path``, unless that directory is outside ``root`` or is reached through a link.

    ``root`` is the output directory that the user named, and may itself be a link.
    """
    relative_path = Path(relative_path)
    if relative_path.anchor or ".." in relative_path.parts:
        raise UsageError(f"Cannot write {relative_path}: it is outside the output directory {root}.")
    directory = root
    for name in relative_path.parts:
        directory /= name
        if directory.is_symlink():
            raise UsageError(
                f"{directory} is a symbolic link to {directory.readlink()}, and noisy-det never writes through a "
                "link. Remove the link, or replace it with a directory."
            )
    return directory


def create_output_directory(root: Path, relative_path: str | Path) -> Path:
    """Create and return ``root / relative_path``, after :func:`check_output_directory`."""
    directory = check_output_directory(root, relative_path)
    directory.mkdir(parents=True, exist_ok=True)
    return directory


@contextmanager
def stage_output(target: Path) -> Iterator[Path]:
    """Yield a path at which to create a file or directory. It is renamed to ``target`` if no exception is raised.

    An empty directory is filled and not replaced, since it may be a working directory or a mount point.
    """
    target = target.resolve()
    check_output_is_empty(target)
    staging_parent = target if target.is_dir() else target.parent
    staging_parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=staging_parent, prefix=_STAGING_PREFIX) as staging_directory:
        staged_path = Path(staging_directory) / target.name
        yield staged_path
        if staging_parent != target:
            staged_path.rename(target)
        elif staged_path.is_file():
            raise UsageError(f"{target} is a directory. Name a file.")
        else:
            for entry in sorted(staged_path.iterdir()):
                entry.rename(target / entry.name)


@contextmanager
def stage_replacement(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which then replaces ``path`` atomically."""
    temporary_path = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield temporary_path
        with temporary_path.open("r+b") as file:  # Without fsync, a power cut could leave the new name with no content.
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror or error}.") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def replace_file(path: Path, content: bytes) -> None:
    with stage_replacement(path) as temporary_path:
        temporary_path.write_bytes(content)


def escape_undecodable(text: str) -> str:
    r"""Spell the bytes of a file name that are not UTF-8 as ``\xe9``, so that the text can be encoded."""
    return text.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
