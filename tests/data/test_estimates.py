import pytest
import safetensors.numpy
from helpers import ROOT

from noisy_det.data.records import ImageBoxes
from noisy_det.data.results.consensus import Answer, ClassAgreement, ConsensusReport, Dispute, LabellingReliability
from noisy_det.data.results.estimates import Estimates, read_format_version

STORED = (ROOT / "tests/stored/estimates_v2.safetensors").read_bytes()


def test_format_2_keeps_bounds_and_unknown_rates():
    estimates = Estimates.from_bytes(STORED)
    assert estimates.rates() == {"wrong class": 0, "loose box": 0.25, "spurious": 0, "missing": None}
    assert estimates.bounds[1].tolist() == pytest.approx([0.1, 0.4])
    assert estimates.is_review_only.tolist() == [False, True]


def test_format_1_has_no_review_only_rows():
    arrays = {name: array for name, array in safetensors.numpy.load(STORED).items() if name not in ("held", "bounds")}
    estimates = Estimates.from_bytes(safetensors.numpy.save(arrays | {"version": arrays["version"] - 1}))
    assert estimates.rates()["loose box"] == 0.25 and not estimates.is_review_only.any() and not estimates.intervals()


def test_no_rate_is_known_where_nothing_was_judged():
    estimates = Estimates.unjudged([ImageBoxes.from_rows("a", (9, 9), [((0, 0, 4, 4), 0, False)])])
    assert set(estimates.rates().values()) == {None}


def test_format_4_has_no_consensus():
    stored = next((ROOT / "tests/stored/audit_v4").rglob("estimates.safetensors")).read_bytes()
    assert read_format_version(stored) == 4
    assert Estimates.from_bytes(stored).consensus is None


def test_consensus_report_round_trip():
    estimates = Estimates.from_bytes(STORED)
    estimates.consensus = ConsensusReport(
        [LabellingReliability("ann", 1, 2, {"missing": None})],
        [ClassAgreement("cat", 2, 0.5, {"class": 1})],
        [Dispute(0, -1, [0, 0, 4, 4], [Answer(0, None, None)])],
    )
    restored = Estimates.from_bytes(estimates.to_bytes()).consensus
    assert restored == estimates.consensus
    assert restored.disputes[0].answers[0].label is None
