"""The gridworlds' vector env, as an SB3 `VecEnv`."""

from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from sb3_ext.common.vector_env import GymVecEnv, is_vector_env
from tabular_envs import FiniteMDP, FiniteMDPEnv, FiniteMDPVectorEnv


class GridVecEnv(GymVecEnv):
    """`n_envs` copies of a grid, stepped in one compiled loop. It reports episodes as `Monitor` does.

    :param env: a `Grid/...` id, a `FiniteMDP`, or what `gym.make_vec` gives for a grid.
    :param arguments: as for `gym.make`, such as `observation` or `max_episode_steps`.
    """

    def __init__(
        self, env: str | FiniteMDP | FiniteMDPVectorEnv, n_envs: int = 1, seed: int | None = None, **arguments: Any
    ) -> None:
        if isinstance(env, FiniteMDPVectorEnv):
            vector: Any = env
        elif isinstance(env, FiniteMDP):
            vector = FiniteMDPVectorEnv(FiniteMDPEnv(env), n_envs, autoreset_mode="Disabled", **arguments)
        elif env.startswith(("Grid/", "tabular_envs:Grid/")):
            vector = gym.make_vec(env, n_envs, autoreset_mode="Disabled", **arguments)
        else:
            raise ValueError(f"GridVecEnv takes a Grid/... id or a FiniteMDP, not {env!r}")
        super().__init__(vector)
        if seed is not None:
            self.seed(seed)

    def _reset_vector(self) -> tuple[Any, dict[str, Any]]:
        results = self.vector.reset(seed=self._seeds[0])
        for index, options in enumerate(self._options):
            if options:
                results = self.vector.reset(options=options | {"reset_mask": np.arange(self.num_envs) == index})
        return results

    def step_wait(self) -> Any:
        self.lengths[:] = self.vector.elapsed  # A tabular agent's compiled loop may have moved the envs on.
        return super().step_wait()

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


def as_vec_env(env: Any) -> Any:
    """A `FiniteMDP` or a `VectorEnv` in a form that SB3 takes; anything else as it is."""
    if is_vector_env(env):
        return GridVecEnv(env) if type(env) is FiniteMDPVectorEnv else GymVecEnv(env)
    return FiniteMDPEnv(env) if isinstance(env, FiniteMDP) else env
