"""Find the findings that a part of ``Audit.to_pandas()`` stands for."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from ...utils.errors import UsageError
from ...utils.output import escape_undecodable
from ..review.matching import group_by_key
from ..review.outcomes import Review
from ..review.rows import FindingRow, list_finding_rows
from ..review.table_parsing import Cells
from ..storage.tables import FINDING_COLUMNS, build_finding_rows

if TYPE_CHECKING:
    import pandas

Rows: TypeAlias = "pandas.DataFrame | pandas.Series | Iterable[int] | Iterable[bool] | int | slice"

KEY_COLUMNS = "image", "path", "split", "annotation", "kind", "before", "after"
"""The columns that identify a row. No decision changes them."""


class SelectedRow(NamedTuple):
    """A finding, its id in the index of ``to_pandas()``, and the cells that the caller passed for it."""

    id: int
    finding: FindingRow
    cells: Cells


def list_frame_rows(review: Review) -> list[list[Any]]:
    """Undecodable bytes in a name are escaped as in ``findings.csv``, since pandas' Arrow strings reject them."""
    return [
        [escape_undecodable(value) if isinstance(value, str) else value for value in values]
        for values in build_finding_rows(review)
    ]


def select_rows(review: Review, rows: Rows) -> list[SelectedRow]:
    """Return each selected finding once, in the order of ``rows``."""
    import pandas

    findings = list_finding_rows(review)
    if isinstance(rows, tuple) and hasattr(rows, "_asdict"):  # From itertuples().
        rows = pandas.Series(rows._asdict(), name=getattr(rows, "Index", None))
    if isinstance(rows, pandas.Series) and "image" in rows.index:
        rows = rows.to_frame().T
    if isinstance(rows, pandas.DataFrame):
        cells_by_id = _match_frame(review, rows)
    else:
        cells_by_id = {row_id: {} for row_id in _list_ids(rows, len(findings))}
    return [SelectedRow(row_id, findings[row_id], defaultdict(str, cells)) for row_id, cells in cells_by_id.items()]


def _match_frame(review: Review, frame: "pandas.DataFrame") -> dict[int, Cells]:
    """Match by content, since ``reset_index`` and ``merge`` renumber a frame. Its index only resolves a tie."""
    if "image" not in frame.columns:
        raise UsageError("rows has no column 'image'. Pass whole rows of to_pandas(), or their ids as rows.index.")
    columns = [name for name in KEY_COLUMNS if name in frame.columns]
    positions = [FINDING_COLUMNS.index(name) for name in columns]
    ids_by_key = group_by_key(
        (tuple(values[position] for position in positions), row_id)
        for row_id, values in enumerate(list_frame_rows(review))
    )
    records = frame.astype(object).where(frame.notna(), "").to_dict("records")
    cells_by_id: dict[int, Cells] = {}
    for label, record in zip(frame.index, records, strict=True):
        cells = {name: str(value) for name, value in record.items()}
        key = {name: cells[name] for name in columns}
        cells_by_id[_choose_id(ids_by_key.get(tuple(key.values()), []), label, key)] = cells
    return cells_by_id


def _choose_id(candidates: Sequence[int], label: Any, key: Mapping[str, str]) -> int:
    if label in candidates:
        return int(label)
    if len(candidates) != 1:
        raise UsageError(
            f"The row {key} matches {len(candidates)} findings of this audit. Pass whole rows of its to_pandas()."
        )
    return candidates[0]


def _list_ids(rows: Any, row_count: int) -> list[int]:
    import pandas

    if isinstance(rows, slice):
        return list(range(row_count)[rows])
    if isinstance(rows, pandas.Series) and pandas.api.types.infer_dtype(rows) == "boolean":
        rows = rows.index[rows.astype("boolean").fillna(False)]
    values = list(rows) if pandas.api.types.is_list_like(rows) else [rows]
    if values and all(map(pandas.api.types.is_bool, values)):
        if len(values) != row_count:
            raise UsageError(f"The mask has {len(values)} values, but the audit has {row_count} rows.")
        return [row_id for row_id, is_selected in enumerate(values) if is_selected]
    for value in values:
        if not (isinstance(value, Integral) and 0 <= int(value) < row_count):
            raise UsageError(
                f"rows must be a part of to_pandas(), a boolean mask, or ids from 0 to {row_count - 1}, "
                f"but it has {value!r}."
            )
    return list(map(int, values))
