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
    left, chosen = uniform(tables.generator), 0
    for action in range(len(mask)):
        probability = chance_by_behavior(tables, state, mask, epsilon, action)
        chosen, left = action if probability > 0 and left >= 0 else chosen, left - probability
    return chosen


class Acting(NamedTuple):
    draw: Any = by_q
    chance: Any = greedy_chance
    #: Whether an episode's first action is uniform.
    explores_starts: bool = False
