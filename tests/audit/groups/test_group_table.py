import csv
import json

import pytest
from grouped_audits import FORMULA_NAME, write_grouped_audit
from reviews import FREE, build_class_directories, make_decision, save_decisions, write_audit

from noisy_det.audit.audit import Audit, load_audit
from noisy_det.audit.groups.assignment import check_group_field
from noisy_det.audit.review.apply import apply
from noisy_det.data.results.estimates import UNKNOWN, Estimates
from noisy_det.utils.errors import UsageError

KIND_COLUMNS = "wrong_class", "loose_box", "spurious", "missing"


@pytest.fixture
def audit(tmp_path, out):
    return write_grouped_audit(tmp_path / "in", out)


def read_groups(out):
    with (out / "groups.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["group"]: row for row in csv.DictReader(file)}


def test_table_ranks_groups_and_escapes_names(audit, out):
    groups = read_groups(out)
    assert {name: row["annotations"] for name, row in groups.items()} == {
        "'" + FORMULA_NAME: "11",
        "(none)": "2",
        "Ann": "11",
    }
    worst = next(iter(groups.values()))
    assert float(worst["unadjusted_error_rate"]) == pytest.approx(6 * 0.9 / 11, abs=1e-4)
    assert float(worst["error_rate_low"]) < float(worst["error_rate"]) < float(worst["error_rate_high"])
    assert sum(float(worst[kind]) for kind in KIND_COLUMNS) == pytest.approx(float(worst["error_rate"]), abs=1e-3)
    assert FORMULA_NAME.replace("\n", " ") in str(audit)


def test_apply_updates_rates_with_decisions(audit, out, tmp_path):
    decisions = [make_decision(audit, image, 1, "keep") for image in range(6)]
    decisions += [make_decision(audit, 7, FREE, "add"), make_decision(audit, 8, 0, "delete")]
    summary = apply(out, save_decisions(tmp_path / "decisions.json", *decisions))
    groups = read_groups(out)
    assert next(iter(groups)) == "Ann"
    assert float(groups["Ann"]["unadjusted_error_rate"]) == pytest.approx(2 / 12, abs=1e-4)
    assert float(groups["'" + FORMULA_NAME]["unadjusted_error_rate"]) == 0
    assert load_audit(out).summary()["groups"] == summary["groups"]


def test_apply_works_after_field_is_removed(audit, out, tmp_path):
    content = json.loads((tmp_path / "in/set.json").read_text())
    for annotation in content["annotations"]:
        annotation.pop("annotator", None)
    (tmp_path / "in/set.json").write_text(json.dumps(content))
    assert [record["group"] for record in apply(out)["groups"]] == ["(none)"]


def test_unjudged_audit_has_blank_rates(audit, tmp_path):
    estimates = Estimates.unjudged(audit.dataset.images)
    estimates.bounds[:] = UNKNOWN
    Audit(audit.dataset, estimates, [], settings=audit.settings).write(tmp_path / "unjudged")
    assert {row["error_rate"] for row in read_groups(tmp_path / "unjudged").values()} == {""}


def test_classification_groups_by_directory(tmp_path, out):
    write_audit(build_class_directories(tmp_path / "in"), out, [], settings={"group_by": "directory"})
    groups = read_groups(out)
    assert sorted(groups) == ["cat", "dog", "truck", "zebra"]
    assert groups["cat"].keys() & {*KIND_COLUMNS} == {"wrong_class"}


def test_unknown_field_lists_fields(audit):
    with pytest.raises(UsageError, match=r"no field 'anotator'.*annotator.*directory"):
        check_group_field(audit.dataset, "anotator")
