"""Round trips through other libraries' data sets: their correctness on real data, and their CPU time on a large set.

Run it in the environment of `make test-libraries`. FiftyOne needs a database, which FIFTYONE_DATABASE_URI may name.
"""

import argparse
import csv
import json
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import record
from speed_files import generate_dataset

from noisy_det.audit.audit import Audit
from noisy_det.audit.findings import WRONG_CLASS, Finding
from noisy_det.data import Dataset, load
from noisy_det.data.adapters.fiftyone import CONFIDENCE_FIELD, FINDINGS_FIELD, ISSUES_FIELD
from noisy_det.data.results.estimates import Estimates

RESULT_NAME = "speed_adapters"
CLASS_COUNT = 80
BOXES_PER_IMAGE = 7.5
EDITED_IMAGE_INTERVAL = 10


class Inputs(NamedTuple):
    """A data set in each of the layouts that the libraries read."""

    coco_file: Path
    coco_images: Path
    voc_root: Path
    class_directories: Path


def load_huggingface_objects(inputs: Inputs) -> Any:
    """Embed the VOC set's images, with boxes as x, y, width and height."""
    import datasets

    dataset = load(inputs.voc_root / "VOCdevkit/VOC2007")
    objects = [
        {"bbox": [[x1, y1, x2 - x1, y2 - y1] for x1, y1, x2, y2 in image.boxes.tolist()], "category": image.labels}
        for image in dataset.images
    ]
    fields = {"bbox": datasets.List(datasets.Value("float32")), "category": datasets.ClassLabel(names=dataset.classes)}
    feature = {name: datasets.List(field) for name, field in fields.items()}
    return _build_huggingface_table(dataset, "objects", objects, feature)


def load_huggingface_labels(inputs: Inputs) -> Any:
    import datasets

    dataset = load(inputs.class_directories)
    labels = [int(image.labels[0]) for image in dataset.images]
    return _build_huggingface_table(dataset, "label", labels, datasets.ClassLabel(names=dataset.classes))


def _build_huggingface_table(dataset: Dataset, name: str, values: list[Any], feature: Any) -> Any:
    import datasets

    images = [{"bytes": image.file.read_bytes(), "path": image.file.name} for image in dataset.images]
    features = datasets.Features({"image": datasets.Image(), name: feature})
    return datasets.Dataset.from_dict({"image": images, name: values}, features)


def load_image_folder(inputs: Inputs) -> Any:
    from torchvision.datasets import ImageFolder

    return ImageFolder(inputs.class_directories)


def load_coco_detection(inputs: Inputs) -> Any:
    from torchvision.datasets import CocoDetection

    return CocoDetection(inputs.coco_images, str(inputs.coco_file))


def load_voc_detection(inputs: Inputs) -> Any:
    from torchvision.datasets import VOCDetection

    return VOCDetection(inputs.voc_root, "2007", "train")


def load_supervision(inputs: Inputs) -> Any:
    import supervision as sv

    return sv.DetectionDataset.from_coco(str(inputs.coco_images), str(inputs.coco_file))


def load_fiftyone(inputs: Inputs) -> Any:
    import fiftyone as fo

    paths = {"data_path": str(inputs.coco_images), "labels_path": str(inputs.coco_file)}
    return fo.Dataset.from_dir(dataset_type=fo.types.COCODetectionDataset, label_types="detections", **paths)


def read_fiftyone_content(dataset: Any) -> Any:
    excluded = FINDINGS_FIELD, CONFIDENCE_FIELD, ISSUES_FIELD, "created_at", "last_modified_at"
    names = [name for name in dataset.get_field_schema() if name not in excluded]
    return dataset.values(names, _raw=True)


# For each type: how to load it, and its content in a form that can be compared.
LIBRARIES: dict[str, tuple[Callable[[Inputs], Any], Callable[[Any], Any]]] = {
    "Hugging Face, objects": (load_huggingface_objects, lambda table: (table.features, table.to_dict())),
    "Hugging Face, labels": (load_huggingface_labels, lambda table: (table.features, table.to_dict())),
    "ImageFolder": (load_image_folder, lambda dataset: dataset.samples),
    "CocoDetection": (load_coco_detection, lambda dataset: (dataset.ids, dataset.coco.dataset)),
    "VOCDetection": (load_voc_detection, lambda dataset: (dataset.images, dataset.targets)),
    "supervision": (load_supervision, lambda dataset: dataset),
    "FiftyOne": (load_fiftyone, read_fiftyone_content),
}


def prepare_real_inputs(data: Path, directory: Path) -> Inputs:
    with (data / "cifar10n/aggregate.csv").open() as file:
        _link_class_directories(directory, {data / "cifar10n" / path: label for path, label in [*csv.reader(file)][1:]})
    coco = data / "coco-100"
    return Inputs(coco / "annotations/instances_train2017.json", coco / "train2017", data, directory)


