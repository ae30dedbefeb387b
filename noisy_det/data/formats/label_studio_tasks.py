"""The tasks of a Label Studio export: their images, their selected annotation and their image-level choices."""

import copy
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from ..io.images import is_image
from ..io.locate import UPLOAD_PREFIX
from ..text.json_text import dump_in_original_style, omit_keys, remove_by_identity
from ..validation.defects import BAD_ROW, REPEATED_IMAGE
from .document import (
    SEVERAL_ANNOTATIONS_NOTE,
    UNIT_BOX,
    Document,
    Entry,
    Shape,
    Size,
    parse_class_name,
    parse_score,
    replace_file_name,
)
from .fields import ANNOTATOR, Fields, flatten_json, format_value, omit_blank_values

Record = dict[str, Any]
CHOICE_FIELDS = ("choices", "taxonomy")
TAXONOMY_SEPARATOR = " / "
ANNOTATION_FIELDS = ("created_at", "updated_at", "updated_by", "lead_time", "ground_truth")


class Target(NamedTuple):
    """The image that a result belongs to: the name of its ``Image`` tag, and its index if the tag shows a list."""

    to_name: str
    item_index: int | None = None


class TaskImage(NamedTuple):
    """The ``node`` of an entry. ``results`` are those of the task's selected annotation, for all of its images."""

    task: Record
    results: list[Record]
    target: Target


