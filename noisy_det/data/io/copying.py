"""Make a directory a copy of a data set's files, with some of them replaced."""

import ctypes
import filecmp
import os
import shutil
import stat
import sys
from collections import defaultdict
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ...utils.errors import UsageError
from ...utils.messages import logger
from ...utils.output import check_output_directory, create_output_directory
from .directory_index import DirectoryIndex, is_hidden
from .images import is_image

FICLONE = 0x40049409
MIN_REPORTED_BYTES = 10**5

Patch = Mapping[Path, bytes | Path | None]
"""For some paths of the input: their new content, the file that moves there, or ``None`` to delete them."""


@dataclass
class Extent:
    """The files that make up a data set.

    Attributes:
        root: The input directory that corresponds to the copy's directory.
        parts: Files and directories, each with its path under ``root``. The two differ only for a part outside it.
        hidden: Whether hidden directories are included. Beside a named file they are the project's, such as ``.git``.
    """

    root: Path
    parts: dict[Path, Path] = field(default_factory=dict)
    hidden: bool = True

    def get_copy_path(self, path: Path) -> Path:
        """Return the relative path in the copy of an input file, which need not exist yet."""
        part = next((part for part in (path, *path.parents) if part in self.parts), None)
        return (self.parts[part] / path.relative_to(part) if part else path).relative_to(self.root)

    def create_plan(self, patch: Patch, with_images: bool = True) -> "CopyPlan":
        plan = CopyPlan()
        directory_index = DirectoryIndex()
        for part in reversed(self.parts):
            if not part.is_dir():
                plan.files[self.get_copy_path(part)] = part
                continue
            for directory in directory_index.iterate_directories(part, self.hidden):
                relative_path = self.get_copy_path(directory)
                plan.directories.append(relative_path)
                names = [
                    name
                    for name in directory_index.list_directory(directory).files
                    if with_images or not is_image(name)
                ]
                plan.files |= {relative_path / name: directory / name for name in names}
        for path, content in patch.items():
            relative_path = self.get_copy_path(path)
            plan.files.pop(relative_path, None)
            if content is not None:
                plan.files[relative_path] = content
                plan.patched.add(relative_path)
        return plan


@dataclass
class CopyChanges:
    """The difference between a directory and a :class:`CopyPlan`. All paths are relative to the directory.

    Attributes:
        writes: The files to create or replace, with their content or source file.
        renames: For an image that the directory has under an outdated path: the new path and the outdated one.
        outdated: Files of the previous plan that are replaced or deleted.
        replaced_edits: Manually edited files that are replaced or deleted.
        kept_edits: Manually edited or added files that stay.
        restored: Manually deleted or moved files that are written again.
    """

    writes: dict[Path, bytes | Path] = field(default_factory=dict)
    renames: dict[Path, Path] = field(default_factory=dict)
    outdated: set[Path] = field(default_factory=set)
    replaced_edits: set[Path] = field(default_factory=set)
    kept_edits: set[Path] = field(default_factory=set)
    restored: set[Path] = field(default_factory=set)


@dataclass
class CopyPlan:
    """The contents of a copy, by relative path: new content, or the file to copy."""

    files: dict[Path, bytes | Path] = field(default_factory=dict)
    directories: list[Path] = field(default_factory=list)
    patched: set[Path] = field(default_factory=set)

    def write_to(self, target: Path, link: bool = False, earlier: Path | None = None) -> list[Path]:
        """Make ``target`` match the plan, and return the files that were moved from it to the directory ``earlier``."""
        changes = self.compute_changes(target)
        outdated = sorted(changes.outdated)
        for path in outdated:
            if not earlier:
                raise UsageError(f"{target} already holds other files, such as {path}.")
            move_file(target / path, earlier, path)
        for directory in (Path(), *self.directories):
            create_output_directory(target, directory)
        for new_path, old_path in changes.renames.items():
            move_file(target / old_path, target, new_path)
        write_new_files(target, changes.writes, link)
        return outdated

    def compute_changes(self, target: Path, previous: "CopyPlan | None" = None) -> CopyChanges:
        """Compare ``target`` with the plan, and write nothing.

        A file that matches neither this plan nor the ``previous`` one, which wrote ``target``, is a manual edit. It is
        kept unless the two plans differ on it. Without ``previous``, every file that does not match is outdated.
        """
        directories = {*self.directories, *(path.parent for path in self.files)}
        for directory in directories:
            check_output_directory(target, directory)
        existing = _list_files(target)
        # Once a copy exists, its hidden files are the user's, such as a repository.
        hidden = {path for path in (*existing, *self.files) if existing and any(map(is_hidden, path.parts))}
        settled = hidden - self.patched - (previous.patched if previous else set())
        settled |= {path for path in existing - settled if self._matches_file(target, path)}

        changes = CopyChanges(outdated=existing - settled)
        if previous:
            changes.restored = (previous.files.keys() & self.files.keys()) - existing - settled if existing else set()
            edited = {path for path in changes.outdated if not previous._matches_file(target, path)}
            changes.outdated -= edited
            changes.kept_edits = self._select_kept_edits(edited - directories, previous, changes.restored)
            changes.replaced_edits = edited - changes.kept_edits
        settled |= changes.kept_edits
        writes = {path: source for path, source in self.files.items() if path not in settled}
        new_files = {path: source for path, source in writes.items() if path not in existing}
        changes.renames = _match_moved_images(target, changes.outdated - writes.keys(), new_files)
        changes.outdated -= set(changes.renames.values())
        changes.writes = {path: source for path, source in writes.items() if path not in changes.renames}
        return changes

    def _select_kept_edits(self, edited: set[Path], previous: "CopyPlan", restored: Collection[Path]) -> set[Path]:
        """A manually moved file is not kept: it would duplicate the one that is ``restored``."""
        restored_names = {path.name for path in restored}
        return {
            path
            for path in edited
            if self.files.get(path) == previous.files.get(path)
            and (path in self.files or path.name not in restored_names)
        }

    def _matches_file(self, target: Path, relative_path: Path) -> bool:
        source = self.files.get(relative_path)
        path = target / relative_path
        if source is None:
            return False
        if isinstance(source, bytes):
            return path.is_file() and path.read_bytes() == source
        if not (source.exists() and path.exists()):
            return source.exists() == path.exists()
        # Size and modification time identify an image at its original path. Moved images could share both.
        return filecmp.cmp(source, path, shallow=is_image(path.name) and relative_path not in self.patched)


