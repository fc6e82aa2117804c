"""Every tabular update rule, once (Sutton and Barto, chapters 5, 6 and 12). Both loops call `advance`."""

import math
from typing import NamedTuple

import numpy as np

from sb3_ext.ops.jit import inlined

SARSA, EXPECTED_SARSA, Q_LEARNING, DOUBLE_Q_LEARNING, MONTE_CARLO, MC_PREDICTION, TD_PREDICTION = range(7)
#: A trace is dropped once it has decayed to this.
SMALLEST_TRACE = 1e-9
#: Stands for the count-based rate where a rate is passed.
COUNT_BASED = -1.0


class Settings(NamedTuple):
    rule: int
    gamma: float
    trace_lambda: float = 0.0
    accumulating: bool = False
    first_visit: bool = True
    weighted: bool = True


class Tables(NamedTuple):
    estimates: np.ndarray  #: [K, S, A], Q
    estimate_weights: np.ndarray  #: [K, S, A], how much data each has had
    state_values: np.ndarray  #: [S], V; for prediction only, like the next three
    state_weights: np.ndarray
    probabilities: np.ndarray  #: [S, A], the target policy
    behavior: np.ndarray
    legal: np.ndarray  #: [S, A]
    visits: np.ndarray  #: [S]
    memory_places: np.ndarray  #: [envs, capacity], the flat indices of an episode's steps, or of live traces
    memory_numbers: np.ndarray  #: their rewards, or the traces
    memory_sizes: np.ndarray  #: [envs]
    occurrences: np.ndarray  #: [S·A + S], all 0 between calls; for finding first visits
    generator: np.ndarray  #: [1], the state of the agent's random numbers


