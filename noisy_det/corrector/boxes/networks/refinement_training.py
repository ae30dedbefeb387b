"""Train the refinement networks on randomly displaced windows, whose position does not reveal the annotation."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from ....features.pyramid import Pyramid
from ....features.windows import Windows, extract_windows, get_box_batch_size
from ....utils.progress import ProgressTracker
from ...box_ops import clip_boxes, compute_paired_iou, jitter_boxes, match_boxes
from ...statistics.cross_validation import FOLD_COUNT
from ...structures import Boxes, concatenate_rows, group_rows_by_image, select_rows
from .config import FeatureConfig
from .optimizer import MuonOptimizer
from .refinement_network import RefinementNetwork, encode_edges
from .synthetic_errors import draw_background_boxes

MAX_VALIDATION_WINDOWS = 1024


class RefinementSamples(NamedTuple):
    """N training windows, each with its image, its object's ``(N, 4)`` encoded edges, and whether it has an object."""

    windows: Windows
    image: Tensor
    edges: Tensor
    is_object: Tensor


def build_refinement_samples(
    pyramid: Pyramid, annotations: Boxes, steps: int, config: FeatureConfig, track: ProgressTracker
) -> RefinementSamples:
    """Extract a batch of windows for each step, around jittered ``annotations`` and around random background boxes."""
    annotation_count = len(annotations.image)
    min_steps, max_steps = config.training.step_range
    count = min(max(steps, min_steps), max_steps) * config.training.batch_size
    rows = torch.randperm(max(count, annotation_count), device=annotations.image.device)[:count] % annotation_count
    targets = select_rows(annotations, rows)
    image_sizes = pyramid.image_sizes[targets.image]
    is_object = torch.rand_like(image_sizes[:, 0]) > config.refinement.background_fraction
    min_std, max_std = config.training.jitter_range
    jittered = jitter_boxes(targets.boxes, min_std + (max_std - min_std) * torch.rand_like(image_sizes[:, :1]))
    boxes = torch.where(is_object[:, None], jittered, draw_background_boxes(targets.boxes, image_sizes))
    anchors = targets._replace(boxes=clip_boxes(boxes, image_sizes))
    rows = (is_object | (match_boxes(anchors, annotations)[0] < config.overlap.distinct_iou)).nonzero()[:, 0]
    rows = rows[anchors.image[rows].argsort(stable=True)]
    anchors = select_rows(anchors, rows)
    edges = encode_edges(targets.boxes[rows], anchors.boxes)
    return RefinementSamples(_extract_all_windows(pyramid, anchors, track), anchors.image, edges, is_object[rows])


def train_refinement_networks(
    samples: RefinementSamples, folds: Tensor, steps: int, config: FeatureConfig, track: ProgressTracker
) -> RefinementNetwork:
    """Train each fold's network on the ``samples`` that ``(N,)`` ``folds`` assigns to the other folds."""
    network = RefinementNetwork(samples.windows.features.shape[-1], config.training).to(folds.device)
    optimizer = MuonOptimizer(network, network.list_hidden_weights(), steps, config.training)
    batches = [_draw_batches(folds != fold, steps, config.training.batch_size) for fold in range(FOLD_COUNT)]
    for step, rows in enumerate(track(torch.cat(batches, 1).unbind(), "Training the refinement network")):
        is_object = samples.is_object[rows]
        windows = Windows(*(column.index_select(0, rows) for column in samples.windows))
        output = network(windows, slice(None), flip=step % 2 == 1)
        objectness_loss = binary_cross_entropy_with_logits(output.objectness, 0.02 + 0.96 * is_object.float())
        log_likelihood = output.compute_log_likelihood(samples.edges[rows], config.refinement.outlier_fraction)
        optimizer.minimize(objectness_loss - (log_likelihood.sum(1) * is_object).mean(), step)
    return network.eval()


@torch.no_grad()
def measure_refinement_skill(network: RefinementNetwork, samples: RefinementSamples, folds: Tensor) -> float:
    """Return the fraction of the windows' displacement, as 1 - IoU, that one step removes out of fold.

    A network that repeats its input has a skill of 0, and one that recovers every annotation has 1.
    """
    rows = samples.is_object.nonzero()[:, 0]
    rows = rows[:: len(rows) // MAX_VALIDATION_WINDOWS + 1]
    groups = [(fold, rows[batch]) for fold, batch in group_rows_by_image(folds[rows], get_box_batch_size(rows.device))]
    outputs = [network(select_rows(samples.windows, batch), slice(fold, fold + 1)) for fold, batch in groups]
    predicted, _ = concatenate_rows(outputs).compute_moments()
    edges = samples.edges[torch.cat([batch for _, batch in groups])]
    error = 1 - compute_paired_iou(predicted, edges).mean()
    initial_error = 1 - compute_paired_iou(predicted.new_tensor([0, 0, 1, 1]), edges).mean()
    return float(1 - error / initial_error)


def _draw_batches(is_training_row: Tensor, steps: int, batch_size: int) -> Tensor:
    """Return ``(steps, batch_size)`` of the marked rows, in shuffled epochs."""
    rows = is_training_row.nonzero()[:, 0]
    epochs = [torch.randperm(len(rows)) for _ in range(steps * batch_size // len(rows) + 1)]
    return rows[torch.cat(epochs)[: steps * batch_size].view(steps, batch_size)]


def _extract_all_windows(pyramid: Pyramid, anchors: Boxes, track: ProgressTracker) -> Windows:
    """Fill preallocated columns, since concatenating batches would hold a gigabyte twice."""
    rows_by_image = dict(group_rows_by_image(anchors.image))
    batches = pyramid.split_batches(list(rows_by_image))
    columns: list[Tensor] = []
    for indices, _ in zip(track(batches, "Extracting training windows"), pyramid.iterate_batches(batches), strict=True):
        for rows in torch.cat([rows_by_image[index] for index in indices]).split(get_box_batch_size(pyramid.device)):
            windows = extract_windows(pyramid, anchors.image[rows], anchors.boxes[rows])
            windows = windows._replace(features=windows.features.bfloat16())
            columns = columns or [values.new_empty(len(anchors.image), *values.shape[1:]) for values in windows]
            for column, values in zip(columns, windows, strict=True):
                column[rows] = values
    return Windows(*columns)
