"""Everything that runs on a device keeps to what Apple's can do."""

import numpy as np
import pytest
import torch
from helpers import build_detector, load_stock_model, make_batch
from simulated_mps import MPS, SimulatedMPS
from torch import nn

from noisy_det import data as annotations
from noisy_det.api.image_embeddings import ImageEmbeddings
from noisy_det.corrector.boxes.networks import training
from noisy_det.corrector.boxes.pipeline import estimate_boxes
from noisy_det.corrector.labels.pipeline import fit_linear_head
from noisy_det.demo.review import PixelPatches
from noisy_det.features.networks import ModuleBackbone
from noisy_det.plugins.detection import hooks

pytestmark = pytest.mark.skipif(torch.__version__ < "2.2", reason="the simulation loses track of tensors in old torch")


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda tensor: (tensor + 1).double(), "float64"),
        (lambda tensor: torch.as_tensor(np.ones(2), device=tensor.device), "float64"),
        (lambda tensor: tensor + torch.ones(2), "mixed"),
        (lambda tensor: tensor.numpy(), "array"),
    ],
)
def test_simulation_rejects_unsupported_operations(operation, message):
    with SimulatedMPS():
        tensor = torch.ones(2).to(MPS)
        assert tensor.cpu().double().numpy().sum() == 2
        with pytest.raises(AssertionError, match=message):
            operation(tensor)


def test_box_corrector_runs_on_mps(noisy_scenes, monkeypatch):
    # Four steps train nothing, so the held-out measures are raised to reach all the code.
    for name in ("measure_decoy_accuracy", "measure_refinement_skill"):
        measure = getattr(training, name)
        monkeypatch.setattr(training, name, lambda *args, measure=measure: measure(*args) + 1)
    images = annotations.load(noisy_scenes[0]).images[:24]
    with SimulatedMPS() as device:
        estimates = estimate_boxes(images, PixelPatches().to(MPS), resolution=112, steps=4)
    assert estimates.judged.any() and device.operations > 1000


def test_label_corrector_runs_on_mps():
    labels = np.arange(24) % 2
    pixels = np.random.default_rng(0).integers(99, size=(24, 16, 16, 3)) + 150 * labels[:, None, None, None]
    dataset = annotations.Dataset.from_arrays(pixels.astype(np.uint8), labels)
    with SimulatedMPS() as device:
        views = ImageEmbeddings(dataset, [*range(24)], ModuleBackbone(nn.Conv2d(3, 8, 8, 8)).to(MPS), 32)
        _, estimates = views.fit_label_model(dataset.images, np.zeros(24, bool), MPS)
        assert estimates.judged.all() and device.operations > 1000
        fit_linear_head(views.descriptors.embeddings[:, 0].to(MPS), torch.arange(24, device=MPS) % 2, 2)


def test_dual_head_loss_runs_on_mps():
    detector = build_detector(load_stock_model("faster"), hooks.CABBCHook(warmup=0), hooks.SoftLabelHook(warmup=0))
    with SimulatedMPS():
        inputs, samples = make_batch()
        losses = nn.Module.to(detector, MPS).loss(inputs.to(MPS), [sample.to(MPS) for sample in samples])
        total = detector.parse_losses(losses)[0]
        assert total.device == MPS and total.isfinite()
