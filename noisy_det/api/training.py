"""Train a detector or a linear classifier on an audit's corrected annotations."""

import json
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save

from ..audit.audit import Audit
from ..audit.review.feedback import ReviewFeedback
from ..corrector.labels.pipeline import fit_linear_head
from ..data import Dataset
from ..data.dataset import PathLike
from ..data.records import DETECTION, Array, EditedBoxes, ImageBoxes
from ..data.results.estimates import compute_fingerprint
from ..data.results.scores import Validation
from ..data.splits import VAL, get_split_role
from ..features.backbone import Backbone
from ..features.embeddings import choose_image_side
from ..features.maps import choose_resolution
from ..features.networks import BackboneLike, load_backbone
from ..plugins.stacks import format_install_hint
from ..utils.devices import choose_device
from ..utils.errors import UsageError
from ..utils.messages import logger
from ..utils.output import check_output_directory, replace_file
from .held_out import get_held_out_masks, get_split_levels
from .image_embeddings import ImageEmbeddings
from .inputs import load_dataset_backbone
from .scoring import Detections, score_accuracy, score_mean_average_precision
from .usable_subset import UsableSubset, list_usable_indices

MISSING_MMDET_MESSAGE = f"Training a detector needs mmdetection. {format_install_hint('mmdet')}"
ALL_HELD_OUT_MESSAGE = "All the chosen images are validation or test images, or copies of them, which no model may see."
BASELINE_DIRECTORY = "uncorrected"
CHECKPOINT_FILES = "model.pth", "training/last_checkpoint"


def train(
    audit: Audit,
    out: PathLike,
    *,
    compare: bool = False,
    config: str | None = None,
    cfg_options: Sequence[str] = (),
    backbone: BackboneLike = None,
    device: str | None = None,
    seed: int = 0,
) -> Path:
    """Train a model on the corrected annotations, or resume its training, and return its directory ``out``.

    Validation and test images, and their duplicates, are excluded. The scores on the validation split become
    ``audit.validation``.

    Args:
        audit: From ``find``.
        out: Receives a detector's ``config.py`` and ``model.pth``, or a classifier's ``head.safetensors``.
        compare: Also train a baseline on the annotations as given, in ``out/uncorrected``, and score both.
        config: An mmdet config to train in place of the fast recipe.
        cfg_options: ``KEY=VALUE`` changes to that config.
        backbone: As for ``find``.
        device: As for ``find``.
        seed: The training seed.
    """
    dataset = audit.dataset.with_others()
    out = Path(out)
    dataset.validate_output_directory(out)
    if compare:
        check_comparable(dataset)
    if reason := get_training_error(audit):
        raise UsageError(reason)
    network = load_dataset_backbone(dataset, backbone, device)
    resolution = audit.settings.get("resolution")
    embeddings = ImageEmbeddings(dataset, list_usable_indices(dataset, audit.defects), network, resolution)
    training_indices, leaked_count = _select_training_images(audit, embeddings)
    removed = set(audit.removed)
    edits = audit.edits()
    training_sets = {out: {index: edits[index] for index in training_indices if index not in removed}}
    if not training_sets[out]:
        raise UsageError(ALL_HELD_OUT_MESSAGE)
    if compare:
        baseline_directory = check_output_directory(out, BASELINE_DIRECTORY)
        training_sets[baseline_directory] = {
            index: _get_identity_edit(dataset.images[index]) for index in training_indices
        }

    split, is_validation = _find_validation_split(dataset)
    validation_indices = [index for index in embeddings.indices if is_validation[index] and index not in removed]
    validation_images = _get_validation_images(audit, dataset, validation_indices)
    recipe = build_recipe(dataset, training_indices, config, cfg_options, network, resolution, seed)
    if dataset.task == DETECTION:
        detections = [_train_detector(recipe, *item, dataset, validation_images) for item in training_sets.items()]
        metric = "mAP50"
        scores = (
            score_mean_average_precision(validation_images, detections, dataset.classes) if validation_images else []
        )
    else:
        head_device = network.device if network else choose_device(device)
        predictions = [
            _train_classifier(embeddings, *item, validation_indices, head_device) for item in training_sets.items()
        ]
        labels = np.array([image.labels[0] for image in validation_images])
        metric = "accuracy"
        scores = score_accuracy(labels, predictions, dataset.classes) if validation_images else []
    if scores:
        audit.validation = Validation(metric, split, len(validation_images), leaked_count, scores[0], scores[1:])
    elif is_validation.any():
        logger.warning(f"The model was not scored: {split} has no annotated image that can be read.")
    return out


def get_training_error(audit: Audit) -> str | None:
    if audit.dataset.task == DETECTION and find_spec("mmdet") is None:
        return MISSING_MMDET_MESSAGE
    return ALL_HELD_OUT_MESSAGE if get_split_levels(audit.dataset)[: _count_selected_images(audit)].all() else None


def check_comparable(dataset: Dataset, model: bool = True) -> None:
    if not model:
        raise UsageError("--compare trains two models, so it cannot go with --no-model.")
    full_dataset = dataset.with_others()
    if not any(
        len(full_dataset.images[index].labels) for index in np.flatnonzero(_find_validation_split(full_dataset)[1])
    ):
        raise UsageError("--compare needs an annotated validation split, such as `val`, apart from the training one.")


