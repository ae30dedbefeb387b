"""The meaning of a table's columns, other than those of its boxes."""

import re
from collections.abc import Collection, Mapping, Sequence
from unicodedata import normalize

from ..splits import HELD_OUT, TEST, TRAIN, VAL, get_split_role, remove_split_words
from ..text.csv_text import CsvText

PATH_COLUMNS = (
    *("path", "file", "filename", "file_name", "filepath", "file_path", "image", "image_path", "img_path"),
    *("image_name", "img", "image_id", "imageid", "fname"),
)
LABEL_COLUMNS = (
    *("label", "class", "category", "class_name", "gt_label", "label_name", "labelname", "class_id"),
    *("category_name", "category_id", "labels"),
)
SPLIT_COLUMNS = ("split", "subset", "set", "partition", "data_split", "dataset_split", "split_id", "split_name")
SCORE_COLUMNS = ("score", "confidence", "conf", "probability", "prob")
TRUE_VALUES = {"1", "1.0", "true", "yes", "y", "x"}
BLANK_VALUES = {"", "na", "nan", "null", "none", "n/a", "#n/a"}
FALSE_VALUES = {"0", "0.0", "false", "no", "n", *BLANK_VALUES}

SPLIT_FLAG = re.compile(r"(?:(?:is|in|for|use_for)_?)?(?P<word>.+?)(?:_(?:set|split|image|img|data|flag|sample))?")
SECOND_LABEL = re.compile(r"(label|class|category)_?\d+|(second(ary)?|other|extra|additional)_(labels?|class(es)?)")

_CLASS_WORD = "(gt_)?(label|class|category|cat|target|species|breed)"
CLASS_IDENTIFIER = re.compile(
    f"{_CLASS_WORD}_?(id|idx|index|name|code|num|number|no|int|str|enc|encoded|display_?name)|"
    f"(encoded|numeric)_{_CLASS_WORD}|synset(_id)?|wnid|display_?name"
)
CLASS_SYNONYM = re.compile(f"((super|coarse|parent)_?)?{_CLASS_WORD}(_?(id|name|text))?|y|name")
MIN_ROWS_PER_CLASS = 2  # With one row a class, every column is a function of the class.


def read_splits(table: CsvText, rows: Sequence[int], label_column: int) -> tuple[list[str], list[str]]:
    """Return the split name of each of the ``rows``, and notes on columns that were not taken for splits."""
    named_column = table.find_column(*SPLIT_COLUMNS)
    named_splits = _unify_spellings(table.get_cells(rows, named_column))
    if any(map(get_split_role, set(named_splits))):
        return named_splits, []
    for column in table.columns.values():
        if column != label_column and _holds_split_names(table, rows, column):
            return _unify_spellings(table.get_cells(rows, column)), []
    flagged_splits, notes = _read_split_flags(table, rows, label_column)
    return flagged_splits or named_splits, notes


def find_class_columns(table: CsvText, labels: Mapping[int, str], label_column: int) -> dict[int, dict[str, str]]:
    """Find the other columns that provably restate the class, and return each one's value for each class.

    The column's name must say so, and every row must agree. ``labels`` has the class of each labelled row.
    """
    class_names = set(labels.values())
    indicator_columns = find_indicator_columns(table, class_names)
    has_repeats = len(labels) >= MIN_ROWS_PER_CLASS * len(class_names)
    class_columns = {}
    for name, column in table.columns.items():
        is_identifier = CLASS_IDENTIFIER.fullmatch(name)
        is_one_hot = column in indicator_columns
        if column == label_column or not (is_identifier or is_one_hot or CLASS_SYNONYM.fullmatch(name)):
            continue
        pairs = {(label, table.get_cell(row, column)) for row, label in labels.items()}
        if is_identifier:
            pairs = {(label, cell) for label, cell in pairs if cell}
        values = dict(pairs)
        distinct_values = set(values.values())
        is_proven = is_identifier or is_one_hot or (has_repeats and "" not in distinct_values)
        is_copy = all(label.casefold() == cell.casefold() for label, cell in pairs)
        if len(values) == len(pairs) and len(distinct_values) > 1 and (is_proven or is_copy):
            class_columns[column] = values
    return class_columns


def find_indicator_columns(table: CsvText, class_names: Collection[str]) -> list[int]:
    """Return the columns that are named after a class, as those of a one-hot or multi-hot encoding are."""
    names = {"_".join(name.lower().split()) for name in class_names}
    return [column for name, column in table.columns.items() if re.sub("^(is|label|class)_", "", name) in names]


def _holds_split_names(table: CsvText, rows: Sequence[int], column: int) -> bool:
    """Return whether most of a column's distinct values are split names, whatever the column is called."""
    values = set(table.get_cells(rows, column)) - {""}
    if not values or len(values) > len(SPLIT_COLUMNS):
        return False
    roles = [get_split_role(value) for value in values if _is_split_name(value)]
    return 2 * len(roles) > len(values) and not set(roles).isdisjoint(HELD_OUT)


def _is_split_name(value: str) -> bool:
    return bool(get_split_role(value)) and remove_split_words(value).lower().strip("-_. ") in (
        "",
        "public",
        "private",
        "set",
    )


def _read_split_flags(table: CsvText, rows: Sequence[int], label_column: int) -> tuple[list[str], list[str]]:
    """Read Boolean columns such as ``is_valid`` and ``is_training_image``."""
    flags: dict[str, list[bool]] = {}
    notes = []
    for name, column in table.columns.items():
        match = SPLIT_FLAG.fullmatch(name)
        if not (match and _is_split_name(match["word"])):
            continue
        cells = [cell.lower() for cell in table.get_cells(rows, column)]
        values = [cell in TRUE_VALUES for cell in cells]
        if not _is_mixed_boolean(set(cells)) or match["word"] in map(str.lower, table.get_cells(rows, label_column)):
            continue
        if match["word"] == "valid" and 2 * sum(values) > len(values):
            notes.append(
                f"The column '{name}' is true in most rows, so it is not read as a validation split. If it is one, "
                "rename it to is_val."
            )
        else:
            flags[get_split_role(match["word"])] = values
    default = TEST if TRAIN in flags and TEST not in flags else "" if TRAIN in flags else TRAIN
    roles = [role for role in (TEST, VAL, TRAIN) if role in flags]
    names = [
        next((role for role in roles if flags[role][index]), default) for index in range(len(rows) if roles else 0)
    ]
    return names, notes


def _is_mixed_boolean(values: Collection[str]) -> bool:
    true_values = TRUE_VALUES.intersection(values)
    return 0 < len(true_values) < len(values) and FALSE_VALUES.issuperset(set(values) - true_values)


def _unify_spellings(cells: Sequence[str]) -> list[str]:
    """Replace each split name by the first spelling that the table has of it."""
    first_spellings: dict[str, str] = {}
    names = {cell: normalize("NFKC", cell).rstrip(".") for cell in dict.fromkeys(cells)}
    unified = {cell: first_spellings.setdefault(name.casefold(), name) for cell, name in names.items()}
    return [unified[cell] for cell in cells]
