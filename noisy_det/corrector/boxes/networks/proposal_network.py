"""A very small detector on frozen features, whose input contains no annotation.

Each cell has an *intensity*, the expected number of annotations whose object it is the seed of. From a seed, attention
to similar cells nearby gives a coarse box, and each edge lies where that similarity ends. So few parameters shape a box
that they cannot fit the noise of single annotations.

Lengths are in cells. Shapes: B tiles of H x W = T cells with D channels; N objects; K seeds; C hidden channels.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, gelu, normalize, pad

from ...statistics.cross_validation import FOLD_COUNT
from .config import FeatureConfig
from .layers import FoldLinear

PADDING_LOGIT = -50.0


class SeedOutputs(NamedTuple):
    """The network's ``(N, K, ...)`` outputs at some cells, and the cells' ``(N, K, 2)`` normalised ``positions``."""

    positions: Tensor
    log_intensity: Tensor
    class_logits: Tensor
    embedding: Tensor
    attention: Tensor
    membership_threshold: Tensor


class CellOutputs(NamedTuple):
    """The network's outputs at all cells.

    Attributes:
        shape: H and W.
        centres: ``(T, 2)`` xy.
        moments: ``(T, 4)`` the normalised centres and their squares.
        embedding: ``(B, T, C)`` of unit length.
        keys: ``(B, C + 6, T)`` each cell's embedding, moments, padding logit and salience.
        log_intensity: ``(B, T)``.
        class_logits: ``(B, T, classes)``.
        seed_parameters: ``(B, T, 4)`` the attention's locality in x and y and sharpness, and a membership threshold.
        edge_maps: ``(B, 8, H, W)`` a logit and an offset for each edge.
        edge_parameters: ``(B, 8)`` the :class:`EdgeParameters` of each tile's fold.
    """

    shape: tuple[int, int]
    centres: Tensor
    moments: Tensor
    embedding: Tensor
    keys: Tensor
    log_intensity: Tensor
    class_logits: Tensor
    seed_parameters: Tensor
    edge_maps: Tensor
    edge_parameters: Tensor

    def select_seeds(self, tile: Tensor, seeds: Tensor) -> SeedOutputs:
        """Select the ``(N, K)`` cells ``seeds`` of the ``(N,)`` tiles."""
        rows = (tile[:, None] * len(self.centres) + seeds).flatten()
        log_intensity, class_logits, embedding, parameters = (
            outputs.flatten(0, 1).index_select(0, rows).unflatten(0, seeds.shape)
            for outputs in (self.log_intensity, self.class_logits, self.embedding, self.seed_parameters)
        )
        positions = self.moments[seeds, :2]
        return SeedOutputs(positions, log_intensity, class_logits, embedding, *parameters.split([3, 1], -1))


class EdgeParameters(NamedTuple):
    """The learned scalars of the edge search. Each is an offset from a working value, and starts at 0."""

    log_sharpness: Tensor  # Of the sigmoid from similarity to membership in the object.
    salience_weight: Tensor  # Of a cell's salience in its membership.
    log_stiffness: Tensor  # Of the penalty for the distance from the coarse box's edge.
    log_confinement: Tensor  # Of the penalty for cells beyond the two adjacent edges.
    outset: Tensor  # The expected edge position, in half sides outside the coarse box.
    neighbor_penalty: Tensor  # For an edge at a cell whose outer neighbour is a member.
    neighbor_shift: Tensor  # How far such a neighbour moves the edge outwards.
    member_shift: Tensor  # How far the cell's membership does.


class ProposalShape(NamedTuple):
    """What a data set determines of the network.

    Attributes:
        channels: D, in descending order of variance, as after PCA.
        class_count: Of the annotations.
        median_side: Of the boxes, which sets the initial range of the attention.
        density: Annotations per cell, which sets the initial intensity.
    """

    channels: int
    class_count: int
    median_side: float
    density: float


class ProposalNetwork(nn.Module):
    """One network for each fold. They share no parameter."""

    noise_levels: Tensor

    def __init__(self, shape: ProposalShape, config: FeatureConfig) -> None:
        super().__init__()
        hidden_size = config.training.hidden_size
        self.dropout = config.training.dropout
        self.length_unit = 1.6 * shape.median_side
        self.log_density = math.log(shape.density)
        self.hidden_layer = FoldLinear(shape.channels, hidden_size)
        self.embedding = FoldLinear(shape.channels, min(hidden_size, shape.channels))
        self.linear_head = FoldLinear(shape.channels, shape.class_count + 1)
        self.cell_head = FoldLinear(hidden_size, 14)
        self.edge_parameters = nn.Parameter(torch.zeros(FOLD_COUNT, len(EdgeParameters._fields)))
        self.register_buffer("noise_levels", torch.tensor(config.noise.levels), persistent=False)
        with torch.no_grad():
            self.embedding.weight.copy_(torch.eye(*self.embedding.weight.shape[1:]))
            self.linear_head.weight.mul_(0.1)
            self.cell_head.weight.mul_(0.1)

    def list_hidden_weights(self) -> list[Tensor]:
        return [layer.weight for layer in (self.hidden_layer, self.embedding, self.linear_head)]

    def forward(self, features: Tensor, sizes: Tensor, folds: Tensor) -> CellOutputs:
        """Map ``(B, H, W, D)`` features of tiles with ``(B, 2)`` widths and heights, each by one of ``folds``."""
        batch_size, height, width, _ = features.shape
        layers = self.hidden_layer, self.embedding, self.linear_head
        weight = torch.cat([layer.weight for layer in layers], 1).index_select(0, folds)
        bias = torch.cat([layer.bias for layer in layers], 1).index_select(0, folds)
        weight = weight * dropout(torch.ones_like(weight[:, :1]), self.dropout, self.training)
        projected = (features.flatten(1, 2) @ weight.mT.to(features.dtype)).float() + bias[:, None]
        hidden, embedding, linear = projected.split([layer.bias.shape[1] for layer in layers], -1)
        class_logits, linear_intensity = linear.split([linear.shape[-1] - 1, 1], -1)
        outputs = self.cell_head(gelu(hidden.contiguous()), folds)
        edge_maps, seed_parameters, salience, hidden_intensity = outputs.split([8, 4, 1, 1], -1)

        rows, columns = (torch.arange(side, device=features.device) + 0.5 for side in (height, width))
        centres = torch.cartesian_prod(rows, columns).flip(1)
        positions = (centres - centres.mean(0)) / self.length_unit
        moments = torch.cat([positions, positions**2], -1)
        padding_logits = PADDING_LOGIT * (centres > sizes.view(batch_size, 1, 2).ceil()).any(-1, keepdim=True)
        embedding = normalize(embedding, dim=-1)
        keys = [embedding, moments.expand(batch_size, -1, -1), padding_logits, 2 * salience]
        return CellOutputs(
            shape=(height, width),
            centres=centres,
            moments=moments,
            embedding=embedding,
            keys=torch.cat(keys, -1).mT.contiguous(),
            log_intensity=(linear_intensity + 2 * hidden_intensity + padding_logits)[..., 0] + self.log_density,
            class_logits=class_logits,
            seed_parameters=seed_parameters,
            edge_maps=edge_maps.mT.unflatten(-1, (height, width)).contiguous(),
            edge_parameters=self.edge_parameters.index_select(0, folds),
        )

    def predict_coarse_boxes(self, seeds: SeedOutputs, keys: Tensor, cells: CellOutputs) -> Tensor:
        """Return ``(N, K, 4)`` boxes, each with the mean and variance of the cells that its seed attends to.

        ``keys`` has those of each object's tile.
        """
        log_locality, log_sharpness = seeds.attention.split([2, 1], -1)
        locality = (log_locality + 1.5).exp()
        # -locality * (position - seed's position) ** 2 is linear in the moments, so one product gives the whole logit.
        queries = [(log_sharpness + 2.3).exp() * seeds.embedding, 2 * locality * seeds.positions, -locality]
        logits = pad(torch.cat(queries, -1), (0, 2), value=1.0) @ keys
        mean, mean_square = (logits.softmax(-1) @ cells.moments).chunk(2, -1)
        half_sizes = (3 * (mean_square - mean**2).relu() * self.length_unit**2 + 0.25).sqrt()  # As if uniform.
        centres = cells.centres.mean(0) + self.length_unit * mean
        return torch.cat([centres - half_sizes, centres + half_sizes], -1)
