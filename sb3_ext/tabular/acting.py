"""How a learner draws its actions, and with what probability."""

from typing import Any, NamedTuple

import numpy as np

from sb3_ext.ops.jit import inlined
from sb3_ext.tabular.tables import Tables, chance, epsilon_greedy, epsilon_greedy_chance, uniform


@inlined
def by_q(tables: Tables, state: int, mask: np.ndarray, epsilon: float) -> int:
    return epsilon_greedy(tables.q[state], tables.q[state], mask, epsilon, tables.generator)


@inlined
def greedy_chance(tables: Tables, state: int, mask: np.ndarray, epsilon: float, action: int) -> float:
    return epsilon_greedy_chance(tables.q[state], tables.second_q[state], mask, epsilon, action)


@inlined
def by_both_tables(tables: Tables, state: int, mask: np.ndarray, epsilon: float) -> int:
    return epsilon_greedy(tables.q[state], tables.second_q[state], mask, epsilon, tables.generator)


@inlined
def chance_by_behavior(tables: Tables, state: int, mask: np.ndarray, epsilon: float, action: int) -> float:
    fixed = chance(tables.behavior_policy[state], mask, action)
    return fixed if epsilon == 0 else (1 - epsilon) * fixed + epsilon * mask[action] / mask.sum()


@inlined
def by_behavior(tables: Tables, state: int, mask: np.ndarray, epsilon: float) -> int:
    row, total = tables.behavior_policy[state], 0.0
    for action in range(len(row)):
        total += row[action] * mask[action]
    if total == 0 or (epsilon > 0 and uniform(tables.generator) < epsilon):
        return epsilon_greedy(row, row, mask, 1.0, tables.generator)
    drawn, below, chosen = uniform(tables.generator) * total, 0.0, 0
    for action in range(len(row) - 1):
        below += row[action] * mask[action]
        chosen += below <= drawn
    return chosen


class Acting(NamedTuple):
    draw: Any = by_q
    chance: Any = greedy_chance
    #: Whether an episode's first action is uniform.
    explores_starts: bool = False
