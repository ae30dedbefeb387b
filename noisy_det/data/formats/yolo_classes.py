"""The classes of merged YOLO exports, in which each directory numbers them by its own list."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from .yolo_settings import Settings, rewrite_class_list


class ClassList(NamedTuple):
    """The class numbering of some label files.

    Attributes:
        path: The list's file, or ``None`` if one numbering serves the whole data set.
        keys: The data set's class for each class index. The classes that the file lacks come last.
        listed_count: How many classes the file lists.
    """

    path: Path | None
    keys: Sequence[int]
    listed_count: int

    @property
    def readable_count(self) -> int:
        """A list that is only the start of the data set's is out of date, as labelImg leaves it, and not different."""
        is_prefix = self.path and list(self.keys) == sorted(self.keys)
        return len(self.keys) if is_prefix else self.listed_count


class ClassLists:
    """Finds the class list that applies to a label file: that of the nearest directory above it or its image."""

    def __init__(self, settings: Settings) -> None:
        self._classes = settings.classes
        self._by_directory = {path.parent: self._number(path, names) for path, names in settings.class_lists.items()}
        shared = ClassList(None, range(len(self._classes)), len(self._classes))
        self._default = next(iter(self._by_directory.values()), shared)

    def find_list(self, label_file: Path, image_file: Path) -> ClassList:
        if not self._by_directory:
            return self._default
        directories = [path for path in (*label_file.parents, *image_file.parents) if path in self._by_directory]
        return self._by_directory[max(directories, key=lambda path: len(path.parts))] if directories else self._default

    def extend_lists(self, used_keys: Mapping[Path | None, Collection[int]]) -> dict[Path, bytes]:
        """Return the new content of each list that lacks a class that edits under it have used."""
        return {
            path: rewrite_class_list(path, [self._classes[key] for key in keys])
            for path, keys, listed_count in self._by_directory.values()
            if path and not set(keys[listed_count:]).isdisjoint(used_keys.get(path, ()))
        }

    def _number(self, path: Path, names: Sequence[str]) -> ClassList:
        keys = list(map(self._classes.index, names))
        return ClassList(path, [*keys, *sorted({*range(len(self._classes))} - {*keys})], len(keys))
