"""The graph problems behind planning at γ = 1, where a policy is *proper* if it ends, or comes to rest, for certain.

To *rest* is to go on for ever at reward 0. Planners treat that as one more way to end, the action `REST`.
"""

import numpy as np

from sb3_ext.ops.jit import compiled
from sb3_ext.tabular.evaluation import unbounded
from sb3_ext.tabular.model import Model, Rows, best_of

REST = -1


@compiled
def _prune(incoming: Rows, allowed: np.ndarray, kept: np.ndarray, safe: np.ndarray, n_actions: int) -> None:
    """Disallow rows that may lead out of `kept`, and drop states left with no row unless `safe`, until none changes."""
    counts = allowed.reshape(-1, n_actions).sum(axis=1)
    kept &= safe | (counts > 0)
    dropped = list(np.flatnonzero(~kept))
    while dropped:
        state = dropped.pop()
        for row in incoming.columns[incoming.offsets[state] : incoming.offsets[state + 1]]:
            origin = row // n_actions
            counts[origin] -= allowed[row]
            allowed[row] = False
            if kept[origin] and not safe[origin] and counts[origin] == 0:
                kept[origin] = False
                dropped.append(origin)


@compiled
def _distances(incoming: Rows, allowed: np.ndarray, distances: np.ndarray, n_actions: int) -> None:
    """Breadth-first search backwards from the states at distance 0 and then 1."""
    queue = list(np.flatnonzero(distances == 0)) + list(np.flatnonzero(distances == 1))
    done = 0
    while done < len(queue):
        state, done = queue[done], done + 1
        for row in incoming.columns[incoming.offsets[state] : incoming.offsets[state + 1]]:
            if allowed[row] and distances[row // n_actions] == np.inf:
                distances[row // n_actions] = distances[state] + 1
                queue.append(row // n_actions)


def _sure_way(model: Model, allowed: np.ndarray, arrived: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The states from which allowed actions surely end or arrive, and an action for each that makes good progress."""
    allowed, kept = allowed.copy(), np.ones(model.n_states, bool)
    while True:
        _prune(model.incoming, allowed, kept, arrived, model.n_actions)
        distances = np.where(arrived, 0, np.where(model.by_state(allowed & model.may_end).any(1), 1, np.inf))
        _distances(model.incoming, allowed, distances, model.n_actions)
        if np.array_equal(kept, reached := np.isfinite(distances)):
            break
        kept = reached
    distances[~kept] = model.n_states + 1
    rows = model.rows
    nearest = np.minimum.reduceat(
        np.where(rows.weights > 0, distances[rows.columns], np.inf), rows.offsets[:-1].view(np.int64)
    )
    closer = allowed & (model.may_end | (nearest < distances.repeat(model.n_actions)))
    return kept, best_of(model.by_state(np.where(closer, -(model.matrix @ distances), -np.inf)))[1]


class Endings:
    """Finds who can rest and who is doomed to pay for ever, and rules out the model's actions that risk that doom."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._resting_rows, self.can_rest = model.legal & (model.rewards == 0), np.ones(model.n_states, bool)
        _prune(model.incoming, self._resting_rows, self.can_rest, ~self.can_rest, model.n_actions)
        self._first_legal = model.by_state(model.legal).argmax(1)
        saved, self._fallback = self._proper(model.legal, self.can_rest)
        self.doomed = ~saved
        if (gaining := self.doomed & model.by_state(model.legal & (model.rewards > 0)).any(1)).any():
            raise unbounded(int(gaining.argmax()), "no policy is sure to end, and rewards are paid on the way")
        if (stuck := self.doomed & model.starts).any():
            raise unbounded(int(stuck.argmax()), "no policy is sure to end, or to stop paying costs")
        self.risky = model.matrix @ self.doomed.astype(float) > 0
        model.legal &= ~self.risky & saved.repeat(model.n_actions)

    def _proper(self, allowed: np.ndarray, may_rest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Who has a proper policy among the allowed actions, and that policy. Ending is preferred to resting."""
        ends, policy = _sure_way(self._model, allowed, np.zeros_like(may_rest))
        if ends.all():
            return ends, policy
        settles, towards_rest = _sure_way(self._model, allowed, ends | may_rest)
        return settles, np.where(ends, policy, np.where(may_rest | ~settles, REST, towards_rest))

    def proper_policy(self, q_table: np.ndarray | None = None, slack: float = 0.0) -> np.ndarray:
        """A proper policy that keeps, wherever it can, to actions within `slack` of the best."""
        if q_table is None:
            return self._fallback
        best = np.maximum(best_of(q_table)[0], np.where(self.can_rest, 0, -np.inf))
        near_best = (q_table >= best[:, None] - slack).ravel() & self._model.legal
        found, policy = self._proper(near_best, self.can_rest & (best <= slack))
        return np.where(found, policy, self._fallback)

    def real_actions(self, policy: np.ndarray) -> np.ndarray:
        resting = np.where(self.doomed, self._first_legal, self._model.by_state(self._resting_rows).argmax(1))
        return np.where(policy == REST, resting, policy)
