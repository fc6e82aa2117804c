"""The rules that learn from a window of stored steps: n-step methods (Sutton and Barto, chapter 7), and Retrace."""

import numpy as np

from sb3_ext.ops.jit import internal
from sb3_ext.ops.returns import retraced_value, trace_coefficient
from sb3_ext.tabular.rules import importance_ratio
from sb3_ext.tabular.tables import (
    COUNT_BASED,
    Step,
    Tables,
    epsilon_greedy_chance,
    expected_value,
    move_entry,
    place_of,
    step_size,
)


@internal
def store(tables: Tables, step: Step, number: float) -> int:
    """Keep a step, with a ratio or a probability. Returns how many are kept."""
    size = np.uint32(tables.sizes[step.env])
    tables.places[step.env, size] = place_of(step)
    tables.numbers[step.env, 0, size], tables.numbers[step.env, 1, size] = step.reward, number
    for action in range(tables.masks.shape[2]):
        tables.masks[step.env, size, action] = step.mask[action]
    tables.sizes[step.env] = size + 1
    return tables.sizes[step.env]


@internal
def forget(tables: Tables, env: int, count: int) -> None:
    """Drop the oldest steps."""
    places, numbers, masks = tables.places[env], tables.numbers[env], tables.masks[env]
    tables.sizes[env] -= count
    for index in range(tables.sizes[env]):
        later = np.uint32(index + count)
        places[index], numbers[0, index], numbers[1, index] = places[later], numbers[0, later], numbers[1, later]
        for action in range(masks.shape[1]):
            masks[index, action] = masks[later, action]


@internal
def _n_due(step: Step, size: int, n_steps: int) -> int:
    """How many of the oldest steps have all that they will get of their n."""
    return size if step.terminated or step.truncated else int(size >= n_steps)


@internal
def _move_due(tables: Tables, step: Step, n_due: int, largest_default: float) -> None:
    """Oldest first, toward the targets that have been written over those steps' rewards."""
    q, counts = tables.q.flat, tables.counts.flat
    for index in range(n_due):
        place, target = tables.places[step.env, index], tables.numbers[step.env, 0, index]
        if q[place] != -np.inf:  # The action may have become illegal since.
            rate = step.learning_rate
            if rate == COUNT_BASED and largest_default < 1:
                rate = min(step_size(rate, counts[place] + 1), largest_default)
            move_entry(tables, q, counts, place, target, rate)


@internal
def _n_step_control(tables: Tables, step: Step, following: float, n_steps: int) -> None:
    """G = Σ_{k<n} γ^k r_k + γ^n·following."""
    size, rewards = store(tables, step, 1.0), tables.numbers[step.env, 0]
    n_due = _n_due(step, size, n_steps)
    if n_due:
        for index in range(size - 1, -1, -1):
            following = rewards[index] + step.gamma * following
            rewards[index] = following if index < n_due else rewards[index]
        _move_due(tables, step, n_due, 1.0)
        forget(tables, step.env, n_due)


@internal
def n_step_sarsa(tables: Tables, step: Step, next_action: int, n_steps: int) -> None:
    _n_step_control(tables, step, 0.0 if step.terminated else tables.q[step.next_state, next_action], n_steps)


@internal
def n_step_expected_sarsa(tables: Tables, step: Step, n_steps: int) -> None:
    following = 0.0 if step.terminated else expected_value(tables.q[step.next_state], step.next_mask, step.epsilon)
    _n_step_control(tables, step, following, n_steps)


@internal
def n_step_td(tables: Tables, step: Step, probability: float, n_steps: int) -> None:
    """G_t = ρ_t(r_t + γG_{t+1}) + (1 − ρ_t)V(s_t), the book's equation 7.13. Q(s,a) moves toward r_t + γG_{t+1}."""
    size, n_actions = store(tables, step, importance_ratio(tables, step, probability)), np.uint32(len(step.mask))
    places, rewards, ratios = tables.places[step.env], tables.numbers[step.env, 0], tables.numbers[step.env, 1]
    n_due = _n_due(step, size, n_steps)
    if n_due:
        following = 0.0 if step.terminated else tables.values[step.next_state]
        for index in range(size - 1, -1, -1):
            target, ratio = rewards[index] + step.gamma * following, ratios[index]
            following = target
            if ratio != 1:
                following = ratio * target + (1 - ratio) * tables.values[places[index] // n_actions]
            if index < n_due:
                rewards[index], ratios[index] = target, following
        _move_due(tables, step, n_due, 1.0)
        for index in range(n_due):
            state = places[index] // n_actions
            move_entry(tables, tables.values, tables.value_counts, state, ratios[index], step.learning_rate)
        forget(tables, step.env, n_due)


@internal
def retrace(
    tables: Tables, step: Step, probability: float, n_steps: int, _trace: int, retrace_lambda: float, _target: float
) -> None:
    """Y_t = r_t + γ[E_π Q(s_{t+1},·) + c_{t+1}(Y_{t+1} − Q(s_{t+1},a_{t+1}))], the last step without the c term."""
    size, epsilon = store(tables, step, probability), step.epsilon if _target < 0 else _target
    places, rewards, behavior = tables.places[step.env], tables.numbers[step.env, 0], tables.numbers[step.env, 1]
    n_due = _n_due(step, size, n_steps)
    if n_due:
        following = 0.0 if step.terminated else expected_value(tables.q[step.next_state], step.next_mask, epsilon)
        for index in range(size - 1, -1, -1):
            target = rewards[index] + step.gamma * following
            rewards[index] = target if index < n_due else rewards[index]
            if index > 0:
                state, action = divmod(places[index], np.uint32(len(step.mask)))
                row, mask = tables.q[state], tables.masks[step.env, index]
                chance = epsilon_greedy_chance(row, row, mask, epsilon, action)
                trace = trace_coefficient(_trace, chance, behavior[index], retrace_lambda)
                following = retraced_value(expected_value(row, mask, epsilon), trace, target, row[action])
        # A target sums the errors of n entries, so the usual first steps would make those grow.
        _move_due(tables, step, n_due, 1 / n_steps)
        forget(tables, step.env, n_due)
