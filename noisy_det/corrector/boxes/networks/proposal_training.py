"""Fit the proposal networks and the box noise to a data set's annotations."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ....utils.progress import ProgressTracker
from ...box_ops import compute_box_sizes, compute_edge_scales, compute_paired_iou
from ...statistics.cross_validation import FOLD_COUNT
from ...structures import Boxes, find_image_rows, select_rows
from .likelihood import build_search_fractions, compute_box_posterior
from .optimizer import MuonOptimizer, choose_training_steps
from .proposal_network import ProposalNetwork, ProposalShape
from .proposal_stage import ProposalModel, ProposalOutput, ProposalStage
from .tiles import ImageTiles, TileBoxes

MIN_LEVEL_FRACTION = 1e-3


class _Batch(NamedTuple):
    """B ``tiles``, the fold that trains on each, and a subset of their annotations: their rows and indices into B."""

    tiles: Tensor
    folds: Tensor
    rows: Tensor
    batch_indices: Tensor


def measure_proposal_shape(tiles: ImageTiles, annotations: TileBoxes, class_count: int) -> ProposalShape:
    return ProposalShape(
        channels=tiles.pyramid.projection.axes.shape[1],
        class_count=class_count,
        median_side=float(compute_edge_scales(annotations.boxes).median()),
        density=len(annotations.tile) / float(tiles.sizes.prod(1).sum()),
    )


def train_proposal_networks(
    network: ProposalNetwork,
    tiles: ImageTiles,
    annotations: TileBoxes,
    tile_folds: Tensor,
    steps: int | None,
    track: ProgressTracker,
) -> ProposalModel:
    """Maximise, for each fold, the likelihood of the ``annotations`` in the other folds' tiles.

    The noise is estimated only after a warm-up, since the networks' errors would be taken for noise until then.
    """
    config = tiles.config
    steps = steps or choose_training_steps(len(tiles), config.training)
    optimizer = MuonOptimizer(network, network.list_hidden_weights(), steps, config.training)
    batches, annotation_counts = zip(*islice(_draw_batches(tiles, annotations, tile_folds), steps), strict=True)
    tile_lists = [batch.tiles.tolist() for batch in batches]
    uploaded = _upload_batches(batches, tile_folds.device)
    level_fractions = build_search_fractions(network.noise_levels, config.noise)
    for step in track(range(steps), "Training the proposal network"):
        batch = uploaded[step]
        cells = network(tiles.load_features(tile_lists[step]), tiles.sizes[batch.tiles], batch.folds)
        loss = cells.log_intensity.exp().sum()
        if annotation_counts[step]:
            given = select_rows(annotations, batch.rows)._replace(tile=batch.batch_indices)
            widened = _widen_levels(level_fractions, config.noise.widening)
            posterior = compute_box_posterior(network, cells, given, widened, config)
            log_likelihood = posterior.log_evidence + posterior.level_log_joint.logsumexp(-1)
            loss = loss - annotation_counts[step] * log_likelihood.mean()
            if step >= config.proposal.warmup_fraction * steps:  # One step of online expectation-maximisation.
                levels = (posterior.level_log_joint.detach() + (level_fractions / widened).log()).softmax(-1)
                level_fractions = level_fractions.lerp(levels.mean(0).clamp(min=MIN_LEVEL_FRACTION), steps**-0.5)
        optimizer.minimize(loss, step)
    return ProposalModel(network.eval().requires_grad_(False), _widen_levels(level_fractions, config.noise.widening))


def compare_with_decoys(stage: ProposalStage, annotations: Boxes, scores: ProposalOutput) -> Tensor:
    """Return whether each annotation, with its ``scores``, is likelier than a copy at a random position in its image.

    Annotations that overlap their copy are left out, as are those where either fits no tile.
    """
    sizes = compute_box_sizes(annotations.boxes)
    corners = torch.rand_like(sizes) * (stage.tiles.pyramid.image_sizes[annotations.image] - sizes)
    decoys = annotations._replace(boxes=torch.cat([corners, corners + sizes], 1))
    decoy_scores = stage.score_boxes(decoys)
    is_distinct = compute_paired_iou(annotations.boxes, decoys.boxes) < stage.config.overlap.same_object_iou
    return (scores.log_evidence > decoy_scores.log_evidence)[
        is_distinct & (scores.is_visible * decoy_scores.is_visible > 0)
    ]


def measure_decoy_accuracy(is_likelier: Tensor) -> float:
    """Average :func:`compare_with_decoys`. Pseudo-counts shrink the result of a few trials towards 0.5, a guess."""
    return (float(is_likelier.sum()) + 2) / (len(is_likelier) + 4)


def _draw_batches(tiles: ImageTiles, annotations: TileBoxes, tile_folds: Tensor) -> Iterator[tuple[_Batch, int]]:
    """Yield batches on the CPU without end, each with the number of all its annotations.

    An epoch gives each tile to every fold but its own. Wide and tall tiles are batched apart, to save padding.
    """
    config = tiles.config
    annotation_tiles = annotations.tile.cpu()
    tile_folds = tile_folds.cpu()
    widths, heights = tiles.sizes.cpu().unbind(1)
    is_tall = widths <= heights
    while True:
        samples = torch.randperm((FOLD_COUNT - 1) * len(tiles))
        samples = samples[is_tall[samples % len(tiles)].int().argsort(stable=True)]
        batches = samples.tensor_split(math.ceil(len(samples) / config.training.batch_size))
        for index in torch.randperm(len(batches)).tolist():
            batch_tiles = batches[index] % len(tiles)
            folds = (tile_folds[batch_tiles] + 1 + batches[index] // len(tiles)) % FOLD_COUNT
            rows, batch_indices = find_image_rows(annotation_tiles, batch_tiles)
            subset = torch.randperm(len(rows))[: config.proposal.max_annotations]
            yield _Batch(batch_tiles, folds, rows[subset], batch_indices[subset]), len(rows)


def _upload_batches(batches: Sequence[_Batch], device: torch.device) -> list[_Batch]:
    """Copy each column of all batches at once, so that no training step waits for the host."""
    columns = [torch.cat(parts).to(device).split([len(part) for part in parts]) for parts in zip(*batches, strict=True)]
    return [_Batch(*parts) for parts in zip(*columns, strict=True)]


def _widen_levels(level_fractions: Tensor, widening: float) -> Tensor:
    """Move the part ``widening`` of each inexact level's fraction to the next level.

    A network that expects too little noise learns the remainder as its own uncertainty, and the noise estimate then
    falls further. Expecting slightly too much costs little.
    """
    moved = widening * pad(level_fractions[1:-1], (1, 1))
    return (level_fractions - moved + moved.roll(1)) / level_fractions.sum()
