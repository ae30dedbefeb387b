"""Assign each image to its split, so that no held-out image is also a training image."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from .splits import HELD_OUT, TEST, TRAIN, TRAINVAL, UNNAMED, VAL, Splits, get_split_role, name_coded_split
from .validation.defects import IN_TWO_SPLITS, NO_SPLIT, Defect

SPLIT_CODE = re.compile(r"-?\d+(\.0)?|true|false|yes|no|tr|va|te", re.IGNORECASE)
MAX_CODED_SPLITS = 3  # More codes than train, val and test are cross-validation folds.
ROLE_PRIORITY = {"": 0, TRAINVAL: 1, TEST: 2, VAL: 3, TRAIN: 4}


@dataclass
class SplitAssignment:
    """The result of :func:`assign_splits`.

    Attributes:
        splits: The image indices of each split. They may overlap, as ``train`` and ``trainval`` do.
        image_splits: The name of each image's most specific split, or ``""`` if the data set has no splits.
        defects: Images in no split, or in two.
        notes: How names without a standard meaning were interpreted.
    """

    splits: dict[str, list[int]]
    image_splits: list[str] = field(default_factory=list)
    defects: list[Defect] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def assign_splits(declared: Splits, files: Sequence[Path], infer_splits: Callable[[], Splits]) -> SplitAssignment:
    """Resolve the splits of a data set.

    Args:
        declared: The splits that the annotation files name.
        files: Each image's file.
        infer_splits: Returns the splits that list files or paths name. It is called if no declared name has a role.
    """
    assignment = SplitAssignment({name: list(members) for name, members in declared.items()})
    if files and not any(map(get_split_role, declared)):
        _assign_roles(assignment, infer_splits())
    _hold_out_overlaps(assignment, files)
    _name_image_splits(assignment, files)
    return assignment


def _assign_roles(assignment: SplitAssignment, inferred: Splits) -> None:
    declared = assignment.splits
    if 1 < len(declared) <= MAX_CODED_SPLITS and all(map(SPLIT_CODE.fullmatch, declared)):
        roles = _decode_roles(declared, inferred)
        assignment.splits = {name_coded_split(roles[code], code): members for code, members in declared.items()}
        meanings = ", ".join(f"{code} as {role}" for code, role in roles.items())
        assignment.notes.append(f"The split codes are read as follows: {meanings}. To correct others, pass --split.")
    elif inferred:
        assignment.splits = declared | {name: list(members) for name, members in inferred.items()}
        assignment.notes.append(f"The splits {', '.join(inferred)} come from list files or from the images' paths.")
    elif len(declared) > 1:
        assignment.notes.append(
            f"None of the splits {', '.join(declared)} is named as a training, validation or test split, so none is "
            "held out. To correct only some, pass --split."
        )


def _decode_roles(coded: Splits, inferred: Splits) -> dict[str, str]:
    """Return each code's role: ``train`` for the largest split, then ``val`` and ``test`` in the codes' order.

    A split whose images all lie in an ``inferred`` held-out split takes that split's role.
    """
    path_roles = {
        code: get_split_role(name)
        for name, members in inferred.items()
        for code in coded
        if get_split_role(name) in HELD_OUT and set(coded[code]) <= set(members)
    }
    codes = sorted(
        coded.keys() - path_roles.keys(), key=lambda code: (code.lower() != "tr", code.lower() == "te", code)
    )
    if not codes:
        return path_roles
    training_code = max(codes, key=lambda code: len(coded[code]))
    codes.remove(training_code)
    return {training_code: TRAIN} | dict(zip(codes, HELD_OUT, strict=False)) | path_roles


def _hold_out_overlaps(assignment: SplitAssignment, files: Sequence[Path]) -> None:
    """Report the images that are in two splits with different roles, and remove them from the training split."""
    splits = assignment.splits
    names = sorted(filter(get_split_role, splits), key=lambda name: get_split_role(name) in HELD_OUT)
    paths = {name: {str(files[index]) for index in splits[name]} for name in names}
    reported: set[str] = set()
    for name, held_out_name in combinations(names, 2):
        role, held_out_role = map(get_split_role, (name, held_out_name))
        if held_out_role not in HELD_OUT or role == held_out_role or (role, held_out_role) == (TRAINVAL, VAL):
            continue
        overlap = paths[name] & paths[held_out_name]
        if overlap and overlap == paths[name]:  # As with `val: images/train`, where nothing would be left to correct.
            where = f"all {len(overlap)} images of {name} are also in {held_out_name}"
            assignment.defects.append(Defect(IN_TWO_SPLITS, where=where))
            continue
        assignment.defects += [
            Defect(IN_TWO_SPLITS, where=f"{path} is in {name} and in {held_out_name}")
            for path in sorted(overlap - reported)
        ]
        reported |= overlap
        if overlap and role not in HELD_OUT:
            moved = [index for index in splits[name] if str(files[index]) in overlap]
            splits[name] = [index for index in splits[name] if str(files[index]) not in overlap]
            splits[held_out_name] = list(dict.fromkeys([*splits[held_out_name], *moved]))


def _name_image_splits(assignment: SplitAssignment, files: Sequence[Path]) -> None:
    splits = assignment.splits
    names = [""] * len(files)
    for name in sorted(splits, key=lambda name: (ROLE_PRIORITY[get_split_role(name)], -len(name))):
        for index in splits[name]:
            names[index] = name
    if TRAIN in map(get_split_role, splits):
        assignment.notes += [
            f"'{name}' is not a standard split name. Its {count} images count as a separate split."
            for name, count in Counter(names).items()
            if name and not get_split_role(name)
        ]
    if splits and (unassigned := [index for index, name in enumerate(names) if not name]):
        if any(map(get_split_role, splits)):
            assignment.defects += [Defect(NO_SPLIT, where=str(files[index])) for index in unassigned]
        splits[UNNAMED] = unassigned
        names = [name or UNNAMED for name in names]
    assignment.image_splits = names
