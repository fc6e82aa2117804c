"""Dyna-Q, its exploration bonus, and prioritized sweeping (Sutton and Barto, chapter 8)."""

import math
from dataclasses import KW_ONLY
from typing import Any, NamedTuple

import numpy as np

from sb3_ext.common.arguments import with_arguments
from sb3_ext.common.checks import check_choice, check_count, check_number
from sb3_ext.ops.jit import internal
from sb3_ext.tabular.binding import Binding
from sb3_ext.tabular.learner import Learner
from sb3_ext.tabular.rules import q_learning
from sb3_ext.tabular.tables import Place, Step, Tables, best_value, note, place_of, uniform

#: A *pair* is a state and an action, numbered s·A + a. `listed` and `queued` are lists of pairs, by position.
PAIR = np.dtype(
    [(name, np.uint32) for name in ("first_outcome", "is_listed", "listed", "queued", "position")]
    + [("last_tried", np.int64), ("count", np.float64), ("priority", np.float64)],
    align=True,
)
#: Outcomes are chained by pair and by next state, which is `END` after a termination. The outcome 0 ends a chain.
OUTCOME = np.dtype(
    [(name, np.uint32) for name in ("pair", "next_state", "same_pair", "same_next_state")]
    + [("share", np.float64), ("reward", np.float64)],
    align=True,
)
END = 2**32 - 1
N_OUTCOMES, N_LISTED, N_QUEUED, N_UPDATES = range(4)


class Experience(NamedTuple):
    """What each pair has led to. Saved models name this class."""

    pairs: np.ndarray
    outcomes: np.ndarray
    masks: np.ndarray  #: [outcomes, A], of the next states
    arrivals: np.ndarray  #: [S], the first outcome that leads to each state
    sizes: np.ndarray


@internal
def _list(known: Experience, pair: Place) -> None:
    if not known.pairs[pair].is_listed:
        known.pairs[pair].is_listed, known.pairs[known.sizes[N_LISTED]].listed = 1, pair
        known.sizes[N_LISTED] += 1


@internal
def _remember(known: Experience, step: Step, only_latest: bool, tries_all: bool) -> Place:
    """Count the step's outcome, and return its pair. With `tries_all`, the state's untried actions are planned too."""
    pair, reached, found = np.int64(place_of(step)), END if step.terminated else np.int64(step.next_state), 0
    own = known.pairs[pair]
    own.count, own.last_tried, index = 1 if only_latest else own.count + 1, step.age, own.first_outcome
    gain = 1 / own.count
    while index:
        outcome, same = known.outcomes[index], known.outcomes[index].next_state == reached
        for action in range(len(step.mask) if same and reached != END else 0):
            same &= known.masks[index, action] == step.next_mask[action]
        outcome.share, found, index = outcome.share * (1 - gain), index if same else found, outcome.same_pair
    if not found:
        known.sizes[N_OUTCOMES] = found = known.sizes[N_OUTCOMES] + 1
        outcome = known.outcomes[found]
        outcome.pair, outcome.next_state, outcome.same_pair = pair, reached, known.pairs[pair].first_outcome
        known.pairs[pair].first_outcome = found
        if reached != END:
            outcome.same_next_state, known.arrivals[reached] = known.arrivals[reached], found
        for action in range(len(step.mask)):
            known.masks[found, action] = step.next_mask[action]
    outcome = known.outcomes[found]
    outcome.share += gain
    outcome.reward += (step.reward - outcome.reward) * gain / outcome.share
    for action in range(len(step.mask)):
        if action == step.action or (tries_all and step.mask[action]):
            _list(known, pair - step.action + action)
    return pair


@internal
def _largest(row: np.ndarray) -> float:
    best = -np.inf
    for value in row:
        best = max(best, value)
    return best


