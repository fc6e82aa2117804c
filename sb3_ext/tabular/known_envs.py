"""Recognises envs that positively behave as their model says, and keeps them in step with the compiled loop."""

from contextlib import suppress
from dataclasses import fields
from functools import lru_cache
from numbers import Number
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv, TaxiEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecMonitor

from sb3_ext.common.grid_vec_env import GridVecEnv
from sb3_ext.tabular.loops import Dynamics, Finished, Playing
from sb3_ext.tabular.monitors import RecentMonitor, Tally, record
from tabular_envs import FiniteMDP, FiniteMDPEnv, GridEnv
from tabular_envs.sampling import start_table

#: Each known env, and the attribute that holds its state.
STATE_ATTRIBUTES = {FiniteMDPEnv: "state", GridEnv: "state", FrozenLakeEnv: "s", CliffWalkingEnv: "s", TaxiEnv: "s"}
_MONITORS = (Monitor, RecentMonitor)
_HARMLESS = (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, *_MONITORS)
_METHODS = ("step", "step_async", "step_wait", "reset", "action_mask", "action_masks", "observe", "_arrive")
_LIBRARIES = ("gymnasium", "stable_baselines3", "sb3_ext", "tabular_envs", "rl_zoo3")
_NO_LIMIT = 2**62


def _layers(env: gym.Env) -> list[Any]:
    return [env, *(_layers(env.env) if isinstance(env, gym.Wrapper) else [])]


@lru_cache(256)
def _is_a_users(function: Any) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0] not in _LIBRARIES


def _is_patched(layer: Any) -> bool:
    """On the object, or on its class."""
    methods = filter(None, [getattr(type(layer), name, None) for name in _METHODS])
    return not vars(layer).keys().isdisjoint(_METHODS) or any(map(_is_a_users, methods))


def _is_known(layers: list[Any]) -> bool:
    *outer, base = layers
    monitors = [layer for layer in outer if type(layer) in _MONITORS]
    limits = [type(layer) is wrappers.TimeLimit for layer in outer if type(layer) in (*_MONITORS, wrappers.TimeLimit)]
    return (
        type(base) in STATE_ATTRIBUTES
        and all(type(layer) in (*_HARMLESS, wrappers.TimeLimit) for layer in outer)
        and limits in ([], [False], [True], [False, True])  # At most one of each, with the monitor outside.
        and not any(map(_is_patched, layers))
        and not any(monitor.info_keywords or monitor.reset_keywords for monitor in monitors)
        and base.render_mode != "human"
    )


def has_time_limit(envs: Any) -> bool:
    base = envs.unwrapped
    return bool(
        base.vector.max_episode_steps if isinstance(base, GridVecEnv) else any(envs.env_is_wrapped(wrappers.TimeLimit))
    )


def same_model(first: FiniteMDP, second: FiniteMDP) -> bool:
    return first is second or all(
        np.array_equal(getattr(first, field.name), getattr(second, field.name))
        for field in fields(first)
        if field.compare
    )


def _snapshot(table: Any) -> Any:
    """Equal to `table` until that changes. Whatever might change unseen is replaced by what equals nothing."""
    if isinstance(table, dict):
        return {key: _snapshot(part) for key, part in table.items()}
    if isinstance(table, list):
        return list(map(_snapshot, table))
    return table if isinstance(table, tuple | bytes | Number) else object()


class ModelReader:
    """`FiniteMDP.from_env`, but a toy_text table is converted again only if it has changed."""

    def __init__(self) -> None:
        self._source: Any = None
        self._mdp: Any = None
        #: Whether the last env had a model of its own, which takes no time to read.
        self.is_live = False

    def __call__(self, base: Any) -> FiniteMDP:
        self.is_live = hasattr(base, "mdp")
        if self.is_live or (hasattr(base, "action_mask") and type(base) is not TaxiEnv):
            return FiniteMDP.from_env(base)
        others = ("initial_state_distrib", "desc", "locs", "fickle_passenger")
        source = [getattr(base, "P", None), *(np.asarray(getattr(base, name, 0)).tobytes() for name in others)]
        with suppress(ValueError):  # From an array in the table.
            if source == self._source:
                return self._mdp
        self._mdp, self._source = FiniteMDP.from_env(base), _snapshot(source)
        return self._mdp


def model_for_planning(envs: VecEnv, n_states: int, read: ModelReader) -> FiniteMDP:
    """The model that all the envs share. A wrapper that could change what it says is refused, not ignored."""
    while type(envs) is VecMonitor:
        envs = envs.venv
    if isinstance(envs, VecEnvWrapper):
        changers = [type(envs).__name__]
    elif isinstance(envs, DummyVecEnv):
        watchers = wrappers.TimeLimit, wrappers.RecordEpisodeStatistics, wrappers.RecordVideo, wrappers.HumanRendering
        outer = [layer for env in envs.envs for layer in _layers(env)[:-1]]
        changers = [type(layer).__name__ for layer in outer if not isinstance(layer, _HARMLESS + watchers)]
    else:
        kinds = gym.RewardWrapper, gym.ActionWrapper, gym.ObservationWrapper
        changers = [kind.__name__ for kind in kinds if any(envs.env_is_wrapped(kind))]
    mdp, *others = map(read, envs.get_attr("unwrapped"))
    if changers:
        raise ValueError(
            f"This env has no model: the wrapper {changers[0]} may change what the inner env's model says. "
            "Plan on the env without it, or use a learner."
        )
    for index, other in enumerate(others, 1):
        if not same_model(mdp, other):
            raise ValueError(f"A planner solves one model, but envs 0 and {index} have different ones. Pass one env.")
    if mdp.n_states != n_states:
        raise ValueError(f"The env's model has {mdp.n_states} states, but its observations number {n_states}")
    return mdp


