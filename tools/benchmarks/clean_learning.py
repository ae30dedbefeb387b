"""Run cleanlab's ``CleanLearning``, with its defaults, around a classification config's network, data and schedule."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cleanlab.classification import CleanLearning
from sklearn.base import BaseEstimator, ClassifierMixin
from torch.nn.functional import cross_entropy

from noisy_det.plugins.classification.noise_hook import LabelNoiseHook
from noisy_det.plugins.classification.optimisation import Optimisation
from noisy_det.plugins.classification.runner import NoisyClsRunner
from noisy_det.plugins.classification.side_training import Learner
from noisy_det.plugins.classification.training_set import TrainingSet
from noisy_det.plugins.engine.config_files import load_config


def main(config: str, *options: str) -> None:
    cfg = load_config(config, options)
    runner = NoisyClsRunner.from_cfg(cfg)
    LabelNoiseHook(**cfg.noise).before_train(runner)
    data = TrainingSet(runner)
    count = cfg.train_cfg.max_epochs

    class Network(ClassifierMixin, BaseEstimator):
        """Its one feature is an image's row."""

        def fit(self, features: Any, labels: Any, sample_weight: Any = None) -> "Network":
            rows = torch.as_tensor(features[:, 0])
            weights = torch.ones(len(data.labels))
            if sample_weight is not None:
                weights[rows] = torch.as_tensor(sample_weight).float()
            self.learner_ = Learner(cfg.model, Optimisation({**cfg.optim_wrapper, "type": "AmpOptimWrapper"}))
            batches = [batch for _ in range(count) for batch in data.shuffle_into_batches(rows)]
            for step, (batch, inputs) in enumerate(zip(batches, data.iter_inputs(batches, augment=True), strict=True)):
                losses = cross_entropy(self.learner_(inputs).cpu(), data.labels[batch], reduction="none")
                self.learner_.step((losses * weights[batch]).mean(), (1 + math.cos(math.pi * step / len(batches))) / 2)
            return self

        @torch.no_grad()
        def predict_proba(self, features: Any) -> Any:
            inputs = data.iter_inputs(torch.as_tensor(features[:, 0]).split(256), augment=False)
            return torch.cat([self.learner_.eval()(batch) for batch in inputs]).double().softmax(1).cpu().numpy()

        def predict(self, features: Any) -> Any:
            return self.predict_proba(features).argmax(1)

    cleaner = CleanLearning(Network(), seed=0, find_label_issues_kwargs={"n_jobs": 1})
    cleaner.fit(np.arange(len(data.labels))[:, None], data.labels.numpy())
    runner.model.load_state_dict(cleaner.clf.learner_.network.state_dict())
    flagged = cleaner.get_label_issues()["is_label_issue"].mean()
    Path(cfg.work_dir, "noise_estimate.json").write_text(json.dumps({"estimated_noise": flagged}))
    runner.val()


if __name__ == "__main__":
    main(*sys.argv[1:])
