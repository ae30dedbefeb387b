"""FiftyOne's ``Dataset`` and ``DatasetView``. Corrections and findings are written to a clone of the data set."""

import copy
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ...utils.errors import UsageError
from ..formats.document import Box, Entry, Shape, Size, parse_score
from ..masks.encoding import Mask, Region, Runs, round_image_size
from ..objects import get_type_name
from ..records import CLASSIFICATION, DETECTION, EditedBoxes
from ..splits import TEST, TRAIN, TRAINVAL, VAL, find_split_word, get_split_role
from .base import Adapter, Corrections, ExportedFinding, LabelDocument, ObjectDocument, Record, is_crowd
from .box_formats import BoxFormat

FINDINGS_FIELD = "noisy_det_findings"
CONFIDENCE_FIELD = "noisy_det_confidence"
ISSUES_FIELD = "noisy_det_issues"
DEFAULT_LABEL_FIELD = "ground_truth"
BOX_FORMAT = BoxFormat("xywh", is_normalized=True)


class DetectionsDocument(ObjectDocument):
    """Records are the labels' database documents.

    Attributes:
        visible: For a view, its version of each label, by id. A label that it hides is an ignored region.
    """

    unique_fields = ("_id", "area")
    visible: dict[Any, Record] | None = None

    def read_shape(self, record: Record, size: Size) -> Shape:
        shown = record if self.visible is None else self.visible.get(record["_id"], {})
        box = BOX_FORMAT.decode(record["bounding_box"], size)
        mask = _read_mask(record["mask"], box, size) if record.get("mask") else None
        lock_reason = "rotation by an unknown rule" if record.get("rotation") else ""
        return Shape(
            box,
            shown.get("label"),
            is_crowd(record),
            bool(record.get("mask") or record.get("mask_path")),
            str(record["_id"]),
            mask,
            lock_reason if shown else "hidden by the view",
            parse_score(record.get("confidence")),
        )

    def relabel(self, record: Record, key: str) -> None:
        record["label"] = key

    def move(self, entry: Entry, record: Record, box: Box, size: Size) -> None:
        has_mask = bool(record.get("mask"))
        if has_mask:  # A mask is stretched to its box, so it must be cropped again to stay on the same pixels.
            mask = self.read_shape(record, size).mask
            _set_mask(record, mask.decode_region(size), box)  # type: ignore[union-attr]
        if record.get("area") is not None and not has_mask:
            record["area"] = (box[2] - box[0]) * (box[3] - box[1])
        record["bounding_box"] = BOX_FORMAT.encode(box, size)

    def add(self, entry: Entry, box: Box, key: str, size: Size) -> None:
        record = {"_cls": "Detection", "label": key, "bounding_box": BOX_FORMAT.encode(box, size)}
        entry.records.append(record)  # type: ignore[attr-defined]

    def redraw(self, entry: Entry, record: Record, region: Region, box: Box, size: Size) -> None:
        record["bounding_box"] = BOX_FORMAT.encode(region.box, size)
        if record.get("area") is not None:
            record["area"] = region.area
        _set_mask(record, region, region.box)

    def draw(self, entry: Entry, region: Region, key: str, size: Size, template: Mask) -> None:
        self.add(entry, region.box, key, size)
        _set_mask(entry.records[-1], region, region.box)