def build_recipe(
    dataset: Dataset,
    indices: Sequence[int],
    config: str | None,
    options: Sequence[str],
    backbone: Backbone | None,
    resolution: int | None,
    seed: int,
) -> Any:
    """Return the checked config of a detector, or ``None`` for a classifier."""
    if dataset.task != DETECTION:
        if config or options:
            raise UsageError("--config names a detector. To train your own classifier, add the hook to its config.")
        return None
    if find_spec("mmdet") is None:
        raise UsageError(MISSING_MMDET_MESSAGE)
    from ..plugins.detection.retraining import DetectorRecipe

    backbone = backbone or load_backbone()
    sized_images = [dataset.images[index] for index in indices if all(dataset.images[index].size)]
    resolution = resolution or choose_resolution(sized_images, backbone.stride)
    return DetectorRecipe(config, options, len(indices), resolution, backbone, seed)


def _count_selected_images(audit: Audit) -> int:
    """Return the number of images in the selected splits, which come first in the audit."""
    return int(audit.settings.get("split", len(audit.dataset)))


def _select_training_images(audit: Audit, embeddings: ImageEmbeddings) -> tuple[list[int], int]:
    """Return the training images' indices, and the number excluded as duplicates of held-out images."""
    indices = np.array(embeddings.indices)
    is_leaked = embeddings.find_leaked_images()
    is_training = (indices < _count_selected_images(audit)) & (embeddings.split_levels == 0)
    if leaked_count := int((is_training & is_leaked).sum()):
        logger.warning(f"The model does not train on {leaked_count} copies of validation or test images.")
    return indices[is_training & ~is_leaked].tolist(), leaked_count


def _find_validation_split(dataset: Dataset) -> tuple[str, Array]:
    splits = {name: members for name, members in get_held_out_masks(dataset).items() if get_split_role(name) == VAL}
    return ", ".join(splits), np.any([np.zeros(len(dataset), bool), *splits.values()], 0)


def _get_validation_images(audit: Audit, dataset: Dataset, indices: list[int]) -> Sequence[ImageBoxes]:
    """Return the images at ``indices`` with the reviewer's edits, or none if they have no annotation to score."""
    if not indices:
        return []
    images = UsableSubset(ReviewFeedback(dataset, audit.ledger).images, indices, audit.defects).images
    return images if any((~image.is_ignored).any() for image in images) else []


def _get_identity_edit(image: ImageBoxes) -> EditedBoxes:
    return EditedBoxes(image.boxes, image.labels, np.arange(len(image.labels)))


def _train_detector(
    recipe: Any,
    directory: Path,
    edits: dict[int, EditedBoxes],
    dataset: Dataset,
    validation_images: Sequence[ImageBoxes],
) -> Detections:
    """Train a detector, and return its detections for ``validation_images``."""
    pairs = [(dataset.images[index], edit) for index, edit in edits.items()]
    directory.mkdir(parents=True, exist_ok=True)
    _record_fingerprint(
        directory,
        compute_fingerprint([image.apply_edit(edit) for image, edit in pairs], dataset.classes, recipe.cfg.to_dict()),
    )
    recipe.run(directory, dataset.classes, pairs)
    return recipe.predict(directory, validation_images) if validation_images else []


def _train_classifier(
    embeddings: ImageEmbeddings,
    directory: Path,
    edits: dict[int, EditedBoxes],
    validation_indices: Sequence[int],
    device: torch.device,
) -> Array:
    """Train a linear head, and return its predictions for the images at ``validation_indices``."""
    all_features = embeddings.descriptors.embeddings[:, 0]
    features = all_features[np.searchsorted(embeddings.indices, list(edits))]
    validation_features = all_features[np.searchsorted(embeddings.indices, list(validation_indices))]
    labels = torch.tensor([edit.labels[0] for edit in edits.values()]).long()
    classes = embeddings.dataset.classes
    head = fit_linear_head(features.to(device), labels.to(device), len(classes))
    metadata = {"classes": "\n".join(classes)}
    if embeddings.backbone:
        metadata |= {
            "backbone": embeddings.backbone.name,
            "side": str(choose_image_side(embeddings.backbone, embeddings.side)),
        }
    directory.mkdir(parents=True, exist_ok=True)
    replace_file(directory / "head.safetensors", save(head, metadata))
    return (validation_features @ head["weight"].T + head["bias"]).argmax(1).numpy()


def _record_fingerprint(directory: Path, key: str) -> None:
    """Record ``key``, the digest of the annotations and the config. Reject a stored model that has another one."""
    record = directory / "made_from.json"
    if record.exists() and json.loads(record.read_bytes())["key"] != key:
        if any((directory / name).exists() for name in CHECKPOINT_FILES):
            raise UsageError(
                f"The model in {directory} was trained with other corrections or settings. Move that "
                "directory to train a new one."
            )
        (directory / "train.json").unlink(missing_ok=True)
    replace_file(record, json.dumps({"key": key}).encode())
