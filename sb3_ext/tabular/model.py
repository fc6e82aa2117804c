"""A `FiniteMDP` as planners see it: expected rewards, and the probabilities of going on."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from sb3_ext.ops.jit import compiled, inlined
from tabular_envs import FiniteMDP


class Rows(NamedTuple):
    """Sparse rows. Indices are unsigned, which spares the compiled loops a test for negative ones."""

    offsets: np.ndarray
    columns: np.ndarray
    weights: np.ndarray


@inlined
def row_product(rows: Rows, row: int, values: np.ndarray) -> float:
    total = 0.0
    for entry in range(rows.offsets[np.uint64(row)], rows.offsets[np.uint64(row + 1)]):
        total += rows.weights[entry] * values[rows.columns[entry]]
    return total


@compiled
def _back_up(rows: Rows, rewards: np.ndarray, gamma: float, values: np.ndarray) -> np.ndarray:
    backed_up = np.empty(len(rewards))
    for row in range(len(rewards)):
        backed_up[row] = rewards[row] + gamma * row_product(rows, row, values)
    return backed_up


@compiled
def best_of(q_table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The largest entry of each row, and its first place. NumPy is slow along so short an axis."""
    values, actions = np.empty(len(q_table)), np.empty(len(q_table), np.int64)
    for state in range(len(q_table)):
        best, chosen = q_table[state, 0], 0
        for action in range(1, q_table.shape[1]):
            chosen = action if q_table[state, action] > best else chosen
            best = max(best, q_table[state, action])
        values[state], actions[state] = best, chosen
    return values, actions


@compiled
def _summarize(rows: Rows, rewards: np.ndarray, terminations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    n_rows = len(rows.offsets) - 1
    expected, may_end = np.empty(n_rows), np.empty(n_rows, np.bool_)
    for row in range(n_rows):
        total, ends = 0.0, False
        for entry in range(rows.offsets[row], rows.offsets[row + 1]):
            total += rows.weights[entry] * rewards[entry]
            ends |= terminations[entry] & (rows.weights[entry] > 0)
        expected[row], may_end[row] = total, ends
    return expected, may_end


@compiled
def greedy_backup(
    rows: Rows, rewards: np.ndarray, legal: np.ndarray, gamma: float, values: np.ndarray, chosen: Rows
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The Q-table, each state's best legal value, and that action's reward.

    The best actions' rows are copied into `chosen` on the way, while they are in the cache.
    """
    n_actions, size, from_zero = len(rewards) // len(values), np.uint64(0), not values.any()
    q_table, best, best_rewards = np.empty(len(rewards)), np.full(len(values), -np.inf), np.zeros(len(values))
    for state in range(len(values)):
        best_value, best_row = -np.inf, -1
        for row in range(state * n_actions, (state + 1) * n_actions):
            place = np.uint64(row)
            q_table[place] = q_value = rewards[place] + (0.0 if from_zero else gamma * row_product(rows, row, values))
            better = legal[place] & (q_value > best_value)
            best_value, best_row = q_value if better else best_value, row if better else best_row
        if best_row >= 0:
            best[state], best_rewards[state] = best_value, rewards[best_row]
            for entry in range(rows.offsets[best_row], rows.offsets[best_row + 1]):
                chosen.columns[size], chosen.weights[size] = rows.columns[entry], rows.weights[entry]
                size += np.uint64(1)
        chosen.offsets[state + 1] = size
    return q_table.reshape(len(values), n_actions), best, best_rewards


@compiled
def select_rows(rows: Rows, chosen: np.ndarray) -> Rows:
    """The chosen rows side by side in memory, without their zeros. A negative choice gives an empty row."""
    size: Any = 0
    for row in chosen:
        size += np.int64(rows.offsets[row + 1] - rows.offsets[row]) if row >= 0 else 0
    offsets, columns, weights = np.zeros(len(chosen) + 1, np.uint64), np.empty(size, np.uint32), np.empty(size)
    size = 0
    for index, row in enumerate(chosen):
        if row >= 0:
            for entry in range(rows.offsets[row], rows.offsets[row + 1]):
                columns[size], weights[size] = rows.columns[entry], rows.weights[entry]
                size += rows.weights[entry] > 0
        offsets[index + 1] = size
    return Rows(offsets, columns[:size], weights[:size])


def as_matrix(rows: Rows, n_columns: int) -> sparse.csr_array:
    shape = len(rows.offsets) - 1, n_columns
    return sparse.csr_array((rows.weights, rows.columns.view(np.int32), rows.offsets.view(np.int64)), shape)


class Model:
    """Row s·A + a of `rows` holds the chances of going on to each state. The rest of 1 is termination."""

    def __init__(self, mdp: FiniteMDP, gamma: float) -> None:
        self.n_states, self.n_actions, self.gamma = mdp.n_states, mdp.n_actions, float(gamma)
        self.starts = mdp.initial_distribution > 0
        self.rows = Rows(mdp.offsets.view(np.uint64), mdp.next_states.view(np.uint32), mdp.probabilities)
        self.rewards, self.may_end = _summarize(self.rows, mdp.rewards, mdp.terminations)
        if self.may_end.any():
            self.rows = self.rows._replace(weights=mdp.probabilities * ~mdp.terminations)
        #: `[S·A]`. A planner may rule out more actions than the masks do.
        self.legal = np.ones(len(self.rewards), bool) if mdp.action_masks is None else mdp.action_masks.flatten()

    def by_state(self, by_row: np.ndarray) -> np.ndarray:
        return by_row.reshape(self.n_states, self.n_actions)

    def rows_of(self, policy: np.ndarray) -> np.ndarray:
        """The row of each state's action, or −1 where the action is negative."""
        return np.where(policy < 0, -1, np.arange(0, len(self.rewards), self.n_actions) + policy)

    def q_table(self, values: np.ndarray) -> np.ndarray:
        """r + γ·E[V(s′)] for every action, legal or not."""
        return self.by_state(_back_up(self.rows, self.rewards, self.gamma, values))

    def only_legal(self, q_table: np.ndarray) -> np.ndarray:
        return q_table if self.legal.all() else np.where(self.by_state(self.legal), q_table, -np.inf)

    def sweep(self, rows: Rows, rewards: np.ndarray, values: np.ndarray) -> np.ndarray:
        """One synchronous sweep of the policy whose rows and rewards these are."""
        return _back_up(rows, rewards, self.gamma, values)

    @cached_property
    def matrix(self) -> sparse.csr_array:
        return as_matrix(self.rows, self.n_states)

    @cached_property
    def incoming(self) -> Rows:
        """For each state, the rows that may lead to it."""
        transposed = self.matrix.T.tocsr()
        transposed.eliminate_zeros()
        return Rows(transposed.indptr.astype(np.uint64), transposed.indices.astype(np.uint32), transposed.data)