class TaskDocument(Document):
    """Reads the tasks and finds their images. A subclass defines the records."""

    def parse(self) -> list[Entry]:
        self._json = json.loads(self.content)
        self._tasks = self._json if isinstance(self._json, list) else [self._json]
        self._dropped_ids = set[int]()
        # A task without an annotation does not show that its image has no objects.
        annotations = [(task, submitted) for task in self._tasks if (submitted := _list_submitted(task))]
        selected = [_select_annotation(submitted) for _, submitted in annotations]
        relevant = [list(filter(self._is_relevant, annotation.get("result") or [])) for annotation in selected]
        results = list(itertools.chain.from_iterable(relevant))
        self._to_names = list(dict.fromkeys(result.get("to_name", "image") for result in results)) or ["image"]
        self._prepare(results)
        self.has_several_annotations = any(len(submitted) > 1 for _, submitted in annotations)
        if disputed_count := sum(_is_disputed(submitted) for _, submitted in annotations):
            self.notes.append(SEVERAL_ANNOTATIONS_NOTE.format(disputed_count))
        return [
            entry
            for (task, submitted), task_results in zip(annotations, relevant, strict=True)
            for entry in self._iterate_entries(task, submitted, task_results)
        ]

    def get_image_fields(self, entry: Entry) -> Fields:
        task = entry.node.task
        annotation = _select_annotation(_list_submitted(task))
        annotation_fields = {ANNOTATOR: get_annotator(annotation)} | {
            name: annotation.get(name) for name in ANNOTATION_FIELDS
        }
        task_fields = flatten_json(task.get("meta")) | flatten_json(task.get("data"))
        return omit_blank_values({"project": task.get("project")}) | task_fields | omit_blank_values(annotation_fields)

    def drop(self, entry: Entry) -> None:
        if not entry.is_file_required:
            self._dropped_ids.add(id(entry.node.task))
        for record in entry.records if entry.is_file_required else ():
            self.delete(entry, record)

    def append_image(self, example: Entry, file_name: str, size: Size, key: str | None) -> None:
        """The image gets a new task, or its own if it has one that nobody has annotated."""
        if example.is_file_required:
            raise NotImplementedError
        results = [] if key is None else [omit_keys(copy.deepcopy(example.records[0]), "id")]
        for result in results:
            self.relabel(result, key)
        annotations = [{"result": results}]
        if task := self._unannotated_tasks.get(file_name):
            task |= _replace_annotations(task, annotations)
            return
        data = {
            field: replace_file_name(value, file_name)
            for field, value in example.node.task["data"].items()
            if _parse_image_names(value) == {None: example.name}
        }
        self._tasks.append({"data": data, "annotations": annotations})

    def separate_annotations(self) -> None:
        self._tasks[:] = [
            _replace_annotations(task, [annotation]) for task in self._tasks for annotation in _list_submitted(task)
        ]

    def keep_one_annotation(self) -> None:
        for task in self._tasks:
            if len(submitted := _list_submitted(task)) > 1:
                task |= _replace_annotations(task, [_select_annotation(submitted)])

    def dump(self) -> bytes:
        remove_by_identity(self._tasks, self._dropped_ids)
        return dump_in_original_style(self._json if len(self._tasks) == 1 else self._tasks, self.content)

    @cached_property
    def _unannotated_tasks(self) -> dict[str, Record]:
        """Index them by their image's file name, without the prefix of an upload."""
        return {
            UPLOAD_PREFIX.sub("", PurePosixPath(name).name): task
            for task in self._tasks
            if not _list_submitted(task)
            for value in (task.get("data") or {}).values()
            for name in _parse_image_names(value).values()
        }

    def _is_relevant(self, result: Record) -> bool:
        raise NotImplementedError

    def _prepare(self, results: Sequence[Record]) -> None:
        """Inspect the relevant results of all tasks before any record is built."""

    def _list_records(self, results: Sequence[Record]) -> list[Any]:
        raise NotImplementedError

    def _iterate_entries(self, task: Record, submitted: Sequence[Record], relevant: list[Record]) -> Iterator[Entry]:
        annotation = _select_annotation(submitted)
        images, is_ambiguous = self._find_images(task)
        if not images:
            return
        is_disputed = _is_disputed(submitted)
        results = annotation.setdefault("result", [])
        results_by_target: dict[Target, list[Record]] = defaultdict(list)
        if len(images) == 1:
            results_by_target[next(iter(images))] = relevant
        else:
            for result in relevant:
                results_by_target[Target(result.get("to_name", "image"), result.get("item_index"))].append(result)
        if unknown := results_by_target.keys() - images.keys():
            to_names = ", ".join(sorted({target.to_name for target in unknown}))
            self.problems.append((BAD_ROW, f"task {task.get('id')} has results for no single image of {to_names}"))
        for target, name in images.items():
            if is_disputed:
                message = f"{name} has {len(submitted)} annotations, and none is ground truth"
                self.problems.append((REPEATED_IMAGE, message))
            sizes = (
                (result.get("original_width"), result.get("original_height")) for result in results_by_target[target]
            )
            yield Entry(
                name,
                next(filter(all, sizes), (0, 0)),
                self._list_records(results_by_target[target]),
                TaskImage(task, results, target),
                locked=is_disputed or is_ambiguous or bool(unknown),
                is_file_required=len(images) > 1,
            )

    def _find_images(self, task: Record) -> tuple[dict[Target, str], bool]:
        """Return the image of each target, and whether that is ambiguous.

        An export does not record which data field an ``Image`` tag shows, so they are matched by name.
        """
        fields = {key: names for key, value in (task.get("data") or {}).items() if (names := _parse_image_names(value))}
        has_one_tag = len(self._to_names) == 1
        is_matched = set(self._to_names) <= fields.keys()
        is_ambiguous = not (is_matched or len(fields) == 1 or (has_one_tag and "image" in fields))
        if is_ambiguous:
            mismatch = f"has the images {', '.join(fields)} for the to_name values {', '.join(self._to_names)}"
            problem = f"{mismatch}. Rename its data fields to match" if fields else "names no image"
            self.problems.append((BAD_ROW, f"task {task.get('id')} {problem}"))
        if is_matched:
            images = {to_name: fields[to_name] for to_name in self._to_names}
        elif fields and (has_one_tag or not is_ambiguous):
            images = {self._to_names[0]: fields.get("image") or next(iter(fields.values()))}
        else:
            images = {}
        return {Target(tag, index): name for tag in images for index, name in images[tag].items()}, is_ambiguous


