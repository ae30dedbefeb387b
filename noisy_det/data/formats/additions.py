"""Read a data set as if its files had other content: one annotation a task, and more images. Nothing is written."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ...utils.errors import UsageError
from ..io.directory_index import DirectoryIndex, Listing
from ..io.images import read_header
from ..splits import get_split_role
from .document import Document
from .reader import Reader


class AddedImage(NamedTuple):
    """An image that a data set's files lack. ``class_name`` is set in classification. It is stored by position."""

    file: str
    size: Sequence[float]
    split: str
    class_name: str | None


class _OverlayIndex(DirectoryIndex):
    """Shows each path of ``files`` with the given content, or as a link to the given image."""

    def __init__(self, files: Mapping[Path, bytes | Path]) -> None:
        super().__init__()
        self._files = files
        self._added_names = defaultdict(set)
        for path in files:
            self._added_names[path.parent].add(path.name)
        self._list_stored_directory = self.list_directory
        self.list_directory = cache(self._list_directory)
        self.read_header = cache(lambda path: read_header(link if isinstance(link := files.get(path), Path) else path))

    def read_content(self, path: Path) -> bytes:
        content = self._files.get(path)
        return content if isinstance(content, bytes) else super().read_content(path)

    def _list_directory(self, directory: Path) -> Listing:
        listing = self._list_stored_directory(directory)
        return listing._replace(files=sorted({*listing.files, *self._added_names[directory]}))


def read_every_annotation(reader: Reader) -> Reader:
    """Return a reading in which an image has one entry for each of its annotations."""
    documents = _copy_documents_with_several_annotations(reader)
    for document in documents.values():
        document.separate_annotations()
    return _read_again(reader, {path: document.dump() for path, document in documents.items()}) if documents else reader


def read_with_additions(reader: Reader, added_images: Sequence[AddedImage]) -> Reader:
    """Return a reading with one annotation for each image, and with ``added_images``. Its copies have both changes."""
    documents = _copy_documents_with_several_annotations(reader)
    for document in documents.values():
        document.keep_one_annotation()
    files: dict[Path, bytes | Path] = {}
    additions: dict[Path, AddedImage] = {}
    existing_files = {image.file for image in reader.images}
    examples = {get_split_role(image.split): index for index, image in reversed(list(enumerate(reader.images)))}
    for image in added_images:
        example = examples.get(get_split_role(image.split), 0)
        path = reader.images[example].file.with_name(Path(image.file).name)
        if path in additions or path in existing_files:
            raise _create_addition_error(reader, image)
        try:
            files |= _add_entry(reader, documents, example, image)
        except NotImplementedError:
            raise _create_addition_error(reader, image) from None
        additions[path] = image._replace(split=reader.images[example].split)
        if not path.exists():
            files[path] = Path(image.file)
    files |= {path: document.dump() for path, document in documents.items()}
    if not files:
        return reader
    extended = _read_again(reader, files)
    copied_parts = extended.extent.parts.keys()  # The extent is cached, so the added images' paths do not widen it.
    extended.added_files = {
        path: content
        for path, content in files.items()
        if isinstance(content, bytes) or (content.exists() and not copied_parts.isdisjoint(path.parents))
    }
    _resolve_added_images(extended, additions)
    return extended


def _resolve_added_images(reader: Reader, additions: Mapping[Path, AddedImage]) -> None:
    """Point each image that exists only in the overlay to its real file. A list file of a split may have hidden it."""
    indices = {image.file: index for index, image in enumerate(reader.images)}
    for path, image in additions.items():
        if path not in indices or reader.images[indices[path]].split != image.split:
            raise _create_addition_error(reader, image)
        file = path if path.exists() else Path(image.file)
        width, height = image.size
        reader.images[indices[path]] = reader.images[indices[path]]._replace(file=file, size=(width, height))


def _copy_documents_with_several_annotations(reader: Reader) -> dict[Path, Document]:
    originals = {origin.document for origin in reader.origins if origin.document.has_several_annotations}
    return {document.path: document.reparse() for document in originals}


def _add_entry(reader: Reader, documents: dict[Path, Document], example: int, image: AddedImage) -> dict[Path, bytes]:
    """Add ``image`` beside the image at ``example``: to a copy in ``documents``, or else to the returned new files."""
    if not reader.origins:
        raise NotImplementedError
    original, entry_index, _ = reader.origins[example]
    name = Path(image.file).name
    if reader.has_file_per_image:
        return {original.path.with_stem(Path(name).stem): original.create_empty_content(name, image.size)}
    if original.path not in documents:
        documents[original.path] = original.reparse()
    document = documents[original.path]
    document.append_image(document.entries[entry_index], name, image.size, image.class_name)
    return {}


def _read_again(reader: Reader, files: Mapping[Path, bytes | Path]) -> Reader:
    new_files = [path for path, content in files.items() if isinstance(content, bytes) and not path.exists()]
    return type(reader)(reader.location._replace(directory_index=_OverlayIndex(files)), [*reader.files, *new_files])


def _create_addition_error(reader: Reader, image: AddedImage) -> UsageError:
    return UsageError(
        f"The first input lacks {image.file}, and an image cannot be added to this layout of {reader.title}. Name "
        "first a labelling that lists all images, or one in COCO, CVAT, Label Studio or CSV form."
    )
