"""Read and create lists of image names, as in VOC's ``ImageSets``."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ...utils.errors import UsageError, wrap_read_errors
from ..records import ImageBoxes
from .directory_index import DirectoryIndex
from .files import read_text


def read_names(path: Path) -> list[str]:
    """Return the distinct names in a UTF-8 file with one name on each line."""
    with wrap_read_errors(str(path)):
        lines = read_text(path).splitlines()
    if not (names := list(dict.fromkeys(filter(None, map(str.strip, lines))))):
        raise UsageError(f"{path} names no images.")
    return names


def find_images(directory: Path, only: Path | None = None) -> list[str]:
    """Return the relative paths of the images in ``directory``: all, or those in the list ``only``, by name or stem."""
    paths = [path.relative_to(directory) for path in DirectoryIndex().list_images(directory)]
    if not paths:
        raise UsageError(f"Found no images in {directory}.")
    if only is None:
        return [path.as_posix() for path in paths]
    matches = defaultdict(list)
    for path in paths:
        for alias in (path, path.with_suffix("")):
            matches[alias.as_posix()].append(path.as_posix())
    names = [name.replace("\\", "/") for name in read_names(only)]
    for name in names:
        if len(matches[name]) != 1:
            raise UsageError(f"{only} names '{name}', which matches {len(matches[name])} images in {directory}.")
    return list(dict.fromkeys(matches[name][0] for name in names))


def get_display_names(images: Sequence[ImageBoxes]) -> list[str]:
    """Name each image by its path relative to the images' common directory."""
    paths = [image.file.absolute().as_posix() for image in images]
    start = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
    return [path[start:] for path in paths]
