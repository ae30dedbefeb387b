import numpy as np
import pytest
from evidence_fixtures import NoisySource, make_judged_estimates, make_truth, scale_boxes, select_annotations, weigh

from noisy_det.audit.batch import apply_habit_decisions, read_habit_acceptance
from noisy_det.audit.findings import LOOSE_BOX, MISSING, list_findings
from noisy_det.audit.gate import FAILED, INCONCLUSIVE, PASSED, ObjectCounts, estimate_detectable_rate
from noisy_det.audit.review.decisions import Ledger
from noisy_det.audit.review.feedback import ReviewFeedback
from noisy_det.corrector.evidence.pipeline import EvidenceModel
from noisy_det.corrector.reference.comparison import Reference
from noisy_det.corrector.reference.pipeline import ReferenceModel, learn_from_reference
from noisy_det.corrector.serialization import deserialize, serialize
from noisy_det.data import Dataset
from noisy_det.data.results.estimates import UNKNOWN

TRUTH = make_truth()
NEW_TRUTH = make_truth(2, seed=1)
CLASSES = ["even", "odd"]
PIXELS = np.zeros((200, 900), np.uint8)


def loosen_odd_class(images):
    return [image._replace(boxes=scale_boxes(image.boxes, 1 + 0.3 * image.labels)) for image in images]


def skip_small_objects(images):
    return [select_annotations(image, (image.boxes[:, 3] > 80) | (image.labels == 1)) for image in images]


def create_audit(images, estimates, max_error_rate=0.05):
    columns = [[getattr(image, name) for image in images] for name in ("labels", "boxes")]
    dataset = Dataset.from_arrays([PIXELS] * len(images), *columns, classes=CLASSES)
    return ReviewFeedback(dataset, Ledger()).create_audit(estimates, 0.8, settings={"max_error_rate": max_error_rate})


def get_status(images, estimates):
    return create_audit(images, estimates).summary()["gate"]["status"]


@pytest.mark.parametrize(("error_count", "status"), [(0, PASSED), (18, INCONCLUSIVE), (43, FAILED)])
def test_status_follows_error_rate(error_count, status):
    estimates = make_judged_estimates(TRUTH)
    estimates.wrong_class[:error_count] = 1
    estimates.loose[:error_count] = 1  # An annotation is one error, however many faults it has.
    assert get_status(TRUTH, estimates) == status


@pytest.mark.parametrize("cause", ["unjudged", "review only", "undetectable"])
def test_unjudged_part_prevents_pass(cause):
    estimates = make_judged_estimates(TRUTH)
    if cause == "unjudged":
        estimates.judged[:30] = False
    elif cause == "review only":
        estimates.is_review_only[:30] = True
        estimates.loose[:30] = 1
    else:
        estimates.bounds[-1] = UNKNOWN
    assert get_status(TRUTH, estimates) == INCONCLUSIVE


def test_undetected_rate_raises_upper_bound():
    assert estimate_detectable_rate(ObjectCounts(0, 1000, 0), undetected_rate=0.1).high > 0.1


def test_reference_reveals_errors_that_models_miss():
    given = loosen_odd_class(TRUTH)
    estimates = make_judged_estimates(given)
    _, measured = learn_from_reference(
        given, estimates, weigh(given), Reference(dict(enumerate(TRUTH[:10])), range(10))
    )
    gate = create_audit(given, measured).summary()["gate"]
    assert gate["status"] == FAILED and gate["is_measured"] and gate["error_rate"] == pytest.approx(0.5)


@pytest.mark.parametrize(("corrupt", "kind"), [(loosen_odd_class, LOOSE_BOX), (skip_small_objects, MISSING)])
@pytest.mark.parametrize(("decision", "status"), [(None, INCONCLUSIVE), ("accept", FAILED), ("reject", PASSED)])
def test_decision_on_habit_sets_status_and_carries_over(corrupt, kind, decision, status):
    given = corrupt(TRUTH)
    evidence = weigh(given, NoisySource(TRUTH))
    audit = create_audit(given, evidence.estimates)
    if decision:
        getattr(audit, decision)(audit.to_pandas().query("habit != ''"))
    summary = audit.summary()
    assert summary["gate"]["status"] == status

    batch = corrupt(NEW_TRUTH)
    fitted = deserialize(serialize(evidence.model), EvidenceModel)
    estimates = weigh(batch, NoisySource(NEW_TRUTH), fitted=fitted).estimates
    findings = list_findings(batch, apply_habit_decisions(estimates, read_habit_acceptance(summary), CLASSES), 0.8)
    cases = {(finding.kind, finding.applied, bool(finding.habit)) for finding in findings if finding.confidence > 0.2}
    assert cases == {None: {(kind, False, True)}, "accept": {(kind, True, False)}, "reject": set()}[decision]


def test_moves_learned_from_reference_carry_over():
    given = loosen_odd_class(TRUTH)
    evidence = weigh(given, NoisySource(TRUTH))
    reference = Reference(dict(enumerate(TRUTH[:20])), range(10))
    model, _ = learn_from_reference(given, make_judged_estimates(given), evidence, reference)
    batch = loosen_odd_class(NEW_TRUTH[:1])
    batch_evidence = weigh(batch, NoisySource(NEW_TRUTH), fitted=evidence.model)
    revised = deserialize(serialize(model), ReferenceModel).apply(make_judged_estimates(batch), batch_evidence)
    applied = [finding for finding in list_findings(batch, revised.estimates, 0.8) if finding.applied]
    assert sorted(finding.row for finding in applied) == [1, 3, 5]
    for finding in applied:
        assert finding.box == pytest.approx(NEW_TRUTH[0].boxes[finding.row], abs=3)
