"""Report common config errors before training starts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from ...utils.errors import UsageError
from .config_files import find_nodes

MAX_CHECKED_IMAGES = 20
MAX_LISTED_NAMES = 8


@contextmanager
def wrap_dataset_errors(dataset: Any) -> Iterator[None]:
    """Convert mmengine's exceptions for a missing or empty data set to ``UsageError``."""
    try:
        yield
    except FileNotFoundError as error:
        raise UsageError(f"Data not found: {error.filename or error}. Check data_root and ann_file.") from error
    except ValueError as error:
        if "need at least one array to concatenate" not in str(error):
            raise
        raise _build_no_match_error(next((node["classes"] for node in find_nodes(dataset, "classes")), None)) from error


def check_training_data(dataset: Any, model: Any) -> None:
    """Compare a built data set with the model's config."""
    metainfo = getattr(dataset, "metainfo", None)
    classes = metainfo.get("thing_classes") or metainfo.get("classes") or () if isinstance(metainfo, dict) else ()
    # A semantic head counts other classes than the data set's.
    heads = [{key: node[key]} for key in ("bbox_head", "head") for node in find_nodes(model, key)] or [model]
    for node in find_nodes(heads, "num_classes") if classes else ():
        if node["num_classes"] != len(classes):
            raise UsageError(
                f"The model has num_classes={node['num_classes']}, but the training data has {len(classes)} classes. "
                "Set num_classes, or the data set's metainfo.classes."
            )
    records = map(dataset.get_data_info, range(len(dataset))) if hasattr(dataset, "get_data_info") else [{}]
    if all(record.get("instances") == [] for record in records):
        raise _build_no_match_error(classes)


def check_images(dataset: Any, loader: Any) -> None:
    """Check that the first images exist, unless they come from a storage back end."""
    if not hasattr(dataset, "get_data_info") or any(
        node["backend_args"] for node in find_nodes(loader, "backend_args")
    ):
        return
    records = islice(map(dataset.get_data_info, range(len(dataset))), MAX_CHECKED_IMAGES)
    for path in (str(record["img_path"]) for record in records if record.get("img_path")):
        if "://" not in path and not Path(path).is_file():
            raise UsageError(f"Data not found: the image {path}. Check data_root and data_prefix.")


def format_names(names: Sequence[object]) -> str:
    """Join the first ``MAX_LISTED_NAMES`` names for a message."""
    text = ", ".join(map(str, names[:MAX_LISTED_NAMES]))
    return f"{text}, ..." if len(names) > MAX_LISTED_NAMES else text


def _build_no_match_error(classes: Any) -> UsageError:
    names = f" ({format_names(classes)})" if classes else ""
    return UsageError(
        f"No annotation has one of the data set's classes{names}. Set metainfo.classes to the names in the annotations."
    )