class FiftyOneAdapter(Adapter):
    """Splits are the sample tags that name one, such as ``train`` and ``validation``."""

    name = "fiftyone"
    title = "FiftyOne data set"
    options = ("label_field",)

    def __init__(self, original: Any, label_field: str | None = None) -> None:
        self._root = original._root_dataset
        if self._root.media_type != "image" or original._dataset is not self._root:
            raise UsageError(
                f"noisy-det reads FiftyOne collections with one image for each sample. This {get_type_name(original)} "
                f"is not one, and its data set has the media type {self._root.media_type}."
            )
        self._label_field, task = _select_label_field(original, label_field)
        super().__init__(original, task)

    def read(self) -> None:
        import fiftyone as fo

        collection = self.original
        scalar_types = [fo.StringField, fo.IntField, fo.BooleanField]
        names = ["id", "tags", *collection.get_field_schema(ftype=scalar_types)]
        samples = [dict(zip(names, values, strict=True)) for values in zip(*collection.values(names), strict=True)]
        self._ids = [sample["id"] for sample in samples]
        self._stored_labels = self._read_labels(self._root)
        shown_labels = self._stored_labels if collection is self._root else self._read_labels(collection)
        labels = self._stored_labels if self.task == DETECTION else shown_labels
        entries = [self._create_entry(sample, labels[sample["id"]]) for sample in samples]
        classes = {name: name for name in collection.get_classes(self._label_field) or ()}
        document = (DetectionsDocument if self.task == DETECTION else LabelDocument)(self.title, entries, classes)
        if isinstance(document, DetectionsDocument) and collection is not self._root:
            groups = filter(None, shown_labels.values())
            document.visible = {record["_id"]: record for group in groups for record in group.get("detections") or ()}
        self.add_entries(document, (Path(sample["filepath"]) for sample in samples))

    def export(self, corrections: Corrections) -> Any:
        current_labels = self._read_labels(self._root)
        for sample_id in (self._ids[index] for index in corrections.edits):
            if sample_id not in current_labels or current_labels[sample_id] != self._stored_labels[sample_id]:
                raise UsageError(
                    f"The field {self._label_field} of the sample {sample_id} has changed since it was read. "
                    "Audit the data set again."
                )
        clone = self._root.clone()
        labels = {self._ids[index]: self._build_label(index, edit) for index, edit in corrections.edits.items()}
        _set_values(clone, self._label_field, labels)
        self._write_findings(clone, corrections)
        if corrections.removed:
            clone.delete_samples([self._ids[index] for index in corrections.removed])
        if self.original is self._root:
            return clone
        view = clone.view()
        for stage in self.original._stages:
            view = view.add_stage(copy.deepcopy(stage))
        return view

    def _read_labels(self, collection: Any) -> dict[str, Record | None]:
        """Return the database document of each sample's label field. Parsing them as labels is many times slower."""
        return dict(zip(*collection.values(["id", self._label_field], _raw=True), strict=True))

    def _create_entry(self, sample: Record, label: Record | None) -> Entry:
        label = label or {}
        records = (label.get("detections") or []) if self.task == DETECTION else [{"label": None} | label]
        return Entry(Path(sample["filepath"]).name, (), records, sample, _select_split(sample["tags"] or ()))

    def _build_label(self, index: int, edit: EditedBoxes) -> Any:
        import fiftyone as fo

        stored = self._stored_labels[self._ids[index]] or {}
        records = self.build_records(index, edit)
        if self.task == DETECTION:
            return fo.Detections.from_dict(stored | {"detections": records})
        return fo.Classification.from_dict(stored | {"label": records[0]["label"]})

    def _write_findings(self, clone: Any, corrections: Corrections) -> None:
        import fiftyone as fo

        container = fo.Detections if self.task == DETECTION else fo.Classifications
        if outdated := list(filter(clone.has_sample_field, (FINDINGS_FIELD, CONFIDENCE_FIELD, ISSUES_FIELD))):
            clone.delete_sample_fields(outdated)
        clone.add_sample_field(FINDINGS_FIELD, fo.EmbeddedDocumentField, embedded_doc_type=container)
        clone.add_sample_field(CONFIDENCE_FIELD, fo.FloatField)
        clone.add_sample_field(ISSUES_FIELD, fo.ListField, subfield=fo.StringField)
        labels = defaultdict(list)
        for finding in corrections.findings:
            labels[self._ids[finding.image]].append(self._create_finding_label(finding))
        list_field = container.__name__.lower()
        findings = {sample_id: container(**{list_field: group}) for sample_id, group in labels.items()}
        confidences = {sample_id: max(label.confidence for label in group) for sample_id, group in labels.items()}
        _set_values(clone, FINDINGS_FIELD, findings, dynamic=True)  # The App filters only by declared attributes.
        _set_values(clone, CONFIDENCE_FIELD, confidences)
        _set_values(clone, ISSUES_FIELD, {self._ids[index]: kinds for index, kinds in corrections.image_issues.items()})

    def _create_finding_label(self, finding: ExportedFinding) -> Any:
        import fiftyone as fo

        names = ("label", "confidence", "kind", "given_label", "applied", "decision")
        attributes = {name: getattr(finding, name) for name in names} | {"given_id": finding.annotation or None}
        if self.task == CLASSIFICATION:
            return fo.Classification(**attributes)
        return fo.Detection(bounding_box=BOX_FORMAT.encode(finding.box, self.images[finding.image].size), **attributes)


def _select_label_field(collection: Any, given: str | None) -> tuple[str, str]:
    """Return the name of the field to audit, and its task."""
    import fiftyone as fo

    tasks = {
        name: task
        for label_type, task in ((fo.Detections, DETECTION), (fo.Classification, CLASSIFICATION))
        for name in collection.get_field_schema(embedded_doc_type=label_type)
        if name != FINDINGS_FIELD
    }
    if not tasks:
        raise UsageError("The FiftyOne data set has no field of the type Detections or Classification.")
    name = given or (next(iter(tasks)) if len(tasks) == 1 else DEFAULT_LABEL_FIELD)
    if name not in tasks:
        problem = f"'{given}' is no Detections or Classification field" if given else "Several fields have labels"
        raise UsageError(f"{problem}. Call noisy_det.load with label_field set to one of: {', '.join(tasks)}.")
    return name, tasks[name]


def _select_split(tags: Sequence[str]) -> str:
    """A sample with the tags of several splits is held out. A tag such as ``eval_error`` names no split."""
    by_role = {get_split_role(tag): tag for tag in tags if find_split_word([tag]) == tag}
    return next((by_role[role] for role in (TEST, VAL, TRAIN, TRAINVAL) if role in by_role), "")


def _set_values(dataset: Any, field: str, values: dict[str, Any], **options: Any) -> None:
    if values:
        dataset.set_values(field, values, key_field="id", **options)


def _read_mask(content: bytes, box: Box, size: Size) -> Runs:
    from fiftyone.core.utils import deserialize_numpy_array

    left, top, right, bottom = map(round, box)
    image = Image.fromarray(deserialize_numpy_array(content) > 0)
    resized = image.resize((max(right - left, 1), max(bottom - top, 1)), Image.Resampling.NEAREST)
    region = Region(np.asarray(resized), left, top).crop_to((0, 0, *size))
    return Runs(region.compute_run_lengths(size), *round_image_size(size))


def _set_mask(record: Record, region: Region, box: Box) -> None:
    from fiftyone.core.utils import serialize_numpy_array

    record["mask"] = serialize_numpy_array(region.read_window(list(map(round, box))))
