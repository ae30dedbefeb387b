import json
import shutil

import numpy as np
import pytest

import noisy_det
from noisy_det.api.reference import load_reference
from noisy_det.demo.review import RESOLUTION, PixelPatches
from noisy_det.utils.errors import UsageError


@pytest.fixture
def dataset(scenes):
    return noisy_det.load(scenes / "train.json")


def write_yolo_reference(directory, dataset, indices):
    """List the classes in reverse order, and copy every image but label only some."""
    shutil.copytree(dataset.images[0].file.parent, directory / "images")
    (directory / "labels").mkdir()
    (directory / "classes.txt").write_text("\n".join(dataset.classes[::-1]))
    for image in (dataset.images[index] for index in indices):
        boxes = np.hstack([(image.boxes[:, :2] + image.boxes[:, 2:]) / 2, image.boxes[:, 2:] - image.boxes[:, :2]]) / 96
        rows = [" ".join(map(str, [5 - label, *box])) for label, box in zip(image.labels, boxes, strict=True)]
        (directory / f"labels/{image.name}.txt").write_text("\n".join(rows))
    return directory


def test_reference_in_another_format_is_aligned(dataset, tmp_path):
    reference = load_reference(write_yolo_reference(tmp_path, dataset, [2, 5]), dataset)
    assert sorted(reference) == [2, 5]
    assert reference[5].labels.tolist() == dataset.images[5].labels.tolist()
    assert reference[5].boxes == pytest.approx(dataset.images[5].boxes)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda document: document.update(annotations=document["annotations"][:3]), "only the images"),
        (
            lambda document: [category.update(name=f"x{category['id']}") for category in document["categories"]],
            "class 'x",
        ),
        (lambda document: [image.update(file_name=f"x{image['id']}.png") for image in document["images"]], "No image"),
    ],
)
def test_unusable_reference_is_refused(dataset, scenes, tmp_path, change, message):
    document = json.loads((scenes / "train.json").read_text())
    change(document)
    (tmp_path / "reference.json").write_text(json.dumps(document))
    with pytest.raises(UsageError, match=message):
        load_reference(tmp_path / "reference.json", dataset)


def test_clean_corrects_reference_images_and_measures_rates(dataset, scenes, tmp_path):
    document = json.loads((scenes / "train.json").read_text())
    del document["annotations"][0]
    (tmp_path / "in").mkdir()
    (tmp_path / "in/given.json").write_text(json.dumps(document))
    options = dict(images=scenes / "images", model=False, backbone=PixelPatches(), resolution=RESOLUTION)
    reference = write_yolo_reference(tmp_path / "reference", dataset, range(4))
    summary = noisy_det.clean(tmp_path / "in/given.json", tmp_path / "out", reference=reference, **options)
    written = json.loads(next((tmp_path / "out/dataset").rglob("given.json")).read_text())
    assert len(written["annotations"]) == len(document["annotations"]) + 1 and summary["edits"] == 1
    low, high = summary["noise_intervals"]["missing"]
    assert low < summary["noise"]["missing"] < high
    with pytest.raises(UsageError, match="--reference has changed"):
        noisy_det.clean(tmp_path / "in/given.json", tmp_path / "out", resume=True, **options)
