"""The image files of the review page, which let it work wherever its directory is moved."""

import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from ...data.io.images import DECODE_ERRORS, encode_plain_jpeg
from ...data.records import DETECTION, Array, ImageBoxes, concatenate_annotations
from ...data.results.estimates import Estimates
from ...utils.output import create_output_directory, replace_file
from ..review.matching import ImageIndex

DIRECTORY_NAME = "pictures"
FILE_NAME_PATTERN = re.compile(r"\d+(-[\da-f-]+)?\.jpg")
CLASSIFICATION_THUMBNAIL_SIZE = 448
DETECTION_THUMBNAIL_SIZE = 1600
TILE_SIZE = 512
MIN_THUMBNAIL_OBJECT_SIZE = 48
"""An object with a shorter long side in a downscaled thumbnail gets full-resolution tiles."""
EXAMPLE_SIZE = 128
EXAMPLE_MARGIN = 0.1
EXAMPLES_PER_CLASS = 3


def write_page_images(
    output_directory: Path, index: ImageIndex, page_images: Mapping[int, Mapping[str, Any]], estimates: Estimates
) -> dict[str, Any]:
    """Write the files that do not exist yet, and delete those that are no longer used.

    Args:
        output_directory: The audit's directory.
        index: The data set's images.
        page_images: The ``images`` of the page's data, by image index.
        estimates: Used to choose correct annotations as examples.

    Returns:
        The page's ``thumbnails`` and ``tiles`` by image index, and its ``examples`` by class.
    """
    writer = _ImageWriter(create_output_directory(output_directory, DIRECTORY_NAME), index)
    dataset = index.dataset
    locations = _select_examples(dataset.images, estimates, len(dataset.classes)) if page_images else []
    tile_boxes = {image_index: image["tileBoxes"] for image_index, image in page_images.items() if "tileBoxes" in image}
    with ThreadPoolExecutor() as pool:
        thumbnails = dict(zip(page_images, pool.map(writer.write_thumbnail, page_images), strict=True))
        tiles = dict(zip(tile_boxes, pool.map(writer.write_tiles, tile_boxes, tile_boxes.values()), strict=True))
        examples = [list(filter(None, pool.map(writer.write_example, of_class))) for of_class in locations]
    writer.delete_unused_files()
    return {"thumbnails": thumbnails, "tiles": tiles, "examples": examples}


def encode_image_jpeg(image: ImageBoxes, max_size: int) -> bytes:
    """Return ``image`` as a JPEG without metadata, with no side longer than ``max_size``."""
    return encode_plain_jpeg(image.file if image.pixels is None else image.pixels, image.size, max_size)


def compute_tile_boxes(image_size: Sequence[float], boxes: Sequence[Sequence[float]]) -> list[list[float]]:
    """Return the cells of a ``TILE_SIZE`` grid around those ``boxes`` that the thumbnail shrinks too much to judge."""
    width, height = image_size
    if max(width, height) <= DETECTION_THUMBNAIL_SIZE:
        return []
    scale = DETECTION_THUMBNAIL_SIZE / max(width, height)
    origins: set[tuple[int, int]] = set()
    for x1, y1, x2, y2 in boxes:
        extent = max(x2 - x1, y2 - y1)
        if extent * scale < MIN_THUMBNAIL_OBJECT_SIZE:
            margin = 2 * extent
            columns = _get_tile_origins(x1 - margin, x2 + margin, width)
            origins.update(product(columns, _get_tile_origins(y1 - margin, y2 + margin, height)))
    return [[x, y, min(x + TILE_SIZE, width), min(y + TILE_SIZE, height)] for x, y in sorted(origins)]