@inlined
def uniform(generator: np.ndarray) -> float:
    """SplitMix64 (Steele et al. 2014). NumPy's generators cost a function call a draw, even from compiled code."""
    generator[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = generator[0]
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@inlined
def _value(tables: Tables, estimator: int, state: int, action: int) -> float:
    """Q by one estimator or, for −1, by the sum of the first two. A masked action is worth −∞."""
    value = tables.estimates[np.uint64(max(estimator, 0)), np.uint64(state), np.uint64(action)]
    if estimator < 0:
        value += tables.estimates[1, np.uint64(state), np.uint64(action)]
    return value if tables.legal[np.uint64(state), np.uint64(action)] else -np.inf


@inlined
def _best_value(tables: Tables, estimator: int, state: int) -> float:
    best = -np.inf
    for action in range(tables.legal.shape[1]):
        value = _value(tables, estimator, state, action)
        best = value if value > best else best
    return best


@inlined
def _any_above(tables: Tables, estimator: int, state: int, floor: float) -> int:
    """One of the actions worth at least `floor`, each equally often."""
    count = chosen = 0
    for action in range(tables.legal.shape[1]):
        qualifies = _value(tables, estimator, state, action) >= floor
        count, chosen = count + qualifies, action if qualifies else chosen
    if count > 1:
        skip, chosen = int(uniform(tables.generator) * count), 0
        for action in range(tables.legal.shape[1] - 1):
            skip -= _value(tables, estimator, state, action) >= floor
            chosen += skip >= 0
    return chosen


@inlined
def _epsilon_greedy(tables: Tables, estimator: int, state: int, epsilon: float) -> tuple[int, float]:
    """An action, with ties broken at random, and the best value."""
    best, runner_up, action = -np.inf, -np.inf, 0
    for other in range(tables.legal.shape[1]):
        value = _value(tables, estimator, state, other)
        runner_up = max(runner_up, value if value < best else best)
        best, action = value if value > best else best, other if value > best else action
    if uniform(tables.generator) < epsilon:
        return _any_above(tables, estimator, state, -1.7e308), best
    return _any_above(tables, estimator, state, best) if runner_up == best else action, best


@inlined
def _chance(tables: Tables, policy: np.ndarray, state: int, action: int) -> float:
    """A fixed policy's probability once masked actions are taken out; uniform if that leaves nothing."""
    total, count = 0.0, 0
    for other in range(policy.shape[1]):
        total, count = total + policy[state, other] * tables.legal[state, other], count + tables.legal[state, other]
    return tables.legal[state, action] * (policy[state, action] / total if total > 0 else 1 / count)


@inlined
def choose(settings: Settings, tables: Tables, state: int, epsilon: float) -> int:
    """ε-greedy with ties broken at random or, in prediction, by the behaviour policy."""
    if settings.rule >= MC_PREDICTION:
        left, chosen = uniform(tables.generator), 0
        for action in range(tables.legal.shape[1]):
            chance = _chance(tables, tables.behavior, state, action)
            chosen, left = action if chance > 0 and left >= 0 else chosen, left - chance
        return chosen
    estimator = -1 if settings.rule == DOUBLE_Q_LEARNING else 0
    return _epsilon_greedy(tables, estimator, state, epsilon)[0]


@inlined
def _expected_value(tables: Tables, state: int, epsilon: float) -> float:
    """E[Q(s,·)] under the ε-greedy policy."""
    total, count = 0.0, 0
    for action in range(tables.legal.shape[1]):
        total += tables.estimates[0, state, action] * tables.legal[state, action]
        count += tables.legal[state, action]
    return epsilon * total / count + (1 - epsilon) * _best_value(tables, 0, state)


@inlined
def _ratio(tables: Tables, state: int, action: int) -> float:
    return _chance(tables, tables.probabilities, state, action) / _chance(tables, tables.behavior, state, action)


@inlined
def _step_size(rate: float, count: float) -> float:
    """The count-based size starts at 1 and falls as count^−0.75, slowly enough to forget early targets."""
    if rate != COUNT_BASED:
        return rate
    root = math.sqrt(np.float32(10) / np.float32(count + 9))  # Single precision halves the wait for the roots.
    return np.float64(root * math.sqrt(root))


@inlined
def _move_toward(tables: Tables, estimator: int, state: int, action: int, target: float, rate: float) -> None:
    place = np.uint64(estimator), np.uint64(state), np.uint64(action)
    tables.estimate_weights[place] += 1
    tables.estimates[place] += _step_size(rate, tables.estimate_weights[place]) * (target - tables.estimates[place])


@inlined
def _move_along_traces(
    settings: Settings,
    tables: Tables,
    env: int,
    values: np.ndarray,
    counts: np.ndarray,
    place: int,
    target: float,
    ratio: float,
    rate: float,
) -> None:
    """z ← ρ·(γλz + 1 at `place`), then values += α·δ·z. Replacing traces first clear z at `place`."""
    error, size, own = target - values[place], 0, 1.0
    places, traces = tables.memory_places[env], tables.memory_numbers[env]
    for entry in range(tables.memory_sizes[env]):
        decayed = settings.gamma * settings.trace_lambda * traces[entry]
        if places[entry] == place:
            own += decayed * settings.accumulating
        elif ratio * decayed > SMALLEST_TRACE:
            places[size], traces[size] = places[entry], ratio * decayed
            size += 1
    places[size], traces[size], tables.memory_sizes[env] = place, ratio * own, size + 1
    counts[place] += 1
    for entry in range(size + 1):
        values[places[entry]] += _step_size(rate, counts[places[entry]]) * error * traces[entry]


@inlined
def _average_in(values: np.ndarray, weights: np.ndarray, place: int, target: float, weight: float, rate: float) -> None:
    """A weighted running mean or, at a fixed rate, a step toward the target."""
    weights[place] += weight
    if weight > 0:
        step_size = weight / weights[place] if rate == COUNT_BASED else min(rate * weight, 1.0)
        values[place] += step_size * (target - values[place])


@inlined
def _learn_episode(settings: Settings, tables: Tables, env: int, tail: float, rate: float, clock: int) -> None:
    """Monte Carlo: go back over the stored steps. `tail` is the estimated return after the last of them."""
    n_actions, n_steps = tables.legal.shape[1], tables.memory_sizes[env]
    q_values, q_weights = tables.estimates.reshape(-1), tables.estimate_weights.reshape(-1)
    places, occurrences = tables.memory_places[env], tables.occurrences
    predicts = settings.rule == MC_PREDICTION
    for place in places[:n_steps]:
        occurrences[place] += 1
        occurrences[len(q_values) + place // n_actions] += predicts
    # In control, later episodes count for more, since earlier ones were played by worse policies.
    recency = 1.0 if predicts or rate != COUNT_BASED else float(max(clock - n_steps, 1)) ** 3
    total, ratio = tail, 1.0
    for step in range(n_steps - 1, -1, -1):
        place = places[step]
        total = tables.memory_numbers[env, step] + settings.gamma * total
        occurrences[place] -= 1
        if occurrences[place] == 0 or not settings.first_visit:
            target, weight = (total, ratio * recency) if settings.weighted else (ratio * total, 1.0)
            _average_in(q_values, q_weights, place, target, weight, rate)
        if predicts:
            state = place // n_actions
            ratio *= _ratio(tables, state, place % n_actions)
            occurrences[len(q_values) + state] -= 1
            if occurrences[len(q_values) + state] == 0 or not settings.first_visit:
                target, weight = (total, ratio) if settings.weighted else (ratio * total, 1.0)
                _average_in(tables.state_values, tables.state_weights, state, target, weight, rate)
    tables.memory_sizes[env] = 0


@inlined
def advance(
    settings: Settings,
    tables: Tables,
    env: int,
    state: int,
    action: int,
    reward: float,
    reached: int,
    terminated: bool,
    done: bool,
    next_state: int,
    epsilon: float,
    rate: float,
    clock: int,
) -> int:
    """Learn from one step, and choose the action for `next_state`, which after `done` begins a new episode."""
    rule, place, next_action = settings.rule, state * tables.legal.shape[1] + action, -1
    tables.visits[np.uint64(state)] += 1
    estimator = int(rule == DOUBLE_Q_LEARNING and uniform(tables.generator) < 0.5)
    if rule in (MONTE_CARLO, MC_PREDICTION):
        size = tables.memory_sizes[env]
        tables.memory_places[env, size], tables.memory_numbers[env, size] = place, reward
        tables.memory_sizes[env] = size + 1
        if not done and size + 1 < tables.memory_places.shape[1]:
            return choose(settings, tables, next_state, epsilon)

    if terminated:
        following = 0.0
    elif rule == Q_LEARNING:
        next_action, following = _epsilon_greedy(tables, 0, reached, epsilon)
        if reached == state:  # The update is about to change this very row.
            next_action = -1
    elif rule == SARSA:
        next_action = choose(settings, tables, reached, epsilon)
        following = _value(tables, 0, reached, next_action)
    elif rule == DOUBLE_Q_LEARNING:
        best = _any_above(tables, estimator, reached, _best_value(tables, estimator, reached))
        following = _value(tables, 1 - estimator, reached, best)
    elif rule in (EXPECTED_SARSA, MONTE_CARLO):
        following = _expected_value(tables, reached, epsilon)
    else:
        following = tables.state_values[reached]
    target = reward + settings.gamma * following

    if rule in (MONTE_CARLO, MC_PREDICTION):
        _learn_episode(settings, tables, env, following, rate, clock)
    elif rule == TD_PREDICTION:
        _move_toward(tables, 0, state, action, target, rate)
        ratio = _ratio(tables, state, action)
        _move_along_traces(settings, tables, env, tables.state_values, tables.state_weights, state, target, ratio, rate)
    elif settings.trace_lambda > 0:
        if rule == Q_LEARNING and _value(tables, 0, state, action) < _best_value(tables, 0, state):
            # Watkins's cut: what follows an exploring action says nothing of the greedy policy.
            tables.memory_sizes[env] = 0
        q_values, counts = tables.estimates.reshape(-1), tables.estimate_weights.reshape(-1)
        _move_along_traces(settings, tables, env, q_values, counts, place, target, 1.0, rate)
    else:
        _move_toward(tables, estimator, state, action, target, rate)

    if done:
        tables.memory_sizes[env] = 0
    return choose(settings, tables, next_state, epsilon) if done or next_action < 0 else next_action
