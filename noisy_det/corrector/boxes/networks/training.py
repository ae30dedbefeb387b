"""Train a proposal network and a refinement network for each fold, on a subset of the images that fits in memory."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from ....features.pyramid import PCAProjection, Pyramid
from ....utils.devices import fork_seeded_rng
from ....utils.distributed import ProcessGroup
from ....utils.progress import ProgressTracker
from ...box_ops import clip_boxes
from ...images.duplicates import group_images_by_scene
from ...statistics.cross_validation import FOLD_COUNT, assign_folds
from ...structures import Boxes, concatenate_rows, select_rows
from .config import FeatureConfig, SimilarityConfig
from .optimizer import choose_training_steps
from .proposal_network import ProposalNetwork, ProposalShape
from .proposal_stage import ProposalModel, ProposalOutput, ProposalStage
from .proposal_training import (
    compare_with_decoys,
    measure_decoy_accuracy,
    measure_proposal_shape,
    train_proposal_networks,
)
from .refinement_network import RefinementNetwork
from .refinement_training import (
    build_refinement_samples,
    measure_refinement_skill,
    train_refinement_networks,
)
from .synthetic_errors import choose_synthesis_rate
from .tiles import ImageTiles

Network = TypeVar("Network", bound=nn.Module)


class CorrectionContext(NamedTuple):
    """The inputs of one run. The ``annotations`` are sorted by image, and their labels have no gaps in training."""

    pyramid: Pyramid
    annotations: Boxes
    config: FeatureConfig
    steps: int | None
    seed: int
    track: ProgressTracker
    process_group: ProcessGroup


class FoldState(NamedTuple):
    """The result of :func:`train_fold_models` on the CPU, as a file or another process takes it.

    Attributes:
        projection: Of the backbone's features.
        proposal_shape: Of the proposal networks.
        proposal_parameters: Their state dictionary.
        level_fractions: ``(L,)`` of the annotations at each noise level.
        refinement_parameters: The refinement networks' state dictionary.
        skill: Their :func:`measure_refinement_skill`.
        references: ``(folds, K, D)`` seed embeddings of the other folds' annotations.
        folds: Of the training images.
        descriptors: Their :func:`compute_layout_descriptors`.
        class_fractions: Of the annotations.
        synthesis_rate: For the training images.
    """

    projection: PCAProjection
    proposal_shape: ProposalShape
    proposal_parameters: dict[str, Tensor]
    level_fractions: Tensor
    refinement_parameters: dict[str, Tensor]
    skill: float
    references: Tensor
    folds: list[int]
    descriptors: Tensor
    class_fractions: Tensor
    synthesis_rate: float


class FoldModels:
    """The models of a :class:`FoldState`, on ``device`` and ready for inference."""

    def __init__(self, state: FoldState, config: FeatureConfig, device: torch.device) -> None:
        shape = state.proposal_shape
        proposal_network = _restore_network(ProposalNetwork(shape, config), state.proposal_parameters, device)
        self.config = config
        self.proposal = ProposalModel(proposal_network, state.level_fractions.to(device))
        self.refinement = _restore_network(
            RefinementNetwork(shape.channels, config.training), state.refinement_parameters, device
        )
        self.references = state.references.to(device)
        self.class_fractions = state.class_fractions.to(device)
        self._folds = torch.tensor(state.folds, device=device)
        self._descriptors = state.descriptors.to(device).float()

    def choose_folds(self, pyramid: Pyramid, indices: Sequence[int]) -> Tensor:
        """Give each new image the fold of the most similar training image, which may be a duplicate of it."""
        return self._folds[(compute_layout_descriptors(pyramid, indices) @ self._descriptors.T).argmax(1)]


def compute_layout_descriptors(pyramid: Pyramid, indices: Sequence[int]) -> Tensor:
    """Return, for each image, a unit vector of its leading channels on a 6 x 6 grid, without their mean."""
    image = torch.tensor(indices, device=pyramid.device)
    levels = image.new_tensor([pyramid.base_levels[index] for index in indices])
    steps = (torch.arange(24, device=pyramid.device) + 0.5) / 24
    points = torch.cartesian_prod(steps, steps) * pyramid.image_sizes[image, None]
    cells = pyramid.sample_features(image, levels, points)[..., :32].float()
    cells = cells.unflatten(1, (6, 4, 6, 4)).mean((2, 4))
    return normalize((cells - cells.mean((1, 2), keepdim=True)).flatten(1))


def train_fold_models(context: CorrectionContext, indices: Sequence[int]) -> FoldState | None:
    """Train on the images at the ascending ``indices``. Return ``None`` if no annotation fits a tile.

    All processes share the backbone's work. The folds are one batched model, which rank 0 trains.
    """
    pyramid, annotations, config, _, seed, track, process_group = context
    given = select_rows(annotations, torch.isin(annotations.image, annotations.image.new_tensor(indices)))
    given = given._replace(boxes=clip_boxes(given.boxes, pyramid.image_sizes[given.image]))
    tiles = ImageTiles(pyramid, indices, config)
    if not len(tiles.assign_boxes(given)[1]):
        return None
    with fork_seeded_rng(seed, pyramid.device):
        pyramid.projection = process_group.run_on_rank_zero(lambda: pyramid.fit_projection(indices, track))
    pyramid.preload_images(indices, track, process_group)
    groups = group_images_by_scene([pyramid.images[index] for index in indices], pyramid.backbone, process_group)
    folds = torch.zeros(len(pyramid.images), dtype=torch.long)
    with fork_seeded_rng(seed, pyramid.device):
        folds[indices] = assign_folds(groups.tolist(), given.image.bincount(minlength=len(folds))[indices].tolist())
        return process_group.run_on_rank_zero(lambda: _train_networks(context, tiles, given, folds.to(pyramid.device)))


def _train_networks(context: CorrectionContext, tiles: ImageTiles, given: Boxes, folds: Tensor) -> FoldState:
    pyramid, annotations, config, steps, _, track, _ = context
    indices = tiles.image.unique()
    batches = pyramid.split_batches(indices.tolist())
    class_counts = annotations.labels.bincount()
    tile_boxes, _ = tiles.assign_boxes(given)
    shape = measure_proposal_shape(tiles, tile_boxes, len(class_counts))
    network = ProposalNetwork(shape, config).to(pyramid.device)
    proposal = train_proposal_networks(network, tiles, tile_boxes, folds[tiles.image], steps, track)
    output, accuracy = _run_proposal_stage(context, proposal, batches, given, folds)
    if accuracy >= config.proposal.min_accuracy:
        level_fractions = proposal.level_fractions
        targets = given._replace(boxes=clip_boxes(output.boxes, pyramid.image_sizes[given.image]))
    else:  # The networks' errors were taken for noise, so no box may move.
        level_fractions = torch.where(network.noise_levels == 0, 1.0, 1e-6)
        targets = given

    steps = steps or choose_training_steps(len(given.image), config.training)
    samples = build_refinement_samples(pyramid, targets, steps, config, track)
    refinement = train_refinement_networks(samples, folds[samples.image], steps, config, track)
    return FoldState(
        projection=pyramid.projection,
        proposal_shape=shape,
        proposal_parameters=dict(network.cpu().state_dict()),
        level_fractions=level_fractions.cpu(),
        skill=measure_refinement_skill(refinement, samples, folds[samples.image]),
        refinement_parameters=dict(refinement.cpu().state_dict()),
        references=_select_references(output.seed_embeddings, folds[given.image], config.similarity).cpu(),
        folds=folds[indices].tolist(),
        descriptors=torch.cat([compute_layout_descriptors(pyramid, batch) for batch in batches]).half().cpu(),
        class_fractions=(class_counts / len(annotations.labels)).cpu(),
        synthesis_rate=choose_synthesis_rate(len(given.image), config.synthesis),
    )


@torch.no_grad()
def _run_proposal_stage(
    context: CorrectionContext, model: ProposalModel, batches: Sequence[list[int]], given: Boxes, folds: Tensor
) -> tuple[ProposalOutput, float]:
    """Score the training annotations out of fold, and return the result with its accuracy against decoys."""
    outputs = []
    comparisons = []
    for batch in context.track(batches, "Running the proposal stage"):
        stage = ProposalStage(model, context.pyramid, batch, folds[batch], context.config)
        annotations = select_rows(given, (given.image >= batch[0]) & (given.image <= batch[-1]))
        outputs.append(stage.score_boxes(annotations))
        comparisons.append(compare_with_decoys(stage, annotations, outputs[-1]))
    return concatenate_rows(outputs), measure_decoy_accuracy(torch.cat(comparisons))


def _select_references(embeddings: Tensor, folds: Tensor, config: SimilarityConfig) -> Tensor:
    """Take, for each fold, equally many of the other folds' ``embeddings`` at regular intervals."""
    rows = [(folds != fold).nonzero()[:, 0] for fold in range(FOLD_COUNT)]
    count = min(config.reference_count, *map(len, rows))
    steps = torch.arange(count, device=folds.device)
    return embeddings[torch.stack([fold_rows[steps * len(fold_rows) // count] for fold_rows in rows])]


def _restore_network(network: Network, parameters: dict[str, Tensor], device: torch.device) -> Network:
    network.load_state_dict(parameters)
    return network.to(device).eval().requires_grad_(False)
