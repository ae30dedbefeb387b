"""Estimate the error rate of new examples from probabilities that assume another rate.

This is expectation maximisation for a class prior (Saerens, Latinne and Decaestecker, "Adjusting the Outputs of a
Classifier to New a Priori Probabilities", Neural Computation 2002).
"""

import math

from torch import Tensor

PRIOR_COUNT = 5.0
MIN_RATE = 1e-5
STEP_COUNT = 100


def estimate_logit_shift(probabilities: Tensor, base_rate: float) -> float:
    """Return the amount to add to the log odds of ``(N,)`` ``probabilities`` that have the prior ``base_rate``.

    The ``base_rate`` counts as ``PRIOR_COUNT`` further examples. The likeliest error is left out, so that a single
    suspect does not confirm itself.
    """
    base_rate = min(max(base_rate, MIN_RATE), 1 - MIN_RATE)
    logits = probabilities.cpu().double().clamp(0, 1).logit().sort().values[:-1]
    shift = 0.0
    for _ in range(STEP_COUNT):
        rate = (float((logits + shift).sigmoid().sum()) + PRIOR_COUNT * base_rate) / (len(logits) + PRIOR_COUNT)
        shift = math.log(rate / (1 - rate) * (1 - base_rate) / base_rate)
    return shift
