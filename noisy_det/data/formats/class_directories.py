"""A directory for each class, optionally inside a directory for each split. A new label moves the image."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path

from ...utils.errors import UsageError
from ..io.copying import Extent, Patch
from ..io.directory_index import DirectoryIndex, fold_name, get_image_stem, is_hidden
from ..io.images import is_image
from ..io.locate import IMAGE_DIRECTORY_NAMES
from ..records import CLASSIFICATION, EditedBoxes, make_classification_record
from ..split_inference import ListEntry, read_split_lists
from ..splits import TRAIN, get_split_role
from ..validation.defects import NO_LABELS, Defect
from .document import Document
from .label_values import describe_unlabelled, find_unlabelled_markers
from .reader import DatasetLocation, Reader


class ClassDirectories(Reader):
    name = "folders"
    title = "class directories"
    task = CLASSIFICATION
    document = Document

    @classmethod
    def find(cls, location: DatasetLocation) -> list[Path]:
        """List the class directories."""
        split_directories = _find_split_directories(location.directory_index, location.images or location.path)
        directories = [
            path for parent in split_directories for path in _find_class_directories(location.directory_index, parent)
        ]
        names = {fold_name(directory.name) for directory in directories}
        is_other_layout = all(map(get_split_role, names)) or names & set(map(fold_name, IMAGE_DIRECTORY_NAMES[:2]))
        return directories if len(names) > 1 and not is_other_layout else []

    def read(self) -> None:
        self._root = self.location.images or self.location.path
        if not self.files:
            raise UsageError(f"{self._root} has fewer than two class directories with images.")
        names = {directory.name for directory in self.files}
        labels = {name: label for label, name in enumerate(sorted(names - find_unlabelled_markers(names)))}
        self.declare({name: name for name in labels})
        self._class_directories: list[Path] = []
        marker_counts = Counter[str]()
        for parent in _find_split_directories(self.directory_index, self._root):
            if not (directories := _find_class_directories(self.directory_index, parent)):
                self.defects.append(Defect(NO_LABELS, where=str(parent)))
            for directory in directories:
                files = self.directory_index.list_images(directory)
                if directory.name in labels:
                    self._add_files(
                        files, directory, labels[directory.name], parent.name if parent != self._root else ""
                    )
                else:
                    self.skipped_files += files
                    marker_counts[directory.name] += len(files)
        if marker_counts:
            self.notes.append(describe_unlabelled(marker_counts))

    def patch(self, edits: Mapping[int, EditedBoxes], removed: Collection[int] = ()) -> Patch:
        """Move each image with its sidecar files, such as a caption, and update the list files that name it."""
        patch: dict[Path, bytes | Path | None] = {}
        used_names: dict[Path, set[str]] = {}
        new_prefixes: dict[int, str] = {}
        for index in sorted({*edits, *removed}):
            file = self.images[index].file
            group = [file, *self._find_sidecar_files(file)]
            patch |= dict.fromkeys(group)
            if index in removed:
                continue
            source = self._class_directories[index]
            target = source.with_name(self.classes[edits[index].labels[0]]) / file.parent.relative_to(source)
            if target not in used_names:
                used_names[target] = {
                    fold_name(name) for names in self.directory_index.list_directory(target) for name in names
                }
            prefix = new_prefixes[index] = _reserve_names(group, used_names[target], f"{source.name}_")
            patch |= {target / (prefix + path.name): path for path in group}
        return patch | self._patch_split_lists(edits, removed, new_prefixes) if patch else patch

    @cached_property
    def image_directories(self) -> list[Path]:
        return [self._root]

    @cached_property
    def extent(self) -> Extent:
        return Extent(self._root, {self._root: self._root})

    def get_entry_path(self) -> Path:
        return self._root

    def _add_files(self, files: list[Path], class_directory: Path, label: int, split: str) -> None:
        for file in files:
            name = "/".join(file.parts[len(self._root.parts) :])
            self.add_image(make_classification_record(name, file, label), split)
            self._class_directories.append(class_directory)

    def _find_sidecar_files(self, file: Path) -> list[Path]:
        """List the files named after an image, such as ``1.txt`` and ``1.jpg.json``, unless two images share them."""
        names_by_stem = self.directory_index.group_by_stem(file.parent)
        same_stem = names_by_stem.get(get_image_stem(file.name), [])
        names = (same_stem if sum(map(is_image, same_stem)) == 1 else []) + names_by_stem.get(file.name, [])
        return [file.with_name(name) for name in names if not is_image(name)]

    def _patch_split_lists(
        self, edits: Mapping[int, EditedBoxes], removed: Collection[int], new_prefixes: Mapping[int, str]
    ) -> dict[Path, bytes]:
        """Keep a moved image in its split, by giving its line the new path and any new class index."""
        patch = {}
        files = [image.file for image in self.images]
        for path, entries in read_split_lists(self.directory_index, self._root, files).items():
            class_suffixes = self._find_class_suffixes(entries)
            lines = []
            for entry in entries:
                if (index := entry.image_index) is not None and index in new_prefixes:
                    label = edits[index].labels[0]
                    lines.append(
                        self._rewrite_line(entry, index, label, new_prefixes[index], class_suffixes.get(label))
                    )
                elif index not in removed:
                    lines.append(entry.text)
            if lines != [entry.text for entry in entries]:
                patch[path] = "".join(lines).encode(errors="surrogateescape")
        return patch

    def _find_class_suffixes(self, entries: list[ListEntry]) -> dict[int, str]:
        """Return the text that follows the path for each class, if all lines of a class agree on it."""
        pairs = {
            (int(self.images[index].labels[0]), text.partition(name)[2].rstrip())
            for text, name, index in entries
            if index is not None
        }
        return dict(pairs) if len(dict(pairs)) == len(pairs) else {}

    def _rewrite_line(self, entry: ListEntry, index: int, label: int, prefix: str, class_suffix: str | None) -> str:
        start, name, end = entry.text.partition(entry.name)
        tokens = re.split(r"([\\/])", name)
        class_depth = len(self.images[index].file.relative_to(self._class_directories[index]).parts)
        if 2 * class_depth < len(tokens):
            tokens[-1 - 2 * class_depth] = self.classes[label]
        tokens[-1] = prefix + tokens[-1]
        return start + "".join(tokens) + (class_suffix + end[len(end.rstrip()) :] if class_suffix else end)


def _reserve_names(files: list[Path], used_names: set[str], collision_prefix: str) -> str:
    """Return the prefix that makes the names of ``files`` unused, and add the prefixed names to ``used_names``."""
    prefix = ""
    while any(fold_name(prefix + file.name) in used_names for file in files):
        prefix += collision_prefix
    used_names.update(fold_name(prefix + file.name) for file in files)
    return prefix


def _list_image_subdirectories(directory_index: DirectoryIndex, directory: Path) -> list[Path]:
    """List the subdirectories that have an image at any depth."""
    prefixes = {
        parent.parts[: len(directory.parts) + 1] for parent in directory_index.list_image_directories(directory)
    }
    return [
        directory / name
        for name in directory_index.list_directory(directory).directories
        if (*directory.parts, name) in prefixes
    ]


def _find_class_directories(directory_index: DirectoryIndex, parent: Path) -> list[Path]:
    """Archives often unpack into one more directory of the same name."""
    children = _list_image_subdirectories(directory_index, parent)
    is_wrapper = len(children) == 1 and (children[0].name == parent.name or get_split_role(children[0].name))
    return (_list_image_subdirectories(directory_index, children[0]) if is_wrapper else []) or children


def _find_split_directories(directory_index: DirectoryIndex, root: Path) -> list[Path]:
    """Return the directories of the splits, or only ``root``. A class may also be named ``train``."""
    children = [child for child in _list_image_subdirectories(directory_index, root) if not is_hidden(child.name)]
    class_names = {child: {path.name for path in _find_class_directories(directory_index, child)} for child in children}
    for child in children:
        if get_split_role(child.name) and len(class_names[child]) > 1:
            siblings = [sibling for sibling in children if sibling != child]
            if any(get_split_role(sibling.name) or class_names[sibling] & class_names[child] for sibling in siblings):
                return children
            if (len(siblings) < 2 and get_split_role(child.name) == TRAIN) or not siblings:
                return children
    return children if all(get_split_role(child.name) for child in children) and any(class_names.values()) else [root]
