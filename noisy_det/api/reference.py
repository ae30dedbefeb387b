"""Read reference annotations, and align them with a data set's images and classes."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import numpy as np

from ..data import Dataset, load
from ..data.dataset import PathLike
from ..data.labellings import align_image, list_annotated_images
from ..data.records import DETECTION, ImageBoxes
from ..utils.errors import UsageError
from ..utils.messages import logger

ReferenceLike = PathLike | Dataset | None


def load_reference(reference: ReferenceLike, dataset: Dataset) -> dict[int, ImageBoxes]:
    """Return the correct annotations by the index of their image in ``dataset``, in its classes and pixels."""
    if reference is None:
        return {}
    source = reference.with_others() if isinstance(reference, Dataset) else load(reference, "all")
    if not dataset.task == source.task == DETECTION:
        raise UsageError("A reference must have boxes, as must the data set. For checked class labels, use --verified.")
    if damaged := [image for image in source.images if image.locked]:
        raise UsageError(f"The reference's annotations of {damaged[0].file.name} are ambiguous. Run `check` on it.")
    label_map = _map_classes(source, dataset.classes)
    aligned = {
        index: align_image(image, dataset.images[index], label_map)
        for index, image in _match_images(list_annotated_images(source), dataset).items()
    }
    _check_completeness(aligned, dataset)
    return aligned


def _map_classes(source: Dataset, classes: Sequence[str]) -> np.ndarray:
    used = {source.classes[label] for image in source.images for label in image.labels}
    if unknown := sorted(used - set(classes)):
        raise UsageError(f"The reference has the class '{unknown[0]}', and the data set only {', '.join(classes)}.")
    return np.array([classes.index(name) if name in used else -1 for name in source.classes], int)


def _match_images(references: Sequence[ImageBoxes], dataset: Dataset) -> dict[int, ImageBoxes]:
    """Match by name and, among images of one name, by the most equal directories at the end of the path."""
    indices_by_name = defaultdict(list)
    for index, image in enumerate(dataset.images):
        indices_by_name[image.name].append(index)
    matched: dict[int, ImageBoxes] = {}
    for reference in (image for image in references if image.name in indices_by_name):
        candidates = indices_by_name[reference.name]
        depths = [_count_common_directories(reference.file, dataset.images[index].file) for index in candidates]
        index = candidates[int(np.argmax(depths))]
        if depths.count(max(depths)) > 1 or index in matched:
            raise UsageError(f"The reference's image {reference.file} does not identify one image of the data set.")
        matched[index] = reference
    if not matched:
        raise UsageError(
            f"No image of the reference is in the data set, whose names are like '{dataset.images[0].name}'."
        )
    if unknown_count := len(references) - len(matched):
        logger.warning(f"Ignored {unknown_count} images of the reference that the data set lacks.")
    return matched


def _count_common_directories(first: Path, second: Path) -> int:
    is_equal = map(str.__eq__, reversed(first.parent.parts), reversed(second.parent.parts))
    return sum(takewhile(bool, is_equal))


def _check_completeness(reference: dict[int, ImageBoxes], dataset: Dataset) -> None:
    """An export of a whole project also lists the images that nobody has corrected yet, with no annotations."""
    annotated = [index for index in reference if len(dataset.images[index].labels)]
    empty = [index for index in annotated if not len(reference[index].labels)]
    if 2 * len(empty) > len(annotated):
        raise UsageError(
            f"The reference has no annotation on {len(empty)} of {len(annotated)} annotated images, such as "
            f"{dataset.names[empty[0]]}. It must list only the images whose annotations are complete."
        )