class KnownEnvs:
    """The model of a `VecEnv` as it is now, and access to where its episodes stand."""

    def __init__(self, mdp: FiniteMDP, time_limit: int | None, rng: np.random.Generator) -> None:
        self.mdp, self._time_limit, self.rng = mdp, int(time_limit or _NO_LIMIT), rng

    def dynamics(self, generator: np.ndarray, starts: np.ndarray | None) -> Dynamics:
        """:param starts: equally likely states, in place of the model's own."""
        mdp = self.mdp
        noise = np.zeros(0) if mdp.reward_noise is None else mdp.reward_noise.ravel()
        outcomes = mdp.offsets, mdp.probabilities, mdp.next_states, mdp.rewards, mdp.terminations
        table: Any = start_table(mdp) if starts is None else (starts, np.arange(1, len(starts) + 1) / len(starts))
        return Dynamics._make([*outcomes, noise, *table, self._time_limit, generator])

    def read(self, playing: Playing) -> None:
        raise NotImplementedError

    def write(self, playing: Playing, finished: Finished, times: np.ndarray, n_steps: int) -> bool:
        """Put the envs where `n_steps` steps of each have left them. Returns whether they report episodes."""
        raise NotImplementedError


class _KnownGridVecEnv(KnownEnvs):
    def __init__(self, envs: GridVecEnv) -> None:
        super().__init__(envs.vector.mdp, envs.vector.max_episode_steps, envs.vector.np_random)
        self._arrays = envs.vector.states, envs.vector.elapsed, envs.returns

    def read(self, playing: Playing) -> None:
        playing.states[:], playing.lengths[:], playing.returns[:] = self._arrays

    def write(self, playing: Playing, finished: Finished, times: np.ndarray, n_steps: int) -> bool:
        for own, played in zip(self._arrays, playing, strict=False):
            own[:] = played
        return True


class _KnownDummyVecEnv(KnownEnvs):
    def __init__(self, stacks: list[list[Any]], mdp: FiniteMDP, time_limit: int | None) -> None:
        super().__init__(mdp, time_limit, stacks[0][-1].np_random)
        self._stacks = stacks

    def read(self, playing: Playing) -> None:
        for index, (*outer, base) in enumerate(self._stacks):
            playing.states[index] = getattr(base, STATE_ATTRIBUTES[type(base)])
            for layer in outer:
                if type(layer) in _MONITORS:
                    playing.lengths[index], playing.returns[index] = len(layer.rewards), sum(layer.rewards)
                elif type(layer) is wrappers.TimeLimit:
                    playing.lengths[index] = layer._elapsed_steps

    def write(self, playing: Playing, finished: Finished, times: np.ndarray, n_steps: int) -> bool:
        monitored, n_envs = False, len(self._stacks)
        for index, (*outer, base) in enumerate(self._stacks):
            state, length, total = (column.item(index) for column in playing[:3])
            setattr(base, STATE_ATTRIBUTES[type(base)], state)
            for layer in outer:
                if type(layer) in _MONITORS:
                    own = slice(None) if n_envs == 1 else finished.moments % n_envs == index
                    monitored, layer.rewards = True, Tally(length, total)
                    layer.total_steps += n_steps
                    record(layer, finished.returns[own], finished.lengths[own], times[own])
                elif type(layer) is wrappers.TimeLimit:
                    layer._elapsed_steps = length
        return monitored


def recognize(envs: VecEnv, read: ModelReader | None = None) -> KnownEnvs | None:
    """None unless every env and every wrapper is known, and all the envs have one model and one time limit."""
    if type(envs) not in (GridVecEnv, DummyVecEnv) or _is_patched(envs):
        return None
    if isinstance(envs, GridVecEnv):
        return _KnownGridVecEnv(envs) if _is_known([envs.vector.single_env]) and not _is_patched(envs.vector) else None
    stacks = list(map(_layers, vars(envs)["envs"]))
    if not all(map(_is_known, stacks)):
        return None
    limits = {
        next((one._max_episode_steps for one in stack if type(one) is wrappers.TimeLimit), None) for stack in stacks
    }
    try:
        first, *others = map(read or ModelReader(), (stack[-1] for stack in stacks))
    except ValueError:  # The env may still be able to step.
        return None
    if len(limits) > 1 or not all(same_model(first, other) for other in others):
        return None
    return _KnownDummyVecEnv(stacks, first, limits.pop())
