"""Action masks, from sb3-contrib's `action_masks()` or Gymnasium's `info["action_mask"]`."""

from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

from tabular_envs import FiniteMDPEnv, GridEnv

METHOD, INFO_KEY = "action_masks", "action_mask"


def as_masks(masks: Any, n_rows: int, n_actions: int) -> np.ndarray:
    """`[n_rows, n_actions]` booleans with a legal action in every row."""
    array = np.array(masks, dtype=bool)
    if array.shape[-1:] != (n_actions,) or array.size != n_rows * n_actions:
        raise ValueError(f"Expected {n_rows} action mask(s) of length {n_actions}, but got the shape {array.shape}")
    array = array.reshape(n_rows, n_actions)
    if not array.any(1).all():
        raise ValueError(f"The action mask leaves no legal action (in row {array.any(1).argmin()} of {n_rows})")
    return array


class ReportFinalMask(gym.Wrapper):
    """Puts the mask in `info` at a time limit, because a `VecEnv` resets before anyone else can ask for it."""

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            info = {**info, INFO_KEY: np.array(self.env.get_wrapper_attr(METHOD)())}
        return observation, reward, terminated, truncated, info


def _reporting(env: gym.Env) -> gym.Env:
    """`env` with a `ReportFinalMask`, inside its `Monitor` if that can be, where users expect to find the monitor."""
    if isinstance(env, Monitor) and env.env.has_wrapper_attr(METHOD):
        env.env = _reporting(env.env)
        return env
    return env if isinstance(env, ReportFinalMask) else ReportFinalMask(env)


def _masks_nothing(envs: VecEnv) -> bool:
    """Our own envs always have the method, even if their model allows everything."""
    if isinstance(envs.unwrapped, SubprocVecEnv):
        return False
    owners = [getattr(method, "__self__", None) for method in envs.get_attr(METHOD)]
    return all(type(owner) in (FiniteMDPEnv, GridEnv) and owner.mdp.action_masks is None for owner in owners)  # type: ignore[union-attr]


class MaskTracker:
    """Follows the masks of a `VecEnv` that has been reset. `current` is None if it has none."""

    def __init__(self, env: VecEnv, n_actions: int, last_known: np.ndarray | None = None) -> None:
        self._env, self._base, self._n_actions = env, env.unwrapped, n_actions
        in_infos = INFO_KEY in self._base.reset_infos[0]
        self._has_method = env.has_attr(METHOD) and not _masks_nothing(env)
        if self._has_method and not in_infos and isinstance(self._base, DummyVecEnv):
            self._base.envs = list(map(_reporting, self._base.envs))
        self.current: np.ndarray | None = None
        if self._has_method or in_infos:
            # The infos of the last reset are out of date if learning is being resumed.
            resumed = last_known is not None and not self._has_method
            self.current = last_known if resumed else self._read(self._base.reset_infos)

    def _read(self, infos: Any) -> np.ndarray:
        masks = self._env.env_method(METHOD) if self._has_method else [info[INFO_KEY] for info in infos]
        return as_masks(masks, len(masks), self._n_actions)

    def advance(self, dones: np.ndarray, infos: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
        """Move on by one step. Returns the masks of the states that were really reached, and which of them are known.

        The unknown ones are time limits in another process, in an env that has only the method.
        """
        resets = self._base.reset_infos
        self.current = self._read(resets[index] if done else infos[index] for index, done in enumerate(dones))
        reached, known = self.current.copy(), np.ones(len(dones), bool)
        for index in dones.nonzero()[0]:
            reached[index] = True
            if infos[index].get("TimeLimit.truncated", False):
                known[index] = INFO_KEY in infos[index]
                if known[index]:
                    reached[index] = as_masks(infos[index][INFO_KEY], 1, self._n_actions)[0]
        return reached, known
