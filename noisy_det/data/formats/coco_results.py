"""A detector's COCO results as a data set: a list of annotations that names neither its images nor its classes."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ...utils.errors import UsageError
from ..io.copying import Extent
from ..io.directory_index import get_image_stem
from ..io.images import is_image
from ..io.locate import list_image_directories
from ..splits import find_split_word
from ..text.json_text import dump_in_original_style
from .coco import CocoDocument, Key, Record, normalize_id
from .document import Box, Document, Entry, Size
from .reader import Reader
from .signatures import COCO, COCO_RESULTS, identify_json

TRAILING_NUMBER = re.compile(r"(?:^|_)(\d+)$")


class CocoResultsDocument(CocoDocument):
    """Edits a whole COCO file in memory, and writes only its annotations, in the style of ``results_content``."""

    def __init__(self, path: Path, content: bytes, results_content: bytes) -> None:
        self._results_content = results_content
        super().__init__(path, content)

    def reparse(self) -> Document:
        return CocoResultsDocument(self.path, self.content, self._results_content)

    def add(self, entry: Entry, box: Box, key: Key, size: Size) -> None:
        """A new result has the fields of the others, and a score of 1."""
        super().add(entry, box, key, size)
        results = self._json["annotations"]
        fields = results[-1] | {"score": 1.0, "file_name": entry.name}
        results[-1] = {name: fields[name] for name in entry.records[0] if name in fields}

    def append_image(self, example: Entry, file_name: str, size: Size, key: Any) -> None:
        """A list of results cannot name an image without objects."""
        raise NotImplementedError

    def dump(self) -> bytes:
        return dump_in_original_style(json.loads(super().dump())["annotations"], self._results_content)


class CocoResults(Reader):
    """Images are identified by ``file_name``, by the ids of a COCO file nearby, or by file names that equal the ids."""

    name = "coco-results"
    title = COCO_RESULTS
    document = CocoResultsDocument
    upright = False
    suffixes = (".json",)

    def read(self) -> None:
        self._index_files: list[Path] = []
        super().read()

    def parse(self, path: Path) -> Document:
        content = self.directory_index.read_content(path)
        results = json.loads(content)
        image_ids = {normalize_id(result["image_id"]): result["image_id"] for result in results}
        index = self._read_index(path, list(image_ids))
        file_names = {normalize_id(image["id"]): image["file_name"] for image in index.get("images", ())}
        file_names |= {
            normalize_id(result["image_id"]): result["file_name"] for result in results if "file_name" in result
        }
        file_names = file_names or self._match_file_names(path, list(image_ids))
        images = [{"id": image_id, "file_name": file_names.get(key, key)} for key, image_id in image_ids.items()]
        whole = {"images": images, "categories": _list_categories(results, index), "annotations": results}
        return CocoResultsDocument(path, json.dumps(whole).encode(), content)

    @cached_property
    def extent(self) -> Extent:
        """The copy needs the files that identify its images."""
        extent = super().extent
        index_parts = {path: extent.root / path.name for path in self._index_files if path.parent == extent.root}
        return replace(extent, parts=extent.parts | index_parts)

    def _read_index(self, results_path: Path, image_ids: Sequence[str]) -> Record:
        """Return the COCO file beside ``results_path`` that has all ``image_ids``, or an empty record."""
        matches = {}
        for path, index in self._read_coco_files(results_path.parent):
            file_names = {normalize_id(image.get("id")): image.get("file_name") for image in index["images"]}
            if all(map(file_names.get, image_ids)):
                matches[path] = index, [file_names[image_id] for image_id in image_ids]
        split = find_split_word([results_path.stem])
        paths = [path for path in matches if split and find_split_word([path.stem]) == split] or list(matches)
        if conflicts := [path for path in paths if matches[path][1] != matches[paths[0]][1]]:
            raise UsageError(
                f"its image ids mean different images in {paths[0]} and {conflicts[0]}. Keep one beside it"
            )
        if not paths:
            return {}
        self._index_files.append(paths[0])
        self.notes.append(f"The image ids of {results_path.name} are those of {paths[0]}.")
        return matches[paths[0]][0]

    def _read_coco_files(self, directory: Path) -> Iterator[tuple[Path, Record]]:
        for parent in (directory, directory / "annotations"):
            names = self.directory_index.list_directory(parent).files
            for path in (parent / name for name in names if name.lower().endswith(".json")):
                with suppress(ValueError):
                    if identify_json(self.directory_index, path) == COCO and "images" in (
                        index := json.loads(self.directory_index.read_content(path))
                    ):
                        yield path, index

    def _match_file_names(self, path: Path, image_ids: Sequence[str]) -> dict[str, str]:
        """Match ids to image names: 42 is ``42.jpg``, ``000042.jpg`` or ``COCO_val2014_000042.jpg``."""
        for directory in list_image_directories(
            self.directory_index, path.parent, find_split_word([path.stem]), self.location.images
        ):
            names = list(filter(is_image, self.directory_index.list_directory(directory).files))
            numbers = [
                (str(int(match[1])), name) for name in names if (match := TRAILING_NUMBER.search(get_image_stem(name)))
            ]
            file_names = dict(numbers) if len(dict(numbers)) == len(numbers) else {}
            file_names |= {key: name for name in names for key in (name, get_image_stem(name))}
            if 2 * sum(map(file_names.__contains__, image_ids)) > len(image_ids):
                return file_names
        raise UsageError(
            "its image ids match no image's name. Put the COCO file that defines them beside it, or name the images' "
            "directory with --images"
        )


def _list_categories(results: Sequence[Record], index: Mapping[str, Any]) -> list[Record]:
    """Return the categories of ``index`` if it has all that the results use. Otherwise ids serve as names."""
    used = {
        normalize_id(result["category_id"]): {"id": result["category_id"], "name": result.get("category_name")}
        for result in results
    }
    if used.keys() <= {normalize_id(category["id"]) for category in index.get("categories", ())}:
        return list(index["categories"])
    return [used[key] | {"name": used[key]["name"] or key} for key in sorted(used, key=lambda key: (len(key), key))]
