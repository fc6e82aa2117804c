"""Batches of observations, which are arrays or dicts of arrays, and single actions."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.policies import BaseModel

from sb3_ext.common.checks import is_finite
from sb3_ext.networks.network import Observations, apply, select

__all__ = ["Action", "apply", "as_batch", "join", "select"]


def join(observations: Sequence[Any], function: Callable[[Any], np.ndarray] = np.array) -> Observations:
    """Stack single observations or, with `np.concatenate`, join batches."""
    if isinstance(observations[0], dict):
        return {key: function([observation[key] for observation in observations]) for key in observations[0]}
    return function(observations)


class Action(np.ndarray):
    """One Discrete action: an array, as SB3's users expect, that also serves as a key, as toy_text's envs need."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self.item())

    def __repr__(self) -> str:
        return repr(np.asarray(self))

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)


def as_batch(policy: BaseModel, observation: Any) -> tuple[Observations, bool]:
    """What a user passed to `predict` as a batch, and whether it was one already."""
    shape, array = policy.observation_space.shape, None
    if isinstance(observation, np.ndarray | np.integer | int):
        array = np.asarray(observation)
    elif isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
        raise ValueError(
            "Pass the observation alone, not reset()'s (observation, info): you are mixing Gym API with SB3's"
        )
    if array is not None and array.shape == shape:
        batch, is_batch = array[None], False
    elif array is not None and array.shape[1:] == shape:
        batch, is_batch = array, True
    else:  # SB3 transposes images, takes lists and dicts, and explains a wrong shape.
        tensors, is_batch = policy.obs_to_tensor(observation)
        batch = apply(lambda part: part.cpu().numpy(), tensors)
    if not is_finite(batch):
        raise ValueError(f"The observation holds NaN or infinite values: {observation}")
    return batch, is_batch
