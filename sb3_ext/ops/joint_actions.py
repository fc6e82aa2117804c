"""MultiDiscrete actions as one choice among all their combinations, numbered row by row."""

from functools import cache

import numpy as np

#: A Q-network has an output for each combination.
MAX_JOINT_ACTIONS = 4096


@cache
def combinations(sizes: tuple[int, ...]) -> np.ndarray:
    """`[product of sizes, len(sizes)]`."""
    return np.indices(sizes).reshape(len(sizes), -1).T


def joint_masks(masks: np.ndarray, sizes: tuple[int, ...]) -> np.ndarray:
    """From `[N, sum of sizes]`: a combination is legal if each of its choices is."""
    joint, start = masks[:, : sizes[0]], sizes[0]
    for size in sizes[1:]:
        joint = (joint[:, :, None] & masks[:, None, start : start + size]).reshape(len(masks), -1)
        start += size
    return joint
