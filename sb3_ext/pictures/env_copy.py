"""A private copy of an agent's env, wrappers and all, so that looking at the agent never disturbs its training."""

from collections.abc import Sequence
from copy import copy, deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    StackedObservations,
    VecEnvWrapper,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)

from sb3_ext.common.grid_vec_env import GridVecEnv
from sb3_ext.common.vector_env import GymVecEnv
from sb3_ext.pictures.worlds import World, world_of
from tabular_envs import FiniteMDPVectorEnv
from tabular_envs.rendering.board import DIRECTIONS

#: They change nothing that the agent sees, and are left out.
_WATCHERS = (
    *(Monitor, wrappers.RecordEpisodeStatistics, wrappers.RecordVideo, wrappers.HumanRendering),
    *(wrappers.RenderCollection, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker),
)


def _peeled(env: gym.Env) -> tuple[Any, list[gym.Wrapper]]:
    """The bare env, and its wrappers from the inside out."""
    layers: list[gym.Wrapper] = []
    while isinstance(env, gym.Wrapper):
        layers.insert(0, env)
        env = env.env
    return env, layers


def _first_env(envs: Any) -> gym.Env:
    """From another process only the bare env can be had: a wrapper that failed to pickle would end that process."""
    base = envs.unwrapped
    inner = base.vector.unwrapped if isinstance(base, GymVecEnv) else base
    if isinstance(inner, DummyVecEnv | SyncVectorEnv):
        return inner.envs[0]
    if isinstance(inner, FiniteMDPVectorEnv):
        return inner.single_env
    if inner is base or isinstance(inner, AsyncVectorEnv):
        return base.get_attr("unwrapped", 0)[0]
    if not getattr(spec := inner.spec, "entry_point", None):
        raise ValueError(f"A {type(inner).__name__} holds no single env to show. Pass one as env=.")
    return gym.make(
        spec.id, **{key: spec.kwargs[key] for key in spec.kwargs.keys() - {"num_envs", "vectorization_mode"}}
    )


def _has_vector_wrappers(envs: Any) -> bool:
    vector = envs.vector if isinstance(envs, GymVecEnv) else None
    return isinstance(vector.env if type(vector) is RecordEpisodeStatistics else vector, VectorWrapper)


def _copy_of_bare(env: Any) -> Any:
    # pygame's objects cannot be copied, and are made again. A world's model can be huge, and is only read.
    parts, shared = vars(env), ("_mdp", "arrays", "_grid", "P") if world_of(env) else ()
    memo = {id(part): None for part in parts.values() if type(part).__module__.startswith("pygame")}
    return deepcopy(env, memo | {id(parts[name]): parts[name] for name in shared if name in parts})


def _copy_of_wrapper(wrapper: gym.Wrapper, inner: gym.Env, memo: dict[int, Any]) -> gym.Env:
    memo[id(wrapper.env)] = inner
    try:
        return deepcopy(wrapper, dict(memo))
    except TypeError:  # It holds a file or a lock, as one that keeps a log does.
        if not isinstance(wrapper, gym.ObservationWrapper | gym.ActionWrapper):
            return inner
        (shallow := copy(wrapper)).env = inner
        return shallow


class _Redirected(gym.ActionWrapper):
    """Takes actions in another env's order, and gives masks in that order."""

    def __init__(self, world: World, names: Sequence[str], space: gym.Space) -> None:
        super().__init__(world.env)
        if space != gym.spaces.Discrete(len(names) or 1) or not set(names) <= set(world.actions):
            raise ValueError(f"Each of the agent's actions, {space}, must lead one of {world.actions}, not {names!r}")
        self.action_space, self.order = space, [world.actions.index(name) for name in names]

    def action(self, action: Any) -> int:
        return self.order[action]

    def action_masks(self) -> np.ndarray:
        env: Any = self.env
        return env.action_masks()[self.order] if hasattr(env, "action_masks") else np.ones(len(self.order), bool)


def _empty_stack(wrapper: VecFrameStack, size: int) -> StackedObservations:
    original = wrapper.stacked_obs
    parts = getattr(original, "sub_stacked_observations", {"": original})
    orders = {key: "first" if part.channels_first else "last" for key, part in parts.items()}
    return StackedObservations(size, original.n_stack, wrapper.venv.observation_space, orders.get("", orders))  # type: ignore[arg-type]


