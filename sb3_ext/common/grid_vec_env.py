"""The gridworlds' vector env, as an SB3 `VecEnv`."""

import time
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from tabular_envs import FiniteMDP, FiniteMDPEnv, FiniteMDPVectorEnv


class GridVecEnv(VecEnv):
    """`n_envs` copies of a grid, stepped in one compiled loop. It reports episodes as `Monitor` does.

    :param env: a `Grid/...` id, or a `FiniteMDP`.
    :param arguments: as for `gym.make`, such as `observation` or `max_episode_steps`.
    """

    def __init__(self, env: str | FiniteMDP, n_envs: int = 1, seed: int | None = None, **arguments: Any) -> None:
        if isinstance(env, FiniteMDP):
            vector: Any = FiniteMDPVectorEnv(FiniteMDPEnv(env), n_envs, autoreset_mode="Disabled", **arguments)
        elif env.startswith(("Grid/", "tabular_envs:Grid/")):
            vector = gym.make_vec(env, n_envs, autoreset_mode="Disabled", **arguments)
        else:
            raise ValueError(f"GridVecEnv takes a Grid/... id or a FiniteMDP, not {env!r}")
        self.vector: FiniteMDPVectorEnv = vector
        #: The return so far of each env's episode.
        self.returns = np.zeros(n_envs)
        self._began = time.time()
        super().__init__(n_envs, vector.single_observation_space, vector.single_action_space)
        self.metadata = vector.metadata
        if seed is not None:
            self.seed(seed)

    def _infos(self, info: dict[str, Any], envs: Any) -> list[dict[str, Any]]:
        return (
            [{"action_mask": mask} for mask in info["action_mask"][envs]] if info else [{} for _ in self.returns[envs]]
        )

    def reset(self) -> np.ndarray:
        observations, info = self.vector.reset(seed=self._seeds[0])
        for index, options in enumerate(self._options):
            if options:
                observations, info = self.vector.reset(
                    options=options | {"reset_mask": np.arange(self.num_envs) == index}
                )
        self.returns[:], self.reset_infos = 0, self._infos(info, slice(None))
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, terminated, truncated, info = self.vector.step(self._actions)
        self.returns += rewards
        dones, infos = terminated | truncated, self._infos(info, slice(None))
        if len(ended := dones.nonzero()[0]):
            seconds = round(time.time() - self._began, 6)
            for index in ended.tolist():
                episode = {"r": round(self.returns.item(index), 6), "l": self.vector.elapsed.item(index), "t": seconds}
                final = {"terminal_observation": observations[index], "TimeLimit.truncated": not terminated[index]}
                infos[index] |= final | {"episode": episode}
            self.returns[ended] = 0
            observations, info = self.vector.reset(options={"reset_mask": dones})
            for index, reset_info in zip(ended, self._infos(info, ended), strict=True):
                self.reset_infos[index] = reset_info
        return observations, rewards.astype(np.float32), dones, infos

    def close(self) -> None:
        self.vector.close()

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self.vector.render() if self.render_mode == "rgb_array" else [None] * self.num_envs

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        """The copies share everything but their `state`."""
        if attr_name == "state":
            return self.vector.states[list(self._get_indices(indices))].tolist()
        owner = self.vector if attr_name == "spec" else self.vector.single_env
        return [getattr(owner, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        if attr_name == "state":
            self.vector.states[list(self._get_indices(indices))] = self.vector.single_env.checked_state(value)
        else:
            setattr(self.vector.single_env, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        chosen, env = list(self._get_indices(indices)), self.vector.single_env
        if method_name == "action_masks":
            return list(self.vector.action_masks()[chosen])
        if method_name in ("step", "reset"):
            raise ValueError(f"The copies in a GridVecEnv cannot {method_name} one at a time")
        results = []
        for index in chosen:
            env.state = max(self.vector.states.item(index), 0)
            results.append(getattr(env, method_name)(*args, **kwargs))
        return results

    def env_is_wrapped(self, wrapper_class: type[gym.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]
