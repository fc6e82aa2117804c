"""The loops around a rule, compiled for each rule: one is fed by real envs, and one plays the envs' model itself."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from sb3_ext.ops.jit import inlined, internal
from sb3_ext.tabular.tables import Step, Tables, uniform
from tabular_envs.sampling import draw_outcome, draw_start

#: Stands for an action that is still to be chosen.
UNCHOSEN = -1
#: What a rule may take after the `Step`: the action that follows, or the chance with which the step's own was chosen.
EXTRAS = "next_action", "probability"
#: γ, ε, the learning rate, and the agent's age.
Now = tuple[float, float, float, int]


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


class Playing(NamedTuple):
    """Where each env's episode stands."""

    states: np.ndarray
    lengths: np.ndarray
    returns: np.ndarray
    actions: np.ndarray
    probabilities: np.ndarray  #: of the actions; kept only for a rule that takes them


class Finished(NamedTuple):
    """Episodes. Each ended at the `moment`-th step of the call, counting through the envs in turn."""

    moments: np.ndarray
    lengths: np.ndarray
    returns: np.ndarray


class Loops(NamedTuple):
    choose: Callable[..., None]
    learn: Callable[..., int]
    learn_from_envs: Callable[..., None]
    learn_from_model: Callable[..., tuple[int, int]]
    learn_from_usual_model: Callable[..., tuple[int, int]]


@internal
def _normal(generator: np.ndarray) -> float:
    return np.sqrt(-2 * np.log(1 - uniform(generator))) * np.cos(2 * np.pi * uniform(generator))


@lru_cache(64)
def _choosing(weighs: bool, act: Any, chance_of: Any, explores_starts: bool) -> tuple[Any, Any]:
    @internal
    def choose_one(tables: Tables, playing: Playing, env: int, mask: np.ndarray, epsilon: float, keeps: Any) -> None:
        """:param keeps: a rule may have counted on the next action, which is then taken."""
        state = np.uint32(playing.states[env])
        if explores_starts and playing.lengths[env] == 0:
            epsilon = 1.0
        if not keeps or playing.actions[env] == UNCHOSEN or not mask[playing.actions[env]]:
            playing.actions[env] = act(tables, state, mask, epsilon)
        if weighs:
            playing.probabilities[env] = chance_of(tables, state, mask, epsilon, playing.actions[env])

    @inlined
    def choose(tables: Tables, playing: Playing, masks: np.ndarray, epsilon: float) -> None:
        for env in range(len(masks)):
            choose_one(tables, playing, env, masks[env], epsilon, np.bool_(True))

    return choose_one, choose


@lru_cache(64)
def loops_for(rule: Any, extra: str | None, act: Any, chance_of: Any, explores_starts: bool) -> Loops:
    """:param extra: one of `EXTRAS`. A `next_action` is chosen before the update, and not after it."""
    looks_ahead, weighs = extra == "next_action", extra == "probability"
    choose_one, choose = _choosing(weighs, act, chance_of, explores_starts)

    @inlined
    def learn(
        tables: Tables,
        settings: tuple,
        now: Now,
        env: int,
        transition: tuple[int, int, float, int, bool, bool],
        mask: np.ndarray,
        next_mask: np.ndarray,
        next_action: Any,
        probability: float,
    ) -> int:
        """Returns the action that the env must take next, if the rule has counted on one."""
        (state, action, reward, next_state, terminated, truncated), (gamma, epsilon, rate, age) = transition, now
        # Unsigned indices spare every look-up a test for negative ones.
        places: Any = np.uint32(state), np.uint32(action), reward, np.uint32(next_state)
        step = Step(*places, terminated, truncated, mask, next_mask, gamma, epsilon, rate, env, age)  # type: ignore[call-arg]
        if looks_ahead:
            if next_action == UNCHOSEN:
                next_action = 0 if terminated else act(tables, step.next_state, next_mask, epsilon)
            rule(tables, step, np.uint32(next_action), *settings)
        elif weighs:
            rule(tables, step, probability, *settings)
        else:
            rule(tables, step, *settings)
        if terminated or truncated:
            tables.sizes[env] = 0
            return UNCHOSEN
        return next_action

    @inlined
    def learn_from_envs(
        tables: Tables,
        settings: tuple,
        now: Now,
        visits: np.ndarray,
        playing: Playing,
        steps: tuple[np.ndarray, ...],
        next_epsilon: float,
    ) -> None:
        """:param next_epsilon: unless negative, the envs go on from `reached`, and their next actions are chosen."""
        rewards, reached, terminated, cut, masks, next_masks = steps
        tables.latest[0] = -1
        for env in range(len(rewards)):
            state, reward, ends = playing.states[env], rewards[env], terminated[env]
            visits[state] += 1
            playing.lengths[env] += 1
            playing.returns[env] += reward
            transition = state, playing.actions[env], reward, reached[env], ends, cut[env] and not ends
            extras = np.int64(UNCHOSEN), playing.probabilities[env]
            playing.actions[env] = learn(tables, settings, now, env, transition, masks[env], next_masks[env], *extras)
        for env in range(len(rewards) if next_epsilon >= 0 else 0):
            playing.states[env] = reached[env]
            choose_one(tables, playing, env, next_masks[env], next_epsilon, np.bool_(looks_ahead))

    return Loops(
        choose, learn, learn_from_envs, *(_playing(choose_one, learn, looks_ahead, usual) for usual in (False, True))
    )


