"""Audits and decision files of format 1, in which a decision was a yes or no to one index in a run's findings."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...data import Dataset
from ...data.records import ImageBoxes
from ...data.results.estimates import Estimates, compute_fingerprint
from ...data.validation.defects import Defect
from ...utils.errors import UsageError
from ..findings import KINDS, LOOSE_BOX, MISSING, SPURIOUS, WRONG_CLASS, Finding
from ..review.decisions import (
    ADD,
    ANNOTATION,
    CHANGE,
    DELETE,
    KEEP,
    OBJECT,
    Decision,
    Given,
    Ledger,
    Proposal,
    ShownBoxes,
    as_box,
    has_area,
)
from ..review.matching import EditHistory, ImageIndex, describe_annotations, group_by_key
from ..review.outcomes import Review
from ..review.resolution import DecisionResolver
from .layout import ESTIMATES, FORMAT_1_FILES, PAGE, STAGING, STATE
from .migration import Inheritance, get_page_image, migrate_findings, read_page_data
from .transaction import Transaction

UNKNOWN_REVIEWER = "an earlier review"


def parse_download(document: Mapping[str, Any], reviewer: str) -> Ledger:
    """Convert a download. Its entries have no time, and those on a wrong class lack the old class."""
    return Ledger(tuple(_parse_entry(entry, str(document["audit"]), reviewer) for entry in document["decisions"]))


def read_page_decisions(path: Path) -> Ledger:
    """Return the decisions that had been applied when a page was written, and the boxes that it showed."""
    page = read_page_data(path)
    if page["version"] != 1:
        return Ledger()
    findings = [
        Finding(KINDS[kind], image, row, confidence, box, label, bool(applied))
        for kind, image, row, confidence, box, label, applied, _ in page["findings"]
    ]
    images = {finding.image: get_page_image(page, finding.image) for finding in findings}
    decisions = []
    for key, is_accepted in page["decided"].items():
        finding = findings[int(key)]
        image = images[finding.image]
        decisions.append(_decide_finding(f"{page['audit']}-{key}", is_accepted, finding, image, page["classes"]))
    shown = group_by_key(
        (
            images[finding.image].name,
            as_box(images[finding.image].boxes[finding.row] if finding.row >= 0 else finding.box),
        )
        for finding in findings
    )
    return Ledger(tuple(decisions), shown=tuple(ShownBoxes(name, "", boxes) for name, boxes in shown.items()))


def is_incomplete(decision: Decision) -> bool:
    """Tell whether a decision is as a download had it: without the rank, the digest and perhaps the old class."""
    return bool(decision.only_kind and decision.given and not decision.given.duplicate_count)


def complete_decisions(ledger: Ledger, review: Review, inherited: Inheritance | None) -> Ledger:
    """Add to incomplete decisions what an audit knows of their annotations, so that they can be found in its copy."""
    index = review.index
    resolver = DecisionResolver(index, Ledger(tuple(filter(is_incomplete, ledger.decisions))))
    targets = {
        decision.id: (merged.image, merged.row) for merged in resolver.merged_decisions for decision in merged.decisions
    }

    def complete_decision(decision: Decision) -> Decision:
        if not is_incomplete(decision):
            return decision
        if inherited and (rebuilt := _rebuild_from_finding(decision, inherited, review)):
            return rebuilt
        image_index, row = targets.get(decision.id, (-1, -1))
        if row < 0 or index.find_by_name(decision.image) != [image_index] or not decision.given:
            return decision
        image = review.dataset.images[image_index]
        given = describe_annotations(image, review.dataset.classes)[row]
        is_edited = given.box != decision.given.box or given.label in EditHistory.from_decisions([decision]).labels
        if is_edited:
            return decision
        return decision._replace(given=given, digest=index.get_key(image_index), size=tuple(map(float, image.size)))

    return replace(ledger, decisions=tuple(map(complete_decision, ledger.decisions)))


def mark_duplicate_deletions(ledger: Ledger) -> Ledger:
    """Mark the incomplete deletions whose proposed box is the given one as deletions of a duplicate.

    In a corrected copy, such a decision would otherwise match the box that was kept.
    """

    def mark_decision(decision: Decision) -> Decision:
        given = decision.given
        if not (given and is_incomplete(decision) and decision.answer == DELETE):
            return decision
        if given.box != decision.proposals[0].box or not has_area(given.box):
            return decision
        return decision._replace(given=given._replace(duplicate_rank=1, duplicate_count=2, overlap_count=1))

    return replace(ledger, decisions=tuple(map(mark_decision, ledger.decisions)))


def migrate_audit(directory: Path, state: Mapping[str, Any], dataset: Dataset, ledger: Ledger) -> dict[str, Any]:
    """Return the fields of ``Audit`` for a stored state of format 1, with its decisions and those of ``ledger``."""
    audit_id = hashlib.sha256(json.dumps(state["findings"]).encode()).hexdigest()[:16]
    findings = [Finding(*row) for row in state["findings"]]
    if state["fingerprint"] == compute_fingerprint(dataset.images, dataset.classes):
        fields: dict[str, Any] = {
            "dataset": dataset,
            "estimates": Estimates.from_bytes(get_original_path(directory, ESTIMATES).read_bytes()),
            "findings": findings,
            "defects": [Defect(*row) for row in state["defects"]],
            "settings": {"contents": state.get("contents")},
            "inherited": Inheritance("", list(range(len(findings))), {}),
        }
    else:
        fields = migrate_findings(get_original_path(directory, PAGE), dataset, findings)
    inherited = fields["inherited"]._replace(id=audit_id)
    index = ImageIndex(fields["dataset"])
    stored = tuple(
        _decide_current_finding(f"{audit_id}-{key}", is_accepted, fields["findings"][position], index)
        for key, is_accepted in state["decisions"].items()
        if (position := inherited.positions[int(key)]) >= 0
    )
    stored_ids = {decision.id for decision in stored}
    others = tuple(decision for decision in ledger.decisions if decision.id not in stored_ids)
    return fields | {"inherited": inherited, "ledger": Ledger.merge([Ledger(stored), Ledger(others)])}


def stage_original_files(transaction: Transaction) -> None:
    """Copy the files of format 1 to ``state/format-1`` before they are replaced."""
    directory = transaction.directory
    if not (directory / FORMAT_1_FILES).exists():
        paths = [directory / name for name in (STATE, ESTIMATES, PAGE)]
        transaction.stage_files({Path(FORMAT_1_FILES, path.name): path for path in paths if path.exists()})
        transaction.add_step(Path(FORMAT_1_FILES), Path(STAGING, FORMAT_1_FILES))


def get_original_path(directory: Path, name: str) -> Path:
    originals = directory / FORMAT_1_FILES
    return originals / Path(name).name if originals.exists() else directory / name


def _rebuild_from_finding(decision: Decision, inherited: Inheritance, review: Review) -> Decision | None:
    """Return the complete decision on the finding whose index is in the id of ``decision``."""
    match = re.fullmatch(rf"(?P<prefix>{inherited.id}-(?P<index>\d+))-(?P<answer>yes|no)", decision.id)
    if not match or int(match["index"]) >= len(inherited.positions):
        return None
    position = inherited.positions[int(match["index"])]
    if position < 0:
        return None
    finding = review.findings[position]
    rebuilt = _decide_current_finding(match["prefix"], match["answer"] == "yes", finding, review.index)
    # The index alone is not trusted, since the file may have been edited.
    label = decision.label if decision.label in review.dataset.classes else rebuilt.label
    is_same = (rebuilt.answer, rebuilt.label, rebuilt.box) == (decision.answer, label, decision.box)
    if is_same and finding.image in review.index.find_by_name(decision.image):
        return rebuilt._replace(reviewer=decision.reviewer)
    return None


def _decide_current_finding(id_prefix: str, is_accepted: bool, finding: Finding, index: ImageIndex) -> Decision:
    image = index.dataset.images[finding.image]._replace(name=index.names[finding.image])
    decision = _decide_finding(id_prefix, is_accepted, finding, image, index.dataset.classes)
    return decision._replace(digest=index.get_key(finding.image))


def _decide_finding(
    id_prefix: str, is_accepted: bool, finding: Finding, image: ImageBoxes, classes: Sequence[str]
) -> Decision:
    proposal = Proposal(finding.kind, finding.confidence, classes[finding.label], as_box(finding.box), finding.applied)
    if finding.row >= 0:
        given = describe_annotations(image, classes)[finding.row]
    else:
        given = Given(proposal.label, proposal.box, duplicate_count=1)
    decision = _create_decision(id_prefix, UNKNOWN_REVIEWER, is_accepted, image.name, given, proposal)
    return decision._replace(size=tuple(map(float, image.size)))


def _parse_entry(entry: Mapping[str, Any], audit_id: str, reviewer: str) -> Decision:
    kind = entry["kind"]
    label = str(entry["label"])
    if not (isinstance(entry["finding"], int) and isinstance(entry["accepted"], bool) and kind in KINDS and label):
        raise UsageError(f"the decision on finding {entry['finding']!r} is malformed")
    given = Given(None if kind == WRONG_CLASS else label, as_box(entry["given"]))
    proposal = Proposal(kind, 0, label, as_box(entry["box"]), True)
    id_prefix = f"{audit_id}-{entry['finding']}"
    return _create_decision(id_prefix, reviewer, entry["accepted"], str(entry["image"]), given, proposal)


def _create_decision(
    id_prefix: str, reviewer: str, is_accepted: bool, image_name: str, given: Given, proposal: Proposal
) -> Decision:
    kind = proposal.kind
    return Decision(
        id=f"{id_prefix}-{'yes' if is_accepted else 'no'}",
        reviewer=reviewer,
        timestamp="",
        subject=OBJECT if kind == MISSING else ANNOTATION,
        answer={MISSING: ADD, SPURIOUS: DELETE}.get(kind, CHANGE) if is_accepted else KEEP,
        image=image_name,
        given=given,
        label=proposal.label if is_accepted and kind in (WRONG_CLASS, MISSING) else None,
        box=proposal.box if is_accepted and kind in (LOOSE_BOX, MISSING) else None,
        proposals=(proposal,),
        only_kind=kind,
    )
