"""Synthetic loose and spurious boxes, which are the positive examples of the PU classifiers.

Their distribution is wider than any one annotator's: each error draws its own magnitude and the edges that it affects.
"""

import torch
from torch import Tensor

from ...box_ops import (
    build_outward_signs,
    clip_boxes,
    compute_box_sizes,
    compute_edge_scales,
    compute_paired_iou,
    jitter_boxes,
)
from ...structures import Boxes, select_rows
from .config import SynthesisConfig


def choose_synthesis_rate(annotation_count: int, config: SynthesisConfig) -> float:
    """Return the number of synthetic errors of one kind for each annotation."""
    min_count, max_count = config.count_range
    return min(max(annotation_count // 2, min(min_count, 3 * annotation_count)), max_count) / annotation_count


def synthesize_loose_boxes(
    sources: Boxes, image_sizes: Tensor, rates: Tensor, config: SynthesisConfig
) -> tuple[Boxes, Tensor]:
    """Return perturbed copies of N boxes, and the row in ``sources`` that each replaces.

    The copies that are still correct are hard negatives, which teach that an unnecessary move is wrong.
    ``image_sizes`` is ``(N, 2)``, and ``rates`` has each box's expected number of copies.
    """
    rows = _draw_rows(1.5 * rates)  # A third of the copies fall outside iou_range.
    originals = select_rows(sources, rows)
    boxes = clip_boxes(perturb_boxes(originals.boxes), image_sizes[rows])
    iou = compute_paired_iou(boxes, originals.boxes)
    min_iou, max_iou = config.iou_range
    is_kept = (iou > min_iou) & (iou < max_iou)
    return select_rows(originals._replace(boxes=boxes), is_kept), rows[is_kept]


def synthesize_spurious_boxes(
    sources: Boxes, image_sizes: Tensor, rates: Tensor, class_fractions: Tensor
) -> tuple[Boxes, Tensor]:
    """Return duplicates, parts and background boxes, and the row in ``sources`` that each takes its size from."""
    rows = _draw_rows(rates)
    originals = select_rows(sources, rows)
    box_draw, label_draw = torch.rand(2, len(rows), device=rows.device)
    duplicates = torch.where(
        box_draw[:, None] < 0.2, jitter_boxes(originals.boxes, 0.07), perturb_boxes(originals.boxes)
    )
    boxes = torch.where(box_draw[:, None] < 0.3, duplicates, draw_background_boxes(originals.boxes, image_sizes[rows]))
    random_labels = torch.searchsorted(class_fractions.cumsum(0)[:-1], torch.rand_like(box_draw))
    labels = torch.where(label_draw < 0.7, originals.labels, random_labels)
    return Boxes(originals.image, clip_boxes(boxes, image_sizes[rows]), labels), rows


def draw_background_boxes(boxes: Tensor, image_sizes: Tensor) -> Tensor:
    """Return, for each box, a copy at a random position in its image or a smaller box centred inside it."""
    sizes = compute_box_sizes(boxes)
    is_part = torch.rand_like(boxes[:, :1]) < 0.35
    part_sizes = sizes * (0.25 + 0.5 * torch.rand_like(sizes))
    part_corners = boxes[:, :2] + sizes * torch.rand_like(sizes) - part_sizes / 2
    corners = torch.where(is_part, part_corners, torch.rand_like(sizes) * (image_sizes - sizes))
    return torch.cat([corners, corners + torch.where(is_part, part_sizes, sizes)], 1)


def perturb_boxes(boxes: Tensor) -> Tensor:
    """Add a shared margin and independent noise to the edges. In some boxes, only a few edges move, twice as far."""
    margin = torch.randn_like(boxes[:, :1]) * 0.12 * build_outward_signs(boxes.device)
    shift = margin + torch.randn_like(boxes) * (0.05 + 0.3 * torch.rand_like(boxes[:, :1]))
    is_sparse = torch.rand_like(boxes[:, :1]) < 0.3
    factor = torch.where(is_sparse, 2.0 * (torch.rand_like(boxes) < 0.35), 1.0)
    return boxes + compute_edge_scales(boxes) * shift * factor


def _draw_rows(rates: Tensor) -> Tensor:
    """Repeat each row as often as its rate, on average."""
    return torch.repeat_interleave((rates + torch.rand_like(rates)).long())
