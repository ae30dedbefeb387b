"""Reviewers' decisions, and their JSON format, which the page's download and an audit's ledger share."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Any, NamedTuple

from ...data.masks.encoding import Runs
from ...utils.errors import UsageError, check_version
from ..findings import KINDS

FORMAT_VERSION = 3
STORED_NAMES = {
    "duplicate_rank": "nth",
    "duplicate_count": "of",
    "overlap_count": "near",
    "reviewer": "who",
    "timestamp": "when",
    "only_kind": "only",
    "is_completion": "complete",
}
WHOLE_BOX = (0.0, 0.0, 0.0, 0.0)

ANNOTATION = "annotation"
OBJECT = "object"
IMAGE = "image"

KEEP = "keep"
CHANGE = "change"
DELETE = "delete"
ADD = "add"
CHECKED = "checked"
ANSWERS = {ANNOTATION: (KEEP, CHANGE, DELETE, CHECKED), OBJECT: (KEEP, ADD), IMAGE: (KEEP, DELETE, CHECKED)}

Box = tuple[float, ...]


class Given(NamedTuple):
    """An annotation as its reviewer saw it, or the proposed class and box of an unannotated object.

    Attributes:
        label: The class name, or ``None`` if the file does not record it.
        box: In pixels. In classification, the unit square.
        duplicate_rank: Its index among the image's annotations with exactly this class and box.
        duplicate_count: The number of those, or 0 if the file does not record it.
        overlap_count: How many other annotations overlapped it at an IoU above 0.5.
    """

    label: str | None
    box: Box
    duplicate_rank: int = 0
    duplicate_count: int = 0
    overlap_count: int = 0

    @property
    def identity(self) -> tuple[str | None, Box, int]:
        """The fields that distinguish it from the other annotations of its image."""
        return self.label, self.box, self.duplicate_rank


class Proposal(NamedTuple):
    """A finding that the reviewer saw. ``confidence`` is the model's, before any recalibration, or 0 if unknown."""

    kind: str
    confidence: float
    label: str
    box: Box
    applied: bool


class Decision(NamedTuple):
    """One reviewer's answer on one subject, with enough about that subject to find it again in another run.

    Attributes:
        id: Unique among all decisions.
        reviewer: The reviewer's name.
        timestamp: The time in UTC, as ISO 8601, or empty if the file does not record it.
        subject: An ``annotation``, an unannotated ``object``, or a whole ``image``.
        answer: One of ``ANSWERS``. ``checked`` keeps whatever no other answer changes.
        image: The image's name.
        given: ``None`` for a whole image.
        label: The correct class, for ``change`` and ``add``.
        box: The correct box, for ``change`` and ``add``.
        digest: Of the image's content, by which it is found under a new name. Empty if unknown.
        size: The image's width and height, which the boxes refer to.
        proposals: What the model had proposed.
        replaces: The ids of the decisions that the reviewer saw, and overruled or confirmed.
        only_kind: The one kind of finding that was answered, or empty if all were.
        bulk: Whether it was made for a whole group at once, and so is weak evidence on this member.
        mask: The correct mask, for ``change`` and ``add``, if it is not the given one. Where the reviewer gave only a
            box, the segmenter's mask is filled in before the decision enters a ledger.
        habit: The description of the habit, if the decision was made on all its findings at once. A decision on this
            member alone overrides it.
        is_completion: Whether it is one of the ``checked`` decisions, on an image and on each of its annotations, that
            mark the image complete. Their ids start with that of the decision on the image.
    """

    id: str
    reviewer: str
    timestamp: str
    subject: str
    answer: str
    image: str
    given: Given | None = None
    label: str | None = None
    box: Box | None = None
    digest: str = ""
    size: Box = ()
    proposals: tuple[Proposal, ...] = ()
    replaces: tuple[str, ...] = ()
    only_kind: str = ""
    bulk: bool = False
    mask: Runs | None = None
    habit: str = ""
    is_completion: bool = False

    def to_json(self) -> dict[str, Any]:
        return _encode_record(self) | {
            "given": self.given and _encode_record(self.given),
            "proposals": list(map(_encode_record, self.proposals)),
        }

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> "Decision":
        given = entry.get("given")
        decision = _decode_record(cls, entry)._replace(
            given=given and _decode_record(Given, given)._replace(box=as_box(given["box"])),
            box=entry.get("box") and as_box(entry["box"]),
            size=tuple(map(float, entry.get("size", ()))),
            proposals=tuple(
                _decode_record(Proposal, proposal)._replace(box=as_box(proposal["box"]))
                for proposal in entry.get("proposals", ())
            ),
            replaces=tuple(map(str, entry.get("replaces", ()))),
            mask=Runs.from_json(entry.get("mask")),
        )
        if not decision._is_valid():
            raise UsageError(f"the decision on {decision.image!r} is malformed")
        return decision

    def _is_valid(self) -> bool:
        given = self.given
        texts = self.id, self.reviewer, self.timestamp, self.image, self.digest, self.label or "", self.only_kind
        counts = (given.duplicate_rank, given.duplicate_count, given.overlap_count) if given else ()
        required_values = {CHANGE: self.label or self.box, ADD: self.label and self.box}
        return (
            all(isinstance(text, str) for text in (*texts, self.habit))
            and self.answer in ANSWERS.get(self.subject, ())
            and bool(required_values.get(self.answer, True))
            and (self.subject == IMAGE) == (not given)
            and all(isinstance(count, int) and count >= 0 for count in counts)
            and (not self.box or self.box == (given and given.box) or has_area(self.box))
            and (not self.mask or (self.answer in (CHANGE, ADD) and bool(self.box)))
            and (not self.is_completion or self.answer == CHECKED)
            and len(self.size) in (0, 2)
            and all(proposal.kind in KINDS and 0 <= proposal.confidence <= 1 for proposal in self.proposals)
        )


