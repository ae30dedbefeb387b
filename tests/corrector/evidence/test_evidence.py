import numpy as np
import pytest
import torch
from evidence_fixtures import NoisySource, make_judged_estimates, make_truth, scale_boxes, select_annotations, weigh

from noisy_det.audit.findings import LOOSE_BOX, MISSING, SPURIOUS, list_findings
from noisy_det.corrector.evidence.config import TrustConfig, UpdateConfig
from noisy_det.corrector.evidence.habits import describe_offsets
from noisy_det.corrector.evidence.update import fit_log_ratios, update_probabilities
from noisy_det.data.results.estimates import Estimates

TRUTH = make_truth()


def list_applied(images, estimates, threshold=0.8):
    return [finding for finding in list_findings(images, estimates, threshold) if finding.applied]


def test_no_source_leaves_estimates_unchanged():
    assert weigh(TRUTH).estimates.to_bytes() == make_judged_estimates(TRUTH).to_bytes()


def test_correct_annotations_get_no_edit_or_habit():
    estimates = weigh(TRUTH, NoisySource(TRUTH)).estimates
    assert estimates.report.sources[0].labels == (0, 1)
    assert not estimates.report.habits and not list_applied(TRUTH, estimates, 0.3)


def test_loose_class_is_a_habit_that_is_never_applied():
    given = [image._replace(boxes=scale_boxes(image.boxes, 1 + 0.3 * image.labels)) for image in TRUTH]
    estimates = Estimates.from_bytes(weigh(given, NoisySource(TRUTH)).estimates.to_bytes())
    (habit,) = estimates.report.habits
    assert (habit.kind, habit.label) == (LOOSE_BOX, 1) and "wider" in habit.description
    assert (estimates.habit == 0).tolist() == [bool(label) for image in given for label in image.labels]
    findings = list_findings(given, estimates, 0)
    assert findings[0].box == pytest.approx(TRUTH[findings[0].image].boxes[findings[0].row], abs=6)
    assert not any(finding.applied for finding in findings if finding.label == 1)


def test_box_with_a_doubtful_class_joins_no_habit():
    given = [image._replace(boxes=scale_boxes(image.boxes, 1.3)) for image in TRUTH]
    estimates = make_judged_estimates(given)
    given[0] = given[0]._replace(labels=1 - given[0].labels)
    habit = weigh(given, NoisySource(TRUTH), estimates=estimates).estimates.habit
    assert (habit[:6] < 0).all() and (habit[6:] >= 0).all()


def test_habitually_skipped_objects_are_listed_as_a_habit():
    given = [select_annotations(image, (image.boxes[:, 3] > 80) | (image.labels == 1)) for image in TRUTH]
    skipped_count = sum(len(true.labels) - len(image.labels) for true, image in zip(TRUTH, given, strict=True))
    estimates = weigh(given, NoisySource(TRUTH)).estimates
    (habit,) = estimates.report.habits
    assert (habit.kind, habit.label) == (MISSING, 0)
    assert int(habit.description.split()[2]) == pytest.approx(40, abs=3)
    assert len(estimates.found_image) == skipped_count and not estimates.found_labels.any()
    assert len(list_applied(given, estimates)) <= 0.1 * skipped_count


@pytest.fixture
def with_omissions():
    rng = np.random.default_rng(0)
    given = [select_annotations(image, rng.random(6) > 0.15) for image in TRUTH]
    return given, sum(6 - len(image.labels) for image in given), NoisySource(TRUTH, false_positive_count=4)


def test_omissions_outrank_false_positives(with_omissions):
    given, skipped_count, source = with_omissions
    estimates = weigh(given, source).estimates
    is_object = estimates.found_boxes[np.argsort(-estimates.found_similarity), 1] < 100
    assert is_object.sum() == skipped_count and is_object[:skipped_count].mean() >= 0.5


