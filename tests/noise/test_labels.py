import numpy as np

from noisy_det.noise.labels import (
    add_class_conditional_noise,
    add_instance_dependent_noise,
    add_symmetric_noise,
    draw_trusted,
)

LABELS = np.arange(4).repeat([400, 300, 200, 100])


def test_trusted_set_is_balanced():
    assert np.bincount(LABELS[draw_trusted(LABELS, 4, 0.02, np.random.default_rng(0))]).tolist() == [5] * 4


def test_rates_are_exact():
    assert (add_symmetric_noise(LABELS, 4, 0.3, np.random.default_rng(0)) != LABELS).sum() == 300
    noisy = add_class_conditional_noise(LABELS, np.array([1, 1, 3, 3]), 0.25, np.random.default_rng(0))
    assert np.bincount(noisy).tolist() == [300, 400, 150, 150]


def test_instance_dependent_noise_flips_most_confusable_images():
    scores = np.array([[0.9, 0.1, 0], [0.6, 0.1, 0.3], [0.2, 0.8, 0], [0.7, 0.3, 0]])
    assert add_instance_dependent_noise(np.array([0, 0, 1, 1]), scores, 0.5).tolist() == [0, 2, 1, 0]
