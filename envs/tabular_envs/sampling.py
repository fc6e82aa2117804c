"""Drawing from a model. The same functions run in Python, on memoryviews, and inside compiled loops, on arrays."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from tabular_envs.mdp import FiniteMDP


@register_jitable(inline="always")
def draw_outcome(probabilities: Any, first: int, stop: int, uniform: float) -> int:
    """The entry from `first` to `stop` that a number in [0, 1) falls on."""
    outcome = first
    for entry in range(first, stop - 1):
        uniform -= probabilities[entry]
        outcome += uniform >= 0  # No early exit: a branch here would be mispredicted half of the time.
    return outcome


@register_jitable(inline="always")
def draw_start(starts: Any, thresholds: Any, uniform: float) -> int:
    low, high = 0, len(starts) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if uniform < thresholds[middle] else (middle + 1, high)
    return starts[low]


def start_table(mdp: FiniteMDP) -> tuple[np.ndarray, np.ndarray]:
    """The first two arguments of `draw_start`."""
    starts = mdp.initial_distribution.nonzero()[0]
    return starts, mdp.initial_distribution[starts].cumsum()