class EnvCopy:
    """`bare` is the env, and `wrapped` that within its Gymnasium wrappers. `world` is None if it cannot be drawn.

    :param env: an env or id to use in place of the agent's own.
    :param actions: the direction of each of the agent's actions.
    """

    def __init__(self, model: BaseAlgorithm, env: gym.Env | str | None, actions: Sequence[str] | None) -> None:
        given, envs = gym.make(env) if isinstance(env, str) else env, model.get_env()
        if given is not None:
            spec, native_limit = given.spec, None
        elif envs is None:
            raise ValueError("This model has no env. Give it one with set_env(), or with env= in load().")
        else:
            spec = (base := envs.unwrapped).get_attr("spec", 0)[0]
            native_limit = base.vector.max_episode_steps if isinstance(base, GridVecEnv) else None
        self.time_limit: int | None = native_limit or getattr(spec, "max_episode_steps", None)
        source, layers = _peeled(_first_env(envs) if given is None else given)
        self.wrapped = self.bare = _copy_of_bare(source)
        self.bare.render_mode, self.world = "rgb_array", world_of(self.bare)

        if actions is not None:
            if self.world is None:
                raise ValueError(f"actions= is for a gridworld, and the directions of {source} are not known")
            self.wrapped = _Redirected(self.world, actions, model.action_space)
            layers = [layer for layer in layers if not isinstance(layer, gym.ActionWrapper)]
        elif given is not None and envs is not None and self.world and set(self.world.actions) <= set(DIRECTIONS):
            home, own_layers = _peeled(_first_env(envs))
            self._follow_order_of(home, self.world)
            if not any(isinstance(layer, gym.ActionWrapper) for layer in layers):
                layers += [layer for layer in own_layers if isinstance(layer, gym.ActionWrapper)]
        memo = {id(source): self.bare}
        for layer in layers:
            if not isinstance(layer, _WATCHERS):
                self.wrapped = _copy_of_wrapper(layer, self.wrapped, memo)
                if isinstance(self.wrapped, wrappers.NormalizeObservation):
                    self.wrapped.update_running_mean = False
        self._layers = _peeled(self.wrapped)[1]
        self._vec_wrappers: list[VecEnvWrapper] = []
        while isinstance(envs, VecEnvWrapper):
            self._vec_wrappers.insert(0, envs)
            envs = envs.venv
        differs = envs is not None and self.wrapped.observation_space != envs.observation_space
        if given is None and (differs or _has_vector_wrappers(envs)):
            raise ValueError("The env's wrappers cannot be copied. Pass env= with the same wrappers as in training.")

    def _follow_order_of(self, home: gym.Env, world: World) -> None:
        if (known := world_of(home)) is None:
            raise ValueError(
                "The agent learned in another kind of env, so it is not known where its actions lead. Name their "
                'directions in order, such as actions=["left", "down", "right", "up"].'
            )
        if known.actions != world.actions:
            self.wrapped = _Redirected(world, known.actions, home.action_space)

    @property
    def is_plain(self) -> bool:
        """Whether the world's own observations, masks and rewards are what the agent gets."""
        unchanged = all(type(layer) is wrappers.TimeLimit for layer in self._layers)
        return unchanged and self.world is not None and type(self.bare) is self.world.ENV

    def action(self, chosen: Any) -> Any:
        """The bare env's action for one of the agent's."""
        for layer in reversed(self._layers):
            chosen = layer.action(chosen) if isinstance(layer, gym.ActionWrapper) else chosen
        return chosen

    def as_seen(self, batch: Any, size: int, stacks: dict[int, Any] | None = None) -> Any:
        """Observations of `wrapped` as the `VecEnv`'s wrappers pass them on.

        :param stacks: keeps stacked frames through one episode. Without it, the agent has stood still.
        """
        for index, outer in enumerate(self._vec_wrappers):
            if isinstance(outer, VecNormalize):
                batch = outer.normalize_obs(batch)
            elif isinstance(outer, VecTransposeImage):
                batch = outer.transpose_observations(batch)
            elif isinstance(outer, VecFrameStack):
                stack = _empty_stack(outer, size)
                for _ in range(stack.n_stack if stacks is None else 1):
                    stack = stack if stacks is None else stacks.setdefault(index, stack)
                    stacked = stack.update(batch, np.zeros(size, bool), [{}] * size)[0]
                batch = stacked
        return batch
