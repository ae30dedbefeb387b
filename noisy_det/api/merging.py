"""From several labellings of the same images to one audit."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..audit import MERGE_THRESHOLD
from ..audit.audit import Audit
from ..audit.review.decisions import Ledger
from ..audit.review.feedback import ReviewFeedback
from ..corrector.boxes.embeddings import embed_boxes
from ..corrector.consensus.config import CONSENSUS_CONFIG
from ..corrector.consensus.estimates import build_estimates, find_annotation_votes, find_object_annotations
from ..corrector.consensus.pipeline import Consensus, merge_boxes, merge_classes
from ..corrector.consensus.report import build_report
from ..corrector.consensus.validation import validate_class_order, validate_matches
from ..corrector.consensus.votes import MatchedObjects, match_objects
from ..corrector.structures import Boxes, select_rows
from ..data import Dataset, load
from ..data.dataset import PathLike
from ..data.labellings import AlignedLabellings, align_labellings, name_inputs
from ..data.records import DETECTION
from ..data.results.estimates import Estimates
from ..data.validation.defects import REPEATED_IMAGE
from ..data.validation.inspection import find_defects
from ..features.backbone import Backbone
from ..features.networks import BackboneLike, load_backbone
from ..utils.devices import fork_seeded_rng
from ..utils.errors import UsageError, check_range
from ..utils.messages import logger
from ..utils.output import check_output_is_empty
from ..utils.progress import show_progress
from .image_embeddings import ImageEmbeddings
from .usable_subset import list_usable_indices

NO_BACKBONE = "none"
GROUND_TRUTH = "ground_truth"


def merge(
    labellings: Sequence[PathLike | Dataset | Any] | PathLike | Dataset,
    out: PathLike | None = None,
    *,
    images: PathLike | None = None,
    format: str | None = None,
    threshold: float = MERGE_THRESHOLD,
    link: bool = False,
    backbone: BackboneLike = None,
    resolution: int | None = None,
    device: str | None = None,
    seed: int = 0,
) -> Audit:
    """Do what ``noisy-det merge`` does, and return the audit, whose edits turn the first labelling into the consensus.

    Args:
        labellings: Paths or data sets, in any mix of formats, or one export with several annotations a task.
        out: A new directory to write the audit to. By default nothing is written.
        images: The image directory, if it is not at a conventional path.
        format: The format of all paths, or of each, separated by commas.
        threshold: The confidence from which the first labelling is changed. At 0.5, no labelling is favoured.
        link: Make the copy's images hard links.
        backbone: A timm name, a weights file, a module, or ``"none"`` to merge without reading the images.
        resolution: The long side that images are read at.
        device: By default CUDA, MPS or else the CPU.
        seed: Fixes the result.
    """
    settings: dict[str, Any] = {
        "threshold": check_range("threshold", threshold, 0, 1),
        "seed": check_range("seed", seed, 0, 2**31),
    }
    datasets = _load_inputs(labellings, images, format, out)
    aligned = align_labellings(datasets, name_inputs(datasets))
    dataset = aligned.dataset.with_others()
    objects = match_objects(list(aligned.images.values()), CONSENSUS_CONFIG)
    validate_matches(objects, list(aligned.images))
    validate_class_order(objects, list(aligned.images), dataset.classes)
    network = None
    if backbone != NO_BACKBONE and dataset.embeddings is None:
        dataset.require_images()
        network = load_backbone(backbone, device)
        resolution = resolution and int(check_range("resolution", resolution, 4 * network.stride, 2048))
    defects = find_defects(dataset, decode=network is not None)
    has_features = network or (dataset.embeddings is not None and backbone != NO_BACKBONE)
    usable_indices = list_usable_indices(dataset, defects) if has_features else []
    with fork_seeded_rng(seed, torch.device("cpu")):
        consensus = _estimate_consensus(dataset, objects, usable_indices, network, resolution, seed)
    estimates = _convert_to_estimates(dataset, aligned, consensus)
    settings |= {
        "resolution": resolution,
        "backbone": network and network.identity,
        "added_classes": aligned.added_classes,
        "split": len(aligned.dataset),
    }
    _mark_ground_truth(dataset)
    audit = ReviewFeedback(dataset, Ledger()).create_audit(estimates, threshold, defects=defects, settings=settings)
    if blocked_count := sum(finding.confidence > threshold and not finding.applied for finding in audit.findings):
        logger.warning(
            f"{blocked_count} changes to the first input are only suggested, since they concern masks, locked shapes "
            "or overlapping boxes."
        )
    if out is not None:
        audit.write(out, link)
    return audit


def _load_inputs(labellings: Any, images: PathLike | None, format: str | None, out: PathLike | None) -> list[Dataset]:
    sources = list(labellings) if isinstance(labellings, list | tuple) else [labellings]
    formats = [name.strip() or None for name in format.split(",")] if format else [None]
    if not sources or len(formats) not in (1, len(sources)):
        raise UsageError(f"There are {len(sources)} labellings and {len(formats)} formats. Name one format for each.")
    if out is not None:
        check_output_is_empty(Path(out))
    datasets = [
        source if isinstance(source, Dataset) else load(source, None, images, formats[index % len(formats)])
        for index, source in enumerate(sources)
    ]
    for dataset in datasets:
        if out is not None:
            dataset.validate_output_directory(out)
        for defect in dataset.reader.defects[:1]:
            if defect.kind != REPEATED_IMAGE:
                logger.warning(f"`noisy-det check` lists defects of an input, such as {defect.kind}: {defect.where}")
    return datasets


def _mark_ground_truth(dataset: Dataset) -> None:
    """An annotation that Label Studio marks as ground truth is kept, whatever the others say."""
    if GROUND_TRUTH in dataset.list_fields():
        dataset.trusted |= np.array([value == "true" for value in dataset.get_field(GROUND_TRUTH).images])


def _estimate_consensus(
    dataset: Dataset,
    objects: MatchedObjects,
    usable_indices: list[int],
    backbone: Backbone | None,
    resolution: int | None,
    seed: int,
) -> Consensus:
    """``usable_indices`` are the images that serve as evidence."""
    class_count = len(dataset.classes)
    is_usable = torch.isin(torch.arange(len(dataset)), torch.tensor(usable_indices, dtype=torch.long))
    if dataset.task == DETECTION:
        if not (backbone and usable_indices):
            return merge_boxes(dataset.images, objects, class_count)
        embed = partial(_embed_usable_boxes, dataset, is_usable, backbone, resolution, seed)
        return merge_boxes(dataset.images, objects, class_count, embed, is_usable)
    is_described = is_usable[objects.image]
    if not is_described.any():
        return merge_classes(objects, class_count)
    embeddings = ImageEmbeddings(dataset, objects.image[is_described].tolist(), backbone, resolution)
    return merge_classes(objects, class_count, embeddings.descriptors, is_described)


def _convert_to_estimates(dataset: Dataset, aligned: AlignedLabellings, consensus: Consensus) -> Estimates:
    annotation_votes = find_annotation_votes(dataset.images, consensus.objects)
    object_annotations = find_object_annotations(annotation_votes, consensus.objects)
    estimates = build_estimates(dataset.images, consensus, annotation_votes, CONSENSUS_CONFIG)
    estimates.consensus = build_report(dataset, aligned.images, consensus, object_annotations, CONSENSUS_CONFIG)
    return estimates


def _embed_usable_boxes(
    dataset: Dataset, is_usable: Tensor, backbone: Backbone, resolution: int | None, seed: int, boxes: Boxes
) -> Tensor:
    """A box on an image that is not usable gets zeros."""
    is_embedded = is_usable[boxes.image]
    usable_boxes = select_rows(boxes, is_embedded)
    usable_boxes = usable_boxes._replace(image=(is_usable.cumsum(0) - 1)[usable_boxes.image])
    images = list(compress(dataset.images, is_usable.tolist()))
    embeddings = embed_boxes(images, backbone, usable_boxes, resolution=resolution, seed=seed, track=show_progress)
    return embeddings.new_zeros(len(is_embedded), embeddings.shape[1]).index_put_((is_embedded,), embeddings)
