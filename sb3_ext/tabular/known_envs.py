"""Recognises envs that positively behave as their model says, and keeps them in step with the compiled loop."""

import time
from dataclasses import fields
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv, TaxiEnv
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecMonitor

from sb3_ext.common.grid_vec_env import GridVecEnv
from sb3_ext.tabular.loops import Dynamics, Episodes
from tabular_envs import FiniteMDP, FiniteMDPEnv, GridEnv
from tabular_envs.sampling import start_table

#: Each known env, and the attribute that holds its state.
_STATE_ATTRIBUTES = {FiniteMDPEnv: "state", GridEnv: "state", FrozenLakeEnv: "s", CliffWalkingEnv: "s", TaxiEnv: "s"}
_HARMLESS = (wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, Monitor)
#: By name, since importing RL Zoo puts its own class in the place of Gymnasium's.
_TIME_LIMITS = {("gymnasium.wrappers.common", "TimeLimit"), ("rl_zoo3.gym_patches", "PatchedTimeLimit")}
_NO_LIMIT = 2**62


def _layers(env: gym.Env) -> list[Any]:
    return [env, *(_layers(env.env) if isinstance(env, gym.Wrapper) else [])]


def _is_time_limit(layer: Any) -> bool:
    return (type(layer).__module__, type(layer).__name__) in _TIME_LIMITS


def _is_patched(layer: Any) -> bool:
    return not vars(layer).keys().isdisjoint(("step", "step_wait", "reset", "action_mask", "action_masks", "observe"))


def _is_known(layers: list[Any]) -> bool:
    *outer, base = layers
    monitors = [layer for layer in outer if type(layer) is Monitor]
    limits = [_is_time_limit(layer) for layer in outer if type(layer) is Monitor or _is_time_limit(layer)]
    return (
        type(base) in _STATE_ATTRIBUTES
        and all(type(layer) in _HARMLESS or _is_time_limit(layer) for layer in outer)
        and limits in ([], [False], [True], [False, True])  # At most one of each, with the monitor outside.
        and not any(map(_is_patched, layers))
        and not any(monitor.info_keywords or monitor.reset_keywords for monitor in monitors)
        and not getattr(base, "fickle_passenger", False)
        and base.render_mode != "human"
    )


def _same(first: FiniteMDP, second: FiniteMDP) -> bool:
    return all(np.array_equal(getattr(first, field.name), getattr(second, field.name)) for field in fields(first))


def model_for_planning(envs: VecEnv, n_states: int) -> FiniteMDP:
    """The first env's model. A wrapper that could change what the model says is refused, not ignored."""
    while type(envs) is VecMonitor:
        envs = envs.venv
    if isinstance(envs, VecEnvWrapper):
        changers = [type(envs).__name__]
    elif isinstance(envs, DummyVecEnv):
        watchers = (*_HARMLESS, wrappers.RecordEpisodeStatistics, wrappers.RecordVideo, wrappers.HumanRendering)
        outer = [layer for layer in _layers(envs.envs[0])[:-1] if not _is_time_limit(layer)]
        changers = [type(layer).__name__ for layer in outer if not isinstance(layer, watchers)]
    else:
        kinds = gym.RewardWrapper, gym.ActionWrapper, gym.ObservationWrapper
        changers = [kind.__name__ for kind in kinds if envs.env_is_wrapped(kind, 0)[0]]
    mdp = FiniteMDP.from_env(envs.get_attr("unwrapped", 0)[0])
    if changers:
        raise ValueError(
            f"This env has no model: the wrapper {changers[0]} may change what the inner env's model says. "
            "Plan on the env without it, or use a learner."
        )
    if mdp.n_states != n_states:
        raise ValueError(f"The env's model has {mdp.n_states} states, but its observations number {n_states}")
    return mdp


