"""PPO's clipped objectives (Schulman et al. 2017), each with its slope."""

import math

import numpy as np

from sb3_ext.ops.jit import compiled
from sb3_ext.ops.moments import mean_and_scatter


@compiled
def standardized(advantages: np.ndarray, ddof: int) -> np.ndarray:
    """Mean 0 and deviation 1. A single advantage stays as it is."""
    if len(advantages) < 2:
        return advantages
    (mean, scatter), result = mean_and_scatter(advantages), np.empty(len(advantages), advantages.dtype)
    deviation = math.sqrt(scatter / (len(advantages) - ddof)) + 1e-8
    for row in range(len(advantages)):
        result[row] = (advantages[row] - mean) / deviation
    return result


@compiled
def clipped_surrogate(
    log_ratios: np.ndarray, advantages: np.ndarray, clip_range: float
) -> tuple[np.ndarray, float, float, float]:
    """Of min(ρA, clip(ρ, 1 ± clip_range)·A): the slope in each log ρ, and the mean.

    Then the share of ratios outside that range, and the mean of ρ − 1 − log ρ, which estimates the KL divergence.
    """
    slopes, objective, n_outside, kl = np.empty(len(advantages), np.float32), 0.0, 0, 0.0
    for row, advantage in enumerate(advantages):
        ratio = np.exp(min(np.float64(log_ratios[row]), 20.0))
        plain, clipped = ratio * advantage, min(max(ratio, 1 - clip_range), 1 + clip_range) * advantage
        slopes[row] = 0.0 if clipped < plain else plain
        objective += min(plain, clipped)
        n_outside += abs(ratio - 1) > clip_range
        kl += ratio - 1 - log_ratios[row]
    return slopes, objective / len(slopes), n_outside / len(slopes), kl / len(slopes)


def clipped_errors(values: np.ndarray, old: np.ndarray, targets: np.ndarray, limit: float) -> tuple[np.ndarray, ...]:
    """The errors of values that are held within `limit` of the old ones, and where they are not held."""
    change = values - old
    return old + change.clip(-limit, limit) - targets, np.abs(change) <= limit
