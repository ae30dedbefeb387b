"""Everything about a data set that can be determined without a model."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..dataset import Dataset, PathLike, disable_garbage_collection, load
from ..formats.reader import Reader
from ..io.directory_index import fold_name
from ..io.encoded_image import EncodedImage
from ..io.files import group_identical_files
from ..io.images import Header, is_image, read_header
from ..records import DETECTION, ImageBoxes
from . import defects as kinds
from .defects import Defect, find_box_defects, find_similar_class_names, is_orientation_ambiguous
from .units import find_unit_defects

FORMAT_VERSION = 1
MAX_EXAMPLES = 5
MASK_DIRECTORY_WORDS = ("segmentation", "mask", "panoptic", "stuff")


@dataclass(repr=False)
class Inspection:
    """The result of ``check``. ``defects`` are of all splits, and index images as ``dataset.with_others()`` does."""

    dataset: Dataset
    defects: list[Defect]
    notes: list[str]
    identical: list[list[str]]

    def to_dict(self) -> dict[str, Any]:
        """Return what ``check --json`` prints."""
        dataset = self.dataset
        all_images = dataset.with_others().images
        labels = np.concatenate([image.labels for image in dataset.images])
        class_counts = zip(dataset.classes, np.bincount(labels, minlength=len(dataset.classes)).tolist(), strict=True)
        return {
            "version": FORMAT_VERSION,
            "format": dataset.reader.name,
            "task": dataset.task,
            "images": len(dataset.images),
            "annotations": len(labels),
            "ignored_regions": sum(len(image.locked_rows) + len(image.ignored_regions) for image in dataset.images),
            "classes": [{"name": name, "annotations": count} for name, count in class_counts],
            "splits": self._summarise_splits(),
            "defects": [{"kind": defect.kind, "where": describe_defect(defect, all_images)} for defect in self.defects],
            "identical_images": self.identical,
            "notes": self.notes,
        }

    def format_text(self, max_examples: int | None = MAX_EXAMPLES) -> str:
        """Return what ``check`` prints, with up to ``max_examples`` of each kind of defect."""
        summary = self.to_dict()
        lines = [repr(self.dataset), *(f"{entry['annotations']:>9}  {entry['name']}" for entry in summary["classes"])]
        lines += ["", f"Format: {self.dataset.reader.title}", *map(self._format_split, summary["splits"]), *self.notes]
        locations_by_kind = defaultdict(list)
        for defect in summary["defects"]:
            locations_by_kind[defect["kind"]].append(defect["where"])
        for kind, locations in locations_by_kind.items():
            lines += ["", f"{kind}: {len(locations)}", *(f"  {location}" for location in locations[:max_examples])]
        if not locations_by_kind:
            lines += ["", "No defects."]
        if self.identical:
            lines += ["", f"Groups of images with the same bytes: {len(self.identical)}"]
        for group in self.identical[:max_examples]:
            ellipsis = " ..." if max_examples and len(group) > max_examples else ""
            lines.append(f"  {' = '.join(group[:max_examples])}{ellipsis}")
        return "\n".join(line if line.isprintable() else repr(line)[1:-1] for line in lines)

    def __repr__(self) -> str:
        return self.format_text()

    def _summarise_splits(self) -> list[dict[str, Any]]:
        reader = self.dataset.reader
        chosen = set(self.dataset.indices[: len(self.dataset)])
        return [
            {
                "name": name,
                "images": len(members),
                "annotations": sum(len(reader.images[index].labels) for index in members),
                "chosen": bool(members) and chosen.issuperset(members),
            }
            for name, members in reader.splits.items()
        ]

    def _format_split(self, split: dict[str, Any]) -> str:
        boxes = f", {split['annotations']} boxes" if self.dataset.task == DETECTION else ""
        suffix = " (counted above)" if split["chosen"] else ""
        return f"Split {split['name']}: {split['images']} images{boxes}{suffix}"


def check(
    data: Dataset | PathLike | Any,
    split: str | None = None,
    images: PathLike | None = None,
    format: str | None = None,
    decode: bool = False,
) -> Inspection:
    """Do what ``noisy-det check`` does. The arguments are its flags, and ``data`` may also be a data set object."""
    dataset = data if isinstance(data, Dataset) else load(data, split, images, format)
    reader = dataset.reader
    with disable_garbage_collection():
        defects = find_defects(dataset, decode)
        notes = list(reader.notes)
        if _has_sibling_files(reader) and (unread := _list_unread_images(reader)):
            notes.append(f"{len(unread)} images beside the listed ones are not in this file, such as {unread[0]}.")
        headers = {
            str(image.file): reader.directory_index.read_header(image.file)
            for image in reader.images
            if image.file.is_absolute()
        }
        identical = group_identical_files({file: header.sample for file, header in headers.items() if header})
        identical += _group_identical_embedded_images(reader.images)
    return Inspection(dataset, defects, notes, identical)


def find_defects(dataset: Dataset, decode: bool = False) -> list[Defect]:
    """List the defects of all splits. ``decode`` also finds images whose damage appears only on decoding."""
    all_splits = dataset.with_others()
    reader = dataset.reader
    defects = [*reader.defects, *_find_image_defects(all_splits, decode), *_find_repeated_images(all_splits.images)]
    if dataset.task == DETECTION:
        defects += _find_geometry_defects(all_splits)
    for name, members in (reader.splits or {"the whole set": [*range(len(reader.images))]}).items():
        if members and not any(len(reader.images[index].labels) for index in members):
            defects.append(Defect(kinds.NO_LABELS, where=f"{name}: none of its {len(members)} images has a label"))
    if dataset.source and not _has_sibling_files(reader):
        defects += [Defect(kinds.UNREAD_IMAGE, where=str(path)) for path in _list_unread_images(reader)]
    return defects + list(find_similar_class_names(dataset.classes))


def describe_defect(defect: Defect, images: Sequence[ImageBoxes]) -> str:
    if defect.image < 0:
        return defect.where
    image = images[defect.image]
    location = str(image.file) if defect.row < 0 else f"{image.file}, annotation {image.get_annotation_id(defect.row)}"
    return f"{location} ({defect.where})" if defect.where else location


def _find_geometry_defects(dataset: Dataset) -> list[Defect]:
    """An image with implausible units has no other defects of boxes, since those would only repeat that one."""

    def have_same_attributes(index: int, first_row: int, second_row: int) -> bool:
        return dataset.reader.has_same_attributes(dataset.indices[index], first_row, second_row)

    unit_defects = find_unit_defects(dataset.images)
    excluded = {defect.image for defect in unit_defects}
    box_defects = find_box_defects(dataset.images, have_same_attributes, dataset.reader.inclusive)
    return unit_defects + [defect for defect in box_defects if defect.image not in excluded]


def _find_image_defects(dataset: Dataset, decode: bool) -> Iterator[Defect]:
    reader = dataset.reader
    files = {index: image.file for index, image in enumerate(dataset.images) if image.file.is_absolute()}
    if decode:
        with ThreadPoolExecutor() as pool:
            headers = list(pool.map(partial(read_header, decode_all=True), files.values()))
    else:
        headers = list(map(reader.directory_index.read_header, files.values()))
    headers_by_index = dict(zip(files, headers, strict=True))
    for index, content in _find_embedded_images(dataset.images).items():
        headers_by_index[index] = read_header(content.tobytes(), decode)
    for index, header in sorted(headers_by_index.items()):
        reader_index = dataset.indices[index]
        if not header and (index not in files or files[index].is_file()):
            yield Defect(kinds.UNREADABLE, index)
        elif not header:
            source = f"for {reader.origins[reader_index].document.path}" if reader.has_file_per_image else ""
            yield Defect(kinds.MISSING_IMAGE, index, where=source)
        elif dataset.task == DETECTION and (kind := _check_coordinate_frame(reader, reader_index, header)):
            yield Defect(kind, index)


def _find_embedded_images(images: Sequence[ImageBoxes]) -> dict[int, EncodedImage]:
    contents: list[object] = [image.pixels for image in images]
    return {index: content for index, content in enumerate(contents) if isinstance(content, EncodedImage)}


def _group_identical_embedded_images(images: Sequence[ImageBoxes]) -> list[list[str]]:
    names_by_digest = defaultdict(list)
    for index, content in _find_embedded_images(images).items():
        if content.nbytes:
            names_by_digest[hashlib.sha256(content.tobytes()).digest()].append(str(images[index].file))
    return [names for names in names_by_digest.values() if len(names) > 1]


def _check_coordinate_frame(reader: Reader, index: int, header: Header) -> str | None:
    """Return the kind of defect, if it is unknown which pixel grid an image's boxes refer to."""
    if reader.images[index].size not in (header.stored, header.upright):
        return kinds.WRONG_SIZE
    if header.orientation <= 1 or reader.upright:
        return None
    return kinds.AMBIGUOUS_ROTATION if is_orientation_ambiguous(header) or not reader.has_stored_size(index) else None


