"""Find the images that annotation files name, in the directory layouts that tools and users produce."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path

from ..splits import find_split_word, get_split_role
from .directory_index import DirectoryIndex, fold_name, get_image_stem, make_absolute
from .images import is_image

IMAGE_DIRECTORY_NAMES = ("JPEGImages", "images", "img", "imgs")
LABEL_DIRECTORY_NAME = re.compile(r"annotations?|annots?|anns?|labels?|xmls?|jsons?", re.IGNORECASE)
SAMPLE_SIZE = 40
MAX_DEPTH = 6
MIN_MATCH_RATIO = 1.5  # By which a lower-priority rule must match more files, if they are not a superset.
UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # Label Studio puts one before the name of each upload.

Locate = Callable[[str], Path]


def list_image_directories(
    directory_index: DirectoryIndex, directory: Path, split: str, images: Path | None
) -> list[Path]:
    """List the candidate image directories for the annotations in ``directory``, most likely first."""
    if images:
        below = [
            images.joinpath(*directory.parts[-depth:])
            for depth in range(min(len(directory.parts) - 1, MAX_DEPTH), 0, -1)
        ]
        return _filter_existing(directory_index, [*below, images / split, images / split / "images", images]) or [
            images
        ]
    names = [split, f"images/{split}", f"{split}/images", *IMAGE_DIRECTORY_NAMES, "."]
    usual = [base / name for name in names for base in (directory, directory.parent)]
    # Never those of another split, whose images may well have the same names.
    children = [
        directory / name
        for name in directory_index.list_directory(directory).directories
        if not get_split_role(split) or get_split_role(name) in ("", get_split_role(split))
    ]
    return _filter_existing(directory_index, [directory, *_list_parallel_directories(directory), *usual, *children])


def list_paired_image_directories(
    directory_index: DirectoryIndex, directory: Path, root: Path, images: Path | None
) -> list[Path]:
    """List the candidate image directories for a ``directory`` with one annotation file for each image."""
    if images:
        return list_image_directories(
            directory_index, directory, find_split_word(reversed(directory.relative_to(root).parts)), images
        )
    bases = [(directory, Path()), (root, directory.relative_to(root)), (root, Path()), (directory.parent, Path())]
    conventional = [base / name / rest for base, rest in bases for name in IMAGE_DIRECTORY_NAMES]
    return _filter_existing(directory_index, [*_list_parallel_directories(directory), directory, *conventional])


def find_paired_image(
    directory_index: DirectoryIndex, directories: Sequence[Path], annotation_file: Path, stored_path: str
) -> tuple[Path, bool]:
    """Return the image of a per-image annotation file, or its expected path, and whether it exists.

    The annotation file's name has priority over the ``stored_path`` inside it, which a renamed pair of files keeps.
    """
    *parents, stored_name = _split_path(stored_path)
    stem = annotation_file.stem
    has_same_stem = fold_name(get_image_stem(stored_name)) == fold_name(stem)
    names = [stored_name] if has_same_stem else [f"{stem}.jpg", stored_name]
    matches = (directory_index.find_image(directory, name) for name in names for directory in directories)
    file = next(filter(None, matches), None)
    if not file and parents and parents[0]:
        file = directory_index.find_image(make_absolute(annotation_file.parent.joinpath(*parents)), stored_name)
    expected_name = stored_name if has_same_stem and is_image(stored_name) else f"{stem}.jpg"
    return file or directories[0] / expected_name, file is not None


def make_image_locator(
    directory_index: DirectoryIndex,
    directories: Sequence[Path],
    names: Sequence[str],
    is_match: Callable[[Path], bool] | None = None,
) -> Locate:
    """Return a function that converts a stored image name to a path.

    One rule applies to all ``names``: a directory, and the number of trailing path components to keep. A search for
    each name would replace a missing image by one of the same name in another directory. For the same reason, a later
    rule must match a superset of the sampled files or far more of them, and must not map two names to one path.
    """
    sample = names[:: max(len(names) // SAMPLE_SIZE, 1)]
    depth = min(max((len(_split_path(name)) for name in sample), default=1), MAX_DEPTH)
    rules = [
        (directory, component_count, False)
        for component_count in (0, *range(depth - 1, 0, -1))
        for directory in directories
    ]
    rules += [(directory, 1, True) for directory in directories]
    best = _make_locator(directory_index, *rules[0])
    best_matches = set[Path]()
    is_match = is_match or partial(_is_file, directory_index)
    for directory, component_count, drop_prefix in rules:
        locate = _make_locator(directory_index, directory, component_count, drop_prefix)
        matches = set(filter(is_match, map(locate, sample)))
        is_better = matches > best_matches or len(matches) > MIN_MATCH_RATIO * len(best_matches)
        if is_better and (not component_count or _is_injective(names, locate)):
            best = locate
            best_matches = matches
        if len(best_matches) == len(sample):
            break
    return best


def _is_injective(names: Sequence[str], locate: Locate) -> bool:
    distinct = {"/".join(_split_path(name)) for name in names}
    return len({str(locate(name)) for name in distinct}) == len(distinct)


def _is_file(directory_index: DirectoryIndex, path: Path) -> bool:
    return bool(directory_index.resolve(path)) and not path.is_dir()


def _make_locator(directory_index: DirectoryIndex, directory: Path, component_count: int, drop_prefix: bool) -> Locate:
    @cache
    def resolve_parent(parents: str) -> Path:
        path = make_absolute(directory / parents)
        return directory_index.resolve(path) or path

    def locate(name: str) -> Path:
        *parents, last = _split_path(name)[-component_count:]
        parent = resolve_parent("".join(part + "/" for part in parents))
        last = UPLOAD_PREFIX.sub("", last) if drop_prefix else last
        return directory_index.find_image(parent, last) or parent / last

    return locate


def _split_path(name: str) -> list[str]:
    return name.strip().replace("\\", "/").replace("\0", "").split("/")


def _list_parallel_directories(directory: Path) -> list[Path]:
    """Return ``directory`` with its last annotation component replaced by each conventional image directory name."""
    indices = [index for index, part in enumerate(directory.parts) if LABEL_DIRECTORY_NAME.fullmatch(part)][-1:]
    return [
        Path(*directory.parts[:index], name, *directory.parts[index + 1 :])
        for index in indices
        for name in IMAGE_DIRECTORY_NAMES
    ]


def _filter_existing(directory_index: DirectoryIndex, directories: Iterable[Path]) -> list[Path]:
    return list(dict.fromkeys(path for path in map(directory_index.resolve, directories) if path and path.is_dir()))
