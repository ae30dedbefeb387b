"""The ``Audit`` class: a data set's findings and its reviewers' decisions."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..data import Dataset
from ..data.records import EditedBoxes
from ..data.results.estimates import Estimates, compute_fingerprint, compute_mask_fingerprint
from ..data.results.image_issues import ImageIssue
from ..data.results.scores import Validation
from ..data.validation.defects import Defect
from ..utils.errors import UsageError
from ..utils.messages import logger
from ..utils.output import check_output_directory, replace_file, stage_output
from .batch import summarize_batch
from .findings import Finding
from .gate import summarize_gate
from .library_export import export_dataset
from .notebook.decisions import decide_rows
from .notebook.gallery import Gallery, draw_gallery
from .notebook.overview import render_overview
from .notebook.selection import list_frame_rows, select_rows
from .report import html, thumbnails
from .review.calibration import Calibration
from .review.decisions import ANNOTATION, KEEP, OBJECT, Decision, Given, Ledger, Proposal, as_box
from .review.outcomes import Review, ReviewItem
from .review.table_decisions import DecisionTable
from .storage import format_1, tables
from .storage.corrected_copy import stage_corrected_copy
from .storage.layout import (
    DATASET,
    ESTIMATES,
    FINDINGS_TABLE,
    IMAGES_TABLE,
    INDEPENDENT_ESTIMATES,
    LEDGER,
    MODELS,
    PAGE,
    STATE,
    SUMMARY,
)
from .storage.migration import Inheritance
from .storage.state import (
    FORMAT_VERSION,
    READER_VERSION,
    load_original_dataset,
    read_audit_fields,
    read_ledger,
    read_state,
)
from .storage.transaction import (
    Transaction,
    compute_checksum,
    compute_file_checksum,
    open_transaction,
)
from .storage.updates import check_input_is_outside, plan_table_backup
from .summary import build_summary, format_summary, list_notices

if TYPE_CHECKING:
    import pandas

    from .notebook.selection import Rows

SHOWN_ROW_COUNT = 12
DEFAULT_REVIEWER = "notebook"


@dataclass(repr=False, eq=False)
class Audit:
    """The errors of a data set, by the model's findings and by reviewers' decisions, which override them.

    Attributes:
        dataset: The judged data set.
        estimates: The model's estimates for each annotation.
        findings: The suspected errors, most likely first, before any decision.
        defects: The errors that are found without a model.
        settings: The settings that the result depends on, as JSON values.
        image_faults: Duplicates, leaks and other issues of whole images.
        validation: The trained model's scores, if any.
        ledger: The reviewers' decisions.
        calibration: The shifts that earlier decisions have applied to the findings' confidences.
        new: Indices of the findings, and after them the image issues, that the last run did not show. ``None`` in a
            first run.
        link: Whether the corrected copy's images are hard links.
        inherited: What a migrated audit keeps of its original.
        sample_indices: The images that ``noisy-det sample`` has selected for correction.
        reference_indices: The images whose correct annotations the run was given.
        models: The serialized fitted models, which judge new batches.
        independent_estimates: The estimates without the user's predictions, if the run was given any.
    """

    dataset: Dataset
    estimates: Estimates
    findings: list[Finding]
    defects: Sequence[Defect] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    image_faults: Sequence[ImageIssue] = ()
    validation: Validation | None = None
    ledger: Ledger = field(default_factory=Ledger)
    calibration: Calibration = field(default_factory=Calibration)
    new: Sequence[int] | None = None
    link: bool = False
    inherited: Inheritance | None = None
    sample_indices: Sequence[int] = ()
    reference_indices: Sequence[int] = ()
    models: bytes = b""
    independent_estimates: Estimates | None = None
    _review: Review | None = field(default=None, init=False)
    # The directories that hold this audit, each with the data set as it was passed, on which a migration depends.
    _directories: dict[Path, Dataset] = field(default_factory=dict, init=False)

    @property
    def review(self) -> Review:
        """The findings and decisions combined. It is cached until one of its inputs is reassigned."""
        review = self._review
        if not (
            review
            and review.dataset is self.dataset
            and review.findings is self.findings
            and review.ledger is self.ledger
            and review.image_issues is self.image_faults
        ):
            review = Review(self.dataset, self.findings, self.ledger, self.image_faults)
            self._review = review
        return review

    @property
    def removed(self) -> list[int]:
        """The indices of the images that reviewers have removed."""
        return self.review.removed

    def edits(self) -> list[EditedBoxes]:
        """Return each image's annotations as the corrected data set has them."""
        return self.review.edits()

    def create_proposal(self, finding: Finding) -> Proposal:
        classes = self.dataset.classes
        confidence = self.calibration.get_raw_confidence(finding, classes)
        return Proposal(finding.kind, confidence, classes[finding.label], as_box(finding.box), finding.applied)

    def create_decision_template(self, item: ReviewItem, given: Given) -> Decision:
        """Return a decision to keep the annotation of ``item`` as given, with no id, reviewer or time yet."""
        review = self.review
        return Decision(
            id="",
            reviewer="",
            timestamp="",
            subject=ANNOTATION if item.row >= 0 else OBJECT,
            answer=KEEP,
            image=review.index.names[item.image],
            given=given,
            digest=review.index.get_key(item.image),
            size=tuple(map(float, self.dataset.images[item.image].size)),
            proposals=tuple(self.create_proposal(review.outcomes[index].finding) for index in item.members),
            replaces=tuple(decision.id for decision in item.merged_decision.decisions) if item.merged_decision else (),
        )

    def summary(self) -> dict[str, Any]:
        """Return the contents of ``summary.json``."""
        inherited = self.inherited.summary if self.inherited else {}
        group_by = self.settings.get("group_by")
        summary = build_summary(
            self.review, self.estimates, self.defects, self.validation, self.calibration, inherited, group_by
        )
        return summary | summarize_batch(self.estimates) | summarize_gate(self.review, self.estimates, self.settings)

    def to_pandas(self) -> "pandas.DataFrame":
        """Return the rows of ``findings.csv``, most likely first. The index holds each row's id."""
        import pandas

        return pandas.DataFrame(list_frame_rows(self.review), columns=tables.FINDING_COLUMNS)

    def export_dataset(self, output_directory: str | Path | None = None) -> Any:
        """Return the corrected data set as a new Hugging Face, torchvision, supervision or FiftyOne object.

        It has the type of the object that was loaded, which is not modified. A FiftyOne clone also has the findings.

        Args:
            output_directory: Only for a ``VOCDetection``: a new directory for the XML files that change.
        """
        return export_dataset(self.review, output_directory)

    def show(self, rows: "Rows | None" = None, limit: int | None = SHOWN_ROW_COUNT) -> Gallery:
        """Draw findings before and after their edit, for a notebook to display.

        Args:
            rows: A filtered or sorted part of ``to_pandas()``, one of its rows, a boolean mask, or ids from its
                index. The default is all rows.
            limit: The maximum number of findings to draw, or ``None`` for all.
        """
        selected = select_rows(self.review, slice(None) if rows is None else rows)
        return draw_gallery(self.review, selected, limit, next(iter(self._directories), None))

    def accept(self, rows: "Rows", by: str = DEFAULT_REVIEWER) -> None:
        """Accept the edits that ``rows`` propose. ``write`` stores the decisions.

        Args:
            rows: As for ``show``. An overwritten ``new_class`` or ``new_x1`` to ``new_y2`` replaces the proposed value.
            by: The reviewer's name.
        """
        self._record_answers(rows, True, by)

    def reject(self, rows: "Rows", by: str = DEFAULT_REVIEWER) -> None:
        """Reject the edits that ``rows`` propose, and revert those that were applied. ``write`` stores the decisions.

        Args:
            rows: As for ``show``.
            by: The reviewer's name.
        """
        self._record_answers(rows, False, by)

    def _record_answers(self, rows: "Rows", is_accepted: bool, reviewer: str) -> None:
        previous = self.review
        added = decide_rows(previous, self.calibration, select_rows(previous, rows), is_accepted, reviewer)
        self.ledger = Ledger.merge([self.ledger, added])
        self._log_new_notices(previous)

    def _log_new_notices(self, previous: Review) -> None:
        known_notices = set(list_notices(previous))
        for notice in list_notices(self.review):
            if notice not in known_notices:
                logger.warning(notice)

    def __repr__(self) -> str:
        return format_summary(self.summary())

    def _repr_html_(self) -> str:
        return render_overview(self.summary(), self.review)

    def write(self, out: str | Path | None = None, link: bool = False) -> Path:
        """Write the corrected data set, the tables and the review page atomically, and return their directory.

        Args:
            out: A new or empty directory, or one that this audit was opened from or written to. The default is the
                first of those. Such a directory is updated as by ``noisy-det apply``, so it keeps the decisions and
                manual edits that were made there in the meantime.
            link: Whether a new directory's images are hard links.
        """
        if out is None and not self._directories:
            raise UsageError("This audit has no directory yet, so write needs out.")
        target = next(iter(self._directories)) if out is None else Path(out)
        if target.resolve() in self._directories and (target / STATE).is_file():
            self._write_decisions(target)
            return target
        self.dataset.validate_output_directory(target)
        self.link = link
        self.inherited = self.inherited and self.inherited._replace(has_old_copy=False)
        with stage_output(target) as directory:
            (directory / STATE).parent.mkdir(parents=True)
            self.dataset.write(directory / DATASET, self.edits(), link=link, removed=self.removed)
            if self.models:
                replace_file(directory / MODELS, self.models)
            for name, content in self._render_files(directory).items():
                replace_file(directory / name, content)
        self._directories[target.resolve()] = self.dataset
        return target

    def _write_decisions(self, directory: Path) -> None:
        """Add the ledger to the audit that ``directory`` holds now, which another process may have updated."""
        self.dataset.require_images()
        check_input_is_outside(self.dataset, directory / DATASET)
        previous = self.review
        with open_transaction(directory) as transaction:
            stored = load_audit(directory, self._directories[directory.resolve()])
            if json.dumps(stored.findings) != json.dumps(self.findings):
                raise UsageError(f"{directory} now holds the findings of another run. Write to a new directory.")
            edited_tables = stored.find_edited_tables(directory)
            table_ledgers = [
                table.read_answers(stored.review, stored.calibration)
                for name in edited_tables
                if (table := DecisionTable(directory / name)).has_answers
            ]
            ledger = Ledger.merge([stored.ledger, *table_ledgers, self.ledger])
            updated = replace(stored, ledger=ledger, validation=self.validation or stored.validation)
            copy_notices = updated.stage_update(transaction, stored, edited_tables)
        self.ledger = ledger
        self._log_new_notices(previous)
        for notice in copy_notices:
            logger.warning(notice)

    def update(self, out: str | Path) -> None:
        """Write all but ``dataset/`` again, with any decisions that were applied there in the meantime.

        A manually edited table stays as it is, for the next ``apply`` to read.
        """
        directory = Path(out)
        with open_transaction(directory) as transaction:
            if read_state(directory)["version"] > 1:
                ledger = Ledger.merge([self.ledger, read_ledger(directory)])
                self.ledger = self.ledger if ledger == self.ledger else ledger
            self.stage_files(transaction, dict.fromkeys(self.find_edited_tables(directory)))

    def find_edited_tables(self, directory: Path) -> list[str]:
        """Return the names of the tables in ``directory`` that were changed after they were written."""
        checksums = read_state(directory).get("table_checksums")
        if not checksums:
            files = tables.render_unchecksummed_tables(self.review)
            checksums = {name: compute_checksum(content) for name, content in files.items()}
        return [
            name
            for name in (FINDINGS_TABLE, IMAGES_TABLE)
            if compute_file_checksum(directory / name) not in ("", checksums.get(name))
        ]

    def stage_update(self, transaction: Transaction, stored: "Audit", edited_tables: Sequence[str]) -> list[str]:
        """Stage all files in place of those of ``stored``, and return notices on the manual edits that are kept."""
        previous_review = None if stored.inherited and stored.inherited.has_old_copy else stored.review
        self.inherited = stored.inherited and stored.inherited._replace(has_old_copy=False)
        backups = {
            name: plan_table_backup(
                transaction, name, stored.review, stored.calibration, is_migrated=bool(stored.inherited)
            )
            for name in edited_tables
        }
        copy_notices = stage_corrected_copy(transaction, previous_review, self.review, self.link)
        self.stage_files(transaction, backups)
        return copy_notices

    def stage_files(self, transaction: Transaction, table_backups: Mapping[str, Path | None]) -> None:
        """Stage all but ``dataset/``. An edited table moves to its path in ``table_backups``, or stays for ``None``."""
        if read_state(transaction.directory)["version"] == 1:
            format_1.stage_original_files(transaction)
        for name, content in self._render_files(transaction.directory).items():
            if name not in table_backups or table_backups[name]:
                transaction.write_file(name, content, table_backups.get(name))

    def _render_files(self, directory: Path) -> dict[str, bytes]:
        """Return the content of all files but ``dataset/`` and the thumbnails, which are written to ``directory``."""
        summary = self.summary()
        table_files = tables.render_tables(self.review, with_images_table=(directory / IMAGES_TABLE).exists())
        state = self._encode_state()
        state["table_checksums"] = {name: compute_checksum(content) for name, content in table_files.items()}
        return {
            LEDGER: Ledger(self.ledger.decisions, self.ledger.withdrawn, html.list_shown_boxes(self.review)).to_bytes(),
            ESTIMATES: self.estimates.to_bytes(),
            **({INDEPENDENT_ESTIMATES: self.independent_estimates.to_bytes()} if self.independent_estimates else {}),
            STATE: json.dumps(state).encode(),
            **table_files,
            **tables.render_group_table(summary),
            SUMMARY: json.dumps(summary, indent=1).encode(),
            PAGE: self._render_page(directory, state["fingerprint"], summary),
        }

    def _render_page(self, directory: Path, fingerprint: str, summary: Mapping[str, Any]) -> bytes:
        # The browser stores decisions under the run's id, by indices into these three. The id must stay what it was
        # before findings had their last two fields.
        findings = [finding[:-1] if finding.mask else finding[:-2] for finding in self.findings]
        run_id = hashlib.sha256(json.dumps([fingerprint, findings, list(self.image_faults)]).encode()).hexdigest()[:16]
        has_segmenter = self.estimates.has_masks or bool(self.settings.get("segmenter"))
        format_1_ids = [self.inherited.id, self.inherited.positions] if self.inherited and self.inherited.id else None
        data = html.build_page_data(
            self.review,
            self.estimates,
            self.calibration,
            self.new,
            has_segmenter,
            self.sample_indices,
            summary["group_by"],
        )
        data |= {"run": run_id, "summary": summary, "inherited": format_1_ids}
        check_output_directory(directory, "pictures")
        data |= thumbnails.write_page_images(directory, self.review.index, data["images"], self.estimates)
        return html.render_page(data)

    def _encode_state(self) -> dict[str, Any]:
        return {
            "version": FORMAT_VERSION,
            "reader_version": READER_VERSION,
            "source": self.dataset.source,
            "fingerprint": compute_fingerprint(self.dataset.images, self.dataset.classes),
            "masks": compute_mask_fingerprint(self.dataset.images) if self.estimates.has_masks else None,
            "findings": self.findings,
            "defects": list(self.defects),
            "settings": self.settings,
            "image_faults": list(self.image_faults),
            "validation": self.validation,
            "calibration": self.calibration.shifts,
            "new": self.new,
            "link": self.link,
            "sample": list(self.sample_indices),
            "reference": list(map(int, self.reference_indices)),
            "inherited": self.inherited,
        }


def load_audit(directory: str | Path, dataset: Dataset | None = None) -> Audit:
    """Read an audit, which must be of ``dataset``. By default, the data set is read from its stored path."""
    directory = Path(directory)
    dataset = dataset or load_original_dataset(directory)
    audit = Audit(**read_audit_fields(directory, dataset))
    audit._directories[directory.resolve()] = dataset
    return audit
