"""Splits that the annotation files do not declare: those of list files, directory names and file names."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from .io.directory_index import DirectoryIndex, fold_name, get_image_stem
from .splits import HELD_OUT, TRAIN, TRAINVAL, find_split_word, get_split_role, remove_split_words

LIST_SUFFIXES = (".txt", ".lst", ".list")
LIST_DIRECTORY = re.compile(r"(data_?|train_?test_?)?splits?|(image_?)?(sets|lists?)|meta(data)?|main|annotations?")
LIST_STEM_REMAINDER = re.compile(r"[-_. \d]*(images?|imgs?|files?|ids?|names?|list|split|set)?[-_. \d]*")
TRAILING_NUMBERS = re.compile(r"([\s,]+-?\d+)+$")


class ListEntry(NamedTuple):
    """A line of a list file: its ``text``, the image path in it, and the index of that image if it is in the set."""

    text: str
    name: str
    image_index: int | None


def infer_splits(
    directory_index: DirectoryIndex, path: Path, files: Sequence[Path], class_names: Collection[str]
) -> dict[str, list[int]]:
    """Return the splits of the image ``files`` of the data set at ``path``, or nothing if none is held out."""
    if path.is_file() and get_split_role(path.stem) not in ("", TRAINVAL):  # The file is itself one split.
        return {}
    listed: dict[str, list[int]] = defaultdict(list)
    for list_path, entries in read_split_lists(directory_index, path if path.is_dir() else path.parent, files).items():
        listed[find_split_word([list_path.stem])] += [
            entry.image_index for entry in entries if entry.image_index is not None
        ]
    splits = {name: list(dict.fromkeys(members)) for name, members in listed.items()}
    return _complete_splits(splits, len(files)) or infer_path_splits(files, class_names)


def infer_path_splits(files: Sequence[Path], class_names: Collection[str]) -> dict[str, list[int]]:
    """Return the splits that the directories or else the names of the image ``files`` give, if one is held out."""
    splits = _complete_splits(_group_by_split(_find_directory_splits(files, class_names)), len(files))
    # One image named test.jpg is no split, so file names count only if all of them name one.
    if not splits and all(get_split_role(file.name) for file in files):
        names = [_find_file_name_split(file.name, class_names) for file in files]
        return _complete_splits(_group_by_split(names), len(files))
    return splits


def read_split_lists(
    directory_index: DirectoryIndex, directory: Path, files: Sequence[Path]
) -> dict[Path, list[ListEntry]]:
    """Read files such as ``test.txt`` and ``meta/train.txt`` in which most lines name one of the image ``files``."""
    if not (paths := list(_find_list_files(directory_index, directory))):
        return {}
    indices_by_stem = defaultdict(list)
    for index, file in enumerate(files):
        indices_by_stem[fold_name(get_image_stem(file.name))].append(index)

    def find_image(name: str) -> int | None:
        *parents, file_name = fold_name(name).replace("\\", "/").split("/")
        candidates = indices_by_stem.get(get_image_stem(file_name), [])
        for depth, parent in enumerate(reversed(parents), start=2):
            if len(candidates) > 1:
                candidates = [
                    index for index in candidates if fold_name("".join(files[index].parts[-depth:][:1])) == parent
                ]
        return candidates[0] if len({files[index] for index in candidates}) == 1 else None

    def parse_line(text: str) -> ListEntry:
        name = text.strip().removeprefix("\ufeff")
        if find_image(name) is None:  # A class index may follow the path.
            name = TRAILING_NUMBERS.sub("", name)
        return ListEntry(text, name, find_image(name))

    lists = {}
    for path in paths:
        entries = list(
            map(
                parse_line,
                directory_index.read_content(path).decode(errors="surrogateescape").splitlines(keepends=True),
            )
        )
        if 2 * sum(entry.image_index is not None for entry in entries) > sum(bool(entry.name) for entry in entries):
            lists[path] = entries
    return lists


def _complete_splits(splits: dict[str, list[int]], image_count: int) -> dict[str, list[int]]:
    """Make the remaining images the training split if there is none. Return nothing unless a split is held out."""
    roles = set(map(get_split_role, splits))
    if roles.isdisjoint(HELD_OUT):
        return {}
    if roles.isdisjoint((TRAIN, TRAINVAL)):
        assigned = {index for members in splits.values() for index in members}
        splits = {TRAIN: [index for index in range(image_count) if index not in assigned]} | splits
    return splits if all(splits.values()) else {}


def _find_directory_splits(files: Sequence[Path], class_names: Collection[str]) -> list[str]:
    """Return the split that each file's directories name, below the directory that holds all ``files``."""
    directories = [str(file).rpartition(os.sep)[0] + os.sep for file in files]
    common_length = os.path.commonprefix(directories).rfind(os.sep) + 1  # noqa: RUF071

    @cache
    def find_split(directory: str) -> str:
        return find_split_word(part for part in Path(directory[common_length:]).parts if part not in class_names)

    return list(map(find_split, directories))


def _find_file_name_split(name: str, class_names: Collection[str]) -> str:
    return "" if find_split_word([name]) in class_names else get_split_role(name)


def _group_by_split(names: Sequence[str]) -> dict[str, list[int]]:
    splits = defaultdict(list)
    for index, name in enumerate(names):
        if name:
            splits[name].append(index)
    return dict(splits)


def _find_list_files(directory_index: DirectoryIndex, directory: Path) -> Iterator[Path]:
    file_names, directory_names = directory_index.list_directory(directory)
    for name in file_names:
        stem = name.rpartition(".")[0]
        is_list = name.lower().endswith(LIST_SUFFIXES) and get_split_role(stem)
        if is_list and LIST_STEM_REMAINDER.fullmatch(remove_split_words(stem).lower()):
            yield directory / name
    for name in directory_names:
        if LIST_DIRECTORY.fullmatch(name.lower()) and not (directory / name).is_symlink():
            yield from _find_list_files(directory_index, directory / name)
