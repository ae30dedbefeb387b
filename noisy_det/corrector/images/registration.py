"""Verify that two thumbnails show the same picture, up to mirroring, translation and scaling.

Embeddings of any two blood smears are similar. Only the fine pixel structure separates a copy from a similar image.

Shapes: P pairs of S x S thumbnails. A warp is ``(P, 4)``: x scale, y scale, x shift and y shift.
"""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample, normalize

from .config import RegistrationConfig

PAIR_BATCH_SIZE = 256
IDENTITY_WARP = (1.0, 1.0, 0.0, 0.0)


def compute_match_confidence(thumbnails: Tensor, pairs: Tensor, config: RegistrationConfig) -> Tensor:
    """Return a ``(P,)`` confidence in [0, 1] for the ``(P, 2)`` index pairs into ``thumbnails``."""
    batches = (thumbnails[batch].float().unbind(1) for batch in pairs.split(PAIR_BATCH_SIZE))
    return torch.cat([_match_batch(fixed, moving, config) for fixed, moving in batches])


def compute_layout_descriptors(thumbnails: Tensor, config: RegistrationConfig) -> Tensor:
    """Return short unit vectors of the coarse structure, which resizing and re-encoding preserve."""
    bands = (_filter_band(batch.float(), config.coarse_sigmas) for batch in thumbnails.split(PAIR_BATCH_SIZE))
    return torch.cat([normalize(band[:, 1::3, 1::3].flatten(1)) for band in bands])


def _match_batch(fixed: Tensor, moving: Tensor, config: RegistrationConfig) -> Tensor:
    pair_count = len(fixed)
    confidence = fixed.new_zeros(pair_count)
    fixed = fixed.repeat(2, 1, 1)
    moving = torch.cat([moving, moving.flip(2)])
    # The coarse band has no frequency that half the resolution would lose.
    target, source = (avg_pool2d(_filter_band(images, config.coarse_sigmas), 2) for images in (fixed, moving))
    warp = _align_images(target, source, torch.tensor(IDENTITY_WARP).repeat(2 * pair_count, 1), config.step_count)
    warped, is_inside = _apply_warp(source[:, None], warp)
    correlation = _compute_correlation(target * is_inside, warped[:, 0] * is_inside)
    (rows,) = torch.where(correlation >= config.min_coarse_correlation)
    if len(rows):
        target, source = (_filter_band(images[rows], config.fine_sigmas) for images in (fixed, moving))
        warp = _align_images(target, source, warp[rows], config.step_count)
        scores = _score_alignment(fixed[rows], moving[rows], warp, config)
        confidence.scatter_reduce_(0, rows % pair_count, scores, "amax")
    return confidence


def _score_alignment(fixed: Tensor, moving: Tensor, warp: Tensor, config: RegistrationConfig) -> Tensor:
    """Low-rank images, such as two pairs of trousers, correlate by coincidence, so they get a lower tolerance."""
    warped, is_inside = _apply_warp(moving[:, None], warp, "bicubic")
    fixed_band, warped_band = (_filter_band(images, config.fine_sigmas, is_inside) for images in (fixed, warped[:, 0]))
    singular_values = torch.linalg.svdvals(fixed_band)
    rank = singular_values.sum(1).square() / singular_values.square().sum(1).clamp(min=1e-12)
    mismatch = (1 - _compute_correlation(fixed_band, warped_band)) / (config.tolerance * rank.square()).clamp(min=1e-4)
    scales, _ = warp.chunk(2, 1)
    overlap = is_inside.mean((1, 2)) * scales.prod(1).clamp(max=1)
    return (overlap >= config.min_overlap) / (1 + mismatch**4)


def _compute_correlation(first: Tensor, second: Tensor) -> Tensor:
    return (normalize(first.flatten(1), eps=1e-2) * normalize(second.flatten(1), eps=1e-2)).sum(1)


def _filter_band(images: Tensor, sigmas: tuple[float, float], mask: Tensor | None = None) -> Tensor:
    """Apply a difference of Gaussians to the pixels inside ``mask``, and limit the result to unit norm."""
    coordinates = torch.arange(images.shape[1])
    mask = torch.ones_like(images[:1]) if mask is None else mask
    kernels = ((-(((coordinates - coordinates[:, None]) / sigma) ** 2) / 2).clamp(min=-20).exp() for sigma in sigmas)
    narrow, wide = (kernel @ (images * mask) @ kernel / (kernel @ mask @ kernel).clamp(min=1e-6) for kernel in kernels)
    band = (narrow - wide) * mask
    return band / band.norm(dim=(1, 2), keepdim=True).clamp(min=1.0)


def _align_images(target: Tensor, source: Tensor, warp: Tensor, step_count: int) -> Tensor:
    gradient_y, gradient_x = torch.gradient(source, spacing=2 / source.shape[1], dim=(1, 2))
    source_and_gradients = torch.stack([source, gradient_x, gradient_y], 1)
    for _ in range(step_count):
        warp = warp + _compute_warp_update(target, source_and_gradients, warp)
    return warp


def _make_pixel_centres(side: int) -> Tensor:
    return (2 * torch.arange(side) + 1) / side - 1


def _apply_warp(source: Tensor, warp: Tensor, mode: str = "bilinear") -> tuple[Tensor, Tensor]:
    """Return the warped ``(P, channels, S, S)`` source, and the mask of the pixels sampled inside it."""
    scales, shifts = warp[..., None].chunk(2, 1)
    x, y = (scales * _make_pixel_centres(source.shape[2]) + shifts).unbind(1)
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[..., None]), -1)
    is_inside = (x.abs() < 1)[:, None] & (y.abs() < 1)[..., None]
    return grid_sample(source, grid, mode, padding_mode="border", align_corners=False), is_inside.float()


def _compute_warp_update(target: Tensor, source_and_gradients: Tensor, warp: Tensor) -> Tensor:
    """Return a Gauss-Newton step (Lucas and Kanade, 1981). A fifth unknown absorbs a change of contrast."""
    sampled, is_inside = _apply_warp(source_and_gradients, warp)
    warped, gradient_x, gradient_y = (sampled * is_inside[:, None]).unbind(1)
    centres = _make_pixel_centres(target.shape[1])
    columns = [gradient_x * centres, gradient_y * centres[:, None], gradient_x, gradient_y, warped]
    jacobian = torch.stack(columns, 1).flatten(2)
    hessian = jacobian @ jacobian.mT + 1e-3 * torch.eye(len(columns))
    update = torch.linalg.solve(hessian, jacobian @ (target - warped).flatten(1)[..., None])
    return update[:, : len(IDENTITY_WARP), 0].clamp(-0.15, 0.15)
