import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from evidence_fixtures import scale_boxes
from helpers import ROOT
from layouts import LAYOUTS, build_layout
from PIL import Image

from noisy_det import Dataset, apply, clean, find, load
from noisy_det.api import finding, inputs
from noisy_det.api.stored_models import FORMAT_VERSION, StoredModels
from noisy_det.audit.findings import MISSING, SPURIOUS, WRONG_CLASS
from noisy_det.audit.storage.layout import MODELS
from noisy_det.cli import main
from noisy_det.corrector.serialization import serialize
from noisy_det.data.added_classes import add_classes
from noisy_det.data.formats.coco import write_coco
from noisy_det.data.records import EditedBoxes
from noisy_det.demo.review import RESOLUTION, PixelPatches
from noisy_det.demo.scenes import CLASSES
from noisy_det.features.backbone import Features, pool_cells
from noisy_det.utils.errors import UsageError

NAMES = np.array([f"class{index}" for index in range(8)])
CENTRES = np.random.default_rng(0).normal(size=(len(NAMES), 32))
TRAINING_COUNT = 50


def make_embedded(count, error_rate, seed, spread=1.0, **options):
    """Return a classification set whose first images have wrong labels, and the true class names."""
    rng = np.random.default_rng(seed)
    truth = rng.integers(len(NAMES), size=count)
    given = (truth + rng.integers(1, len(NAMES), count) * (np.arange(count) < error_rate * count)) % len(NAMES)
    embeddings = CENTRES[truth] + spread * rng.normal(size=(count, CENTRES.shape[1]))
    return Dataset.from_arrays(None, NAMES[given], embeddings=embeddings, **options), NAMES[truth]


def get_labels(audit):
    return [audit.dataset.classes[edit.labels[0]] for edit in audit.edits()]


@pytest.fixture(scope="module")
def label_audit(tmp_path_factory):
    dataset, _ = make_embedded(600, 0.025, seed=1)
    return find(dataset).write(tmp_path_factory.mktemp("labels") / "audit")


@pytest.mark.parametrize(("error_rate", "status"), [(0.0, "passed"), (0.12, "failed"), (0.3, "failed")])
def test_error_rate_is_reestimated_on_batch(label_audit, error_rate, status):
    batch, _ = make_embedded(300, error_rate, seed=2)
    summary = find(batch, from_audit=label_audit, max_error_rate=0.05).summary()
    assert summary["noise"][WRONG_CLASS] == pytest.approx(error_rate, abs=0.02)
    assert summary["gate"]["status"] == status


def test_classes_match_by_name(label_audit):
    batch, truth = make_embedded(100, 0.1, seed=2, classes=["unused", *NAMES[::-1]])
    assert (get_labels(find(batch, from_audit=label_audit)) == truth).mean() >= 0.98


def test_single_image_gets_class_that_batch_lacks(label_audit, tmp_path):
    batch = Dataset.from_arrays(None, [NAMES[0]], embeddings=CENTRES[[3]])
    assert get_labels(find(batch, from_audit=label_audit)) == [NAMES[3]]
    summary = clean(batch, tmp_path / "out", from_audit=label_audit)
    assert apply(tmp_path / "out", data=batch) == summary
    assert NAMES[3] in next((tmp_path / "out/dataset").glob("*.csv")).read_text()


def test_new_classes_leaks_and_unfamiliar_images_are_reported(label_audit):
    old, truth = make_embedded(600, 0.025, seed=1)
    embeddings = np.stack([CENTRES[0], old.embeddings[-1], -CENTRES.mean(0)])
    audit = find(Dataset.from_arrays(None, ["new", truth[-1], NAMES[0]], embeddings=embeddings), from_audit=label_audit)
    names = audit.dataset.names
    report = audit.summary()["batch"]
    assert report["new_classes"] == ["new"]
    assert report["leaks"] == [{"image": names[1], "audit_image": old.names[-1], "audit_split": ""}]
    assert report["unfamiliar_images"] == [names[2]]
    assert audit.estimates.judged.tolist() == [False, True, False]


def test_models_survive_review_and_rejections_lower_confidence(tmp_path):
    dataset, _ = make_embedded(600, 0.025, seed=1)
    batch, _ = make_embedded(100, 0.1, seed=2)
    audit = find(dataset)
    directory = audit.write(tmp_path / "audit")
    before = find(batch, from_audit=directory).findings[0]
    for row_id in range(5):  # A decision on many findings at once does not calibrate.
        audit.reject([row_id])
    audit.write()
    apply(directory, data=dataset)
    clean(dataset, directory, model=False, resume=True, max_error_rate=0.5)
    assert (directory / MODELS).read_bytes() == audit.models
    assert find(batch, from_audit=directory).findings[0].confidence < before.confidence