def generate_inputs(directory: Path, image_count: int) -> Inputs:
    generate_dataset(directory, image_count, round(BOXES_PER_IMAGE * image_count), CLASS_COUNT)
    elements = defaultdict(list)
    for annotation in json.loads((directory / "given.json").read_text())["annotations"]:
        x, y, width, height = annotation["bbox"]
        corners = {"xmin": x, "ymin": y, "xmax": x + width, "ymax": y + height}
        box = "".join(f"<{tag}>{int(value) + 1}</{tag}>" for tag, value in corners.items())
        name = f"<name>class {annotation['category_id']}</name>"
        elements[annotation["image_id"]].append(f"<object>{name}<bndbox>{box}</bndbox></object>")
    year = directory / "VOCdevkit/VOC2007"
    for name in ("Annotations", "ImageSets/Main"):
        (year / name).mkdir(parents=True)
    (year / "JPEGImages").symlink_to(directory / "images")
    (year / "ImageSets/Main/train.txt").write_text("".join(f"{index}\n" for index in elements))
    size = "<size><width>640</width><height>480</height></size>"
    for index, objects in elements.items():
        (year / f"Annotations/{index}.xml").write_text(f"<annotation>{size}{''.join(objects)}</annotation>")
    labels = {directory / f"images/{index}.jpg": f"class {index % CLASS_COUNT}" for index in elements}
    _link_class_directories(directory / "classes", labels)
    return Inputs(directory / "given.json", directory / "images", directory, directory / "classes")


def _link_class_directories(root: Path, labels: dict[Path, str]) -> None:
    for file, label in labels.items():
        (root / label).mkdir(parents=True, exist_ok=True)
        (root / label / file.name).symlink_to(file)


def export_dataset(dataset: Dataset, findings: list[Finding], directory: Path) -> Any:
    audit = Audit(dataset, Estimates.unjudged(dataset.images), findings)
    return audit.export_dataset(tempfile.mkdtemp(dir=directory))


def check_round_trip(name: str, inputs: Inputs, directory: Path) -> dict[str, Any]:
    load_original, read_content = LIBRARIES[name]
    original = load_original(inputs)
    dataset = load(original, "all")
    exported = export_dataset(dataset, [], directory)
    is_unchanged = type(exported) is type(original) and read_content(exported) == read_content(original)
    return {"real_set": repr(dataset), "is_unchanged": bool(is_unchanged)}


def measure_round_trip(name: str, inputs: Inputs, directory: Path) -> dict[str, Any]:
    """Time ``load``, and an export in which one annotation of every tenth image has another class."""
    original = LIBRARIES[name][0](inputs)
    start = time.process_time()
    dataset = load(original, "all")
    load_seconds = time.process_time() - start
    findings = [
        Finding(WRONG_CLASS, index, 0, 1, image.boxes[0].tolist(), int(image.labels[0] == 0), True)
        for index, image in list(enumerate(dataset.images))[::EDITED_IMAGE_INTERVAL]
    ]
    start = time.process_time()
    exported = export_dataset(dataset, findings, directory)
    export_seconds = time.process_time() - start
    reloaded = load(exported, "all")
    pairs = zip(dataset.images, reloaded.images, strict=True)
    if (count := sum(np.count_nonzero(old.labels != new.labels) for old, new in pairs)) != len(findings):
        raise RuntimeError(f"{name}: {count} labels changed, expected {len(findings)}.")
    return {"large_set": repr(dataset), "load_seconds": load_seconds, "export_seconds": export_seconds}


def publish_table() -> None:
    rows = [["Type", "Real set", "Returned unchanged", "`load`", "`export_dataset`"]]
    for name, result in (record.load(RESULT_NAME) or {}).items():
        times = (f"{result[key]:.1f} s" for key in ("load_seconds", "export_seconds"))
        rows.append([name, result["real_set"], "yes" if result["is_unchanged"] else "no", *times])
    record.publish(RESULT_NAME, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory with VOCdevkit, coco-100 and cifar10n")
    parser.add_argument("--image-count", type=int, default=20_000, help="the size of the generated set")
    parser.add_argument("--types", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    arguments = parser.parse_args()
    os.environ.update(FIFTYONE_DO_NOT_TRACK="true", HF_HUB_DISABLE_TELEMETRY="1", HF_DATASETS_OFFLINE="1")
    record.compute_code_digest()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        real_inputs = prepare_real_inputs(arguments.data.resolve(), directory / "real")
        large_inputs = generate_inputs(directory, arguments.image_count)
        for name in arguments.types:
            result = check_round_trip(name, real_inputs, directory) | measure_round_trip(name, large_inputs, directory)
            record.update(RESULT_NAME, name, result)
    publish_table()


if __name__ == "__main__":
    main()
