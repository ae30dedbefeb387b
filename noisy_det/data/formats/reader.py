"""The logic that all formats share: from annotation files to images with boxes, and from edits back to files."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ...utils.errors import UsageError, wrap_read_errors
from ..io.copying import Extent, Patch
from ..io.directory_index import DirectoryIndex, get_image_stem
from ..io.images import is_image
from ..io.locate import find_paired_image, list_image_directories, list_paired_image_directories, make_image_locator
from ..masks.encoding import Mask
from ..records import CLASSIFICATION, DETECTION, NEW_ROW, Array, EditedBoxes, ImageBoxes
from ..split_assignment import Splits, assign_splits
from ..split_inference import infer_splits
from ..splits import find_split_word, get_split_role, remove_split_words
from ..validation.defects import BAD_FILE, Defect
from .document import Document, Origin
from .entries import build_image, find_mask_template, parse_size, read_shapes, write_edit
from .fields import ImageFields
from .signatures import identify_json


class DatasetLocation(NamedTuple):
    """The data set's file or directory as the user named it, and optionally its image directory."""

    directory_index: DirectoryIndex
    path: Path
    images: Path | None = None

    @property
    def directory(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent


class Reader:
    """A data set in one format, with all its splits. A format names its ``document``, and may define its own layout.

    Attributes:
        files: The annotation files that were found.
        classes: Those that the files declare, in their order, and then the others, sorted.
        images: In the files' order.
        splits: The image indices of each. They may overlap, as ``train`` and ``trainval`` do.
        defects: The errors in the files.
        notes: What a user should know about how they were read.
        skipped_files: Images that are omitted on purpose, such as unlabelled ones.
        added_files: The files that every copy has in place of or beside the input's, as the reading of a merge does.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    task: str = DETECTION
    document: ClassVar[type[Document]]
    classification_document: ClassVar[type[Document] | None] = None
    """Reads the format's image-level labels, if ``document`` finds no shape in any file."""
    suffixes: ClassVar[tuple[str, ...]]
    signature_pattern: ClassVar[str | None] = None
    """A pattern that the start of a file matches. ``None`` selects the JSON signature named ``title``."""
    has_file_per_image: ClassVar[bool] = False
    keeps_unlabelled_images: ClassVar[bool] = False
    """Whether an unlabelled image of a classification set is in ``images``, without an annotation."""
    image_directory_name: ClassVar[str] = "images"
    """The directory of the copy for images that ``--images`` named."""
    upright: ClassVar[bool] = True
    """Whether the format's tool is known to apply EXIF orientation."""
    inclusive: ClassVar[bool] = False
    """Whether both corners are inside a box."""

    def __init__(self, location: DatasetLocation, files: Sequence[Path]) -> None:
        self.location = location
        self.directory_index = location.directory_index
        self.files = list(files)
        self.images: list[ImageBoxes] = []
        self.origins: list[Origin] = []
        self.splits: dict[str, list[int]] = {}
        self.defects: list[Defect] = []
        self.notes: list[str] = []
        self.trusted: set[int] = set()
        self.embeddings: Array | None = None
        self.skipped_files: list[Path] = []
        self.added_files: dict[Path, bytes | Path] = {}
        self._declared: dict[Hashable, str] = {}
        self._seen: dict[Hashable, int] = {}
        self._ignored_counts = Counter[str]()
        self.read()
        self._lock_repeated_images()
        self._assign_labels()
        self._assign_class_constraints()
        self._assign_splits()

    @classmethod
    def find(cls, location: DatasetLocation) -> list[Path]:
        """List the annotation files of this format."""
        directory_index, path, _ = location
        named_files = [path] if path.name.lower().endswith(cls.suffixes) else []
        files = directory_index.list_files(path, *cls.suffixes) if path.is_dir() else named_files
        matches = {file for file in files if cls._has_signature(directory_index, file)}
        if matches and cls.has_file_per_image and len(matches) < len(files):  # An image's file counts even if corrupt.
            stems = {get_image_stem(name) for _, name in directory_index.walk(path) if is_image(name)}
            directories = {file.parent for file in matches}
            matches |= {file for file in files if file.stem in stems and file.parent in directories}
        elif matches and len(matches) < len(files):  # So does a split's, or another split would be selected instead.
            patterns = {tuple(map(remove_split_words, file.parts)) for file in matches}
            matches |= {file for file in files if tuple(map(remove_split_words, file.parts)) in patterns}
        return [file for file in files if file in matches]

    def read(self) -> None:
        """Call :meth:`add` for each image."""
        documents = self._select_task(self.parse_files())
        if self.has_file_per_image:
            return self._add_single_image_documents(documents)
        for document in documents:
            with wrap_read_errors(f"{document.path} as {self.title}"):
                self._add_document(document)
        return self._reject_conflicting_files()

    def parse_files(self) -> list[Document]:
        if self.has_file_per_image:
            return list(filter(None, map(self.open, self.files)))
        documents = []
        for path in self.files:
            with wrap_read_errors(f"{path} as {self.title}"):
                documents.append(self.parse(path))
        return documents

    def parse(self, path: Path) -> Document:
        return self.document(path, self.directory_index.read_content(path))

    def open(self, path: Path) -> Document | None:
        """Parse one image's annotation file, or else list it as a defect."""
        try:
            with wrap_read_errors(str(path)):
                return self.parse(path)
        except UsageError as error:
            self.defects.append(Defect(BAD_FILE, where=str(error).removeprefix("Cannot read ").rstrip(".")))
            return None

    def add(self, document: Document, entry_index: int, file: Path, split: str = "") -> int:
        """Add one entry of a document. Return the image's index, or -1 if it is omitted as unlabelled."""
        entry = document.entries[entry_index]
        is_detection = self.task == DETECTION
        size = parse_size(entry.size)
        if is_detection and not all(size):
            header = self.directory_index.read_header(file)
            size = parse_size(header.upright if header else self.document.nominal_size)
        shapes, defects = read_shapes(document, entry, size)
        self.defects += defects
        rows = {index: shape for index, shape in shapes.items() if shape.key is not None}
        if not (is_detection or rows or self.keeps_unlabelled_images):
            self.skipped_files.append(file)
            return -1
        labels = [self._seen.setdefault(shape.key, len(self._seen)) for shape in rows.values()]
        name, size = (file.stem, size) if is_detection else (entry.name, (1.0, 1.0))
        image = build_image(name, size, file, rows, labels, entry.locked or bool(defects))
        if image.locked_rows or len(rows) < len(shapes):
            ignored = [shape for shape in shapes.values() if shape.lock_reason or shape.key is None]
            self._ignored_counts.update(shape.lock_reason or "no class" for shape in ignored)
            image = image._replace(ignored_regions=[shape.box for shape in ignored if shape.key is None])
        if entry.trusted:
            self.trusted.add(len(self.images))
        self.origins.append(Origin(document, entry_index, list(rows)))
        return self.add_image(image, split)

    def add_image(self, image: ImageBoxes, split: str) -> int:
        self.images.append(image)
        if split:
            self.splits.setdefault(split, []).append(len(self.images) - 1)
        return len(self.images) - 1

    def declare(self, classes: Mapping[Any, str]) -> None:
        self._declared |= classes

    def get_file_split(self, path: Path) -> str:
        """Return the split in the names of a file's directories or, for a file of many images, in its name."""
        parts = path.relative_to(self.location.directory).parts if self.location.path.is_dir() else ("",)
        return find_split_word(parts[:-1] if self.has_file_per_image else parts)

    def infer_splits(self) -> Splits:
        return infer_splits(
            self.directory_index, self.location.path, [image.file for image in self.images], self.classes
        )

    def patch(self, edits: Mapping[int, EditedBoxes], removed: Collection[int] = ()) -> Patch:
        """Return the files that change when ``edits`` are made and the ``removed`` images are deleted."""
        indices_by_document = defaultdict(list)
        for index in sorted({*edits, *removed}):
            indices_by_document[self.origins[index].document].append(index)
        patch: dict[Path, bytes | Path | None] = {}
        for original, indices in indices_by_document.items():
            with wrap_read_errors(str(original.path)):
                document = original.reparse()
                for index in indices:
                    _, entry_index, records = self.origins[index]
                    entry = document.entries[entry_index]
                    if index in removed:
                        document.drop(entry)
                    else:
                        template = self._mask_template if edits[index].masks else None
                        write_edit(document, entry, records, self.images[index], edits[index], self.keys, template)
                patch[original.path] = None if self.has_file_per_image and indices[0] in removed else document.dump()
        return patch | dict.fromkeys(self._list_deleted_files(removed) if removed else ())

    def has_same_attributes(self, index: int, first_row: int, second_row: int) -> bool:
        document, entry_index, record_indices = self.origins[index]
        first, second = (document.entries[entry_index].records[record_indices[row]] for row in (first_row, second_row))
        return document.get_attributes(first) == document.get_attributes(second)

    def read_fields(self, index: int) -> ImageFields:
        if not self.origins:
            return ImageFields({}, [{}] * len(self.images[index].labels))
        return self.origins[index].read_fields()

    def has_stored_size(self, index: int) -> bool:
        document, entry_index, _ = self.origins[index]
        return all(parse_size(document.entries[entry_index].size))

    @cached_property
    def image_directories(self) -> list[Path]:
        """The directories that contain the images, except for images that a file names by an absolute path."""
        names_by_directory = defaultdict(set)
        for image, (document, entry_index, _) in zip(self.images, self.origins, strict=True):
            if str(image.file) != document.entries[entry_index].name:
                directory, name = os.path.split(image.file)
                names_by_directory[directory].add(name)
        directories = {Path(directory): names for directory, names in names_by_directory.items()}
        return [
            path
            for path, names in directories.items()
            if not names.isdisjoint(self.directory_index.list_directory(path).files)
        ]

    @cached_property
    def extent(self) -> Extent:
        """The files of the data set: the named directory, or a named file's, and the images outside it."""
        _, path, images = self.location
        directory = self.location.directory
        if images and directory.is_relative_to(images):
            return Extent(images, {images: images}, hidden=False)
        if images and not images.is_relative_to(directory):
            return Extent(directory, {path: path, images: directory / self.image_directory_name})
        external_directories = [parent for parent in self.image_directories if not parent.is_relative_to(directory)]
        parts = [directory if self.image_directories else path, *external_directories]
        root = Path(os.path.commonpath([directory, *external_directories]))
        return Extent(root, {part: part for part in parts}, hidden=path.is_dir())

    def get_entry_path(self) -> Path:
        """Return the path that loads the data set."""
        return self.location.path

    def list_image_directory_candidates(self, annotation_directory: Path) -> list[Path]:
        """List the candidate image directories, which include the data set's only one."""
        candidates = list_paired_image_directories(
            self.directory_index, annotation_directory, self.location.directory, self.location.images
        )
        existing = self.directory_index.list_image_directories(self.location.directory)
        return candidates + existing if len(existing) == 1 and not self.location.images else candidates

    @classmethod
    def _has_signature(cls, directory_index: DirectoryIndex, file: Path) -> bool:
        if cls.signature_pattern is None:
            return identify_json(directory_index, file) == cls.title
        return bool(
            re.search(cls.signature_pattern.encode(), directory_index.read_head(file).replace(b"\0", b""), re.DOTALL)
        )

    def _select_task(self, documents: list[Document]) -> list[Document]:
        """Return the documents of the image-level labels in place of ``documents``, if those have no shapes."""
        if self.classification_document is None or _has_records(documents):
            return documents
        with wrap_read_errors(f"{self.location.path} as {self.title}"):
            labelled = [self.classification_document(document.path, document.content) for document in documents]
        if not _has_records(labelled):
            return documents
        self.task = CLASSIFICATION
        return labelled

    def _add_document(self, document: Document) -> None:
        path = document.path
        self.declare(document.classes)
        self.defects += [Defect(kind, where=f"{path}: {text}") for kind, text in document.problems]
        self.notes += [f"{path}: {note}" for note in document.notes]
        names_by_split = defaultdict(list)
        for entry in document.entries:
            names_by_split[entry.split].append(entry.name)
        hint = find_split_word([path.stem, path.parent.name]) or path.stem.rpartition("_")[2]
        locators = {
            split: make_image_locator(
                self.directory_index,
                list_image_directories(self.directory_index, path.parent, split or hint, self.location.images),
                names,
            )
            for split, names in names_by_split.items()
        }
        file_split = self.get_file_split(path)
        for index, entry in enumerate(document.entries):
            self.add(document, index, locators[entry.split](entry.name), entry.split or file_split)

    def _add_single_image_documents(self, documents: Iterable[Document]) -> None:
        documents_by_directory = defaultdict(list)
        for document in documents:
            documents_by_directory[document.path.parent].append(document)
        for directory, group in documents_by_directory.items():
            image_directories = self.list_image_directory_candidates(directory)
            split = self.get_file_split(group[0].path)
            for document in group:
                file, exists = find_paired_image(
                    self.directory_index, image_directories, document.path, document.entries[0].name
                )
                self.add(document, 0, document.path if document.has_embedded_image and not exists else file, split)

    def _reject_conflicting_files(self) -> None:
        """Two files that annotate the same images of one split are two versions, and only the user can select one."""
        first_paths: dict[tuple[str, Path], Path] = {}
        overlap_counts: dict[tuple[Path, Path], int] = defaultdict(int)
        roles = {path: get_split_role(self.get_file_split(path)) for path in self.files}
        for image, (document, _, _) in zip(self.images, self.origins, strict=True) if len(self.files) > 1 else ():
            first = first_paths.setdefault((roles[document.path], image.file), document.path)
            overlap_counts[first, document.path] += first != document.path
            if 2 * overlap_counts[first, document.path] > len(document.entries):
                raise UsageError(f"{first} and {document.path} annotate the same images. Name the one to use.")

    def _lock_repeated_images(self) -> None:
        """Where two entries name one image, one may describe another image, or have objects that the other lacks."""
        paths = [None if self.has_file_per_image else origin.document.path for origin in self.origins]
        keys = [(path, str(image.file)) for path, image in zip(paths, self.images, strict=False)]
        counts = Counter(keys)
        for index in (index for index, key in enumerate(keys) if counts[key] > 1 and self.task == DETECTION):
            self.images[index] = self.images[index]._replace(locked=True)

    def _assign_labels(self) -> None:
        """Replace the labels, which are in order of appearance, by indices into ``classes``."""
        undeclared = sorted(self._seen.keys() - self._declared.keys(), key=self.document.get_class_sort_key)
        self.keys = [*self._declared, *undeclared]
        self.classes = [*self._declared.values(), *map(str, undeclared)]
        self._labels_by_key = {key: label for label, key in enumerate(self.keys)}
        labels = np.array([self._labels_by_key[key] for key in self._seen], int)
        if self._seen:
            self.images = [image._replace(labels=labels[image.labels]) for image in self.images]
        if self._ignored_counts:
            counts = ", ".join(f"{reason}: {count}" for reason, count in self._ignored_counts.most_common())
            total = self._ignored_counts.total()
            self.notes.append(f"Ignored regions, which are never edited or added again: {total} ({counts}).")

    def _assign_class_constraints(self) -> None:
        @cache
        def get_labels(keys: frozenset[Any]) -> frozenset[int]:
            return frozenset(self._labels_by_key[key] for key in keys if key in self._labels_by_key)

        restricted_count = 0
        for index, (document, entry_index, record_indices) in enumerate(self.origins):
            entry = document.entries[entry_index]
            if entry.excluded_keys:
                restricted_count += 1
                excluded_labels = get_labels(frozenset(entry.excluded_keys))
                self.images[index] = self.images[index]._replace(excluded_labels=excluded_labels)
            if document.has_class_constraints:
                records = {NEW_ROW: None} | {row: entry.records[source] for row, source in enumerate(record_indices)}
                valid_keys = {row: document.get_valid_keys(entry, record) for row, record in records.items()}
                valid_labels = {row: get_labels(keys) for row, keys in valid_keys.items() if keys is not None}
                self.images[index] = self.images[index]._replace(valid_labels=valid_labels)
        if restricted_count:
            self.notes.append(
                f"Images that list classes as absent or not exhaustively labelled: {restricted_count}. "
                "No object of those classes is added to them."
            )

    def _assign_splits(self) -> None:
        assignment = assign_splits(self.splits, [image.file for image in self.images], self.infer_splits)
        self.splits = assignment.splits
        self.defects += assignment.defects
        self.notes += assignment.notes
        pairs = zip(self.images, assignment.image_splits, strict=True)
        self.images = [image._replace(split=split) if split != image.split else image for image, split in pairs]

    def _list_deleted_files(self, removed: Collection[int]) -> list[Path]:
        """List the files of the ``removed`` images that are part of the copy, and that nothing else refers to."""
        required = {
            image.file
            for index, (image, origin) in enumerate(zip(self.images, self.origins, strict=True))
            if index not in removed or origin.document.entries[origin.entry].is_file_required
        }
        files = {self.images[index].file for index in removed} - required
        return [file for file in files if not self.extent.parts.keys().isdisjoint([file, *file.parents])]

    @cached_property
    def _mask_template(self) -> Mask:
        return find_mask_template(self.images)


def _has_records(documents: Iterable[Document]) -> bool:
    return any(entry.records for document in documents for entry in document.entries)