def test_resume_refuses_another_audit_and_accepts_another_limit(label_audit, tmp_path):
    batch, _ = make_embedded(100, 0.2, seed=2)
    run = partial(clean, batch, tmp_path / "out", model=False, resume=True)
    assert run(from_audit=label_audit, max_error_rate=0.05)["gate"]["status"] == "failed"
    assert run(from_audit=label_audit, max_error_rate=0.5)["gate"]["status"] == "passed"
    assert json.loads((tmp_path / "out/summary.json").read_text())["gate"]["status"] == "passed"
    with pytest.raises(UsageError, match="--from-audit"):
        run()
    with pytest.raises(UsageError, match="is itself a batch"):
        find(batch, from_audit=tmp_path / "out")


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (Dataset.from_arrays(None, ["other"], embeddings=CENTRES[:1]), "matched by name"),
        (Dataset.from_arrays(None, NAMES[:1], embeddings=CENTRES[:1, :5]), "embeddings of width 32"),
        (Dataset.from_arrays([np.zeros((9, 9), np.uint8)], [NAMES[:1]], [[[1, 1, 5, 5]]]), "classification set"),
    ],
)
def test_incompatible_batch_is_refused(label_audit, batch, message):
    with pytest.raises(UsageError, match=message):
        find(batch, from_audit=label_audit)


def test_format_1_models_judge_batch():
    batch = Dataset.from_arrays(None, NAMES[:3], embeddings=CENTRES[[0, 1, 4]])
    assert get_labels(find(batch, from_audit=ROOT / "tests/stored/models_v1")) == list(NAMES[[0, 1, 4]])


def test_audit_without_usable_models_is_refused(label_audit, tmp_path):
    batch, _ = make_embedded(5, 0, seed=2)
    with pytest.raises(UsageError, match=r"no stored models.*--verified"):
        find(batch, from_audit=next((ROOT / "tests/stored/audit_v4").rglob("state")).parent)
    directory = shutil.copytree(label_audit, tmp_path / "audit")
    (directory / MODELS).write_bytes(serialize(StoredModels.read(directory), FORMAT_VERSION + 1))
    with pytest.raises(UsageError, match="needs a newer noisy-det"):
        find(batch, from_audit=directory)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_added_class_is_written_or_invalid(layout, tmp_path):
    dataset = add_classes(load(build_layout(layout, tmp_path / "in")[0]), ["zebra"])
    label = dataset.classes.index("zebra")
    index, image = next((index, image) for index, image in enumerate(dataset.images) if len(image.labels))
    if label not in image.valid_labels.get(0, [label]):
        assert dataset.reader.name in ("coco", "yolo", "cvat")
        return
    edits = [EditedBoxes(image.boxes, image.labels.copy(), np.arange(len(image.labels))) for image in dataset.images]
    edits[index].labels[0] = label
    assert "zebra" in load(dataset.write(tmp_path / "out", edits).path).classes


def write_batch(path, images, classes=CLASSES):
    write_coco(path, classes, [(str(image.file), image, None) for image in images], about="")
    return path


def write_predictions(path, images):
    """The detector's category ids are in the reverse order of the classes."""
    results = [
        dict(file_name=image.file.name, category_id=9 - int(label), bbox=[*box[:2], *(box[2:] - box[:2])], score=score)
        for image in images
        for box, label, score in zip(image.boxes, image.labels, (0.9, 0.95, 0.85, 0.8), strict=False)
    ]
    path.write_text(json.dumps(results))
    return path


@pytest.fixture(scope="module")
def box_audit(noisy_scenes, tmp_path_factory):
    """An audit with predictions and reference images, whose data set no longer exists."""
    root = tmp_path_factory.mktemp("boxes")
    truth = noisy_scenes[1].images[:TRAINING_COUNT]
    images = list(truth)
    images[::5] = load(noisy_scenes[0]).images[:TRAINING_COUNT:5]
    images = [image._replace(file=shutil.copy(image.file, root)) for image in images]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(finding, "fit_detection_model", partial(finding.fit_detection_model, steps=70))
        audit = find(
            write_batch(root / "old.json", images),
            predictions=write_predictions(root / "predictions.json", truth),
            reference=write_batch(tmp_path_factory.mktemp("reference") / "reference.json", truth[5:20]),
            backbone=PixelPatches(),
            resolution=RESOLUTION,
        )
    directory = audit.write(tmp_path_factory.mktemp("box_audit") / "audit")
    shutil.rmtree(root)
    shutil.rmtree(directory / "dataset")
    return directory