def write_new_files(root: Path, files: Mapping[Path, bytes | Path], link: bool) -> None:
    """Create files that do not exist yet under ``root``. ``link`` makes images hard links to their source."""
    for directory in {path.parent for path in files}:
        create_output_directory(root, directory)
    linked = {path for path in files if link and is_image(path.name)}
    _report_copy_size(root, [source for path, source in files.items() if path not in linked], link)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda path: _create_file(files[path], root / path, path in linked), files))


def move_file(source: Path, root: Path, relative_path: Path) -> None:
    source.replace(create_output_directory(root, relative_path.parent) / relative_path.name)


def _list_files(directory: Path) -> set[Path]:
    return {Path(parent, name).relative_to(directory) for parent, _, names in os.walk(directory) for name in names}


def _match_moved_images(
    target: Path, unused: Collection[Path], new_files: Mapping[Path, bytes | Path]
) -> dict[Path, Path]:
    """Map paths of ``new_files`` to ``unused`` images with the same content, which can be renamed and not copied."""
    unused_by_size = defaultdict(list)
    for path in sorted(unused):
        if is_image(path.name):
            unused_by_size[_get_file_size(target / path)].append(path)
    renames = {}
    for new_path, source in new_files.items() if unused_by_size else ():
        if isinstance(source, Path) and source.exists():
            candidates = unused_by_size[_get_file_size(source)]
            for path in candidates:
                if path.name.endswith(source.name) and filecmp.cmp(source, target / path, shallow=False):
                    renames[new_path] = path
                    candidates.remove(path)
                    break
    return renames


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _report_copy_size(target: Path, sources: Collection[bytes | Path], link: bool) -> None:
    sizes = [_get_file_size(source) for source in sources if isinstance(source, Path)]
    if sum(sizes) >= MIN_REPORTED_BYTES:
        free_space = _format_size(shutil.disk_usage(target).free)
        hint = "" if link else " --link would share the images with the input instead."
        logger.info(
            f"Copying {len(sizes)} files of the data set: {_format_size(sum(sizes))}, with {free_space} free.{hint}"
        )


def _format_size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _create_file(source: bytes | Path, target: Path, link: bool) -> None:
    """Every branch fails if ``target`` exists, so none can write through a link."""
    if isinstance(source, bytes):
        with target.open("xb") as file:
            file.write(source)
    elif not source.exists():  # A dangling symbolic link.
        target.symlink_to(source.readlink())
    elif not (link and _try_hard_link(source, target)):
        if not _try_clone(source, target):
            with source.open("rb") as source_file, target.open("xb") as target_file:
                shutil.copyfileobj(source_file, target_file)
        status = source.stat()
        target.chmod(stat.S_IMODE(status.st_mode) | stat.S_IWUSR)
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _try_hard_link(source: Path, target: Path) -> bool:
    with suppress(OSError):  # A hard link cannot cross file systems.
        os.link(source.resolve(), target)
        return True
    return False


def _try_clone(source: Path, target: Path) -> bool:
    """Make a copy-on-write clone, as Btrfs, XFS and APFS can. On failure, ``target`` is not created."""
    if sys.platform == "darwin":
        return ctypes.CDLL(None).clonefile(os.fsencode(source), os.fsencode(target), 0) == 0
    if sys.platform == "linux":
        import fcntl

        with source.open("rb") as source_file, target.open("xb") as target_file, suppress(OSError):
            return fcntl.ioctl(target_file, FICLONE, source_file.fileno()) == 0
        target.unlink()
    return False
