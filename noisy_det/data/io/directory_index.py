"""A cached index of input directories, in which names match as they do on Windows and macOS."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from .files import read_bytes
from .images import is_image, read_header

HEAD_BYTES = 2**16
AUDIT_STATE_PATH = "state/audit.json"


class Listing(NamedTuple):
    """The names in one directory, sorted."""

    files: list[str]
    directories: list[str]


def make_absolute(path: Path | str) -> Path:
    """Drop ``..`` without following links, since an image's path determines its label file's."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def is_hidden(name: str) -> bool:
    """Return whether a name is of the kind that macOS, editors and notebooks leave behind."""
    return name.startswith((".", "__MACOSX"))


def fold_name(name: str) -> str:
    return name.lower() if name.isascii() else normalize("NFC", name).casefold()


def get_image_stem(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name


class DirectoryIndex:
    """Caches directory listings, image headers, JSON formats and small files. All paths are absolute."""

    def __init__(self) -> None:
        self.list_directory = cache(_list_directory)
        self.read_header = cache(read_header)
        self.walk = cache(self._walk)
        self.resolve = cache(self._resolve)
        self.list_image_directories = cache(self._list_image_directories)
        self.group_by_stem = cache(self._group_by_stem)
        self._get_name_index = cache(self._index_names)
        self._get_image_index = cache(self._index_images)
        self.json_formats: dict[Path, str | None] = {}
        self._small_files: dict[Path, bytes] = {}

    def iterate_directories(self, root: Path, hidden: bool = False, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
        """Yield a directory and its descendants, except audits. Links are followed, unless they form a cycle."""
        real = root.resolve()
        if any(ancestor.is_relative_to(real) for ancestor in ancestors) or (
            ancestors and (root / AUDIT_STATE_PATH).is_file()
        ):
            return
        yield root
        for name in self.list_directory(root).directories:
            if not name.startswith(".partial-") and (hidden or not is_hidden(name)):
                yield from self.iterate_directories(root / name, hidden, (*ancestors, real))

    def list_files(self, root: Path, *suffixes: str) -> list[Path]:
        """List the visible files under a directory that have one of the suffixes, in any case."""
        return _sort_paths([directory / name for directory, name in self.walk(root) if name.lower().endswith(suffixes)])

    def list_images(self, root: Path) -> list[Path]:
        return _sort_paths([directory / name for directory, name in self.walk(root) if is_image(name)])

    def find_image(self, directory: Path, name: str) -> Path | None:
        """Find an image in a directory by its name, or else by its name without suffix."""
        index = self._get_image_index(directory)
        stem = get_image_stem(name)
        match = (
            index.get(name) or index.get(fold_name(name)) or index.get(stem + "/") or index.get(fold_name(stem) + "/")
        )
        return directory / match if match else None

    def find_child(self, directory: Path, name: str) -> Path | None:
        match = self._get_name_index(directory).get(name) or self._get_name_index(directory).get(fold_name(name))
        return directory / match if match else None

    def read_head(self, path: Path) -> bytes:
        """Return a file's start, or nothing if it cannot be read. Where that is all of it, it is read only once."""
        head = self._small_files.get(path) or read_head(path)
        if len(head) < HEAD_BYTES:
            self._small_files[path] = head
        return head

    def read_content(self, path: Path) -> bytes:
        return self._small_files.get(path) or read_bytes(path)

    def _walk(self, root: Path) -> list[tuple[Path, str]]:
        return [
            (path, name)
            for path in self.iterate_directories(root)
            for name in self.list_directory(path).files
            if not is_hidden(name)
        ]

    def _list_image_directories(self, root: Path) -> list[Path]:
        return list(dict.fromkeys(directory for directory, name in self.walk(root) if is_image(name)))

    def _group_by_stem(self, directory: Path) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for name in self.list_directory(directory).files:
            groups.setdefault(name.rpartition(".")[0], []).append(name)
        return groups

    def _resolve(self, path: Path) -> Path | None:
        """Return an existing path with the case and Unicode form that it has on disk."""
        if os.path.exists(path):  # noqa: PTH110  Path.exists raises for a name that is too long.
            return path
        parent = self.resolve(path.parent) if path.name else None
        return parent and self.find_child(parent, path.name)

    def _index_names(self, directory: Path) -> dict[str, str]:
        names = [*self.list_directory(directory).files, *self.list_directory(directory).directories]
        return {fold_name(name): name for name in names} | {name: name for name in names}

    def _index_images(self, directory: Path) -> dict[str, str]:
        """Map names, and stems with a slash after them, to names. An exact spelling wins over a folded one."""
        exact = {
            key: name
            for name in self.list_directory(directory).files
            if is_image(name)
            for key in (name, get_image_stem(name) + "/")
        }
        return {fold_name(key): name for key, name in exact.items()} | exact


def _sort_paths(paths: list[Path]) -> list[Path]:
    return sorted(paths, key=lambda path: path.parts)


def _list_directory(directory: Path) -> Listing:
    listing = Listing([], [])
    if os.path.isdir(directory):  # noqa: PTH112
        with os.scandir(directory) as entries:
            for entry in entries:
                if entry.is_dir():
                    listing.directories.append(entry.name)
                elif entry.is_file() or entry.is_symlink():  # Opening a pipe would block.
                    listing.files.append(entry.name)
    return Listing(*map(sorted, listing))


def read_head(path: Path, size: int = HEAD_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError:
        return b""