def _playing(choose_one: Any, learn: Any, looks_ahead: bool, usual: bool) -> Any:
    """:param usual: there is one env with four actions. Knowing that, the compiler makes a faster loop."""

    @inlined
    def learn_from_model(
        tables: Tables,
        settings: tuple,
        gamma: float,
        stages: np.ndarray,
        age: int,
        visits: np.ndarray,
        legal: np.ndarray,
        dynamics: Dynamics,
        playing: Playing,
        finished: Finished,
    ) -> tuple[int, int]:
        """Each row of `stages` is a number of steps of each env, with their ε and learning rate.

        Stops early if `finished` is full. Returns the numbers of steps, in all, and of episodes.
        """
        n_envs, n_actions, moment, n_finished = len(playing.states), legal.shape[1], 0, 0
        # The compiler then knows that none of these happens.
        if len(tables.latest) or (usual and (n_envs != 1 or n_actions != 4)) or tables.q.shape[1] != n_actions:
            return 0, 0
        if tables.target_policy.shape[1] != n_actions or tables.behavior_policy.shape[1] != n_actions:
            return 0, 0
        for stage in range(len(stages)):
            epsilon, rate = stages[stage, 1], stages[stage, 2]
            for _ in range(int(stages[stage, 0])):
                if n_finished + n_envs > len(finished.moments):
                    return moment, n_finished
                for env in range(n_envs):
                    choose_one(
                        tables, playing, env, legal[np.uint32(playing.states[env])], epsilon, np.bool_(looks_ahead)
                    )
                for env in range(n_envs):
                    state, action = playing.states[env], playing.actions[env]
                    row = np.uint64(state * n_actions + action)
                    first, stop = dynamics.offsets[row], dynamics.offsets[row + np.uint64(1)]
                    outcome = np.uint64(first)
                    if stop - first > 1:
                        drawn = uniform(dynamics.generator)
                        outcome = np.uint64(draw_outcome(dynamics.probabilities, first, stop, drawn))
                    reward, terminated = dynamics.rewards[outcome], dynamics.terminations[outcome]
                    reached = np.uint32(dynamics.next_states[outcome])
                    if reached >= len(legal):
                        raise ValueError("The env's model was changed to lead to a state that does not exist")
                    if len(dynamics.reward_noise):
                        reward += dynamics.reward_noise[row] * _normal(dynamics.generator)
                    visits[np.uint32(state)] += 1
                    playing.states[env] = reached
                    playing.lengths[env] += 1
                    playing.returns[env] += reward
                    truncated = not terminated and playing.lengths[env] >= dynamics.time_limit
                    if terminated or truncated:
                        finished.moments[n_finished], finished.lengths[n_finished] = moment + env, playing.lengths[env]
                        finished.returns[n_finished], n_finished = playing.returns[env], n_finished + 1
                        playing.lengths[env], playing.returns[env], drawn = 0, 0, uniform(dynamics.generator)
                        playing.states[env] = draw_start(dynamics.starts, dynamics.thresholds, drawn)
                    transition: Any = state, action, reward, np.int64(reached), terminated, truncated
                    now = gamma, epsilon, rate, age + moment
                    rest = legal[np.uint32(state)], legal[reached], np.int64(UNCHOSEN), playing.probabilities[env]
                    playing.actions[env] = learn(tables, settings, now, env, transition, *rest)
                moment += n_envs
        return moment, n_finished

    return learn_from_model
