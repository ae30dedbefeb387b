"""What describes a YOLO data set: Ultralytics' YAML file, Darknet's ``.data`` file, or only lists of classes."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ...utils.errors import UsageError, wrap_read_errors
from ..io.directory_index import DirectoryIndex, fold_name
from ..io.files import detect_newline, get_utf8_codec, read_bytes, read_text
from ..io.images import is_image
from ..splits import get_split_role
from .reader import DatasetLocation
from .yolo_layout import Geometry
from .yolo_rows import MAX_CLASS_COUNT

CLASS_LIST_SUFFIXES = ("classes.txt", ".names", "_darknet.labels")
YAML_SUFFIXES = (".yaml", ".yml")
YAML_MARK = re.compile(rb"""(^|[{,]|\xef\xbb\xbf)\s*["']?(names|nc|train)["']?\s*:""", re.MULTILINE)
SPLIT_KEYS = ("train", "val", "valid", "validation", "test", "minival", "dev", "holdout")
TASK_GEOMETRIES = {"segment": Geometry.POLYGON, "obb": Geometry.ORIENTED}


@dataclass
class Settings:
    """A data set's description.

    Attributes:
        file: Its YAML file.
        classes: The class names of the whole data set.
        sources: Each split's directories and list files, as they are written.
        base: YAML's ``path``.
        geometry: What long rows hold, if the YAML file says so.
        class_lists: The names in each class list, if those of different directories differ.
    """

    file: Path | None = None
    classes: list[str] = field(default_factory=list)
    sources: dict[str, list[str]] = field(default_factory=dict)
    base: str = ""
    geometry: Geometry | None = None
    class_lists: dict[Path, list[str]] = field(default_factory=dict)


def find_yaml_files(location: DatasetLocation) -> list[Path]:
    if not location.path.is_dir():
        return [location.path] if location.path.suffix.lower() in YAML_SUFFIXES else []
    paths = [
        path
        for path in location.directory_index.list_files(location.path, *YAML_SUFFIXES)
        if path.parent == location.path
    ]
    conventional = [path for path in paths if path.stem == "data"]
    return conventional or [path for path in paths if YAML_MARK.search(location.directory_index.read_head(path))]


def find_class_lists(directory_index: DirectoryIndex, directory: Path) -> list[Path]:
    """List the text files of class names under ``directory``, the outermost first."""
    return sorted(directory_index.list_files(directory, *CLASS_LIST_SUFFIXES), key=lambda path: len(path.parts))


def read_settings(location: DatasetLocation) -> Settings:
    yaml_files = find_yaml_files(location)
    if len(yaml_files) > 1:
        raise UsageError(f"{location.path} holds {yaml_files[0].name} and {yaml_files[1].name}. Name the one to use.")
    class_lists = {} if location.path.suffix == ".yaml" else _read_class_lists(location)
    first_path, first_names = next(iter(class_lists.items()), (None, []))
    if yaml_files:
        with wrap_read_errors(f"{yaml_files[0]} as YOLO settings"):
            settings = _read_yaml(yaml_files[0], first_names)
    else:
        settings = Settings(classes=first_names, sources=_find_darknet_sources(location))
    if yaml_files and not location.path.is_dir():
        return settings
    if any(names != first_names for names in class_lists.values()):
        settings.class_lists = dict.fromkeys(yaml_files, settings.classes) | class_lists
        listed = dict.fromkeys(name for names in class_lists.values() for name in names)
        settings.classes = [*settings.classes, *(name for name in listed if name not in settings.classes)]
    elif first_path and first_names != settings.classes:
        raise UsageError(
            f"{yaml_files[0]} and {first_path} list different classes. Name the first to use it, or correct one."
        )
    return settings


def rewrite_sources(content: bytes, sources: Mapping[str, list[str]]) -> bytes:
    """Return a YAML file without its ``path``, and with new ``sources`` for its splits. The rest keeps its text."""
    text = content.decode(get_utf8_codec(content))
    root: Any = yaml.compose(text, yaml.BaseLoader)
    for key, node in reversed(root.value):
        if key.value == "path" and root.flow_style:
            text = _replace_node(text, node, '""')
        elif key.value == "path":
            following_lines = text[node.end_mark.index :].splitlines(keepends=True)[1:]
            text = text[: key.start_mark.index] + "".join(following_lines)
        elif key.value in sources:
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            for item, source in reversed(list(zip(items, sources[key.value], strict=True))):
                is_unchanged = item.value == source and not item.style
                text = _replace_node(text, item, source if is_unchanged else json.dumps(source, ensure_ascii=False))
    return text.encode(get_utf8_codec(content))


def rewrite_class_list(path: Path, names: Sequence[str]) -> bytes:
    """Return the text or YAML file at ``path`` with the class ``names``."""
    content = read_bytes(path)
    text = content.decode(get_utf8_codec(content))
    newline = detect_newline(text)
    if path.suffix.lower() not in YAML_SUFFIXES:
        return (newline.join(names) + newline).encode(get_utf8_codec(content))
    values = {"names": json.dumps(names, ensure_ascii=False), "nc": str(len(names))}
    root: Any = yaml.compose(text, yaml.BaseLoader)
    for key, node in reversed(root.value):
        if key.value in values:
            is_block = isinstance(node, yaml.CollectionNode) and not node.flow_style
            text = _replace_node(text, node, f" {values[key.value]}{newline}" if is_block else values[key.value])
    return text.encode(get_utf8_codec(content))


def _replace_node(text: str, node: Any, replacement: str) -> str:
    return text[: node.start_mark.index] + replacement + text[node.end_mark.index :]


def _read_class_lists(location: DatasetLocation) -> dict[Path, list[str]]:
    """Read one class list of each directory that has any, including the YAML files of merged exports."""
    directory_index = location.directory_index
    class_lists = {}
    for path in find_class_lists(directory_index, location.directory):
        with wrap_read_errors(f"the class list {path}"):
            class_lists[path] = [line.strip() for line in read_text(path).strip().splitlines()]
    for path in directory_index.list_files(location.directory, *YAML_SUFFIXES):
        if path.parent != location.directory and YAML_MARK.search(directory_index.read_head(path)):
            with suppress(UsageError), wrap_read_errors(str(path)):  # It may be a training run's configuration.
                class_lists[path] = _get_class_names({"names": _load_yaml(path)["names"]}, [])
    first_paths = {path.parent: path for path, names in reversed(class_lists.items()) if names}
    return {path: names for path, names in class_lists.items() if first_paths.get(path.parent) == path}


def _load_yaml(file: Path) -> dict[str, Any]:
    try:  # This loader makes every scalar a string, so the class names "no" and "010" are preserved.
        values = dict(yaml.load(read_text(file), yaml.BaseLoader) or {})
    except yaml.YAMLError as error:
        raise UsageError(" ".join(str(error).split())) from error
    return {key: value for key, value in values.items() if value not in ("", "null", "~", [])}


def _read_yaml(file: Path, listed_names: list[str]) -> Settings:
    values = _load_yaml(file)
    sources = {}
    for key in filter(values.__contains__, SPLIT_KEYS):
        entries = values[key] if isinstance(values[key], list) else [values[key]]
        sources[key] = [entry.replace("\\", "/") for entry in entries]
    geometry = Geometry.POSE if "kpt_shape" in values else TASK_GEOMETRIES.get(str(values.get("task")))
    return Settings(
        file, _get_class_names(values, listed_names), sources, values.get("path", "").replace("\\", "/"), geometry
    )


def _get_class_names(values: dict[str, Any], listed_names: list[str]) -> list[str]:
    if "names" not in values and ("nc" in values or listed_names):
        return listed_names or list(map(str, range(min(int(values["nc"]), MAX_CLASS_COUNT))))
    names = values["names"]
    if isinstance(names, dict):
        names = {int(key): name for key, name in names.items()}
        names = [names.get(label, label) for label in range(min(max(names) + 1, MAX_CLASS_COUNT))]
    if not isinstance(names, list):
        raise UsageError("names must be a list of the classes")
    return list(map(str, names))


def _find_darknet_sources(location: DatasetLocation) -> dict[str, list[str]]:
    """Return the list files that a ``.data`` file names, or else those that are named after a split."""
    directory_index = location.directory_index
    paths = [location.path]
    if location.path.is_dir():
        paths = [location.path / name for name in directory_index.list_directory(location.path).files]
    for path in (path for path in paths if fold_name(path.suffix) == ".data"):
        pairs = re.findall(
            r"^\s*(\w+)\s*=\s*(.*\S)", directory_index.read_head(path).decode("utf-8-sig", "replace"), re.MULTILINE
        )
        if sources := {key: [value.replace("\\", "/")] for key, value in pairs if key in SPLIT_KEYS}:
            return sources
    list_files = [path for path in paths if fold_name(path.suffix) == ".txt" and get_split_role(path.stem)]
    first_lines = {
        path: directory_index.read_head(path).decode(errors="replace").strip().partition("\n")[0] for path in list_files
    }
    return {path.stem: [path.name] for path, line in first_lines.items() if is_image(line.strip())}
