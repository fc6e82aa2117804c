"""Dynamic programming (Sutton and Barto, chapter 4).

Sweeps come first, and below γ = 1 their Bellman residual bounds the error. Where that cannot work (at γ = 1, or when
sweeps crawl) exact policy iteration takes over from their greedy policy.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from scipy import sparse

from sb3_ext.common.checks import check_choice, check_count, check_number
from sb3_ext.ops.jit import compiled
from sb3_ext.tabular.evaluation import can_reach, solve, solve_undiscounted, unbounded
from sb3_ext.tabular.model import Model, Rows, as_matrix, best_of, greedy_backup, row_product, select_rows
from sb3_ext.tabular.undiscounted import REST, Endings
from sb3_ext.tabular.wavefront import Wavefront
from tabular_envs import FiniteMDP

METHODS = ("auto", "synchronous")
#: Relative differences of values below this are rounding error.
ROUNDING = 8 * np.finfo(np.float64).eps


@dataclass
class Solution:
    """:param values: `[S]`.
    :param q_table: `[S, A]`.
    :param policy: `[S]` actions.
    :param history: the largest change of a value in each sweep or round.
    :param converged: false if a callback stopped the planner.
    """

    values: np.ndarray
    q_table: np.ndarray
    policy: np.ndarray
    history: list[float]
    converged: bool


#: Gets the solution so far after each sweep or round, and stops the planner by returning False.
Watcher = Callable[[Solution], bool | None]


@compiled
def _nearest_best(rows: Rows, q_table: np.ndarray, slack: float, distances: np.ndarray) -> np.ndarray:
    """Of the actions within `slack` of the best, the one that leads closest to the reward."""
    values, policy = best_of(q_table)
    n_actions = q_table.shape[1]
    for state in range(len(policy)):
        for action in range(n_actions):
            if action != policy[state] and q_table[state, action] >= values[state] - slack:
                held = row_product(rows, state * n_actions + policy[state], distances)
                if row_product(rows, state * n_actions + action, distances) < held:
                    policy[state] = action
    return policy


class _Stopped(Exception):
    pass


class _Planner:
    def __init__(self, mdp: FiniteMDP, gamma: float, tol: float, watch: Watcher | None) -> None:
        check_number("gamma", gamma, 0, 1)
        check_number("tol", tol, 0, above=True)
        self.model, self.tol, self.watch = Model(mdp, gamma), tol, watch
        self.endings = Endings(self.model) if gamma == 1 else None
        self.wavefront, self.typical_value = Wavefront.suited_to(self.model)
        self.values = np.zeros(mdp.n_states)
        self.final_q_table: np.ndarray | None = None
        self.history: list[float] = []
        #: A Bellman residual below this puts the values within `tol`, with room for rounding.
        self.threshold = 0.5 * tol * (1 - gamma or 1e-3)

    def run(self, sweep: Callable[[], bool]) -> Solution:
        """`sweep` says whether it got the residual below `threshold`."""
        try:
            if not sweep() or self.endings:
                self.iterate_policies()
        except _Stopped:
            return self.solution(converged=False)
        if self.model.gamma < 1 and (floor := self.noise() / 4 / (1 - self.model.gamma)) > self.tol:
            warnings.warn(
                f"tol={self.tol:g} is finer than float64 can promise here; the bound is {floor:.1g}", stacklevel=3
            )
        return self.solution(converged=True)

    def noise(self) -> float:
        return float(ROUNDING * np.abs(self.values).max())

    def report(self, change: float) -> None:
        self.history.append(float(change))
        if self.watch is not None and (answer := self.watch(self.solution(converged=False))) is not None and not answer:
            raise _Stopped

    def greedy(self, q_table: np.ndarray) -> np.ndarray:
        q_table = self.model.only_legal(q_table)
        if self.endings:
            return self.endings.proper_policy(q_table, 16 * self.noise())
        if self.wavefront:
            # Far from the reward, discounting leaves no difference between the actions. Head for it all the same.
            slack = max(self.threshold * (1 - self.model.gamma), self.noise())
            return _nearest_best(self.model.rows, q_table, slack, self.wavefront.distances)
        return best_of(q_table)[1]

    def solution(self, converged: bool) -> Solution:
        values = self.values.copy()
        q_table = self.model.q_table(values) if self.final_q_table is None else self.final_q_table
        policy = self.greedy(q_table)
        if self.endings:
            values[self.endings.doomed] = q_table[self.model.by_state(self.endings.risky)] = -np.inf
            policy = self.endings.real_actions(policy)
        return Solution(values, q_table, policy, self.history, converged)

    def improved(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The Q-table of the current values, its best values, and the actions that attain them."""
        q_table = self.model.only_legal(self.model.q_table(self.values))
        best, policy = best_of(q_table)
        if self.endings:
            rests = self.endings.doomed | (self.endings.can_rest & (best < 0))
            best[rests], policy[rests] = 0, REST
        return q_table, best, policy

    def follow(self, policy: np.ndarray) -> tuple[Rows, np.ndarray]:
        rows = self.model.rows_of(policy)
        return select_rows(self.model.rows, rows), np.where(rows < 0, 0, self.model.rewards[rows])

    def evaluate(self, policy: np.ndarray) -> np.ndarray:
        rows, rewards = self.follow(policy)
        return solve(as_matrix(rows, len(policy)), rewards, self.model.gamma)

    def sweep_outward(self) -> bool:
        assert self.wavefront is not None
        self.values[:] = self.typical_value
        if self.endings:
            self.values = self.evaluate(self.endings.proper_policy())
            self.values[self.endings.can_rest & (self.values < 0)] = 0
        sweeps = self.wavefront.sweeps(self.values, self.threshold)
        for change in islice(sweeps, 1000):
            if self.watch is not None:
                self.values = self.wavefront.current()
            self.report(change)
        finished = next(sweeps, None) is None
        self.values = self.wavefront.current()
        return finished

    def sweep_synchronously(self, evaluation_sweeps: int | None) -> bool:
        """Generalized policy iteration: a greedy backup, then that policy's further sweeps (None: while they pay)."""
        model, gamma = self.model, self.model.gamma
        # If nothing terminates, an error that all states share is known exactly, so only its spread counts.
        shifts = gamma < 1 and not model.may_end.any()

        def size(changes: np.ndarray) -> float:
            return float(np.ptp(changes) / 2 if shifts else np.abs(changes).max())

        def resting(values: np.ndarray) -> np.ndarray:
            if self.endings:
                values[self.endings.doomed | (self.endings.can_rest & (values < 0))] = 0
            return values

        n_entries = len(model.rows.columns)
        # Pages that are never written take no memory.
        chosen = Rows(np.zeros(model.n_states + 1, np.uint64), np.empty(n_entries, np.uint32), np.empty(n_entries))
        for _ in range(40 if evaluation_sweeps is None else min(10_000, 10**9 // (n_entries * evaluation_sweeps))):
            q_table, best, rewards = greedy_backup(model.rows, model.rewards, model.legal, gamma, self.values, chosen)
            changes, self.values = resting(best) - self.values, best
            if (residual := size(changes)) <= max(self.threshold, self.noise()):
                if shifts:
                    shift = gamma / (1 - gamma) * (changes.max() + changes.min()) / 2
                    self.values, self.final_q_table = self.values + shift, q_table + shift
                self.report(np.abs(changes).max())
                return True
            # A policy that is about to change again is not worth evaluating closely.
            enough = max(residual * min(0.1, 3 * residual / (size(best) or 1)), self.threshold / 2)
            for _ in range((evaluation_sweeps or 50) - 1):
                previous, self.values = self.values, resting(model.sweep(chosen, rewards, self.values))
                if evaluation_sweeps is None and size(self.values - previous) < enough:
                    break
            self.report(np.abs(changes).max())
        return False

    def iterate_policies(self) -> None:
        """Evaluate exactly, switch where an action is better by more than rounding, and repeat."""
        policy, states, total = self.greedy(self.model.q_table(self.values)), np.arange(self.model.n_states), -np.inf
        while True:
            previous, self.values = self.values, self.evaluate(policy)
            q_table, best, improved = self.improved()
            gains = best - np.where(policy == REST, 0, q_table[states, policy])
            improved = np.where(gains > max(self.noise(), 0 if self.endings else self.threshold), improved, policy)
            if self.endings:
                self.keep_proper(improved, policy, gains)
            self.report(np.abs(self.values - previous).max())
            # Rounding alone can keep tied actions changing places, but it cannot keep the total rising.
            if np.array_equal(improved, policy) or (gains.max() < 1e3 * self.noise() and self.values.sum() <= total):
                return
            policy, total = improved, max(total, self.values.sum())

    def keep_proper(self, improved: np.ndarray, policy: np.ndarray, gains: np.ndarray) -> None:
        """If improving a proper policy closes a loop, that loop gains on average, unless the gain was rounding."""
        chain = as_matrix(self.follow(improved)[0], len(policy))
        trapped = ~can_reach(chain, (improved == REST) | self.model.may_end[self.model.rows_of(improved)])
        if trapped.any():
            classes = sparse.csgraph.connected_components(chain, connection="strong")[1]
            origins, targets = chain.nonzero()
            looping = trapped & ~np.isin(classes, classes[origins[classes[origins] != classes[targets]]])
            if (gaining := looping & (gains > 1e5 * self.noise())).any():
                raise unbounded(int(gaining.argmax()), "a policy can go round for ever and gain reward")
            improved[looping] = policy[looping]
            self.keep_proper(improved, policy, gains)


def value_iteration(
    mdp: FiniteMDP, gamma: float = 0.99, tol: float = 1e-6, method: str = "auto", callback: Watcher | None = None
) -> Solution:
    """The optimal values, each within `tol`, and a greedy policy.

    :param method: `"synchronous"` is the textbook's sweep from zero; `"auto"` picks a faster order for the model.
    """
    check_choice("method", method, METHODS)
    planner = _Planner(mdp, gamma, tol, callback)
    if method == "auto" and planner.wavefront:
        return planner.run(planner.sweep_outward)
    return planner.run(lambda: planner.sweep_synchronously(None if method == "auto" else 1))


def policy_iteration(
    mdp: FiniteMDP,
    gamma: float = 0.99,
    tol: float = 1e-6,
    evaluation_sweeps: int | None = None,
    callback: Watcher | None = None,
) -> Solution:
    """The optimal values, each within `tol`, and a greedy policy.

    :param evaluation_sweeps: None evaluates each policy exactly; a number gives generalized policy iteration.
    """
    if evaluation_sweeps is not None:
        check_count("evaluation_sweeps", evaluation_sweeps)
    planner = _Planner(mdp, gamma, tol, callback)
    return planner.run(lambda: evaluation_sweeps is not None and planner.sweep_synchronously(evaluation_sweeps))


def as_probabilities(name: str, policy: Any, n_states: int, n_actions: int) -> np.ndarray:
    """`[S, A]` probabilities, from those or from `[S]` actions."""
    table = np.array(policy, np.float64)
    if table.shape == (n_states,):
        if not (known := np.isin(table, range(n_actions))).all():
            raise ValueError(
                f"{name} has the action {table[known.argmin()]:g} in state {known.argmin()}, which does not exist"
            )
        return (table[:, None] == np.arange(n_actions)).astype(np.float64)
    if table.shape != (n_states, n_actions):
        raise ValueError(
            f"{name} must be {n_states} actions or {n_states}×{n_actions} probabilities, not {table.shape}"
        )
    if not (right := (table >= 0).all(1) & (np.abs(table.sum(1) - 1) < 1e-5)).all():
        raise ValueError(
            f"{name} is {table[right.argmin()]} in state {right.argmin()}: not probabilities that sum to 1"
        )
    return table / table.sum(1, keepdims=True)


def policy_evaluation(mdp: FiniteMDP, policy: Any, gamma: float = 0.99, sweeps: int | None = None) -> np.ndarray:
    """The `[S]` values of a policy given as `[S]` actions or `[S, A]` probabilities.

    :param sweeps: None gives the exact values; a number, the values after that many synchronous sweeps from zero.
    """
    check_number("gamma", gamma, 0, 1)
    model, probabilities = Model(mdp, gamma), as_probabilities("policy", policy, mdp.n_states, mdp.n_actions)
    states, actions = probabilities.nonzero()
    choices = sparse.csr_array(
        (probabilities[states, actions], (states, states * mdp.n_actions + actions)), model.matrix.shape[::-1]
    )
    chain, rewards = choices @ model.matrix, choices @ model.rewards
    chain.eliminate_zeros()
    if sweeps is not None:
        check_count("sweeps", sweeps, 0)
        values = np.zeros(mdp.n_states)
        for _ in range(sweeps):
            values = rewards + gamma * (chain @ values)
        return values
    if gamma == 1:
        return solve_undiscounted(chain, rewards, choices @ model.may_end > 0, model.starts)
    return solve(chain, rewards, gamma)
