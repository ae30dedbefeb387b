"""torchvision's data sets. A corrected one is a shallow copy, so it keeps its subclass, transforms and loader."""

import copy
import io
import json
import os
from contextlib import redirect_stdout
from functools import cached_property
from pathlib import Path
from typing import Any

from ...utils.errors import UsageError, wrap_read_errors
from ...utils.output import stage_output
from ..formats.coco import CocoDocument, normalize_id
from ..formats.document import Entry
from ..formats.reader import Reader
from ..formats.voc import VocDocument
from ..io.directory_index import make_absolute
from ..records import CLASSIFICATION, DETECTION
from .base import Adapter, Corrections, LabelDocument


class ImageFolderAdapter(Adapter):
    name = "torchvision"
    title = "torchvision ImageFolder"

    def __init__(self, original: Any) -> None:
        super().__init__(original, CLASSIFICATION)

    def read(self) -> None:
        self._samples = list(self.original.samples)
        files = [make_absolute(path) for path, _ in self._samples]
        pairs = zip(files, self._samples, strict=True)
        entries = [Entry(file.name, (), [{"label": int(target)}]) for file, (_, target) in pairs]
        classes = {target: name for name, target in self.original.class_to_idx.items()}
        self.add_entries(LabelDocument(self.title, entries, classes), files)

    def export(self, corrections: Corrections) -> Any:
        samples = list(self._samples)
        for index, edit in corrections.edits.items():
            samples[index] = samples[index][0], self.keys[edit.labels[0]]
        corrected = copy.copy(self.original)
        corrected.samples = [sample for index, sample in enumerate(samples) if index not in corrections.removed]
        corrected.imgs = corrected.samples
        corrected.targets = [target for _, target in corrected.samples]
        return corrected

    @cached_property
    def image_directories(self) -> list[Path]:
        """A directory that is created under ``root`` would become a class."""
        return [make_absolute(self.original.root)]


class CocoDetectionAdapter(Adapter):
    name = "torchvision"
    title = "torchvision CocoDetection"
    document = CocoDocument
    upright = False

    def __init__(self, original: Any) -> None:
        super().__init__(original, DETECTION)

    def read(self) -> None:
        self._ids = list(self.original.ids)
        with wrap_read_errors(f"the {self.title}"):
            content = json.dumps(self.original.coco.dataset, default=_convert_to_json).encode()
            self._document = CocoDocument(Path(self.title), content)
            self.declare_document(self._document)
            entries = self._document.entries
            positions = {normalize_id(entry.node["id"]): position for position, entry in enumerate(entries)}
            root = make_absolute(self.original.root)
            for position in (positions[normalize_id(image_id)] for image_id in self._ids):
                self.add(self._document, position, root / entries[position].name)

    def export(self, corrections: Corrections) -> Any:
        patch: Any = Reader.patch(self, corrections.edits, corrections.removed)
        corrected = copy.copy(self.original)
        corrected.coco = copy.copy(self.original.coco)
        corrected.coco.dataset = json.loads(patch.get(self._document.path, self._document.content))
        with redirect_stdout(io.StringIO()):
            corrected.coco.createIndex()
        corrected.ids = [image_id for image_id in self._ids if image_id in corrected.coco.imgs]
        return corrected


class VocDetectionAdapter(Adapter):
    name = "torchvision"
    title = "torchvision VOCDetection"
    document = VocDocument
    has_file_per_image = True
    upright = False
    inclusive = True

    def __init__(self, original: Any) -> None:
        super().__init__(original, DETECTION)

    def read(self) -> None:
        self._pairs = list(zip(self.original.images, self.original.targets, strict=True))
        self._positions: list[int] = []  # An image whose XML file cannot be read has no index.
        for position, (image, target) in enumerate(self._pairs):
            if document := self.open(make_absolute(target)):
                self.add(document, 0, make_absolute(image))
                self._positions.append(position)

    def export(self, corrections: Corrections) -> Any:
        new_paths = self._write_changed_files(corrections)
        removed = {self._positions[index] for index in corrections.removed}
        pairs = [pair for position, pair in enumerate(self._pairs) if position not in removed]
        corrected = copy.copy(self.original)
        corrected.images = [image for image, _ in pairs]
        corrected.targets = [new_paths.get(make_absolute(target), target) for _, target in pairs]
        return corrected

    def _write_changed_files(self, corrections: Corrections) -> dict[Path, str]:
        """Return the new path of each XML file that changes."""
        if corrections.output_directory is None:
            raise UsageError(
                "A VOCDetection reads its annotations from files. Pass output_directory, a new directory for the "
                "changed ones."
            )
        patch = Reader.patch(self, corrections.edits, corrections.removed)
        contents = {path: content for path, content in patch.items() if isinstance(content, bytes)}
        if not contents:
            return {}
        root = os.path.commonpath([path.parent for path in contents])
        with stage_output(corrections.output_directory) as directory:
            for path, content in contents.items():
                staged_path = directory / path.relative_to(root)
                staged_path.parent.mkdir(parents=True, exist_ok=True)
                staged_path.write_bytes(content)
        return {path: str(make_absolute(corrections.output_directory) / path.relative_to(root)) for path in contents}


def _convert_to_json(value: Any) -> Any:
    """Scripts leave NumPy values in a ``COCO`` object, and pycocotools leaves bytes."""
    return value.decode() if isinstance(value, bytes) else value.tolist()
