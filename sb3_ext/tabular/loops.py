"""The two loops around `rules.advance`: one fed by real envs, and one that plays the envs' model itself."""

from typing import NamedTuple

import numpy as np

from sb3_ext.ops.jit import inlined
from sb3_ext.tabular.rules import Q_LEARNING, Settings, Tables, advance, choose, uniform
from tabular_envs.sampling import draw_outcome, draw_start


class Dynamics(NamedTuple):
    """The arrays of a `FiniteMDP`. `reward_noise` is empty if there is none."""

    offsets: np.ndarray
    probabilities: np.ndarray
    next_states: np.ndarray
    rewards: np.ndarray
    terminations: np.ndarray
    reward_noise: np.ndarray
    starts: np.ndarray
    thresholds: np.ndarray
    time_limit: int
    generator: np.ndarray


class Episodes(NamedTuple):
    """For each env, or for each finished episode: the state or the env's index, and the length and return so far."""

    places: np.ndarray
    lengths: np.ndarray
    returns: np.ndarray


class Schedules(NamedTuple):
    """ε and the learning rate, each constant for `stride` timesteps at a time, from timestep `origin` on."""

    epsilons: np.ndarray
    rates: np.ndarray
    origin: int
    stride: int


@inlined
def _stage(schedules: Schedules, clock: int) -> int:
    return min((clock - schedules.origin) // schedules.stride, len(schedules.rates) - 1)


@inlined
def choose_all(settings: Settings, tables: Tables, states: np.ndarray, epsilon: float, actions: np.ndarray) -> None:
    for env in range(len(states)):
        actions[env] = choose(settings, tables, states[env], epsilon)


@inlined
def learn_from_envs(
    settings: Settings,
    tables: Tables,
    schedules: Schedules,
    clock: int,
    states: np.ndarray,
    actions: np.ndarray,
    rewards: np.ndarray,
    reached: np.ndarray,
    terminated: np.ndarray,
    dones: np.ndarray,
    next_states: np.ndarray,
) -> int:
    """One step of each env, taken at timestep `clock`. Renews `states` and `actions`.

    Returns the index of an env whose state is out of range, before learning anything, or else −1.
    """
    for env in range(len(states)):
        if min(reached[env], next_states[env]) < 0 or max(reached[env], next_states[env]) >= len(tables.visits):
            return env
    stage = _stage(schedules, clock)
    for env in range(len(states)):
        step = (
            states[env],
            actions[env],
            np.float64(rewards[env]),
            reached[env],
            terminated[env],
            dones[env],
            next_states[env],
        )
        actions[env] = advance(settings, tables, env, *step, schedules.epsilons[stage], schedules.rates[stage], clock)
        states[env] = next_states[env]
    return -1


@inlined
def _normal(generator: np.ndarray) -> float:
    return np.sqrt(-2 * np.log(1 - uniform(generator))) * np.cos(2 * np.pi * uniform(generator))


@inlined
def _play(
    settings: Settings,
    tables: Tables,
    schedules: Schedules,
    clock: int,
    dynamics: Dynamics,
    playing: Episodes,
    actions: np.ndarray,
    finished: Episodes,
    max_steps: int,
) -> tuple[int, int]:
    n_envs, n_actions, n_finished = len(actions), tables.legal.shape[1], 0
    epsilon, rate, stage_end = 0.0, 0.0, clock
    for step in range(max_steps):
        if n_finished + n_envs > len(finished.places):
            return step, n_finished
        if clock >= stage_end:
            stage = _stage(schedules, clock)
            epsilon, rate = schedules.epsilons[stage], schedules.rates[stage]
            stage_end = schedules.origin + (stage + 1) * schedules.stride
        for env in range(n_envs):
            state, action = playing.places[env], actions[env]
            row = np.uint64(state * n_actions + action)
            first, stop = dynamics.offsets[row], dynamics.offsets[row + np.uint64(1)]
            outcome = np.uint64(first)
            if stop - first > 1:
                outcome = np.uint64(draw_outcome(dynamics.probabilities, first, stop, uniform(dynamics.generator)))
            reward, terminated = dynamics.rewards[outcome], dynamics.terminations[outcome]
            reached = int(dynamics.next_states[outcome]) + 0  # Widened to 64 bits.
            if len(dynamics.reward_noise):
                reward += dynamics.reward_noise[row] * _normal(dynamics.generator)
            playing.lengths[env] += 1
            playing.returns[env] += reward
            done, next_state = terminated or playing.lengths[env] >= dynamics.time_limit, reached
            if done:
                finished.places[n_finished], finished.lengths[n_finished] = env, playing.lengths[env]
                finished.returns[n_finished], playing.lengths[env], playing.returns[env] = playing.returns[env], 0, 0
                n_finished += 1
                next_state = draw_start(dynamics.starts, dynamics.thresholds, uniform(dynamics.generator))
            actions[env] = advance(
                settings,
                tables,
                env,
                state,
                action,
                reward,
                reached,
                terminated,
                done,
                next_state,
                epsilon,
                rate,
                clock,
            )
            playing.places[env] = next_state
        clock += n_envs
    return max_steps, n_finished


@inlined
def learn_from_model(
    settings: Settings,
    tables: Tables,
    schedules: Schedules,
    clock: int,
    dynamics: Dynamics,
    playing: Episodes,
    actions: np.ndarray,
    finished: Episodes,
    max_steps: int,
) -> tuple[int, int]:
    """Up to `max_steps` steps of each env, or until `finished` is full. Returns the numbers of steps and episodes.

    Each call below is the same loop, which the compiler then simplifies for the constants that it can see.
    """
    run = schedules, clock, dynamics, playing, actions, finished, max_steps
    if settings.rule == Q_LEARNING and settings.trace_lambda == 0:
        plain = Settings(Q_LEARNING, settings.gamma, 0.0, False, True, True)
        if len(actions) == 1 and tables.legal.shape[1] == 4:
            return _play(plain, tables, *run)
        return _play(plain, tables, *run)
    return _play(settings, tables, *run)
