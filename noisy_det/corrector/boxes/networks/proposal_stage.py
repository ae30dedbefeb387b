"""Run the proposal networks on a batch of held-out images, for the posterior of their boxes.

Shapes: N boxes; D feature channels.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ....features.pyramid import Pyramid
from ....features.windows import get_box_batch_size
from ...structures import Boxes, select_rows
from .config import FeatureConfig
from .likelihood import build_search_fractions, compute_box_posterior
from .proposal_network import ProposalNetwork
from .tiles import ImageTiles, TileBoxes

MIN_LOG_SCORE = -25


class ProposalModel(NamedTuple):
    """The trained networks, and the ``(L,)`` fractions of the annotations at each noise level."""

    network: ProposalNetwork
    level_fractions: Tensor


class ProposalOutput(NamedTuple):
    """The proposal network's result for N boxes. A box that fits no tile is repeated, with 0 in all other columns.

    Attributes:
        boxes: ``(N, 4)`` the posterior mean, which for an exact box is the box itself.
        boxes_if_loose: ``(N, 4)`` the posterior mean if the box is assumed to be loose.
        improvement_probability: ``(N,)`` that the posterior mean is better than the given box.
        inexact_probability: ``(N,)`` that the given box has any noise.
        is_visible: ``(N,)`` 1 for a box that fits a tile.
        log_evidence: ``(N,)`` the log intensity of annotations with this box and label.
        log_intensity: ``(N,)`` that with any box and label.
        edge_log_likelihood: ``(N,)`` of the four edges.
        seed_embeddings: ``(N, D)`` the features of its seeds, which lie on the object however loose the box is.
    """

    boxes: Tensor
    boxes_if_loose: Tensor
    improvement_probability: Tensor
    inexact_probability: Tensor
    is_visible: Tensor
    log_evidence: Tensor
    log_intensity: Tensor
    edge_log_likelihood: Tensor
    seed_embeddings: Tensor

    @classmethod
    def build_invisible(cls, boxes: Tensor, channels: int) -> "ProposalOutput":
        scores = {name: boxes.new_zeros(len(boxes)) for name in cls._fields[2:-1]}
        embeddings = boxes.new_zeros(len(boxes), channels, dtype=torch.half)
        return cls(boxes=boxes.clone(), boxes_if_loose=boxes.clone(), seed_embeddings=embeddings, **scores)


class ProposalStage:
    """The proposal networks' outputs on the tiles of the images at the ascending ``indices``, in their ``folds``."""

    def __init__(
        self, model: ProposalModel, pyramid: Pyramid, indices: Sequence[int], folds: Tensor, config: FeatureConfig
    ) -> None:
        self.model = model
        self.folds = folds
        self.config = config
        self.tiles = ImageTiles(pyramid, indices, config)
        self._indices = self.tiles.image.new_tensor(indices)
        self.tile_folds = folds[self.find_batch_rows(self.tiles.image)]
        self.features = self.tiles.load_features(range(len(self.tiles)))
        self.cells = model.network(self.features, self.tiles.sizes, self.tile_folds)

    def find_batch_rows(self, image: Tensor) -> Tensor:
        """Return the position in ``indices`` of each ``image``."""
        return torch.searchsorted(self._indices, image)

    def score_boxes(self, boxes: Boxes) -> ProposalOutput:
        tile_boxes, input_rows = self.tiles.assign_boxes(boxes)
        output = ProposalOutput.build_invisible(boxes.boxes, self.features.shape[-1])
        batch_size = get_box_batch_size(input_rows.device)
        for start in range(0, len(input_rows), batch_size):
            rows = input_rows[start : start + batch_size]
            batch = select_rows(tile_boxes, slice(start, start + batch_size))
            result = self._score_tile_boxes(batch)
            scale = self.tiles.scale[batch.tile]
            result = result._replace(
                boxes=boxes.boxes[rows] + (result.boxes - batch.boxes) / scale,
                boxes_if_loose=boxes.boxes[rows] + (result.boxes_if_loose - batch.boxes) / scale,
            )
            for column, values in zip(output, result, strict=True):
                column[rows] = values
        return output

    def _score_tile_boxes(self, given: TileBoxes) -> ProposalOutput:
        network, level_fractions = self.model
        posterior = compute_box_posterior(network, self.cells, given, level_fractions, self.config)
        level_probabilities = posterior.level_log_joint.softmax(1)
        log_volume = given.compute_log_volume()
        boxes = posterior.compute_mean_boxes(level_probabilities)
        seed_features = self.features.flatten(1, 2)[given.tile[:, None], posterior.seeds].float()
        search_fractions = build_search_fractions(network.noise_levels, self.config.noise)
        return ProposalOutput(
            boxes=boxes,
            boxes_if_loose=posterior.compute_mean_boxes(search_fractions),
            improvement_probability=posterior.estimate_improvement_probability(
                given.boxes, boxes, self.config.overlap.min_iou_gain
            ),
            inexact_probability=1 - level_probabilities[:, 0],
            is_visible=torch.ones_like(log_volume),
            log_evidence=(posterior.log_evidence + log_volume).clamp(min=MIN_LOG_SCORE),
            log_intensity=posterior.log_intensity.clamp(min=MIN_LOG_SCORE),
            edge_log_likelihood=(posterior.level_log_joint.logsumexp(1) + log_volume).clamp(min=MIN_LOG_SCORE),
            seed_embeddings=normalize((posterior.seed_weights[:, None] @ seed_features)[:, 0]).half(),
        )
