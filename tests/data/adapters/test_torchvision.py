import copy
import json
import subprocess
import sys

import pandas as pd
import pytest
import torch
from layouts import read_tree, write_text
from library_fixtures import (
    CORRECTED,
    GIVEN,
    HEIGHT,
    WIDTH,
    create_audit,
    create_box_audit,
    export_without_images,
    list_objects,
    write_images,
)
from reviews import CLASSES, build_class_directories, build_yolo_dataset
from torchvision import datasets

from noisy_det import check, load
from noisy_det.audit.findings import Finding
from noisy_det.utils.errors import UsageError


@pytest.fixture
def coco(tmp_path):
    pytest.importorskip("pycocotools")
    write_images(tmp_path / "images")
    rows = [(index, label, box) for index, objects in enumerate(GIVEN) for label, box in objects]
    content = dict(
        info=dict(note="kept"),
        images=[dict(id=index + 7, file_name=f"{index}.png", width=WIDTH, height=HEIGHT) for index in range(4)],
        categories=[dict(id=label + 5, name=name) for label, name in enumerate(CLASSES)],
        annotations=[
            dict(id=row + 1, image_id=index + 7, category_id=label + 5, bbox=[x, y, u - x, v - y], worker="Ann")
            for row, (index, label, (x, y, u, v)) in enumerate(rows)
        ],
    )
    path = write_text(tmp_path / "coco.json", json.dumps(content))
    return datasets.CocoDetection(tmp_path / "images", path, transform=lambda image: image.size)


@pytest.fixture
def voc(tmp_path):
    year = tmp_path / "input/VOCdevkit/VOC2012"
    write_images(year / "JPEGImages")
    for index, objects in enumerate(GIVEN):
        (year / f"JPEGImages/{index}.png").rename(year / f"JPEGImages/{index}.jpg")
        elements = "".join(
            f"<object><name>{CLASSES[label]}</name><pose>Left</pose><bndbox><xmin>{x + 1}</xmin><ymin>{y + 1}</ymin>"
            f"<xmax>{u + 1}</xmax><ymax>{v + 1}</ymax></bndbox></object>"
            for label, (x, y, u, v) in objects
        )
        write_text(year / f"Annotations/{index}.xml", f"<annotation><owner>Ann</owner>{elements}</annotation>")
    write_text(year / "ImageSets/Main/train.txt", "0\n1\n2\n3\n")
    return datasets.VOCDetection(tmp_path / "input")


def test_image_folder_relabels_copy(tmp_path):
    original = datasets.ImageFolder(build_class_directories(tmp_path), transform=lambda image: image.size)
    samples = list(original.samples)
    dataset = load(original)
    assert create_audit(dataset).export_dataset().samples == samples
    corrected = create_audit(dataset, [Finding("wrong class", 1, 0, 0.9, (0, 0, 1, 1), 3, True)]).export_dataset()
    assert type(corrected) is datasets.ImageFolder
    assert corrected[1] == ((WIDTH, HEIGHT), 3)
    assert corrected.targets == [0, 3, 1, 1, 2, 2, 3, 3]
    assert original.samples == samples
    assert export_without_images(dataset, {0}).imgs == samples[1:]


def test_image_folder_rejects_output_inside_root(tmp_path):
    audit = create_audit(load(datasets.ImageFolder(build_class_directories(tmp_path))))
    with pytest.raises(UsageError, match="part of the data set"):
        audit.write(tmp_path / "audit")


def test_coco_detection_round_trip(coco):
    content = copy.deepcopy(coco.coco.dataset)
    dataset = load(coco)
    assert create_audit(dataset).export_dataset().coco.dataset == content
    corrected = create_box_audit(dataset).export_dataset()
    assert list_objects(corrected) == CORRECTED
    assert corrected[0] == ((WIDTH, HEIGHT), [content["annotations"][0] | dict(category_id=5)])
    assert corrected.coco.dataset["info"] == content["info"]
    assert coco.coco.dataset == content
    assert list_objects(coco) == GIVEN


def test_coco_detection_reads_only_its_ids(coco):
    coco.ids = [10, 9, 7]
    assert list_objects(coco) == [GIVEN[3], GIVEN[2], GIVEN[0]]
    assert export_without_images(load(coco), {1}).ids == [10, 7]


def test_voc_detection_writes_only_changed_files(voc, tmp_path):
    tree = read_tree(tmp_path / "input")
    audit = create_box_audit(load(voc))
    with pytest.raises(UsageError, match="output_directory"):
        audit.export_dataset()
    corrected = audit.export_dataset(tmp_path / "changed")
    assert list_objects(corrected) == CORRECTED
    assert corrected[0][1]["annotation"]["object"][0]["pose"] == "Left"
    assert sorted(read_tree(tmp_path / "changed")) == ["0.xml", "1.xml", "2.xml"]
    assert corrected[3][1] == voc[3][1]
    assert read_tree(tmp_path / "input") == tree
    assert list_objects(voc) == GIVEN


def test_voc_detection_keeps_image_with_malformed_file(voc, tmp_path):
    write_text(tmp_path / "input/VOCdevkit/VOC2012/Annotations/0.xml", "<annotation>")
    assert "0.xml" in check(voc).to_dict()["defects"][0]["where"]
    corrected = export_without_images(load(voc), {0}, output_directory=tmp_path / "changed")
    assert corrected.images == [voc.images[index] for index in (0, 2, 3)]


@pytest.mark.parametrize(
    ("create_object", "message"),
    [
        (lambda coco: datasets.FakeData(), "type torchvision.FakeData"),
        (lambda coco: [coco], "type list"),
        (lambda coco: None, "type NoneType"),
        (lambda coco: pd.DataFrame(), "pandas.DataFrame.*from_pandas"),
        (lambda coco: torch.utils.data.Subset(coco, [0]), "torch.Subset"),
        (datasets.wrap_dataset_for_transforms_v2, "WrappedCocoDetection"),
    ],
)
def test_load_rejects_other_types(coco, create_object, message):
    with pytest.raises(UsageError, match=message):
        load(create_object(coco))


def test_load_rejects_inapplicable_keywords(coco, tmp_path):
    for source in (coco, tmp_path):
        with pytest.raises(UsageError, match="keyword box_format"):
            load(source, box_format="xyxy")


def test_export_rejects_dataset_from_files(tmp_path):
    with pytest.raises(UsageError, match="use write"):
        create_audit(load(build_yolo_dataset(tmp_path))).export_dataset()


def test_adapters_import_no_library():
    program = (
        "import sys; sys.argv[0] = 'noisy-det'; import noisy_det.data.results.predictions;"
        "assert not {'datasets', 'fiftyone', 'supervision', 'torchvision', 'ultralytics'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
