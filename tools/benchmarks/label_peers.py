"""Other ways to find CIFAR-10N's wrong labels. Each returns a mask of suspects, and the predicted classes."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file
from scipy.io import savemat
from torch import Tensor, nn

from noisy_det import load
from noisy_det.data.records import Array


def run_cleanlab(features: Array, labels: Array, args: argparse.Namespace) -> tuple[Array, Array]:
    """Confident learning on the probabilities of :func:`predict_out_of_fold`."""
    from cleanlab.filter import find_label_issues

    probabilities = predict_out_of_fold(features, labels)
    return find_label_issues(labels, probabilities, n_jobs=1), probabilities.argmax(1)


def predict_out_of_fold(features: Array, labels: Array) -> Array:
    """Return the class probabilities of five folds of logistic regression, with a cross-validated penalty."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    candidates = [
        cross_val_predict(LogisticRegression(C=strength, max_iter=300), features, labels, method="predict_proba")
        for strength in (0.3, 1, 3, 10)
    ]
    return max(candidates, key=lambda candidate: np.log(candidate[np.arange(len(labels)), labels]).mean())


def run_hook_on_features(features: Array, labels: Array, args: argparse.Namespace) -> tuple[Array, Array]:
    """The hook's network is a linear layer on the frozen features, stored as images of one pixel."""
    model = {
        "backbone": {"type": _IdentityBackbone},
        "channels": features.shape[1],
        "mean": [0],
        "std": [float(features.std())],
    }
    return _run_self_correction(features[:, None, None], labels, model, {"shift": 0, "flip": False})


def run_hook_on_pixels(features: Array, labels: Array, args: argparse.Namespace) -> tuple[Array, Array]:
    pixels = np.stack([image.read_pixels() for image in load(args.cifar / "reference.csv").images])
    model = {"backbone": {"type": "CNN4", "in_channels": 3, "side": 32}, "mean": [120], "std": [64]}
    return _run_self_correction(pixels, labels, model, {"shift": 2, "flip": True})


class _IdentityBackbone(nn.Module):
    def forward(self, inputs: Tensor) -> tuple[Tensor]:
        return (inputs,)


def _run_self_correction(
    images: Array, labels: Array, model: dict[str, Any], augment: dict[str, Any]
) -> tuple[Array, Array]:
    """Run the Fashion-MNIST config, with its defaults and no trusted images, on a stand-in for SVHN's file."""
    from mmengine.runner import Runner

    from noisy_det.plugins.engine.config_files import load_config

    cfg = load_config("plc/fashion_mnist_adaptive")
    with tempfile.TemporaryDirectory() as root:
        savemat(Path(root, "train_32x32.mat"), {"X": images.transpose(1, 2, 3, 0), "y": labels[:, None]})
        cfg.model.update(model)
        cfg.train_dataloader.dataset.update(augment, data_root=root)
        cfg.update(
            {f"{stage}_{part}": None for stage in ("val", "test") for part in ("cfg", "dataloader", "evaluator")}
        )
        cfg.update(work_dir=root, runner_type=None, log_level="WARNING")
        cfg.train_cfg.max_epochs = 1
        Runner.from_cfg(cfg).train()
        posterior = load_file(next(Path(root).glob("labels-*.safetensors")))["posterior"]
    return posterior.argmax(1) != labels, posterior.argmax(1)
