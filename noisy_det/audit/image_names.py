"""Image names for people: one path that tables can be joined on, and the readable part of a generated file name."""

import re
from collections.abc import Sequence

from ..data import Dataset
from ..data.io.names import get_display_names

# Roboflow renames "cat.png" to "cat_png.rf.HASH.jpg", and does so again each time that the set is exported.
ROBOFLOW_SUFFIX = re.compile(r"_(jpe?g|png|bmp|webp|tiff?|gif|heic|avif)\.rf\.[0-9a-z]{20,}\.\w+$", re.IGNORECASE)
# Label Studio prefixes an upload with 8 hexadecimal digits. A UUID starts in the same way.
UPLOAD_PREFIX = re.compile(r"(?:^|(?<=/))([0-9a-f]{8})(?:-(?![0-9a-f]{4}-[0-9a-f]{4}-)|__)(?=[^/]+$)")


def list_relative_paths(dataset: Dataset) -> list[str]:
    """Return each image's path relative to one directory, which is the same whichever splits were selected.

    It is the ``--images`` directory or the data set's if that contains all images, and else their common directory.
    """
    all_images = dataset.reader.images
    indices = dataset.indices[: len(dataset)]
    location = dataset.reader.location
    files = [image.file.absolute().as_posix() for image in all_images]
    for root in filter(None, (location.images, location.directory)) if dataset.source else ():
        prefix = root.as_posix().removesuffix("/") + "/"
        if all(file.startswith(prefix) for file in files):
            return [files[index].removeprefix(prefix) for index in indices]
    names = get_display_names(all_images)
    return [names[index] for index in indices]


def shorten_names(names: Sequence[str]) -> list[str]:
    """Return ``names`` without the hashes that Roboflow and Label Studio add to a file name."""
    prefixes = (match[1] for match in map(UPLOAD_PREFIX.search, names) if match)
    # A date such as "20240131-" has the prefix's form, but few random prefixes lack a letter.
    has_upload_prefixes = 2 * sum(not prefix.isdecimal() for prefix in prefixes) > len(names)
    return [_remove_roboflow_suffixes(UPLOAD_PREFIX.sub("", name) if has_upload_prefixes else name) for name in names]


def _remove_roboflow_suffixes(name: str) -> str:
    while ROBOFLOW_SUFFIX.search(name):
        name = ROBOFLOW_SUFFIX.sub(r".\1", name)
    return name