@internal
def _target(tables: Tables, known: Experience, step: Step, pair: int, bonus: float) -> float:
    """The mean of r + γ max Q(s′,·) over a pair's outcomes, plus κ√τ. An untried action stays put and pays nothing."""
    total, index = 0.0, known.pairs[pair].first_outcome
    if not index:
        total = step.gamma * _largest(tables.q[pair // len(step.mask)])
    while index:
        outcome, following = known.outcomes[index], 0.0
        if (outcome.next_state != END) & (outcome.share > 0):
            following = best_value(tables.q[outcome.next_state], known.masks[index])
            if following == -np.inf:  # The env has changed, and none of those actions is legal any more.
                following = _largest(tables.q[outcome.next_state])
        total, index = total + outcome.share * (outcome.reward + step.gamma * following), outcome.same_pair
    return total + (bonus * math.sqrt(step.age - known.pairs[pair].last_tried) if bonus else 0.0)


@internal
def _plan(tables: Tables, known: Experience, step: Step, pair: int, bonus: float) -> None:
    """The target is a mean already, so unless a learning rate is given the entry goes all the way."""
    q, size = tables.q.flat, step.learning_rate if step.learning_rate >= 0 else 1.0
    if q[pair] != -np.inf:
        q[pair] += size * (_target(tables, known, step, pair, bonus) - q[pair])


@internal
def _any_pair(tables: Tables, known: Experience) -> int:
    return known.pairs[np.uint32(uniform(tables.generator) * known.sizes[N_LISTED])].listed


@internal
def dyna_q(
    tables: Tables, step: Step, _experience: Experience, planning_steps: int, exploration_bonus: float, _latest: bool
) -> None:
    q_learning(tables, step)
    _remember(_experience, step, _latest, exploration_bonus > 0)
    for _ in range(planning_steps):
        _plan(tables, _experience, step, _any_pair(tables, _experience), exploration_bonus)
    _experience.sizes[N_UPDATES] += planning_steps


@internal
def _put(pairs: np.ndarray, position: int, pair: int) -> None:
    """The queue is a binary heap, whose positions count from 1."""
    pairs[position].queued, pairs[pair].position = pair, position


@internal
def _queue(tables: Tables, known: Experience, step: Step, pair: int, bonus: float, threshold: float) -> None:
    """By the size of the pair's error, unless it is waiting with a higher priority."""
    pairs, priority = known.pairs, abs(_target(tables, known, step, pair, bonus) - tables.q.flat[pair])
    position = pairs[pair].position
    if not (pairs[pair].priority if position else threshold) < priority < np.inf:
        return
    if not position:
        known.sizes[N_QUEUED] = position = known.sizes[N_QUEUED] + 1
    while position > 1 and pairs[pairs[position // 2].queued].priority < priority:
        _put(pairs, position, pairs[position // 2].queued)
        position //= 2
    pairs[pair].priority = priority
    _put(pairs, position, pair)


@internal
def _most_urgent(known: Experience) -> int:
    pairs, size = known.pairs, known.sizes[N_QUEUED] - 1
    first, last, position = pairs[1].queued, pairs[size + 1].queued, 1
    while 2 * position <= size:
        child = 2 * position
        child += child < size and pairs[pairs[child + 1].queued].priority > pairs[pairs[child].queued].priority
        if pairs[pairs[child].queued].priority <= pairs[last].priority:
            break
        _put(pairs, position, pairs[child].queued)
        position = child
    _put(pairs, position, last)
    pairs[first].position, known.sizes[N_QUEUED] = 0, size
    return first


@internal
def prioritized_sweeping(
    tables: Tables,
    step: Step,
    _experience: Experience,
    planning_steps: int,
    exploration_bonus: float,
    _latest: bool,
    priority_threshold: float,
) -> None:
    known, q, bonus = _experience, tables.q.flat, exploration_bonus
    taken = _remember(known, step, _latest, bonus > 0)
    tables.counts[step.state, step.action] += 1
    _queue(tables, known, step, taken, bonus, priority_threshold)
    if bonus > 0:  # A bonus grows without any step to show it.
        _queue(tables, known, step, _any_pair(tables, known), bonus, priority_threshold)
    for _ in range(planning_steps):
        if not known.sizes[N_QUEUED]:
            break
        pair = _most_urgent(known)
        old = q[pair]
        _plan(tables, known, step, pair, bonus)
        known.sizes[N_UPDATES] += 1
        if pair == taken:
            size = step.learning_rate if step.learning_rate > 0 else 1.0
            note(tables, pair, old, old + (q[pair] - old) / size, size, q[pair])
        index = known.arrivals[pair // len(step.mask)]
        while index:
            if known.outcomes[index].share > 0:
                _queue(tables, known, step, known.outcomes[index].pair, bonus, priority_threshold)
            index = known.outcomes[index].same_next_state


@with_arguments
class DynaQ(Learner):
    """Q-learning that also learns a model, and between steps updates pairs of a state and an action from that.

    :param planning_steps: updates from the model after each step.
    :param exploration_bonus: κ of Dyna-Q+. In planning, an action last tried τ steps ago pays κ√τ more.
    :param prioritized: plan the pairs whose values are most out of date, and not random ones.
    :param model: `"counts"` weighs all that a pair has led to; `"latest"` keeps only the last outcome, which suits a
        deterministic env that changes.
    :param priority_threshold: θ; prioritized sweeping leaves an error alone unless it is larger.
    """

    _: KW_ONLY
    planning_steps: int = 10
    exploration_bonus: float = 0.0
    prioritized: bool = False
    model: str = "counts"
    priority_threshold: float = 0.0

    @property
    def rule(self) -> Any:
        return prioritized_sweeping if self.prioritized else dyna_q

    @property
    def planning_updates(self) -> int:
        """How many updates have come from the model."""
        return self._experience.sizes.item(N_UPDATES)

    @property
    def _latest(self) -> bool:
        return self.model == "latest"

    def _check_settings(self) -> None:
        super()._check_settings()
        check_count("planning_steps", self.planning_steps, int(bool(self.prioritized)))
        check_number("exploration_bonus", self.exploration_bonus, 0)
        check_number("priority_threshold", self.priority_threshold, 0)
        check_choice("model", self.model, ("counts", "latest"))

    def _idle_arguments(self) -> dict[str, str]:
        idle = {} if self.prioritized else {"priority_threshold": "without prioritized=True"}
        idle |= {} if self.planning_steps else {"exploration_bonus": "without planning_steps"}
        return super()._idle_arguments() | idle

    def _setup_model(self) -> None:
        super()._setup_model()
        n_states, n_actions = self.policy.n_states, self.policy.n_actions
        if "_experience" not in vars(self):
            outcomes = np.zeros(1, OUTCOME), np.zeros((1, n_actions), bool)
            counts = np.zeros(n_states, np.int64), np.zeros(4, np.int64)
            self._experience = Experience(np.zeros(n_states * n_actions + 1, PAIR), *outcomes, *counts)

    def _make_room(self, n_steps: int) -> int:
        known = self._experience
        size = known.sizes.item(N_OUTCOMES) + 1
        if len(known.outcomes) - size < min(n_steps, max(size // 4, 256, self.n_envs)):
            grown = np.zeros(2 * size + 2048 + self.n_envs, OUTCOME)
            masks = np.zeros((len(grown), self.policy.n_actions), bool)
            grown[:size], masks[:size] = known.outcomes[:size], known.masks[:size]
            self._experience = known = known._replace(outcomes=grown, masks=masks)
            self._binding = Binding(self, self._binding)
        return len(known.outcomes) - size
