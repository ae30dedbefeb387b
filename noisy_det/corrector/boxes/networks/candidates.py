"""Find the possible objects in a batch of tiles, by the proposal network's intensity and by similarity.

Lengths are in cells. Shapes: B tiles of H x W = T cells with D channels; S seeds in each tile; K references; N boxes.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, normalize

from ...box_ops import compute_paired_iou, suppress_duplicates
from ...structures import Boxes, concatenate_rows, select_rows
from .proposal_network import PADDING_LOGIT
from .proposal_stage import ProposalStage

MAX_ATTENTION_SCORES = 1 << 22


class Candidates(NamedTuple):
    """N possible objects in pixels, with the summed intensity of their seeds and the mean IoU of their seeds' boxes."""

    image: Tensor
    boxes: Tensor
    labels: Tensor
    mass: Tensor
    agreement: Tensor


class _Seeds(NamedTuple):
    """The ``(B, S, ...)`` columns of :class:`Candidates` in cells. Only the seeds in ``is_kept`` are candidates."""

    boxes: Tensor
    labels: Tensor
    mass: Tensor
    agreement: Tensor
    is_kept: Tensor


def find_candidates(stage: ProposalStage, annotations: Boxes, references: Tensor) -> Candidates:
    """Find objects by intensity, and outside the ``annotations`` by similarity to ``(folds, K, D)`` ``references``."""
    cells = stage.cells
    given, _ = stage.tiles.assign_boxes(annotations)
    tile_count, cell_count = cells.log_intensity.shape
    annotation_counts = given.tile.bincount(minlength=tile_count)
    coverage = _compute_coverage(given.boxes[:, None], torch.ones_like(given.boxes[:, :1]), cells.shape)
    coverage = torch.zeros_like(cells.log_intensity).index_add(0, given.tile, coverage)
    seed_counts = (3 * stage.config.proposal.seed_count + 6 * annotation_counts).clamp(max=cell_count)
    batch_size = max(MAX_ATTENTION_SCORES // (int(seed_counts.max()) * cell_count), 1)
    parts = []
    for tiles in torch.arange(tile_count, device=coverage.device).split(batch_size):
        found = _cluster_seeds(stage, tiles, seed_counts[tiles])
        is_occupied = coverage[tiles] + _compute_coverage(found.boxes, found.is_kept.float(), cells.shape) > 0
        peak_counts = stage.config.similarity.min_candidates + (annotation_counts[tiles] + found.is_kept.sum(1)) // 4
        similar = _find_similarity_peaks(stage, tiles, peak_counts, references, is_occupied)
        iou = compute_paired_iou(similar.boxes[:, :, None], found.boxes[:, None]) * found.is_kept[:, None]
        similar = similar._replace(is_kept=similar.is_kept & (iou.amax(2) < stage.config.overlap.distinct_iou))
        seeds = _Seeds(*(torch.cat(columns, 1).flatten(0, 1) for columns in zip(found, similar, strict=True)))
        rows = seeds.is_kept.nonzero()[:, 0]
        tile = tiles[rows // (len(seeds.mass) // len(tiles))]
        seeds = select_rows(seeds, rows)
        boxes = stage.tiles.convert_to_pixels(tile, seeds.boxes)
        parts.append(Candidates(stage.tiles.image[tile], boxes, seeds.labels, seeds.mass, seeds.agreement))
    return concatenate_rows(parts)


def _cluster_seeds(stage: ProposalStage, tiles: Tensor, counts: Tensor) -> _Seeds:
    """Group each tile's most intense seeds, as many as its entry in ``counts``, by NMS on their coarse boxes."""
    log_intensity, boxes, class_logits, is_counted = _select_best_seeds(
        stage, tiles, stage.cells.log_intensity[tiles], counts
    )
    is_counted &= log_intensity > PADDING_LOGIT / 2
    intensity = log_intensity.exp() * is_counted
    iou = compute_paired_iou(boxes[:, :, None], boxes[:, None])
    support = (iou.square() @ intensity[..., None])[..., 0]
    is_kept = _mark_local_maxima(boxes, support, is_counted, stage.config.overlap.distinct_iou)
    clusters = iou.masked_fill(~is_kept[:, None], -1).argmax(2)
    weights = torch.zeros_like(iou).scatter(1, clusters[:, None], intensity[:, None])
    mass = weights.sum(2)
    weights = weights / mass[..., None].clamp(min=1e-20)
    labels = (weights @ class_logits.softmax(-1)).argmax(2)
    return _Seeds(weights @ boxes, labels, mass, (weights * iou).sum(2), mass > stage.config.proposal.min_mass)


def _find_similarity_peaks(
    stage: ProposalStage, tiles: Tensor, counts: Tensor, references: Tensor, is_occupied: Tensor
) -> _Seeds:
    """Seed objects at the cells outside the ``(B, T)`` ``is_occupied`` that are most similar to the ``references``.

    The network learns that objects which annotators systematically skip are background. Similarity does not.
    """
    config = stage.config.similarity
    features = normalize(stage.features[tiles].flatten(1, 2), dim=-1)
    similarity = features @ references.to(features.dtype)[stage.tile_folds[tiles]].mT
    nearest = similarity.topk(min(config.neighbor_count, references.shape[1]), sorted=False).values
    similarity = nearest.float().mean(2) * ~is_occupied
    is_peak = max_pool2d(similarity.unflatten(1, stage.cells.shape), 3, 1, 1).flatten(1) == similarity
    scores, boxes, class_logits, is_counted = _select_best_seeds(stage, tiles, similarity * is_peak, counts)
    is_counted &= scores > config.min_similarity
    is_kept = _mark_local_maxima(boxes, scores, is_counted, stage.config.overlap.distinct_iou)
    mass = torch.full_like(scores, stage.config.proposal.min_mass / 2)
    return _Seeds(boxes, class_logits.argmax(2), mass, mass, is_kept)


def _select_best_seeds(
    stage: ProposalStage, tiles: Tensor, scores: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the S highest ``(B, T)`` ``scores``, their boxes, their class logits, and which are within ``counts``."""
    scores, seeds = scores.topk(min(int(counts.max()), scores.shape[1]))
    outputs = stage.cells.select_seeds(tiles, seeds)
    boxes = stage.model.network.predict_coarse_boxes(outputs, stage.cells.keys[tiles], stage.cells)
    is_counted = torch.arange(seeds.shape[1], device=seeds.device) < counts[:, None]
    return scores, boxes, outputs.class_logits, is_counted


def _mark_local_maxima(boxes: Tensor, scores: Tensor, is_counted: Tensor, max_iou: float) -> Tensor:
    """Mark the seeds that NMS keeps among each tile's counted ones. The ``(B, S)`` ``scores`` are not negative."""
    groups = torch.arange(len(scores), device=scores.device)[:, None].expand_as(scores)
    rows = suppress_duplicates(
        boxes.flatten(0, 1), scores.masked_fill(~is_counted, -1).flatten(), groups.flatten(), max_iou
    )
    return torch.zeros_like(scores).flatten().index_fill(0, rows, 1).view_as(scores).bool() & is_counted


def _compute_coverage(boxes: Tensor, weights: Tensor, shape: tuple[int, int]) -> Tensor:
    """Return, for each of the ``(B, T)`` cells, the summed ``weights`` of the ``(B, S, 4)`` boxes that contain it."""
    height, width = shape
    centres = torch.arange(max(shape), device=boxes.device) + 0.5
    low, high = boxes[..., None].chunk(2, 2)
    columns, rows = (((centres > low) & (centres < high)) * weights[..., None, None]).unbind(2)
    return (rows[..., :height].mT @ columns[..., :width]).flatten(1)
