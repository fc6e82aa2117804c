"""The rules that learn from whole returns (Sutton and Barto, chapter 5)."""

import math

import numpy as np

from sb3_ext.ops.jit import internal
from sb3_ext.tabular.rules import importance_ratio
from sb3_ext.tabular.tables import (
    COUNT_BASED,
    Flat,
    Step,
    Tables,
    best_value,
    epsilon_greedy_chance,
    expected_value,
    note,
)
from sb3_ext.tabular.windows import forget, store

#: No rule keeps more steps of an episode than this.
MAX_STORED_STEPS = 100_000
#: Products of importance ratios stop here, well short of overflow.
MAX_RATIO = 1e100


def horizon(gamma: float) -> int:
    """After this many steps, the rest of an episode adds next to nothing to a return, and is left to the table."""
    steps = math.log(1e-6) / math.log(max(gamma, 0.5)) if gamma < 1 else math.inf
    return int(min(max(steps, 500), MAX_STORED_STEPS // 2))


@internal
def _n_due(step: Step, size: int, horizon: int) -> int:
    """All of an episode at its end; before that, in batches, the steps that lie `horizon` back."""
    if step.terminated or step.truncated:
        return size
    return size - horizon if size >= 2 * horizon else 0


@internal
def _average_in(
    tables: Tables, values: Flat, weights: Flat, place: int, target: float, weight: float, rate: float
) -> None:
    """A weighted running mean or, at a fixed rate, a step toward the target."""
    weights[place] += weight
    if weight > 0 and values[place] != -np.inf:
        old, size = values[place], weight / weights[place] if rate < 0 else min(rate * weight, 1.0)
        values[place] = old + size * (target - old)
        note(tables, place, old, target, size, values[place])


@internal
def _control(tables: Tables, step: Step, n_due: int, first_visit: bool, off_policy: bool) -> None:
    q, counts, size = tables.q.flat, tables.counts.flat, tables.sizes[step.env]
    places, rewards, behavior = tables.places[step.env], tables.numbers[step.env, 0], tables.numbers[step.env, 1]
    epsilon, to_come, ratio = 0.0 if off_policy else step.epsilon, tables.occurrences, 1.0
    total = 0.0 if step.terminated else expected_value(tables.q[step.next_state], step.next_mask, epsilon)
    # By default later episodes count for more, since earlier ones were played by worse policies.
    recency = float(max(step.age - size, 1)) ** 3 if step.learning_rate == COUNT_BASED else 1.0
    for index in range(n_due):
        to_come[places[index]] += 1
    for index in range(size - 1, -1, -1):
        place, total = places[index], rewards[index] + step.gamma * total
        if index < n_due:
            to_come[place] -= 1
            if to_come[place] == 0 or not first_visit:
                _average_in(tables, q, counts, place, total, ratio * recency, step.learning_rate)
        if off_policy and ratio > 0:
            state, action = divmod(place, len(step.mask))
            greedy = epsilon_greedy_chance(tables.q[state], tables.q[state], tables.masks[step.env, index], 0.0, action)
            if step.learning_rate != COUNT_BASED:
                ratio = min(ratio * greedy / behavior[index], MAX_RATIO)
            elif greedy == 0:
                total = best_value(tables.q[state], tables.masks[step.env, index])
    forget(tables, step.env, n_due)


@internal
def on_policy_control(tables: Tables, step: Step, _first_visit: bool, _horizon: int) -> None:
    n_due = _n_due(step, store(tables, step, 1.0), _horizon)
    if n_due:
        _control(tables, step, n_due, _first_visit, np.bool_(False))  # type: ignore[arg-type]


@internal
def off_policy_control(tables: Tables, step: Step, probability: float, _first_visit: bool, _horizon: int) -> None:
    """Weighted importance sampling for the greedy policy. A long episode is cut, as at a time limit.

    That never gets past an untried action that looks greedy. So by default a return runs up to the next exploring
    action, and takes the rest from the table (Watkins 1989), which needs no weights.
    """
    size = store(tables, step, probability)
    if _n_due(step, size, _horizon):
        _control(tables, step, size, _first_visit, np.bool_(True))  # type: ignore[arg-type]


@internal
def prediction(
    tables: Tables, step: Step, probability: float, first_visit: bool, _weighted: bool, _horizon: int
) -> None:
    size = store(tables, step, importance_ratio(tables, step, probability))
    n_due = _n_due(step, size, _horizon)
    if not n_due:
        return
    q, counts, to_come, n_actions = tables.q.flat, tables.counts.flat, tables.occurrences, len(step.mask)
    places, rewards, ratios = tables.places[step.env], tables.numbers[step.env, 0], tables.numbers[step.env, 1]
    for index in range(n_due):
        to_come[places[index]] += 1
        to_come[len(q) + places[index] // n_actions] += 1
    total, ratio = 0.0 if step.terminated else tables.values[step.next_state], 1.0
    for index in range(size - 1, -1, -1):
        place, total = places[index], rewards[index] + step.gamma * total
        state, later_ratio, ratio = place // n_actions, ratio, min(ratio * ratios[index], MAX_RATIO)
        if index < n_due:
            to_come[place] -= 1
            to_come[len(q) + state] -= 1
            if to_come[place] == 0 or not first_visit:
                target, weight = (total, later_ratio) if _weighted else (later_ratio * total, 1.0)
                _average_in(tables, q, counts, place, target, weight, step.learning_rate)
            if to_come[len(q) + state] == 0 or not first_visit:
                target, weight = (total, ratio) if _weighted else (ratio * total, 1.0)
                _average_in(tables, tables.values, tables.value_counts, state, target, weight, step.learning_rate)
    forget(tables, step.env, n_due)
