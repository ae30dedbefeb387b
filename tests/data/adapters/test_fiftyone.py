import os
import shutil
import socket
import subprocess
from importlib.util import find_spec

import numpy as np
import pytest
from format_edits import can_add
from library_fixtures import (
    CORRECTED,
    GIVEN,
    HEIGHT,
    WIDTH,
    create_audit,
    create_box_audit,
    draw_mask,
    export_with_new_masks,
    export_without_images,
    import_library,
    list_masks,
    list_objects,
    write_images,
)
from reviews import CLASSES, FREE, LEFT, RIGHT, TIGHT

from noisy_det import load
from noisy_det.audit.findings import Finding
from noisy_det.data.results.image_issues import ImageIssue
from noisy_det.utils.errors import UsageError


@pytest.fixture(scope="module")
def fo(tmp_path_factory):
    """FiftyOne, connected to a temporary MongoDB server so that the user's database is not touched."""
    if not (os.environ.get("REQUIRE_LIBRARIES") or (find_spec("fiftyone") and shutil.which("mongod"))):
        pytest.skip("Requires fiftyone and mongod.")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = ["--dbpath", tmp_path_factory.mktemp("mongodb"), "--bind_ip", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(["mongod", *options, "--nounixsocket"], stdout=subprocess.DEVNULL) as server:
        try:
            os.environ["FIFTYONE_DATABASE_URI"] = f"mongodb://127.0.0.1:{port}"
            yield import_library("fiftyone")
        finally:
            server.kill()


@pytest.fixture
def original(fo, tmp_path):
    dataset = fo.Dataset()
    dataset.info = dict(note="kept")
    for index, (file, objects) in enumerate(zip(write_images(tmp_path), GIVEN, strict=True)):
        detections = [
            fo.Detection(
                label=CLASSES[label],
                bounding_box=[x / WIDTH, y / HEIGHT, (u - x) / WIDTH, (v - y) / HEIGHT],
                worker="Ann",
            )
            for label, (x, y, u, v) in objects
        ]
        ground_truth = fo.Detections(detections=detections, batch=7) if objects else None
        weather = fo.Classification(label=["sun", "rain"][index % 2], worker="Bo") if objects else None
        dataset.add_sample(fo.Sample(file, ground_truth=ground_truth, weather=weather, camera="north"))
    return dataset


def read_samples(collection):
    names = ["id", "filepath", "tags", "camera", "ground_truth", "weather"]
    return collection.values(names, _raw=True)


def test_round_trip(fo, original):
    samples = read_samples(original)
    dataset = load(original)
    assert read_samples(create_audit(dataset).export_dataset()) == samples
    corrected = create_box_audit(dataset).export_dataset()
    assert (type(corrected), corrected.info) == (fo.Dataset, original.info)
    assert list_objects(corrected) == CORRECTED
    label = corrected.first().ground_truth
    assert (label.batch, label.detections[0].worker) == (7, "Ann")
    assert label.detections[0].id == original.first().ground_truth.detections[0].id
    assert export_without_images(dataset, {0}).values("id") == original.values("id")[1:]
    assert read_samples(original) == samples
    assert not original.has_field("noisy_det_findings")


def test_findings_are_fields(original):
    audit = create_box_audit(load(original), image_faults=[ImageIssue("duplicate", 1, 0, 1.0)])
    corrected = audit.export_dataset()
    assert corrected.values("noisy_det_confidence") == [0.95, 0.93, 0.91, 0.4]
    assert corrected.exists("noisy_det_issues.0").values("noisy_det_issues") == [["duplicate"]]
    assert corrected.has_field("noisy_det_findings.detections.kind")
    (finding,) = corrected.last().noisy_det_findings.detections
    given = original.last().ground_truth.detections[1]
    assert (finding.kind, finding.label, finding.applied) == ("wrong class", "cat", False)
    assert (finding.given_id, finding.given_label) == (given.id, "dog")
    assert finding.bounding_box == pytest.approx(given.bounding_box)
    assert create_audit(load(corrected)).export_dataset().count("noisy_det_findings.detections") == 0


def test_view_keeps_hidden_labels(fo, original):
    view = original.skip(1).filter_labels("ground_truth", fo.ViewField("label") != "dog")
    dataset = load(view)
    assert [len(image.labels) for image in dataset.images] == [1, 1]
    assert not can_add(dataset, "cat", RIGHT)
    corrected = create_audit(dataset, [Finding("spurious", 0, 0, 0.9, LEFT, 1, True)]).export_dataset()
    assert type(corrected) is fo.DatasetView
    assert corrected.values("id") == original.values("id")[3:]
    assert list_objects(fo.load_dataset(corrected.dataset_name)) == [GIVEN[0], GIVEN[1][1:], *GIVEN[2:]]
    assert list_objects(original) == GIVEN


def test_classification_field_with_split_tags(original):
    original.set_values("tags", [["train", "validation"], ["train", "eval_error"], ["train"], ["train"]])
    dataset = load(original, label_field="weather")
    assert (dataset.classes, dataset.indices, len(dataset)) == (["rain", "sun"], [1, 2, 3, 0], 3)
    corrected = create_audit(dataset, [Finding("wrong class", 0, 0, 0.9, (0, 0, 1, 1), 1, True)]).export_dataset()
    assert corrected.values("weather.label") == ["sun", "sun", None, "rain"]
    assert corrected.values("weather.id") == original.values("weather.id")
    assert corrected.values("noisy_det_findings.classifications.given_label") == [None, ["rain"], None, None]


def test_masks_are_redrawn(original):
    sample = original.first()
    for detection, (x, y, u, v) in zip(sample.ground_truth.detections, (LEFT, RIGHT), strict=True):
        detection.mask = draw_mask((x, y, u, v))[y:v, x:u]
    sample.save()
    corrected = export_with_new_masks(load(original))
    assert np.array_equal(list_masks(corrected), [draw_mask(box) for box in (TIGHT, RIGHT, FREE)])
    assert corrected.first().ground_truth.detections[2].mask.shape == (25, 30)


def test_export_rejects_changed_labels(original):
    audit = create_box_audit(load(original))
    original.limit(1).tag_labels("checked")
    with pytest.raises(UsageError, match="has changed since it was read"):
        audit.export_dataset()


def test_ambiguous_or_unsupported_input(original):
    with pytest.raises(UsageError, match="PatchesView"):
        load(original.to_patches("ground_truth"))
    original.rename_sample_field("ground_truth", "boxes")
    with pytest.raises(UsageError, match="label_field set to one of: boxes, weather"):
        load(original)