class LabelStudioChoiceDocument(TaskDocument):
    """Choices or a taxonomy as a classification set. An image's record is the result of the class control."""

    def read_shape(self, record: Record, size: Size) -> Shape:
        names = _list_choices(record)
        lock_reason = "several labels" if len(names) > 1 else "read-only" if record.get("readonly") else ""
        return Shape(
            UNIT_BOX, parse_class_name(names[0]), lock_reason=lock_reason, score=parse_score(record.get("score"))
        )

    def relabel(self, record: Record, key: str) -> None:
        field = next(field for field in CHOICE_FIELDS if field in record["value"])
        is_path = isinstance(record["value"][field][0], list)
        record["value"][field] = [key.split(TAXONOMY_SEPARATOR) if is_path else key]

    def delete(self, entry: Entry, record: Record) -> None:
        remove_by_identity(entry.node.results, {id(record)})

    def _is_relevant(self, result: Record) -> bool:
        return bool(_list_choices(result))

    def _prepare(self, results: Sequence[Record]) -> None:
        """Select for each image tag the control that labels most images, and then the one with most classes."""
        image_counts = Counter((result.get("to_name"), result.get("from_name")) for result in results)
        classes = defaultdict(set)
        for result in results:
            classes[result.get("to_name"), result.get("from_name")].update(_list_choices(result))
        self._class_controls: dict[str | None, str | None] = {}
        for control in sorted(image_counts, key=lambda control: (-image_counts[control], -len(classes[control]))):
            to_name, from_name = control
            if (selected := self._class_controls.setdefault(to_name, from_name)) != from_name:
                self.notes.append(f"The classes are the choices of '{selected}'. Those of '{from_name}' are not read.")

    def _list_records(self, results: Sequence[Record]) -> list[Record]:
        return [result for result in results if self._class_controls[result.get("to_name")] == result.get("from_name")][
            :1
        ]


def get_annotator(annotation: Record) -> str:
    """Return who made an annotation, or the empty string. ``completed_by`` is a user's id, or the user's record."""
    user = annotation.get("completed_by")
    if isinstance(user, dict):
        user = user.get("email") or user.get("username") or user.get("id")
    return format_value(user)


def _list_submitted(task: Record) -> list[Record]:
    annotations = task.get("annotations") or task.get("completions") or []
    return [
        annotation for annotation in annotations if not (annotation.get("was_cancelled") or annotation.get("skipped"))
    ]


def _select_annotation(submitted: Sequence[Record]) -> Record:
    """Return the ground truth, or else the last annotation."""
    return max(reversed(submitted), key=lambda annotation: bool(annotation.get("ground_truth")))


def _is_disputed(submitted: Sequence[Record]) -> bool:
    return len(submitted) > 1 and not _select_annotation(submitted).get("ground_truth")


def _replace_annotations(task: Record, annotations: list[Record]) -> Record:
    counts = {"total_annotations": len(annotations), "cancelled_annotations": 0}
    key = "completions" if task.get("completions") and not task.get("annotations") else "annotations"
    return task | {key: annotations} | {name: count for name, count in counts.items() if name in task}


def _parse_image_names(value: object) -> dict[int | None, str]:
    """Return the image paths in a data field, by their index if it is a list."""
    items = dict[int | None, object](enumerate(value)) if isinstance(value, list) else {None: value}
    paths = {index: _parse_path(item) for index, item in items.items() if isinstance(item, str)}
    return {index: path for index, path in paths.items() if is_image(path)}


def _parse_path(address: str) -> str:
    """Return the path in an upload's address, a local file's ``?d=``, or a URL."""
    if "://" not in address and not address.startswith("/data/"):
        return address
    url = urlsplit(address)
    return parse_qs(url.query).get("d", [unquote(url.path)])[0]


def _list_choices(result: Record) -> list[str]:
    value = result.get("value") or {}
    choices: list[Any] = next((value[field] for field in CHOICE_FIELDS if field in value), [])
    return [TAXONOMY_SEPARATOR.join(choice) if isinstance(choice, list) else choice for choice in choices]
