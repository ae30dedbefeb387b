import numpy as np
import pytest
import torch
from library_fixtures import import_library
from reviews import CLASSES, build_yolo_dataset

from noisy_det import load
from noisy_det.data.results.predictions import load_predictions
from noisy_det.utils.errors import UsageError

# Each image has one object, and no two overlap.
BOXES = [[x, y, x + 24, y + 24] for y in (0, 30, 60) for x in (0, 30, 60, 90)]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return load(build_yolo_dataset(tmp_path_factory.mktemp("yolo") / "set", [[(1, box)] for box in BOXES]))


@pytest.fixture
def outputs(dataset):
    """What a torchvision detector returns for ``dataset.images``."""
    return [
        dict(boxes=torch.tensor(image.boxes).round(), labels=torch.tensor([1]), scores=torch.tensor([0.5]))
        for image in dataset.images
    ]


def assert_predictions_match(source, dataset):
    predictions = load_predictions(source, dataset)
    assert predictions.image.tolist() == list(range(len(dataset)))
    assert np.allclose(predictions.boxes, [image.boxes[0] for image in dataset.images], atol=0.01)
    assert (set(predictions.scores), predictions.class_keys) == ({0.5}, ("1",))
    return predictions


def test_sequences_and_mappings_have_one_digest(dataset, outputs):
    by_file = {image.file: output for image, output in zip(dataset.images, outputs, strict=True)}
    sources = outputs, iter(outputs), dict(reversed(by_file.items())), dict(enumerate(outputs))
    (digest,) = {assert_predictions_match(source, dataset).compute_digest() for source in sources}
    outputs[0]["scores"] += 0.1
    assert load_predictions(outputs, dataset).compute_digest() != digest


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda outputs: outputs[1:], "11 results name no image, and the data set has 12"),
        (lambda outputs: outputs[::-1], "matches an annotation in only 0 of 12"),
        (lambda outputs: [output["boxes"] for output in outputs], "type torch.Tensor"),
        (lambda outputs: np.zeros((3, 6)), "type numpy.ndarray"),
        (lambda outputs: [dict(rects=[])], "keys rects"),
        (lambda outputs: 7, "type int"),
    ],
)
def test_unusable_objects_are_rejected(dataset, outputs, modify, message):
    with pytest.raises(UsageError, match=message):
        load_predictions(modify(outputs), dataset)


def test_det_inferencer_output(dataset, outputs, tmp_path):
    apis = pytest.importorskip("mmdet.apis")
    from mmdet.structures import DetDataSample
    from mmengine.structures import InstanceData

    samples = [
        DetDataSample(
            metainfo=dict(img_path=str(image.file)),
            pred_instances=InstanceData(bboxes=output["boxes"], labels=output["labels"], scores=output["scores"]),
        )
        for image, output in zip(dataset.images, outputs, strict=True)
    ]
    dicts = [apis.DetInferencer.pred2dict(None, sample, str(tmp_path)) for sample in samples]
    for source in (dict(predictions=dicts, visualization=[]), dict(predictions=samples[::-1]), tmp_path):
        assert_predictions_match(source, dataset)


def test_ultralytics_output(dataset, tmp_path):
    import_library("ultralytics")
    from ultralytics.engine.results import Results

    def create_results(image, path):
        rows = torch.tensor([[*image.boxes[0], 0.5, 1]])
        return Results(image.read_pixels(), path, dict(enumerate(CLASSES)), boxes=rows)

    named = [create_results(image, str(image.file)) for image in reversed(dataset.images)]
    unnamed = [create_results(image, f"image{index}.jpg") for index, image in enumerate(dataset.images)]
    for source in (named, unnamed):
        assert assert_predictions_match(source, dataset).class_names == ("dog",)
    for name in ("text", "pixels", "fractions"):
        (tmp_path / name).mkdir()
    for results, image in zip(unnamed, dataset.images, strict=True):
        results.save_txt(tmp_path / f"text/{image.name}.txt", save_conf=True)
        (tmp_path / f"pixels/{image.name}.json").write_text(results.to_json())
        (tmp_path / f"fractions/{image.name}.json").write_text(results.to_json(normalize=True))
    for directory in tmp_path.iterdir():
        assert_predictions_match(directory, dataset)
    with pytest.raises(UsageError, match="Results have no boxes"):
        load_predictions(Results(unnamed[0].orig_img, "0.png", {0: "cat"}, probs=torch.ones(1)), dataset)
