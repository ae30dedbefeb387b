"""A data set: the selected images, the other splits, and the reader that writes edits back to its files."""

import gc
import os
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ..utils.errors import UsageError
from . import splits
from .adapters.registry import read_object
from .formats import detect, memory
from .formats.additions import AddedImage, read_with_additions
from .formats.fields import DIRECTORY, FieldTable, FieldValues
from .formats.reader import DatasetLocation, Reader
from .io.copying import CopyPlan, Patch
from .io.directory_index import AUDIT_STATE_PATH, DirectoryIndex, make_absolute
from .io.files import digest_files
from .io.names import get_display_names
from .records import DETECTION, EditedBoxes, ImageBoxes

if TYPE_CHECKING:
    from pandas import DataFrame

PathLike = str | Path


class Source(NamedTuple):
    """Where a data set was read from: the arguments of :func:`load`.

    ``additions`` is set for the first input of a merge, which is read with one annotation a task and with these images.
    """

    data: str
    split: str | None = None
    images: str | None = None
    format: str | None = None
    additions: Sequence[Sequence[Any]] | None = None

    @classmethod
    def from_paths(
        cls, data: PathLike, split: str | None = None, images: PathLike | None = None, format: str | None = None
    ) -> "Source":
        return cls(str(make_absolute(data)), split, str(make_absolute(images)) if images else None, format)

    def read(self) -> "Dataset":
        location = DatasetLocation(DirectoryIndex(), Path(self.data), Path(self.images) if self.images else None)
        for path in (location.path, location.images):
            if path and not path.exists():
                raise UsageError(f"{path} does not exist.")
        if (location.path / AUDIT_STATE_PATH).is_file():
            raise UsageError(
                f"{self.data} is an audit directory, not a data set. Its corrected copy is {location.path / 'dataset'}."
            )
        with disable_garbage_collection():
            reader = detect.read_dataset(location, self.format)
            if self.additions is not None:
                reader = read_with_additions(reader, list(map(AddedImage._make, self.additions)))
        return Dataset(reader, splits.select_images(reader.splits, len(reader.images), self.split), self)


class WriteResult(NamedTuple):
    """The path that loads a copy, and the existing files that were moved aside to write it."""

    path: Path
    displaced: list[Path]


