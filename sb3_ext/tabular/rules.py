"""The rules that learn from one step, with or without traces (Sutton and Barto, chapters 6 and 12).

A rule takes the `Tables` and a `Step`, then perhaps `next_action` or `probability`, and then any of the agent's
attributes, by name.
"""

import math

import numpy as np

from sb3_ext.ops.jit import internal
from sb3_ext.tabular.tables import (
    COUNT_BASED,
    Step,
    Tables,
    best_action,
    best_value,
    chance,
    expected_value,
    move_along_traces,
    move_entry,
    move_toward,
    place_of,
    uniform,
)


@internal
def sarsa(tables: Tables, step: Step, next_action: int) -> None:
    following = 0.0 if step.terminated else tables.q[step.next_state, next_action]
    move_toward(tables, step, step.reward + step.gamma * following)


@internal
def expected_sarsa(tables: Tables, step: Step) -> None:
    following = 0.0 if step.terminated else expected_value(tables.q[step.next_state], step.next_mask, step.epsilon)
    move_toward(tables, step, step.reward + step.gamma * following)


@internal
def q_learning(tables: Tables, step: Step) -> None:
    following = 0.0 if step.terminated else best_value(tables.q[step.next_state], step.next_mask)
    move_toward(tables, step, step.reward + step.gamma * following)


@internal
def double_q_learning(tables: Tables, step: Step) -> None:
    q, counts, other = tables.q, tables.counts, tables.second_q
    if uniform(tables.generator) < 0.5:
        q, counts, other = tables.second_q, tables.second_counts, tables.q
    following = 0.0
    if not step.terminated:
        following = other[step.next_state, best_action(q[step.next_state], step.next_mask, tables.generator)]
    target, rate = step.reward + step.gamma * following, step.learning_rate
    if rate == COUNT_BASED:  # Noise makes double estimates too low, and the usual sizes are slow to lift them again.
        rate = 1 / math.sqrt(counts[step.state, step.action] + 1)
    move_entry(tables, q.flat, counts.flat, place_of(step), target, rate)


@internal
def _move_q_along_traces(tables: Tables, step: Step, following: float, trace_lambda: float, accumulating: bool) -> None:
    q, counts, target = tables.q.flat, tables.counts.flat, step.reward + step.gamma * following
    place, decay = np.int64(place_of(step)), step.gamma * trace_lambda
    move_along_traces(tables, q, counts, place, step, target, decay, accumulating, 1.0)


@internal
def sarsa_lambda(tables: Tables, step: Step, next_action: int, trace_lambda: float, accumulating_traces: bool) -> None:
    following = 0.0 if step.terminated else tables.q[step.next_state, next_action]
    _move_q_along_traces(tables, step, following, trace_lambda, accumulating_traces)


@internal
def watkins_q_lambda(tables: Tables, step: Step, trace_lambda: float, accumulating_traces: bool) -> None:
    following = 0.0 if step.terminated else best_value(tables.q[step.next_state], step.next_mask)
    if tables.q[step.state, step.action] < best_value(tables.q[step.state], step.mask):
        tables.sizes[step.env] = 0  # What follows an exploring action says nothing of the greedy policy.
    _move_q_along_traces(tables, step, following, trace_lambda, accumulating_traces)


@internal
def importance_ratio(tables: Tables, step: Step, probability: float) -> float:
    return chance(tables.target_policy[step.state], step.mask, step.action) / probability


@internal
def td_lambda(tables: Tables, step: Step, probability: float, trace_lambda: float, accumulating_traces: bool) -> None:
    target = step.reward + step.gamma * (0.0 if step.terminated else tables.values[step.next_state])
    move_toward(tables, step, target)
    values, counts, decay = tables.values, tables.value_counts, step.gamma * trace_lambda
    ratio = importance_ratio(tables, step, probability)
    move_along_traces(tables, values, counts, np.int64(step.state), step, target, decay, accumulating_traces, ratio)
