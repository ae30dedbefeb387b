"""Read several labellings of the same images, and align them with the images and classes of the first."""

import copy
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..utils.errors import UsageError
from ..utils.messages import logger
from .adapters.base import Adapter
from .added_classes import NAME_BASED_FORMATS, add_classes
from .dataset import Dataset
from .formats.additions import AddedImage, read_every_annotation
from .formats.fields import ANNOTATOR
from .image_matching import check_same_images, compute_image_keys
from .records import DETECTION, EditedBoxes, ImageBoxes, make_classification_record

UNKNOWN_ANNOTATOR = "unknown"
MAX_UNUSED_CLASS_FRACTION = 0.3
MAX_RENAMED_CLASS_FRACTION = 0.05
MAX_LISTED_CLASSES = 12
MIN_EVIDENT_OBJECT_COUNT = 3
MAX_EMPTY_FRACTION = 0.2


class Labelling(NamedTuple):
    """One annotator's answers. ``images`` are those that it covers, with labels that index ``dataset.classes``."""

    name: str
    dataset: Dataset
    images: list[ImageBoxes]


class AlignedLabellings(NamedTuple):
    """Labellings in the classes and pixels of one data set.

    Attributes:
        dataset: The first input, with one annotation a task, and with the images and classes that only others have.
        added_classes: Those classes.
        images: By the labelling's name, its records by their index in ``dataset.with_others()``.
    """

    dataset: Dataset
    added_classes: list[str]
    images: dict[str, dict[int, ImageBoxes]]


def align_labellings(datasets: Sequence[Dataset], names: Sequence[str]) -> AlignedLabellings:
    """Align the labellings of ``datasets``, or raise a ``UsageError`` that says why they cannot be merged."""
    _check_tasks(datasets, names)
    is_single = len(datasets) == 1
    groups = [
        list(_split_by_annotator(dataset.with_others(), name, is_single))
        for dataset, name in zip(datasets, names, strict=True)
    ]
    labellings = [labelling for group in groups for labelling in group]
    keys = compute_image_keys([labelling.images for labelling in labellings], datasets[0].task)
    if is_single and len({key for image_keys in keys for key in image_keys}) == sum(map(len, keys)):
        raise UsageError(
            f"{names[0]} has one annotation of each image. Name a second labelling, or use an export with several "
            "annotations a task or with an annotator column."
        )
    _check_overlap(labellings, keys)
    for first, second in combinations(zip(datasets, names, strict=True), 2):
        _check_classes(*first, *second)
        _check_classes(*second, *first)
    base = _add_images(datasets[0], labellings)
    used_classes = [name for labelling in labellings for name in _count_classes(labelling.dataset, labelling.images)]
    dataset = add_classes(base, used_classes)
    images = dataset.with_others().images
    base_keys, *keys = compute_image_keys([images, *(labelling.images for labelling in labellings)], dataset.task)
    indices = {key: index for index, key in enumerate(base_keys)}
    aligned = {}
    for labelling, labelling_keys in zip(labellings, keys, strict=True):
        records = {indices[key]: image for key, image in zip(labelling_keys, labelling.images, strict=True)}
        check_same_images(labelling.dataset, labelling.name, [(images[index], records[index]) for index in records])
        label_map = _map_classes(labelling.dataset, dataset)
        aligned[labelling.name] = {index: align_image(records[index], images[index], label_map) for index in records}
    return AlignedLabellings(dataset, dataset.classes[len(base.classes) :], _omit_unlabelled_images(aligned))


def list_annotated_images(dataset: Dataset) -> list[ImageBoxes]:
    """An image without a label file counts as background in training, but nobody may have annotated it."""
    if dataset.task != DETECTION:
        return [image for image in dataset.images if len(image.labels)]
    if not (dataset.source and dataset.reader.has_file_per_image):
        return dataset.images
    origins = (dataset.reader.origins[index] for index in dataset.indices)
    return [image for image, origin in zip(dataset.images, origins, strict=False) if origin.document.path.is_file()]


def align_image(record: ImageBoxes, image: ImageBoxes, label_map: np.ndarray) -> ImageBoxes:
    """The sizes differ if ``record`` was annotated on a resized copy, or stores fractions and has no image."""
    scale = np.divide(image.size, record.size) if all(record.size) and all(image.size) else np.ones(2)
    return record._replace(size=image.size, boxes=record.boxes * np.tile(scale, 2), labels=label_map[record.labels])