class _ImageWriter:
    """Names each file by its image's index and content digest, so that an existing file is up to date."""

    def __init__(self, directory: Path, index: ImageIndex) -> None:
        self.directory = directory
        self.index = index
        self.images = index.dataset.images
        self.is_detection = index.dataset.task == DETECTION
        self.used_names: set[str] = set()

    def write_thumbnail(self, image_index: int) -> str | None:
        max_size = DETECTION_THUMBNAIL_SIZE if self.is_detection else CLASSIFICATION_THUMBNAIL_SIZE
        return self._write_file(image_index, "", partial(encode_image_jpeg, self.images[image_index], max_size))

    def write_tiles(self, image_index: int, boxes: Sequence[Sequence[float]]) -> list[tuple[str, Sequence[float]]]:
        image = self.images[image_index]
        read_pixels = cache(image.read_pixels)

        def write_tile(box: Sequence[float]) -> str | None:
            x, y, _, _ = box
            return self._write_file(
                image_index, f"-{x}-{y}", lambda: _encode_crop(read_pixels(), image.size, box, TILE_SIZE)
            )

        return [(name, box) for box in boxes if (name := write_tile(box))]

    def write_example(self, location: tuple[int, int]) -> str | None:
        image_index, row = location
        image = self.images[image_index]

        def encode_example() -> bytes:
            if not self.is_detection:
                return encode_plain_jpeg(image.read_pixels(), None, EXAMPLE_SIZE)
            start, end = image.boxes[row].reshape(2, 2)
            margin = EXAMPLE_MARGIN * (end - start)
            return _encode_crop(image.read_pixels(), image.size, [*(start - margin), *(end + margin)], EXAMPLE_SIZE)

        return self._write_file(image_index, f"-{row}", encode_example)

    def delete_unused_files(self) -> None:
        for path in list(self.directory.iterdir()):
            if path.name not in self.used_names and FILE_NAME_PATTERN.fullmatch(path.name):
                path.unlink()

    def _write_file(self, image_index: int, suffix: str, encode: Callable[[], bytes]) -> str | None:
        """Return the file's name, or ``None`` if the image cannot be read; the page then shows a placeholder."""
        if not self.index.get_digest(image_index):
            return None
        path = self.directory / format_file_name(self.index, image_index, suffix)
        if not path.exists():
            try:
                content = encode()
            except DECODE_ERRORS:
                return None
            replace_file(path, content)
        self.used_names.add(path.name)
        return path.name


def format_file_name(index: ImageIndex, image_index: int, suffix: str = "") -> str:
    """Return the name of an image's thumbnail or, with ``suffix``, of one of its tiles or examples."""
    return f"{image_index}-{index.get_digest(image_index)}{suffix}.jpg"


def _get_tile_origins(start: float, end: float, limit: float) -> range:
    return range(int(max(start, 0) // TILE_SIZE) * TILE_SIZE, int(np.ceil(min(end, limit))), TILE_SIZE)


def _select_examples(images: list[ImageBoxes], estimates: Estimates, class_count: int) -> list[list[tuple[int, int]]]:
    """Return (image index, row) of each class's least suspicious large annotations, from distinct images."""
    image_indices, boxes, labels = concatenate_annotations(images)
    rows = np.arange(len(image_indices)) - np.searchsorted(image_indices, image_indices)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    error_scores = estimates.wrong_class + estimates.spurious + estimates.better_box + ~estimates.judged
    class_ends = np.bincount(labels, minlength=class_count).cumsum()
    examples = []
    for members in np.split(np.argsort(labels, kind="stable"), class_ends[:-1]):
        candidates = members[areas[members] >= max(np.median(areas[members]), 1)] if len(members) else members
        ranked = candidates[np.argsort(error_scores[candidates], kind="stable")]
        _, first_in_image = np.unique(image_indices[ranked], return_index=True)
        selected = ranked[np.sort(first_in_image)[:EXAMPLES_PER_CLASS]]
        examples.append(list(zip(image_indices[selected].tolist(), rows[selected].tolist(), strict=True)))
    return examples


def _encode_crop(pixels: Array, image_size: Sequence[float], box: Sequence[float], max_size: int) -> bytes:
    """``box`` refers to ``image_size``, the annotated size, which can differ from that of ``pixels``."""
    height, width = pixels.shape[:2]
    scale = np.divide((width, height), np.maximum(image_size, 1))
    left, top, right, bottom = np.ceil(np.tile(scale, 2) * box).clip(0).astype(int)
    return encode_plain_jpeg(pixels[top:bottom, left:right], None, max_size)
