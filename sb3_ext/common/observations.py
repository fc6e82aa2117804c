"""Batches of observations, which are arrays or dicts of arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.policies import BaseModel

from sb3_ext.networks.network import Observations


def apply(function: Callable[[Any], np.ndarray], observations: Any) -> Observations:
    if isinstance(observations, dict):
        return {key: function(part) for key, part in observations.items()}
    return function(observations)


def select(observations: Observations, index: Any) -> Observations:
    return apply(lambda part: part[index], observations)


def join(observations: Sequence[Any], function: Callable[[Any], np.ndarray] = np.array) -> Observations:
    """Stack single observations or, with `np.concatenate`, join batches."""
    if isinstance(observations[0], dict):
        return {key: function([observation[key] for observation in observations]) for key in observations[0]}
    return function(observations)


def as_batch(policy: BaseModel, observation: Any) -> tuple[Observations, bool]:
    """What a user passed to `predict` as a batch, and whether it was one already."""
    shape = policy.observation_space.shape
    if isinstance(observation, np.ndarray | np.integer | int):
        array = np.asarray(observation)
        if array.shape == shape:
            return array[None], False
        if array.shape[1:] == shape:
            return array, True
    elif isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
        raise ValueError("Got the (observation, info) pair of Gymnasium's reset(). Pass the observation alone.")
    # SB3 transposes images, takes lists and dicts, and explains a wrong shape.
    tensors, is_batch = policy.obs_to_tensor(observation)
    return apply(lambda part: part.cpu().numpy(), tensors), is_batch