class Dataset:
    """Create one with :func:`load`, :meth:`from_arrays` or :meth:`from_pandas`.

    Attributes:
        task: ``detection`` or ``classification``. A classified image has one box, the unit square, and an unlabelled
            one has none.
        classes: Their names.
        images: Those of the selected splits, with their annotations.
        others: Those of the remaining splits.
        indices: The position in the input of each of ``images``, and then of each of ``others``.
        trusted: Marks the ``images`` whose label is known to be right.
        embeddings: ``(images, D)``, if they were given.
        source: Where it was read from, unless it was made in memory.
    """

    def __init__(
        self, reader: Reader, selected: Sequence[int], source: Source | None = None, primary_count: int = 0
    ) -> None:
        self.reader = reader
        self.source = source
        self.task = reader.task
        self.classes = reader.classes
        other_indices = sorted({*range(len(reader.images))} - {*selected})
        self.indices = [*selected, *other_indices]
        self.images = [reader.images[index] for index in selected]
        self.others = [reader.images[index] for index in other_indices]
        self.trusted = np.isin(selected, list(reader.trusted))
        self.embeddings = None if reader.embeddings is None else reader.embeddings[list(selected)]
        self._primary_count = primary_count or len(selected)  # The images of the splits that were selected first.
        if not self.images:
            cause = f" Its first defect is: {reader.defects[0].where}." if reader.defects else ""
            raise UsageError(f"The chosen split of {reader.location.path} has no images.{cause}")

    @classmethod
    def from_arrays(
        cls,
        images: Sequence[Any] | None,
        labels: Sequence[Any],
        boxes: Sequence[Any] | None = None,
        *,
        classes: Sequence[str] | None = None,
        embeddings: Any = None,
        splits: Sequence[str] | None = None,
        split: str | None = None,
    ) -> "Dataset":
        """Make a data set in memory.

        Args:
            images: Paths, Pillow images, or grey, RGB or RGBA arrays. Not needed with ``embeddings``.
            labels: For each image its class, or with ``boxes`` the class of each box: names or numbers.
            boxes: For each image ``(N, 4)`` x1, y1, x2, y2 in pixels.
            classes: Names for labels that are numbers, or the order of those that are names.
            embeddings: ``(images, D)`` features of a classification set, which replace a backbone's.
            splits: Each image's split.
            split: The splits to work on, as for :func:`load`.
        """
        return cls._from_reader(memory.from_arrays(images, labels, boxes, classes, embeddings, splits), split)

    @classmethod
    def from_pandas(cls, table: "DataFrame", *, embeddings: Any = None, split: str | None = None) -> "Dataset":
        """Make a data set from a table with a CSV's columns. An image is a path or an array."""
        return cls._from_reader(memory.from_pandas(table, embeddings), split)

    @classmethod
    def _from_reader(cls, reader: Reader, split: str | None) -> "Dataset":
        return cls(reader, splits.select_images(reader.splits, len(reader.images), split))

    def __len__(self) -> int:
        return len(self.images)

    def __repr__(self) -> str:
        summary = f"{len(self.images)} images, {len(self.classes)} classes"
        box_count = sum(len(image.labels) for image in self.images)
        return f"{summary}, {box_count} boxes" if self.task == DETECTION else summary

    def with_others(self) -> "Dataset":
        """Return the data set with the other splits' images appended."""
        return Dataset(self.reader, self.indices, self.source, self._primary_count) if self.others else self

    @cached_property
    def names(self) -> list[str]:
        """Each image path relative to the common directory. :meth:`with_others` does not change it."""
        count = self._primary_count
        names = get_display_names(self.images[:count])
        return names + get_display_names(self.images)[count:] if count < len(self.images) else names

    def list_fields(self) -> list[str]:
        """List the names that :meth:`get_field` accepts: ``directory``, and the metadata in the annotation files."""
        return list(self._field_table.names)

    def get_field(self, name: str) -> FieldValues:
        """Return a field, such as ``annotator``, as text or ``None`` for each of ``images`` and each annotation."""
        return self._field_table.get_values(name)

    @cached_property
    def _field_table(self) -> FieldTable:
        with disable_garbage_collection():
            images = [self.reader.read_fields(index) for index in self.indices[: len(self.images)]]
        for fields, name in zip(images, get_display_names(self.images), strict=True):
            fields.image.setdefault(DIRECTORY, str(PurePosixPath(name).parent))
        return FieldTable(images)

    def digest(self) -> str:
        """Digest the images' contents, and any embeddings."""
        arrays = [*(image.pixels for image in self.images), self.embeddings]
        checksums = [zlib.crc32(array.tobytes()) for array in arrays if array is not None]
        file_digest = digest_files([image.file for image in self.images if image.file.is_absolute()])
        return f"{file_digest}-{zlib.crc32(str(checksums).encode())}" if checksums else file_digest

    def require_images(self) -> None:
        missing = [image.file for image in self.images if image.pixels is None and not image.file.is_file()]
        if 2 * len(missing) > len(self.images) and self.embeddings is None:
            raise UsageError(
                f"{len(missing)} of {len(self)} images are missing, such as {missing[0]}. If they are elsewhere, "
                "name their directory with --images."
            )

    def validate_output_directory(self, out: PathLike) -> None:
        """Reject an output directory that would be read as part of this data set."""
        _, path, images = self.reader.location
        input_paths = [path] if self.source else []
        if self.source and images and not path.is_relative_to(images):
            input_paths.append(images)
        output_directory = Path(out).resolve()
        for input_path in [*input_paths, *self.reader.image_directories]:
            if output_directory.is_relative_to(input_path.resolve()):
                raise UsageError(f"--out is inside {input_path}, which is part of the data set. Choose another path.")

    def write(
        self,
        directory: PathLike,
        edits: Sequence[EditedBoxes],
        link: bool = False,
        *,
        earlier: Path | None = None,
        removed: Collection[int] = (),
        with_images: bool = True,
    ) -> WriteResult:
        """Make ``directory`` a copy of the data set's files in which only the edited annotations differ.

        Args:
            directory: If it contains such a copy already, only the files that differ are written.
            edits: One for each of ``images``. Ignored regions stay as they are.
            link: Make the images hard links to the input's, which saves space and shares every later change.
            earlier: The directory to which replaced files are moved.
            removed: Indices of the images to omit.
            with_images: Whether to copy the images.
        """
        displaced = self.plan_copy(edits, removed, with_images).write_to(Path(directory), link, earlier)
        return WriteResult(Path(directory) / self.reader.extent.get_copy_path(self.reader.get_entry_path()), displaced)

    def plan_copy(
        self, edits: Sequence[EditedBoxes], removed: Collection[int] = (), with_images: bool = True
    ) -> CopyPlan:
        """Return the source or content of each file that :meth:`write` would make, and write nothing."""
        return self.reader.extent.create_plan(self._build_patch(edits, removed), with_images)

    def get_patched_files(self, edits: Sequence[EditedBoxes], removed: Collection[int] = ()) -> dict[Path, bytes]:
        """Return the annotation files that :meth:`write` would change, by their path in the copy."""
        extent = self.reader.extent
        patch = self._build_patch(edits, removed)
        return {extent.get_copy_path(path): content for path, content in patch.items() if isinstance(content, bytes)}

    def select_changes(self, edits: Sequence[EditedBoxes]) -> dict[int, EditedBoxes]:
        """Return those of ``edits``, one for each of ``images``, that change anything, by the reader's image index."""
        pairs = zip(self.indices, zip(self.images, edits, strict=True), strict=False)
        return {index: edit for index, (image, edit) in pairs if not _is_unchanged(image, edit)}

    def _build_patch(self, edits: Sequence[EditedBoxes], removed: Collection[int]) -> Patch:
        changed = self.select_changes(edits)
        with disable_garbage_collection():
            patch = self.reader.patch(changed, {self.indices[index] for index in removed})
        removed_files = {self.images[index].file for index in removed}
        return {path: source for path, source in self.reader.added_files.items() if source not in removed_files} | {
            **patch
        }


