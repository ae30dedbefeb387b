import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from noisy_det.audit.evaluation import metrics
from noisy_det.data.records import ImageBoxes
from noisy_det.data.results.predictions import Predictions

CLASS_COUNT = 4
IMAGE_COUNT = 15


def draw_rows(rng, count):
    corners = rng.uniform(0, 60, (count, 2))
    boxes = np.hstack([corners, corners + rng.uniform(10, 40, (count, 2))])
    return [(box, rng.integers(CLASS_COUNT - 1), rng.random() < 0.15) for box in boxes]


def compute_coco_scores(images, predictions, image_indices):
    """Return mAP and mAP50 of the listed images, which may repeat, by pycocotools alone."""

    def encode(image_id, box, label, **fields):
        return dict(image_id=image_id, category_id=int(label), bbox=[*box[:2], *(box[2:] - box[:2])], **fields)

    annotations = []
    results = []
    for image_id, index in enumerate(image_indices):
        image = images[index]
        for box, label, is_ignored in zip(image.boxes, image.labels, image.is_ignored, strict=True):
            annotations.append(encode(image_id, box, label, id=len(annotations) + 1, area=1, iscrowd=int(is_ignored)))
        for row in np.flatnonzero(predictions.image == index):
            results.append(
                encode(image_id, predictions.boxes[row], predictions.labels[row], score=predictions.scores[row])
            )
    truth = COCO()
    truth.dataset = dict(
        info={},
        images=[dict(id=image_id) for image_id in range(len(image_indices))],
        categories=[dict(id=label) for label in range(CLASS_COUNT)],
        annotations=annotations,
    )
    truth.createIndex()
    evaluator = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluator.params.areaRng = evaluator.params.areaRng[:1]
    evaluator.evaluate()
    evaluator.accumulate()
    precision = np.ma.masked_less(evaluator.eval["precision"][..., -1], 0)
    return [precision.mean(), precision[0].mean()]


@pytest.mark.parametrize("seed", range(2))
def test_scores_resamples_and_gains_equal_pycocotools(seed):
    rng = np.random.default_rng(seed)
    rows = [draw_rows(rng, rng.integers(5)) for _ in range(IMAGE_COUNT)]
    images = [ImageBoxes.from_rows("", (100, 100), image_rows) for image_rows in rows]
    detections = [
        (index, box + rng.normal(0, 1.5, 4), label, rng.random())
        for index, image_rows in enumerate(rows)
        for box, label, _ in [*image_rows, *image_rows[:1], *draw_rows(rng, 1)]
    ]
    predictions = Predictions(*map(np.array, zip(*detections, strict=True)))
    new_class_row = (np.array([1.0, 1, 9, 9]), CLASS_COUNT - 1, False)
    changed_rows = [rows[0][1:], [*rows[1], new_class_row], draw_rows(rng, 2), []]
    edits = [(index, ImageBoxes.from_rows("", (100, 100), new_rows)) for index, new_rows in enumerate(changed_rows)]
    corrected = [image for _, image in edits] + images[len(edits) :]
    removal = IMAGE_COUNT - 1, None

    comparison = metrics.compare_mean_average_precision(images, [*edits, removal], edits, predictions, CLASS_COUNT)
    for column, weights in enumerate(metrics.draw_image_weights(IMAGE_COUNT).T[:3]):
        sample = np.arange(IMAGE_COUNT).repeat(weights)
        given_scores, corrected_scores = comparison.overall[..., column]
        assert given_scores == pytest.approx(compute_coco_scores(images, predictions, sample))
        assert corrected_scores == pytest.approx(
            compute_coco_scores(corrected, predictions, sample[sample != removal[0]])
        )
    for (index, image), gain in zip(edits, comparison.gains, strict=True):
        edited = [*images[:index], image, *images[index + 1 :]]
        expected, _ = compute_coco_scores(edited, predictions, range(IMAGE_COUNT))
        assert comparison.overall[0, 0, 0] + gain == pytest.approx(expected)
