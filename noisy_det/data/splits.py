"""The roles that split names denote, and the selection of splits by name."""

import re
from collections.abc import Iterable, Mapping, Sequence

from ..utils.errors import UsageError

TRAIN = "train"
VAL = "val"
TEST = "test"
TRAINVAL = "trainval"
HELD_OUT = (VAL, TEST)
UNNAMED = "(none)"

Splits = Mapping[str, Sequence[int]]
"""The image indices of each split, by name."""

_SPLIT_WORD = re.compile(
    r"(?:^|[-_. ]|(?-i:(?<=[a-z])(?=[A-Z][a-z])))"  # A separator, or a camel-case boundary as in PublicTest.
    r"(?P<word>(?:(?P<trainval>train[-_+ ]?val(?:id(?:ation)?)?)|(?P<train>train(?:ing)?|trn)"
    r"|(?P<val>(?:mini)?val(?:id(?:ation|ate|ating)?)?|dev(?:el(?:opment)?)?|eval(?:uation)?)"
    r"|(?P<test>test(?:ing|dev)?|tst|h[oe]ld[-_ ]?out))"
    r"(?:set|data(?:set)?|images|imgs|list|(?-i:(?<=[a-z])[A-Z]))?\d*)(?=$|[-_. ])",
    re.IGNORECASE,
)


def get_split_role(name: str) -> str:
    """Return ``train``, ``val``, ``test``, ``trainval`` or ``""`` for a name such as ``Training`` or ``val2017``."""
    match = _SPLIT_WORD.search(name)
    return next((role for role in (TRAINVAL, TRAIN, VAL, TEST) if match and match[role]), "")


def find_split_word(names: Iterable[str]) -> str:
    """Return the word that names a split in the first of the file or directory ``names`` that has one."""
    return next((match["word"] for match in map(_SPLIT_WORD.search, names) if match), "")


def remove_split_words(name: str) -> str:
    """Return ``name`` without the words that name a split."""
    return _SPLIT_WORD.sub("", name)


def name_coded_split(role: str, code: str) -> str:
    """Return the name of a split that the data set identifies only by a ``code``, such as ``val (1)``."""
    return f"{role} ({code})"


def select_images(splits: Splits, image_count: int, requested: str | None) -> list[int]:
    """Return the image indices of the ``requested`` splits, which are separated by commas.

    The default is the training splits; without one, all images that are not held out; and without those, all images.
    """
    names = [name.strip() for name in requested.split(",")] if requested else []
    if "all" in names:
        return list(range(image_count))
    if names:
        return _list_members(splits, [match for name in names for match in _find_splits(splits, name)])
    for role in (TRAIN, TRAINVAL):
        if matches := [name for name in splits if get_split_role(name) == role]:
            return _list_members(splits, [role] if role in matches and _overlaps(splits, role, matches) else matches)
    held_out = set(_list_members(splits, [name for name in splits if get_split_role(name) in HELD_OUT]))
    return [index for index in range(image_count) if index not in held_out] or list(range(image_count))


def _overlaps(splits: Splits, name: str, other_names: Sequence[str]) -> bool:
    """Distinguish ``train`` beside a superset such as ``train_aug`` from ``train`` beside other spellings of itself."""
    return any(set(splits[name]) & set(splits[other]) for other in other_names if other != name)


def _find_splits(splits: Splits, requested: str) -> list[str]:
    """Find a split by its name or its code. ``train`` and ``val`` also match their other spellings."""
    folded = requested.lower()
    matches = [
        name
        for name in splits
        if name.lower() in (folded, name_coded_split(get_split_role(name), folded))
        or get_split_role(name) == folded != ""
    ]
    if requested in splits and _overlaps(splits, requested, matches):
        return [requested]
    if not matches and requested.isalpha():
        matches = [name for name in splits if get_split_role(name) == get_split_role(requested) != ""]
    if not matches:
        raise UsageError(f"The data set has no split '{requested}'. It has: {', '.join(splits) or 'none'}.")
    return matches


def _list_members(splits: Splits, names: Sequence[str]) -> list[int]:
    return list(dict.fromkeys(index for name in names for index in splits[name]))