def load(
    path: PathLike | Any,
    split: str | None = None,
    images: PathLike | None = None,
    format: str | None = None,
    *,
    label_field: str | None = None,
    image_field: str | None = None,
    box_format: str | None = None,
) -> Dataset:
    """Read a data set.

    Args:
        path: Its directory, or its annotation or settings file, or a data set object of Hugging Face, torchvision,
            supervision or FiftyOne.
        split: The splits to work on, separated by commas, or ``all``. Defaults to the training split.
        images: The image directory, if it is not at a conventional path.
        format: Its format, where more than one reading is possible.
        label_field: The Hugging Face column or FiftyOne field with the annotations, if there are several.
        image_field: The Hugging Face column with the images, if there are several.
        box_format: ``xyxy``, ``xywh``, ``cxcywh`` or ``yxyx``, if a Hugging Face data set's boxes fit several.
    """
    options = {"label_field": label_field, "image_field": image_field, "box_format": box_format}
    if not isinstance(path, str | os.PathLike):
        with disable_garbage_collection():
            return Dataset._from_reader(read_object(path, images=images, format=format, **options), split)
    if given := [name for name, value in options.items() if value is not None]:
        raise UsageError(f"The keyword {given[0]} applies to other libraries' data set objects, not to a path.")
    return Source.from_paths(os.fspath(path), split, images, format).read()


def _is_unchanged(image: ImageBoxes, edit: EditedBoxes) -> bool:
    has_same_rows = edit.source.tolist() == list(range(len(image.labels))) and not edit.masks
    return (
        has_same_rows and edit.labels.tolist() == image.labels.tolist() and edit.boxes.tolist() == image.boxes.tolist()
    )


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Disable garbage collection, which for a million new records takes as long as parsing them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