class KnownEnvs:
    """The model of a `VecEnv`, and access to where its episodes stand."""

    def __init__(self, mdp: FiniteMDP, time_limit: int | None, rng: np.random.Generator) -> None:
        self.mdp = mdp
        noise = np.zeros(0) if mdp.reward_noise is None else mdp.reward_noise.ravel()
        outcomes = mdp.offsets, mdp.probabilities, mdp.next_states, mdp.rewards, mdp.terminations
        generator = rng.integers(2**63, size=1, dtype=np.uint64)
        self.dynamics = Dynamics(*outcomes, noise, *start_table(mdp), time_limit or _NO_LIMIT, generator)

    def read(self) -> Episodes:
        raise NotImplementedError

    def write(self, playing: Episodes, finished: Episodes, n_steps: int) -> bool:
        """Put the envs where `n_steps` steps have left them. Returns whether they report episodes."""
        raise NotImplementedError


class _KnownGridVecEnv(KnownEnvs):
    def __init__(self, envs: GridVecEnv) -> None:
        super().__init__(envs.vector.mdp, envs.vector.max_episode_steps, envs.vector.np_random)
        self._envs = envs

    def read(self) -> Episodes:
        return Episodes(self._envs.vector.states, self._envs.vector.elapsed, self._envs.returns)

    def write(self, playing: Episodes, finished: Episodes, n_steps: int) -> bool:
        return True  # The loop worked on the env's own arrays.


class _KnownDummyVecEnv(KnownEnvs):
    def __init__(self, stacks: list[list[Any]], mdp: FiniteMDP, time_limit: int | None) -> None:
        super().__init__(mdp, time_limit, stacks[0][-1].np_random)
        self._stacks = stacks

    def read(self) -> Episodes:
        n_envs = len(self._stacks)
        playing = Episodes(np.zeros(n_envs, np.int64), np.zeros(n_envs, np.int64), np.zeros(n_envs))
        for index, (*outer, base) in enumerate(self._stacks):
            playing.places[index] = getattr(base, _STATE_ATTRIBUTES[type(base)])
            for layer in outer:
                if type(layer) is Monitor:
                    playing.lengths[index], playing.returns[index] = len(layer.rewards), sum(layer.rewards)
                elif _is_time_limit(layer):
                    playing.lengths[index] = layer._elapsed_steps
        return playing

    def write(self, playing: Episodes, finished: Episodes, n_steps: int) -> bool:
        monitored = False
        for index, (*outer, base) in enumerate(self._stacks):
            state, length, total = (column[index].item() for column in playing)
            setattr(base, _STATE_ATTRIBUTES[type(base)], state)
            for layer in outer:
                if type(layer) is Monitor:
                    monitored = True
                    # Monitor reads only the sum and the count of an unfinished episode's rewards.
                    layer.rewards[:] = [total, *[0.0] * (length - 1)][:length]
                    layer.total_steps += n_steps
                    own = finished.places == index
                    _record(layer, finished.returns[own].tolist(), finished.lengths[own].tolist())
                elif _is_time_limit(layer):
                    layer._elapsed_steps = length
        return monitored


def _record(monitor: Monitor, returns: list[float], lengths: list[int]) -> None:
    now = time.time() - monitor.t_start
    monitor.episode_returns += returns
    monitor.episode_lengths += lengths
    monitor.episode_times += [now] * len(returns)
    if (writer := monitor.results_writer) is not None:
        writer.logger.writerows(
            {"r": round(r, 6), "l": n, "t": round(now, 6)} for r, n in zip(returns, lengths, strict=True)
        )
        writer.file_handler.flush()


def recognize(envs: VecEnv) -> KnownEnvs | None:
    """None unless every env and every wrapper is known, and all the envs have one model and one time limit."""
    if type(envs) is GridVecEnv and not _is_patched(envs) and _is_known([envs.vector.single_env]):
        return _KnownGridVecEnv(envs)
    if type(envs) is not DummyVecEnv or _is_patched(envs):
        return None
    stacks = list(map(_layers, envs.envs))
    if not all(map(_is_known, stacks)):
        return None
    limits = {next((one._max_episode_steps for one in stack if _is_time_limit(one)), None) for stack in stacks}
    first, *others = map(FiniteMDP.from_env, envs.envs)
    if len(limits) > 1 or not all(_same(first, other) for other in others):
        return None
    return _KnownDummyVecEnv(stacks, first, limits.pop())