def name_inputs(datasets: Sequence[Dataset]) -> list[str]:
    """Name each input by its path under their common directory, or by its position if it has no path."""
    paths = [Path(dataset.source.data) for dataset in datasets if dataset.source]
    if repeated := [path for path, count in Counter(paths).items() if count > 1]:
        raise UsageError(f"{repeated[0]} is named twice. Each labelling votes once.")
    if len(paths) < len(datasets):
        return [f"input {position}" for position in range(1, len(datasets) + 1)]
    root = os.path.commonpath([path.parent for path in paths])
    has_same_names = len(paths) > 1 and len({path.name for path in paths}) == 1
    return [(path.parent if has_same_names else path).relative_to(root).as_posix() for path in paths]


def _split_by_annotator(dataset: Dataset, name: str, is_only_input: bool) -> Iterator[Labelling]:
    """Yield one labelling for each annotator if the images have several annotations, and otherwise one."""
    reader = read_every_annotation(dataset.reader) if dataset.source else dataset.reader
    has_several = any(origin.document.has_several_annotations for origin in dataset.reader.origins)
    if reader is not dataset.reader:
        dataset = Dataset(reader, range(len(reader.images)), dataset.source)
    has_annotators = (has_several or is_only_input) and ANNOTATOR in dataset.list_fields()
    if not (has_several or has_annotators):
        yield Labelling(name, dataset, list_annotated_images(dataset))
        return
    images_by_annotator = defaultdict(list)
    answer_counts = Counter[tuple[str, Path]]()
    for annotator, image in _iterate_answers(dataset, has_annotators):
        answer_counts[annotator, image.file] += 1
        count = answer_counts[annotator, image.file]
        images_by_annotator[annotator if count == 1 else f"{annotator} ({count})"].append(image)
    for annotator, images in sorted(images_by_annotator.items()):
        yield Labelling(annotator if is_only_input else f"{name}: {annotator}", dataset, images)


def _iterate_answers(dataset: Dataset, has_annotators: bool) -> Iterator[tuple[str, ImageBoxes]]:
    """Yield each annotator's part of each image."""
    if not has_annotators:
        yield from ((UNKNOWN_ANNOTATOR, image) for image in dataset.images)
        return
    for image, image_annotator, row_annotators in zip(dataset.images, *dataset.get_field(ANNOTATOR), strict=True):
        for annotator in dict.fromkeys(row_annotators or [image_annotator]):
            rows = np.flatnonzero([value == annotator for value in row_annotators])
            yield (
                annotator or UNKNOWN_ANNOTATOR,
                image.apply_edit(EditedBoxes(image.boxes[rows], image.labels[rows], rows)),
            )


def _check_tasks(datasets: Sequence[Dataset], names: Sequence[str]) -> None:
    for dataset, name in zip(datasets, names, strict=True):
        if not any(len(image.labels) for image in dataset.reader.images):
            raise UsageError(f"{name} has no annotations.")
    names_by_task = {dataset.task == DETECTION: name for dataset, name in zip(datasets, names, strict=True)}
    if len(names_by_task) > 1:
        raise UsageError(
            f"{names_by_task[True]} has boxes, and {names_by_task[False]} has one class for each image. Only "
            "labellings of one kind can be merged."
        )


def _check_overlap(labellings: Sequence[Labelling], keys: Sequence[Sequence[Hashable]]) -> None:
    """Each input must share an image with another labelling. One annotator of an export need not."""
    counts = Counter(key for labelling_keys in keys for key in labelling_keys)
    pairs = zip(labellings, keys, strict=True)
    overlapping = {labelling.dataset for labelling, image_keys in pairs if any(counts[key] > 1 for key in image_keys)}
    if labelling := next((labelling for labelling in labellings if labelling.dataset not in overlapping), None):
        other = next(other for other in labellings if other.dataset is not labelling.dataset)
        raise UsageError(
            f"{labelling.name} shares no image with another labelling. Images are matched by file name: it has "
            f"'{labelling.images[0].file.name}', and {other.name} has '{other.images[0].file.name}'."
        )


def _count_classes(dataset: Dataset, images: Sequence[ImageBoxes]) -> Counter[str]:
    return Counter(dataset.classes[label] for image in images for label in image.labels.tolist())


