"""Compare the class names in a config with those in the annotations. mmdet drops what does not match, silently."""

from collections import Counter
from difflib import get_close_matches
from typing import Any
from xml.etree import ElementTree

from mmdet.datasets import XMLDataset
from mmengine import fileio

from ...utils.errors import UsageError
from ...utils.messages import logger
from ..engine.preflight import format_names
from .dataset_records import iter_leaf_datasets

MIN_NAME_SIMILARITY = 0.8


def check_class_names(dataset: Any) -> None:
    """Reject a class name that looks like a misspelling of an annotated one, and warn about other differences."""
    for leaf in iter_leaf_datasets(dataset):
        if isinstance(leaf, XMLDataset):
            _compare_names(leaf, _count_xml_names(leaf))
        elif hasattr(leaf, "cat_ids") and str(leaf.ann_file).endswith(".json"):
            document = fileio.load(leaf.ann_file, backend_args=getattr(leaf, "backend_args", None))
            names = {category["id"]: category.get("name") for category in document.get("categories", ())}
            _compare_names(leaf, _count_coco_names(document, names))
            _check_order(leaf, [names.get(category_id) for category_id in leaf.cat_ids])


def _count_xml_names(leaf: Any) -> Counter[str]:
    paths = (record["xml_path"] for record in leaf.load_data_list())  # With the images that were filtered out.
    roots = (ElementTree.fromstring(fileio.get(path, backend_args=leaf.backend_args)) for path in paths)
    return Counter(name.text or "" for root in roots for name in root.iterfind("object/name"))


def _count_coco_names(document: dict[str, Any], names: dict[Any, Any]) -> Counter[str]:
    entries = (part for entry in document.get("annotations", ()) for part in entry.get("segments_info", [entry]))
    counts = Counter(dict.fromkeys(map(str, names.values()), 0))
    counts.update(str(names.get(entry.get("category_id"))) for entry in entries)
    return counts


def _compare_names(leaf: Any, counts: Counter[str]) -> None:
    listed = list(map(str, leaf.metainfo["classes"]))
    unknown = [name for name in listed if name not in counts]
    dropped = {name.strip().casefold(): name for name, count in counts.items() if count and name not in listed}
    for name in unknown:
        for match in get_close_matches(name.strip().casefold(), dropped, 1, MIN_NAME_SIMILARITY):
            raise UsageError(
                f"metainfo.classes has '{name}', which {leaf.ann_file} lacks, and lacks '{dropped[match]}', whose "
                f"{counts[dropped[match]]} annotations would count as background. Spell it as the annotations do."
            )
    if dropped:
        names = format_names([f"'{name}' ({counts[name]})" for name in dropped.values()])
        logger.warning(f"These annotations in {leaf.ann_file} are dropped, as metainfo.classes lacks them: {names}.")
    if unknown:
        logger.warning(
            f"These of metainfo.classes are not in {leaf.ann_file}: {format_names(list(map(repr, unknown)))}."
        )


def _check_order(leaf: Any, names_by_label: list[Any]) -> None:
    for listed, actual in zip(leaf.metainfo["classes"], names_by_label, strict=False):
        if listed != actual and actual in leaf.metainfo["classes"]:
            logger.warning(
                f"mmdet numbers classes as {leaf.ann_file} does, so '{actual}' will be reported as '{listed}'. "
                f"Order metainfo.classes as the file does: {format_names(list(map(repr, names_by_label)))}."
            )
            return
