import numpy as np
import pytest
import torch
from counting import OperatorCounter

from noisy_det.corrector.boxes.networks.config import FeatureConfig
from noisy_det.corrector.boxes.networks.optimizer import orthogonalize_matrices
from noisy_det.corrector.boxes.networks.proposal_network import ProposalNetwork
from noisy_det.corrector.boxes.networks.proposal_training import measure_proposal_shape, train_proposal_networks
from noisy_det.corrector.boxes.networks.refinement_training import build_refinement_samples, train_refinement_networks
from noisy_det.corrector.boxes.networks.subsets import MIN_CLASS_EXAMPLES, ImageRecord, split_for_fitting
from noisy_det.corrector.boxes.networks.tiles import ImageTiles
from noisy_det.corrector.structures import Boxes
from noisy_det.data.records import concatenate_annotations
from noisy_det.demo.review import PixelPatches
from noisy_det.features.pyramid import Pyramid
from noisy_det.utils.progress import hide_progress

CONFIG = FeatureConfig()
IMAGE_COUNT = 6
FOLDS = torch.arange(IMAGE_COUNT) % 3


@pytest.fixture(scope="module")
def scenes(noisy_scenes):
    images = noisy_scenes[1].images[:IMAGE_COUNT]
    pyramid = Pyramid(images, PixelPatches(), 112)
    pyramid.fit_projection(range(IMAGE_COUNT), hide_progress)
    image, boxes, labels = map(torch.as_tensor, concatenate_annotations(images))
    annotations = Boxes(image, boxes.float(), labels)
    return pyramid, annotations, build_refinement_samples(pyramid, annotations, 3, CONFIG, hide_progress)


def train_proposal(scenes, shift, track=hide_progress):
    """The annotations of fold 0 are moved by ``shift``. The noise estimate, which all folds share, is not reached."""
    pyramid, annotations, _ = scenes
    tiles = ImageTiles(pyramid, range(IMAGE_COUNT), CONFIG)
    given, _ = tiles.assign_boxes(annotations)
    network = ProposalNetwork(measure_proposal_shape(tiles, given, int(given.labels.max()) + 1), CONFIG)
    given = given._replace(boxes=given.boxes + shift * (FOLDS[given.tile, None] == 0))
    return train_proposal_networks(network, tiles, given, FOLDS, 2, track).network


def train_refinement(scenes, shift, track=hide_progress):
    samples = scenes[2]
    folds = FOLDS[samples.image]
    samples = samples._replace(edges=samples.edges + shift * (folds[:, None] == 0))
    return train_refinement_networks(samples, folds, 2, CONFIG, track)


@pytest.mark.parametrize("train", [train_proposal, train_refinement])
def test_fold_ignores_its_held_out_annotations(scenes, train):
    parameters = []
    for shift in (0.0, 0.2):
        torch.manual_seed(0)
        parameters.append(torch.cat([parameter.flatten(1) for parameter in train(scenes, shift).parameters()], 1))
    assert (parameters[0] != parameters[1]).any(1).tolist() == [False, True, True]


@pytest.mark.parametrize("train", [train_proposal, train_refinement])
def test_training_steps_do_not_synchronise(scenes, train, monkeypatch):
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda _: None)  # It reads step counts, which stay on the host.
    counter = OperatorCounter()

    def track_and_count(items, _):
        with counter:
            yield from items

    train(scenes, 0.0, track_and_count)
    assert counter.operator_count > 100
    assert not counter.syncs


@pytest.mark.parametrize("shape", [(3, 8, 40), (3, 40, 8)])
def test_orthogonalization_equalizes_singular_values(shape):
    torch.manual_seed(0)
    matrices = torch.randn(shape) * torch.tensor([1e-2, 1, 1e2]).view(3, 1, 1)
    assert (torch.linalg.svdvals(orthogonalize_matrices(matrices)) - 1).abs().max() < 0.35


def test_first_chunk_has_training_images_and_rare_classes():
    records = [ImageRecord(range(index, index + 1), f"{index:03}", "") for index in range(500)]
    labels = np.repeat([0, 1, 2], [400, 97, 3])
    chunks = split_for_fitting(records, labels, ["250"], FeatureConfig(max_chunk_annotations=100))
    assert sorted(index for chunk in chunks for index in chunk) == list(range(500))
    assert 250 in chunks[0]
    assert np.bincount(labels[chunks[0]]).tolist() == [101, MIN_CLASS_EXAMPLES, 3]
