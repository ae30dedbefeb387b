"""Select the images that are most worth correcting by hand, and recognise their random part later."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from itertools import islice
from pathlib import PurePosixPath

import numpy as np

from ..data.io.images import read_header
from ..data.records import Array
from ..utils.messages import logger
from .findings import MISSING
from .review.outcomes import Review

MAX_SKIPPED_IMAGES = 2
MAX_COINCIDENCE_PROBABILITY = 0.001
UNDETECTED_ERROR_RATE = 0.05
LABORIOUS_MEDIAN_RATIO = 1.5
MIN_LABORIOUS_BOX_COUNT = 10


def compute_random_order(names: Sequence[str]) -> list[int]:
    """Return the indices of ``names`` in a fixed pseudo-random order.

    The file's stem has priority, so that the order outlasts a change of directory or of image format.
    """

    def compute_key(index: int) -> list[bytes]:
        texts = PurePosixPath(names[index]).stem, names[index]
        return [hashlib.sha256(text.encode(errors="backslashreplace")).digest() for text in texts]

    return sorted(range(len(names)), key=compute_key)


def select_random_part(names: Sequence[str], reference_indices: Sequence[int]) -> list[int]:
    """Return those ``reference_indices`` into ``names`` that are a random sample of the images.

    They are the longest prefix of :func:`compute_random_order` that the reference covers. If that is too short to have
    come from ``noisy-det sample``, all reference images are returned, and a message says so.
    """
    reference = set(reference_indices)
    if len(reference) in (0, len(names)):
        return sorted(reference)
    prefix: list[int] = []
    for position, index in enumerate(compute_random_order(names)):
        if index in reference:
            prefix.append(index)
        elif position - len(prefix) == MAX_SKIPPED_IMAGES:
            break
    # The second test recognises a sample to which the user has added many other images.
    is_half = len(prefix) >= max(len(reference) / 2 - MAX_SKIPPED_IMAGES, 2)
    gap_patterns = math.comb(len(prefix) + MAX_SKIPPED_IMAGES, MAX_SKIPPED_IMAGES)
    if is_half or gap_patterns * (len(reference) / len(names)) ** len(prefix) < MAX_COINCIDENCE_PROBABILITY:
        return sorted(prefix)
    logger.info(
        f"The {len(reference)} reference images are taken to be a random sample. If they were chosen for their errors, "
        "the estimated rates are too high; `noisy-det sample` selects images without that bias."
    )
    return sorted(reference)


def select_sample(review: Review, count: int, reference_indices: Collection[int] = ()) -> tuple[list[int], list[int]]:
    """Return the indices of up to ``count`` images: a random half, and the half that best covers the expected errors.

    No image is complete, removed, unreadable or among the ``reference_indices``.
    """
    images = review.dataset.images
    excluded = {*review.complete_indices, *review.removed, *reference_indices}

    def is_eligible(index: int) -> bool:
        image = images[index]
        return index not in excluded and (image.pixels is not None or bool(read_header(image.file, decode_all=True)))

    order = compute_random_order(review.dataset.names)
    random_part = list(islice(filter(is_eligible, order), math.ceil(count / 2)))
    coverage = _Coverage(review)
    for index in (*review.complete_indices, *reference_indices, *random_part):
        coverage.add_image(index)
    remaining = np.array(order)
    remaining = remaining[~np.isin(remaining, [*excluded, *random_part])]
    informative_part: list[int] = []
    while len(remaining) and len(random_part) + len(informative_part) < count:
        position = coverage.compute_gains()[remaining].argmax()
        index = int(remaining[position])
        remaining = np.delete(remaining, position)
        if is_eligible(index):
            informative_part.append(index)
            coverage.add_image(index)
    return random_part, informative_part


class _Coverage:
    """The objective of the greedy selection: the sum over error categories of ``log(1 + expected errors covered)``.

    A category is a kind, a class and a habit. Each class also has one for the errors that no finding shows.
    """

    def __init__(self, review: Review) -> None:
        images = review.dataset.images
        expected: dict[tuple[int, tuple[str, int, str]], float] = defaultdict(float)
        box_counts = np.array([len(image.labels) for image in images], float)
        for index, image in enumerate(images):
            for label, count in Counter(image.labels.tolist()).items():
                expected[index, ("", label, "")] = UNDETECTED_ERROR_RATE * count
        for finding, status, _ in review.outcomes:
            if not status:
                expected[finding.image, (finding.kind, finding.label, finding.habit)] += finding.confidence
                if finding.kind == MISSING:
                    box_counts[finding.image] += finding.confidence
        category_indices = {category: index for index, category in enumerate({key[1]: None for key in expected})}
        self._images = np.array([index for index, _ in expected], int)
        self._categories = np.array([category_indices[category] for _, category in expected], int)
        self._errors = np.array(list(expected.values()), float)
        self._covered = np.zeros(len(category_indices))
        laborious_count = max(LABORIOUS_MEDIAN_RATIO * np.median(box_counts), MIN_LABORIOUS_BOX_COUNT)
        self._costs = np.maximum(box_counts / laborious_count, 1)

    def add_image(self, index: int) -> None:
        is_in_image = self._images == index
        self._covered[self._categories[is_in_image]] += self._errors[is_in_image]

    def compute_gains(self) -> Array:
        """Return each image's increase of the objective, divided by the cost of correcting it."""
        gains = np.log1p(self._errors / (1 + self._covered[self._categories]))
        return np.bincount(self._images, gains, len(self._costs)) / self._costs