def _check_classes(dataset: Dataset, name: str, other: Dataset, other_name: str) -> None:
    """Require that ``other`` has the classes that ``dataset`` uses. Without a class list, it may lack rare ones."""
    counts = _count_classes(dataset, dataset.with_others().images)
    unshared = Counter({key: count for key, count in counts.items() if key not in other.classes})
    max_count = 0.0
    if other.reader.name in NAME_BASED_FORMATS:  # Its classes are only those that it uses, on the images that it has.
        is_subset = {*other.classes} <= {*dataset.classes}
        max_count = counts.total() * (MAX_UNUSED_CLASS_FRACTION if is_subset else MAX_RENAMED_CLASS_FRACTION)
    if unshared.total() > max_count:
        class_name, count = unshared.most_common(1)[0]
        listed = ", ".join(other.classes[:MAX_LISTED_CLASSES]) + (", ..." if other.classes[MAX_LISTED_CLASSES:] else "")
        raise UsageError(
            f"The class lists disagree: {name} has {count} annotations of '{class_name}', and the classes of "
            f"{other_name} are {listed}. Classes are matched by name, so give each the same name in all inputs."
        )


def _map_classes(source: Dataset, dataset: Dataset) -> np.ndarray:
    """Map labels by name. Of two classes of one name, such as Roboflow's parent and its child, the last is used."""
    if source.classes == dataset.classes[: len(source.classes)]:
        return np.arange(len(source.classes))
    labels = {name: label for label, name in enumerate(dataset.classes)}
    return np.array([labels.get(name, -1) for name in source.classes], int)


def _add_images(dataset: Dataset, labellings: Sequence[Labelling]) -> Dataset:
    """Return ``dataset`` with one annotation a task, and with the images that only other ``labellings`` have."""
    images = dataset.with_others().images
    base_keys, *keys = compute_image_keys([images, *(labelling.images for labelling in labellings)], dataset.task)
    listed = {
        key for key, image in zip(base_keys, images, strict=True) if dataset.task == DETECTION or len(image.labels)
    }
    added: dict[Hashable, AddedImage] = {}
    for labelling, image_keys in zip(labellings, keys, strict=True):
        for key, image in zip(image_keys, labelling.images, strict=True):
            if key not in listed and not (key in added and Path(added[key].file).exists()):
                class_name = None if dataset.task == DETECTION else labelling.dataset.classes[image.labels[0]]
                added[key] = AddedImage(str(image.file), image.size, image.split, class_name)
    if dataset.source:
        return dataset.source._replace(additions=list(added.values())).read()
    return _fill_labels(dataset, base_keys, added) if added else dataset


def _fill_labels(dataset: Dataset, keys: Sequence[Hashable], added: Mapping[Hashable, AddedImage]) -> Dataset:
    """Give the unlabelled images of a data set in memory, whose keys are ``keys``, the classes in ``added``."""
    if isinstance(dataset.reader, Adapter) or not added.keys() <= set(keys):
        file = next(iter(added.values())).file
        raise UsageError(f"The first data set is in memory, so it must have all images, and it lacks {file}.")
    dataset = add_classes(dataset, [str(image.class_name) for image in added.values()])
    reader = copy.copy(dataset.reader)
    reader.images = list(reader.images)
    for index, key, image in zip(dataset.indices, keys, dataset.with_others().images, strict=True):
        if key in added:
            record = make_classification_record(
                image.name, image.file, dataset.classes.index(str(added[key].class_name))
            )
            reader.images[index] = record._replace(pixels=image.pixels, split=image.split)
    return Dataset(reader, dataset.indices[: len(dataset)])


def _omit_unlabelled_images(labellings: dict[str, dict[int, ImageBoxes]]) -> dict[str, dict[int, ImageBoxes]]:
    """A project's export also lists the images that nobody has opened, which shows where others found many objects."""
    max_counts = Counter[int]()
    for images in labellings.values():
        max_counts |= Counter({index: len(image.labels) for index, image in images.items()})
    result = dict(labellings)
    for name, images in labellings.items():
        is_empty = [not len(images[index].labels) for index in images if max_counts[index] >= MIN_EVIDENT_OBJECT_COUNT]
        if sum(is_empty) > max(MAX_EMPTY_FRACTION * len(is_empty), 1):
            result[name] = {index: image for index, image in images.items() if len(image.labels)}
            logger.warning(
                f"{name} has no box on {sum(is_empty)} images on which others have several, so its "
                f"{len(images) - len(result[name])} empty images count as not labelled."
            )
    return result
