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

from sb3_ext.common import interrupts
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
#: Sweeps that have not converged by now are crawling.
MAX_SWEEPS = 10_000


@dataclass
class Solution:
    """:param values: `[S]`.
    :param q_table: `[S, A]`, −∞ where an action is illegal.
    :param policy: `[S]` actions.
    :param history: the largest change of a value in each sweep or round.
    :param converged: false if a callback or `max_iterations` stopped the planner.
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
    """:param literal: sweep just as the textbook does, since the values after the last sweep are what is asked for."""

    def __init__(
        self,
        mdp: FiniteMDP,
        gamma: float,
        tol: float,
        watch: Watcher | None,
        max_iterations: int | None,
        initial_values: Any,
        literal: bool = False,
    ) -> None:
        check_number("gamma", gamma, 0, 1)
        check_number("tol", tol, 0, above=True)
        if max_iterations is not None:
            check_count("max_iterations", max_iterations)
        self.model, self.tol, self.watch, self.max_iterations = Model(mdp, gamma), tol, watch, max_iterations
        self.masks, self.literal, self.resumed = mdp.action_masks, literal, initial_values is not None
        self.endings = Endings(self.model) if gamma == 1 and not literal else None
        self.wavefront, self.typical_value = Wavefront.suited_to(self.model)
        self.values = np.zeros(mdp.n_states)
        if self.resumed:
            given = np.asarray(initial_values, np.float64)
            if given.shape != self.values.shape or not (given < np.inf).all():
                raise ValueError(f"initial_values must be {mdp.n_states} numbers, not {given}")
            self.values = np.where(given == -np.inf, 0, given)
        self.final_q_table: np.ndarray | None = None
        self.history: list[float] = []
        #: A Bellman residual below this puts the values within `tol`, with room for rounding.
        self.threshold = 0.5 * tol * (1 - gamma or 1e-3)

    def run(self, sweep: Callable[[], bool]) -> Solution:
        """`sweep` says whether it got the residual below `threshold`."""
        undiscounted = self.model.gamma == 1
        try:
            swept = undiscounted and self.resumed and not self.unsettled().any()
            if not (swept or sweep()) or undiscounted:
                self.endings = self.endings or (Endings(self.model) if undiscounted else None)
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

    def unsettled(self) -> np.ndarray:
        """The states whose values a backup would still move."""
        return np.abs(self.improved()[1] - self.values) > max(self.threshold, self.noise())

    def report(self, change: float, last: bool = False) -> None:
        self.history.append(float(change))
        if self.watch is not None and (answer := self.watch(self.solution(converged=False))) is not None and not answer:
            raise _Stopped
        interrupts.checkpoint()
        if len(self.history) == self.max_iterations and not last:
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
        if self.masks is not None:
            q_table[~self.masks] = -np.inf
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
        if not self.resumed:
            self.values[:] = self.typical_value
            if self.endings:
                self.values = self.evaluate(self.endings.proper_policy())
                self.values[self.endings.can_rest & (self.values < 0)] = 0
        stale = self.unsettled() if self.resumed else np.ones(len(self.values), bool)
        for change, finished in islice(self.wavefront.sweeps(self.values, stale, self.threshold), 1000):
            if self.watch is not None or len(self.history) + 1 == self.max_iterations:
                self.values = self.wavefront.current()
            self.report(change, finished and not self.endings)
        self.values = self.wavefront.current()
        return finished

    def sweep_synchronously(self, evaluation_sweeps: int | None) -> bool:
        """Generalized policy iteration: a greedy backup, then that policy's further sweeps (None: while they pay)."""
        model, gamma = self.model, self.model.gamma
        # If nothing terminates, an error that all states share is known exactly, so only its spread counts.
        shifts = gamma < 1 and not model.may_end.any() and not self.literal

        def size(changes: np.ndarray) -> float:
            return float(np.ptp(changes) / 2 if shifts else np.abs(changes).max())

        def resting(values: np.ndarray) -> np.ndarray:
            if self.endings:
                values[self.endings.doomed | (self.endings.can_rest & (values < 0))] = 0
            return values

        n_entries = len(model.rows.columns)
        # Pages that are never written take no memory.
        chosen = Rows(np.zeros(model.n_states + 1, np.uint64), np.empty(n_entries, np.uint32), np.empty(n_entries))
        patience = 40 if evaluation_sweeps is None else min(MAX_SWEEPS, 10**9 // (n_entries * evaluation_sweeps))
        for _ in range(MAX_SWEEPS if self.literal else patience):
            q_table, best, rewards = greedy_backup(model.rows, model.rewards, model.legal, gamma, self.values, chosen)
            changes, self.values = resting(best) - self.values, best
            if (residual := size(changes)) <= max(self.threshold, self.noise()):
                if shifts:
                    shift = gamma / (1 - gamma) * (changes.max() + changes.min()) / 2
                    self.values, self.final_q_table = self.values + shift, q_table + shift
                self.report(np.abs(changes).max(), gamma < 1)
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
            # Rounding alone can keep tied actions changing places, but it cannot keep the total rising.
            last = np.array_equal(improved, policy) or (gains.max() < 1e3 * self.noise() and self.values.sum() <= total)
            self.report(np.abs(self.values - previous).max(), last)
            if last:
                return
            policy, total = improved, max(total, self.values.sum())

    def evaluate_first(self, mdp: FiniteMDP, policy: Any, sweeps: int | None) -> None:
        """The first round, on a user's policy. At γ = 1 a state from which that never ends counts as worth 0."""
        chances = as_probabilities("initial_policy", policy, mdp.n_states, mdp.n_actions)
        if self.masks is not None:
            if not (totals := (chances * self.masks).sum(1, keepdims=True)).all():
                raise ValueError(f"initial_policy takes no legal action in state {totals.argmin()}")
            chances = chances * self.masks / totals
        chain, rewards, may_end = _chain_of(Model(mdp, self.model.gamma), chances)
        if self.model.gamma == 1 and sweeps is None:
            rewards[~can_reach(chain, may_end)] = 0
        previous, self.values = self.values, _values_of(chain, rewards, may_end, self.model, sweeps, self.values)
        self.report(np.abs(self.values - previous).max())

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
    mdp: FiniteMDP,
    gamma: float = 0.99,
    tol: float = 1e-6,
    method: str = "auto",
    callback: Watcher | None = None,
    max_iterations: int | None = None,
    initial_values: Any = None,
) -> Solution:
    """The optimal values, each within `tol`, and a greedy policy.

    :param method: `"synchronous"` is the textbook's sweep from zero; `"auto"` picks a faster order for the model.
    :param max_iterations: stop after this many sweeps. With `"synchronous"`, k of them give the textbook's V_k.
    :param initial_values: `[S]`, to go on from.
    """
    check_choice("method", method, METHODS)
    literal = method == "synchronous" and max_iterations is not None and max_iterations <= MAX_SWEEPS
    planner = _Planner(mdp, gamma, tol, callback, max_iterations, initial_values, literal)
    if method == "auto" and planner.wavefront:
        return planner.run(planner.sweep_outward)
    return planner.run(lambda: planner.sweep_synchronously(None if method == "auto" else 1))


