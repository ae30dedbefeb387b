"""YOLO data sets, as Ultralytics, Darknet, CVAT, Roboflow and labelImg lay them out."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import cache, cached_property
from pathlib import Path, PureWindowsPath
from typing import ClassVar

from ...utils.errors import UsageError, wrap_read_errors
from ..io.copying import Extent, Patch
from ..io.directory_index import HEAD_BYTES, fold_name, get_image_stem, make_absolute
from ..io.files import get_utf8_codec, read_bytes
from ..io.locate import IMAGE_DIRECTORY_NAMES, make_image_locator
from ..records import EditedBoxes
from ..splits import find_split_word
from ..validation.defects import MIXED_ROWS, SHARED_FILE, SPLIT_NOT_FOUND, UNUSED_FILE, Defect
from .reader import DatasetLocation, Reader
from .yolo_classes import ClassList, ClassLists
from .yolo_layout import Geometry, RowLayout, infer_layout
from .yolo_rows import ROW, YoloDocument, list_row_values
from .yolo_settings import find_class_lists, find_yaml_files, read_settings, rewrite_sources

LAYOUT_SAMPLE_SIZE = 500
FORMAT_NAMES = {Geometry.POLYGON: "yolo-seg", Geometry.POSE: "yolo-pose", Geometry.ORIENTED: "yolo-obb"}


class Yolo(Reader):
    """An image's *layout path* is where the data set's layout has it, and determines its label file.

    The image's file may be elsewhere, under ``--images``.
    """

    name = "yolo"
    title = "YOLO"
    document = YoloDocument
    has_file_per_image = True
    geometry: ClassVar[Geometry | None] = None

    @classmethod
    def find(cls, location: DatasetLocation) -> list[Path]:
        directory_index, path, _ = location
        if yaml_files := find_yaml_files(location):
            return yaml_files
        if not path.is_dir():
            return [path] if path.suffix == ".data" else []
        label_files = (
            [file] for file in directory_index.list_files(path, ".txt") if ROW.search(directory_index.read_head(file))
        )
        return next(label_files, []) or [
            file for file in find_class_lists(directory_index, path) if file.suffix == ".names"
        ]

    def read(self) -> None:
        self.settings = read_settings(self.location)
        self.declare(dict(enumerate(self.settings.classes)))
        self._get_label_directory = cache(self._find_label_directory)
        self._class_lists = ClassLists(self.settings)
        self._external_images: dict[Path, Path] = {}
        self._list_files: dict[Path, dict[str, Path]] = {}
        self._image_indices: dict[Path, int] = {}
        self._sources = {split: list(map(self._locate_source, names)) for split, names in self.settings.sources.items()}
        split_paths = self._list_layout_paths()
        label_files = {path: self._find_label_file(path) for paths in split_paths.values() for path in paths}
        if not label_files:
            raise UsageError(f"Found no images or labels in {self.location.path}.")
        self._layout = self._infer_layout(list(label_files.values()))
        self._file_class_lists: dict[Path, ClassList] = {
            label_file: self._class_lists.find_list(label_file, path) for path, label_file in label_files.items()
        }
        for split, paths in split_paths.items():
            self._read_split(split, paths, label_files)
        self._report_file_defects(set(label_files.values()))
        self._note_class_sources()

    def parse(self, path: Path) -> YoloDocument:
        """An image without a label file has no objects."""
        content = (
            self.directory_index.read_content(path) if self.directory_index.find_child(path.parent, path.name) else b""
        )
        class_list = self._file_class_lists[path]
        return YoloDocument(path, content, class_list.keys, class_list.readable_count, self._layout)

    def patch(self, edits: Mapping[int, EditedBoxes], removed: Collection[int] = ()) -> Patch:
        """Also extend class lists, and keep the copy's settings from pointing a trainer to the uncorrected set."""
        used_keys = defaultdict(set)
        for index, edit in edits.items():
            used_keys[self._file_class_lists[self.origins[index].document.path].path].update(edit.labels.tolist())
        rewritten = self._class_lists.extend_lists(used_keys)
        for path in self._list_files:
            lines, encoding = _read_lines(path)
            if (new_lines := list(self._rewrite_list(path, lines, removed))) != lines:
                rewritten[path] = "".join(new_lines).encode(encoding, "surrogateescape")
        if (file := self.settings.file) and self._points_to_input():
            sources = {
                split: [self._get_relative_path(source, file) for source in sources]
                for split, sources in self._sources.items()
            }
            rewritten[file] = rewrite_sources(rewritten.get(file) or read_bytes(file), sources)
        return {**super().patch(edits, removed), **rewritten}

    @cached_property
    def extent(self) -> Extent:
        directory = self.location.directory
        named_path = self.location.path
        files = [*(origin.document.path for origin in self.origins), *self._list_files, *self._image_indices]
        data_directories = {file.parent for file in files}
        common = Path(os.path.commonpath(data_directories))
        base = self.directory_index.resolve(make_absolute(directory / self.settings.base))
        if not (base and common.is_relative_to(base)) or (named_path.is_dir() and common.is_relative_to(directory)):
            base = directory if common.is_relative_to(directory) else common
        if base == directory:
            return Extent(directory, {directory: directory} | self._external_images)
        if named_path.is_dir() or not (self.settings.base or self._has_absolute_sources()):  # The sources use "..".
            root = Path(os.path.commonpath([directory, base]))
            children = [root / path.relative_to(root).parts[0] for path in data_directories if path != root]
            parts = [directory, *(children if base == root else [base])]
            return Extent(root, {part: part for part in parts} | self._external_images)
        settings_path = named_path if named_path.is_relative_to(base) else base / named_path.name
        return Extent(base, {base: base, named_path: settings_path} | self._external_images)

    @cached_property
    def image_directories(self) -> list[Path]:
        return [part for part in self.extent.parts if part.is_dir()]

    def get_entry_path(self) -> Path:
        return self.settings.file or self.location.path

    def _read_split(self, split: str, layout_paths: list[Path], label_files: Mapping[Path, Path]) -> None:
        image_files = self._find_image_files(layout_paths)
        for path in layout_paths:
            if path not in self._image_indices and (document := self.open(label_files[path])):
                self._image_indices[path] = self.add(document, 0, image_files[path])
        if split:
            self.splits[split] = [self._image_indices[path] for path in layout_paths if path in self._image_indices]

    def _note_class_sources(self) -> None:
        if self.settings.class_lists:
            self.notes.append(
                f"The {len(self.settings.class_lists)} class lists differ. Each directory's labels are read by its own "
                "list, and classes are matched by name."
            )
        if not self.settings.classes:
            self.declare({label: str(label) for label in range(max(map(int, map(str, self._seen)), default=-1) + 1)})
            self.notes.append("No file names the classes, so their indices are used as names.")

    def _locate_source(self, name: str) -> Path:
        """Find a split's directory or list file. Paths are often another machine's, and Roboflow prefixes ``../``."""
        directory = self.location.directory
        base = self.settings.base
        parts = [part for part in name.split("/") if part]
        candidates = [directory / base / name, directory / name]
        candidates += [directory.joinpath(*parts[start:]) for start in range(1, len(parts))]
        if base:
            candidates += [directory.parent / base / name, Path(base, name)]
        for candidate in map(make_absolute, candidates):
            if existing := self.directory_index.resolve(candidate):
                return existing
            if self._get_label_directory(candidate) != candidate:
                return candidate
        return make_absolute(candidates[0])

    def _list_layout_paths(self) -> dict[str, list[Path]]:
        """Return the layout paths of each split's images."""
        split_paths: dict[str, list[Path]] = defaultdict(list)
        for split, sources in self._sources.items():
            for source in sources:
                if not (paths := self._read_list_file(source) if source.is_file() else self._list_directory(source)):
                    self.defects.append(Defect(SPLIT_NOT_FOUND, where=f"{split}: nothing is in {source}"))
                split_paths[split] += paths
        if not self._sources:
            for path in self._list_directory(self.location.directory):
                split_paths[find_split_word(path.relative_to(self.location.directory).parts[:-1])].append(path)
        return {split: list(dict.fromkeys(paths)) for split, paths in split_paths.items()}

    def _read_list_file(self, path: Path) -> list[Path]:
        with wrap_read_errors(str(path)):
            names = list(filter(None, map(str.strip, _read_lines(path)[0])))
        root = self.location.directory
        directories = [path.parent, make_absolute(root / self.settings.base), root, path.parent.parent]

        def has_image_or_labels(layout_path: Path) -> bool:
            return bool(
                self.directory_index.resolve(layout_path)
                or self.directory_index.resolve(self._find_label_file(layout_path))
            )

        locate = make_image_locator(self.directory_index, directories, names, has_image_or_labels)
        self._list_files[path] = {name: locate(name) for name in names}
        return list(self._list_files[path].values())

    def _list_directory(self, directory: Path) -> list[Path]:
        """List a directory's images, and the expected image of each label file that has none."""
        paths = self.directory_index.list_images(directory)
        if not paths and (external := self._find_external_directory(directory)):
            paths = [directory / file.relative_to(external) for file in self.directory_index.list_images(external)]
        used_files = set(map(self._find_label_file, paths))
        label_directory = self._get_label_directory(directory)
        for file in self._list_unused_label_files(label_directory, used_files):
            parts = [
                "images" if fold_name(part) == "labels" else part for part in file.relative_to(label_directory).parts
            ]
            paths.append(directory.joinpath(*parts).with_suffix(".jpg"))
        return sorted(paths, key=lambda path: path.parts)

    def _list_unused_label_files(self, directory: Path, used_files: set[Path]) -> list[Path]:
        files = self.directory_index.list_files(directory, ".txt")
        return [file for file in files if file not in used_files and ROW.match(self.directory_index.read_head(file))]

    def _find_external_directory(self, directory: Path) -> Path | None:
        """Return the part of ``--images`` that corresponds to a split's ``directory``."""
        if not ((images := self.location.images) and self._sources):
            return None
        candidates = (self.directory_index.resolve(images.joinpath(*directory.parts[-depth:])) for depth in (2, 1))
        return next(filter(None, candidates), images if len(self._sources) == 1 else None)

    def _find_image_files(self, layout_paths: list[Path]) -> dict[Path, Path]:
        """Return the image file of each layout path, which is under ``--images`` if only that has it."""
        files = {path: path for path in layout_paths}
        if self.location.images and (
            absent_paths := [path for path in layout_paths if not self.directory_index.resolve(path)]
        ):
            locate = make_image_locator(
                self.directory_index, [self.location.images], [path.as_posix()[1:] for path in absent_paths]
            )
            for path in absent_paths:
                if self.directory_index.resolve(file := locate(path.as_posix()[1:])):
                    files[path] = file
                    if not file.is_relative_to(self.location.directory):
                        self._external_images[file] = path.with_name(file.name)
        return files

    def _find_label_directory(self, directory: Path) -> Path:
        """Return ``directory`` with ``labels`` instead of its last ``images``, or else unchanged."""
        image_names = set(map(fold_name, IMAGE_DIRECTORY_NAMES))
        indices = [index for index, part in enumerate(directory.parts) if fold_name(part) in image_names]
        if not indices:
            return directory
        label_root = Path(*directory.parts[: indices[-1]], "labels")
        remainder = directory.parts[indices[-1] + 1 :]
        if existing := self.directory_index.resolve(label_root.joinpath(*remainder)):
            return existing
        has_label_files = any(name.endswith(".txt") for name in self.directory_index.list_directory(directory).files)
        if (existing_root := self.directory_index.resolve(label_root)) and not has_label_files and directory.is_dir():
            return existing_root.joinpath(*remainder)
        return directory

    def _find_label_file(self, layout_path: Path) -> Path:
        directory = self._get_label_directory(layout_path.parent)
        name = get_image_stem(layout_path.name) + ".txt"
        return (
            self.directory_index.find_child(directory, name)
            or self.directory_index.find_child(layout_path.parent, name)
            or directory / name
        )

    def _infer_layout(self, label_files: list[Path]) -> RowLayout:
        """A YAML file without ``kpt_shape`` rules out key points, since Ultralytics requires that key."""
        heads = map(self.directory_index.read_head, label_files[:: max(len(label_files) // LAYOUT_SAMPLE_SIZE, 1)])
        rows = list_row_values(head if len(head) < HEAD_BYTES else head.rpartition(b"\n")[0] for head in heads)
        declared = self.geometry or self.settings.geometry
        layout = infer_layout(rows, declared, allow_pose=not self.settings.file)
        is_default = self.settings.file and layout.geometry is Geometry.POLYGON
        if layout.geometry in FORMAT_NAMES and not (declared or is_default):
            options = " or ".join(name for geometry, name in FORMAT_NAMES.items() if geometry is not layout.geometry)
            self.notes.append(
                f"Long rows are read as {layout.geometry.value}. If they are not, pass --format {options}."
            )
        return layout

    def _report_file_defects(self, used_files: set[Path]) -> None:
        """Report label files that are unused or that mix row types, and lock the images that share one."""
        for file in self._list_unused_label_files(self.extent.root, used_files):
            self.defects.append(Defect(UNUSED_FILE, where=str(file)))
        image_indices = defaultdict(list)
        for index, (document, _, _) in enumerate(self.origins):
            image_indices[document.path].append(index)
            if isinstance(document, YoloDocument) and document.has_mixed_rows:
                self.defects.append(Defect(MIXED_ROWS, where=str(document.path)))
        for file, indices in image_indices.items():
            if len(indices) > 1:
                self.defects.append(Defect(SHARED_FILE, where=str(file)))
                for index in indices:
                    self.images[index] = self.images[index]._replace(locked=True)

    def _has_absolute_sources(self) -> bool:
        return any(Path(name).is_absolute() for names in self.settings.sources.values() for name in names)

    def _points_to_input(self) -> bool:
        """Return whether Ultralytics, given an unchanged copy of the YAML file, would find the input or nothing."""
        base = Path(self.settings.base)
        sources = [Path(name) for names in self.settings.sources.values() for name in names]
        has_absolute_path = any(path.is_absolute() and path.exists() for path in (base, *sources))
        return has_absolute_path or not (base == Path() or PureWindowsPath(self.settings.base).root)

    def _rewrite_list(self, path: Path, lines: list[str], removed: Collection[int]) -> Iterator[str]:
        layout_paths = self._list_files[path]
        for line in lines:
            name = line.strip()
            if name and self._image_indices.get(layout_paths[name]) in removed:
                continue
            if name == str(layout_paths.get(name)):
                # Ultralytics resolves a name from the list's directory only if it starts with "./".
                yield line.replace(name, "./" + self._get_relative_path(layout_paths[name], path))
            else:
                yield line

    def _get_relative_path(self, path: Path, start_file: Path) -> str:
        """Return the path from one file of the copy to another. A split that was not found keeps its path."""
        if not path.is_relative_to(self.extent.root):
            return path.as_posix()
        return Path(
            os.path.relpath(self.extent.get_copy_path(path), self.extent.get_copy_path(start_file).parent)
        ).as_posix()


class YoloPose(Yolo):
    geometry = Geometry.POSE
    name = FORMAT_NAMES[geometry]


class YoloPolygons(Yolo):
    geometry = Geometry.POLYGON
    name = FORMAT_NAMES[geometry]


class YoloOrientedBoxes(Yolo):
    geometry = Geometry.ORIENTED
    name = FORMAT_NAMES[geometry]


def _read_lines(list_file: Path) -> tuple[list[str], str]:
    """Return a list file's lines and encoding. File names that are not UTF-8 are decoded as the file system's are."""
    content = read_bytes(list_file)
    encoding = get_utf8_codec(content)
    return content.decode(encoding, "surrogateescape").splitlines(keepends=True), encoding