@pytest.mark.xfail(
    reason="The calibrator adds few objects on the word of one source that the corrector does not support"
)
def test_random_omissions_are_added(with_omissions):
    given, skipped_count, source = with_omissions
    assert 0.5 * skipped_count <= len(list_applied(given, weigh(given, source).estimates, 0.5)) <= skipped_count


def test_nothing_is_added_if_the_corrector_abstained(with_omissions):
    given, _, source = with_omissions
    assert not list_applied(given, weigh(given, source, estimates=Estimates.unjudged(given)).estimates, 0.5)


def test_detection_on_an_ignored_object_is_not_missing():
    given = [image._replace(is_ignored=np.arange(6) == 2) for image in TRUTH]
    assert not len(weigh(given, NoisySource(TRUTH)).estimates.found_image)


def test_unmatched_source_class_proposes_nothing():
    given = [select_annotations(image, image.labels == 0) for image in TRUTH]
    assert not len(weigh(given, NoisySource(TRUTH)).estimates.found_image)


def test_probe_declines_an_unrelated_source_early():
    elsewhere = [image._replace(boxes=image.boxes + np.array([0, 100, 0, 100])) for image in TRUTH]
    source = NoisySource(elsewhere, is_costly=True)
    estimates = weigh(TRUTH, source).estimates
    assert len(source.calls) == TrustConfig().min_probe_images
    assert estimates.report.sources[0].labels == () and not len(estimates.found_image)


def test_second_costly_source_runs_only_for_unknown_classes():
    first = NoisySource([select_annotations(image, np.arange(6) != 1) for image in TRUTH], is_costly=True)
    second = NoisySource(TRUTH, is_costly=True)
    weigh(TRUTH, first, second)
    assert set(first.calls) == set(range(len(TRUTH))) and not second.calls


def test_trusted_annotations_get_no_suggestion():
    given = [image._replace(boxes=scale_boxes(image.boxes, 1.3)) for image in TRUTH]
    assert not weigh(given, NoisySource(TRUTH), trusted=np.ones(360, bool)).estimates.better_box.any()


def test_model_made_annotations_lose_duplicates_and_have_no_habits():
    given = []
    for image in TRUTH:
        doubled = select_annotations(image, [0, 1, 2, 3, 4, 5, 0])
        given.append(doubled._replace(boxes=scale_boxes(doubled.boxes, 1.3), scores=np.linspace(0.99, 0.9, 7)))
    estimates = weigh(given, NoisySource(TRUTH)).estimates
    applied = list_applied(given, estimates, 0.5)
    assert [finding.row for finding in applied if finding.kind == SPURIOUS] == [6] * len(given)
    assert not estimates.report.habits and sum(finding.kind == LOOSE_BOX for finding in applied) > 3 * len(given)


def test_source_without_detections_is_declined():
    empty = [select_annotations(image, np.zeros(6, bool)) for image in TRUTH]
    assert weigh(TRUTH, NoisySource(empty)).estimates.report.sources[0].labels == ()


@pytest.mark.parametrize("is_informative", [True, False])
def test_update_follows_only_an_informative_source(is_informative):
    prior = torch.rand(4000)
    is_error = torch.rand(4000) < prior
    bins = is_error ^ (torch.rand(4000) < (0.1 if is_informative else 0.5))
    evidence = prior, bins.long(), torch.ones(4000, dtype=torch.bool)
    posterior = update_probabilities(*evidence, fit_log_ratios(*evidence, UpdateConfig()))
    prior_loss, posterior_loss = ((values - is_error.float()).square().mean() for values in (prior, posterior))
    assert posterior_loss < 0.7 * prior_loss if is_informative else (posterior - prior).abs().max() < 0.05


def test_describe_offsets_names_size_and_position():
    assert describe_offsets(torch.tensor([-0.1, 0, -0.1, 0])) == "boxes are 25% wider than the object"
    assert describe_offsets(torch.tensor([0, 0.2, 0, -0.2])) == "boxes are 20% lower than the object"
