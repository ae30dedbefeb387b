import numpy as np
import pytest
from evidence_fixtures import NoisySource, make_judged_estimates, make_truth, scale_boxes, select_annotations, weigh

from noisy_det.audit.findings import LOOSE_BOX, MISSING, SPURIOUS, WRONG_CLASS, build_edits, compute_iou, list_findings
from noisy_det.corrector.reference.comparison import Reference
from noisy_det.corrector.reference.pipeline import learn_from_reference
from noisy_det.corrector.reference.rates import estimate_ratio

TRUTH = make_truth()
REFERENCE = Reference(dict(enumerate(TRUTH[:20])), range(10))


def learn(given, *sources):
    _, estimates = learn_from_reference(given, make_judged_estimates(given), weigh(given, *sources), REFERENCE)
    return estimates, [finding for finding in list_findings(given, estimates, 0.8) if finding.applied]


@pytest.mark.parametrize("sources", [[], [NoisySource(TRUTH)]])
def test_box_habit_is_corrected_on_other_images(sources):
    given = [image._replace(boxes=scale_boxes(image.boxes, 1 + 0.3 * image.labels)) for image in TRUTH]
    estimates, applied = learn(given, *sources)
    assert {(finding.kind, finding.label) for finding in applied} == {(LOOSE_BOX, 1)}
    for edit, image in zip(build_edits(given, applied), TRUTH, strict=True):
        assert (compute_iou(edit.boxes[:, None], image.boxes).diagonal() >= 0.7).all()
    low, high = estimates.intervals()[LOOSE_BOX]
    assert low < estimates.rates()[LOOSE_BOX] == 0.5 < high


def test_omission_habit_is_corrected_on_other_images():
    given = [select_annotations(image, image.boxes[:, 3] > 80) for image in TRUTH]
    _, applied = learn(given, NoisySource(TRUTH))
    assert {finding.kind for finding in applied} == {MISSING}
    assert len(applied) >= 0.9 * sum(6 - len(image.labels) for image in given)


def test_unpredictable_errors_cause_abstention():
    rng = np.random.default_rng(0)
    given = [image._replace(boxes=scale_boxes(image.boxes, rng.choice([0.75, 1, 1, 1.3], 6))) for image in TRUTH]
    _, applied = learn(given)
    assert applied and all(finding.image in REFERENCE.images for finding in applied)


def test_reference_image_is_corrected_exactly():
    first = select_annotations(TRUTH[0], [0, 1, 2, 3, 4, 4])
    first.labels[0] = 1
    first.boxes[1] = scale_boxes(first.boxes[1:2], 1.4)
    first.boxes[5] += [0, 100, 0, 100]
    _, applied = learn([first, *TRUTH[1:]])
    expected = {(WRONG_CLASS, 0), (LOOSE_BOX, 1), (SPURIOUS, 5), (MISSING, -1)}
    assert {(finding.kind, finding.row) for finding in applied} == expected


def test_reference_without_errors_changes_nothing():
    estimates, applied = learn(TRUTH, NoisySource(TRUTH))
    assert not applied and estimates.report.error_count.value == 0 < estimates.report.error_count.high


@pytest.mark.parametrize("concentration", [0.3, 3, 300])
@pytest.mark.parametrize("rate", [0.03, 0.3])
def test_interval_covers_clustered_errors(rate, concentration):
    rng = np.random.default_rng(0)
    totals = rng.geometric(0.15, (300, 10)).astype(float)
    errors = rng.binomial(totals.astype(int), rng.beta(rate * concentration, (1 - rate) * concentration, totals.shape))
    assert np.mean([low <= rate <= high for _, low, high in map(estimate_ratio, errors, totals)]) >= 0.85
