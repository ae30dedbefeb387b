from pathlib import Path

import numpy as np
import pytest
from layouts import read_tree
from library_fixtures import (
    CORRECTED,
    GIVEN,
    HEIGHT,
    WIDTH,
    create_audit,
    create_box_audit,
    export_with_new_masks,
    export_without_images,
    import_library,
    list_objects,
    write_images,
)
from PIL import Image
from reviews import CLASSES, FREE, RIGHT, TIGHT

from noisy_det import check, find, load, open_audit
from noisy_det.audit.findings import Finding
from noisy_det.data.adapters.box_formats import BoxFormat
from noisy_det.data.results.predictions import load_predictions
from noisy_det.demo.review import PixelPatches
from noisy_det.utils.errors import UsageError

datasets = import_library("datasets")
XYWH = BoxFormat("xywh")


@pytest.fixture
def images(tmp_path):
    return [dict(bytes=Path(file).read_bytes(), path=Path(file).name) for file in write_images(tmp_path / "images")]


def build_detection_set(images, box_format=XYWH, is_columnar=True, box_type="float32"):
    fields = dict(
        id=datasets.Value("int64"),
        area=datasets.Value("int64"),
        bbox=datasets.List(datasets.Value(box_type), length=4),
        category=datasets.ClassLabel(names=CLASSES),
        category_id=datasets.Value("int32"),
        worker=datasets.Value("string"),
    )
    rows = [
        [
            dict(
                id=10 * index + row,
                area=1600,
                bbox=box_format.encode(box, (WIDTH, HEIGHT)),
                category=label,
                category_id=label + 5,
                worker="Ann",
            )
            for row, (label, box) in enumerate(objects)
        ]
        for index, objects in enumerate(GIVEN)
    ]
    feature = datasets.List(fields)
    if is_columnar:
        rows = [{name: [record[name] for record in records] for name in fields} for records in rows]
        feature = {name: datasets.List(field) for name, field in fields.items()}
    features = datasets.Features(image=datasets.Image(), objects=feature, image_id=datasets.Value("int64"))
    columns = dict(image=images, objects=rows, image_id=[70, 71, 72, 73])
    return datasets.Dataset.from_dict(columns, features, datasets.DatasetInfo("kept", features=features), "train")


def build_classification_set(images, labels=(0, 1, -1, 3), names=CLASSES):
    features = datasets.Features(label=datasets.ClassLabel(names=names), img=datasets.Image())
    return datasets.Dataset.from_dict(dict(label=list(labels), img=images), features)


def read_rows(table):
    return table.with_format("arrow")[:].to_pylist()


def make_relabel_finding(image, label):
    return Finding("wrong class", image, 0, 0.9, (0, 0, 1, 1), label, True)


@pytest.mark.parametrize(
    ("box_format", "is_columnar", "box_type"),
    [(XYWH, True, "float32"), (BoxFormat("xyxy"), False, "int32"), (BoxFormat("cxcywh", True), True, "float64")],
)
def test_objects_round_trip(images, box_format, is_columnar, box_type):
    original = build_detection_set(images, box_format, is_columnar, box_type)
    rows = read_rows(original)
    dataset = load(original, box_format=box_format.name)
    assert read_rows(create_audit(dataset).export_dataset()) == rows
    corrected = create_box_audit(dataset).export_dataset()
    assert list_objects(corrected, box_format=box_format.name) == CORRECTED
    assert (corrected.features, corrected.column_names) == (original.features, original.column_names)
    assert (corrected.info.description, corrected.split) == ("kept", "train")
    assert [row["image"] for row in read_rows(corrected)] == images
    assert read_rows(corrected)[3] == rows[3]
    assert read_rows(original) == rows


def test_edits_update_dependent_fields(images):
    audit = create_box_audit(load(build_detection_set(images), box_format="xywh"))
    objects = audit.export_dataset()[1]["objects"]
    assert (objects["id"], objects["area"]) == ([10, 11, 32], [960, 1600, 750])
    assert (objects["category_id"], objects["worker"]) == ([7, 6, 6], ["Ann", "Ann", None])
    assert audit.export_dataset()[1]["objects"] == objects
    assert audit.export_dataset()[0]["objects"]["category_id"] == [5]


def test_reopened_audit_exports_embedded_images(images, tmp_path):
    dataset = load(build_detection_set(images), box_format="xywh")
    create_box_audit(dataset).write(tmp_path / "audit")
    assert list((tmp_path / "audit/pictures").rglob("*.jpg"))
    assert list_objects(open_audit(tmp_path / "audit", dataset).export_dataset(), box_format="xywh") == CORRECTED


def test_box_format_inference(images):
    assert list_objects(build_detection_set(images, BoxFormat("xyxy")).repeat(5)) == GIVEN * 5
    with pytest.raises(UsageError, match="box_format='xywh'"):
        load(build_detection_set(images).select([2, 3]))


def test_polygons_are_redrawn(images):
    def add_polygons(row):
        polygons = [[[x + 8, y, u, y, u, v, x, v, x, y + 8]] for _, (x, y, u, v) in GIVEN[0]]
        return dict(objects=row["objects"] | dict(segmentation=polygons))

    original = build_detection_set(images).select([0]).map(add_polygons)
    dataset = load(original, box_format="xywh")
    corrected = export_with_new_masks(dataset)
    regions = load(corrected, box_format="xywh").images[0].decode_masks()
    assert [region.box for region in regions.values()] == [TIGHT, RIGHT, FREE]
    assert corrected[0]["objects"]["segmentation"][1] == original[0]["objects"]["segmentation"][1]


