"""Identify the same image in several labellings, whose paths and file names may differ."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial

import numpy as np
from PIL import Image

from ..utils.errors import UsageError
from .dataset import Dataset
from .io.directory_index import fold_name, get_image_stem
from .io.locate import MAX_DEPTH, UPLOAD_PREFIX
from .records import DETECTION, Array, ImageBoxes
from .splits import get_split_role

ROBOFLOW_SUFFIX = re.compile(r"_[a-z]{3,4}\.rf\.[0-9a-z]+$")
SAMPLE_SIZE = 30
THUMBNAIL_SIZE = 16, 16
MIN_THUMBNAIL_CORRELATION = 0.8
MIN_THUMBNAIL_DEVIATION = 2.0  # In 8-bit levels. A more uniform image has no pattern to correlate.


def compute_image_keys(image_lists: Sequence[Sequence[ImageBoxes]], task: str) -> list[list[Hashable]]:
    """Return a key for each image that is unique in its list, and equal for the same image in another list.

    It is the file's stem, without what Label Studio and Roboflow add, and a suffix for stems that several files have.
    """
    stem_lists = [[(_normalize_stem(image.file.name), image) for image in images] for images in image_lists]
    repeated_stems = {stem for pairs in stem_lists for stem in _find_repeated_keys(pairs)}
    ambiguous = [[(stem, image) for stem, image in pairs if stem in repeated_stems] for pairs in stem_lists]
    get_suffix = _choose_key_suffix(ambiguous, task)
    key_lists = []
    for pairs in stem_lists:
        counts = Counter[Hashable]()
        keys: list[Hashable] = []
        for stem, image in pairs:
            key = stem, get_suffix(image) if stem in repeated_stems else None
            counts[key] += 1
            keys.append((*key, counts[key]))
        key_lists.append(keys)
    return key_lists


def check_same_images(dataset: Dataset, name: str, pairs: Sequence[tuple[ImageBoxes, ImageBoxes]]) -> None:
    """Raise a ``UsageError`` if a sample of the ``pairs``, whose second images are of ``dataset``, differ.

    A resized or re-encoded copy is the same image.
    """
    has_stored_sizes = dataset.task == DETECTION and dataset.reader.has_stored_size(0)
    copies = [(first, second) for first, second in pairs if first.file != second.file or first.size != second.size]
    for first, second in copies[:: max(len(copies) // SAMPLE_SIZE, 1)]:
        if first.file != second.file and first.file.is_file() and second.file.is_file():
            if not _have_similar_pixels(first, second):
                raise UsageError(
                    f"{name} labels other images: {second.file} and {first.file} have one name but different content."
                )
        elif has_stored_sizes and all(first.size) and all(second.size) and not _have_same_shape(first, second):
            sizes = ["{:g} x {:g}".format(*image.size) for image in (second, first)]
            raise UsageError(f"{name} labels other images: its {second.file.name} is {sizes[0]}, not {sizes[1]}.")


def _find_repeated_keys(pairs: Iterable[tuple[Hashable, ImageBoxes]]) -> list[Hashable]:
    """Return the keys that more than one file has."""
    counts = Counter(key for key, _ in {(key, image.file) for key, image in pairs})
    return [key for key, count in counts.items() if count > 1]


def _choose_key_suffix(
    stem_lists: Sequence[Sequence[tuple[str, ImageBoxes]]], task: str
) -> Callable[[ImageBoxes], Hashable]:
    """Tell images of one stem apart by their split, or else by as few directories as needed.

    A classified image's directory may be its label, on which the labellings differ, so its content is used.
    """
    if task != DETECTION and all(image.file.is_file() for pairs in stem_lists for _, image in pairs):
        return lambda image: hashlib.sha256(image.file.read_bytes()).digest()
    candidates: list[Callable[[ImageBoxes], Hashable]] = [lambda image: get_split_role(image.split)]
    candidates += [partial(_get_last_directories, depth) for depth in range(1, MAX_DEPTH)]
    for get_suffix in candidates:
        key_lists = ([((stem, get_suffix(image)), image) for stem, image in pairs] for pairs in stem_lists)
        if not any(map(_find_repeated_keys, key_lists)):
            return get_suffix
    return lambda image: image.file.name


def _get_last_directories(count: int, image: ImageBoxes) -> Hashable:
    return image.file.parent.parts[-count:]


def _normalize_stem(file_name: str) -> str:
    return ROBOFLOW_SUFFIX.sub("", UPLOAD_PREFIX.sub("", fold_name(get_image_stem(file_name))))


def _have_same_shape(first: ImageBoxes, second: ImageBoxes) -> bool:
    return bool(np.isclose(np.divide(*first.size), np.divide(*second.size), rtol=0.02))


def _have_similar_pixels(first: ImageBoxes, second: ImageBoxes) -> bool:
    try:
        thumbnails = np.stack([_read_thumbnail(first), _read_thumbnail(second)])
    except (OSError, UsageError):  # An unreadable image is reported as a defect.
        return True
    is_uniform = thumbnails.std(1).min() < MIN_THUMBNAIL_DEVIATION
    return bool(is_uniform or np.corrcoef(thumbnails)[0, 1] >= MIN_THUMBNAIL_CORRELATION)


def _read_thumbnail(image: ImageBoxes) -> Array:
    thumbnail = Image.fromarray(image.read_pixels()).convert("L").resize(THUMBNAIL_SIZE, Image.Resampling.BOX)
    return np.asarray(thumbnail, float).ravel()