def policy_iteration(
    mdp: FiniteMDP,
    gamma: float = 0.99,
    tol: float = 1e-6,
    evaluation_sweeps: int | None = None,
    callback: Watcher | None = None,
    max_iterations: int | None = None,
    initial_values: Any = None,
    initial_policy: Any = None,
) -> Solution:
    """The optimal values, each within `tol`, and a greedy policy.

    :param evaluation_sweeps: None evaluates each policy exactly; a number gives generalized policy iteration.
    :param max_iterations: stop after this many rounds of evaluation and improvement.
    :param initial_values: `[S]`, to go on from; zeros by default.
    :param initial_policy: `[S]` actions or `[S, A]` probabilities, to evaluate first; by default, the greedy one.
    """
    if evaluation_sweeps is not None:
        check_count("evaluation_sweeps", evaluation_sweeps)
    planner = _Planner(mdp, gamma, tol, callback, max_iterations, initial_values)

    def sweep() -> bool:
        if initial_policy is not None:
            planner.evaluate_first(mdp, initial_policy, evaluation_sweeps)
        return evaluation_sweeps is not None and planner.sweep_synchronously(evaluation_sweeps)

    return planner.run(sweep)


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
    if sweeps is not None:
        check_count("sweeps", sweeps, 0)
    model, probabilities = Model(mdp, gamma), as_probabilities("policy", policy, mdp.n_states, mdp.n_actions)
    return _values_of(*_chain_of(model, probabilities), model, sweeps, np.zeros(mdp.n_states))


def _chain_of(model: Model, probabilities: np.ndarray) -> tuple[sparse.csr_array, np.ndarray, np.ndarray]:
    """Under a policy: the chances of going on to each state, the expected rewards, and where it may end."""
    states, actions = probabilities.nonzero()
    choices = sparse.csr_array(
        (probabilities[states, actions], (states, states * model.n_actions + actions)), model.matrix.shape[::-1]
    )
    chain = choices @ model.matrix
    chain.eliminate_zeros()
    return chain, choices @ model.rewards, choices @ model.may_end > 0


def _values_of(
    chain: sparse.csr_array,
    rewards: np.ndarray,
    may_end: np.ndarray,
    model: Model,
    sweeps: int | None,
    values: np.ndarray,
) -> np.ndarray:
    if sweeps is not None:
        for _ in range(sweeps):
            values = rewards + model.gamma * (chain @ values)
        return values
    if model.gamma == 1:
        return solve_undiscounted(chain, rewards, may_end, model.starts)
    return solve(chain, rewards, model.gamma)
