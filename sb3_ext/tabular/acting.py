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
    row, drawn, total, count = tables.behavior_policy[state], uniform(tables.generator), 0.0, 0
    for action in range(len(row)):
        total, count = total + (row[action] if mask[action] else 0.0), count + mask[action]
    scale, even = (1 - epsilon) / total if total > 0 else 0.0, (epsilon if total > 0 else 1.0) / count
    chosen, below = 0, 0.0
    for action in range(len(row)):
        probability = scale * row[action] + even if mask[action] else 0.0
        chosen, below = action if (probability > 0) & (drawn >= below) else chosen, below + probability
    return chosen


class Acting(NamedTuple):
    draw: Any = by_q
    chance: Any = greedy_chance
    #: Whether an episode's first action is uniform.
    explores_starts: bool = False
