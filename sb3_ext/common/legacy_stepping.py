"""Stepping a `VecEnv`."""

from copy import deepcopy
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv


def step_envs(envs: VecEnv, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
    """`envs.step(actions)`.

    A plain `DummyVecEnv` spends longer on deep copies than a small env does on its step, so its envs, with all their
    wrappers, are stepped here. Each info is a new dict, but its values are the env's own.
    """
    if type(envs) is not DummyVecEnv or envs.keys != [None] or "step" in vars(envs) or "step_wait" in vars(envs):
        return envs.step(actions)
    observations, infos = envs.buf_obs[None], []  # type: ignore[index]
    for index, env in enumerate(envs.envs):
        observation, envs.buf_rews[index], terminated, truncated, info = env.step(actions[index])
        infos.append(info := {**info, "TimeLimit.truncated": truncated and not terminated})
        envs.buf_dones[index] = terminated or truncated
        if terminated or truncated:
            info["terminal_observation"] = deepcopy(observation)
            observation, envs.reset_infos[index] = env.reset()
        observations[index] = observation
    return observations.copy(), envs.buf_rews.copy(), envs.buf_dones.copy(), infos