class ShownBoxes(NamedTuple):
    """The boxes of one image that a run's page showed findings on. An issue of the whole image is ``WHOLE_BOX``."""

    image: str
    digest: str
    boxes: Sequence[Sequence[float]]


@dataclass(frozen=True)
class Ledger:
    """An append-only set of decisions, so files can be merged in any order and any number of times.

    Attributes:
        decisions: In order of time, replaced ones included.
        withdrawn: The ids of those that their reviewer has undone.
        shown: What the reviewed pages showed, which tells a rerun what is new.
    """

    decisions: tuple[Decision, ...] = ()
    withdrawn: frozenset[str] = frozenset()
    shown: tuple[ShownBoxes, ...] = field(default=(), compare=False, repr=False)

    @classmethod
    def merge(cls, ledgers: Iterable["Ledger"]) -> "Ledger":
        ledgers = list(ledgers)
        # A decision can come twice: from its file, and with more detail from the audit that it was applied to.
        decisions = sorted({decision for ledger in ledgers for decision in ledger.decisions}, key=_get_detail_key)
        distinct = {_get_identity_key(decision): decision for decision in decisions}
        return cls(
            sort_by_time(distinct.values()),
            frozenset().union(*(ledger.withdrawn for ledger in ledgers)),
            tuple(entry for ledger in ledgers for entry in ledger.shown),
        )

    def get_active_decisions(self) -> list[Decision]:
        """Return the decisions that were neither undone nor replaced. A later edit leaves an image complete."""
        valid = [decision for decision in self.decisions if decision.id not in self.withdrawn]
        replaced_ids = {replaced_id for decision in valid for replaced_id in decision.replaces}
        return [decision for decision in valid if decision.is_completion or decision.id not in replaced_ids]

    def to_json(self) -> dict[str, Any]:
        decisions = [decision.to_json() for decision in self.decisions]
        return {"version": FORMAT_VERSION, "decisions": decisions, "withdrawn": sorted(self.withdrawn)}

    def to_bytes(self) -> bytes:
        return json.dumps(self.to_json() | {"shown": self.shown}).encode()

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> "Ledger":
        check_version(int(document["version"]), FORMAT_VERSION)
        shown = document.get("shown", ())
        return cls(
            tuple(map(Decision.from_json, document["decisions"])),
            frozenset(map(str, document.get("withdrawn", ()))),
            tuple(ShownBoxes(str(name), str(digest), list(map(as_box, boxes))) for name, digest, boxes in shown),
        )


def as_box(values: Iterable[Any]) -> Box:
    box = tuple(round(float(value), 2) for value in values)
    if len(box) != 4 or not all(map(math.isfinite, box)):
        raise UsageError(f"{list(box)} is not a box of four finite numbers")
    return box


def has_area(box: Box) -> bool:
    x1, y1, x2, y2 = box
    return x1 < x2 and y1 < y2


def sort_by_time(decisions: Iterable[Decision]) -> tuple[Decision, ...]:
    return tuple(sorted(decisions, key=lambda decision: (decision.timestamp, decision.id, repr(decision))))


def format_timestamp(time: datetime) -> str:
    """Format a time as the page does, so that timestamps can be compared as strings."""
    return time.astimezone(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _encode_record(record: Any) -> dict[str, Any]:
    return {STORED_NAMES.get(name, name): value for name, value in record._asdict().items()}


def _decode_record(record_type: Any, entry: Mapping[str, Any]) -> Any:
    """Build a named tuple. Unknown keys are ignored, and a missing required one raises ``KeyError``."""
    keys = {name: STORED_NAMES.get(name, name) for name in record_type._fields}
    optional = record_type._field_defaults
    return record_type(**{name: entry[key] for name, key in keys.items() if key in entry or name not in optional})


def _get_identity_key(decision: Decision) -> tuple[Any, ...]:
    """The id alone is not trusted, or a script that repeats one would lose decisions."""
    given_box = decision.given and decision.given.box
    return decision.id, decision.image.rpartition("/")[2], given_box, decision.answer, decision.label, decision.box


def _get_detail_key(decision: Decision) -> tuple[Any, ...]:
    has_rank = bool(decision.given and decision.given.duplicate_count)
    return has_rank, bool(decision.mask), bool(decision.proposals), repr(decision)
