"""Locate each edge of an object where the cells' similarity to its seeds ends.

Lengths are in cells. Shapes: N objects in tiles of H x W = T cells; K seeds; M positions of an edge.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize, pad

from .proposal_network import CellOutputs, EdgeParameters, SeedOutputs


def predict_edges(
    cells: CellOutputs, tile: Tensor, keys: Tensor, seeds: SeedOutputs, weights: Tensor, anchors: Tensor
) -> tuple[Tensor, Tensor]:
    """Predict a distribution for each edge of N objects.

    Args:
        cells: The network's outputs.
        tile: ``(N,)`` the tile of each object.
        keys: ``(N, ..., T)`` those of its tile.
        seeds: The outputs at its seed cells.
        weights: ``(N, K)`` their probabilities.
        anchors: ``(N, 4)`` its coarse box.

    Returns:
        Log probabilities and positions, both ``(N, 4, M)``, with one position for each column or row of cells.
    """
    learned = EdgeParameters(*cells.edge_parameters.index_select(0, tile).T[..., None, None])
    log_membership = _predict_log_membership(keys, seeds, weights, learned).unflatten(-1, cells.shape)
    maps = cells.edge_maps.index_select(0, tile).unflatten(1, (2, 2, 2)).unbind(1)
    low, high = anchors[..., None].chunk(2, 1)
    position_count = max(cells.shape)
    centres = torch.arange(position_count, device=tile.device) + 0.5
    x, y = ((centres - (low + high) / 2) / ((high - low) / 2 + 0.3)).chunk(2, 1)
    # Transposed maps make the top and bottom edges a left and a right one.
    axes = [
        _search_columns(log_membership, maps[0], x, y, learned),
        _search_columns(log_membership.mT, maps[1].mT, y, x, learned),
    ]
    log_probabilities, offsets = (torch.stack(columns, 2).flatten(1, 2) for columns in zip(*axes, strict=True))
    return log_probabilities, centres + offsets


def _predict_log_membership(keys: Tensor, seeds: SeedOutputs, weights: Tensor, learned: EdgeParameters) -> Tensor:
    """Return the ``(N, 1, T)`` log probability that a cell belongs to an object."""
    sharpness = (learned.log_sharpness + 2.3).exp()
    threshold = 0.5 + 0.3 * weights[:, None] @ seeds.membership_threshold
    embedding = sharpness * normalize(weights[:, None] @ seeds.embedding, dim=-1)
    # The query ignores the keys' moments, and adds their padding logit.
    query = torch.cat([pad(embedding, (0, 4)), torch.ones_like(sharpness), learned.salience_weight], -1)
    return logsigmoid(query @ keys - sharpness * threshold)


def _search_columns(
    log_membership: Tensor, maps: Tensor, x: Tensor, y: Tensor, learned: EdgeParameters
) -> tuple[Tensor, Tensor]:
    """Return the ``(N, 2, M)`` log probabilities of the left and right edge in each column, and their offsets from it.

    Args:
        log_membership: ``(N, 1, H, W)``.
        maps: ``(N, 2, 2, H, W)`` the logits and the offsets of both edges.
        x: ``(N, 1, M)`` the columns' positions, in half sides of the coarse box from its centre.
        y: Those of the rows.
        learned: ``(N, 1, 1)`` each.
    """
    height, width = log_membership.shape[2:]
    cell_logits, cell_offsets = maps.unbind(1)
    outward = torch.linspace(-1, 1, 2, device=x.device)[:, None]
    membership = log_membership.exp()
    padded = pad(membership, (1, 1))
    outer_membership = torch.cat([padded[..., :-2], padded[..., 2:]], 1)
    confinement = y[..., :height].square().square() * learned.log_confinement.exp() / 2
    logits = (log_membership - confinement[..., None]).add(cell_logits, alpha=2)
    logits = logits - outer_membership * (3 * learned.neighbor_penalty + 2)[..., None]
    peaks = logits.detach().amax(2, keepdim=True)
    weights = (logits - peaks).exp()
    totals = weights.sum(2)
    offsets = cell_offsets + (3 * learned.neighbor_shift + 0.5)[..., None] * outer_membership
    offsets = offsets + (3 * learned.member_shift + 0.5)[..., None] * (membership - 1)
    stiffness = (x[..., :width] * outward - 1 - learned.outset) ** 2 * (learned.log_stiffness + 1.3).exp()
    log_probabilities = (totals.log() + peaks[:, :, 0] - stiffness).log_softmax(-1)
    padding = 0, x.shape[-1] - width
    return pad(log_probabilities, padding, value=-1e4), pad(outward * (weights * offsets).sum(2) / totals, padding)
