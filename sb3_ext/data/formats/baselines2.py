"""The npz of Stable-Baselines 2's `generate_expert_traj`."""

from collections.abc import Iterator, Mapping

import numpy as np

from sb3_ext.data.formats.common import Fields, require, split_steps


def from_arrays(arrays: Mapping[str, np.ndarray]) -> Iterator[Fields]:
    """It records only that an episode ended, so every episode is read as terminated."""
    require(arrays, "obs", "actions", "episode_starts")
    terminations = np.roll(np.atleast_1d(arrays["episode_starts"]), -1)
    terminations[-1:] = 1
    names = {"observations": "obs", "actions": "actions", "rewards": "rewards"}
    return split_steps({ours: arrays.get(theirs) for ours, theirs in names.items()} | {"terminations": terminations})