@pytest.fixture
def run_batch(box_audit, tmp_path, monkeypatch):
    """Return a function that runs the command on some images, and returns its exit status and the summary."""
    monkeypatch.setattr(inputs, "load_backbone", lambda *_: PixelPatches())
    monkeypatch.delattr(torch.Tensor, "backward")

    def run_command(images, *flags, classes=CLASSES):
        path = write_batch(tmp_path / "batch.json", images, classes)
        status = 0
        try:
            main(list(map(str, ["clean", path, "--from-audit", box_audit, "--out", tmp_path / "out", *flags])))
        except SystemExit as exit_request:
            status = exit_request.code
        return status, json.loads((tmp_path / "out/summary.json").read_text())

    return run_command


def test_noisy_batch_is_corrected_and_fails_gate(run_batch, noisy_scenes, tmp_path):
    predictions = write_predictions(tmp_path / "predictions.json", noisy_scenes[1].images[-15:])
    reversed_images = [image._replace(labels=5 - image.labels) for image in load(noisy_scenes[0]).images[-15:]]
    status, summary = run_batch(
        reversed_images, "--predictions", predictions, "--max-error-rate", 0.1, classes=CLASSES[::-1]
    )
    assert status == 3
    assert summary["sources"] == [{"name": "predictions", "classes": CLASSES}]
    assert summary["applied"][WRONG_CLASS] and summary["applied"][MISSING] and not summary["batch"]["left_out"]
    assert (tmp_path / "out/report.html").is_file()


@pytest.mark.parametrize(("image_count", "expected_status"), [(1, 4), (40, 0)])
def test_clean_batch_passes_gate_if_large_enough(run_batch, noisy_scenes, image_count, expected_status):
    status, summary = run_batch(noisy_scenes[1].images[-image_count:], "--max-error-rate", 0.1)
    assert status == expected_status
    assert summary["judged"] == summary["annotations"]
    assert summary["batch"]["left_out"] == ["the evidence of the predictions"]


def test_boxes_of_new_class_are_unchanged(run_batch, noisy_scenes, tmp_path):
    image = noisy_scenes[1].images[-1]
    predictions = write_predictions(tmp_path / "predictions.json", [image])
    image = image._replace(labels=np.full_like(image.labels, len(CLASSES)), boxes=scale_boxes(image.boxes, 1.1))
    _, summary = run_batch([image], "--predictions", predictions, classes=[*CLASSES, "new"])
    assert summary["batch"]["new_classes"] == ["new"] and not summary["edits"]


def test_resized_copy_is_leak(run_batch, noisy_scenes, tmp_path):
    image = noisy_scenes[1].images[20]
    Image.open(image.file).resize((120, 120)).save(file := tmp_path / "copy.jpg", quality=90)
    _, summary = run_batch(
        [image._replace(file=file, size=(120, 120), boxes=image.boxes * 1.25), *noisy_scenes[1].images[-3:]]
    )
    assert [leak["audit_image"] for leak in summary["batch"]["leaks"]] == [image.file.name]


def test_masks_are_left_out(box_audit, noisy_scenes, tmp_path):
    path = write_batch(tmp_path / "batch.json", load(noisy_scenes[0]).images[-15:])
    document = json.loads(path.read_text())
    for annotation in document["annotations"]:
        x, y, width, height = annotation["bbox"]
        annotation["segmentation"] = [[x, y + height, x + width / 2, y, x + width, y + height]]
    path.write_text(json.dumps(document))
    summary = find(path, from_audit=box_audit, backbone=PixelPatches(), max_error_rate=0.9).summary()
    assert summary["edits"] == summary["applied"][WRONG_CLASS] > 0 < summary["findings"][SPURIOUS]
    assert "masks" in summary["batch"]["left_out"][-1]
    assert summary["gate"]["status"] == "inconclusive"


class NarrowPatches(PixelPatches):
    """Keeps 12 of the channels, so that a stored sample of the models is small."""

    spec = PixelPatches.spec._replace(width=12)

    def extract_features(self, images, blocks=None):
        features = super().extract_features(images, blocks)
        maps = features.maps.unflatten(-1, (3, 6, 6))[..., 2:4, 2:4].flatten(-3)
        return Features(maps, pool_cells(maps.permute(0, 3, 1, 2)))


def test_format_1_box_models_judge_batch(noisy_scenes, tmp_path):
    given, truth = (images[-15:] for images in (load(noisy_scenes[0]).images, noisy_scenes[1].images))
    audit = find(
        write_batch(tmp_path / "batch.json", given),
        from_audit=ROOT / "tests/stored/box_models_v1",
        predictions=write_predictions(tmp_path / "predictions.json", truth),
        backbone=NarrowPatches(),
    )
    applied = audit.summary()["applied"]
    assert applied[WRONG_CLASS] and applied[MISSING]