def _find_repeated_images(images: Sequence[ImageBoxes]) -> Iterator[Defect]:
    counts = Counter(str(image.file) for image in images)
    return (Defect(kinds.REPEATED_IMAGE, where=file) for file, count in counts.items() if count > 1)


def _has_sibling_files(reader: Reader) -> bool:
    """Return whether a named file has others of its type beside it, which may list the remaining images."""
    path = reader.location.path
    same_type_count = sum(
        name.endswith(path.suffix) for name in reader.directory_index.list_directory(path.parent).files
    )
    return path.is_file() and not reader.has_file_per_image and same_type_count > 1


def _list_unread_images(reader: Reader) -> list[Path]:
    directory_index, path, image_root = reader.location
    directories = set(reader.image_directories)
    if path.is_dir() or reader.has_file_per_image:  # Only then is every image of the tree expected to be listed.
        roots = {part for part in (*reader.extent.parts, image_root) if part and part.is_dir()}
        directories |= {directory for root in roots for directory in directory_index.list_image_directories(root)}
    used_files = {str(image.file) for image in reader.images} | set(map(str, reader.skipped_files))
    return [
        directory / name
        for directory in sorted(directories)
        if not _is_mask_directory(directory, path)
        for name in directory_index.list_directory(directory).files
        if f"{directory}{os.sep}{name}" not in used_files and is_image(name) and not name.startswith(".")
    ]


def _is_mask_directory(directory: Path, root: Path) -> bool:
    parts = directory.parts[len(root.parts) :] if directory.is_relative_to(root) else ()
    return any(word in fold_name(part) for part in parts for word in MASK_DIRECTORY_WORDS)