def test_shuffled_rows_keep_their_transform(images):
    original = build_classification_set(images).select([3, 0, 1])
    original.set_transform(lambda batch: dict(pair=list(zip(batch["label"], batch["img"], strict=True))))
    corrected = create_audit(load(original), [make_relabel_finding(0, 2)]).export_dataset()
    assert [row["pair"][0] for row in corrected] == [2, 0, 1]
    assert [row["img"] for row in read_rows(corrected)] == [images[3], images[0], images[1]]
    assert original[0]["pair"][0] == 3


def test_dataset_dict_from_disk(images, tmp_path):
    table = build_classification_set(images)
    splits = dict(test=table.select([2, 3]).remove_columns("label"), train=table.select([0, 1]))
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "input")
    tree = read_tree(tmp_path / "input")
    dataset = load(datasets.load_from_disk(tmp_path / "input"))
    assert [image.split for image in dataset.images] == ["train", "train"]
    corrected = create_audit(dataset, [make_relabel_finding(1, 2)]).export_dataset()
    assert type(corrected) is datasets.DatasetDict
    assert list(corrected["train"]["label"]) == [0, 2]
    assert read_rows(corrected["test"]) == read_rows(splits["test"])
    assert list(export_without_images(dataset, {2})["train"]["label"]) == [1]
    assert read_tree(tmp_path / "input") == tree


def test_relabelling_updates_only_columns_that_restate_the_class(images):
    original = build_classification_set(images, [0, 0, 1, 1]).add_column("label_name", ["cat", "cat", "dog", "dog"])
    original = original.add_column("name", ["a", "b", "c", "d"])
    corrected = create_audit(load(original), [make_relabel_finding(0, 1)]).export_dataset()
    assert (corrected[0]["label"], corrected[0]["label_name"], corrected[0]["name"]) == (1, "dog", "a")


def test_unlabelled_rows_stay(images):
    dataset = load(build_classification_set(images))
    assert (dataset.classes, len(dataset.images[2].labels)) == (CLASSES, 0)
    assert list(create_audit(dataset, [make_relabel_finding(0, 1)]).export_dataset()["label"]) == [1, 1, -1, 3]


def test_images_are_decoded_on_demand(images, tmp_path, monkeypatch):
    original = build_detection_set(images)
    with monkeypatch.context() as patch:
        patch.setattr("PIL.ImageFile.ImageFile.load", lambda _: pytest.fail("An image was decoded."))
        dataset = load(original, box_format="xywh")
        dataset.digest()
    assert np.array_equal(dataset.images[1].read_pixels(), Image.open(tmp_path / "images/1.png"))


def test_path_columns(images, tmp_path):
    table = datasets.Dataset.from_dict(dict(file_name=["0.png", "1.png"], label=["cat", "dog"]))
    absolute = table.map(lambda row: dict(image=str(tmp_path / "images" / row["file_name"])))
    for dataset in (load(table, images=tmp_path / "images"), load(absolute.cast_column("image", datasets.Image()))):
        assert (dataset.images[1].file, dataset.classes) == (tmp_path / "images/1.png", ["cat", "dog"])


def test_find_skips_corrupt_image(images, tmp_path):
    cells = [*images * 5, dict(bytes=images[0]["bytes"][:60], path=None)]
    original = build_classification_set(cells, [0, 1] * 10 + [0])
    summary = check(original).to_dict()
    assert [defect["where"] for defect in summary["defects"]] == ["20"]
    assert summary["identical_images"][0] == ["0", "4", "8", "12", "16"]
    audit = find(original, backbone=PixelPatches(), resolution=56)
    audit.write(tmp_path / "audit")
    assert read_rows(audit.export_dataset()) == read_rows(original)


def test_malformed_and_null_rows_are_locked(images):
    objects = [dict(bbox=[[1.0, 2, 3, 4]], category=[0, 1]), None, dict(bbox=[[1.0, 2, 3]], category=[0])]
    objects.append(dict(bbox=[[1.0, 2, 3, 4]], category=[1]))
    table = datasets.Dataset.from_dict(dict(image=images, objects=objects)).cast_column("image", datasets.Image())
    dataset = load(table, box_format="xywh")
    assert [image.locked for image in dataset.images] == [True, True, True, False]
    assert "different lengths" in dataset.reader.defects[0].where
    assert "3 values" in dataset.reader.defects[1].where


def test_predictions_match_image_id_column(images):
    results = [dict(image_id=73, category_id=1, bbox=[1, 2, 30, 40], score=0.5)]
    assert load_predictions(results, load(build_detection_set(images), box_format="xywh")).image.tolist() == [3]


def test_ambiguous_or_unsupported_input(images):
    table = build_classification_set(images).rename_column("label", "fine")
    table = table.add_column("coarse", [0, 0, 1, 1], feature=datasets.ClassLabel(names=["a", "b"]))
    assert load(table, label_field="coarse").classes == ["a", "b"]
    reordered = dict(train=build_classification_set(images), val=build_classification_set(images, names=CLASSES[::-1]))
    for source, message in (
        (table, "label_field set to one of: fine, coarse"),
        (table.to_iterable_dataset(), "datasets.IterableDataset"),
        (table.select_columns("img").add_column("labels", [[0, 1]] * 4), "Expected one class"),
        (datasets.DatasetDict(reordered), "number their classes differently"),
    ):
        with pytest.raises(UsageError, match=message):
            load(source)
